"""A set of rows with the model's margins, the labels and the groups."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lightning_neufair.checks import listing, suggest
from lightning_neufair.metrics.counts import cell_of, tabulate
from lightning_neufair.progress import progress
from lightning_neufair.rows.batches import Batches
from lightning_neufair.rows.columns import GroupNumbering, in_order, read_labels
from lightning_neufair.rows.scorer import Scorer
from lightning_neufair.rows.scores import UNDECLARED_PROBABILITIES, in_unit_interval
from lightning_neufair.team import Team


@dataclass(frozen=True)
class ScoredRows:
    """This rank's rows. A row that another rank counts has a cell past the end of the counts table."""

    batches: Batches
    batch_sizes: list[int]
    margins: np.ndarray
    cells: np.ndarray
    groups: list[Hashable]  # Those that are compared.
    present: list[Hashable]
    team: Team
    checksum: str  # Of the labels, groups and decisions.

    @classmethod
    def score(cls, scorer: Scorer, batches: Batches, compared: Sequence[Hashable] | None, team: Team) -> "ScoredRows":
        """Run one plain pass. Groups outside `compared` count toward F1 only."""
        numbering = GroupNumbering()
        parts = []
        like_probabilities = scorer.reader.kind is None
        torch.clear_autocast_cache()
        for batch in progress(batches, "Scoring", team, len(batches)):
            scores, labels, groups = scorer(batch)
            margins = scorer.reader.checked_margins(scores).numpy(force=True)
            like_probabilities = like_probabilities and in_unit_interval(scores)
            rows = len(margins)
            parts.append((margins, read_labels(labels, rows).numpy(force=True), numbering.read(groups, rows)))
        if all(team.gather(like_probabilities)):
            raise ValueError(UNDECLARED_PROBABILITIES)
        margins, labels, numbers = (np.concatenate(column) for column in zip(*parts, strict=True))

        present = in_order(key for keys in team.gather(list(numbering.numbers)) for key in keys)
        groups = present if compared is None else list(compared)
        places = np.array([groups.index(key) if key in groups else len(groups) for key in numbering.numbers], dtype=int)
        cells = cell_of(places[numbers], labels)
        uncounted = cell_of(len(groups) + 1, 0)
        sizes = [len(part[0]) for part in parts]
        if team.size > 1 and _same_on_every_rank(cells, margins, team):
            cells[np.lexsort((margins, cells)).argsort() % team.size != team.rank] = uncounted
        if batches.padding is not None:
            cells[len(cells) - batches.padding.rows(sizes) :] = uncounted
        checksum = _digest(np.array(team.gather(_digest(cells, margins > 0))))
        scored = cls(batches, sizes, margins, cells, groups, present, team, checksum)
        if not scored.counts()[:-1].any():
            raise ValueError(f"No row is in the groups {listing(groups)}. {suggest(next(iter(groups), None), present)}")
        return scored

    def rescored(self, scorer: Scorer) -> "ScoredRows":
        """The same rows, with the margins that the model gives now."""
        torch.clear_autocast_cache()  # It would hold copies of the weights as they were.
        batches = progress(self.batches, "Scoring", self.team, len(self.batches))
        margins = [scorer.margins(batch).cpu() for batch in batches]
        return replace(self, margins=torch.cat(margins).numpy())

    def counts(self) -> np.ndarray:
        """The counts table over all ranks."""
        return self.team.sum_counts(tabulate(self.cells, len(self.groups), self.margins > 0))

    def gathered(self) -> tuple[np.ndarray, np.ndarray]:
        """The margins and cells of every rank's rows, each row once."""
        counted = self.cells < cell_of(len(self.groups) + 1, 0)
        margins, cells = zip(*self.team.gather((self.margins[counted], self.cells[counted])), strict=True)
        return np.concatenate(margins), np.concatenate(cells)


def _same_on_every_rank(cells: np.ndarray, margins: np.ndarray, team: Team) -> bool:
    """Whether the loader is not sharded. The ranks may shuffle differently, which changes the rounding."""
    if len(set(team.gather(_digest(np.sort(cells))))) > 1:
        return False
    first, *others = team.gather(margins[np.lexsort((margins, cells))])
    return all(np.allclose(first, other, rtol=0, atol=1e-4 * np.abs(first).max()) for other in others)


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
