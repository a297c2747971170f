"""What a run stores about its table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_neufair.support.records import Keys, check_format, reporting_damage
from lightning_neufair.tabular.config import DatasetConfig, Source, as_list
from lightning_neufair.tabular.features.encoding import CategoricalColumn, Encoding, NumericColumn
from lightning_neufair.tabular.features.targets import Classes
from lightning_neufair.tabular.features.text import name_key
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION

FORMAT, VERSION = "lightning_neufair table", 1
SUSPICIOUS_OVERLAP = 0.05  # Beyond the share of rows that repeat by chance.
COMMON_OVERLAP = 0.5

SCHEMA = Keys("checksum", "warnings", "chance_overlap")
CONFIG = Keys(
    *("separator", "encoding", "sheet", "decimal", "day_first", "name", "path", "accept_terms", "header"),
    *("target", "positive", "favorable", "protected", "cuts", "merge", "groups", "split"),
    *("features", "exclude", "categorical", "use_protected", "max_dropped"),
)
SOURCE = Keys("file", "url", "sha256", "archive", "archive_sha256", "adds")
NUMERIC = Keys(
    "name", "is_date", "low", "high", "mean", "scale", "flags_missing", "precedents", spelling="value_format"
)
CATEGORICAL = Keys("name", "keys", "rare")
CLASSES = Keys("names", "favorable")


@dataclass(frozen=True)
class TableSchema:
    """Everything about the data that a checkpoint needs in order to score new rows, or to be repaired again."""

    config: DatasetConfig
    encoding: Encoding
    classes: Classes
    splits: np.ndarray  # Each of the table's rows' split.
    checksum: str
    warnings: list[str]
    seen: np.ndarray  # Hashes of the training and validation rows.
    chance_overlap: float  # The share of test rows that equal one of those.

    @property
    def sees_protected(self) -> bool:
        return bool({*map(name_key, as_list(self.config.protected))} & {*map(name_key, self.encoding.names)})

    def unseen_rows(self, hashes: np.ndarray, split_alike: bool) -> tuple[np.ndarray, list[str]]:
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
        encoding = self.encoding
        return SCHEMA.write(self) | {
            "format": FORMAT,
            "version": VERSION,
            "recipe": CONFIG.write(self.config) | {"sources": list(map(SOURCE.write, self.config.sources))},
            "encoding": {
                "quantities": list(map(NUMERIC.write, encoding.numeric_columns)),
                "categories": list(map(CATEGORICAL.write, encoding.categories)),
                "decimal_mark": encoding.decimal_mark,
            },
            "classes": CLASSES.write(self.classes),
            "parts": torch.tensor(self.splits),
            "seen": torch.tensor(self.seen),
        }

    @classmethod
    def from_record(cls, record: object, source: object) -> "TableSchema":
        stored = check_format(record, FORMAT, VERSION, source)
        with reporting_damage(source):
            config, encoding = stored["recipe"], stored["encoding"]
            sources = [Source(**SOURCE.read(each)) for each in config["sources"]]
            return cls(
                **SCHEMA.read(stored),
                config=DatasetConfig(**CONFIG.read(config), sources=sources),
                encoding=Encoding(
                    numeric_columns=[NumericColumn(**NUMERIC.read(each)) for each in encoding["quantities"]],
                    categories=[CategoricalColumn(**CATEGORICAL.read(each)) for each in encoding["categories"]],
                    decimal_mark=encoding["decimal_mark"],
                ),
                classes=Classes(**CLASSES.read(stored["classes"])),
                splits=stored["parts"].numpy(),
                seen=stored["seen"].numpy(),
            )
