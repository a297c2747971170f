"""What a perfectly fair model would show on the same rows: groups shuffled within each stratum."""

import numpy as np

from lightning_neufair.metrics import counts as table
from lightning_neufair.metrics.criteria import NEGATIVES, Criteria

SHUFFLES = 4000


def _shuffled(selected: np.ndarray, totals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Deal a stratum's positive decisions among its groups at random, as [shuffle, group]."""
    return rng.multivariate_hypergeometric(totals, selected.sum(), size=SHUFFLES)


def _strata(counts: np.ndarray, criteria: Criteria, fewest_rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each stratum's (selected, totals) over its groups with enough rows, where there are two or more."""
    return [
        (selected[enough], totals[enough])
        for selected, totals in zip(*criteria.selected_and_totals(counts), strict=True)
        if (enough := totals >= fewest_rows).sum() > 1
    ]


def noise_floor(counts: np.ndarray, criteria: Criteria) -> float:
    """The mean gap that sampling alone produces."""
    rng = np.random.default_rng(0)
    gaps = []
    for selected, totals in _strata(counts, criteria, 1):
        # The stratum's rows stand as label 0 of a table, whose last group is compared with none.
        rows, dealt = np.zeros((2, len(totals) + 1, table.LABELS, SHUFFLES), dtype=int)
        rows[:-1, 0], dealt[:-1, 0] = totals[:, None], _shuffled(selected, totals, rng).T
        gaps.append(table.gap(table.with_rest(rows, dealt), [NEGATIVES]))
    return float(np.max(gaps, axis=0).mean()) if gaps else np.nan


def p_value(counts: np.ndarray, criteria: Criteria, fewest_rows: int) -> float:
    """Test all compared rates for equality at once: Pearson's statistic, summed over strata, by permutation."""
    rng = np.random.default_rng(0)
    statistics = np.zeros(1 + SHUFFLES)
    for selected, totals in _strata(counts, criteria, fewest_rows):
        pooled = selected.sum() / totals.sum()
        if 0 < pooled < 1:
            dealt = np.vstack([selected, _shuffled(selected, totals, rng)])
            statistics += ((dealt - pooled * totals) ** 2 / totals).sum(axis=1) / (pooled * (1 - pooled))
    return float((statistics >= statistics[0] - 1e-9).mean())
