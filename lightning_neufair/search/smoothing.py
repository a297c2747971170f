"""Labels that are moved toward their expectation, so that a search cannot fit their noise."""

import torch
from torch import Tensor

from lightning_neufair.metrics.soft_counts import SoftCounter
from lightning_neufair.support.process_group import ProcessGroup

SMOOTHING = 0.85  # How far a label moves.
RIDGE = (1e-3, 0.1, 1.0)  # On the intercept, the slope and the bend.
NEWTON_STEPS = 6


def expected_outcomes(
    outcomes: Tensor,
    margins: Tensor,
    groups: Tensor,
    num_groups: int,
    weights: Tensor,
    ranks: ProcessGroup,
    logistic: bool = True,
) -> Tensor:
    """A regression of each column of outcomes on its original margins, of spread 1, within each group.

    The effects of several attributes add up. All but `groups` are [row, column].
    Without this, a search closes the gap and keeps F1 by telling this sample's positives from its negatives.
    """
    margins = margins.clamp(-5, 5) if logistic else margins
    basis = torch.stack([torch.ones_like(margins), margins, torch.tanh(2 * margins)], dim=-1)
    ridge, fitted = torch.diag(basis.new_tensor(RIDGE)), torch.zeros_like(margins)
    coefficients = basis.new_zeros(groups.shape[1], num_groups, margins.shape[1], len(RIDGE))
    weighted = basis * weights[..., None]
    counters = [SoftCounter(column[:, None], num_groups, weighted) for column in groups.T]
    for _ in range(NEWTON_STEPS):
        for counter, own in zip(counters, coefficients, strict=True):
            expected = fitted.sigmoid() if logistic else fitted
            curved = basis * (expected * (1 - expected))[..., None] if logistic else basis
            terms = torch.cat([curved, (outcomes - expected)[..., None]], dim=-1)
            sums = ranks.sum(counter.sums(terms[None]))[0, :, 0].transpose(0, 1)
            step = torch.linalg.solve(sums[..., :-1] + ridge, sums[..., -1] - own @ ridge).clamp(-3, 3)
            own += step
            fitted = fitted + torch.einsum("rcb,rcb->rc", basis, step[counter.groups[:, 0]])
    return fitted.sigmoid() if logistic else fitted
