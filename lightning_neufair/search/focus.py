"""Estimating the counts near one mask from the rows that matter: those near the threshold, and in small cells."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.search.base import Candidate, Problem
from lightning_neufair.search.outlook import Outlook

WIDTH = 0.25  # Of the sigmoid that smooths decisions, as a share of the margins' mean size.
SOFT_SHARE = 0.8
# The sample holds about this many multiply-adds, within these numbers of rows.
SAMPLE_WORK = 2e8
SAMPLE_ROWS = (4_000, 16_000)
REACH = 0.4


class Tally(NamedTuple):
    """Positive decisions by [group, label], and any further axis of candidates."""

    soft: Tensor
    hard: Tensor

    @property
    def smooth(self) -> Tensor:
        return SOFT_SHARE * self.soft + (1 - SOFT_SHARE) * self.hard


class Focus:
    """One exact pass over all rows at `anchor`, and a weighted sample that tracks the change from there."""

    def __init__(self, problem: Problem, outlook: Outlook, anchor: Candidate, generator: torch.Generator) -> None:
        everyone, self.team = problem.evaluator, problem.evaluator.team
        self.anchor = anchor
        margins = everyone.margins(anchor.scales) + anchor.shift
        self.counts: np.ndarray = self.team.sum_counts(everyone.local_counts(margins))

        self.sample, self.weights = everyone, torch.ones_like(margins)
        self.spread = self._spread(margins)
        self.exact = self._tally(margins)
        self._offset = Tally(*torch.zeros(2, *self.exact.soft.shape, device=margins.device))
        wanted = float(np.clip(SAMPLE_WORK / everyone.layout.load.multiply_adds, *SAMPLE_ROWS))
        if outlook.totals.sum() > 1.25 * wanted:
            influence = torch.cat([outlook.influence.flatten(), margins.new_zeros(1)])[everyone.cells]
            interest = influence.sqrt() * (0.02 + 1 / (1 + (margins / (REACH * self.spread)) ** 2))
            self.sample, kept, self.weights = everyone.sample(_chances(interest, wanted / self.team.size), generator)
            self._offset = Tally(
                *(all_ - part for all_, part in zip(self.exact, self._tally(margins[kept]), strict=True))
            )

    def tally(self, candidate: Candidate | tuple[Tensor, Tensor]) -> Tally:
        """Estimate the tally over all rows. The soft part is differentiable."""
        scales, shift = candidate
        found = self._tally(self.sample.margins(scales) + shift)
        return Tally(found.soft + self._offset.soft, found.hard + self._offset.hard)

    def changes_by_flip(self, scales: Tensor) -> Tensor:
        """Predict what flipping each unit would add to the soft tally, from each row's first-order change."""
        direction, sharpness = 1 - 2 * scales, 1 / (WIDTH * self.spread)
        sums = torch.zeros(*self.exact.soft.shape, len(scales), device=scales.device)
        for rows, margins, slopes in self.sample.slopes(scales):
            now = margins[:, None] * sharpness
            changes = slopes.mul_(direction * sharpness).add_(now).sigmoid_().sub_(now.sigmoid())
            sums += self.sample.sum_by_cell(changes, self.weights, rows)
        return self.team.sum(sums)

    def _spread(self, margins: Tensor) -> Tensor:
        size, rows = self.team.sum(torch.stack([(self.weights * margins.abs()).sum(), self.weights.sum()]))
        return size / rows + 1e-12  # type: ignore[no-any-return]

    def _tally(self, margins: Tensor) -> Tally:
        # Measured against their own spread, the margins gain nothing by merely growing.
        soft = torch.sigmoid(margins / (WIDTH * self._spread(margins)))
        sums = self.sample.sum_by_cell(torch.stack([soft, (margins > 0).float()], dim=1), self.weights)
        return Tally(*self.team.sum(sums).unbind(-1))


def _chances(interest: Tensor, rows: float) -> Tensor:
    """Chances in proportion to `interest`, capped at 1, that add up to about `rows`."""
    chances = interest
    for _ in range(6):
        chances = (chances * rows / chances.sum().clamp(min=1e-30)).clamp(max=1)
    return chances
