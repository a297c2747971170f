"""Reading the groups and the weights of a batch."""

from collections.abc import Hashable, Iterable, Mapping
from datetime import date
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.inference.batches import columns_of
from lightning_neufair.inference.tasks.base import numbers
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError, InputTypeError

MAX_GROUPS = 500
MAX_ATTRIBUTES = 100


def read_group_indices(groups: Any, rows: int, num_groups: int) -> Tensor:
    """Read groups that are already numbered from 0."""
    wanted = f"Groups must be a tensor with one whole number from 0 to {num_groups - 1} for each of the {rows} rows"
    if not isinstance(groups, Tensor) or groups.numel() != rows:
        raise InputTypeError(f"{wanted}. Number the groups first.")
    indices = groups.reshape(-1).long()
    if ((indices != groups.reshape(-1)) | (indices < 0) | (indices >= num_groups)).any():
        raise InputError(f"{wanted}, and these hold {listing(groups.unique().tolist())}. Renumber, or set num_groups.")
    return indices


def read_weights(weights: Any, rows: int) -> Tensor:
    values = numbers(weights, "Weights must be numbers. Convert them first.")
    if values.numel() != rows:
        raise InputError(f"There are {rows} scores, and the weights have shape {list(values.shape)}. Give one a row.")
    if not (values.isfinite() & (values >= 0)).all():
        raise InputError("Some weights are negative, infinite or missing. Give such rows a weight of 0.")
    return values.reshape(-1).to(torch.promote_types(values.dtype, torch.float32))


def check_aligned(values: Any) -> None:
    """Refuse pandas columns whose indexes say that they are in different orders. Rows are paired by position."""
    indexes = [each.index for each in columns_of(values) if hasattr(getattr(each, "index", None), "equals")]
    for index in indexes[1:]:
        if len(index) == len(indexes[0]) and not index.equals(indexes[0]):
            renumbered = any(list(each) == list(range(len(each))) for each in (index, indexes[0]))
            if not renumbered or set(index) == set(indexes[0]):
                raise InputError(
                    "A batch has pandas columns with different indexes, so their rows may not belong together. Align "
                    "them, as in groups.loc[labels.index], or pass .to_numpy() if their positions are right."
                )


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.double() if values.is_floating_point() else values).numpy(force=True)
    # Objects, because NumPy would turn a missing value among strings into the string "nan".
    return np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)


def _group_columns(groups: Any, rows: int) -> list[np.ndarray]:
    if isinstance(groups, list | tuple) and groups and np.ndim(_as_array(groups[0])) > 0:
        columns = [_as_array(column).reshape(-1) for column in groups]
    else:
        array = _as_array(groups)
        columns = list(array.T) if array.ndim == 2 else [array.reshape(-1)]
    if not columns or any(len(column) != rows for column in columns):
        raise InputError(
            f"There are {rows} scores, and {len(columns)} group column(s) of length "
            f"{listing({len(column) for column in columns})}. Return one group for each row; for intersections, "
            "a tuple of such columns or an [N, columns] array; for separate attributes, a dict of them."
        )
    return columns


def group_key(value: Any) -> Hashable:
    """Return a group's value as plain Python, refusing a missing one."""
    if isinstance(value, list | tuple):
        return tuple(group_key(part) for part in value)
    if isinstance(value, Tensor | np.generic):
        value = value.item()
    if isinstance(value, float) and np.isfinite(value):
        return int(value) if value.is_integer() else value
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str) and value.strip():
        return str(value)
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "closed_right") or (isinstance(value, date) and value == value):  # A band of pd.cut, or not NaT.
        return str(value)
    raise InputError(
        f"A group value is missing or unusable ({value!r}); groups are numbers, booleans, strings or bands. Give such "
        "rows a value of their own, and name the groups to compare with groups= (in an audit, compared=)."
    )


def _factorize(column: np.ndarray) -> tuple[list[Hashable], np.ndarray]:
    if column.dtype != object:
        values, codes = np.unique(column, return_inverse=True)
        return [group_key(value) for value in values.tolist()], codes
    seen: dict[Any, int] = {}
    codes = np.array([seen.setdefault(value, len(seen)) for value in column.tolist()], dtype=np.int64)
    return [group_key(value) for value in seen], codes


class GroupNumbering:
    """Numbers groups in the order in which batches show them."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}

    def read(self, groups: Any, rows: int) -> np.ndarray:
        columns = [_factorize(column) for column in _group_columns(groups, rows)]
        keys, codes = columns[0]
        if len(columns) > 1:
            combinations, codes = np.unique([codes for _, codes in columns], axis=1, return_inverse=True)
            keys = [
                tuple(values[code] for (values, _), code in zip(columns, combination, strict=True))
                for combination in combinations.T
            ]
        places = np.array([self.numbers.setdefault(key, len(self.numbers)) for key in keys], dtype=np.int64)
        if len(self.numbers) > MAX_GROUPS:
            raise InputError(
                f"There are more than {MAX_GROUPS} groups ({listing(self.numbers, 4)}). Cut a numeric attribute "
                "into bands, or check that the right column is returned as the groups."
            )
        return places[codes.reshape(-1)]


class AttributeNumbering:
    """Numbers the groups of each attribute. A dict of columns names several; anything else is one, named None."""

    def __init__(self) -> None:
        self.attributes: dict[str | None, GroupNumbering] = {}

    def read(self, groups: Any, rows: int) -> np.ndarray:
        """As [row, attribute]."""
        given: dict[str | None, Any] = {None: groups}
        if isinstance(groups, Mapping):
            given = {str(name): column for name, column in groups.items()}
        if not 0 < len(given) <= MAX_ATTRIBUTES:
            raise InputError(f"The dict of groups has {len(given)} columns. Give it from 1 to {MAX_ATTRIBUTES}.")
        self.attributes = self.attributes or {name: GroupNumbering() for name in given}
        if given.keys() != self.attributes.keys():
            raise InputError(
                f"One batch has the attributes {listing(self.attributes)}, and another {listing(given)}. "
                "Return the same ones for every batch."
            )
        return np.stack([each.read(given[name], rows) for name, each in self.attributes.items()], axis=1)


def in_order(keys: Iterable[Hashable]) -> list[Hashable]:
    """Sort groups of any types, so that no result depends on the order of batches."""

    def rank(key: Any) -> list[tuple[bool, Any]]:
        return [(isinstance(part, str), part) for part in (key if isinstance(key, tuple) else (key,))]

    return sorted(set(keys), key=rank)
