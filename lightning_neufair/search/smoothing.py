"""Labels that are moved toward their expectation, so that a search cannot fit their noise."""

import torch
from torch import Tensor

from lightning_neufair.metrics.counts import count
from lightning_neufair.support.process_group import ProcessGroup

SMOOTHING = 0.85  # How far a label moves.
RIDGE = (1e-3, 0.1, 1.0)  # On the intercept, the slope and the bend.
NEWTON_STEPS = 6


def smoothed_labels(
    labels: Tensor, margins: Tensor, groups: Tensor, num_groups: int, weights: Tensor, ranks: ProcessGroup
) -> Tensor:
    """The expectation is a logistic regression on the original margins, of spread 1, within each group.

    Without it, a search closes the gap and keeps F1 by telling this sample's positives from its negatives.
    """
    margins = margins.clamp(-5, 5)
    basis = torch.stack([torch.ones_like(margins), margins, torch.tanh(2 * margins)], dim=1)
    ridge, coefficients = torch.diag(basis.new_tensor(RIDGE)), basis.new_zeros(num_groups, len(RIDGE))
    expected = torch.full_like(margins, 0.5)
    for _ in range(NEWTON_STEPS):
        terms = torch.cat([basis * (expected * (1 - expected))[:, None], (labels - expected)[:, None]], dim=1)
        sums = ranks.sum(count((num_groups, len(RIDGE), len(RIDGE) + 1), groups, basis * weights[:, None], terms))
        coefficients += torch.linalg.solve(sums[..., :-1] + ridge, sums[..., -1] - coefficients @ ridge).clamp(-3, 3)
        expected = (basis * coefficients[groups]).sum(dim=1).sigmoid()
    return labels.lerp(expected, SMOOTHING)
