"""One repair from start to end: score the rows, search, fold the mask, and verify it."""

import time
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from lightning_neufair import __version__
from lightning_neufair.forward.caching import agree, cached_chunks
from lightning_neufair.forward.chunks import GPU_ROUNDING, Chunk, Replay
from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.forward.output_layer import probe_output_layer
from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.columns import GroupNumbering
from lightning_neufair.inference.modes import differentiating, evaluating, seed_generators
from lightning_neufair.inference.overlap import overlaps
from lightning_neufair.inference.sampling import each_row_once
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.discovery import Layout, find_layout
from lightning_neufair.masking.layers import MaskedLayer, modules_by_name
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.constraints import constraints_for
from lightning_neufair.metrics.counts import Targets, is_constant
from lightning_neufair.metrics.scores import best_threshold
from lightning_neufair.repair.comparing import compare
from lightning_neufair.repair.extra_rows import reason_to_distrust
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.repair.scored_rows import ScoredRows
from lightning_neufair.results.result import Setup
from lightning_neufair.search.base import Problem, Search, SearchResult
from lightning_neufair.search.objective import finite
from lightning_neufair.search.temperature import with_temperature
from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import ProcessGroup

Data = Iterable[Any]
CANDIDATES_TO_VERIFY = 8


def check_model(scorer: Scorer, batches: Iterable[Any], options: RepairOptions) -> Layout | None:
    """Find the layers to search, and raise what a repair would about the model or the form of its batches.

    It takes the first batch that has rows, and gives None if there is none.
    """
    for batch in batches:
        _, margins, _, _ = scorer.checked(batch, GroupNumbering())
        if len(margins):
            layout = find_layout(scorer, batch, options.layers, options.chosen_search.needs_hidden_units)
            again, first = finite(scorer.margins(batch).cpu()), finite(torch.from_numpy(margins))
            if not agree(again, first, GPU_ROUNDING):
                raise InputError(
                    "The model is random in eval mode: one batch gave different scores twice, so no figure would hold. "
                    "Look for F.dropout without training=self.training, or for sampling in the model or the step."
                )
            return layout
    return None


