import argparse
import csv
import itertools
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, IterableDataset

import lightning_neufair as nf

from fitting import assert_repaired, best, fit, repairing, stored
from projects import QUIET, TEST, VALIDATION, Data, Project, Steps, loader, training_loader
from support import ROOT, batches, mlp, oracle, population, python, same_weights, weights


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_the_best_weights_are_repaired_in_the_module_and_in_their_own_file(save_weights_only, capsys):
    fit(plain := best(dirpath="plain", save_weights_only=save_weights_only))
    saver, callback = best(save_weights_only=save_weights_only, save_last=True), repairing()
    _, model = fit(callback, saver)
    assert_repaired(callback, model, saver.best_model_path)
    assert f"the best checkpoint, {saver.best_model_path}" in capsys.readouterr().out
    assert model.training
    checkpoint, untouched = stored(saver.best_model_path), stored(plain.best_model_path)
    assert checkpoint["epoch"] == 1
    assert checkpoint.keys() - untouched.keys() == {"neufair"}
    if not save_weights_only:
        torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (checkpoint, untouched)))
    assert "neufair" not in stored(saver.last_model_path)
    nf.load_result(saver.best_model_path).mask.undo(model)
    assert same_weights(model, untouched["state_dict"])


def test_the_checkpoint_loads_in_a_new_process_without_this_library():
    fit(saver := best(), callback := repairing())
    script = f"""
import sys
sys.modules["lightning_neufair"] = None
sys.path.insert(0, {str(ROOT / "tests")!r})
import projects, support
model = projects.Project.load_from_checkpoint({saver.best_model_path!r}, weights_only=True)
print(*support.oracle(model, projects.VALIDATION))
"""
    figures = tuple(map(float, python("-c", script).stdout.split()))
    assert figures == pytest.approx((callback.result.after.gap, callback.result.after.f1))


def test_testing_reports_held_out_figures_each_time(capsys):
    logger = CSVLogger("logs")
    trainer, model = fit(best(), callback := repairing(report="report.html"), logger=logger)
    assert callback.result.holdout is None
    assert trainer.callback_metrics["neufair/searched_gap_after"] == pytest.approx(callback.result.after.gap)
    repaired = weights(model)
    for path in (None, "best", "best"):
        (metrics,) = trainer.test(model, loader(TEST), ckpt_path=path, verbose=False)
        assert metrics["neufair/holdout_gap_after"] == pytest.approx(oracle(model, TEST)[0])
        assert same_weights(model, repaired)
    assert "1,201 held-out rows" in capsys.readouterr().out
    assert "1,201 held-out rows" in Path("report.html").read_text()
    callback.result.mask.undo(model)
    assert callback.result.holdout.before.gap == pytest.approx(oracle(model, TEST)[0])
    with Path(logger.log_dir, "metrics.csv").open() as file:
        assert {"neufair/searched_gap_after", "neufair/holdout_gap_after"} <= set(next(csv.reader(file)))


def test_a_new_callback_reports_on_a_repaired_checkpoint_and_warns_of_any_other():
    fit(saver := best(save_last=True), repairing())
    trainer = L.Trainer(**QUIET, callbacks=[callback := repairing()])
    trainer.test(model := Project(), loader(TEST), ckpt_path=saver.best_model_path)
    assert callback.result.holdout.after.gap == pytest.approx(oracle(model, TEST)[0])
    with pytest.warns(UserWarning, match="no record of repairing"):
        trainer.test(Project(), loader(TEST))


