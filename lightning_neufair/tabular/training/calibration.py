"""Making a trained network's scores probabilities, which weighting a label in the loss does not give."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression

from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.rows import Batch
from lightning_neufair.tabular.training.perceptron import Perceptron

LEAST_GAIN = 0.05
THRESHOLDS = 0.001, 0.999


@torch.no_grad()
def calibrate(model: Perceptron, validation: Sequence[Batch]) -> float:
    """Fold Platt's scaling into the output layer. Return the threshold that gives the decisions of before."""
    logits, labels = map(torch.cat, zip(*((model(inputs), labels) for inputs, labels, _ in validation), strict=True))
    if not logits.isfinite().all():
        raise InputError("Training diverged, and the scores are not numbers. Lower optimizer.lr.")
    fitted = LogisticRegression(C=10).fit(logits.double().numpy()[:, None], labels.numpy())
    gain, at_zero = max(float(fitted.coef_[0, 0]), LEAST_GAIN), float(fitted.predict_proba([[0]])[0, 1])
    threshold = min(max(round(at_zero, 3), THRESHOLDS[0]), THRESHOLDS[1])
    output: Any = model.network[-1]
    output.weight *= gain
    output.bias.mul_(gain).add_(math.log(threshold / (1 - threshold)))
    return threshold
