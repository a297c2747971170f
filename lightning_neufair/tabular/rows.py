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
from lightning_neufair.tabular.features.encoding import Encoding, Inputs
from lightning_neufair.tabular.features.targets import Groups

BATCH_ROWS = 4096

Batch = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Rows:
    """Encoded rows with their labels and groups."""

    inputs: Inputs
    labels: Tensor
    groups: Tensor
    group_names: list[str]

    @classmethod
    def encode(
        cls, table: pd.DataFrame, encoding: Encoding, config: DatasetConfig, labels: np.ndarray, groups: Groups
    ) -> tuple["Rows", list[str]]:
        inputs, notes = encoding.encode(table, config, new=False)
        rows = cls(inputs, torch.from_numpy(labels), torch.from_numpy(groups.codes), groups.names)
        return rows, [*incomplete_rows(labels, groups), *notes]

    def __getitem__(self, rows: Tensor) -> Batch:
        return self.inputs[rows], self.labels[rows], self.groups[rows]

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


def incomplete_rows(labels: np.ndarray, groups: Groups) -> list[str]:
    notes = []
    if unlabelled := int((labels < 0).sum()):
        notes.append(f"Left out: {counted(unlabelled, 'row')} with no target.")
    if groups.without_group:
        notes.append(
            f"Counted toward the scores and no group: {counted(groups.without_group, 'row')} with no protected value."
        )
    notes += [
        f"{code!r} in {name!r} was taken as missing. If it is a group, train with "
        f"'dataset.merge={{{name}:{{its_name:[{code}]}}}}'."
        for name, code in groups.maybe_codes.items()
    ]
    return notes
