"""The counts table of soft decisions, through which gradients flow."""

from functools import cached_property

import torch
from torch import Tensor

from lightning_neufair.metrics.counts import BLOCK_VALUES

MOST_CLASSES_AS_SHARES = 12  # With more, each row has one label, so that the cost stays at rows times classes.


class SoftCounter:
    """Sums values over the rows of each output, attribute, group and label.

    `groups` is [row, attribute], and `labels` is each row's weighted share of each label, as [row, output, label].
    """

    def __init__(self, groups: Tensor, num_groups: int, labels: Tensor) -> None:
        self.groups, self.labels = groups, labels
        self.shape = labels.shape[1], groups.shape[1], num_groups, labels.shape[2]
        self._block_rows = max(1, BLOCK_VALUES // torch.Size(self.shape).numel())

    def sums(self, values: Tensor) -> Tensor:
        """From [candidate, row, output, column] to [candidate, output, attribute, group, label, column]."""
        right = values.permute(2, 1, 0, 3).flatten(2)
        with torch.autocast(values.device.type, enabled=False):
            if self.shape[-1] > MOST_CLASSES_AS_SHARES:
                sums = self._scattered(right[0])
            elif len(self.groups) <= self._block_rows:
                sums = self._all_cells @ right  # A product, because scattered sums on a GPU add in no fixed order.
            else:
                starts = range(0, len(self.groups), self._block_rows)
                blocks = zip(starts, right.split(self._block_rows, dim=1), strict=True)
                sums = sum((self._cells(start) @ block for start, block in blocks), right.new_zeros(()))
        return sums.view(*self.shape, len(values), values.shape[-1]).movedim(-2, 0)

    def table(self, decisions: Tensor) -> Tensor:
        """From a task's soft decisions, which list only the second of two."""
        sums = self.sums(decisions)
        return sums if sums.shape[-1] > 1 else torch.cat([self.totals - sums, sums], dim=-1)

    @cached_property
    def totals(self) -> Tensor:
        return self.sums(self.labels.new_ones(1, *self.labels.shape[:2], 1))

    @cached_property
    def _all_cells(self) -> Tensor:
        return self._cells(0)

    def _cells(self, start: int) -> Tensor:
        """Each row's share of each cell, as [output, cell, row], for one block of rows."""
        groups, labels = (each[start : start + self._block_rows] for each in (self.groups, self.labels))
        members = groups.T[:, None] == torch.arange(self.shape[2], device=groups.device)[:, None]
        return (members[:, :, None] * labels.permute(1, 2, 0).contiguous()[:, None, None]).flatten(1, 3)

    @cached_property
    def _own_labels(self) -> tuple[Tensor, Tensor]:
        weights, labels = self.labels[:, 0].max(dim=1, keepdim=True)
        return weights, (self.groups * self.shape[-1] + labels).T.contiguous()

    def _scattered(self, values: Tensor) -> Tensor:
        weights, cells = self._own_labels
        weighted, empty = values * weights, values.new_zeros(self.shape[2] * self.shape[3], values.shape[1])
        return torch.stack([empty.index_add(0, each, weighted) for each in cells])