@pytest.mark.parametrize(
    "setup",
    [
        lambda: ([], {}),
        lambda: ([best(), EarlyStopping("val_score", patience=1, mode="max")], {"max_epochs": 20}),
        lambda: ([best(), ModelCheckpoint("every", save_top_k=-1)], {}),
        lambda: ([ModelCheckpoint("rare", every_n_epochs=2)], {}),
        lambda: ([best(save_last="link")], {}),
        lambda: ([best()], {"plugins": [AsyncCheckpointIO()]}),
        lambda: ([StochasticWeightAveraging(0.01, swa_epoch_start=1)], {}),
        lambda: ([StochasticWeightAveraging(0.01, swa_epoch_start=1), best()], {}),
        lambda: ([EMAWeightAveraging(decay=0.8)], {}),
        lambda: ([EMAWeightAveraging(decay=0.8), best()], {}),
    ],
    ids=["default", "early_stopping", "several", "lagging", "link", "async", "swa", "swa_best", "ema", "ema_best"],
)
@pytest.mark.parametrize("first", [True, False])
def test_the_best_checkpoint_is_repaired_whatever_else_runs(setup, first):
    others, options = setup()
    callback = repairing()
    trainer, model = fit(*([callback, *others] if first else [*others, callback]), **options)
    assert_repaired(callback, model, trainer.checkpoint_callback.best_model_path)
    trainer.validate(model, loader(VALIDATION), verbose=False)
    trainer.save_checkpoint("later.ckpt")
    assert_repaired(callback, model, "later.ckpt")
    for _ in range(2):
        trainer.test(model, loader(TEST), ckpt_path="best", verbose=False)
        assert_repaired(callback, model)


def test_the_average_is_what_is_repaired_without_a_monitor():
    _, averaged = fit(StochasticWeightAveraging(0.01, swa_epoch_start=1))
    _, model = fit(StochasticWeightAveraging(0.01, swa_epoch_start=1), callback := repairing())
    callback.result.mask.undo(model)
    assert same_weights(model, averaged)


def test_the_current_weights_can_be_repaired_without_touching_the_best_file():
    _, last = fit(enable_checkpointing=False)
    _, model = fit(saver := best(), callback := repairing(weights="current"))
    assert_repaired(callback, model, callback.result.provenance["checkpoint"])
    assert "neufair" not in stored(saver.best_model_path)
    callback.result.mask.undo(model)
    assert same_weights(model, last)


def test_without_checkpoints(capsys):
    _, model = fit(callback := repairing(), enable_checkpointing=False)
    assert_repaired(callback, model)
    assert "Only the module in memory" in capsys.readouterr().out
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize("averaging", [False, True])
def test_resuming_trains_on_from_the_unrepaired_weights(averaging):
    def resumed(folder, *callbacks):
        averages = [[EMAWeightAveraging(decay=0.8)] * averaging for _ in range(2)]
        fit(saver := best(dirpath=folder), *callbacks, *averages[0])
        options = {"model": Project(best_epoch=3), "ckpt_path": saver.best_model_path, "max_epochs": 4}
        return fit(*averages[1], again := repairing(), enable_checkpointing=False, **options)[1], again

    (model, callback), (expected, _) = resumed("a", repairing()), resumed("b")
    assert_repaired(callback, model)
    assert same_weights(model, expected)


def test_resuming_a_finished_run_still_repairs():
    trainer, _ = fit()
    _, model = fit(callback := repairing(), ckpt_path=trainer.checkpoint_callback.best_model_path)
    assert_repaired(callback, model)


def test_a_second_fit_that_keeps_the_repaired_checkpoint_starts_from_its_originals():
    trainer, model = fit(saver := best(), callback := repairing())
    first = callback.result.mask
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, training_loader(), loader(VALIDATION))
    assert_repaired(callback, model, saver.best_model_path)
    assert callback.result.mask.original == first.original


def test_a_new_callback_undoes_an_earlier_ones_repair():
    _, model = fit(first := repairing(), enable_checkpointing=False)
    fit(second := repairing(), model=model, enable_checkpointing=False, max_epochs=0)
    assert second.result.mask == first.result.mask


def test_a_trained_model_is_repaired_by_validate():
    fit(saver := best())
    callback = repairing(stage="validate")
    L.Trainer(**QUIET, callbacks=[callback]).validate(model := Project(), Data(), ckpt_path=saver.best_model_path)
    assert_repaired(callback, model, saver.best_model_path.replace(".ckpt", "-repaired.ckpt"))
    assert "neufair" not in stored(saver.best_model_path)


def test_fast_dev_run_does_not_fail_for_want_of_rows(caplog):
    fit(callback := repairing(), fast_dev_run=True, validation=loader(VALIDATION, 1))
    assert callback.result is None
    assert "not repaired" in caplog.text


