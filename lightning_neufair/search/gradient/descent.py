"""Adam on the objective, over any continuous edit."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.forward.masked import NotDifferentiable, gradient
from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.gradient.budget import fineness
from lightning_neufair.search.gradient.state import SearchState

STEPS_PER_PASS = 16  # Between passes over all rows.
PATIENCE = 5  # Passes without a better answer, after which the rate falls to zero within two more.
RETREATS, RETREAT = 6, 0.3  # How often, and by what share of the way back.
WARMUP_STEPS = 5
CORRECTION_RATE = 0.01
SOFTNESS = 0.005  # The augmented Lagrangian's share of the full stiffness.
DUAL_RATE = 0.15
BETAS = (0.8, 0.95)
USUAL_FAN_IN = 128


def rate_for(weight: Tensor, rate: float) -> float:
    """Adam moves every input of a layer alike, so the output of a wider layer needs a lower rate."""
    return rate * min(1.0, math.sqrt(USUAL_FAN_IN / weight[0].numel()))


def unit_rates(evaluator: Evaluator, rate: float) -> Tensor:
    rates = torch.tensor([rate_for(weight, rate) for weight in evaluator.weights], dtype=torch.float32)
    return rates.repeat_interleave(
        torch.tensor([masked_layer.units for masked_layer in evaluator.layout.masked_layers])
    ).to(evaluator.device)


class _AugmentedLagrangian:
    """A penalty that learns each constraint's multiplier, so that it can be soft enough for gradient descent."""

    def __init__(self, stiffness: float) -> None:
        self.stiffness = stiffness
        self.multipliers: Tensor | float = 0.0

    def __call__(self, violations: Tensor) -> Tensor:
        pulls = 2 * self.stiffness * violations.detach()
        weights = (self.multipliers + pulls).clamp(min=0)
        self.multipliers = (self.multipliers + DUAL_RATE * pulls).clamp(min=0)
        return weights * violations


def descend(
    state: SearchState,
    parameters: Sequence[Tensor],
    rates: Sequence[float | Tensor],
    edit_of: Callable[[Sequence[Tensor]], Edit],
    steps: int,
    project: Callable[[float], object] = lambda progress: None,
    answers: bool = True,
) -> Edit:
    """Move the parameters, in place, together with the output layer's gain and shift. Return the last edit.

    `project` is called after each step, with the share of the steps done. Without `answers`, the edits are only
    the start of another search: none is recorded, and the rate does not fall.
    """
    output, ranks, task = state.problem.output, state.evaluator.ranks, state.evaluator.task
    free = state.spread.new_tensor([output.can_scale] * task.gains + [output.can_shift] * task.width)
    correction = torch.zeros_like(free)
    point, rates = [*parameters, correction], [*rates, CORRECTION_RATE]
    start = [each.clone() for each in point]
    pace = 1 / fineness(state.evaluator)
    # torch.optim would take a second to import its compiler.
    means, squares = ([torch.zeros_like(each) for each in point] for _ in range(2))

    def edit_at(point: Sequence[Tensor]) -> Edit:
        log_gain, shift = (point[-1] * free).split([task.gains, task.width])
        return edit_of(point[:-1])._replace(gain=log_gain.exp(), shift=shift * state.spread)

    lagrangian = _AugmentedLagrangian(SOFTNESS * state.stiffness)

    def examine() -> Edit:
        edit = edit_at([each.clone() for each in point])
        state.examine(edit, allowed=answers)
        return edit

    decay = steps / 1.5
    for step in state.result.counting(steps, "Searching", share=1 if answers else 0.5):
        if step == steps:
            break
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in point]
            sums = state.estimate(state.evaluator.margins(edit_at(leaves))[None])
            loss = state.objective.loss(sums, lagrangian)
            slopes = [ranks.sum(each).nan_to_num(0, 0, 0) for each in gradient(loss.sum(), leaves)]
        if not step and not any(each.any() for each in slopes[:-1]):
            raise NotDifferentiable
        schedule = min(1, (step + 1) / WARMUP_STEPS, (steps - step) / decay if answers else 1)
        for value, slope, mean, square, rate in zip(point, slopes, means, squares, rates, strict=True):
            mean.lerp_(slope, max(1 - BETAS[0], 1 / (step + 1)))
            square.lerp_(slope.square(), max(1 - BETAS[1], 1 / (step + 1)))
            value.addcdiv_(rate * mean, square.sqrt() + 1e-8, value=-schedule * pace)
        project((step + 1) / steps)
        state.result.steps += 1
        if state.result.steps % STEPS_PER_PASS == 0 and state.result.steps < steps:
            examine()
            history = state.result.history
            stalled = history and state.result.steps - history[-1].step >= PATIENCE * STEPS_PER_PASS
            if stalled and steps - step > 3 * STEPS_PER_PASS:
                steps, decay = step + 1 + 2 * STEPS_PER_PASS, 2 * STEPS_PER_PASS / schedule
    last = examine()
    # A large gap can hold the descent just past a bound. A shorter way in the same direction is then an answer.
    for _ in range(RETREATS * answers):
        if state.result.candidates:
            break
        for value, origin in zip(point, start, strict=True):
            value.lerp_(origin, RETREAT)
        last = examine()
    return last
