"""An amount, which cuts at the target's quantiles turn into decisions and labels."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.inference.tasks.base import Task, numbers, widened
from lightning_neufair.support.errors import InputError

QUANTILES = np.arange(1, 20) / 20


@dataclass(frozen=True)
class RegressionTask(Task):
    """The margin is the standardised prediction. Each cut is an output: whether the amount is above it."""

    name: ClassVar[str] = "regression"
    has_temperature: ClassVar[bool] = False

    cuts: tuple[float, ...] = ()
    centre: float = 0.0
    scale: float = 1.0

    @property
    def outputs(self) -> int:
        return len(self.cuts)

    @property
    def cut(self) -> float:
        return self.centre / self.scale

    def fitted(self, targets: Tensor, weights: Tensor) -> Self:
        """The task with its cuts and its scale from these rows, unless it has them."""
        if self.cuts:
            return self
        amounts, shares = (each.flatten()[weights.flatten() > 0].double().numpy() for each in (targets, weights))
        values = np.unique(amounts)
        if len(values) < 2:
            raise InputError("Every row that has weight has the same target. Pass rows whose targets differ.")
        # Half way to the next value, so that where a target has few values, no prediction sits on a cut.
        quantiles = np.quantile(amounts, QUANTILES + 1e-12, method="inverted_cdf", weights=shares)
        places = np.searchsorted(values, quantiles).clip(max=len(values) - 2)
        cuts, centre = np.unique((values[places] + values[places + 1]) / 2), np.average(amounts, weights=shares)
        scale = np.sqrt(np.average(np.square(amounts - centre), weights=shares))
        return replace(self, cuts=tuple(cuts.tolist()), centre=float(centre), scale=float(scale))

    def margins(self, scores: Tensor) -> Tensor:
        if scores.ndim > 2 or (scores.ndim == 2 and scores.shape[1] != 1):
            raise InputError(
                f"The scores have shape {list(scores.shape)}. A regression takes one amount a row, as [N] or [N, 1]: "
                "return the one to repair."
            )
        return ((widened(scores).reshape(-1, 1) - self.centre) / self.scale).float()

    def targets(self, labels: Any, rows: int) -> Tensor:
        values = numbers(labels, "A regression's targets must be numbers. Convert them first.")
        if values.numel() != rows:
            raise InputError(
                f"There are {rows} scores, and the targets have shape {list(values.shape)}. Give one a row."
            )
        if not values.isfinite().all():
            raise InputError("Some targets are missing or infinite. Leave those rows out in the step.")
        return (values if values.is_floating_point() else values.double()).reshape(rows, 1)

    def labels(self, targets: Tensor) -> Tensor:
        return self.decisions(self.margins(targets)).to(torch.int16)

    def log_odds(self, margins: Tensor) -> Tensor:
        """Up to a factor."""
        return margins - margins.new_tensor([(cut - self.centre) / self.scale for cut in self.cuts])

    def decisions(self, margins: Tensor) -> Tensor:
        return self.log_odds(margins) > 0

    def soft_decisions(self, margins: Tensor, softness: Tensor | float) -> Tensor:
        return super().soft_decisions(self.log_odds(margins), softness)

    def boundary_distances(self, margins: Tensor) -> Tensor:
        """Every prediction is near some cut."""
        return torch.zeros_like(margins)

    def predictions(self, margins: Tensor) -> Tensor:
        return margins

    def margins_of(self, predictions: Tensor) -> Tensor:
        return predictions

    def divergence(self, original: Tensor, margins: Tensor) -> Tensor:
        return (margins - original)[..., 0].square() / 2

    def curvature(self, margins: Tensor) -> Tensor:
        return torch.ones_like(margins)

    def gain_derivatives(self, original: Tensor, margins: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
        return (gains * margins - original) * margins, margins.square()
