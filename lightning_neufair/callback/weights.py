"""Which weights a Trainer's repair starts from, and which file receives the repaired ones."""

import io
import os
import pkgutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec
import numpy as np
import torch
from torch import Tensor

from lightning_neufair.callback.loaders import averaged_copies
from lightning_neufair.masking.layers import plain_name
from lightning_neufair.repair.result import RepairResult, result_in
from lightning_neufair.results.checkpoint import (
    KEY,
    UNAVERAGED,
    UNAVERAGED_ORIGINAL,
    read_checkpoint,
    write_checkpoint,
)
from lightning_neufair.support.files import read_tensors
from lightning_neufair.support.process_group import ProcessGroup

OPTIMIZER_STATE = ("optimizer_states", "lr_schedulers", "loops")
AVERAGING_STATE = ("averaging_state", UNAVERAGED, UNAVERAGED_ORIGINAL)


def _hyperparameters(trainer: Any) -> io.BytesIO:
    """The module's and the datamodule's, as a checkpoint would hold them, and NumPy's ways of storing numbers."""
    owners = (owner.hparams for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None)
    contents = [dict(each) if isinstance(each, dict) else each for each in owners]
    buffer = io.BytesIO()
    torch.save({"hyperparameters": contents, "numpy": [np.float64(0), np.zeros(1)]}, buffer)
    return io.BytesIO(buffer.getvalue())


@contextmanager
def _trusting_own_classes(trainer: Any) -> Iterator[None]:
    """Let a checkpoint hold NumPy's numbers, and the classes and activations in the running hyperparameters."""
    allowed: list[Any] = [type(np.dtype(code)) for code in "?bBhilqefd"]
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(_hyperparameters(trainer)):
        found = pkgutil.resolve_name(name)
        if isinstance(found, type) or name.startswith(
            ("torch.nn.functional.", "torch._C._nn.", "numpy._core.multiarray.")
        ):
            allowed.append((found, name))
    with torch.serialization.safe_globals(allowed):
        yield


def check_loadable(trainer: Any) -> None:
    """Find out before training whether its checkpoints can be read without running code."""
    if trainer.checkpoint_callback is not None:
        with _trusting_own_classes(trainer):
            read_tensors(_hyperparameters(trainer), "A checkpoint with this module's hyperparameters")


@contextmanager
def restored_on_failure(module: Any) -> Iterator[None]:
    saved = {key: value.to("cpu", copy=True) for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    try:
        yield
    except BaseException:
        module.load_state_dict(saved, strict=False)
        raise


def rescue(trainer: Any) -> str:
    """Save the trained weights as they are, and say where."""
    path = os.path.join(trainer.default_root_dir, f"unrepaired-{uuid.uuid4().hex[:8]}.ckpt")  # noqa: PTH118 (a URL)
    path = trainer.strategy.broadcast(path)
    with suppress(OSError):
        trainer.save_checkpoint(path)
    system, target = fsspec.url_to_fs(path)
    if not system.exists(target):  # Lightning passes over a refused write in silence.
        return "The module still holds its trained weights, which could not be saved."
    return f"The trained, unrepaired weights are in {path}."


def result_of(trainer: Any) -> RepairResult | None:
    """The record in the Trainer's `ckpt_path`. Lightning shows a weights-only checkpoint to no callback."""
    with _trusting_own_classes(trainer):
        return result_in(read_checkpoint(trainer.ckpt_path), trainer.ckpt_path)


class Source:
    """The weights to repair: those of the Trainer's best checkpoint, or those in memory."""

    def __init__(self, trainer: Any, prefer_best: bool, ranks: ProcessGroup) -> None:
        self.trainer, self.module, self.ranks = trainer, trainer.lightning_module, ranks
        self.fitted = trainer.state.fn == "fit"
        # The first ModelCheckpoint is the one that ckpt_path="best" means.
        self.saver: Any = trainer.checkpoint_callback if self.fitted else None
        path = getattr(self.saver, "best_model_path", "") if self.fitted else trainer.ckpt_path
        self.path = ranks.gather(str(path or ""))[0]
        # Without a monitor, the "best" file is merely the latest, and can lag behind the weights in memory.
        self.is_best = bool(prefer_best and self.path and getattr(self.saver, "monitor", None))
        self.checkpoint: dict[str, Any] = {}

    @property
    def description(self) -> str:
        return f"the best checkpoint, {self.path}" if self.is_best else "the weights in memory"

    def load(self) -> None:
        """Give the module on every rank the same weights, with any earlier repair of the checkpoint undone."""
        if self.path and self.ranks.rank == 0:
            with _trusting_own_classes(self.trainer):
                self.checkpoint = read_checkpoint(self.path)
            if self.is_best:
                loaded = self.checkpoint | {"state_dict": self.checkpoint["state_dict"].copy()}
                self.module.on_load_checkpoint(loaded)
                self.module.load_state_dict(loaded["state_dict"], strict=self.module.strict_loading)
            if earlier := result_in(self.checkpoint, self.path):
                (earlier.mask.undo if self.is_best else earlier.mask.undo_if_applied)(self.module)
                earlier.mask.undo_if_applied(self.checkpoint["state_dict"])
        self.ranks.copy_from_first([*self.module.parameters(), *self.module.buffers()])
        self._same_weights = self.ranks.gather(self.is_best or self._holds_module_weights())[0]

    def store(self, result: RepairResult) -> str | None:
        """Write the module's weights and the record. Return the path, or None if no file needs them."""
        path = self._write(result)
        for copy in averaged_copies(self.trainer):
            copy.load_state_dict(self.module.state_dict(), strict=False)
        return path

    def _write(self, result: RepairResult) -> str | None:
        had_record = self.ranks.gather(KEY in self.checkpoint)[0]
        in_place = self.fitted and self._same_weights
        if not self.path or not (result.repaired or (had_record and in_place)):
            return None
        path = self.path if in_place else f"{self.path.removesuffix('.ckpt').removesuffix('-repaired')}-repaired.ckpt"
        becomes_best = self.fitted and not in_place and not self.saver.monitor
        if self.ranks.rank == 0:
            checkpoint = self.checkpoint
            if not self._same_weights:
                # The callbacks' state points at other files, and an earlier step's optimizer state at other weights.
                stale = AVERAGING_STATE + OPTIMIZER_STATE * (checkpoint.get("global_step") != self.trainer.global_step)
                checkpoint = {key: value for key, value in checkpoint.items() if key not in stale} | {"callbacks": {}}
            with _trusting_own_classes(self.trainer):
                write_checkpoint(checkpoint, self.module, result, path)
        self.ranks.gather(None)  # No rank goes on until the file is there.
        if becomes_best:
            self.saver.best_model_path = path
        return path

    def _holds_module_weights(self) -> bool:
        stored = self.checkpoint.get("state_dict")
        state = {plain_name(key): value for key, value in self.module.state_dict().items()}
        return stored is not None and all(
            plain_name(key) in state and torch.equal(value.cpu(), state[plain_name(key)].cpu().to(value.dtype))
            for key, value in stored.items()
            if isinstance(value, Tensor)
        )
