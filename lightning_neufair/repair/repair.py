"""One repair from start to end: score the rows, search, fold the mask, and verify it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, reduce
from importlib.metadata import version
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair import __version__
from lightning_neufair.forward.caching import agree, cached_chunks
from lightning_neufair.forward.chunks import GPU_ROUNDING, Chunk, Replay
from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.forward.output_layer import probe_output_layer
from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.columns import AttributeNumbering
from lightning_neufair.inference.modes import differentiating, evaluating, seed_generators
from lightning_neufair.inference.overlap import overlaps
from lightning_neufair.inference.sampling import each_row_once
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.discovery import Layout, find_layout
from lightning_neufair.masking.layers import MaskedLayer, modules_by_name
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.constraints import constraints_for
from lightning_neufair.metrics.counts import Counts, Targets, is_constant, pooled
from lightning_neufair.metrics.rates import FEWEST_ROWS
from lightning_neufair.metrics.scores import best_threshold
from lightning_neufair.repair.comparing import compare
from lightning_neufair.repair.extra_rows import reason_to_distrust
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.other_outputs import measure_other_outputs
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.repair.scored_rows import ScoredRows
from lightning_neufair.results.result import Setup
from lightning_neufair.search.base import Problem, Search, SearchResult
from lightning_neufair.search.rows import finite
from lightning_neufair.search.temperature import with_temperature
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import ProcessGroup

Data = Iterable[Any]
CANDIDATES_TO_VERIFY = 8


def check_model(scorer: Scorer, batches: Iterable[Any], options: RepairOptions) -> Layout | None:
    """Find the layers to search, and raise what a repair would about the model or the form of its batches.

    It takes the first batch that has rows, and gives None if there is none.
    """
    for batch in batches:
        if scored := scorer.checked(batch, AttributeNumbering()):
            options.criteria_for(scorer.task)
            scorer.task.labels(scored.targets)
            layout = find_layout(scorer, batch, options.layers, options.chosen_search.needs_hidden_units)
            again, first = finite(scorer.margins(batch).cpu()), finite(scorer.task.margins(scored.scores))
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
            self.criteria = options.criteria_for(scorer.task)
            self.rows.check_comparable(self.criteria)
            self.notes += self.rows.notes
            self.holdout = None
            if holdout is not None:
                self.holdout = ScoredRows.score(self.scorer, self._collect(holdout, "holdout"), options.groups, ranks)
                self.holdout.check_attributes(self.rows.axes)
        self._preparation = time.perf_counter() - started

    def run(self, search: Search | None) -> RepairResult:
        """Leave the model repaired by `search`, or else as it is. With None, only measure it."""
        self._started = time.perf_counter() - self._preparation
        with evaluating(self.model), differentiating(self.model):
            parts = self._searched_rows if search and search.uses_extra_data else [self.rows]
            if search and self._extra_data is not None and not search.uses_extra_data:
                self.notes.append(f"The extra rows were not searched: `{search.name}` uses the validation rows only.")
            self._searched_counts = [part.counts for part in parts]
            self._hashes = np.concatenate([part.hashes for part in parts])
            counts = _counts(parts)
            reason = self._reason_to_stop(search, counts)
            if reason or not search:
                return self._result(search, NeuronMask.empty(self.model), self.rows, None, reason)
            return self._adopt_best(search, search.run(self.problem(search, parts)), parts)

    def problem(self, search: Search, parts: list[ScoredRows]) -> Problem:
        evaluator, criteria = self._evaluator(parts), self.criteria
        counts = _counts(parts)
        return Problem(
            evaluator=evaluator,
            output=probe_output_layer(self.model, evaluator),
            criteria=criteria,
            counts=counts,
            margins=_margins(parts),
            constraints=constraints_for(counts.sums, criteria.hold, search.t, search.keeps_operating_point),
            t=search.t,
            target_gap=self.options.target_gap,
            seed=self.options.seed,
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

    def _reason_to_stop(self, search: Search | None, counts: Counts) -> str | None:
        gap, target = self.criteria.rates(counts).gap, self.options.target_gap
        if is_constant(counts):
            decided = pooled(counts.rows).sum(axis=-2).argmax(axis=-1)
            return (
                f"it is constant, and decides {decided[0] if len(decided) == 1 else 'the same'} for every searched "
                "row. Check its training and the threshold"
            )
        if search is None:
            return "no search was asked for"
        if np.isnan(gap):
            return (
                f"no two groups have a rate over {FEWEST_ROWS} rows or more, and fewer are too few to search by. "
                "A gap may be real: add rows of the small group, or join groups"
            )
        if target is not None and gap <= target:
            return f"its gap of {100 * gap:.1f} points on the searched rows is within the target of {100 * target:g}"
        return search.reason_to_stop(counts, self.criteria)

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
                counts = _counts(after)
                if problem.is_improved_by(counts) and problem.keeps_scores(_margins(after)):
                    reached = problem.gap_of(counts)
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
        criteria, options = self.criteria, self.options
        holdout, baseline, searched_counts = None, None, self._searched_counts
        if criteria.task == "binary":
            margins, targets = self.rows.gathered()
            baseline = best_threshold(margins.numpy(), targets, criteria, (search or options.chosen_search).t)
        if self.holdout is not None:
            holdout_after = self.holdout if reason else self.holdout.rescored(self.scorer)
            holdout = compare(self.holdout, holdout_after, criteria, baseline, searched_counts, self._hashes)
        original_gap = criteria.rates(reduce(add, searched_counts)).gap
        return RepairResult(
            repaired=reason is None,
            reason=reason,
            mask=mask,
            searched=compare(self.rows, after, criteria, baseline, searched_counts),
            holdout=holdout,
            steps=found.steps if found else 0,
            seconds=time.perf_counter() - self._started,
            history=found.history if found else [],
            baseline_cut=baseline,
            notes=list(dict.fromkeys(self.notes)),
            searched_hashes=self._hashes,
            other_outputs=None if reason else measure_other_outputs(self.scorer, self.layout, mask, self.rows),
            setup=Setup(
                search={"name": search.name, **_plain(vars(search))} if search else {"name": "none"},
                seed=options.seed,
                hold=options.asked_hold,
                target_gap=options.target_gap,
                max_gap=options.max_gap,
                groups=options.groups,
                task=replace(self.scorer.task, kind=self.scorer.task.kind or "logits"),
                searched_counts=searched_counts,
                searched_gap=original_gap if gap is None else gap,
                original_gap=original_gap,
                rows_checksum=self.rows.checksum,
                versions=_versions(),
            ),
        )

    @cached_property
    def _searched_rows(self) -> list[ScoredRows]:
        if self._extra_data is None:
            return [self.rows]
        batches = self._collect(self._extra_data, "extra_data")
        extra = ScoredRows.score(self.scorer, batches, self.rows.axes.by_attribute, self.ranks)
        if extra.axes != self.rows.axes or extra.counts.weighted != self.rows.counts.weighted:
            raise InputError("data and extra_data differ in their attributes, or in having weights. Make them alike.")
        if overlaps(self.rows.hashes, extra.hashes):
            self.notes.append("The extra rows were not searched: they repeat validation rows, which would count twice.")
            return [self.rows]
        if distrust := reason_to_distrust(extra.counts, self.rows.counts):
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


def _margins(parts: Sequence[ScoredRows]) -> Tensor:
    return torch.cat([part.margins for part in parts])


def _counts(parts: Sequence[ScoredRows]) -> Counts:
    return reduce(add, [part.counts for part in parts])


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """NumPy numbers would stop a checkpoint from loading with `weights_only=True`."""
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}


@cache
def _versions() -> dict[str, str]:
    return {"lightning_neufair": __version__} | {name: version(name) for name in ("torch", "lightning", "numpy")}