def test_lr_find_does_not_repair():
    trainer, model = L.Trainer(**QUIET, max_epochs=2, callbacks=[callback := repairing()]), Project()
    Tuner(trainer).lr_find(model, datamodule=Data(), num_training=15, update_attr=False)
    assert callback.result is None
    trainer.fit(model, Data())
    assert_repaired(callback, model)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_the_search_runs_in_the_trainers_precision(precision):
    trainer, model = fit(best(), callback := repairing(), precision=precision)
    with trainer.precision_plugin.forward_context():
        logits = torch.cat([model(x.to(model.dtype)) for x, _, _ in loader(VALIDATION)])
    assert callback.result.repaired
    assert oracle(lambda _: logits, VALIDATION)[0] == pytest.approx(callback.result.after.gap)


def test_a_compiled_module():
    model = Project()
    fit(saver := best(), callback := repairing(), model=torch.compile(model, backend="eager"))
    assert_repaired(callback, model, saver.best_model_path)


class OldImport(Steps, pytorch_lightning.LightningModule):
    def __init__(self, best_epoch=1, lr=0.02, extra=None):
        super().__init__(best_epoch, lr, extra)


def test_the_pytorch_lightning_import():
    saver = pytorch_lightning.callbacks.ModelCheckpoint(monitor="val_score", mode="max")
    callbacks = [saver, pytorch_lightning.callbacks.EMAWeightAveraging(decay=0.8), callback := repairing()]
    trainer = pytorch_lightning.Trainer(**QUIET, max_epochs=3, callbacks=callbacks)
    trainer.fit(model := OldImport(), training_loader(), loader(VALIDATION))
    trainer.validate(model, loader(VALIDATION))
    trainer.test(model, loader(TEST), ckpt_path="best")
    assert_repaired(callback, model, saver.best_model_path)
    assert callback.result.holdout.rows == 1201


def test_lightning_cli(monkeypatch):
    Path("fair.yaml").write_text("""
trainer:
  max_epochs: 2
  logger: false
  callbacks:
    - class_path: lightning_neufair.NeuFairRepair
      init_args:
        metric: equal_opportunity
        extra_data: train
        groups: [0, 1]
        search: {class_path: lightning_neufair.Rescaling, init_args: {steps: 30}}
""")
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--config", "fair.yaml"])
    cli = LightningCLI(Project, Data, seed_everything_default=0)
    result = nf.load_result(cli.trainer.checkpoint_callback.best_model_path)
    assert (result.steps, result.provenance["searched_rows"]) == (30, 3501)
    assert result.after.gap == result.after.tpr_gap


class WithoutForward(Project):
    """Dict batches with string groups, and inputs that a transfer hook prepares."""

    forward = L.LightningModule.forward

    def on_after_batch_transfer(self, batch, dataloader_idx):
        noise = 0.1 * torch.randn_like(batch["raw"]) if self.trainer.training else 0
        return batch | {"x": batch["raw"] / 10 + noise}

    def training_step(self, batch, index):
        return super().training_step((batch["x"], batch["y"]), index)

    def neufair_step(self, batch):
        return argparse.Namespace(logits=self.net(batch["x"])), batch["y"], batch["sex"]


class Stream(IterableDataset):
    def __init__(self, rows, endless=False):
        self.rows, self.endless = rows, endless

    def __iter__(self):
        rows = [{"raw": 10 * x, "y": y, "sex": "fm"[group]} for x, y, group in zip(*self.rows, strict=True)]
        return itertools.cycle(rows) if self.endless else iter(rows)


@pytest.mark.parametrize(("endless", "rows"), [(False, 1501), (True, 1000)])
def test_dict_batches_from_iterable_datasets_through_the_transfer_hooks(endless, rows):
    callback, model = repairing(extra_data="train"), WithoutForward()
    trainer = L.Trainer(**QUIET, max_epochs=2, callbacks=[callback], limit_val_batches=4 if endless else 1.0)
    trainer.fit(
        model, DataLoader(Stream(population(2000, 100, bias=1.6)), 100), DataLoader(Stream(VALIDATION, endless), 250)
    )
    searched = tuple(column[:rows] for column in VALIDATION)
    assert list(callback.result.after.rates) == ["f", "m"]
    assert callback.result.searched.rows == rows
    assert oracle(model.net, searched)[0] == pytest.approx(callback.result.after.gap)


