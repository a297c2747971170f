"""The objective of the guided searches: the gap to expect on new rows, as a smooth function of soft counts."""

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.metrics.counts import rate
from lightning_neufair.search.base import Problem

DRAWS = 32
NOISE = 1.8  # Standard errors by which a rate is disturbed. More than 1, since the search also fits the rows.
SCORE_WORTH = 0.03  # Breaks ties between equally fair masks in favour of the held score.


class Outlook:
    """Prices a tally (see `Focus`), or several stacked on a last axis."""

    def __init__(self, problem: Problem, generator: torch.Generator) -> None:
        self.criteria, self.floor = problem.criteria, problem.floor
        self.headroom = 0.0  # The search aims this far above the floor, as a share of the original score.
        self.original_score = max(problem.floor / problem.t, 1e-9)
        self.totals = torch.from_numpy(problem.counts.sum(axis=2)).float()
        selected, totals = self.criteria.selected_and_totals(
            self.criteria.without_small_cells(problem.counts, problem.fewest_rows)
        )
        self.terms = []
        self._influence = torch.zeros_like(self.totals)
        for stratum, chosen, rows in zip(self.criteria.strata, selected, totals, strict=True):
            groups = torch.from_numpy(np.flatnonzero(rows))
            if len(groups) < 2:
                continue
            pooled = (chosen.sum() + 1) / (rows.sum() + 2)
            sizes = torch.from_numpy(rows)[groups].float()
            draws = torch.randn(len(groups), DRAWS, generator=generator)
            draws = draws / draws.square().mean(dim=1, keepdim=True).sqrt()
            errors = NOISE * (float(pooled * (1 - pooled)) / sizes).sqrt()[:, None] * torch.cat([draws, -draws], dim=1)
            self.terms.append((stratum, groups, errors))
            self._influence[groups] += torch.tensor(stratum) / sizes[:, None]
        self._influence += 1 / self.totals[:, 1].sum()

    def influence_of(self, cells: Tensor) -> Tensor:
        """How far the decision of one row in each of these cells moves the objective."""
        return torch.nn.functional.pad(self._influence.flatten(), (0, 1))[cells]

    def expected_gap(self, tally: Tensor) -> Tensor:
        """The mean gap when each rate is disturbed by its sampling error, so that uncertain rates pull less."""
        counts = self._counts(tally[0])
        widths = []
        for stratum, groups, errors in self.terms:
            rates = rate(counts, groups, stratum)[..., None]
            disturbed = rates + errors.view(len(groups), *[1] * (rates.ndim - 2), -1)
            widths.append(disturbed.amax(dim=0) - disturbed.amin(dim=0))
        return torch.stack(widths).amax(dim=0).mean(dim=-1)

    def shortfall(self, tally: Tensor) -> Tensor:
        """How far the held score is below the aim, as a share of the original score. Negative is above."""
        held: Tensor = self.criteria.held(self._counts(tally[1]))
        return self.headroom + (self.floor - held) / self.original_score

    def price(self, tally: Tensor, weight: float) -> Tensor:
        """The expected gap, with a small reward for the held score and a graded penalty below its floor."""
        shortfall = self.shortfall(tally)
        return self.expected_gap(tally) + SCORE_WORTH * (shortfall - self.headroom) + weight * shortfall.clamp(min=0)

    def _counts(self, positives: Tensor) -> Tensor:
        totals = self.totals.view(*self.totals.shape, *[1] * (positives.ndim - 2))
        return torch.stack([totals - positives, positives], dim=2)
