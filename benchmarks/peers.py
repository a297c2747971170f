"""Other ways to close a gap. Each takes a trained network and returns its decisions on the test rows."""

import numpy as np
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import nn


class Scores(ClassifierMixin, BaseEstimator):
    """Hands precomputed scores to scikit-learn's interface."""

    def fit(self, scores, labels):
        self.classes_ = np.array([0, 1])
        return self

    def predict(self, scores):
        return np.asarray(scores)[:, 0]


@torch.no_grad()
def threshold_optimizer(model, validation, test, metric, favorable, objective, seed):
    """fairlearn's randomised thresholds for each group. Rows outside the groups keep their decisions."""
    constraints = {"equal_opportunity": f"{'true' if favorable else 'false'}_positive_rate_parity"}.get(metric, metric)
    scores, labels, groups = (
        model(validation[0]).double().numpy()[:, None],
        validation[1].numpy(),
        validation[2].numpy(),
    )
    optimizer = ThresholdOptimizer(
        estimator=Scores().fit(scores, labels),
        constraints=constraints,
        objective=objective,
        prefit=True,
        predict_method="predict",
    )
    optimizer.fit(scores[groups >= 0], labels[groups >= 0], sensitive_features=groups[groups >= 0])
    scores, groups = model(test[0]).double().numpy()[:, None], test[2].numpy()
    decisions = (scores[:, 0] > 0).astype(int)
    decisions[groups >= 0] = optimizer.predict(
        scores[groups >= 0], sensitive_features=groups[groups >= 0], random_state=seed
    )
    return decisions


def oxonfair_blind(model, training, validation, test, floor):
    """OxonFair's deep variant: a second head guesses the group from the last hidden layer, so inference needs none."""
    import oxonfair
    from oxonfair import group_metrics

    with torch.no_grad():
        hidden = [model.network[:-1](rows[0]) for rows in (training, validation, test)]
        hidden = [nn.functional.pad(each, (0, 1), value=1).double() for each in hidden]
        known = training[2] >= 0
        # OxonFair asks for a head trained with a squared loss, which has a closed form.
        head = torch.linalg.lstsq(hidden[0][known], training[2][known, None].double(), driver="gelsd").solution
        outputs = [
            torch.cat([model(rows[0])[:, None], each @ head], dim=1).numpy()
            for rows, each in zip((validation, test), hidden[1:], strict=True)
        ]
    compared = validation[2].numpy() >= 0
    labels, groups = validation[1].numpy()[compared], validation[2].numpy()[compared]
    predictor = oxonfair.DeepFairPredictor(labels, outputs[0][compared], groups)
    original = group_metrics.f1(labels, outputs[0][compared, 0] > 0, groups)
    predictor.fit(group_metrics.equalized_odds_max, group_metrics.f1, floor * float(np.squeeze(original)))
    return np.asarray(predictor.predict(outputs[1]))
