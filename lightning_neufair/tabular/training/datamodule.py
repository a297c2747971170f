"""A dataset's loaders."""

from collections.abc import Sequence

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, WeightedRandomSampler
from torch.utils.data import Dataset as TorchDataset
from typing_extensions import override

from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.rows import BATCH_ROWS, Batch
from lightning_neufair.tabular.splitting import TRAIN, VALIDATION


class _Part(TorchDataset[Batch]):
    """One split, which a loader reads a whole batch at a time."""

    def __init__(self, dataset: Dataset, split: int) -> None:
        self.rows, self.indices = dataset.rows, np.flatnonzero(dataset.splits == split)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitems__(self, positions: list[int]) -> Batch:
        return self.rows[torch.from_numpy(self.indices[positions])]


class TableDataModule(LightningDataModule):
    """Batches are (inputs, targets, groups), with any weights. Group -1 counts toward the scores only."""

    def __init__(self, dataset: Dataset, batch_size: int, even_sampling: bool = False) -> None:
        super().__init__()
        self.dataset, self.batch_size, self.even_sampling = dataset, batch_size, even_sampling

    @override
    def train_dataloader(self) -> DataLoader[Batch]:
        split, sampler = _Part(self.dataset, TRAIN), None
        if self.even_sampling:
            labels = torch.from_numpy(split.rows.outcomes.labels[split.indices])
            sampler = WeightedRandomSampler((1 / labels.bincount())[labels].tolist(), len(split))
        return DataLoader(split, self.batch_size, shuffle=sampler is None, sampler=sampler, collate_fn=tuple)

    @override
    def val_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(_Part(self.dataset, VALIDATION), BATCH_ROWS, collate_fn=tuple)

    def training_batches(self) -> Sequence[Batch]:
        """Each training row once, in order."""
        return self.dataset.batches(TRAIN)
