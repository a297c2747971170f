"""Deciding whether rows that the model was trained on can speak for new rows."""

import numpy as np

from lightning_neufair.metrics.counts import Counts, class_totals, pooled

# Extra rows are set aside when their error rate is lower by this share, and by this many standard errors.
MEMORISED_SHARE = 0.2
MEMORISED_Z = 2.0


def _balanced_error(counts: Counts) -> tuple[float, float]:
    """The mean of the labels' error rates, and its variance. Several outputs may err on the same rows."""
    right, labelled, _ = class_totals(pooled(counts.rows))
    errors = (labelled - right + 0.5) / (labelled + 1)
    return errors.mean(), (errors * (1 - errors) / (labelled + 1)).mean() / labelled.shape[-1]


def reason_to_distrust(extra: Counts, validation: Counts) -> str | None:
    (extra_error, extra_variance), (error, variance) = _balanced_error(extra), _balanced_error(validation)
    if error - extra_error > max(MEMORISED_SHARE * error, MEMORISED_Z * np.sqrt(variance + extra_variance)):
        return (
            f"The extra rows were not searched: the model errs on {extra_error:.1%} of them and on {error:.1%} "
            "of the validation rows (labels weighted equally), so it has partly memorised them."
        )
    return None
