"""The repair's record in a checkpoint.

The repaired weights are the checkpoint's ordinary `state_dict`, so every way of loading gives the repaired
model. The record, under a key of its own, holds the figures and what it takes to undo the repair.
"""

import hashlib
import os
import zipfile
from collections.abc import Collection, Mapping
from typing import Any

import fsspec
from torch import Tensor, nn

from lightning_neufair.masking.layers import plain_name
from lightning_neufair.results.records import write_repair
from lightning_neufair.results.result import RepairRecord
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import PathLike, load_tensors, save_tensors
from lightning_neufair.support.inert_loading import read_entry

KEY = "neufair"
BESIDE = ".neufair"
# WeightAveraging loads this entry into the module in place of `state_dict`, so it is repaired too. What it
# held, the weights that training resumes from, moves to the second key.
UNAVERAGED, UNAVERAGED_ORIGINAL = "current_model_state", "neufair_current_model_state"


def read_record(path: PathLike) -> Any:
    """A checkpoint's record, or None, whatever else the checkpoint holds. No code runs."""
    system, source = fsspec.url_to_fs(os.fspath(path))
    with system.open(source, "rb") as file:
        if not zipfile.is_zipfile(file) and system.exists(source + BESIDE):
            beside = load_tensors(os.fspath(path) + BESIDE)
            return beside.get(KEY) if beside.get("sha256") == _digest(path) else None
        try:
            return read_entry(file, KEY)
        except Exception as error:  # A damaged file can fail in the unpickler with almost any type.
            raise InputError(f"{path} is truncated, or was not written by torch. Restore it from a copy.") from error


def keep_record_readable(record: dict[str, Any], path: PathLike) -> None:
    """Write the record beside a checkpoint that a CheckpointIO has stored in a format of its own."""
    system, source = fsspec.url_to_fs(os.fspath(path))
    if system.isfile(source):
        with system.open(source, "rb") as file:
            if not zipfile.is_zipfile(file):
                save_tensors({KEY: record, "sha256": _digest(path)}, os.fspath(path) + BESIDE)


def _digest(path: PathLike) -> str:
    system, source = fsspec.url_to_fs(os.fspath(path))
    with system.open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_stored(checkpoint: Mapping[str, Any], model: nn.Module, layers: Collection[str]) -> None:
    """A checkpoint may leave frozen weights out, and gets the repaired ones added. Renamed ones it cannot take."""
    stored = set(map(plain_name, checkpoint["state_dict"]))
    missing = [name for name in layers if f"{name}.weight".lstrip(".") not in stored]
    if missing and getattr(model, "strict_loading", True):
        raise InputError(
            f"The checkpoints do not store the weight of {missing[0]!r} under that name, so a repair cannot be written "
            "to them. Keep that key as it is in on_save_checkpoint, or call repair_model and save the model."
        )


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    checkpoint = load_tensors(path)
    if not isinstance(checkpoint.get("state_dict"), Mapping):
        raise InputError(f"{path} is not a Lightning checkpoint: it has no state_dict. Check the path.")
    return checkpoint


def repaired_checkpoint(checkpoint: Mapping[str, Any], model: nn.Module, result: RepairRecord) -> dict[str, Any]:
    """`checkpoint` with the model's weights and the result's record."""
    check_stored(checkpoint, model, result.mask.changed_layers)
    state = checkpoint["state_dict"].copy()
    stored_as = {plain_name(key): key for key in state}
    for key, value in model.state_dict().items():
        name = plain_name(key)
        if name not in stored_as and name.rpartition(".")[0] in result.mask.changed_layers:
            stored_as[name] = key
        if name in stored_as and isinstance(value, Tensor):
            state[stored_as[name]] = value.cpu()
    contents = {key: value for key, value in checkpoint.items() if key != KEY} | {"state_dict": state}
    if UNAVERAGED_ORIGINAL in contents:
        contents[UNAVERAGED] = contents.pop(UNAVERAGED_ORIGINAL)
    if result.repaired:
        contents[KEY] = write_repair(result)
        if UNAVERAGED in contents:
            contents[UNAVERAGED_ORIGINAL], contents[UNAVERAGED] = contents[UNAVERAGED], state
    return contents
