"""Metrics that need the scores themselves: ranking, calibration, and moving one threshold."""

from dataclasses import dataclass

import numpy as np

from lightning_neufair.metrics.constraints import constraints_for, satisfied
from lightning_neufair.metrics.counts import Targets, with_rest
from lightning_neufair.metrics.criteria import Criteria

CALIBRATION_BINS = 10
THRESHOLDS = 1000


@dataclass(frozen=True)
class ScoreQuality:
    auc: float
    calibration_error: float
    calibration_curve: list[list[float]]  # Each bin's mean predicted probability and share of label 1.


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(np.asarray(logits, dtype=np.float64) / 2)) / 2


def auc(logits: np.ndarray, labels: np.ndarray) -> float:
    negatives, positives = np.sort(logits[labels == 0]), np.sort(logits[labels == 1])
    pairs = len(negatives) * len(positives)
    # Two sorted searches give the Mann-Whitney count, with ties as halves.
    wins = (np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")).sum() / 2
    return float(wins / pairs) if pairs else np.nan


def calibration(logits: np.ndarray, targets: np.ndarray) -> tuple[float, list[list[float]]]:
    """The expected calibration error over bins of equal width, and the curve. Targets may be probabilities."""
    probabilities = sigmoid(logits)
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    rows, predicted, observed = (np.bincount(bins, weights) for weights in (None, probabilities, targets))
    curve = np.stack([predicted, observed])[:, rows > 0] / rows[rows > 0]
    return float(np.abs(predicted - observed).sum() / len(targets)), curve.T.tolist()


def score_quality(logits: np.ndarray, labels: np.ndarray) -> ScoreQuality:
    return ScoreQuality(auc(logits, labels), *calibration(logits, labels))


def best_threshold(margins: np.ndarray, targets: Targets, criteria: Criteria, t: float) -> float:
    """Find the one cut on `margins`, the same for everyone, with the smallest gap among those that keep `t`."""
    cuts = np.unique(np.append(np.quantile(margins, np.linspace(0, 1, THRESHOLDS)), 0))
    at_or_below = targets.count(np.searchsorted(cuts, margins), choices=len(cuts) + 1).cumsum(axis=2)
    counts = with_rest(at_or_below[..., -1:], at_or_below[..., -1:] - at_or_below[..., :-1])
    constraints = constraints_for(targets.count(margins > 0), criteria.hold, t)
    gaps = np.where(satisfied(constraints, counts), criteria.gap(counts), np.inf)
    return float(cuts[np.lexsort((np.abs(cuts), gaps))[0]])
