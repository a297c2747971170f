"""What the gradient searches minimise: the gap to expect on new rows, the constraints' violations, and the change.

The loss is a function of `Statistics`, which are sums over rows. So they add up over ranks, and a weighted sample
can estimate them. Several candidates are handled at once: margins are [candidate, row, width], and each statistic has
the candidates on its first axis.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.metrics.counts import pooled
from lightning_neufair.metrics.definitions import four_counts
from lightning_neufair.metrics.rates import FEWEST_ROWS
from lightning_neufair.metrics.scores import CALIBRATION_BINS
from lightning_neufair.search.base import MOST_CALIBRATION_DRIFT, TARGET_MARGIN, Problem
from lightning_neufair.search.floors import Floors, Statistics, expected_and_actual, floor_statistics, histogram
from lightning_neufair.search.rows import Rows, finite

# Widths of the sigmoids that soften a decision, as shares of the margins' spread. The narrow one gives the
# value, which is then nearly unbiased, and the wide one the gradient, which is then steady.
NARROW, WIDE = 0.08, 0.22
NORM = 4  # The order of the norm that stands in for the largest difference between groups.
# The distance is the divergence from the original probabilities, as a share of the information in them.
ANCHOR = 0.028  # Its weight, against the gap as a fraction.
ANCHOR_DISTANCE = 0.12  # The weight has doubled at this distance, so that a large gap cannot buy a ruined ranking.
CLASSES_ANCHOR = 3  # A factor on that weight. Several classes hold more information, and have more close calls.
CHANGE_PRICE = 1.5  # There, the share of decisions changed has a price too, as a multiple of the weight.
ANCHOR_LOSS = 0.02  # A `t` that allows a larger loss than this weakens the anchor in proportion.
Penalty = Callable[[Tensor], Tensor]  # Of each violation.


def quadratic_penalty(stiffness: float) -> Penalty:
    return lambda violations: stiffness * violations.clamp(min=0).square()


class Objective:
    def __init__(self, problem: Problem, most_drift: float | None) -> None:
        """`most_drift` bounds the calibration error against the original probabilities."""
        self.problem, self.ranks, self.task = problem, problem.evaluator.ranks, problem.evaluator.task
        self.most_drift = most_drift if problem.output.can_scale else MOST_CALIBRATION_DRIFT / 2
        self.most_drift = self.most_drift if self.task.has_temperature else None
        self.anchor = ANCHOR * ANCHOR_LOSS / max(1 - problem.t, ANCHOR_LOSS)
        self.anchor *= CLASSES_ANCHOR if self.task.classes > 2 else 1
        self.rows = rows = Rows.of(problem)
        # The divergence of the best constant from the original probabilities.
        constant = self.task.margins_of(self.ranks.sum(rows.total(self.task.predictions(rows.margins))) / rows.size)
        self._information = self.ranks.sum(self.task.divergence(rows.margins, constant) @ rows.weights).clamp(min=1e-6)
        self.original = self.exact_statistics(rows.margins)
        self.floors = Floors(problem, self.original, rows.size)
        self._list_differences()

    def statistics(self, rows: Rows, margins: Tensor) -> Statistics:
        task, margins = self.task, finite(margins)
        spread = rows.spread(margins)
        decisions = task.soft_decisions(margins.detach(), NARROW * spread.detach())
        if margins.requires_grad:
            wide = task.soft_decisions(margins, WIDE * spread)
            decisions = wide + (decisions - wide.detach())
        sums = {name: counter.table(decisions) for name, counter in rows.counters.items()}
        sums["distance"] = task.divergence(rows.margins, margins) @ rows.weights / self._information
        if task.classes > 2:
            own = task.decisions(rows.margins).expand(len(margins), -1, -1)
            sums["kept"] = decisions[:, :, 0].gather(2, own)[..., 0] @ rows.weights / rows.size
        sums |= floor_statistics(rows, margins, spread)
        if self.most_drift is not None:
            now, weights = task.predictions(margins), (rows.weights / rows.size / task.width)[:, None, None]
            excess = now - task.predictions(rows.margins)
            sums["excess"] = histogram(now.detach(), weights.expand(-1, task.width, 1), CALIBRATION_BINS, excess)
        return {name: self.ranks.sum(values) for name, values in sums.items()}

    def exact_statistics(self, margins: Tensor) -> Statistics:
        """The statistics of one candidate on all rows, with the actual labels' counts as they will be checked."""
        sums, decisions = self.statistics(self.rows, margins[None]), self.task.decisions(margins[None])[..., None]
        listed = torch.arange(self.task.classes == 2, self.task.classes, device=margins.device)
        return sums | {"actual": self.ranks.sum(self.rows.counters["actual"].table((decisions == listed).float()))}

    def residuals(self, sums: Statistics) -> tuple[Tensor, Tensor]:
        """How far each difference between two groups is beyond its aim, and each constraint beyond its bound."""
        expected = expected_and_actual(sums["smoothed"], sums["actual"])[0]
        cells = torch.stack(four_counts(expected, self._pairs)).flatten(2).index_select(2, self._judged)
        rates = self.problem.criteria.metric.values(*(cells + 1e-6) * self._mean_weight)
        differences = rates.index_select(1, self._first) - rates.index_select(1, self._second)
        violations = self.floors.violations(sums)
        if self.most_drift is not None:
            drift = sums["excess"].abs().flatten(1).sum(dim=1, keepdim=True)
            violations = torch.cat([violations, drift - self.most_drift], dim=1)
        return differences - differences.clamp(-self._aims, self._aims), violations

    def loss(self, sums: Statistics, penalty: Penalty) -> Tensor:
        differences, violations = self.residuals(sums)
        anchor = self.anchor * sums["distance"] * (1 + sums["distance"] / ANCHOR_DISTANCE)
        anchor = anchor - CHANGE_PRICE * self.anchor * sums.get("kept", 0)
        return self._gap(differences.square()) + penalty(violations).sum(dim=1) + anchor

    def curvatures(self, sums: Statistics, rows: Rows, margins: Tensor, stiffness: float) -> tuple[Tensor, Tensor]:
        """The Gauss-Newton curvature of the loss at one candidate: in each residual, and in each row's margins."""
        differences, violations = (each[0] for each in self.residuals(sums))
        # The gap as a weighted sum of squares, whose minimum is at no difference and so never overshoots.
        gap = self._gap(differences.square())
        by_difference = ((differences.square() + self._variances) / gap.square()) ** (NORM / 2 - 1) / gap
        by_residual = torch.cat([by_difference * (differences != 0), 2 * stiffness * (violations > 0)])
        if "errors" in sums:
            of_score = 4 * rows.size / self.original["errors"][0, 1]
        else:  # Each changed decision costs some accuracy, whichever way it goes. That is second order in the margin.
            width = WIDE * rows.spread(margins)
            soft = self.task.soft_decisions(margins, width).flatten(1)
            of_score = (soft * (1 - soft) / width).square() / self.task.outputs
        by_floor = stiffness * violations.clamp(min=0).sum() * of_score / rows.size
        anchor = self.anchor * (1 + 2 * sums["distance"] / ANCHOR_DISTANCE) / self._information
        return by_residual, (anchor * self.task.curvature(margins) + by_floor) * rows.weights[:, None]

    def importance(self) -> Tensor:
        """How much each row matters to an estimate: most where it is near the threshold, and in a small cell."""
        rows = self.rows
        with torch.enable_grad():  # The sum of the judged rates' denominators, each as a share of itself.
            table = self.original["smoothed"][0].clone().requires_grad_()
            cells = torch.stack(four_counts(table, self._pairs)).flatten(1)[:, self._judged]
            share = self.problem.criteria.metric.share
            wholes = share(*cells)[1] if share else cells.sum(dim=0)
            influence = torch.autograd.grad((wholes / wholes.detach().clamp(min=FEWEST_ROWS)).sum(), table)[0].amax(
                dim=-1
            )
        influence = influence / max(1, self.task.classes * (len(self._pairs[0]) > self.task.classes))
        by_row = sum(
            (each.transpose(0, 1)[groups] * rows.smoothed).sum(dim=-1).mean(dim=-1)
            for each, groups in zip(influence.unbind(dim=1), rows.groups.T, strict=True)
        )
        overall = 1 / pooled(self.original["smoothed"][0])[:, 1:].sum(dim=(-2, -1)).mean()
        distances = (self.task.boundary_distances(rows.margins) / (0.4 * rows.spread(rows.margins))).amin(dim=1)
        return rows.weights * (by_row + overall).sqrt() * (0.05 + 1 / (1 + distances**2))

    def _list_differences(self) -> None:
        """List the pairs of rates to compare, with each difference's sampling variance and the size to aim for."""
        problem, like = self.problem, self.original["actual"]
        self._pairs = problem.criteria.pairs(self.task.classes)
        self._mean_weight = 1.0
        if problem.criteria.metric.share is None:
            self._mean_weight = float(problem.counts.sums.sum() / problem.counts.rows.sum())
        # Of many classes, most are never mistaken for each other.
        judged = problem.rate_variances > (0 if self.task.classes > 2 else -1)
        variances, numbers = problem.rate_variances[judged], judged.cumsum().reshape(judged.shape) - 1
        *rate, first, second = np.triu(judged[..., :, None] & judged[..., None, :], k=1).nonzero()
        first, second = numbers[*rate, first], numbers[*rate, second]
        variance = variances[first] + variances[second] + 1e-10
        aims = np.maximum((problem.target_gap or 0) - TARGET_MARGIN * np.sqrt(variance), 0)
        # An aim above zero already allows for the noise.
        self._variances, self._aims = like.new_tensor(variance * np.where(aims > 0, 0.1, 1)), like.new_tensor(aims)
        self._judged, self._first, self._second = (
            torch.from_numpy(each).to(like.device) for each in (np.flatnonzero(judged), first, second)
        )

    def _gap(self, squares: Tensor) -> Tensor:
        """About the widest difference on new rows. One that is within its own noise pulls little."""
        return torch.linalg.vector_norm(squares + self._variances, NORM / 2, dim=-1).sqrt()
