"""The progress bar for long work."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

from lightning_neufair.support.process_group import ProcessGroup

T = TypeVar("T")


def progress(items: Iterable[T], title: str, ranks: ProcessGroup, total: int | None) -> Iterable[T]:
    """Show a bar on the first rank once the work has taken two seconds. It updates rarely enough for a log file."""
    return tqdm(iter(items), title, total=total, delay=2, mininterval=2, leave=False, disable=ranks.rank > 0)
