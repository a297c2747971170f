"""Ranking every flip, and many pairs of flips, for the price of one backward pass."""

import torch
from torch import Tensor

from lightning_neufair.search.expedition import Expedition

PAIRS = 2000
SHORTLIST = 300


class Screen:
    """Moves from one mask, with the change in the tally that the rows' slopes predict for each."""

    def __init__(self, expedition: Expedition, scales: Tensor) -> None:
        self.expedition, self.origin = expedition, scales
        by_flip = expedition.focus.changes_by_flip(scales)
        units = len(scales)
        useful = (by_flip.abs().sum(dim=(0, 1, 2)) > 1e-3).nonzero().flatten()
        drawn = torch.randint(max(len(useful), 1), (2, PAIRS * bool(len(useful))), generator=expedition.generator)
        pairs = useful[drawn].sort(dim=0).values
        # A pair of one unit with itself stands for that single flip.
        codes = torch.cat([useful * units + useful, pairs[0] * units + pairs[1]]).unique()
        self.moves = torch.stack([codes // units, codes % units])
        self.changes = self._sum_over_move(by_flip)

    def propose(
        self, scales: Tensor, tally: Tensor, allowed: range, weight: float, temperature: float
    ) -> Tensor | None:
        """Return `scales` after the most promising untried move, or None if there is none."""
        prices = self.expedition.outlook.price(tally[..., None] + self.changes, weight)
        # Gumbel noise makes the choice a draw from the Boltzmann distribution of the predicted prices.
        noise = torch.empty(len(prices)).exponential_(generator=self.expedition.generator).log()
        dropped = (scales == 0).sum() + self._sum_over_move(2 * scales - 1)
        fresh = (scales == self.origin)[self.moves].all(dim=0)
        possible = (fresh & (dropped >= allowed[0]) & (dropped <= allowed[-1]) & prices.isfinite()).nonzero().flatten()
        if not len(possible):
            return None
        ranked = possible[(prices + temperature * noise)[possible].argsort(stable=True)]
        flipped, rest = self.moves[:, ranked[0]], ranked[1:SHORTLIST]
        self.moves, self.changes = self.moves[:, rest], self.changes[..., rest]
        return scales.index_put((flipped,), 1 - scales[flipped])

    def _sum_over_move(self, by_unit: Tensor) -> Tensor:
        first, second = self.moves
        return by_unit[..., first] + (first != second) * by_unit[..., second]
