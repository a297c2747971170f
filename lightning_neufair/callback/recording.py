"""Keeping a loader's batches as the Trainer's own loop sees them."""

from typing import Any

from lightning_neufair.callback.loaders import Loader, batch_limit
from lightning_neufair.inference.batches import Batches


class Recording:
    """A stream may give its rows only once, and a test's batches need not be loaded twice."""

    def __init__(self, loader: Loader, budget: float) -> None:
        self.position, self.endless = loader.position, batch_limit(loader) is None
        self.batches = Batches(budget)

    def add(self, batch: Any, position: int) -> None:
        if position == self.position:
            self.batches.extend([batch], self.endless)
