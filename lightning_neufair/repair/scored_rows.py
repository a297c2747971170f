"""A set of rows with the model's margins, the labels, the groups and the weights."""

import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.columns import AttributeNumbering, in_order
from lightning_neufair.inference.overlap import row_hashes
from lightning_neufair.inference.scorer import ScoredBatch, Scorer
from lightning_neufair.inference.tasks.base import UNDECLARED_PROBABILITIES, UNLABELLED, Task, in_unit_interval
from lightning_neufair.inference.tasks.regression import RegressionTask
from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.counts import MAX_CELLS, Counts, Targets, is_constant
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.rates import widest
from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.support.progress import progress

Compared = Sequence[Hashable] | Mapping[Any, Sequence[Hashable]] | None  # The groups, or those of some attributes.


@dataclass(frozen=True)
class ScoredRows:
    """This rank's rows. One that another rank counts has no label here."""

    batches: Batches
    batch_sizes: list[int]
    margins: Tensor
    targets: Targets
    task: Task
    axes: Axes
    present: list[list[Hashable]]  # Every group that some row has, by attribute.
    ranks: ProcessGroup

    @classmethod
    def score(cls, scorer: Scorer, batches: Batches, compared: Compared, ranks: ProcessGroup) -> "ScoredRows":
        """Run one plain pass. Groups outside `compared` count toward the scores only."""
        numbering = AttributeNumbering()
        torch.clear_autocast_cache()
        parts = [scorer.checked(batch, numbering) for batch in progress(batches, "Scoring", ranks, len(batches))]
        scores, given, numbers, weights = _joined(scorer, [part for part in parts if part], ranks)
        if scorer.task.kind is None and all(ranks.gather(in_unit_interval(scores))):
            raise InputError(UNDECLARED_PROBABILITIES)
        task, amounts = scorer.task, None
        if isinstance(task, RegressionTask):
            shares = torch.ones(len(given)) if weights is None else weights
            task = scorer.task = task.fitted(*(torch.cat(ranks.gather(each)) for each in (given, shares)))
            amounts = task.margins(given)[:, 0].where(shares > 0, 0).numpy()
        # Every rank's distinct values, since what -1 means depends on whether any row has 0.
        task.labels(torch.cat(ranks.gather(given[:0] if amounts is not None else given.unique()[:, None])))
        labels = task.labels(given).numpy()
        if weights is not None:
            labels[weights.numpy() == 0] = UNLABELLED
        axes, present, groups = _placed(numbering, numbers, compared, ranks)
        axes = replace(axes, cuts=list(task.cuts)) if isinstance(task, RegressionTask) else axes
        num_groups = max(map(len, axes.groups))
        targets = Targets(
            groups, labels, num_groups, task.classes, None if weights is None else weights.double().numpy(), amounts
        )
        _check_size(targets)
        margins = task.margins(scores)
        if ranks.size > 1 and _same_on_every_rank(targets.cells, first := margins[:, 0].numpy(), ranks):
            labels[np.lexsort((first, targets.cells)).argsort() % ranks.size != ranks.rank] = UNLABELLED
        sizes = [len(part.scores) if part else 0 for part in parts]
        scored = cls(batches, sizes, margins, targets, task, axes, present, ranks)
        if not scored.counts.size:
            raise InputError("No row has both a label and a weight above zero. Check the step, and ignore_index.")
        if not scored.counts.rows[:, :, :-1].any():
            wanted = axes.groups[0]
            raise InputError(f"No row is in the groups {listing(wanted)}. {suggest(wanted[0], present[0])}")
        return scored

    def rescored(self, scorer: Scorer) -> "ScoredRows":
        """The same rows, with the margins that the model gives now."""
        torch.clear_autocast_cache()  # It would hold copies of the weights as they were.
        batches = zip(progress(self.batches, "Scoring", self.ranks, len(self.batches)), self.batch_sizes, strict=True)
        margins = [scorer.margins(batch).cpu() for batch, size in batches if size]
        return replace(self, margins=torch.cat([self.margins[:0], *margins]))

    def check_attributes(self, searched: Axes) -> None:
        """Held-out figures that lack an attribute would flatter the repair."""
        if set(self.axes.by_attribute) != set(searched.by_attribute):
            raise InputError(
                f"The searched rows have the attributes {listing(searched.by_attribute)}, and the held-out rows "
                f"{listing(self.axes.by_attribute)}. Return the same ones for both."
            )

    def check_groups(self) -> None:
        for index, (name, groups) in enumerate(self.axes.by_attribute.items()):
            for group in groups:
                if group not in self.present[index]:
                    raise InputError(f"groups names {group!r}, which no row has. {suggest(group, self.present[index])}")
            if len(groups) < 2:
                of = f" of {name!r}" * (name is not None)
                raise InputError(f"Every row is in the group {groups[0]!r}{of}. Pass rows from two groups or more.")

    def check_comparable(self, criteria: Criteria) -> None:
        self.check_groups()
        sizes = self.counts.rows.sum(axis=-1)
        if ((sizes.sum(axis=(1, 2)) > 0).sum(axis=-1) < 2).all():
            raise InputError("Every row has the same label. Pass rows with two labels or more, such as both 0 and 1.")
        if np.isnan(widest(criteria.values(self.counts.sums))) and not is_constant(self.counts):
            raise InputError(
                f"No two groups have rows to compare for {criteria.title}: the groups {listing(self.axes.groups[0])} "
                f"have {listing(sizes[0, 0, :-1].tolist())} rows with each label. Pass more rows, or check the groups."
            )

    @property
    def notes(self) -> list[str]:
        groups: list[Any] = self.axes.groups[0]
        if isinstance(first := groups[0], tuple) and len(first) > 2 and set().union(*groups) <= {0, 1}:
            return [
                f"The {len(first)} yes-or-no columns were crossed into {len(groups)} groups. To judge "
                "each column on its own, return them as a dict."
            ]
        return []

    @cached_property
    def hashes(self) -> np.ndarray:
        return row_hashes(self.batches, self.ranks)

    @property
    def checksum(self) -> str:
        """Of the labels, groups and decisions."""
        own = _digest(self.targets.cells, self.task.decisions(self.margins).numpy())
        return _digest(np.array(self.ranks.gather(own)))

    @cached_property
    def counts(self) -> Counts:
        """Over all ranks."""
        return Counts(self.ranks.sum_counts(self.targets.count(self.task.decisions(self.margins)).tables))

    def gathered(self) -> tuple[Tensor, Targets]:
        """The margins and targets of every rank's rows, each row once."""
        counted = self.targets.counted
        margins, targets = zip(*self.ranks.gather((self.margins[counted], self.targets[counted])), strict=True)
        return torch.cat(margins), Targets.join(targets)


