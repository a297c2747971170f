"""The processes that repair one model together, each holding a shard of the rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class ProcessGroup:
    """A process group of one, and the interface of larger ones."""

    rank = 0
    size = 1

    def sum(self, values: Tensor) -> Tensor:
        """Sum over ranks. Gradients flow into this rank's share."""
        return values

    def sum_counts(self, counts: np.ndarray) -> np.ndarray:
        return counts

    def gather(self, value: T) -> list[T]:
        return [value]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the first rank's."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Make an error on any rank inside this block an error on every rank."""
        yield


class OtherRankFailed(RuntimeError):
    """Raised on the healthy ranks, with the failed rank's message."""


class DistributedProcessGroup(ProcessGroup):
    """The default process group. Each exchange starts with a failure sync, which a failed rank answers too."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def sum(self, values: Tensor) -> Tensor:
        self._sync_failures()
        total = values.detach().to(self.device, copy=True).contiguous()
        dist.all_reduce(total)
        # Adding an exact zero keeps the gradient, and leaves every rank with the same bits.
        return total.to(values.device) + (values - values.detach())

    def sum_counts(self, counts: np.ndarray) -> np.ndarray:
        return self.sum(torch.from_numpy(counts)).numpy()

    def gather(self, value: T) -> list[T]:
        self._sync_failures()
        return self._gather(value)

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        self._sync_failures()
        for tensor in tensors:
            shared = tensor.detach().to(self.device, copy=True).contiguous()
            dist.broadcast(shared, src=0)
            tensor.detach().copy_(shared)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except OtherRankFailed:
            raise
        except Exception as error:
            self._sync_failures(f"rank {self.rank}: {type(error).__name__}: {error}")
            raise
        self._sync_failures()

    def _sync_failures(self, failure: str = "") -> None:
        failed = torch.tensor([int(bool(failure))], device=self.device)
        dist.all_reduce(failed)
        if failed.item():
            failures = "; ".join(filter(None, self._gather(failure)))
            if not failure:
                raise OtherRankFailed(f"The model is not repaired, because of an error on {failures}")

    def _gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values
