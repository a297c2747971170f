"""The last step of every search: a temperature that makes the scores probabilities again."""

import torch
from torch import Tensor

from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.base import Problem
from lightning_neufair.search.rows import finite

NEWTON_STEPS = 8
MOST_VALUES = 2**21  # Margins that a temperature is fitted on.


def with_temperature(problem: Problem, edit: Edit) -> Edit:
    """Fit the edit's gain to the original probabilities by cross-entropy. No decision changes."""
    evaluator = problem.evaluator
    if not (problem.output.can_scale and evaluator.task.has_temperature):
        return edit
    weights = torch.from_numpy(evaluator.targets.row_weights / problem.counts.sums.mean()).float().to(evaluator.device)
    margins, original = finite(evaluator.margins(edit)), finite(problem.margins).to(evaluator.device)
    rows = slice(None, None, 1 + margins.numel() // MOST_VALUES)
    gains = fitted_gains(problem, margins[rows], original[rows], weights[rows], NEWTON_STEPS)[0]
    # Rounded, so that the order of the sums, which differs with the batches and the ranks, leaves no trace.
    return edit._replace(gain=edit.gain * gains.new_tensor([float(f"{gain:.3g}") for gain in gains.tolist()]))


def fitted_gains(problem: Problem, margins: Tensor, original: Tensor, weights: Tensor, steps: int) -> Tensor:
    """The factors on [..., row, width] that give the least divergence from the original, as [..., 1, gain]."""
    ranks, task = problem.evaluator.ranks, problem.evaluator.task
    gains = torch.ones_like(margins[..., :1, : task.gains])
    for _ in range(steps):
        terms = task.gain_derivatives(original, margins, gains)
        slopes, curvatures = ranks.sum(torch.stack([(each.mT @ weights[:, None]).mT for each in terms]))
        gains = (gains - slopes / (curvatures + 1e-12)).clamp(gains / 2, gains * 2)
    return gains
