"""Metrics that need the scores themselves: ranking, calibration, squared error, and moving one threshold."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.inference.tasks.base import UNLABELLED, Task
from lightning_neufair.inference.tasks.regression import RegressionTask
from lightning_neufair.metrics.constraints import constraints_for, satisfied
from lightning_neufair.metrics.counts import Targets
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.rates import widest

CALIBRATION_BINS = 10
THRESHOLDS = 1000


@dataclass(frozen=True)
class ScoreQuality:
    """AUC and calibration error are means over the labels or classes. NaN where a task has no such figure."""

    auc: float = np.nan
    calibration_error: float = np.nan
    calibration_curve: list[list[float]] = field(default_factory=list)  # Each bin's mean score and share of label 1.
    mse: float = np.nan
    aucs: list[float] = field(default_factory=list)  # Of each output.


def defined_mean(values: np.ndarray) -> float:
    return float(values[~np.isnan(values)].mean()) if not np.isnan(values).all() else np.nan


def _columns(task: Task, targets: Targets) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each label or class: whether each row has it, and the row's weight."""
    weights, labels = targets.row_weights, targets.labels.T
    if task.classes > 2:
        return [(labels[0] == each, weights) for each in range(task.classes)]
    return [(each == 1, weights * (each != UNLABELLED)) for each in labels]


def auc(logits: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    ranked = []
    for rows in (~positive, positive):
        order = logits[rows].argsort()
        ranked.append((logits[rows][order], weights[rows][order]))
    (negatives, negative_weights), (positives, positive_weights) = ranked
    below = np.append(0, negative_weights.cumsum())
    # Two sorted searches give the Mann-Whitney count, with ties as halves.
    wins = below[np.searchsorted(negatives, positives, "left")] + below[np.searchsorted(negatives, positives, "right")]
    pairs = below[-1] * positive_weights.sum()
    return float(wins @ positive_weights / 2 / pairs) if pairs else np.nan


def aucs(task: Task, margins: Tensor, targets: Targets) -> np.ndarray:
    """One for each output. That of several classes is their mean, each against the rest."""
    logits = task.log_odds(margins.double()).T.contiguous().numpy()
    found = np.array([auc(each, *column) for each, column in zip(logits, _columns(task, targets), strict=True)])
    return found if task.classes == 2 else np.array([defined_mean(found)])


def _binned(probabilities: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weight, the predictions and the outcomes in each bin of equal width."""
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return np.stack([np.bincount(bins, weights * each, CALIBRATION_BINS) for each in (1, probabilities, outcomes)])


@np.errstate(invalid="ignore")
def _calibration_error(binned: np.ndarray) -> float:
    return defined_mean(np.abs(binned[:, 1] - binned[:, 2]).sum(axis=1) / binned[:, 0].sum(axis=1))


def _probabilities(task: Task, margins: Tensor) -> np.ndarray:
    return task.predictions(margins.double().nan_to_num()).T.contiguous().numpy()


def calibration_drift(task: Task, margins: Tensor, original: Tensor, targets: Targets) -> float:
    """The calibration error against the original probabilities."""
    pairs, weights = (
        zip(_probabilities(task, margins), _probabilities(task, original), strict=True),
        targets.row_weights,
    )
    return _calibration_error(np.stack([_binned(now, was, weights) for now, was in pairs]))


def squared_errors(margins: Tensor, targets: Targets) -> np.ndarray:
    """On the scale of the margins."""
    assert targets.amounts is not None
    return np.square(margins.double().numpy()[:, 0] - targets.amounts)


def score_quality(task: Task, margins: Tensor, targets: Targets) -> ScoreQuality:
    if isinstance(task, RegressionTask):
        return ScoreQuality(
            mse=task.scale**2 * float(np.average(squared_errors(margins, targets), weights=targets.row_weights))
        )
    if task.kind == "decisions":
        return ScoreQuality()
    columns = zip(_probabilities(task, margins), _columns(task, targets), strict=True)
    binned, areas = np.stack([_binned(each, *column) for each, column in columns]), aucs(task, margins, targets)
    sizes, *sums = binned.sum(axis=0)
    curve = (np.array(sums)[:, sizes > 0] / sizes[sizes > 0]).T.tolist()
    return ScoreQuality(defined_mean(areas), _calibration_error(binned), curve, aucs=areas.tolist())


def best_threshold(margins: np.ndarray, targets: Targets, criteria: Criteria, t: float) -> float:
    """Find the one cut on binary margins, the same for everyone, with the smallest gap among those that keep `t`."""
    cuts = np.unique(np.append(np.quantile(margins, np.linspace(0, 1, THRESHOLDS)), 0))
    at_or_below = targets.count(np.searchsorted(cuts, margins), choices=len(cuts) + 1).sums.cumsum(axis=-1)
    refused = np.moveaxis(at_or_below, -1, 0)
    counts, original = np.stack([refused, refused[-1] - refused], -1)[:-1], targets.count(torch.tensor(margins > 0))
    gaps = widest(criteria.values(counts), criteria.rates(original).judged)
    gaps = np.where(satisfied(constraints_for(original.sums, criteria.hold, t), counts), gaps, np.inf)
    return float(cuts[np.lexsort((np.abs(cuts), np.nan_to_num(gaps, nan=np.inf)))[0]])
