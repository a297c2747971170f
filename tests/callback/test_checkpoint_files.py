"""Which files a fit may read and replace, and in which formats."""

import collections
import copy
import gzip
import io
import os
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

import lightning_neufair as nf

from fitting import assert_repaired, best, fit, repairing, stored
from projects import VALIDATION, Project
from support import oracle, python, same_weights


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("same_callback", [False, True])
def test_a_second_fold_keeps_its_own_weights_and_leaves_the_firsts_file(same_callback):
    saver, first = best(), repairing()
    fit(saver, first)
    files, second = contents("checkpoints"), first if same_callback else repairing()
    model = Project(best_epoch=9, lr=0.01)  # It never scores as well as the first fold.
    _, trained = fit(model=copy.deepcopy(model), enable_checkpointing=False)
    fit(saver, second, model=model)
    assert_repaired(second, model, saver.best_model_path)
    assert files.items() < contents("checkpoints").items()
    second.result.mask.undo(model)
    assert oracle(model, VALIDATION) == pytest.approx(oracle(trained, VALIDATION), abs=0.03)
    assert not same_weights(model, stored(next(iter(files)))["state_dict"])


@pytest.mark.parametrize("epochs", [3, 4])
def test_resuming_into_another_folder_leaves_the_old_run_alone(epochs):
    fit(old := best(save_last=True, save_top_k=-1))
    files, callback = contents("checkpoints"), repairing()
    _, model = fit(new := best(dirpath="resumed"), callback, ckpt_path=old.last_model_path, max_epochs=epochs)
    assert contents("checkpoints") == files
    assert Path(new.best_model_path).parent.name == "resumed"
    assert_repaired(callback, model, new.best_model_path)


def test_a_link_to_the_repaired_file_is_said_to_be_repaired(capsys):
    _, model = fit(saver := best(save_last="link"), repairing(), model=Project(best_epoch=2))
    assert same_weights(stored(saver.last_model_path)["state_dict"], model)
    assert f"So does {saver.last_model_path}" in capsys.readouterr().out


@pytest.mark.parametrize(("log_model", "weights"), [("all", "best"), (True, "best"), (True, "current")])
def test_mlflow_uploads_the_repaired_file(log_model, weights, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=Path("store").absolute().as_uri(), log_model=log_model)
    _, model = fit(best(filename="best"), callback := repairing(weights=weights), logger=logger)
    (uploaded,) = Path("store").rglob(Path(callback.result.provenance["checkpoint"]).name)
    assert_repaired(callback, model, uploaded)


class Zipped(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).parent.mkdir(exist_ok=True)
        torch.save(checkpoint, buffer := io.BytesIO())
        Path(path).write_bytes(gzip.compress(buffer.getvalue()))

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return torch.load(io.BytesIO(gzip.decompress(Path(path).read_bytes())), weights_only=weights_only)


@pytest.mark.parametrize("wrap", [lambda plugin: plugin, AsyncCheckpointIO])
def test_a_checkpoint_plugin_with_its_own_format(wrap):
    _, model = fit(saver := best(filename="best"), callback := repairing(), plugins=[wrap(Zipped())])
    assert_repaired(callback, model)
    assert same_weights(Zipped().load_checkpoint(saver.best_model_path)["state_dict"], model)
    assert nf.load_result(saver.best_model_path).mask == callback.result.mask
    assert sorted(os.listdir("checkpoints")) == ["best.ckpt", "best.ckpt.neufair"]  # noqa: PTH208


class Stateful(L.Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}


def test_objects_anywhere_in_a_checkpoint_are_kept_and_its_record_is_read_without_them():
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([np.dtypes.Float64DType]):
        fit(saver := best(), callback := repairing(), Stateful([Path("data"), np.float64(2)]))
        assert {*torch.serialization.get_safe_globals()} == {*allowed, np.dtypes.Float64DType}
    kept = torch.load(saver.best_model_path, weights_only=False)["callbacks"]["Stateful"]
    assert kept == {"state": [Path("data"), 2]}
    assert nf.load_result(saver.best_model_path).to_dict()["validation"] == callback.result.to_dict()["validation"]
    python("-c", f"import lightning_neufair as nf; assert nf.load_result({saver.best_model_path!r}).repaired")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_load_result_runs_no_code():
    fit(saver := best(), callback := repairing())
    checkpoint = stored(saver.best_model_path)
    torch.save(checkpoint | {"other": [Payload(), collections.defaultdict(list, a=[1]), {3}]}, "beside.ckpt")
    assert nf.load_result("beside.ckpt").mask == callback.result.mask
    torch.save(checkpoint | {"neufair": checkpoint["neufair"] | {"notes": Payload()}}, "inside.ckpt")
    with pytest.raises(ValueError, match="Restore it"):
        nf.load_result("inside.ckpt")
    assert not Path("ran").exists()


class Renaming(Project):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"model.{key}": value for key, value in checkpoint["state_dict"].items()}


@pytest.mark.parametrize(
    ("build", "others", "message"), [(Project, [Stateful(Payload())], "could run code"), (Renaming, [], "that name")]
)
def test_what_would_stop_the_write_shows_before_training(build, others, message):
    with pytest.raises(ValueError, match=message):
        fit(best(), repairing(), *others, model=(model := build()))
    assert model.trainer.global_step == 0
    assert not list(Path().rglob("*.ckpt"))


def test_a_remote_path_with_brackets(tmp_path):
    _, model = fit(saver := best(dirpath=f"memory://{tmp_path.name}/lr=[0.1]", save_top_k=-1), callback := repairing())
    assert_repaired(callback, model)
    assert nf.load_result(saver.best_model_path).mask == callback.result.mask
