"""Batches that are read once and can then be replayed, within a memory budget."""

import copy
import pickle
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import IO, Any, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_neufair.support.errors import InputError, InputTypeError

# A stream may be endless, so it is cut at the first of these.
STREAM_BATCHES = 20_000
STREAM_ROWS = 2_000_000
STREAM_BYTES = 8 * 2**30


@runtime_checkable
class _Array(Protocol):
    """NumPy's, pandas' and their like."""

    def __array__(self) -> Any: ...


def copy_to(batch: Any, device: torch.device | str) -> Any:
    """Copy a batch, so that a step which pops keys or edits arrays in place gets the same batch each time.

    A loader may also refill one buffer for every batch.
    """
    if isinstance(batch, Tensor):
        return batch.detach().to(device, copy=True)
    if type(batch) in (list, tuple):
        return type(batch)(copy_to(part, device) for part in batch)
    if type(batch) is dict:
        return {key: copy_to(part, device) for key, part in batch.items()}
    if isinstance(batch, str | int | float):
        return batch
    if isinstance(batch, _Array):
        return copy.deepcopy(batch)
    if callable(getattr(batch, "to", None)):
        return copy.deepcopy(batch).to(device)
    if isinstance(batch, Mapping | Sequence) or is_dataclass(batch):
        return apply_to_collection(batch, (Tensor, _Array), copy_to, device, allow_frozen=True)
    return copy.deepcopy(batch) if next(columns_of(batch), None) is not None else batch


def columns_of(batch: Any) -> Iterator[Any]:
    """The parts of a batch that may have an entry for each row: arrays, and lists of texts."""
    if hasattr(batch, "__array__"):
        if getattr(batch, "ndim", None):
            yield batch
    elif isinstance(batch, list | tuple) and batch and all(isinstance(part, str) for part in batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from columns_of(part)
    elif hasattr(batch, "__dict__"):
        yield from (part for part in vars(batch).values() if hasattr(part, "__array__") and getattr(part, "ndim", None))


def has_length(data: Any) -> bool:
    try:
        len(data)
    except (TypeError, NotImplementedError):
        return False
    return True


class Batches:
    """Batches in memory up to `budget` bytes, and after that in a private temporary file."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.bytes = 0
        self.rows = 0
        self.cut_short = False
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

    @property
    def is_full(self) -> bool:
        """Whether a stream should be cut here."""
        return len(self) >= STREAM_BATCHES or self.rows >= STREAM_ROWS or self.bytes >= STREAM_BYTES

    def extend(self, data: Iterable[Any], endless: bool) -> None:
        for batch in data:
            if endless and self.is_full:
                self.cut_short = True
                break
            self.append(batch)

    def append(self, batch: Any) -> None:
        batch = copy_to(batch, "cpu")
        columns = list(columns_of(batch))
        self.bytes += sum(each.nbytes if hasattr(each, "nbytes") else sys.getsizeof(each) for each in columns)
        self.rows += len(columns[0]) if columns else 0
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
