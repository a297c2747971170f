"""The constraints as smooth functions of a candidate's statistics. A negative violation is a margin."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.metrics.constraints import Constraint, constraints_for
from lightning_neufair.metrics.counts import SCORES, class_totals, pooled, score
from lightning_neufair.search.base import Problem
from lightning_neufair.search.rows import Rows

Statistics = dict[str, Tensor]
# A search stays inside each bound by this many standard errors of the score's change, and by this share.
MARGIN_ERRORS, MARGIN = 1.0, 0.002
TIGHTENING = 3.0  # In violations.
ACTUAL_SHARE = 0.5
AUC_BINS = 64


def expected_and_actual(smoothed: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """A sum to expect on new rows, and the actual one.

    The first has the gradient of the smoothed labels, which a search cannot overfit. Its value lies between
    the two, since smoothing misses whatever the inputs tell of a label beyond the original score.
    """
    return smoothed + ACTUAL_SHARE * (actual - smoothed).detach(), actual


def floor_statistics(rows: Rows, margins: Tensor, spread: Tensor) -> Statistics:
    """What the floors need beyond the counts, from margins shaped [candidate, row, width]."""
    task = rows.problem.evaluator.task
    if rows.amounts.numel():
        # Smoothed targets tell how the error changes, but not how large it is.
        original = (rows.margins - rows.amounts).square()
        change = (margins - rows.amounts).square() - original
        changed = rows.total(rows.own_weights[:, None] * change[..., 1:].detach().square())
        return {"errors": rows.total(original[:, 1:] + change)[:, 0], "changed": changed}
    changed = (task.decisions(margins) != task.decisions(rows.margins)) * rows.own_weights[:, None]
    sums = {"changed": pooled(rows.counters["actual"].sums(changed[..., None]))[..., 0]}
    if "auc" in rows.problem.criteria.hold:
        shares = rows.actual * rows.weights[:, None, None]
        if task.classes > 2:
            shares = torch.stack([shares.sum(dim=-1) - shares[:, 0], shares[:, 0]], dim=-1)
        places = torch.sigmoid(2 * (task.log_odds(margins) - task.cut) / (spread if task.classes == 2 else 4))
        sums["histogram"] = histogram(places, shares, AUC_BINS)
    return sums


def histogram(places: Tensor, weights: Tensor, bins: int, values: Tensor | float = 1.0) -> Tensor:
    """Share each row between the two bins nearest its place in [0, 1].

    From places [candidate, row, column] and weights [row, column, weighting] to [candidate, column, weighting, bin].
    """
    shares = (values * (1 - (bins - 1) * (places - at).abs()).relu() for at in np.linspace(0, 1, bins))
    return torch.stack([torch.einsum("nrc,rcw->ncw", each, weights) for each in shares], dim=-1)


class Floors:
    """Each bound's violation is a linear function of one score, by the expected labels or by the actual ones."""

    def __init__(self, problem: Problem, original: Statistics, size: float) -> None:
        self.size, self.by_class = size, problem.evaluator.task.classes > 2
        tables = [each[0].numpy(force=True) for each in expected_and_actual(original["smoothed"], original["actual"])]
        # A soft decision is never quite absent, and a floor on that trace of one would be arbitrarily steep.
        tables[0] = tables[0] * (pooled(tables[1]).sum(axis=-2) > 0)[:, None, None, None]
        by_labels = [constraints_for(tables[0], problem.criteria.hold, problem.t, True), list(problem.constraints)]
        held = problem.score_constraint
        self.names = list(dict.fromkeys(each.score for each in [*by_labels[0], *filter(None, [held])]))
        if held:
            smooth = self._values(original)[0, -2].numpy(force=True)
            by_labels[0].append(Constraint(held.score, *(each * smooth / held.unit for each in held[1:])))
            by_labels[1] += [held] * (held.score == "mse")
        places, slopes, intercepts, error_weights = [], [], [], []
        for is_actual, constraints in enumerate(by_labels):
            for each in constraints:
                margin = MARGIN / (2 if each.score == "mse" else 1)  # Which no soft decision stands in for.
                each = each._replace(unit=np.where(each.unit > (each.score != "mse") * 1e-9, each.unit, np.nan))
                unit = np.nan_to_num(each.unit, nan=np.inf)
                effects = self._effects(each.score, tables[1]) / unit[:, None] * (not is_actual)
                for sign, bound in ((-1, each.low), (1, each.high)):
                    if not np.isinf(bound).all():
                        places.append(2 * self.names.index(each.score) + is_actual)
                        slopes.append(sign / unit)
                        intercepts.append(np.nan_to_num(margin - sign * bound / each.unit, nan=-1))
                        error_weights.append(effects**2)
        like = original["actual"]
        self._places = torch.tensor(places, device=like.device)
        self._slopes, self._error_weights = (like.new_tensor(np.array(each)) for each in (slopes, error_weights))
        self._intercepts: Tensor = like.new_tensor(np.array(intercepts))

    def violations(self, sums: Statistics) -> Tensor:
        """As [candidate, bound]."""
        # A score's standard error grows with the decisions changed, so few rows allow only a small repair.
        errors = (self._error_weights * sums["changed"][:, None].clamp(min=0)).sum(dim=-1).sqrt()
        values = self._values(sums).index_select(1, self._places)
        return (self._slopes * values + self._intercepts + MARGIN_ERRORS * errors).flatten(1)

    def tighten(self, sums: Statistics, original: Statistics) -> None:
        """Aim further inside each bound that this candidate broke, but no further than half way to the original."""
        broken, slack = (self.violations(each).view_as(self._intercepts) for each in (sums, original))
        self._intercepts = self._intercepts + torch.minimum(TIGHTENING * broken, -slack / 2).clamp(min=0)

    def _values(self, sums: Statistics) -> Tensor:
        """As [candidate, score and kind of label, output]."""
        if "errors" in sums:
            return torch.stack(expected_and_actual(*sums["errors"].unbind(dim=1)), dim=1)[..., None] / self.size
        confusion = torch.stack(expected_and_actual(pooled(sums["smoothed"]), pooled(sums["actual"])), dim=1)
        # A label that no row has must not get a share of the sample's rounding errors.
        totals = class_totals(
            confusion * (confusion.detach().sum(dim=-1, keepdim=True) > 1e-3) + 1e-9 * (not self.by_class)
        )
        if self.by_class:  # Nor must a class that no row has, or is given, count in a macro mean.
            totals = *totals[:2], totals[2] * ((totals[1] > 0) | (totals[2].detach() > 0.5))
        values = [score(name, *totals) for name in self.names if name in SCORES]
        if "histogram" in sums:
            values.append(self._auc(sums["histogram"])[:, None].expand(-1, 2, -1))
        return torch.cat(values, dim=1)

    def _auc(self, bins: Tensor) -> Tensor:
        sizes = bins.sum(dim=-1, keepdim=True)
        negatives, positives = (bins / (sizes + 1e-9)).unbind(dim=-2)
        areas = (positives * (negatives.cumsum(dim=-1) - negatives / 2)).sum(dim=-1)
        return areas.mean(dim=-1, keepdim=True) if self.by_class else areas

    def _effects(self, name: str, counts: np.ndarray) -> Any:
        """What a score gains when one more row of each label is decided rightly, as [output, label]."""
        if name == "mse":
            return np.full((1, 1), 1 / self.size)
        with torch.enable_grad():
            confusion = torch.from_numpy(pooled(counts) + 1e-9).double().requires_grad_()
            value = score(name if name in SCORES else "balanced_accuracy", *class_totals(confusion))  # Also an AUC.
            (slopes,) = torch.autograd.grad(value.sum(), confusion)
        slopes = slopes * (confusion.sum(dim=-2, keepdim=True) > 1e-3)
        right = slopes.diagonal(0, -2, -1)
        # A label that no row has is never changed.
        return ((right - (slopes.sum(dim=-1) - right) / (slopes.shape[-1] - 1)) * (confusion.sum(dim=-1) > 1e-3)).numpy(
            force=True
        )
