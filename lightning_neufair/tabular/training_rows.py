"""Which rows a run was trained on. This stays in the run's folder, and is not shipped with the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_neufair.support.records import check_format, reporting_damage
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION

FORMAT, VERSION = "lightning_neufair training rows", 1
SUSPICIOUS_OVERLAP = 0.05  # Beyond the share of rows that repeat by chance.
COMMON_OVERLAP = 0.5


@dataclass(frozen=True)
class TrainingRows:
    path: str | None  # Of a user's own table.
    checksum: str
    splits: np.ndarray  # Of each of the table's records.
    seen: np.ndarray  # Hashes of the training and validation rows.
    chance_overlap: float  # The share of test rows that equal one of those.

    @classmethod
    def of(cls, path: str | None, checksum: str, splits: np.ndarray, hashes: np.ndarray) -> "TrainingRows":
        seen = np.unique(hashes[np.isin(splits, (TRAIN, VALIDATION))])
        return cls(path, checksum, splits, seen, float(pd.Series(hashes[splits == TEST]).isin(seen).mean()))

    def unseen(self, hashes: np.ndarray, split_alike: bool) -> tuple[np.ndarray, list[str]]:
        """Mark a table's rows that training and the search did not see, with notes on how that was told."""
        new = ~pd.Series(hashes).isin(self.seen).to_numpy()
        if split_alike and not new[np.isin(self.splits, (TRAIN, VALIDATION))].any():
            note = "This is the table that the model was trained on, so the report covers its test rows alone."
            return self.splits == TEST, [note]
        if 1 - new.mean() > self.chance_overlap + SUSPICIOUS_OVERLAP:
            return new, [f"{(~new).sum():,} rows equal training or validation rows, and are left out of the report."]
        doubt = "Rows repeat so often here that training rows cannot be recognised. The report takes all as new."
        return np.ones_like(new), [doubt] * (self.chance_overlap > COMMON_OVERLAP)

    def to_record(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "path": self.path,
            "checksum": self.checksum,
            "parts": torch.tensor(self.splits),
            "seen": torch.tensor(self.seen),
            "chance_overlap": self.chance_overlap,
        }

    @classmethod
    def from_record(cls, record: object, source: object) -> "TrainingRows":
        stored = check_format(record, FORMAT, VERSION, source)
        with reporting_damage(source):
            splits, seen = stored["parts"].numpy(), stored["seen"].numpy()
            return cls(stored["path"], stored["checksum"], splits, seen, stored["chance_overlap"])

    @classmethod
    def from_table_version_1(cls, table: dict[str, Any], source: object) -> "TrainingRows":
        """That version of the table's record held all this itself."""
        with reporting_damage(source):
            return cls.from_record(table | {"format": FORMAT, "path": table["recipe"]["path"]}, source)
