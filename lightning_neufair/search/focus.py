"""Estimating the counts near one mask from the rows that matter: those near the threshold, and in small cells."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.search.base import Candidate
from lightning_neufair.search.outlook import Outlook

WIDTH = 0.17  # Of the sigmoid that softens decisions, as a share of the margins' mean size.
SOFT_SHARE = 0.8  # Of each decision in the gap; the rest is the hard decision.
BLUR = 0.4  # How far a label moves toward its band's mean.
BANDS = 12
# The sample holds about this many multiply-adds, within these numbers of rows.
SAMPLE_WORK = 2e8
SAMPLE_ROWS = (4_000, 16_000)
POOL_ROWS = 80_000
REACH = 0.4  # How far from the threshold a row's chance of being sampled halves, in the same unit as WIDTH.


class Sample(NamedTuple):
    """Rows of this rank, with the weights that make them stand for all of its rows."""

    evaluator: Evaluator
    weights: Tensor
    blurred: Tensor  # Their labels; see `_blurred_labels`.

    @classmethod
    def of_everyone(cls, evaluator: Evaluator, margins: Tensor) -> "Sample":
        return cls(evaluator, torch.ones_like(margins), _blurred_labels(evaluator, margins))

    def thinned(self, interest: Tensor, rows: float, generator: torch.Generator) -> tuple["Sample", Tensor]:
        """Keep about `rows` over all ranks, with chances in proportion to `interest`. Also say which were kept."""
        chances = _chances(interest * self.weights, rows / self.evaluator.team.size)
        evaluator, kept, weights = self.evaluator.sample(chances, generator)
        return Sample(evaluator, weights * self.weights[kept], self.blurred[kept]), kept

    def pool(self, outlook: Outlook, generator: torch.Generator) -> "Sample":
        """Enough rows to place a mask roughly, where a pass over all would cost more than the steps between."""
        everyone = self.evaluator
        if outlook.totals.sum() < 2 * POOL_ROWS or not all(piece.separable for piece in everyone.pieces):
            return self
        pool, _ = self.thinned(outlook.influence_of(everyone.cells), POOL_ROWS, generator)
        # Rates are taken over the cells' true sizes, so each cell's weights must add up to that.
        cells, sizes = pool.evaluator.cells, everyone.cells.bincount()
        return pool._replace(weights=pool.weights * (sizes[cells] / cells.bincount(pool.weights)[cells]))


def _blurred_labels(evaluator: Evaluator, margins: Tensor) -> Tensor:
    """Move each label toward the mean label of the rows in its group that the model scores alike.

    Otherwise the search closes the gap by telling this sample's positives from its negatives.
    """
    size, rows = evaluator.team.sum(torch.stack([margins.abs().sum(), margins.new_tensor(len(margins))]))
    bands = (BANDS * torch.sigmoid(2 * margins / (size / rows + 1e-12))).long().clamp(max=BANDS - 1)
    places, labels = evaluator.cells // 2 * BANDS + bands, (evaluator.cells % 2).float()
    sums = margins.new_zeros((evaluator.num_groups + 2) * BANDS, 2)
    sums = evaluator.team.sum(sums.index_add(0, places, torch.stack([labels, torch.ones_like(labels)], dim=1)))
    return labels.lerp(sums[places, 0] / sums[places, 1], BLUR)


class Focus:
    """The tally of `rows` at one mask, where they have `margins`, and a sample that tracks the change from there.

    A tally holds positive decisions as [2, group, label]: softened for the gap, and as they are for the floor.
    """

    def __init__(self, rows: Sample, margins: Tensor, outlook: Outlook, generator: torch.Generator) -> None:
        self.sample, self.team = rows, rows.evaluator.team
        self.spread = self._spread(margins)
        self.at_anchor = self._tally(margins)
        self._offset = torch.zeros_like(self.at_anchor)
        wanted = float(np.clip(SAMPLE_WORK / rows.evaluator.layout.load.multiply_adds, *SAMPLE_ROWS))
        if outlook.totals.sum() > 1.25 * wanted:
            nearness = 0.02 + 1 / (1 + (margins / (REACH * self.spread)) ** 2)
            interest = outlook.influence_of(rows.evaluator.cells).sqrt() * nearness
            self.sample, kept = rows.thinned(interest, wanted, generator)
            self._offset = self.at_anchor - self._tally(margins[kept])

    def tally(self, candidate: Candidate | tuple[Tensor, Tensor]) -> Tensor:
        """Estimate the tally over all rows. Its gradient is that of wholly soft decisions."""
        scales, shift = candidate
        return self._tally(self.sample.evaluator.margins(scales) + shift) + self._offset

    def changes_by_flip(self, scales: Tensor) -> Tensor:
        """Predict what flipping each unit would add to the tally, from each row's first-order change."""
        direction, sharpness = 1 - 2 * scales, 1 / (WIDTH * self.spread)
        sums = torch.zeros(*self.at_anchor.shape, len(scales))
        for rows, margins, slopes in self.sample.evaluator.slopes(scales):
            now = margins[:, None] * sharpness
            changes = slopes.mul_(direction * sharpness).add_(now).sigmoid_().sub_(now.sigmoid())
            sums += self._sum(changes, changes, rows)
        return self.team.sum(sums)

    def _spread(self, margins: Tensor) -> Tensor:
        weights = self.sample.weights
        size, rows = self.team.sum(torch.stack([(weights * margins.abs()).sum(), weights.sum()]))
        return size / rows + 1e-12

    def _tally(self, margins: Tensor) -> Tensor:
        # Measured against their own spread, the margins gain nothing by merely growing.
        soft = torch.sigmoid(margins / (WIDTH * self._spread(margins)))[:, None]
        hardening = (margins[:, None] > 0).float() - soft.detach()
        return self.team.sum(self._sum(soft + (1 - SOFT_SHARE) * hardening, soft + hardening, slice(None)))[..., 0]

    def _sum(self, for_gap: Tensor, for_floor: Tensor, rows: slice) -> Tensor:
        evaluator, weights, blurred = self.sample
        by_label = [
            evaluator.sum_by_cell(for_gap, weights * share, rows).sum(dim=1) for share in (1 - blurred, blurred)
        ]
        return torch.stack([torch.stack(by_label, dim=1), evaluator.sum_by_cell(for_floor, weights, rows)])


def _chances(interest: Tensor, rows: float) -> Tensor:
    """Chances in proportion to `interest`, capped at 1, that add up to about `rows`."""
    chances = interest
    for _ in range(6):
        chances = (chances * rows / chances.sum().clamp(min=1e-30)).clamp(max=1)
    return chances
