"""Making a trained network's scores probabilities, which weighting a label in the loss does not give."""

import math
from collections.abc import Sequence

import torch
from sklearn.linear_model import LogisticRegression

from lightning_neufair.inference.tasks.base import Task
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.rows import Batch
from lightning_neufair.tabular.training.perceptron import Perceptron

LEAST_GAIN = 0.05
THRESHOLDS = 0.001, 0.999


@torch.no_grad()
def calibrate(model: Perceptron, validation: Sequence[Batch]) -> float:
    """Fold Platt's scaling into a binary model. Return the threshold that gives the decisions of before."""
    scored = ((model(inputs), labels, *weights) for inputs, labels, _, *weights in validation)
    logits, labels, *weights = map(torch.cat, zip(*scored, strict=True))
    if not logits.isfinite().all():
        raise InputError("Training diverged, and the scores are not numbers. Lower optimizer.lr.")
    if logits.ndim > 1 or labels.is_floating_point():
        return Task.threshold
    shares = (weights[0] / weights[0].mean()).numpy() if weights else None
    fitted = LogisticRegression(C=10).fit(logits.double().numpy()[:, None], labels.numpy(), shares)
    gain, at_zero = max(float(fitted.coef_[0, 0]), LEAST_GAIN), float(fitted.predict_proba([[0]])[0, 1])
    threshold = min(max(round(at_zero, 3), THRESHOLDS[0]), THRESHOLDS[1])
    model.rescale_output(gain, math.log(threshold / (1 - threshold)))
    return threshold
