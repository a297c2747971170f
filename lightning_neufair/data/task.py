"""What a run stores about its table."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_neufair.data.encoding import Encoding
from lightning_neufair.data.outcomes import Classes
from lightning_neufair.data.recipe import Recipe, Source, as_list
from lightning_neufair.data.splits import TEST, TRAIN, VALIDATION
from lightning_neufair.data.text import name_key
from lightning_neufair.files import check_format, reporting_damage

FORMAT, VERSION = "lightning_neufair table", 1
SUSPICIOUS_OVERLAP = 0.05  # Beyond the share of rows that repeat by chance.
COMMON_OVERLAP = 0.5


@dataclass(frozen=True)
class Task:
    """Everything about the data that a checkpoint needs in order to score new rows, or to be repaired again."""

    recipe: Recipe
    encoding: Encoding
    classes: Classes
    parts: np.ndarray  # Each of the table's rows' part of the split.
    checksum: str
    warnings: list[str]
    seen: np.ndarray  # Hashes of the training and validation rows.
    chance_overlap: float  # The share of test rows that equal one of those.

    @property
    def sees_protected(self) -> bool:
        return bool({*map(name_key, as_list(self.recipe.protected))} & {*map(name_key, self.encoding.names)})

    def unseen_rows(self, hashes: np.ndarray, split_alike: bool) -> tuple[np.ndarray, list[str]]:
        """Mark a table's rows that training and the search did not see, with notes on how that was told."""
        new = ~pd.Series(hashes).isin(self.seen).to_numpy()
        if split_alike and not new[np.isin(self.parts, (TRAIN, VALIDATION))].any():
            note = "This is the table that the model was trained on, so the report covers its test rows alone."
            return self.parts == TEST, [note]
        if 1 - new.mean() > self.chance_overlap + SUSPICIOUS_OVERLAP:
            return new, [f"{(~new).sum():,} rows equal training or validation rows, and are left out of the report."]
        doubt = "Rows repeat so often here that training rows cannot be recognised. The report takes all as new."
        return np.ones_like(new), [doubt] * (self.chance_overlap > COMMON_OVERLAP)

    def to_record(self) -> dict[str, Any]:
        fields = asdict(self) | {"parts": torch.tensor(self.parts), "seen": torch.tensor(self.seen)}
        return {"format": FORMAT, "version": VERSION, **fields}

    @classmethod
    def from_record(cls, record: object, source: object) -> "Task":
        fields = check_format(record, FORMAT, VERSION, source)
        with reporting_damage(source):
            recipe = Recipe(**fields["recipe"] | {"sources": [Source(**each) for each in fields["recipe"]["sources"]]})
            encoding, classes = Encoding.from_record(fields["encoding"]), Classes(**fields["classes"])
            parts, seen = fields["parts"].numpy(), fields["seen"].numpy()
            return cls(
                recipe, encoding, classes, parts, fields["checksum"], fields["warnings"], seen, fields["chance_overlap"]
            )
