"""Batches that are read once and can then be replayed, within a memory budget."""

import copy
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_neufair.support.errors import InputError, InputTypeError

# A stream may be endless, so it is cut at the first of these.
STREAM_BATCHES = 20_000
STREAM_ROWS = 2_000_000
STREAM_BYTES = 8 * 2**30


def copy_to(batch: Any, device: torch.device | str) -> Any:
    """Copy a batch, so that a step which pops keys or edits tensors in place gets the same batch each time."""
    if isinstance(batch, Tensor):
        return batch.detach().to(device, copy=True)
    if type(batch) in (list, tuple):
        return type(batch)(copy_to(part, device) for part in batch)
    if type(batch) is dict:
        return {key: copy_to(part, device) for key, part in batch.items()}
    if isinstance(batch, str | int | float):
        return batch
    if callable(getattr(batch, "to", None)):
        return copy.deepcopy(batch).to(device)
    return apply_to_collection(batch, Tensor, copy_to, device, allow_frozen=True)


def _arrays(batch: Any) -> Iterator[Tensor | np.ndarray]:
    if isinstance(batch, Tensor | np.ndarray):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _arrays(part)
    elif hasattr(batch, "__dict__"):
        yield from (part for part in vars(batch).values() if isinstance(part, Tensor | np.ndarray))


def has_length(data: Any) -> bool:
    try:
        len(data)
    except (TypeError, NotImplementedError):
        return False
    return True


class Padding(NamedTuple):
    """A repeated item that ends a shard: its batch, and how many items come before it there."""

    batch: int
    position: int

    def rows(self, batch_sizes: list[int]) -> int:
        """Its number of rows, if its batch was read. An item may give several, as each token of a text does."""
        return batch_sizes[-1] // (self.position + 1) if len(batch_sizes) == self.batch + 1 else 0


class Batches:
    """Batches in memory up to `budget` bytes, and after that in a private temporary file."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.bytes = 0
        self.rows = 0
        self.cut_short = False
        self.padding: Padding | None = None
        self._kept: Any = []
        self._offsets: list[int] = []
        self._file: IO[bytes] | None = None

    @classmethod
    def collect(cls, data: Iterable[Any], budget: float, name: str) -> "Batches":
        if isinstance(data, Tensor | Mapping | str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise InputTypeError(f"{name} must be an iterable of batches, such as a DataLoader or a list of batches.")
        if isinstance(data, Batches):
            batches = data
        elif isinstance(data, Sequence):
            batches = cls(budget)
            batches._kept = data  # It can be read again, so it needs no copy.
        else:
            batches = cls(budget)
            batches.extend(data, endless=not has_length(data))
        if not len(batches):
            raise InputError(f"{name} holds no batches. If it is an iterator that was already used, pass a new one.")
        return batches

    def extend(self, data: Iterable[Any], endless: bool) -> None:
        for batch in data:
            if endless and (len(self) >= STREAM_BATCHES or self.rows >= STREAM_ROWS or self.bytes >= STREAM_BYTES):
                self.cut_short = True
                break
            self.append(batch)

    def append(self, batch: Any) -> None:
        batch = copy_to(batch, "cpu")
        arrays = [array for array in _arrays(batch) if array.ndim]
        self.bytes += sum(array.nbytes for array in arrays)
        self.rows += len(arrays[0]) if arrays else 0
        if self.bytes <= self.budget:
            self._kept.append(batch)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the batches are released)
            weakref.finalize(self, self._file.close)
        self._offsets.append(self._file.seek(0, 2))
        pickle.dump(batch, self._file)

    def __len__(self) -> int:
        return len(self._kept) + len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        if index < len(self._kept):
            return self._kept[index]
        offset = self._offsets[index - len(self._kept)]
        assert self._file is not None
        self._file.seek(offset)
        return pickle.load(self._file)  # The file has no name, and only this object has written to it.

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))