class Repair:
    """A model with its rows scored and checked, ready for one search or several."""

    def __init__(
        self,
        scorer: Scorer,
        data: Data,
        extra_data: Data | None,
        holdout: Data | None,
        options: RepairOptions,
        ranks: ProcessGroup,
    ) -> None:
        started = time.perf_counter()
        self.scorer, self.model, self.options, self.ranks = scorer, scorer.model, options, ranks
        self.notes: list[str] = []
        self._extra_data = extra_data
        with evaluating(self.model):
            batches = self._collect(data, "data")
            layout = next(filter(None, ranks.gather(check_model(scorer, batches, options))), None)
            if layout is None:
                raise InputError("The step gave no rows for any batch of data. Check what it leaves out.")
            self.layout = layout
            self._note_zeroed_inputs()
            self.rows = ScoredRows.score(self.scorer, batches, options.groups, ranks)
            self.counts = self.rows.counts()
            self._check_comparable()
            self.holdout = None
            if holdout is not None:
                self.holdout = ScoredRows.score(self.scorer, self._collect(holdout, "holdout"), options.groups, ranks)
        self._preparation = time.perf_counter() - started

    def run(self, search: Search | None) -> RepairResult:
        """Leave the model repaired by `search`, or else as it is. With None, only measure it."""
        self._started = time.perf_counter() - self._preparation
        with evaluating(self.model), differentiating(self.model):
            parts = self._searched_rows if search and search.uses_extra_data else [self.rows]
            if search and self._extra_data is not None and not search.uses_extra_data:
                self.notes.append(f"The extra rows were not searched: `{search.name}` uses the validation rows only.")
            self._searched_counts = [part.counts() for part in parts]
            self._hashes = np.concatenate([part.hashes for part in parts])
            counts = np.sum(self._searched_counts, axis=0)
            reason = self._reason_to_stop(search, counts)
            if reason or not search:
                return self._result(search, NeuronMask.empty(self.model), self.rows, None, reason)
            if (self.options.criteria.without_small_cells(counts, search.fewest_rows) != counts).any():
                self.notes.append(
                    f"Rates over fewer than {search.fewest_rows} searched rows did not guide the search. "
                    "The reported gaps include them."
                )
            return self._adopt_best(search, search.run(self.problem(search, parts)), parts)

    def problem(self, search: Search, parts: list[ScoredRows]) -> Problem:
        evaluator, criteria = self._evaluator(parts), self.options.criteria
        counts = np.sum([part.counts() for part in parts], axis=0)
        return Problem(
            evaluator=evaluator,
            output=probe_output_layer(self.model, evaluator),
            criteria=criteria,
            counts=counts,
            margins=_margins(parts),
            constraints=constraints_for(counts, criteria.hold, search.t, search.keeps_operating_point),
            t=search.t,
            target_gap=self.options.target_gap,
            seed=self.options.seed,
            fewest_rows=search.fewest_rows,
        )

    def _evaluator(self, parts: list[ScoredRows]) -> Evaluator:
        masked_layers, memory = self.layout.masked_layers, self.options.memory
        chunks: list[Chunk] = []
        for rows in parts:
            budget = memory - sum(chunk.bytes for chunk in chunks if isinstance(chunk, Replay))
            chunks += cached_chunks(self.scorer, masked_layers, rows.batches, rows.batch_sizes, self.ranks, budget)
        return Evaluator(
            chunks=chunks,
            layout=self.layout,
            weights=self._weights(),
            device=self.scorer.device,
            memory=memory,
            task=self.scorer.task,
            targets=Targets.join([rows.targets for rows in parts]),
            ranks=self.ranks,
        )

    def _weights(self) -> list[Any]:
        modules = modules_by_name(self.model)
        return [modules[layer.name].weight for layer in self.layout.masked_layers]

    def _reason_to_stop(self, search: Search | None, counts: np.ndarray) -> str | None:
        criteria, target = self.options.criteria, self.options.target_gap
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
            mask = NeuronMask.fold(
                self.model, self.layout.masked_layers, with_temperature(problem, candidate), problem.output
            )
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
                "no mask's gain survived a plain forward pass. Rounding in the model's precision may hide a gain "
                "this small"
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
        criteria, options = self.options.criteria, self.options
        margins, targets = self.rows.gathered()
        baseline = best_threshold(margins, targets, criteria, (search or self.options.chosen_search).t)
        holdout, searched_counts = None, [counts.tolist() for counts in self._searched_counts]
        if self.holdout is not None:
            holdout_after = self.holdout if reason else self.holdout.rescored(self.scorer)
            holdout = compare(self.holdout, holdout_after, criteria, baseline, searched_counts, self._hashes)
        return RepairResult(
            repaired=reason is None,
            reason=reason,
            mask=mask,
            searched=compare(self.rows, after, criteria, baseline, searched_counts, None),
            holdout=holdout,
            steps=found.steps if found else 0,
            seconds=time.perf_counter() - self._started,
            history=found.history if found else [],
            baseline_cut=baseline,
            notes=list(dict.fromkeys(self.notes)),
            searched_hashes=self._hashes,
            setup=Setup(
                search={"name": search.name, **_plain(vars(search))} if search else {"name": "none"},
                seed=options.seed,
                hold=options.asked_hold,
                target_gap=options.target_gap,
                groups=None if options.groups is None else list(options.groups),
                scores=options.task.kind or "logits",
                threshold=float(options.task.threshold),
                searched_counts=searched_counts,
                searched_gap=float(criteria.gap(np.sum(self._searched_counts, axis=0))) if gap is None else gap,
                rows_checksum=self.rows.checksum,
                versions=_versions(),
            ),
        )

    @cached_property
    def _searched_rows(self) -> list[ScoredRows]:
        if self._extra_data is None:
            return [self.rows]
        extra = ScoredRows.score(
            self.scorer, self._collect(self._extra_data, "extra_data"), self.rows.groups, self.ranks
        )
        if overlaps(self.rows.hashes, extra.hashes):
            self.notes.append("The extra rows were not searched: they repeat validation rows, which would count twice.")
            return [self.rows]
        if distrust := reason_to_distrust(extra.counts(), self.counts):
            self.notes.append(distrust)
            return [self.rows]
        return [self.rows, extra]

    def _collect(self, data: Data, name: str) -> Batches:
        seed_generators(self.options.seed + self.ranks.rank)
        batches = Batches.collect(each_row_once(data, self.ranks), self.options.memory, name)
        if batches.cut_short:
            self.notes.append(f"{name} is a stream of unknown length; its first {len(batches):,} batches were used.")
        return batches

    def _note_zeroed_inputs(self) -> None:
        if any(map(MaskedLayer.has_dropped_units, self.layout.masked_layers, self._weights())):
            self.notes.append(
                "Some units were already dropped. If these are repaired weights, the losses add up: "
                "undo that repair first with load_result(path).mask.undo(model)."
            )

    def _check_comparable(self) -> None:
        groups, sizes = self.rows.groups, self.counts[:-1].sum(axis=2)
        for group, size in zip(groups, sizes.sum(axis=1), strict=True):
            if not size:
                raise InputError(f"groups names {group!r}, which no row has. {suggest(group, self.rows.present)}")
        if len(groups) < 2:
            raise InputError(f"Every row is in the group {groups[0]!r}. Pass rows from two groups or more.")
        if not self.counts.sum(axis=(0, 2)).all():
            raise InputError("Every row has the same label. Pass rows with both labels, 0 and 1.")
        if not self.options.criteria.is_defined(self.counts):
            raise InputError(
                f"No two groups have rows to compare for {self.options.criteria.title}: the groups {listing(groups)} "
                f"have {sizes.tolist()} rows with labels 0 and 1. Pass more rows, or check the groups."
            )


def _margins(parts: Sequence[ScoredRows]) -> np.ndarray:
    return np.concatenate([part.margins for part in parts])


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """NumPy numbers would stop a checkpoint from loading with `weights_only=True`."""
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}


@cache
def _versions() -> dict[str, str]:
    return {"lightning_neufair": __version__} | {name: version(name) for name in ("torch", "lightning", "numpy")}
