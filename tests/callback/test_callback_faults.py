"""The user gets the repaired model or a clear error, and loses nothing."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

import lightning_neufair as nf

from fitting import best, fit, repairing, stored
from projects import QUIET, TEST, VALIDATION, Project, loader, training_loader
from support import ROOT, has_hooks, python, same_weights


@pytest.mark.parametrize(
    ("options", "setup", "message"),
    [
        ({}, {"validation": loader(VALIDATION[:2])}, "neufair_step"),
        ({}, {"validation": loader((VALIDATION[0], VALIDATION[1] - 1, VALIDATION[2]))}, "0 or 1"),
        ({}, {"validation": [loader(VALIDATION), loader(TEST)]}, "val_dataloader="),
        ({}, {"validation": iter(loader(VALIDATION))}, "iterator"),
        ({}, {"limit_val_batches": 0}, "validation"),
        ({}, {"model": Project(extra=os.getcwd)}, "could run code"),
        ({"layers": "net.9"}, {}, "candidates are 'net.2', 'net.4'"),
        ({"step": lambda model, batch: (model(batch[0]).sigmoid(), *batch[1:])}, {}, "scores='probabilities'"),
    ],
)
def test_a_mistake_shows_before_training(options, setup, message):
    model = setup.pop("model", None) or Project()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(repairing(**options), **setup, model=model)
    assert model.trainer.global_step == 0


def test_a_missing_validation_loader_shows_before_training():
    trainer = L.Trainer(**QUIET, max_epochs=1, callbacks=[repairing()])
    with pytest.raises(ValueError, match="validation"):
        trainer.fit(Project(), training_loader())
    assert trainer.global_step == 0


def test_sharded_strategies_are_refused():
    trainer = L.Trainer(**QUIET, strategy=ModelParallelStrategy(), devices=1)
    with pytest.raises(ValueError, match="ModelParallelStrategy.*repair_model"):
        repairing().setup(trainer, Project(), "fit")


def test_a_mistyped_keyword_is_refused_at_once():
    with pytest.raises(TypeError, match="metrc"):
        nf.NeuFairRepair(metrc="equalized_odds")


@dataclass(frozen=True)
class Failing(nf.GuidedAnnealing):
    error: type = RuntimeError

    def run(self, problem):
        raise self.error("out of memory")


def test_a_failed_search_loses_none_of_the_training():
    _, trained = fit(model=_seeded(), enable_checkpointing=False)
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        fit(repairing(search=Failing()), model=(model := _seeded()), enable_checkpointing=False)
    (rescued,) = Path().glob("unrepaired-*.ckpt")
    assert rescued.name in caught.value.__notes__[0]
    assert same_weights(model, trained)
    assert same_weights(stored(rescued)["state_dict"], trained)


def _seeded():
    torch.manual_seed(0)
    return Project()


class Interrupting(L.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        raise KeyboardInterrupt


@pytest.mark.parametrize("during", ["training", "search"])
def test_ctrl_c_says_that_the_model_is_not_repaired(during, caplog):
    handler, model = signal.getsignal(signal.SIGINT), Project()
    callbacks = [repairing(search=Failing(KeyboardInterrupt))] + [Interrupting()] * (during == "training")
    with pytest.raises(SystemExit):
        fit(*callbacks, best(), model=model)
    signal.signal(signal.SIGINT, handler)
    assert "not repaired" in caplog.text
    assert not has_hooks(model)
    assert all("neufair" not in stored(path) for path in Path().rglob("*.ckpt"))


FAULT = """
import os, resource, signal, sys
from pathlib import Path
sys.path.insert(0, {tests!r})
import lightning as L, torch
from fitting import best, fit, repairing

class Fault(L.Callback):
    def on_fit_end(self, trainer, module):
        Path("before").write_bytes(Path(trainer.checkpoint_callback.best_model_path).read_bytes())
        {fault}

fit(Fault(), repairing(), best(filename="best"))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and signals")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))", "Could not write"),
        ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", ""),
    ],
    ids=["full_disk", "kill"],
)
def test_a_failed_write_leaves_the_old_checkpoint_whole(fault, message):
    done = python("-B", "-c", FAULT.format(tests=str(ROOT / "tests"), fault=fault), check=False)
    assert done.returncode != 0
    assert message in done.stderr
    assert Path("checkpoints/best.ckpt").read_bytes() == Path("before").read_bytes()
    assert list(Path("checkpoints").glob("*.ckpt")) == [Path("checkpoints/best.ckpt")]


def test_a_read_only_folder_is_reported(monkeypatch):
    # Permissions do not bind root, so the refusal is simulated.
    real_open = Path.open

    def refusing(path, mode="r", *args, **kwargs):
        if "w" in mode and path.parent.name == "checkpoints":
            raise PermissionError(13, "Permission denied")
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", refusing)
    with pytest.raises(OSError, match="Permission denied.*unchanged"):
        fit(saver := best(), callback := repairing())
    assert callback.result is None
    assert "neufair" not in stored(saver.best_model_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record | {"version": 99}, "version 99"),
        (lambda record: {"mine": 1}, "does not hold"),
        (lambda record: {key: value for key, value in record.items() if key != "mask"}, "damaged"),
    ],
)
def test_a_bad_record_gets_a_clear_error(change, message):
    fit(saver := best(), repairing())
    checkpoint = stored(saver.best_model_path)
    torch.save(checkpoint | {"neufair": change(checkpoint["neufair"])}, "bad.ckpt")
    with pytest.raises(ValueError, match=message):
        nf.load_result("bad.ckpt")
    with pytest.raises(ValueError, match=message):
        fit(repairing(), ckpt_path="bad.ckpt")
