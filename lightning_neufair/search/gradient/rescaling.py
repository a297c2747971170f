"""Scaling units in place of dropping them."""

from dataclasses import dataclass
from typing import ClassVar

from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.base import Problem, SearchResult
from lightning_neufair.search.gradient.base import GradientSearch
from lightning_neufair.search.gradient.descent import descend, unit_rates
from lightning_neufair.search.gradient.state import SearchState

HIGHEST_SCALE = 4.0
MOST_DRIFT = 0.02  # Of the calibration. Large scales bend the scores in ways that no temperature undoes.
RATE = 0.05


@dataclass(frozen=True, kw_only=True)
class Rescaling(GradientSearch):
    """Multiply each unit by a factor from 0 to 4. `GradientSearch` has the settings; `steps` are gradient steps."""

    name: ClassVar[str] = "rescale"

    def run(self, problem: Problem) -> SearchResult:
        state, scales = SearchState(problem, self, MOST_DRIFT), problem.evaluator.unmasked().float()
        scales = scales.to(state.evaluator.device)
        rates = [unit_rates(state.evaluator, RATE)]
        descend(
            state, [scales], rates, lambda point: Edit(point[0]), state.steps, lambda _: scales.clamp_(0, HIGHEST_SCALE)
        )
        return state.result
