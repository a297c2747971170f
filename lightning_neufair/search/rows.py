"""What the objective knows of each of this rank's rows, or of a sample of them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_neufair.metrics.soft_counts import MOST_CLASSES_AS_SHARES, SoftCounter
from lightning_neufair.search.base import Problem
from lightning_neufair.search.smoothing import SMOOTHING, expected_outcomes


def finite(margins: Tensor) -> Tensor:
    """A logit may overflow, and one such row would spoil every sum."""
    return margins.nan_to_num(0, 30, -30)


@dataclass(frozen=True)
class Rows:
    problem: Problem
    weights: Tensor  # A row's own, times the number of rows that it stands for. Their mean over all rows is 1.
    own_weights: Tensor
    groups: Tensor
    margins: Tensor  # Of the original model.
    actual: Tensor  # Each row's share of each label, as [row, output, label].
    smoothed: Tensor
    amounts: Tensor  # A regression's targets, smoothed and actual, as [row, 2].
    size: float  # The sum of all ranks' weights.

    @classmethod
    def of(cls, problem: Problem) -> "Rows":
        evaluator = problem.evaluator
        task, targets, ranks, device = evaluator.task, evaluator.targets, evaluator.ranks, evaluator.device
        weights = torch.from_numpy(targets.row_weights)
        total, size = ranks.sum(torch.stack([weights.sum(), (weights > 0).sum()])).tolist()
        weights, margins = (weights * size / total).float().to(device), finite(problem.margins).to(device)
        groups, labels = (torch.from_numpy(each).to(device) for each in (targets.groups, targets.labels))
        actual = (labels[..., None] == torch.arange(task.classes, device=device)).float()
        rows = cls(problem, weights, weights, groups, margins, actual, actual, margins[:, :0], size)

        def expected(outcomes: Tensor, relative: Tensor, known: Tensor, logistic: bool = True) -> Tensor:
            arguments = groups, targets.num_groups + 1, weights[:, None] * known, ranks, logistic
            return expected_outcomes(outcomes, relative, *arguments)

        known, smoothed, amounts = actual.sum(dim=-1), actual, rows.amounts
        if targets.amounts is not None:
            given = torch.from_numpy(targets.amounts).to(margins)[:, None]
            predicted = margins + expected(given - margins, margins, known[:, :1], logistic=False)
            amounts = torch.cat([given.lerp(predicted, SMOOTHING), given], dim=1)
            error = (ranks.sum(rows.total((given - predicted).square())) / size).sqrt() + 1e-6
            chances = torch.special.ndtr(task.log_odds(predicted) / error)
        elif task.classes == 2:
            chances = expected(actual[..., 1], margins / rows.spread(margins), known)
        elif task.classes <= MOST_CLASSES_AS_SHARES:
            chances = expected(actual[:, 0], task.log_odds(margins) / 2 + 0.5, known)
            smoothed = actual.lerp((known * chances / chances.sum(dim=1, keepdim=True))[:, None], SMOOTHING)
        if task.classes == 2:
            smoothed = actual.lerp(torch.stack([1 - chances, chances], dim=-1) * known[..., None], SMOOTHING)
        return cls(problem, weights, weights, groups, margins, actual, smoothed, amounts, size)

    def take(self, positions: Tensor, stands_for: Tensor) -> "Rows":
        columns = self.own_weights, self.groups, self.margins, self.actual, self.smoothed, self.amounts
        own_weights, groups, margins, actual, smoothed, amounts = (column[positions] for column in columns)
        weights = own_weights * stands_for
        return Rows(self.problem, weights, own_weights, groups, margins, actual, smoothed, amounts, self.size)

    @cached_property
    def counters(self) -> dict[str, SoftCounter]:
        """By the smoothed labels and by the actual ones."""
        num_groups, weights = self.problem.evaluator.targets.num_groups + 1, self.weights[:, None, None]
        return {
            name: SoftCounter(self.groups, num_groups, vars(self)[name] * weights) for name in ("smoothed", "actual")
        }

    def total(self, values: Tensor) -> Tensor:
        """This rank's weighted sum over the rows of [..., row, column]."""
        return (values.mT @ self.weights[:, None]).mT

    def spread(self, margins: Tensor) -> Tensor:
        """The margins' usual size, as [..., 1, gain]. Softened against that, they gain nothing by merely growing."""
        evaluator = self.problem.evaluator
        ranks, mean = evaluator.ranks, evaluator.ranks.sum(self.total(margins.detach())) / self.size
        share = self.total(evaluator.task.deviations(margins, mean)) / self.size
        # Each rank's gradient through the spread stands for that of all ranks.
        return ranks.sum(share.detach()) + ranks.size * (share - share.detach()) + 1e-12
