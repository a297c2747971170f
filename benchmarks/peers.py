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
        margins = [model(rows[0]) for rows in (fitting, test)]
    return oxonfair_margins(margins, hidden[1:], *fitting[1:], floor=floor, head_rows=(hidden[0], training[2]))


def oxonfair_margins(margins, hidden, labels, groups, metric="equalized_odds", floor=0.98, head_rows=None):
    """The same from the margins and the last hidden layer of the fitting and the test rows."""

    def with_ones(values):
        return nn.functional.pad(values, (0, 1), value=1).double()

    features, known = head_rows or (hidden[0], groups)
    # OxonFair asks for a head trained with a squared loss, which has a closed form.
    head = torch.linalg.lstsq(
        with_ones(features[known >= 0]), known[known >= 0, None].double(), driver="gelsd"
    ).solution
    fitting, test = (
        torch.cat([own[:, None], with_ones(each) @ head], dim=1).numpy()
        for own, each in zip(margins, hidden, strict=True)
    )
    # Rows outside the two groups form a third, so that the floor is on everyone's F1, as NeuFair's is.
    labels, groups = labels.numpy(), groups.numpy() % 3
    predictor = oxonfair.DeepFairPredictor(labels, fitting, groups)
    rates = [_FirstTwoGroups(rate.func, rate.name, False) for rate in (true_pos_rate, true_neg_rate)]
    gap = equalized_odds_max if groups.max() < 2 else MaxGroupMetrics(*rates, "equalized odds")
    original = f1(labels, fitting[:, 0] > 0, groups)
    predictor.fit(gap if metric == "equalized_odds" else rates[1], f1, floor * float(np.squeeze(original)))
    return np.asarray(predictor.predict(test))


class _FirstTwoGroups(BaseGroupMetric):
    """The difference in a rate between groups 0 and 1."""

    def __call__(self, *arguments):
        rates = self.func(*self.build_array(arguments))
        return np.abs(rates[..., 0] - rates[..., 1])
