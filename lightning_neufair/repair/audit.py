"""`audit`: the figures of any model's scores or decisions, with no search."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.columns import check_aligned
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.inference.tasks.base import IGNORE_INDEX, Task, numbers
from lightning_neufair.inference.tasks.choosing import SCORE_KINDS, TaskOptions
from lightning_neufair.metrics.criteria import DEFAULT_HOLD, DEFAULT_METRIC, Criteria
from lightning_neufair.metrics.definitions import Metric
from lightning_neufair.metrics.scores import ScoreQuality
from lightning_neufair.repair.comparing import compare
from lightning_neufair.repair.options import checked_gap, checked_groups
from lightning_neufair.repair.scored_rows import ScoredRows
from lightning_neufair.report.audit import AuditResult
from lightning_neufair.support.checks import check_choice, check_number
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import ProcessGroup


def audit(
    outputs: Any,
    labels: Any,
    groups: Any,
    *,
    scores: str | None = None,
    threshold: float | None = None,
    task: str | None = None,
    metric: str | Callable[..., Any] | None = None,
    favorable: int | None = None,
    weights: Any = None,
    compared: Any = None,
    max_gap: float | None = None,
    ignore_index: int | None = IGNORE_INDEX,
) -> AuditResult:
    """Measure how a model treats groups, from arrays, tensors, lists or pandas columns with an entry for each row.

    Args:
        outputs: The model's scores or its decisions.
        labels: The true outcomes. If None, the audit gives the groups' selection rates and their ratio.
        groups: One column; a tuple of columns, for their intersections; or a dict, for separate attributes.
        scores: "probabilities", "logits", "decisions", or "raw" for a scorecard's points. If None, whole numbers are
            decisions, and other numbers are logits, which are refused if they all lie in [0, 1].
        threshold: The probability above which the decision is 1, by default 0.5; or the raw score.
        metric: By default "equalized_odds", or "demographic_parity" without labels.
        compared: The group values to compare, which `repair_model` calls `groups`.

    `repair_model` explains the rest.
    """
    check_choice("scores", scores, (*SCORE_KINDS, "decisions", "raw"))
    check_aligned((outputs, labels, groups, weights))
    values = numbers(outputs, "The outputs must be numbers. Use `decision == 'yes'`, or number the classes from 0.")
    if not values.ndim or not len(values):
        raise InputError("There are no outputs. Pass one for each row.")
    if task != "regression" and scores is None and bool((values == values.round()).all()):
        scores = "decisions"
    options, values = _reading(values, task, scores, threshold, ignore_index)
    scorer = Scorer(nn.Identity(), lambda _, batch: batch, options, nullcontext)
    if scores == "decisions" and values.numel() == len(values) and task in (None, "multiclass"):
        scorer.task = _task_of_decisions(options, values, labels)
    chosen = Metric.of(metric or (DEFAULT_METRIC if labels is not None else "demographic_parity"))
    if labels is None and chosen.name != "demographic_parity":
        raise InputError(f"{chosen.title.capitalize()} needs the true outcomes. Pass them, or leave out the metric.")
    batch = values, _stand_ins(values, task, scores) if labels is None else labels, groups, weights
    rows = ScoredRows.score(scorer, Batches.collect([batch], 0, "outputs"), checked_groups(compared), ProcessGroup())
    criteria = Criteria(chosen, favorable, ("mse",) if task == "regression" else DEFAULT_HOLD, rows.task.name)
    criteria.check_favorable(rows.task.classes)
    rows.check_groups()
    figures = compare(rows, rows, criteria)
    if labels is None:
        empty = ScoreQuality(), ScoreQuality()
        figures = replace(figures, axes=replace(figures.axes, labelled=False), quality=empty, error_intervals=None)
    elif scores == "raw":
        figures = replace(figures, quality=(ScoreQuality(figures.quality[0].auc),) * 2)
    read_as = replace(rows.task, threshold=float(threshold)) if threshold is not None else rows.task
    return AuditResult(figures, read_as, checked_gap("max_gap", max_gap), rows.notes)


def _reading(
    values: Tensor, task: str | None, scores: str | None, threshold: float | None, ignore_index: int | None
) -> tuple[TaskOptions, Tensor]:
    if scores == "raw":
        if threshold is None:
            raise InputError("Raw scores need a threshold, above which the decision is 1. Pass threshold=.")
        check_number("threshold", threshold, -np.finfo(float).max)
        return TaskOptions(task, "logits", ignore_index=ignore_index), (values - threshold).double()
    if scores == "decisions" and threshold is not None:
        raise InputError(
            "These outputs are read as decisions, which need no threshold. If they are scores, pass scores='raw' or "
            "scores='probabilities'."
        )
    if isinstance(threshold, int | float) and not 0 < threshold < 1:
        raise InputError(f"threshold={threshold:g} is not a probability. For a scorecard's points, pass scores='raw'.")
    options = TaskOptions(task, scores, Task.threshold if threshold is None else threshold, ignore_index)
    return options, values if scores == "decisions" or values.is_floating_point() else values.double()


def _task_of_decisions(options: TaskOptions, decisions: Tensor, labels: Any) -> Task:
    """Decisions have no axis of classes, so the highest class that occurs tells their number."""
    known = decisions if labels is None else numbers(labels, "Labels must be numbers. Number the classes from 0 first.")
    if options.ignore_index is not None:
        known = known.masked_fill(known == options.ignore_index, 0)
    highest = int(known.nan_to_num(0).max().clamp(max=10**6)) if known.numel() else 0
    if options.name == "multiclass" or highest > 1:
        highest = max(highest, int(decisions.nan_to_num(0).max().clamp(max=10**6)))
    return options.of_width("multiclass", highest + 1)


def _stand_ins(values: Tensor, task: str | None, scores: str | None) -> Tensor:
    """Labels for rows without outcomes. A regression's cuts then come from its predictions."""
    if task == "regression":
        return values
    has_several = task == "multilabel" or (scores == "decisions" and values.ndim == 2)
    return torch.zeros(values.shape if has_several else len(values), dtype=torch.long)
