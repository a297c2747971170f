"""What the places in a counts table stand for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Group(NamedTuple):
    """A group of one attribute among several. It equals the plain pair."""

    attribute: str
    value: Hashable


@dataclass(frozen=True)
class Axes:
    groups: list[list[Hashable]]  # The compared groups of each attribute.
    attributes: list[str] | None = None  # None for one attribute without a name.
    classes: list[str] | None = None  # The labels' names, where they are known.
    cuts: list[float] | None = None  # Of a regression.
    labelled: bool = True  # An audit may have no outcomes. Every row then has the label 0.

    @property
    def places(self) -> dict[Hashable, tuple[int, int]]:
        """Each group's attribute and its number there."""
        return {
            Group(self.attributes[attribute], value) if self.attributes else value: (attribute, number)
            for attribute, values in enumerate(self.groups)
            for number, value in enumerate(values)
        }

    @property
    def by_attribute(self) -> dict[str | None, list[Hashable]]:
        names: Sequence[str | None] = self.attributes or (None,)
        return dict(zip(names, self.groups, strict=True))
