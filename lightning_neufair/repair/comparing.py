"""Measuring a model with and without its mask, by plain forward passes."""

from dataclasses import replace

import numpy as np

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.modes import evaluating
from lightning_neufair.inference.overlap import overlaps
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.inference.tasks.regression import RegressionTask
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import Metric
from lightning_neufair.metrics.intervals import Intervals, mean_interval
from lightning_neufair.metrics.scores import score_quality, squared_errors
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.repair.scored_rows import Compared, ScoredRows
from lightning_neufair.support.process_group import ProcessGroup


def compare(
    before: ScoredRows,
    after: ScoredRows,
    criteria: Criteria,
    baseline_cut: float | None = None,
    searched_counts: list[Counts] | None = None,
    searched_hashes: np.ndarray | None = None,
) -> Comparison:
    """Compare two scorings of the same rows. They are one object where the model was left alone."""
    (old, targets), (new, _), task = before.gathered(), after.gathered(), before.task
    decided = task.decisions(old)
    unchanged = targets.count(decided, only=decided == task.decisions(new))
    # A stored result has no hashes, but the very same rows still give the very same table.
    was_searched = before.counts in (searched_counts or []) or (
        searched_hashes is not None and overlaps(before.hashes, searched_hashes)
    )
    quality, error_intervals = score_quality(task, old, targets), None
    if isinstance(task, RegressionTask):
        was, now = (task.scale**2 * squared_errors(margins, targets) for margins in (old, new))
        error_intervals = Intervals(*(mean_interval(each, targets.row_weights) for each in (was, now, now - was)))
    return Comparison(
        counts=(before.counts, after.counts, unchanged),
        axes=before.axes,
        criteria=criteria,
        quality=(quality, quality if after is before else score_quality(task, new, targets)),
        held_out=not was_searched,
        repaired=after is not before,
        threshold_counts=None if baseline_cut is None else targets.count(old > baseline_cut),
        error_intervals=error_intervals,
    )


def with_holdout(
    result: RepairResult,
    scorer: Scorer,
    batches: Batches,
    groups: Compared,
    ranks: ProcessGroup,
    metric: Metric | None = None,
) -> RepairResult:
    """Add held-out figures on `batches`, by the repair's own task and metric. The model ends as it began.

    A loaded result lacks the code of a user's own metric, and takes that of `metric` if the names agree.
    """
    model, mask, about, criteria = scorer.model, result.mask, result.setup, result.searched.criteria
    if metric and metric.name == criteria.metric.name:
        criteria = replace(criteria, metric=metric)
    scorer = Scorer(model, scorer.step, replace(scorer.options, name=about.task.name), scorer.precision)
    scorer.task, was_applied = about.task, mask.is_applied(model)
    with evaluating(model):
        try:
            mask.undo(model)
            before = after = ScoredRows.score(scorer, batches, groups, ranks)
            if result.repaired:
                mask.apply(model)
                after = before.rescored(scorer)
        finally:
            (mask.apply if was_applied else mask.undo)(model)
    before.check_attributes(result.searched.axes)
    holdout = compare(before, after, criteria, result.baseline_cut, about.searched_counts, result.searched_hashes)
    criteria.rates(holdout.counts[0])  # Fails now if the metric has no code.
    return replace(result, holdout=holdout)
