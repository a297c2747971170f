"""The counts table, and the scores of a model that follow from it.

A table is [output, attribute, group, label, decision]. An output is one label of several, or one cut of a regression.
Each attribute has one more group than is compared: the last holds the rows that count toward the scores only.
Further axes in front stack tables. The functions here take NumPy arrays, and soft counts in torch. 0/0 is NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.inference.tasks.base import UNLABELLED

SCORES = ("f1", "accuracy", "balanced_accuracy", "precision", "recall", "selection_rate")
BLOCK_VALUES = 2**22
MAX_CELLS = 4_000_000


def count(shape: Sequence[int], groups: Tensor, labels: Tensor, decisions: Tensor, weights: Tensor | None) -> Tensor:
    """Sum rows into a table. `groups` is [row, attribute], and `labels` and `decisions` are [row, output]."""
    outputs, attributes, num_groups, classes, choices = shape
    cells, size = math.prod(shape), max(1, BLOCK_VALUES // (outputs * attributes))
    views = num_groups * torch.arange(outputs * attributes, device=groups.device).view(outputs, attributes)
    table = torch.zeros(cells + 1, dtype=torch.long if weights is None else weights.dtype, device=groups.device)
    for start in range(0, len(groups), size):
        rows = slice(start, start + size)
        label, decision = labels[rows, :, None], decisions[rows, :, None]
        places = ((views + groups[rows, None]) * classes + label) * choices + decision
        places.masked_fill_(label == UNLABELLED, cells)
        if weights is None:
            table += torch.bincount(places.flatten(), minlength=cells + 1)
        else:  # A weighted bincount is refused on a GPU in deterministic mode.
            table.index_add_(0, places.flatten(), weights[rows, None, None].expand_as(places).flatten())
    return table[:-1].view(*shape)


@dataclass(frozen=True, eq=False)
class Counts:
    """A table of rows. If they have weights, it is followed by the sums of those and of their squares."""

    tables: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return self.tables[0]

    @property
    def sums(self) -> np.ndarray:
        """What every figure is computed from."""
        return self.tables[len(self.tables) // 2]

    @property
    def squares(self) -> np.ndarray:
        """What tells a figure's sampling error."""
        return self.tables[-1]

    @property
    def weighted(self) -> bool:
        return len(self.tables) > 1

    @property
    def size(self) -> int:
        """The number of rows, in the output that has the most."""
        return int(pooled(self.rows).sum(axis=(-2, -1)).max())

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.tables + other.tables)

    def __eq__(self, other: object) -> bool:
        same_shape = isinstance(other, Counts) and self.tables.shape == other.tables.shape
        return same_shape and np.allclose(self.tables, other.tables, rtol=1e-9, atol=0)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Targets:
    """Each row's groups and labels, as places in the counts table."""

    groups: np.ndarray  # [row, attribute]; `num_groups` for a row in none of the compared groups.
    labels: np.ndarray  # [row, output]
    num_groups: int
    classes: int = 2
    weights: np.ndarray | None = None
    amounts: np.ndarray | None = None  # A regression's targets, on the scale of the margins.

    @classmethod
    def of(cls, groups: Any, labels: Any, num_groups: int, classes: int = 2) -> "Targets":
        """From group numbers in which any number below zero stands for none of the compared groups."""
        groups, labels = (np.atleast_2d(np.asarray(each, dtype=np.int64).T).T for each in (groups, labels))
        return cls(np.where(groups < 0, num_groups, groups), labels, num_groups, classes)

    @classmethod
    def join(cls, parts: Sequence["Targets"]) -> "Targets":
        joined: Any = {name: np.concatenate([vars(part)[name] for part in parts]) for name in parts[0]._columns}
        return replace(parts[0], **joined)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, rows: Any) -> "Targets":
        return replace(self, **{name: column[rows] for name, column in self._columns.items()})

    @property
    def _columns(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def shape(self) -> tuple[int, ...]:
        """The table's, without the decisions."""
        return self.labels.shape[1], self.groups.shape[1], self.num_groups + 1, self.classes

    @property
    def is_plain(self) -> bool:
        """Whether this is a binary task with one attribute and no weights, for which there are fast paths."""
        return self.shape[:2] == (1, 1) and self.classes == 2 and self.weights is None and self.amounts is None

    @property
    def counted(self) -> np.ndarray:
        return (self.labels != UNLABELLED).any(axis=1)

    @property
    def row_weights(self) -> np.ndarray:
        """Zero for a row that is not counted."""
        return self.counted * (1.0 if self.weights is None else self.weights)

    @property
    def cells(self) -> np.ndarray:
        """A number for each row that sorts rows by first group and first label, with the uncounted ones last."""
        cells = self.groups[:, 0] * self.classes + self.labels[:, 0]
        return np.where(self.labels[:, 0] != UNLABELLED, cells, (self.num_groups + 1) * self.classes)

    def count(self, decisions: Any, only: Any = None, choices: int | None = None) -> Counts:
        """`decisions` holds numbers below `choices`. `only` marks those to count, where that is not all."""
        decisions = torch.as_tensor(decisions).cpu().reshape(self.labels.shape)
        groups, labels = torch.from_numpy(self.groups), torch.from_numpy(self.labels)
        if only is not None:
            labels = labels.where(only, UNLABELLED)
        powers = [] if self.weights is None else [torch.from_numpy(self.weights) ** power for power in (1, 2)]
        shape = (*self.shape, choices or self.classes)
        return Counts(np.stack([count(shape, groups, labels, decisions, each).numpy() for each in (None, *powers)]))


def pooled(counts: Any) -> Any:
    """All groups together, as [output, label, decision]."""
    return counts[..., 0, :, :, :].sum(-3)


def class_totals(confusion: Any) -> tuple[Any, Any, Any]:
    """For each class of [..., label, decision]: the right decisions, the labels and all decisions."""
    return confusion.diagonal(0, -2, -1), confusion.sum(-1), confusion.sum(-2)


def score(name: str, right: Any, labelled: Any, decided: Any) -> Any:
    """One of `SCORES`. F1, precision and recall are those of label 1 of two, and the macro mean of more."""
    if name == "accuracy":
        return right.sum(-1) / labelled.sum(-1)
    if name == "balanced_accuracy":
        return _mean_ratio(right, labelled, labelled)
    is_binary = right.shape[-1] == 2
    if name == "selection_rate":
        return decided[..., 1] / decided.sum(-1) * (1 if is_binary else np.nan)
    if is_binary:
        right, labelled, decided = right[..., 1:], labelled[..., 1:], decided[..., 1:]
    either = labelled + decided
    return _mean_ratio(right, either / 2 if name == "f1" else decided if name == "precision" else labelled, either)


def _mean_ratio(parts: Any, wholes: Any, present: Any) -> Any:
    """As in scikit-learn, a class that is present but has no whole scores zero."""
    return (parts / (wholes + (wholes == 0))).sum(-1) / (present > 0).sum(-1)


@np.errstate(invalid="ignore")
def scores_by_output(counts: np.ndarray, name: str) -> np.ndarray:
    return score(name, *class_totals(pooled(counts)))


def is_constant(counts: Counts) -> bool:
    """Whether every row gets the same decisions."""
    return bool(((pooled(counts.rows).sum(axis=-2) > 0).sum(axis=-1) < 2).all())