def _joined(scorer: Scorer, parts: list[ScoredBatch], ranks: ProcessGroup) -> ScoredBatch:
    """One batch of all this rank's rows. A rank that has none takes the task and the shapes from another."""
    own = (scorer.task, [None if each is None else each[:0] for each in parts[0]]) if parts else None
    if (first := next(filter(None, ranks.gather(own)), None)) is None:
        raise InputError("The step gave no rows for any batch. Check what it leaves out.")
    scorer.task, parts = first[0], [ScoredBatch(*first[1]), *parts]  # type: ignore[arg-type]
    if len({part.weights is None for part in parts}) > 1:
        raise InputError("The step gives weights for some batches only. Give every row one, such as 1.")
    scores, targets, groups, weights = zip(*parts, strict=True)
    joined = ScoredBatch(
        torch.cat(scores),
        torch.cat(targets),
        np.concatenate(groups),
        None if weights[0] is None else torch.cat(weights),
    )
    is_one_hot = bool(((joined.targets == 1).sum(dim=1) == 1).all())
    if scorer.options.name is None and scorer.task.name == "multilabel" and all(ranks.gather(is_one_hot)):
        raise InputError(
            "Each row has exactly one of its labels, so they may be one-hot classes. Say which: task='multiclass' or "
            "task='multilabel'."
        )
    return joined


def _placed(
    numbering: AttributeNumbering, numbers: np.ndarray, compared: Compared, ranks: ProcessGroup
) -> tuple[Axes, list[list[Hashable]], np.ndarray]:
    """The compared groups, all the groups, and each row's place among the first."""
    seen = ranks.gather({name: list(each.numbers) for name, each in numbering.attributes.items()})
    names = list(next(filter(None, seen)))
    present = [in_order(key for keys in seen for key in keys.get(name, ())) for name in names]
    if not isinstance(compared, Mapping):
        if compared is not None and len(names) > 1:
            raise InputError(f"There are several attributes, so groups must be a dict, as in {{{names[0]!r}: [...]}}.")
        compared = {} if compared is None else {names[0]: compared}
    if unknown := [name for name in compared if name not in names]:
        raise InputError(
            f"The attribute {unknown[0]!r} is asked for, and the step gives {listing(names)}. Return the groups of "
            "every set of rows in one form, and name the attributes as the step does."
        )
    groups = [list(compared.get(name, keys)) for name, keys in zip(names, present, strict=True)]
    for column, wanted, name in zip(numbers.T, groups, names, strict=True):
        places = {key: place for place, key in enumerate(wanted)}
        column[:] = np.array([places.get(key, max(map(len, groups))) for key in seen[ranks.rank].get(name, ())])[column]
    return Axes(groups, None if names == [None] else list(map(str, names))), present, numbers


def _check_size(targets: Targets) -> None:
    outputs, attributes, groups, classes = targets.shape
    # The intervals compare every pair of groups.
    if math.prod(targets.shape) * classes * max(1, groups // 10) > MAX_CELLS:
        raise InputError(
            f"{groups - 1} groups in {attributes} attribute(s), with {outputs} output(s) of {classes} classes, give "
            "too many rates to compare. Join groups or classes, or name fewer with groups=."
        )


def _same_on_every_rank(cells: np.ndarray, margins: np.ndarray, ranks: ProcessGroup) -> bool:
    """Whether the loader is not sharded. The ranks may shuffle differently, which changes the rounding."""
    if len(set(ranks.gather(_digest(np.sort(cells))))) > 1:
        return False
    first, *others = ranks.gather(margins[np.lexsort((margins, cells))])
    return all(np.allclose(first, other, rtol=0, atol=1e-4 * np.abs(first).max()) for other in others)


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
