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
        with torch.autocast(values.device.type, enabled=False):
            if self.shape[-1] > MOST_CLASSES_AS_SHARES:
                sums = self._scattered(values.permute(2, 1, 0, 3).flatten(2)[0])
            elif len(self.groups) <= self._block_rows:
                # A product, because scattered sums on a GPU add in no fixed order.
                sums = self._cells @ values.permute(2, 1, 0, 3).flatten(2)
            else:
                sums = self._by_blocks(values.permute(2, 0, 3, 1).flatten(1, 2))
        return sums.reshape(*self.shape, len(values), values.shape[-1]).movedim(-2, 0)

    def table(self, decisions: Tensor) -> Tensor:
        """From a task's soft decisions, which list only the second of two."""
        sums = self.sums(decisions)
        return sums if sums.shape[-1] > 1 else torch.cat([self.totals - sums, sums], dim=-1)

    @cached_property
    def totals(self) -> Tensor:
        return self.sums(self.labels.new_ones(1, *self.labels.shape[:2], 1))

    @cached_property
    def _labels_by_row(self) -> Tensor:
        return self.labels.permute(1, 2, 0).contiguous()

    def _members(self, groups: Tensor) -> Tensor:
        """As [attribute and group, row]."""
        members = groups.T[:, None] == torch.arange(self.shape[2], device=groups.device)[:, None]
        return members.flatten(0, 1).to(self.labels)

    @cached_property
    def _cells(self) -> Tensor:
        """Each row's share of each cell, as [output, cell, row]."""
        return (self._members(self.groups)[:, None] * self._labels_by_row[:, None]).flatten(1, 2)

    def _by_blocks(self, values: Tensor) -> Tensor:
        """For more rows than `_cells` should hold. `values` is [output, column, row]."""
        size = max(1, BLOCK_VALUES // 8 // max(values[..., 0].numel() * self.shape[3], self.shape[1] * self.shape[2]))
        blocks = zip(self.groups.split(size), self._labels_by_row.split(size, -1), values.split(size, -1), strict=True)
        sums = [
            (labels[:, :, None] * block.contiguous()[:, None]) @ self._members(groups).T
            for groups, labels, block in blocks
        ]
        return torch.stack(sums).sum(dim=0).movedim(-1, 1)

    @cached_property
    def _own_labels(self) -> tuple[Tensor, Tensor]:
        weights, labels = self.labels[:, 0].max(dim=1, keepdim=True)
        return weights, (self.groups * self.shape[-1] + labels).T.contiguous()

    def _scattered(self, values: Tensor) -> Tensor:
        weights, cells = self._own_labels
        weighted, empty = values * weights, values.new_zeros(self.shape[2] * self.shape[3], values.shape[1])
        return torch.stack([empty.index_add(0, each, weighted) for each in cells])
