"""Measuring a model with and without its mask, by plain forward passes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.modes import evaluating
from lightning_neufair.inference.overlap import overlaps
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.inference.tasks import BinaryTask
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.scores import score_quality
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.repair.scored_rows import ScoredRows
from lightning_neufair.support.process_group import ProcessGroup


def compare(
    before: ScoredRows,
    after: ScoredRows,
    criteria: Criteria,
    baseline_cut: float,
    searched_counts: list[Any],
    searched_hashes: np.ndarray | None,
) -> Comparison:
    """Compare two scorings of the same rows. They are one object where the model was left alone."""
    (old, targets), (new, _), task = before.gathered(), after.gathered(), before.task
    joint = targets.count(task.decisions(old), task.decisions(new))
    # A stored result has no hashes, but the very same rows still give the very same table.
    was_searched = joint.sum(axis=3).tolist() in searched_counts or (
        searched_hashes is not None and overlaps(before.hashes, searched_hashes)
    )
    return Comparison(
        joint=joint,
        groups=before.groups,
        criteria=criteria,
        quality=(score_quality(old + task.cut, targets.labels), score_quality(new + task.cut, targets.labels)),
        threshold_counts=targets.count(old > baseline_cut),
        held_out=not was_searched,
        repaired=after is not before,
    )


def with_holdout(
    result: RepairResult, scorer: Scorer, batches: Batches, groups: Sequence[Hashable] | None, ranks: ProcessGroup
) -> RepairResult:
    """Add held-out figures on `batches`, by the repair's own metric and threshold. The model ends as it began."""
    model, mask, about = scorer.model, result.mask, result.setup
    scorer = Scorer(model, scorer.step, BinaryTask(about.scores, about.threshold), scorer.precision)
    was_applied = mask.is_applied(model)
    with evaluating(model):
        try:
            mask.undo(model)
            before = after = ScoredRows.score(scorer, batches, groups, ranks)
            if result.repaired:
                mask.apply(model)
                after = before.rescored(scorer)
        finally:
            (mask.apply if was_applied else mask.undo)(model)
    holdout = compare(
        before,
        after,
        result.searched.criteria,
        result.baseline_cut,
        about.searched_counts,
        result.searched_hashes,
    )
    return replace(result, holdout=holdout)
