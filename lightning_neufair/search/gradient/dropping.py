"""The default search: a relaxed start, rounded by degrees, then annealing over masks that a model proposes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.base import Problem, SearchResult, bounds
from lightning_neufair.search.gradient.base import GradientSearch
from lightning_neufair.search.gradient.budget import fineness
from lightning_neufair.search.gradient.descent import descend, unit_rates
from lightning_neufair.search.gradient.proposals import QuadraticModel
from lightning_neufair.search.gradient.state import SearchState
from lightning_neufair.search.objective import quadratic_penalty
from lightning_neufair.search.rows import finite
from lightning_neufair.search.temperature import fitted_gains

FEWEST_STEPS_TO_RELAX = 80
RELAXED_SHARE, RESERVE = 0.4, 0.15  # Of the steps: before the annealing, and after it.
UNROUNDED_SHARE = 0.4  # Of the relaxed steps, before any scale is frozen.
RATE = 0.2
SOFTEST = 0.1  # The share of the full stiffness that the annealing starts with.
MASKS_PER_ROUND = 12
# As shares of the margins' spread: how far from the threshold a row is near it, and the step between shifts.
REACH, SHIFT_STEP = 0.4, 0.08
SHIFTS = np.linspace(-1.5, 1.5, 25)  # In steps.
MOST_VALUES = 2**22  # In the margins, or the tables, of the masks that are scored together.
RETURNS = 3  # Rounds that may go to bringing a mask back within the bounds.
PATIENCE = 4  # Rounds without a move, after which the annealing stops.
LEAST_FALL = 1e-4
TEMPERATURE = 0.002  # The rise in the loss that the first round accepts.


@dataclass(frozen=True, kw_only=True)
class GuidedAnnealing(GradientSearch):
    """Find units to drop so that the gap falls on new rows, with little else changed. It needs gradients.

    `GradientSearch` has the other settings; `steps` are gradient steps and evaluated masks together.

    Args:
        min_dropped: The fewest units to drop.
        max_dropped: The most; no limit if None.
    """

    name: ClassVar[str] = "guided"
    min_dropped: int = 0
    max_dropped: int | None = None

    def run(self, problem: Problem) -> SearchResult:
        state = SearchState(problem, self)
        units, steps = problem.evaluator.units, state.steps
        allowed = bounds(self.min_dropped, self.max_dropped or units, units)
        start = original = Edit(problem.evaluator.unmasked().float())
        if steps >= FEWEST_STEPS_TO_RELAX:
            start = _relax_and_round(state, round(RELAXED_SHARE * steps))
        floors, result = state.objective.floors, state.result
        if _dropped(start) in allowed:
            start = _anneal(state, start, allowed, steps - result.steps - round(RESERVE * steps))
            # A penalty lets a large gap pull the search just past a bound, where no mask is an answer. A binary task
            # does better by starting again, and the others have too far to go for that.
            for _ in range(RETURNS * (fineness(problem.evaluator) > 1)):
                if steps - result.steps >= 2 * MASKS_PER_ROUND and state.is_past_a_bound():
                    floors.tighten(state.statistics, state.objective.original)
                    start = _anneal(state, start, allowed, MASKS_PER_ROUND, hot=False)
        if not result.candidates:
            floors.tighten(state.statistics, state.objective.original)
        # Going on from the best answer, or else from the original model, is slower but stays within the constraints.
        _anneal(state, [original, *state.result.candidates][-1], allowed, steps - state.result.steps, hot=False)
        return state.result


def _dropped(edit: Edit) -> int:
    return int((edit.scales == 0).sum())


def _relax_and_round(state: SearchState, steps: int) -> Edit:
    """Descend on scales from 0 to 1. Freeze the nearest to either a few at a time, while the rest make up for it."""
    scales, rates = state.evaluator.unmasked().float().to(state.evaluator.device), unit_rates(state.evaluator, RATE)

    def project(progress: float) -> None:
        scales.clamp_(0, 1)
        still_free = round(len(scales) * min(1, (1 - progress) / (1 - UNROUNDED_SHARE)) ** 2)
        frozen = torch.where(rates > 0, (scales - 0.5).abs(), 1).topk(len(scales) - still_free).indices
        scales[frozen], rates[frozen] = scales[frozen].round(), 0

    edit = descend(state, [scales], [rates], lambda point: Edit(point[0]), steps, project, answers=False)
    return edit._replace(scales=edit.scales.round().cpu())


def _anneal(state: SearchState, current: Edit, allowed: range, steps: int, hot: bool = True) -> Edit:
    """Threshold accepting: annealing without chance, so that the same people change whatever the seed.

    As it cools, it accepts smaller rises in the loss, and its penalty on violations stiffens.
    """
    result, last_step, tried = state.result, state.result.steps + steps, {current.scales.numpy().tobytes()}
    model, idle, rounds = None, 0, math.ceil(steps / MASKS_PER_ROUND)

    def untried(masks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for mask in masks:
            if mask.tobytes() not in tried:
                tried.add(mask.tobytes())
                yield mask

    state.examine(current, allowed=0 < _dropped(current) in allowed)
    for index in result.counting(rounds, "Annealing"):
        heat = hot * (1 - index / rounds)
        stiffness = state.stiffness * SOFTEST**heat
        if model is None:
            model = QuadraticModel(state, current, state.stiffness * SOFTEST)
            queue = untried(chain(model.proposals(allowed), model.neighbours(allowed)))
        if not (masks := list(islice(queue, min(MASKS_PER_ROUND, last_step - result.steps)))):
            break
        result.steps += len(masks)
        edits, losses = _evaluate(state, model, np.stack([model.origin, *masks]), stiffness)
        stay = state.loss(stiffness) if _dropped(current) in allowed else math.inf
        best = 1 + int(losses[1:].argmin())
        if losses[best] >= stay + TEMPERATURE * heat:
            if losses[0] > stay - LEAST_FALL:
                if (idle := idle + 1) == PATIENCE:
                    break
                continue
            best = 0  # The same mask, with a better shift.
        current, model, idle = edits[best], None, 0
        state.examine(current, allowed=0 < _dropped(current) in allowed)
    return current


def _evaluate(
    state: SearchState, model: QuadraticModel, masks: np.ndarray, stiffness: float
) -> tuple[list[Edit], Tensor]:
    """Run each mask on the sample. Return it with its best gain and shift, and its loss there."""
    task, table = state.evaluator.task, state.statistics["actual"]
    values = max(3 * state.evaluator.rows * max(task.width, task.outputs), len(SHIFTS) * table.numel())
    blocks = torch.from_numpy(masks).split(max(1, MOST_VALUES // values))
    found = [each for scales in blocks for each in _corrected(state, model, scales, stiffness)]
    return [edit for edit, _ in found], torch.tensor([loss for _, loss in found])


def _corrected(
    state: SearchState, model: QuadraticModel, scales: Tensor, stiffness: float
) -> Iterator[tuple[Edit, float]]:
    output, ranks, rows, current = state.problem.output, state.evaluator.ranks, state.rows, model.margins
    margins = finite(torch.stack([state.evaluator.margins(Edit(each)) for each in scales]))

    # Dropping units shrinks and moves the margins. First match the current ones, near the threshold.
    distances = state.evaluator.task.boundary_distances(current) / (REACH * state.spread)
    weights = rows.weights[:, None] / (1 + distances**4)
    weights /= ranks.sum(weights.sum(dim=0))
    gains = (rows.spread(current) / rows.spread(margins)) ** output.can_scale
    shifts = ranks.sum((weights * (current / gains - margins)).sum(dim=1, keepdim=True)) * output.can_shift
    if output.can_scale:
        gains = gains * fitted_gains(state.problem, gains * (margins + shifts), rows.margins, rows.weights, 1)

    # The statistics are smooth in the shift, so a parabola through three shifts gives them for many.
    step, places = SHIFT_STEP * state.spread * model.shift_direction * output.can_shift, margins.new_tensor(SHIFTS)
    through = torch.stack([places * (places - 1) / 2, 1 - places**2, places * (places + 1) / 2], dim=1)
    corrected = (gains * (margins + shifts))[:, None] + step * margins.new_tensor([-1, 0, 1])[:, None, None]
    sums = {
        name: (through @ values.reshape(len(scales), 3, -1)).view(-1, *values.shape[1:])
        for name, values in state.estimate(corrected.flatten(0, 1)).items()
    }
    losses = state.objective.loss(sums, quadratic_penalty(stiffness)).nan_to_num(math.inf)
    losses, best = losses.view(len(scales), -1).min(dim=1)
    shifts = shifts + step * places[best, None, None] / gains
    for each, gain, shift, loss in zip(scales, gains[:, 0], shifts[:, 0], losses.tolist(), strict=True):
        yield Edit(each, gain=gain, shift=shift), loss
