"""Tuning the searched layers' weights."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.base import Problem, SearchResult
from lightning_neufair.search.gradient.base import GradientSearch
from lightning_neufair.search.gradient.descent import descend, rate_for
from lightning_neufair.search.gradient.state import SearchState

RATE = 0.03  # As a share of the size of a layer's weights.


@dataclass(frozen=True, kw_only=True)
class WeightTuning(GradientSearch):
    """Add a small change to each weight of the searched layers, or of the output layer if there are no hidden units.

    `GradientSearch` has the settings; `steps` are gradient steps.
    """

    name: ClassVar[str] = "tune"
    needs_hidden_units: ClassVar[bool] = False

    def run(self, problem: Problem) -> SearchResult:
        evaluator = problem.evaluator
        scales = evaluator.unmasked().to(evaluator.device)
        state = SearchState(problem, self)
        descend(
            state,
            [torch.zeros_like(weight, dtype=torch.float32) for weight in evaluator.weights],
            [rate_for(weight, RATE * float(weight.float().square().mean().sqrt())) for weight in evaluator.weights],
            lambda deltas: Edit(scales, tuple(deltas)),
            state.steps,
        )
        return state.result
