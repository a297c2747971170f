"""Which weights a Trainer's repair starts from, and which file receives the repaired ones."""

import io
import os
import pkgutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_neufair.checkpoint import (
    KEY,
    UNAVERAGED,
    UNAVERAGED_ORIGINAL,
    read_checkpoint,
    result_in,
    write_checkpoint,
)
from lightning_neufair.files import read_tensors
from lightning_neufair.fitting.loaders import averaged_copies
from lightning_neufair.result import RepairResult
from lightning_neufair.team import Team

TRAINING_STATE = (
    "optimizer_states",
    "lr_schedulers",
    "loops",
    "callbacks",
    "averaging_state",
    UNAVERAGED,
    UNAVERAGED_ORIGINAL,
)


def _hyperparameters(trainer: Any) -> io.BytesIO:
    buffer = io.BytesIO()
    owners = (owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None)
    torch.save({index: dict(owner.hparams) for index, owner in enumerate(owners)}, buffer)
    return io.BytesIO(buffer.getvalue())


@contextmanager
def _trusting_own_classes(trainer: Any) -> Iterator[None]:
    """Let a checkpoint hold the classes, such as Path, that the running module's hyperparameters do."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(_hyperparameters(trainer))
    classes: list[Any] = [(found, name) for name in names if isinstance(found := pkgutil.resolve_name(name), type)]
    with torch.serialization.safe_globals(classes):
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
    try:
        trainer.save_checkpoint(path)
    except OSError:
        return "The module still holds its trained weights."
    return f"The trained, unrepaired weights are in {path}."


class Source:
    """The weights to repair: those of the Trainer's best checkpoint, or those in memory."""

    def __init__(self, trainer: Any, prefer_best: bool, team: Team) -> None:
        self.trainer, self.module, self.team = trainer, trainer.lightning_module, team
        self.fitted = trainer.state.fn == "fit"
        # The first ModelCheckpoint is the one that ckpt_path="best" means.
        self.saver: Any = trainer.checkpoint_callback if self.fitted else None
        path = getattr(self.saver, "best_model_path", "") if self.fitted else trainer.ckpt_path
        self.path = team.gather(str(path or ""))[0]
        # Without a monitor, the "best" file is merely the latest, and can lag behind the weights in memory.
        self.is_best = bool(prefer_best and self.path and getattr(self.saver, "monitor", None))
        self.checkpoint: dict[str, Any] = {}

    @property
    def description(self) -> str:
        return f"the best checkpoint, {self.path}" if self.is_best else "the weights in memory"

    def load(self) -> None:
        """Give the module on every rank the same weights, with any earlier repair of the checkpoint undone."""
        if self.path and self.team.rank == 0:
            with _trusting_own_classes(self.trainer):
                self.checkpoint = read_checkpoint(self.path)
            if self.is_best:
                loaded = self.checkpoint | {"state_dict": self.checkpoint["state_dict"].copy()}
                self.module.on_load_checkpoint(loaded)
                self.module.load_state_dict(loaded["state_dict"], strict=self.module.strict_loading)
            if earlier := result_in(self.checkpoint, self.path):
                (earlier.mask.undo if self.is_best else earlier.mask.undo_if_applied)(self.module)
                earlier.mask.undo_if_applied(self.checkpoint["state_dict"])
        self.team.copy_from_first([*self.module.parameters(), *self.module.buffers()])
        self._same_weights = self.team.gather(self.is_best or self._holds_module_weights())[0]

    def store(self, result: RepairResult) -> str | None:
        """Write the module's weights and the record. Return the path, or None if no file needs them."""
        for copy in averaged_copies(self.trainer):
            copy.load_state_dict(self.module.state_dict(), strict=False)
        had_record = self.team.gather(KEY in self.checkpoint)[0]
        in_place = self.fitted and self._same_weights
        if not self.path or not (result.repaired or (had_record and in_place)):
            return None
        path = self.path if in_place else f"{self.path.removesuffix('.ckpt').removesuffix('-repaired')}-repaired.ckpt"
        becomes_best = self.fitted and not in_place and not self.saver.monitor
        if self.team.rank == 0:
            checkpoint = self.checkpoint
            if not self._same_weights:  # The file's optimizer state and progress belong to other weights.
                checkpoint = {key: value for key, value in checkpoint.items() if key not in TRAINING_STATE}
            with _trusting_own_classes(self.trainer):
                write_checkpoint(checkpoint, self.module, result, path)
        self.team.gather(None)  # No rank goes on until the file is there.
        if becomes_best:
            self.saver.best_model_path = path
        return path

    def _holds_module_weights(self) -> bool:
        stored, state = self.checkpoint.get("state_dict"), self.module.state_dict()
        return stored is not None and all(
            key in state and torch.equal(value.cpu(), state[key].cpu().to(value.dtype))
            for key, value in stored.items()
            if isinstance(value, Tensor)
        )
