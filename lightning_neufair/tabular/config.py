"""How a table becomes a task. A benchmark and a user's file are both described this way."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Source:
    """A public file. It is looked for in NEUFAIR_DATA, then in the cache, and then downloaded."""

    file: str
    url: str = ""  # None is needed for a file that ships with the package.
    sha256: str | None = None
    archive: str | None = None  # The zip file at `url`, where the file comes inside one.
    archive_sha256: str | None = None
    adds: dict[str, str] = field(default_factory=dict)  # Columns that have one value throughout this file.


@dataclass
class FileFormat:
    """What a file cannot always tell about itself. None means that it is worked out from the file."""

    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    day_first: bool | None = None


@dataclass
class DatasetConfig(FileFormat):
    """docs/your-own-table.md explains each field. Those typed Any take one value or a list."""

    name: str = "table"
    path: str | None = None
    sources: list[Source] = field(default_factory=list)
    accept_terms: bool = False
    header: list[str] | None = None

    task: str = "binary"
    target: Any = None
    positive: Any = None
    favorable: Any = None
    protected: Any = None
    crossed: bool = True
    cuts: Any = None
    merge: Any = None
    groups: Any = None
    split: Any = None
    person: Any = None
    weight: Any = None

    features: Any = None
    exclude: Any = None
    categorical: Any = None
    use_protected: bool = False

    max_dropped: int | None = None  # The paper's bound for this dataset.


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
