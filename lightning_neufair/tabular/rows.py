"""A table's rows as the network takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_neufair.support.checks import counted
from lightning_neufair.tabular.config import DatasetConfig
from lightning_neufair.tabular.features.encoding import Inputs
from lightning_neufair.tabular.features.groups import Groups
from lightning_neufair.tabular.features.targets import Classes, read_weights

BATCH_ROWS = 4096
Batch = tuple[Any, ...]  # Inputs, targets, groups, and the weights if there are any.


def step(model: Any, batch: Batch) -> Batch:
    return model(batch[0]), *batch[1:]


@dataclass(frozen=True)
class Outcomes:
    """All but the inputs of each of a table's rows."""

    labels: np.ndarray  # -1 for a row that is left out.
    targets: Tensor  # The labels, or a regression's amounts.
    groups: Groups
    weights: Tensor | None
    notes: list[str]

    @classmethod
    def read(cls, table: pd.DataFrame, classes: Classes, config: DatasetConfig, *, all_present: bool) -> "Outcomes":
        """With `all_present`, each group that the config names must have rows."""
        labels = np.zeros(len(table), dtype=int) if config.target is None else classes.labels(table, config)
        amounts = None if config.target is None else classes.amounts(table, config)
        groups, weights = Groups.read(table, config, all_present=all_present), read_weights(table, config, labels >= 0)
        notes = _incomplete_rows(labels, groups)
        if weights is not None and (weightless := (weights == 0) & (labels >= 0)).any():
            notes.append(f"Left out: {counted(int(weightless.sum()), 'row')} with a weight of 0.")
            labels = np.where(weightless, -1, labels)
        targets = torch.tensor(labels if amounts is None else amounts)
        return cls(labels, targets, groups, None if weights is None else torch.tensor(weights), notes)

    def __getitem__(self, rows: Tensor) -> Batch:
        groups = {name: torch.from_numpy(each.codes)[rows] for name, each in self.groups.attributes.items()}
        return self.targets[rows], groups.get(None, groups), *([] if self.weights is None else [self.weights[rows]])


@dataclass(frozen=True)
class Rows:
    inputs: Inputs
    outcomes: Outcomes

    def __getitem__(self, rows: Tensor) -> Batch:
        return self.inputs[rows], *self.outcomes[rows]

    def batches(self, chosen: np.ndarray) -> Sequence[Batch]:
        return _Batches(self, torch.from_numpy(np.flatnonzero(chosen)).split(BATCH_ROWS))


class _Batches(Sequence[Batch]):
    """Batches that are built when they are asked for."""

    def __init__(self, rows: Rows, chunks: Sequence[Tensor]) -> None:
        self.rows, self.chunks = rows, chunks

    def __len__(self) -> int:
        return len(self.chunks)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[self.chunks[index]]


def _incomplete_rows(labels: np.ndarray, groups: Groups) -> list[str]:
    notes = []
    if unlabelled := int((labels < 0).sum()):
        notes.append(f"Left out: {counted(unlabelled, 'row')} with no target.")
    for column, attribute in groups.attributes.items():
        if attribute.without_group:
            rows, value = (
                counted(attribute.without_group, "row"),
                f"value of {column!r}" if column else "protected value",
            )
            notes.append(f"Counted toward the scores and no group: {rows} with no {value}.")
        notes += [
            f"{code!r} in {name!r} was taken as missing. If it is a group, train with "
            f"'dataset.merge={{{name}:{{its_name:[{code}]}}}}'."
            for name, code in attribute.maybe_codes.items()
        ]
    return notes
