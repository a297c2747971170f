"""The repair's record in a checkpoint.

The repaired weights are the checkpoint's ordinary `state_dict`, so every way of loading gives the repaired
model. The record, under a key of its own, holds the figures and what it takes to undo the repair.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_neufair.masking.layers import plain_name
from lightning_neufair.results.records import write_repair
from lightning_neufair.results.result import RepairRecord
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import PathLike, load_tensors, save_tensors

KEY = "neufair"
# WeightAveraging loads this entry into the module in place of `state_dict`, so it is repaired too. What it
# held, the weights that training resumes from, moves to the second key.
UNAVERAGED, UNAVERAGED_ORIGINAL = "current_model_state", "neufair_current_model_state"


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    checkpoint = load_tensors(path)
    if not isinstance(checkpoint.get("state_dict"), Mapping):
        raise InputError(f"{path} is not a Lightning checkpoint: it has no state_dict. Check the path.")
    return checkpoint


def write_checkpoint(checkpoint: Mapping[str, Any], model: nn.Module, result: RepairRecord, path: PathLike) -> None:
    """Write `checkpoint` with the model's weights and the result's record. A failure leaves `path` as it was."""
    state = checkpoint["state_dict"].copy()
    stored_as = {plain_name(key): key for key in state}
    for key, value in model.state_dict().items():
        name = plain_name(key)
        if name not in stored_as and name.rpartition(".")[0] in result.mask.changed_layers:
            if getattr(model, "strict_loading", True):
                raise InputError(
                    f"{path} does not store the weight {name!r} under that name, so the repair cannot be written to "
                    "it. Keep that key as it is in on_save_checkpoint, or call repair_model and save the model."
                )
            stored_as[name] = key  # A checkpoint may leave frozen weights out, but never the repaired ones.
        if name in stored_as and isinstance(value, Tensor):
            state[stored_as[name]] = value.cpu()
    contents = {key: value for key, value in checkpoint.items() if key != KEY} | {"state_dict": state}
    if UNAVERAGED_ORIGINAL in contents:
        contents[UNAVERAGED] = contents.pop(UNAVERAGED_ORIGINAL)
    if result.repaired:
        contents[KEY] = write_repair(result)
        if UNAVERAGED in contents:
            contents[UNAVERAGED_ORIGINAL], contents[UNAVERAGED] = contents[UNAVERAGED], state
    save_tensors(contents, path)