@pytest.mark.parametrize("choice", [1, "local"])
def test_one_of_several_validation_loaders(choice):
    _, model = fit(
        callback := repairing(val_dataloader=choice), validation={"other": loader(TEST), "local": loader(VALIDATION)}
    )
    assert_repaired(callback, model)


def test_a_holdout_and_extra_rows_given_as_batches():
    _, model = fit(callback := repairing(holdout=loader(TEST), extra_data=batches(population(700, 8, bias=1.6))))
    assert callback.result.provenance["searched_rows"] == 2201
    assert callback.result.holdout.after.gap == pytest.approx(oracle(model, TEST)[0])


def test_hyperparameters_may_hold_ordinary_objects():
    model = Project(extra=argparse.Namespace(folder=Path("data")))
    fit(saver := best(), callback := repairing(), model=model)
    assert_repaired(callback, model)
    assert "neufair" in torch.load(saver.best_model_path, weights_only=False)


def test_a_model_that_is_left_alone_keeps_its_file_and_says_why(capsys):
    fair = (*VALIDATION[:2], torch.arange(1501) // 3 % 2)
    _, model = fit(saver := best(), callback := repairing(), validation=loader(fair))
    assert not callback.result.repaired
    assert "not repaired" in capsys.readouterr().out
    assert "neufair" not in stored(saver.best_model_path)
    assert same_weights(model, stored(saver.best_model_path)["state_dict"])


class Scheduled(Project):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 10))]


class Configured(Project):
    def __init__(self, config):
        L.LightningModule.__init__(self)
        self.save_hyperparameters(config)
        self.net = mlp(24, 16)


@pytest.mark.parametrize(
    "build",
    [
        Scheduled,
        lambda: Project(extra=[np.float32(2), torch.nn.functional.relu, torch.nn.functional.gelu]),
        lambda: Configured(OmegaConf.create({"best_epoch": 1, "lr": 0.02, "sizes": [1, 2]})),
    ],
    ids=["numpy_rate", "activations", "omegaconf"],
)
def test_what_real_projects_put_in_their_checkpoints(build):
    _, model = fit(best(), callback := repairing(), model=build())
    assert_repaired(callback, model)


class CompiledInside(Project):
    def __init__(self, best_epoch=1, lr=0.02, extra=None):
        super().__init__(best_epoch, lr, extra)
        self.net = torch.compile(self.net, backend="eager")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k.replace("_orig_mod.", ""): v for k, v in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k.replace("net.", "net._orig_mod."): v for k, v in checkpoint["state_dict"].items()}


def test_a_module_that_strips_the_compilers_prefix_from_its_checkpoints():
    fit(saver := best(), callback := repairing(), model=CompiledInside())
    assert_repaired(callback, Project.load_from_checkpoint(saver.best_model_path))


def test_a_weights_only_checkpoint_is_tested_by_its_own_settings():
    options = {"metric": "demographic_parity", "threshold": 0.3, "holdout": loader(TEST), "report": "new/report.html"}
    fit(saver := best(save_weights_only=True), first := repairing(**options))
    trainer = L.Trainer(**QUIET, callbacks=[second := repairing()])
    trainer.test(Project(), loader(TEST), ckpt_path=saver.best_model_path)
    assert second.result.to_dict()["test"] == first.result.to_dict()["test"]
    with pytest.warns(UserWarning, match="no record of repairing"):
        trainer.predict(Project(), [TEST[0]])


def test_an_averaged_model_resumes_from_the_file_that_became_best():
    trainer, _ = fit(StochasticWeightAveraging(0.01, swa_epoch_start=1), repairing())
    _, model = fit(callback := repairing(), ckpt_path=trainer.checkpoint_callback.best_model_path, max_epochs=4)
    assert_repaired(callback, model)
    assert callback.result.notes == []
