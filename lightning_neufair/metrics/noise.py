"""What a perfectly fair model would show on the same rows."""

import numpy as np
import torch

from lightning_neufair.metrics.rates import Rates

DRAWS, DRAWN_VALUES = (20, 4000), 1_000_000  # The widest of many rates varies little, and needs few draws.
CUTS_APART = 3  # A regression's cuts move together, so only those this far apart are drawn as independent.


def noise_floor(rates: Rates, task: str | None) -> float:
    """The mean gap that sampling alone produces."""
    outputs = slice(None, None, CUTS_APART if task == "regression" and len(rates.values) > CUTS_APART else 1)
    judged, (common, variances) = rates.judged[outputs], (each[outputs] for each in rates.fair)
    if not (varying := (variances > 0).any(axis=-1)).any():
        return 0.0 if rates.judged.any() else np.nan
    judged, common, rng = judged[varying], common[varying], np.random.default_rng(0)
    size = (int(np.clip(DRAWN_VALUES // judged.size, *DRAWS)), *judged.shape)
    if rates.trials is None:
        drawn = rng.normal(size=size) * np.sqrt(variances[varying])
    else:
        trials = np.where(judged, rates.trials[outputs][varying], 1).round().clip(min=1).astype(int)
        drawn = rng.binomial(trials, common.clip(0, 1), size) / trials
    spreads = drawn.max(axis=-1, where=judged, initial=-np.inf) - drawn.min(axis=-1, where=judged, initial=np.inf)
    return float(spreads.max(axis=-1).mean())


@np.errstate(invalid="ignore", divide="ignore")
def p_value(rates: Rates, task: str | None) -> float:
    """Test all rates that have enough rows for equality at once.

    Each output and attribute gets Pearson's statistic, summed over its rates, against the gamma distribution with the
    same mean and variance. Simes's rule joins those tests, which may depend on each other.
    """
    common, variances = rates.fair
    tested = rates.judged & rates.enough_rows & (variances > 0)
    if not tested.any():
        return 1.0

    def total(values: np.ndarray) -> np.ndarray:
        return np.where(tested, values, 0).sum(axis=(-2, -1))[tested.any(axis=(-2, -1))]

    others = 1 - 1 / variances / np.where(tested, 1 / variances, 0).sum(axis=-1, keepdims=True)
    mean, variance = total(others), 2 * total(others)
    if rates.trials is not None:  # Haldane's term: a rare outcome in a small group makes the statistic vary more.
        variance = variance + total(others**2 * (1 / (common * (1 - common)) - 6).clip(min=0) / rates.trials)
    if task == "multiclass":  # Shares of one whole are correlated, which at most doubles the variance.
        variance = 2 * variance
    statistic = total((rates.values - common) ** 2 / variances)
    shape, scaled = torch.from_numpy(mean**2 / variance), torch.from_numpy(statistic * mean / variance)
    chances = np.sort(torch.special.gammaincc(shape, scaled).numpy())
    return float((chances * len(chances) / np.arange(1, len(chances) + 1)).min())
