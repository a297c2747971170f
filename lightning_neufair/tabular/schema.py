"""What a run's model stores about its table."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from lightning_neufair.support.records import Keys, check_format, reporting_damage
from lightning_neufair.tabular.config import DatasetConfig, Source, as_list
from lightning_neufair.tabular.features.encoding import CategoricalColumn, Encoding, NumericColumn
from lightning_neufair.tabular.features.targets import Classes
from lightning_neufair.tabular.features.text import name_key

FORMAT, VERSION = "lightning_neufair table", 3

SCHEMA = Keys("checksum", "warnings")
CONFIG = Keys(
    *("separator", "encoding", "sheet", "decimal", "day_first", "name", "accept_terms", "header"),
    *("target", "positive", "favorable", "protected", "cuts", "merge", "groups", "split", "person"),
    *("features", "exclude", "categorical", "use_protected", "max_dropped"),
    *("task", "crossed", "weight"),  # Since version 3.
)
SOURCE = Keys("file", "url", "sha256", "archive", "archive_sha256", "adds")
NUMERIC = Keys(
    "name", "is_date", "low", "high", "mean", "scale", "flags_missing", "precedents", "sizes", spelling="value_format"
)
CATEGORICAL = Keys("name", "keys", "has_rare")
CLASSES = Keys("names", "favorable")


@dataclass(frozen=True)
class TableSchema:
    """What scoring needs to know of the table. It is shipped, so it singles out no person and no machine."""

    config: DatasetConfig  # Without its path.
    encoding: Encoding
    classes: Classes
    checksum: str
    warnings: list[str]

    @property
    def outputs(self) -> int:
        return len(self.classes.names) if self.config.task == "multiclass" else 1

    @property
    def sees_protected(self) -> bool:
        return bool({*map(name_key, as_list(self.config.protected))} & {*map(name_key, self.encoding.names)})

    def to_record(self) -> dict[str, Any]:
        encoding = self.encoding
        record = SCHEMA.write(self) | {
            "format": FORMAT,
            "version": VERSION,
            "recipe": CONFIG.write(self.config) | {"sources": list(map(SOURCE.write, self.config.sources))},
            "encoding": {
                "quantities": list(map(NUMERIC.write, encoding.numeric_columns)),
                "categories": list(map(CATEGORICAL.write, encoding.categories)),
                "decimal_mark": encoding.decimal_mark,
            },
            "classes": CLASSES.write(self.classes),
        }
        return record | {"sha256": _digest(record)}

    @classmethod
    def from_record(cls, record: object, source: object) -> "TableSchema":
        stored = check_format(record, FORMAT, VERSION, source)
        with reporting_damage(source):
            if stored["version"] == 1:
                stored = _from_version_1(stored)
            elif stored["sha256"] != _digest({key: value for key, value in stored.items() if key != "sha256"}):
                raise KeyError("its checksum does not match")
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
            )


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 listed rare values, knew no column's usual size, and took label 1 for the favourable one."""
    encoding, said = stored["encoding"], stored["recipe"]["favorable"] is not None
    # The mean stands for a column's usual size only where that is not skewed.
    quantities = [
        each | {"sizes": [each["mean"] / 10, each["mean"], each["high"]] if each["scale"] < each["mean"] else []}
        for each in encoding["quantities"]
    ]
    categories = [each | {"has_rare": bool(each["rare"])} for each in encoding["categories"]]
    return stored | {
        "encoding": encoding | {"quantities": quantities, "categories": categories},
        "classes": stored["classes"] | ({} if said else {"favorable": None}),
    }
