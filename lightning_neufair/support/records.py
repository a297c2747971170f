"""Stored records name their keys, so that renaming a field changes no file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_neufair.support.errors import InputError


class Keys:
    """A record's keys. Each stands for the field of the same name, or for the one that it is given."""

    def __init__(self, *same: str, **renamed: str) -> None:
        self.fields = {key: key for key in same} | renamed

    def write(self, source: object) -> dict[str, Any]:
        return {key: getattr(source, field) for key, field in self.fields.items()}

    def read(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for a constructor. A key that the record lacks leaves its field the default, if it has one."""
        return {field: record[key] for key, field in self.fields.items() if key in record}


def check_format(record: object, name: str, version: int, source: object) -> dict[str, Any]:
    """Return `record` if it is in the named format, at a version that this release reads."""
    if not isinstance(record, dict) or record.get("format") != name or not isinstance(record.get("version"), int):
        raise InputError(f"{source} does not hold a {name}. Check that it is the right file.")
    if record["version"] > version:
        raise InputError(
            f"{source} holds a {name} of version {record['version']}, and this release reads up to version "
            f"{version}. Upgrade lightning_neufair."
        )
    return record


@contextmanager
def reporting_damage(source: object) -> Iterator[None]:
    """Turn a missing or mistyped field of a stored record into one clear error."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(f"The record in {source} is damaged ({error!r}). Restore the file from a copy.") from error
