"""The counts table, and the one definition of every rate, gap and score.

`counts[group, label, prediction]` has one more group than is compared: the last holds the rows that count
toward F1 only. Further axes stack tables. The functions use only indexing and arithmetic, so the same code
runs on one table, on a stack, and inside numba; all but `gap` also take soft counts in torch. 0/0 is NaN.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

F1, ACCURACY, BALANCED_ACCURACY, PRECISION, RECALL, SELECTION_RATE = range(6)
BLOCK_VALUES = 2**20


def cell_of(groups: Any, labels: Any) -> Any:
    """Number each row's (group, label) pair as the table orders them."""
    return 2 * groups + labels


def tabulate(cells: np.ndarray, num_groups: int, *decisions: np.ndarray) -> np.ndarray:
    """Count rows by group, label and each of `decisions`. Rows in cells past the table are not counted."""
    shape = (num_groups + 1, 2) + (2,) * len(decisions)
    for decided in decisions:
        cells = 2 * cells + decided
    size = int(np.prod(shape))
    return np.bincount(cells, minlength=size)[:size].reshape(shape)


def sum_by_group(groups: Tensor, num_groups: int, left: Tensor, right: Tensor) -> Tensor:
    """Sum the outer products of each group's rows of `left` and `right`, into [group, left column, right column].

    It is a matrix product because scattered sums on a GPU add in no fixed order.
    """
    numbers = torch.arange(num_groups, device=groups.device)[:, None, None]
    rows = max(1, BLOCK_VALUES // (num_groups * left.shape[1]))
    with torch.autocast(groups.device.type, enabled=False):
        blocks = zip(groups.split(rows), left.split(rows), right.split(rows), strict=True)
        return torch.stack([((each == numbers) * shares.T) @ values for each, shares, values in blocks]).sum(dim=0)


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
