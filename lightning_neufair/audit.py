"""Measuring a model with and without its mask, by plain forward passes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from lightning_neufair.metrics.counts import tabulate
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.figures import Comparison
from lightning_neufair.metrics.scores import score_quality
from lightning_neufair.result import RepairResult
from lightning_neufair.rows.batches import Batches
from lightning_neufair.rows.modes import evaluating
from lightning_neufair.rows.scored import ScoredRows
from lightning_neufair.rows.scorer import Scorer
from lightning_neufair.rows.scores import ScoreReader
from lightning_neufair.team import Team


def compare(
    before: ScoredRows,
    after: ScoredRows,
    criteria: Criteria,
    cut: float,
    baseline_cut: float,
    searched_counts: list[Any],
) -> Comparison:
    """Compare two scorings of the same rows. They are one object where the model was left alone."""
    (old, cells), (new, _) = before.gathered(), after.gathered()
    groups, labels = before.groups, cells % 2
    return Comparison(
        joint=tabulate(cells, len(groups), old > 0, new > 0),
        groups=groups,
        criteria=criteria,
        quality=(score_quality(old + cut, labels), score_quality(new + cut, labels)),
        threshold_counts=tabulate(cells, len(groups), old > baseline_cut),
        # Searched rows that are passed again as a holdout give the very same table.
        held_out=tabulate(cells, len(groups), old > 0).tolist() not in searched_counts,
        repaired=after is not before,
    )


def with_holdout(
    result: RepairResult, scorer: Scorer, batches: Batches, groups: Sequence[Hashable] | None, team: Team
) -> RepairResult:
    """Add held-out figures on `batches`, by the repair's own metric and threshold. The model ends as it began."""
    model, mask, about = scorer.model, result.mask, result.provenance
    scorer = Scorer(model, scorer.step, ScoreReader(about["scores"], about["threshold"]), scorer.precision)
    was_applied = mask.is_applied(model)
    with evaluating(model):
        try:
            mask.undo(model)
            before = after = ScoredRows.score(scorer, batches, groups, team)
            if result.repaired:
                mask.apply(model)
                after = before.rescored(scorer)
        finally:
            (mask.apply if was_applied else mask.undo)(model)
    holdout = compare(
        before,
        after,
        result.searched.criteria,
        scorer.reader.cut,
        result.baseline_cut,
        result.provenance["searched_counts"],
    )
    return replace(result, holdout=holdout)
