"""Deciding whether rows that the model was trained on can speak for new rows."""

import numpy as np

from lightning_neufair.metrics.counts import selected_and_total
from lightning_neufair.metrics.criteria import NEGATIVES, POSITIVES

# Extra rows are set aside when their error rate is lower by this share, and by this many standard errors.
MEMORISED_SHARE = 0.2
MEMORISED_Z = 2.0


def _balanced_error(counts: np.ndarray) -> tuple[float, float]:
    """The mean of the two error rates, and its variance."""
    pooled = counts.sum(axis=0, keepdims=True)
    (false_positives, negatives), (true_positives, positives) = (
        selected_and_total(pooled, 0, stratum) for stratum in (NEGATIVES, POSITIVES)
    )
    rows = np.array([negatives, positives]) + 1
    errors = (np.array([false_positives, positives - true_positives]) + 0.5) / rows
    return errors.mean(), (errors * (1 - errors) / rows).sum() / 4


def reason_to_distrust(extra: np.ndarray, validation: np.ndarray) -> str | None:
    (extra_error, extra_variance), (error, variance) = _balanced_error(extra), _balanced_error(validation)
    if error - extra_error > max(MEMORISED_SHARE * error, MEMORISED_Z * np.sqrt(variance + extra_variance)):
        return (
            f"The extra rows were not searched: the model errs on {extra_error:.1%} of them and on {error:.1%} "
            "of the validation rows (labels weighted equally), so it has partly memorised them."
        )
    return None
