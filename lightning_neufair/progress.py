"""The progress bar for long work."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

from lightning_neufair.team import Team

T = TypeVar("T")


def progress(items: Iterable[T], title: str, team: Team, total: int | None) -> Iterable[T]:
    """Show a bar on the first rank's terminal once the work has taken a second."""
    return tqdm(iter(items), title, total=total, delay=1, leave=False, disable=True if team.rank else None)
