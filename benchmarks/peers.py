"""Other ways to close a gap. Each takes a trained network and returns its decisions on the test rows."""

import numpy as np
import oxonfair
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from oxonfair.utils.group_metric_classes import BaseGroupMetric, MaxGroupMetrics
from oxonfair.utils.group_metrics import equalized_odds_max, f1, true_neg_rate, true_pos_rate
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import nn

from lightning_neufair.metrics.counts import Targets
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.scores import best_threshold


class Scores(ClassifierMixin, BaseEstimator):
    """Hands precomputed scores to scikit-learn's interface."""

    def fit(self, scores, labels):
        self.classes_ = np.array([0, 1])
        return self

    def predict(self, scores):
        return np.asarray(scores)[:, 0]


@torch.no_grad()
def one_threshold(model, fitting, test, floor):
    """The one cut for everyone with the smallest gap above the floor."""
    targets = Targets.of(fitting[2], fitting[1], 2)
    return model(test[0]).numpy() > best_threshold(model(fitting[0]).numpy(), targets, Criteria(), floor)


@torch.no_grad()
def threshold_optimizer(model, fitting, test, metric, favorable, objective, seed):
    """fairlearn's randomised thresholds for each group. Rows outside the groups keep their decisions."""
    constraints = {"equal_opportunity": f"{'true' if favorable else 'false'}_positive_rate_parity"}.get(metric, metric)
    scores, labels, groups = model(fitting[0]).double().numpy()[:, None], fitting[1].numpy(), fitting[2].numpy()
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


def oxonfair_blind(model, training, fitting, test, floor):
    """OxonFair's deep variant: a second head guesses the group from the last hidden layer, so inference needs none."""
    with torch.no_grad():
        hidden = [model.network[:-1](rows[0]) for rows in (training, fitting, test)]
        hidden = [nn.functional.pad(each, (0, 1), value=1).double() for each in hidden]
        known = training[2] >= 0
        # OxonFair asks for a head trained with a squared loss, which has a closed form.
        head = torch.linalg.lstsq(hidden[0][known], training[2][known, None].double(), driver="gelsd").solution
        outputs = [
            torch.cat([model(rows[0])[:, None], each @ head], dim=1).numpy()
            for rows, each in zip((fitting, test), hidden[1:], strict=True)
        ]
    # Rows outside the two groups form a third, so that the floor is on everyone's F1, as NeuFair's is.
    labels, groups = fitting[1].numpy(), fitting[2].numpy() % 3
    predictor = oxonfair.DeepFairPredictor(labels, outputs[0], groups)
    gap = MaxGroupMetrics(
        *(_FirstTwoGroups(rate.func, rate.name, False) for rate in (true_pos_rate, true_neg_rate)), "equalized odds"
    )
    original = f1(labels, outputs[0][:, 0] > 0, groups)
    predictor.fit(equalized_odds_max if groups.max() < 2 else gap, f1, floor * float(np.squeeze(original)))
    return np.asarray(predictor.predict(outputs[1]))


class _FirstTwoGroups(BaseGroupMetric):
    """The difference in a rate between groups 0 and 1."""

    def __call__(self, *arguments):
        rates = self.func(*self.build_array(arguments))
        return np.abs(rates[..., 0] - rates[..., 1])
