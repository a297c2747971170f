"""The counts table, and the one definition of every rate, gap and score.

`counts[group, label, decision]` has one more group than is compared: the last holds the rows that count
toward the scores only. Further axes stack tables. The metrics use only indexing and arithmetic, so the same code
runs on one table, on a stack, and inside numba; all but `gap` also take soft counts in torch. 0/0 is NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

F1, ACCURACY, BALANCED_ACCURACY, PRECISION, RECALL, SELECTION_RATE = range(6)
BLOCK_VALUES = 2**20
LABELS = 2
UNCOUNTED = -1  # The group of a row that is in no table, such as one that another rank counts.


def count(shape: Sequence[int], *columns: Any) -> Tensor:
    """Sum rows into a table of `shape`, with one column for each axis. The first column is the groups.

    A column of whole numbers gives each row's place on its axis, and the counts are then exact. For soft or
    weighted counts, the two columns after the groups are instead [row, place], with each row's share of each place.
    """
    groups, *others = map(torch.as_tensor, columns)
    if not any(column.is_floating_point() for column in others):
        cells = _cells(shape, groups, *others)
        return torch.bincount(cells[groups != UNCOUNTED], minlength=math.prod(shape)).view(*shape)
    # A product, because scattered sums on a GPU add in no fixed order.
    numbers = torch.arange(shape[0], device=groups.device)[:, None, None]
    rows = max(1, BLOCK_VALUES // (shape[0] * shape[1]))
    with torch.autocast(groups.device.type, enabled=False):
        blocks = zip(*(column.split(rows) for column in (groups, *others)), strict=True)
        return torch.stack([((each == numbers) * left.T) @ right for each, left, right in blocks]).sum(dim=0)


def _cells(shape: Sequence[int], *columns: Any) -> Any:
    cells = columns[0]
    for size, places in zip(shape[1:], columns[1:], strict=True):
        cells = size * cells + places
    return cells


def with_rest(totals: Any, selected: Any) -> Any:
    """The table in which `selected` of the `totals` in each group and label have the decision 1."""
    stack: Any = torch.stack if isinstance(selected, Tensor) else np.stack
    return stack([totals - selected, selected], 2)


@dataclass(frozen=True)
class Targets:
    """Each row's group and label, as places in the counts table."""

    groups: np.ndarray  # `num_groups` for a row in none of the compared groups, or UNCOUNTED.
    labels: np.ndarray
    num_groups: int

    @classmethod
    def of(cls, groups: Any, labels: Any, num_groups: int) -> "Targets":
        """From group numbers in which any number below zero stands for none of the compared groups."""
        groups = np.asarray(groups, dtype=np.int64)
        return cls(np.where(groups < 0, num_groups, groups), np.asarray(labels, dtype=np.int64), num_groups)

    @classmethod
    def join(cls, parts: Sequence["Targets"]) -> "Targets":
        groups, labels = zip(*((part.groups, part.labels) for part in parts), strict=True)
        return cls(np.concatenate(groups), np.concatenate(labels), parts[0].num_groups)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, rows: Any) -> "Targets":
        return Targets(self.groups[rows], self.labels[rows], self.num_groups)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_groups + 1, LABELS

    @property
    def counted(self) -> np.ndarray:
        return self.groups != UNCOUNTED

    @property
    def cells(self) -> np.ndarray:
        """A number for each row that sorts rows as the table orders them, with the uncounted ones last."""
        return np.where(self.counted, _cells(self.shape, self.groups, self.labels), math.prod(self.shape))

    def count(self, *decisions: Any, choices: int = LABELS) -> np.ndarray:
        """Count the rows by group, label and each of `decisions`, which hold numbers below `choices`."""
        return count((*self.shape, *[choices] * len(decisions)), self.groups, self.labels, *decisions).numpy()


def selected_and_total(counts: Any, group: Any, stratum: Any) -> Any:
    """Count a group's rows that are predicted 1, and all of them, among the labels that `stratum` marks."""
    selected = stratum[0] * counts[group, 0, 1] + stratum[1] * counts[group, 1, 1]
    return selected, selected + stratum[0] * counts[group, 0, 0] + stratum[1] * counts[group, 1, 0]


def rate(counts: Any, group: Any, stratum: Any) -> Any:
    selected, total = selected_and_total(counts, group, stratum)
    return selected / total


def gap(counts: Any, strata: Any) -> Any:
    """The largest rate minus the smallest, in the stratum where that is widest. Undefined rates are left out."""
    widest = np.nan
    for stratum in strata:
        lowest = highest = np.nan
        for group in range(len(counts) - 1):
            share = rate(counts, group, stratum)
            lowest, highest = np.fmin(lowest, share), np.fmax(highest, share)
        widest = np.fmax(widest, highest - lowest)
    return widest


def score(counts: Any, kind: int) -> Any:
    """One of the scores above, over all rows."""
    tn = fp = fn = tp = 0
    for group in range(len(counts)):
        tn, fp = tn + counts[group, 0, 0], fp + counts[group, 0, 1]
        fn, tp = fn + counts[group, 1, 0], tp + counts[group, 1, 1]
    if kind == F1:
        return 2 * tp / (2 * tp + fp + fn)
    if kind == ACCURACY:
        return (tp + tn) / (tp + tn + fp + fn)
    if kind == PRECISION:
        return tp / (tp + fp)
    if kind == RECALL:
        return tp / (tp + fn)
    if kind == SELECTION_RATE:
        return (tp + fp) / (tp + tn + fp + fn)
    return (tp / (tp + fn) + tn / (tn + fp)) / 2


def is_constant(counts: Any) -> bool:
    """Whether every row gets the same decision."""
    return bool((counts.sum(axis=(0, 1)) > 0).sum() < 2)
