"""One repair from start to end: score the rows, search, fold the mask, and verify it."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
from torch import nn

from lightning_neufair import __version__
from lightning_neufair.audit import compare
from lightning_neufair.checks import listing, suggest
from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.evaluation.output_layer import probe_output_layer
from lightning_neufair.masking.discovery import find_layout
from lightning_neufair.masking.mask import NeuronMask, without_repair
from lightning_neufair.masking.sites import modules_by_name
from lightning_neufair.metrics.constraints import constraints_for
from lightning_neufair.metrics.counts import is_constant
from lightning_neufair.metrics.scores import best_threshold
from lightning_neufair.result import RepairResult
from lightning_neufair.rows.batches import Batches
from lightning_neufair.rows.columns import GroupNumbering, read_labels
from lightning_neufair.rows.modes import differentiating, evaluating
from lightning_neufair.rows.scored import ScoredRows
from lightning_neufair.rows.scorer import Scorer
from lightning_neufair.search.base import Problem, Search, SearchResult
from lightning_neufair.search.extra_rows import reason_to_distrust
from lightning_neufair.search.temperature import with_temperature
from lightning_neufair.settings import Settings
from lightning_neufair.team import Team

log = logging.getLogger("lightning_neufair")

Data = Iterable[Any]
CANDIDATES_TO_VERIFY = 8


def repair_model(
    model: nn.Module,
    data: Data,
    step: Callable[..., Any] | None = None,
    search: Search | None = None,
    *,
    metric: str = "equalized_odds",
    favorable: int = 1,
    hold: str | Sequence[str] | None = None,
    target_gap: float | None = None,
    groups: Sequence[Any] | None = None,
    layers: str | Sequence[str] | None = None,
    extra_data: Data | None = None,
    holdout: Data | None = None,
    scores: str | None = None,
    threshold: float = 0.5,
    memory_gb: float = 2.0,
    seed: int = 0,
) -> RepairResult:
    """Drop hidden units of `model`, in place, so that the gap between groups falls and little else changes.

    Args:
        model: Any binary classifier. If the repair fails or is interrupted, its weights are as they were.
        data: Batches to search on, which the model was not trained on.
        step: `(model, batch) -> (scores, labels, groups)`. Without it, the model's `neufair_step(batch)` is
            used, or else a batch is `(x, y, group)` and the scores are `model(x)`.
        search: The strategy; `GuidedAnnealing()` if None.
        metric: "equalized_odds", "equal_opportunity" or "demographic_parity".
        favorable: The label that is good for the person.
        hold: The scores that must hold, from "f1", "accuracy", "balanced_accuracy", "precision", "recall", "auc"
            and "selection_rate". If None, the first three; F1 alone for the paper's searches.
        target_gap: Reach this gap on new rows, with the least change. If None, go as low as the floors allow.
        groups: The group values to compare. Other rows count toward the scores in `hold` only.
        layers: Names or patterns of the layers whose inputs may be dropped; found by a forward pass if None.
        extra_data: More batches to steady the estimate, usually the training rows.
        holdout: Batches that are reported on and never searched on.
        scores: "logits" or "probabilities". If None they are logits, and refused if they all lie in [0, 1].
        threshold: The probability above which the decision is 1.
        memory_gb: The budget for each of: a loader's batches, cached activations, and a backward pass.
        seed: For the paper's searches. The gradient searches draw no random numbers.
    """
    settings = Settings(
        step, search, metric, favorable, hold, groups, layers, scores, threshold, memory_gb, seed, target_gap
    )
    with without_repair(model, restore=False) as undone:
        result = Repair(settings.scorer(model), data, extra_data, holdout, settings, Team()).run(settings.search)
    if undone:
        result.notes.append("An earlier repair of this model was undone first. `before` is the original model.")
    if not result.repaired:
        log.warning("The model is not repaired: %s.", result.reason)
    return result


def check_batch(scorer: Scorer, batch: Any, settings: Settings) -> None:
    """Raise now what a repair would raise about this model's layers or this batch's form."""
    find_layout(scorer, batch, settings.layers, settings.search.needs_hidden_units)
    scores, labels, groups = scorer(batch)
    rows = len(scorer.reader.checked_margins(scores))
    read_labels(labels, rows)
    GroupNumbering().read(groups, rows)


class Repair:
    """A model with its rows scored and checked, ready for one search or several."""

    def __init__(
        self, scorer: Scorer, data: Data, extra_data: Data | None, holdout: Data | None, settings: Settings, team: Team
    ) -> None:
        started = time.perf_counter()
        self.scorer, self.model, self.settings, self.team = scorer, scorer.model, settings, team
        self.notes: list[str] = []
        self._extra_data = extra_data
        with evaluating(self.model):
            batches = self._collect(data, "data")
            layout = find_layout(self.scorer, batches[0], settings.layers, settings.search.needs_hidden_units)
            self.layout = team.gather(layout)[0]
            self._note_zeroed_inputs()
            self.rows = ScoredRows.score(self.scorer, batches, settings.groups, team)
            self.counts = self.rows.counts()
            self._check_comparable()
            self.holdout = None
            if holdout is not None:
                self.holdout = ScoredRows.score(self.scorer, self._collect(holdout, "holdout"), settings.groups, team)
        self._preparation = time.perf_counter() - started

    def run(self, search: Search | None) -> RepairResult:
        """Leave the model repaired by `search`, or else as it is. With None, only measure it."""
        self._started = time.perf_counter() - self._preparation
        with evaluating(self.model), differentiating(self.model):
            parts = self._searched_parts if search and search.uses_extra_data else [self.rows]
            if search and self._extra_data is not None and not search.uses_extra_data:
                self.notes.append(f"The extra rows were not searched: `{search.name}` uses the validation rows only.")
            self._searched_counts = [part.counts() for part in parts]
            counts = np.sum(self._searched_counts, axis=0)
            reason = self._reason_to_stop(search, counts)
            if reason or not search:
                return self._result(search, NeuronMask.empty(self.model), self.rows, None, reason)
            if (self.settings.criteria.without_small_cells(counts, search.fewest_rows) != counts).any():
                self.notes.append(
                    f"Rates over fewer than {search.fewest_rows} searched rows did not guide the search. "
                    "The reported gaps include them."
                )
            return self._adopt_best(search, search.run(self.problem(search, parts)), parts)

    def problem(self, search: Search, parts: list[ScoredRows]) -> Problem:
        evaluator, criteria = (
            Evaluator.build(self.scorer, self.layout, parts, self.settings.memory),
            self.settings.criteria,
        )
        counts = np.sum([part.counts() for part in parts], axis=0)
        return Problem(
            evaluator=evaluator,
            output=probe_output_layer(self.model, evaluator),
            criteria=criteria,
            counts=counts,
            margins=_margins(parts),
            constraints=constraints_for(counts, criteria.hold, search.t, search.keeps_operating_point),
            t=search.t,
            target_gap=self.settings.target_gap,
            seed=self.settings.seed,
            fewest_rows=search.fewest_rows,
        )

    def _reason_to_stop(self, search: Search | None, counts: np.ndarray) -> str | None:
        criteria, target = self.settings.criteria, self.settings.target_gap
        if is_constant(counts):
            return (
                f"it is constant, and decides {counts.sum(axis=(0, 1)).argmax()} for every searched row. Check its "
                "training and the threshold"
            )
        if search is None:
            return "no search was asked for"
        if target is not None and (gap := criteria.gap(counts)) <= target:
            return f"its gap of {100 * gap:.1f} points on the searched rows is within the target of {100 * target:g}"
        return search.reason_to_stop(counts, criteria)

    def _adopt_best(self, search: Search, found: SearchResult, parts: list[ScoredRows]) -> RepairResult:
        """Fold the best mask that a plain forward pass confirms. Rounding can tip one that sits on the floor."""
        problem = found.problem
        for candidate in found.candidates[: -CANDIDATES_TO_VERIFY - 1 : -1]:
            mask = NeuronMask.fold(self.model, self.layout.sites, with_temperature(problem, candidate), problem.output)
            result = None
            try:
                mask.apply(self.model)
                after = [part.rescored(self.scorer) for part in parts]
                counts = np.sum([part.counts() for part in after], axis=0)
                if problem.is_improved_by(counts) and problem.keeps_scores(_margins(after)):
                    reached = float(problem.criteria.gap(counts))
                    return (result := self._result(search, mask, after[0], found, None, reached))
            finally:
                if result is None:
                    mask.undo(self.model)
        if found.candidates:
            reason = (
                "no mask's gain survived a plain forward pass. Check that the model gives the same scores each time "
                "it sees a batch in eval mode"
            )
        else:
            reason = (
                f"no mask in {found.steps:,} steps lowered the gap while keeping {search.t:.4g} of the original "
                f"{problem.criteria.hold_title}. More rows, a lower t, a larger budget or more layers may find one"
            )
        return self._result(search, NeuronMask.empty(self.model), self.rows, found, reason)

    def _result(
        self,
        search: Search | None,
        mask: NeuronMask,
        after: ScoredRows,
        found: SearchResult | None,
        reason: str | None,
        gap: float | None = None,
    ) -> RepairResult:
        criteria, cut = self.settings.criteria, self.scorer.reader.cut
        margins, cells = self.rows.gathered()
        baseline = best_threshold(margins, cells, len(self.rows.groups), criteria, (search or self.settings.search).t)
        holdout, searched_counts = None, [counts.tolist() for counts in self._searched_counts]
        if self.holdout is not None:
            holdout_after = self.holdout if reason else self.holdout.rescored(self.scorer)
            holdout = compare(self.holdout, holdout_after, criteria, cut, baseline, searched_counts)
        return RepairResult(
            repaired=reason is None,
            reason=reason,
            mask=mask,
            searched=compare(self.rows, after, criteria, cut, baseline, searched_counts),
            holdout=holdout,
            steps=found.steps if found else 0,
            seconds=time.perf_counter() - self._started,
            history=found.history if found else [],
            baseline_cut=baseline,
            notes=list(dict.fromkeys(self.notes)),
            provenance={
                "search": {"name": search.name, **_plain(asdict(search))} if search else {"name": "none"},  # type: ignore[call-overload]
                "seed": self.settings.seed,
                "hold": self.settings.hold,
                "target_gap": self.settings.target_gap,
                "searched_gap": float(criteria.gap(np.sum(self._searched_counts, axis=0))) if gap is None else gap,
                "groups": self.settings.groups,
                "scores": self.settings.reader.kind or "logits",
                "threshold": float(self.settings.reader.threshold),
                "searched_rows": int(np.sum(self._searched_counts)),
                "searched_counts": searched_counts,
                "rows_checksum": self.rows.checksum,
                "versions": _versions(),
            },
        )

    @cached_property
    def _searched_parts(self) -> list[ScoredRows]:
        if self._extra_data is None:
            return [self.rows]
        extra = ScoredRows.score(
            self.scorer, self._collect(self._extra_data, "extra_data"), self.rows.groups, self.team
        )
        if distrust := reason_to_distrust(extra.counts(), self.counts):
            self.notes.append(distrust)
            return [self.rows]
        return [self.rows, extra]

    def _collect(self, data: Data, name: str) -> Batches:
        batches = Batches.collect(data, self.settings.memory, name)
        if batches.cut_short:
            self.notes.append(f"{name} is a stream of unknown length; its first {len(batches):,} batches were used.")
        return batches

    def _note_zeroed_inputs(self) -> None:
        layers: dict[str, Any] = modules_by_name(self.model)
        if any(not layers[site.name].weight.transpose(0, 1).flatten(1).any(dim=1).all() for site in self.layout.sites):
            self.notes.append(
                "Some units were already dropped. If these are repaired weights, the losses add up: "
                "undo that repair first with load_result(path).mask.undo(model)."
            )

    def _check_comparable(self) -> None:
        groups, sizes = self.rows.groups, self.counts[:-1].sum(axis=2)
        for group, size in zip(groups, sizes.sum(axis=1), strict=True):
            if not size:
                raise ValueError(f"groups names {group!r}, which no row has. {suggest(group, self.rows.present)}")
        if len(groups) < 2:
            raise ValueError(f"Every row is in the group {groups[0]!r}. Pass rows from two groups or more.")
        if not self.counts.sum(axis=(0, 2)).all():
            raise ValueError("Every row has the same label. Pass rows with both labels, 0 and 1.")
        if not self.settings.criteria.is_defined(self.counts):
            raise ValueError(
                f"No two groups have rows to compare for {self.settings.criteria.title}: the groups {listing(groups)} "
                f"have {sizes.tolist()} rows with labels 0 and 1. Pass more rows, or check the groups."
            )


def _margins(parts: Sequence[ScoredRows]) -> np.ndarray:
    return np.concatenate([part.margins for part in parts])


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """NumPy numbers would stop a checkpoint from loading with `weights_only=True`."""
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()}


@cache
def _versions() -> dict[str, str]:
    return {"lightning_neufair": __version__} | {name: version(name) for name in ("torch", "lightning", "numpy")}
