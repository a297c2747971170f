"""What the gradient searches minimise: the gap to expect on new rows, the constraints' violations, and the change.

The loss is a function of `Statistics`, which are sums over rows. So they add up over ranks, and a weighted sample
can estimate them. Several candidates are handled at once: margins are [row, candidate], and each statistic has
the candidates on its last axis.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics.constraints import Constraint, constraints_for
from lightning_neufair.metrics.criteria import SCORES
from lightning_neufair.metrics.scores import CALIBRATION_BINS
from lightning_neufair.search.base import MOST_CALIBRATION_DRIFT, TARGET_MARGIN, Problem
from lightning_neufair.search.smoothing import smoothed_labels

# Widths of the sigmoids that soften a decision, as shares of the margins' spread. The narrow one gives the
# value, which is then nearly unbiased, and the wide one the gradient, which is then steady.
NARROW, WIDE = 0.08, 0.22
NORM = 4  # The order of the norm that stands in for the largest difference between groups.
# The distance is the divergence from the original probabilities, as a share of the information in them.
ANCHOR = 0.028  # Its weight, against the gap as a fraction.
ANCHOR_DISTANCE = 0.12  # The weight has doubled at this distance, so that a large gap cannot buy a ruined ranking.
ANCHOR_LOSS = 0.02  # A `t` that allows a larger loss than this weakens the anchor in proportion.
# A search stays inside each bound by this many standard errors of the score's change, and by this share.
MARGIN_ERRORS, MARGIN = 1.0, 0.002
TIGHTENING = 3.0  # In violations.
ACTUAL_SHARE = 0.5
AUC_BINS = 64

Statistics = dict[str, Tensor]
Penalty = Callable[[Tensor], Tensor]  # Of each violation.


def quadratic_penalty(stiffness: float) -> Penalty:
    return lambda violations: stiffness * violations.clamp(min=0).square()


class Rows(NamedTuple):
    """What the objective knows of each of this rank's rows, or of a sample of them."""

    weights: Tensor
    groups: Tensor
    labels: Tensor  # [row, 4]: the smoothed shares of labels 0 and 1, then the actual ones.
    margins: Tensor  # Of the original model.

    def take(self, positions: Tensor, weights: Tensor) -> "Rows":
        taken = Rows(*(column[positions] for column in self))
        return taken._replace(weights=taken.weights * weights)


