"""Which weights a Trainer's repair starts from, and which file receives the repaired ones."""

import copy
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from lightning_neufair.callback.checkpoint_io import Checkpoints
from lightning_neufair.callback.loaders import averaged_copies
from lightning_neufair.masking.layers import plain_name
from lightning_neufair.repair.result import RepairResult, result_in
from lightning_neufair.results.checkpoint import (
    KEY,
    UNAVERAGED,
    UNAVERAGED_ORIGINAL,
    repaired_checkpoint,
)
from lightning_neufair.support.process_group import ProcessGroup

OPTIMIZER_STATE = ("optimizer_states", "lr_schedulers", "loops")
AVERAGING_STATE = ("averaging_state", UNAVERAGED, UNAVERAGED_ORIGINAL)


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
        trainer.strategy.checkpoint_io.teardown()  # Waits for an asynchronous write.
    system, target = fsspec.url_to_fs(path)
    if not system.exists(target):  # Lightning passes over a refused write in silence.
        return "The module still holds its trained weights, which could not be saved."
    return f"The trained, unrepaired weights are in {path}."


class Inherited(NamedTuple):
    """What a ModelCheckpoint called best when a fit began, where that is another run's file."""

    path: str
    score: float | None

    @classmethod
    def of(cls, saver: Any) -> "Inherited":
        score = getattr(saver, "best_model_score", None)
        return cls(str(getattr(saver, "best_model_path", "")), None if score is None else float(score))


def inherited_best(trainer: Any, continues: bool) -> Inherited | None:
    """A fit owns an earlier best file only if it `continues` that training, and in the same folder."""
    saver, best = trainer.checkpoint_callback, Inherited.of(trainer.checkpoint_callback)
    if not best.path or (continues and _resolved(best.path).startswith(_resolved(saver.dirpath) + "/")):
        return None
    return best


def _resolved(path: Any) -> str:
    system, name = fsspec.url_to_fs(os.fspath(path))
    return os.path.realpath(name) if isinstance(system, LocalFileSystem) else name.rstrip("/")


def links_to(trainer: Any, path: str) -> list[str]:
    """The files of `save_last="link"` that are this one under another name."""
    lasts = [str(getattr(saver, "last_model_path", "")) for saver in trainer.checkpoint_callbacks]
    return [last for last in lasts if last and last != path and _resolved(last) == _resolved(path)]


class Source:
    """The weights to repair: those of the Trainer's best checkpoint, or those in memory."""

    def __init__(self, trainer: Any, prefer_best: bool, ranks: ProcessGroup, inherited: Inherited | None) -> None:
        self.trainer, self.module, self.ranks = trainer, trainer.lightning_module, ranks
        self.fitted = trainer.state.fn == "fit"
        # The first ModelCheckpoint is the one that ckpt_path="best" means.
        self.saver: Any = trainer.checkpoint_callback
        path = getattr(self.saver, "best_model_path", "") if self.fitted else trainer.ckpt_path
        self.path = ranks.gather(str(path or ""))[0]
        # Without a monitor, the "best" file is merely the latest, and can lag behind the weights in memory.
        self.is_best = bool(prefer_best and self.path and self.fitted and getattr(self.saver, "monitor", None))
        self.checkpoint: dict[str, Any] = {}
        self.is_foreign = ranks.gather(self.fitted and inherited == Inherited.of(self.saver))[0]
        if self.is_foreign:
            # This fit has saved no best file, so its weights get one, and the other run's is neither read nor replaced.
            self.path = ranks.gather(posixpath.join(str(self.saver.dirpath), f"fit-{uuid.uuid4().hex[:8]}.ckpt"))[0]
            self.is_best, self.saver.best_model_path = False, self.path
            trainer.save_checkpoint(self.path, self.saver.save_weights_only)
        self.files = Checkpoints(trainer) if self.path else None

    @property
    def description(self) -> str:
        if self.is_foreign:
            return "the weights in memory, since the ModelCheckpoint's best file was another fit's"
        return f"the best checkpoint, {self.path}" if self.is_best else "the weights in memory"

    def load(self) -> None:
        """Give the module on every rank the same weights, with any earlier repair of the checkpoint undone."""
        if self.files and self.ranks.rank == 0:
            self.checkpoint = self.files.read(self.path)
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
        for average in averaged_copies(self.trainer):
            average.load_state_dict(self.module.state_dict(), strict=False)
        if path and self.ranks.rank == 0 and self.trainer.checkpoint_callback:
            self._tell_loggers(path)
        return path

    def _tell_loggers(self, path: str) -> None:
        """Loggers upload the files that a ModelCheckpoint names, when it says that it has saved."""
        saver = self.trainer.checkpoint_callback
        if getattr(saver, "best_model_path", path) != path:
            saver = copy.copy(saver)
            saver.best_model_path = path
        for logger in self.trainer.loggers:
            logger.after_save_checkpoint(saver)

    def _write(self, result: RepairResult) -> str | None:
        had_record = self.ranks.gather(KEY in self.checkpoint)[0]
        in_place = self.fitted and self._same_weights
        if not self.files or not (result.repaired or (had_record and in_place)):
            return None
        path = self.path if in_place else f"{self.path.removesuffix('.ckpt').removesuffix('-repaired')}-repaired.ckpt"
        becomes_best = self.fitted and not in_place and not self.saver.monitor
        if self.ranks.rank == 0:
            checkpoint = self.checkpoint
            if not self._same_weights:
                # The callbacks' state points at other files, and an earlier step's optimizer state at other weights.
                stale = AVERAGING_STATE + OPTIMIZER_STATE * (checkpoint.get("global_step") != self.trainer.global_step)
                checkpoint = {key: value for key, value in checkpoint.items() if key not in stale} | {"callbacks": {}}
            self.files.write(repaired_checkpoint(checkpoint, self.module, result), path)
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
