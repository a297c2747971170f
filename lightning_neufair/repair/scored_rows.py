"""A set of rows with the model's margins, the labels and the groups."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.columns import GroupNumbering, in_order
from lightning_neufair.inference.overlap import row_hashes
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.inference.tasks import UNDECLARED_PROBABILITIES, BinaryTask, in_unit_interval
from lightning_neufair.metrics.counts import UNCOUNTED, Targets
from lightning_neufair.support.checks import listing, suggest
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.support.progress import progress


@dataclass(frozen=True)
class ScoredRows:
    """This rank's rows. One that another rank counts is marked as uncounted."""

    batches: Batches
    batch_sizes: list[int]
    margins: np.ndarray
    targets: Targets
    task: BinaryTask
    groups: list[Hashable]  # Those that are compared.
    present: list[Hashable]
    ranks: ProcessGroup
    checksum: str  # Of the labels, groups and decisions.

    @classmethod
    def score(
        cls, scorer: Scorer, batches: Batches, compared: Sequence[Hashable] | None, ranks: ProcessGroup
    ) -> "ScoredRows":
        """Run one plain pass. Groups outside `compared` count toward the scores only."""
        numbering = GroupNumbering()
        parts = []
        like_probabilities = scorer.task.kind is None
        torch.clear_autocast_cache()
        for batch in progress(batches, "Scoring", ranks, len(batches)):
            scores, *part = scorer.checked(batch, numbering)
            like_probabilities = like_probabilities and in_unit_interval(scores)
            parts.append(part)
        if all(ranks.gather(like_probabilities)):
            raise InputError(UNDECLARED_PROBABILITIES)
        margins, labels, numbers = (np.concatenate(column) for column in zip(*parts, strict=True))

        present = in_order(key for keys in ranks.gather(list(numbering.numbers)) for key in keys)
        groups = present if compared is None else list(compared)
        places = np.array([groups.index(key) if key in groups else len(groups) for key in numbering.numbers], dtype=int)
        targets = Targets(places[numbers], labels, len(groups))
        sizes = [len(part[0]) for part in parts]
        if ranks.size > 1 and _same_on_every_rank(targets.cells, margins, ranks):
            targets.groups[np.lexsort((margins, targets.cells)).argsort() % ranks.size != ranks.rank] = UNCOUNTED
        checksum = _digest(np.array(ranks.gather(_digest(targets.cells, scorer.task.decisions(margins)))))
        scored = cls(batches, sizes, margins, targets, scorer.task, groups, present, ranks, checksum)
        if not scored.counts()[:-1].any():
            raise InputError(f"No row is in the groups {listing(groups)}. {suggest(next(iter(groups), None), present)}")
        return scored

    def rescored(self, scorer: Scorer) -> "ScoredRows":
        """The same rows, with the margins that the model gives now."""
        torch.clear_autocast_cache()  # It would hold copies of the weights as they were.
        batches = progress(self.batches, "Scoring", self.ranks, len(self.batches))
        margins = [scorer.margins(batch).cpu() for batch in batches]
        return replace(self, margins=torch.cat(margins).numpy())

    @cached_property
    def hashes(self) -> np.ndarray:
        return row_hashes(self.batches, self.ranks)

    def counts(self) -> np.ndarray:
        """The counts table over all ranks."""
        return self.ranks.sum_counts(self.targets.count(self.task.decisions(self.margins)))

    def gathered(self) -> tuple[np.ndarray, Targets]:
        """The margins and targets of every rank's rows, each row once."""
        counted = self.targets.counted
        margins, targets = zip(*self.ranks.gather((self.margins[counted], self.targets[counted])), strict=True)
        return np.concatenate(margins), Targets.join(targets)


def _same_on_every_rank(cells: np.ndarray, margins: np.ndarray, ranks: ProcessGroup) -> bool:
    """Whether the loader is not sharded. The ranks may shuffle differently, which changes the rounding."""
    if len(set(ranks.gather(_digest(np.sort(cells))))) > 1:
        return False
    first, *others = ranks.gather(margins[np.lexsort((margins, cells))])
    return all(np.allclose(first, other, rtol=0, atol=1e-4 * np.abs(first).max()) for other in others)


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
