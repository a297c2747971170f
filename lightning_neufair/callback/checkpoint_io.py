"""Reading and replacing a Trainer's checkpoints through its own CheckpointIO, without running code."""

import io
import os
import pickle
import pkgutil
import posixpath
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec
import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_neufair.callback.loaders import dump_checkpoint
from lightning_neufair.callback.processes import is_a
from lightning_neufair.results.checkpoint import KEY, UNAVERAGED, check_stored, keep_record_readable
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import copy_over, explaining_refusals, save_tensors

TRUSTED_FUNCTIONS = ("torch.nn.functional.", "torch._C._nn.", "numpy._core.multiarray.")


class Checkpoints:
    """Every rank must create it, since that takes a checkpoint of the running fit to see what one holds."""

    def __init__(self, trainer: Any) -> None:
        self.module, self.plugin = trainer.lightning_module, trainer.strategy.checkpoint_io
        while is_a(self.plugin, "AsyncCheckpointIO"):
            self.plugin.teardown()  # Waits for its writes. Ours must be done when they return.
            self.plugin = self.plugin.checkpoint_io
        self.sample = dump_checkpoint(trainer)
        for key in self.sample.keys() & {"state_dict", "optimizer_states", UNAVERAGED}:
            self.sample[key] = apply_to_collection(
                self.sample[key], Tensor, lambda each: torch.zeros(0, dtype=each.dtype)
            )

    def read(self, path: str) -> dict[str, Any]:
        with self._trusting_own_classes(), explaining_refusals(path, pickle.UnpicklingError):
            return self.plugin.load_checkpoint(path, weights_only=True)

    def write(self, contents: dict[str, Any], path: str) -> None:
        """A failure leaves any file at `path` as it was."""
        if type(self.plugin).__name__ == "TorchCheckpointIO":  # Whose own write is not atomic, and can fail in silence.
            with self._trusting_own_classes():
                return save_tensors(contents, path)
        with self._staged(contents, path) as staged:
            system, source = fsspec.url_to_fs(staged)
            if system.isfile(source):
                copy_over(staged, path)
            else:  # The plugin keeps its checkpoints elsewhere.
                self.plugin.save_checkpoint(contents, path)
        if KEY in contents:
            keep_record_readable(contents[KEY], path)

    def rehearse(self, folder: str, layers: Collection[str]) -> None:
        """Write a checkpoint without weights and read it back, so that what would stop the repair shows now."""
        check_stored(self.sample, self.module, layers)
        with self._staged(self.sample | {KEY: {}}, posixpath.join(folder, "trial.ckpt")):
            pass

    @contextmanager
    def _staged(self, contents: dict[str, Any], path: str) -> Iterator[str]:
        """Yield a path beside `path` from which the plugin has read the contents back."""
        stem, suffix = os.path.splitext(path)  # noqa: PTH122 (a URL)
        staged = f"{stem}.{uuid.uuid4().hex[:8]}.partial{suffix}"
        try:
            self.plugin.save_checkpoint(contents, staged)
            with self._trusting_own_classes(), explaining_refusals("This fit's checkpoint", pickle.UnpicklingError):
                back = self.plugin.load_checkpoint(staged, weights_only=True)
            if KEY in contents and KEY not in back:
                raise InputError(
                    f"{type(self.plugin).__name__} does not keep the checkpoint's key {KEY!r}, which records the "
                    "repair. Have it store every key, or call repair_model and save the model."
                )
            yield staged
        finally:
            with suppress(OSError):
                system, source = fsspec.url_to_fs(staged)
                system.rm_file(source) if system.isfile(source) else self.plugin.remove_checkpoint(staged)

    @contextmanager
    def _trusting_own_classes(self) -> Iterator[None]:
        """Let a checkpoint hold NumPy's numbers, and the classes and activations that the running fit's does."""
        torch.save([self.sample, np.float64(0), np.zeros(1)], buffer := io.BytesIO())
        buffer.seek(0)
        allowed: list[Any] = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
            found = pkgutil.resolve_name(name)
            if isinstance(found, type) or name.startswith(TRUSTED_FUNCTIONS):
                allowed.append((found, name))
        # On leaving, torch removes all that it was given, the user's own entries among them.
        users = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([each for each in allowed if each not in users]):
            yield
