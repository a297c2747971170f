"""The last step of every search: a temperature that makes the scores probabilities again."""

import torch
from torch import Tensor

from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.base import Problem
from lightning_neufair.search.objective import finite

NEWTON_STEPS = 8


def with_temperature(problem: Problem, edit: Edit) -> Edit:
    """Fit the edit's gain to the original probabilities by cross-entropy. No decision changes."""
    if not problem.output.can_scale:
        return edit
    evaluator = problem.evaluator
    counted = torch.from_numpy(evaluator.targets.counted).to(evaluator.device).float()
    margins, original = evaluator.margins(edit), torch.from_numpy(problem.margins).to(evaluator.device)
    gain = fitted_gains(problem, finite(margins)[:, None], original, counted, NEWTON_STEPS)
    # Rounded, so that the order of the sums, which differs with the batches and the ranks, leaves no trace.
    return edit._replace(gain=edit.gain * float(f"{float(gain):.3g}"))


def fitted_gains(problem: Problem, margins: Tensor, original: Tensor, weights: Tensor, steps: int) -> Tensor:
    """For each column of margins, the factor that gives the least cross-entropy against the original's."""
    ranks, cut = problem.evaluator.ranks, problem.evaluator.task.cut
    wanted, gains = torch.sigmoid(original + cut)[:, None], torch.ones_like(margins[0])
    for _ in range(steps):
        now = torch.sigmoid(gains * margins + cut)
        derivatives = [weights @ ((now - wanted) * margins), weights @ (now * (1 - now) * margins.square())]
        slopes, curvatures = ranks.sum(torch.stack(derivatives))
        gains = (gains - slopes / (curvatures + 1e-12)).clamp(gains / 2, gains * 2)
    return gains