class Objective:
    _intercepts: Tensor

    def __init__(self, problem: Problem, most_drift: float | None) -> None:
        """`most_drift` bounds the calibration error against the original probabilities."""
        self.most_drift = most_drift if problem.output.can_scale else MOST_CALIBRATION_DRIFT / 2
        self.problem, self.ranks = problem, problem.evaluator.ranks
        self.anchor = ANCHOR * ANCHOR_LOSS / max(1 - problem.t, ANCHOR_LOSS)
        self.size, self.num_groups = float(problem.counts.sum()), len(problem.counts)
        evaluator = problem.evaluator
        targets = evaluator.targets
        margins, groups, actual, weights = (
            torch.from_numpy(each).to(evaluator.device)
            for each in (problem.margins, targets.groups, targets.labels, targets.counted)
        )
        margins, actual, weights = finite(margins), actual.float(), weights.float()
        self.rows = Rows(weights, groups, actual, margins)
        relative = margins / self.spread(self.rows, margins)
        smoothed = smoothed_labels(actual, relative, groups, self.num_groups, weights, self.ranks)
        self.rows = self.rows._replace(labels=torch.stack([1 - smoothed, smoothed, 1 - actual, actual], dim=1))
        self.totals = self.ranks.sum(self._sum_by_group_and_label(self.rows, torch.ones_like(margins)[:, None]))

        # The divergence of the best constant from the original probabilities.
        logits = margins + evaluator.task.cut
        mean = self.ranks.sum(weights @ logits.sigmoid()) / self.size
        self._information = self.ranks.sum(weights @ _divergence(logits, mean.logit(1e-6))).clamp(min=1e-6)

        self.original = self.exact_statistics(margins)
        self._list_differences()
        self._list_bounds()

    def spread(self, rows: Rows, margins: Tensor) -> Tensor:
        """The margins' mean distance from their mean. Softened against that, they gain nothing by merely growing."""
        share = rows.weights @ (margins - self.ranks.sum(rows.weights @ margins.detach()) / self.size).abs() / self.size
        # Each rank's gradient through the spread stands for that of all ranks.
        return self.ranks.sum(share.detach()) + self.ranks.size * (share - share.detach()) + 1e-12

    def statistics(self, rows: Rows, margins: Tensor) -> Statistics:
        margins, original, cut = finite(margins), rows.margins[:, None], self.problem.evaluator.task.cut
        task, relative = self.problem.evaluator.task, margins / self.spread(rows, margins)
        decisions = task.soft_decisions(relative.detach(), NARROW)
        if margins.requires_grad:
            wide = task.soft_decisions(relative, WIDE)
            decisions = decisions + (wide - wide.detach())
        labels = (rows.labels[:, 2:] * rows.weights[:, None]).T
        sums = {
            "selected": self._sum_by_group_and_label(rows, decisions),
            "distance": rows.weights @ _divergence(original + cut, margins + cut) / self._information,
            "changed": labels @ (task.decisions(margins) != task.decisions(original)).float(),
        }
        if "auc" in self.problem.criteria.hold:
            sums["histogram"] = _histogram(torch.sigmoid(2 * relative), labels, AUC_BINS)
        if self.most_drift is not None:
            now = torch.sigmoid(margins + cut)
            excess = (now - torch.sigmoid(original + cut)) * rows.weights[:, None] / self.size
            sums["excess"] = _histogram(now.detach(), torch.ones_like(labels[:1]), CALIBRATION_BINS, excess)[0]
        return {name: self.ranks.sum(values) for name, values in sums.items()}

    def exact_statistics(self, margins: Tensor) -> Statistics:
        """The statistics of one candidate on all rows, with the actual labels' counts as they will be checked."""
        sums = self.statistics(self.rows, margins[:, None])
        selected = self.ranks.sum(
            self._sum_by_group_and_label(self.rows, self.problem.evaluator.task.decisions(margins[:, None]).float())
        )
        sums["selected"][:, 2:] = selected[:, 2:]
        return sums

    def residuals(self, sums: Statistics) -> tuple[Tensor, Tensor]:
        """How far each difference between two groups is beyond its aim, and each constraint beyond its bound.

        A negative violation is a margin.
        """
        expected, actual = self._counts(sums)
        # Groups that are not judged may have no rows, and 0/0 would spoil the gradient.
        rates = torch.cat([table.rate(expected + 1e-9, slice(-1), each) for each in self.problem.criteria.strata])
        differences = rates[self._first] - rates[self._second]
        pooled = torch.stack([expected.sum(dim=0), actual.sum(dim=0)], dim=2)[None] + 1e-9
        values = [table.score(pooled, SCORES[name]) for name in self._scores if name in SCORES]
        if "histogram" in sums:
            values.append(_auc(sums["histogram"]).expand(2, -1))
        # A score's standard error grows with the decisions changed, so few rows allow only a small repair.
        errors = (self._error_weights @ sums["changed"].clamp(min=0)).sqrt()
        violations = [self._slopes @ torch.cat(values) + self._intercepts + MARGIN_ERRORS * errors]
        if self.most_drift is not None:
            violations.append(sums["excess"].abs().sum(dim=0, keepdim=True) - self.most_drift)
        return differences - differences.clamp(-self._aims, self._aims), torch.cat(violations)

    def loss(self, sums: Statistics, penalty: Penalty) -> Tensor:
        differences, violations = self.residuals(sums)
        anchor = self.anchor * sums["distance"] * (1 + sums["distance"] / ANCHOR_DISTANCE)
        return self._gap(differences.square()) + penalty(violations).sum(dim=0) + anchor

    def curvatures(self, sums: Statistics, rows: Rows, margins: Tensor, stiffness: float) -> tuple[Tensor, Tensor]:
        """The Gauss-Newton curvature of the loss at one candidate: in each residual, and in each row's margin."""
        differences, violations = (each[:, 0] for each in self.residuals(sums))
        squares = differences.square()[:, None]
        # The gap as a weighted sum of squares, whose minimum is at no difference and so never overshoots.
        by_difference = ((squares + self._variances) / self._gap(squares).square()) ** (NORM / 2 - 1) / self._gap(
            squares
        )
        by_residual = torch.cat([by_difference[:, 0] * (differences != 0), 2 * stiffness * (violations > 0)])
        # Each changed decision costs some accuracy, whichever way it goes. That is second order in the margin.
        width = WIDE * self.spread(rows, margins)
        soft, now = torch.sigmoid(margins / width), torch.sigmoid(margins + self.problem.evaluator.task.cut)
        by_floor = stiffness * violations.clamp(min=0).sum() * (soft * (1 - soft) / width).square()
        anchor = self.anchor * (1 + 2 * sums["distance"] / ANCHOR_DISTANCE) / self._information
        return by_residual, (anchor * now * (1 - now) + by_floor / self.size) * rows.weights

    def tighten(self, sums: Statistics) -> None:
        """Aim further inside each bound that this candidate broke, but no further than half way to the original."""
        broken, slack = (self.residuals(each)[1][: len(self._intercepts)] for each in (sums, self.original))
        self._intercepts = self._intercepts + torch.minimum(TIGHTENING * broken, -slack / 2).clamp(min=0)

    def importance(self) -> Tensor:
        """How much each row matters to an estimate: most where it is near the threshold, and in a small cell."""
        rows, sizes = self.rows, self.totals[:, :2, 0]
        influence = torch.zeros_like(sizes)
        for stratum, variances in zip(self.problem.criteria.strata, self.problem.rate_variances, strict=True):
            marks, judged = sizes.new_tensor(stratum), sizes.new_tensor(np.isfinite(variances))
            influence[:-1] += marks * (judged / (sizes[:-1] @ marks).clamp(min=1))[:, None]
        influence = (influence[rows.groups] * rows.labels[:, :2]).sum(dim=1) + 1 / sizes[:, 1].sum()
        return influence.sqrt() * (0.05 + 1 / (1 + (rows.margins / (0.4 * self.spread(rows, rows.margins))) ** 2))

    def _list_differences(self) -> None:
        """List the pairs of rates to compare, with each difference's sampling variance and the size to aim for."""
        variances, target = self.problem.rate_variances, self.problem.target_gap
        judged = np.isfinite(variances)
        strata, first, second = np.triu(judged[:, :, None] & judged[:, None, :], k=1).nonzero()
        variance = (variances[strata, first] + variances[strata, second])[:, None]
        aims = np.maximum((target or 0) - TARGET_MARGIN * np.sqrt(variance), 0)
        # An aim above zero already allows for the noise.
        self._variances = self.totals.new_tensor(variance * np.where(aims > 0, 0.1, 1))
        self._aims = self.totals.new_tensor(aims)
        self._first, self._second = (
            torch.from_numpy(strata * judged.shape[1] + groups).to(self.totals.device) for groups in (first, second)
        )

    def _list_bounds(self) -> None:
        """Write each bound's violation as a linear function of the scores, by smoothed labels and by actual ones."""
        problem, expected = self.problem, self._counts(self.original)[0][..., 0].numpy(force=True)
        by_labels = [constraints_for(expected, problem.criteria.hold, problem.t, True), problem.constraints]
        if "histogram" in self.original:
            by_labels[0].append(Constraint.holding("auc", float(_auc(self.original["histogram"])), problem.t))
        self._scores = list(dict.fromkeys(each.score for each in by_labels[0]))
        # One more positive decision, with each label in turn.
        pooled = problem.counts.sum(axis=0, keepdims=True)[..., None] + np.zeros(2)
        moved = pooled + np.eye(2)[:, None] * np.array([-1, 1])[:, None]
        slopes, intercepts, error_weights = [], [], []
        for is_actual, constraints in enumerate(by_labels):
            for each in constraints:
                kind = SCORES.get(each.score, table.BALANCED_ACCURACY)  # Which is an AUC of the decisions.
                effects = (table.score(moved, kind) - table.score(pooled, kind)) / each.unit
                place = np.eye(2 * len(self._scores))[2 * self._scores.index(each.score) + is_actual]
                for sign, bound in ((-1, each.low), (1, each.high))[: 1 + math.isfinite(each.high)]:
                    slopes.append(sign * place / each.unit)
                    intercepts.append([MARGIN - sign * bound / each.unit])
                    error_weights.append(effects**2 * (not is_actual))
        self._slopes, self._intercepts, self._error_weights = (
            self.totals.new_tensor(np.array(each)) for each in (slopes, intercepts, error_weights)
        )

    def _gap(self, squares: Tensor) -> Tensor:
        """About the widest difference on new rows. One that is within its own noise pulls little."""
        return torch.linalg.vector_norm(squares + self._variances, NORM / 2, dim=0).sqrt()

    def _counts(self, sums: Statistics) -> tuple[Tensor, Tensor]:
        """The counts table to expect on new rows, and the actual one.

        The first has the gradient of the smoothed labels, which a search cannot overfit. Its value lies between
        the two tables, since smoothing misses whatever the inputs tell of a label beyond the original score.
        """
        counts = table.with_rest(self.totals, sums["selected"])
        smoothed, actual = counts[:, :2], counts[:, 2:]
        return smoothed + ACTUAL_SHARE * (actual - smoothed).detach(), actual

    def _sum_by_group_and_label(self, rows: Rows, values: Tensor) -> Tensor:
        shape = self.num_groups, rows.labels.shape[1], values.shape[1]
        return table.count(shape, rows.groups, rows.labels * rows.weights[:, None], values)


def finite(margins: Tensor) -> Tensor:
    """A logit may overflow, and one such row would spoil every sum."""
    return margins.nan_to_num(0, 30, -30)


def _divergence(original: Tensor, logits: Tensor) -> Tensor:
    """Kullback and Leibler's, of each row's probabilities from its original ones."""
    return softplus(logits) - softplus(original) - original.sigmoid() * (logits - original)


def _histogram(places: Tensor, weights: Tensor, bins: int, values: Tensor | float = 1.0) -> Tensor:
    """Share each row between the two bins nearest its place in [0, 1], and sum into [weighting, bin, candidate]."""
    centres = torch.linspace(0, 1, bins, device=places.device)
    return torch.stack([weights @ (values * (1 - (bins - 1) * (places - at).abs()).relu()) for at in centres], dim=1)


def _auc(histogram: Tensor) -> Tensor:
    negatives, positives = histogram / histogram.sum(dim=1, keepdim=True)
    return (positives * (negatives.cumsum(dim=0) - negatives / 2)).sum(dim=0)
