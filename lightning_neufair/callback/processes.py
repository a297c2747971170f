"""The Trainer's processes: which strategies can be repaired, and how a worker's result gets home."""

import os
import shutil
import tempfile
import uuid
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_neufair.repair.result import RepairResult
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import load_tensors, save_tensors
from lightning_neufair.support.process_group import DistributedProcessGroup, ProcessGroup

SHARDED = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy", "XLAStrategy"}


def is_a(thing: object, *names: str) -> bool:
    """isinstance by name, since `lightning.pytorch` and `pytorch_lightning` each have their own classes."""
    return any(kind.__name__ in names for kind in type(thing).__mro__)


def check_strategy(trainer: Any) -> None:
    if is_a(trainer.strategy, *SHARDED):
        raise InputError(
            f"NeuFairRepair cannot run under {type(trainer.strategy).__name__}, where a process may hold only part "
            "of the weights. Train without the callback, load the whole model, and call repair_model on it; "
            "or use strategy='ddp'."
        )


def is_spawned(trainer: Any) -> bool:
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def process_group_of(trainer: Any) -> ProcessGroup:
    return (
        DistributedProcessGroup(trainer.strategy.root_device)
        if trainer.world_size > 1 and dist.is_initialized()
        else ProcessGroup()
    )


class ResultStore:
    """Holds a result, and carries one from spawned or forked workers, which return no callback state."""

    def __init__(self) -> None:
        self._result: RepairResult | None = None
        self._owner = os.getpid()
        self._written = False
        self._folder = Path(tempfile.gettempdir()) / f"neufair-{uuid.uuid4().hex}"
        weakref.finalize(self, _remove, self._folder, self._owner)

    def get(self) -> RepairResult | None:
        path = self._folder / "result.pt"
        if not self._written and path.exists():
            record = load_tensors(path)
            self._result = None
            if record:
                hashes = record["hashes"] if record["hashes"] is None else record["hashes"].numpy()
                self._result = replace(RepairResult.from_record(record["result"], path), searched_hashes=hashes)
            if os.getpid() == self._owner:
                path.unlink()
        return self._result

    def put(self, result: RepairResult | None, trainer: Any) -> None:
        self.get()  # An older file must not be read after this.
        self._result = result
        self._written = is_spawned(trainer)
        if self._written and trainer.local_rank == 0:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            hashes = None if result is None or result.searched_hashes is None else torch.tensor(result.searched_hashes)
            save_tensors({"result": result.to_record(), "hashes": hashes} if result else {}, self._folder / "result.pt")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
