import fairlearn.metrics as fairlearn
import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics as sklearn
from sklearn.calibration import calibration_curve

import lightning_neufair as nf
from lightning_neufair.inference.tasks.binary import BinaryTask
from lightning_neufair.metrics import noise
from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.counts import Counts, Targets
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import METRICS
from lightning_neufair.metrics.model_metrics import Metrics
from lightning_neufair.metrics.scores import best_threshold, score_quality
from lightning_neufair.metrics.soft_counts import SoftCounter

ORACLES = {
    "equalized_odds": fairlearn.equalized_odds_difference,
    "equal_opportunity": fairlearn.equal_opportunity_difference,
    "demographic_parity": fairlearn.demographic_parity_difference,
}


def random_rows(seed, groups, rows=900):
    rng = np.random.default_rng(seed)
    group, labels = rng.integers(groups, size=rows), rng.integers(2, size=rows)
    return (rng.random(rows) < rng.random((groups, 2))[group, labels]).astype(int), labels, group


def figures(decided, labels, group, groups, metric="equalized_odds", favorable=1):
    counts = Targets.of(group, labels, groups).count(decided)
    return Metrics(counts, Axes([list(range(groups))]), Criteria(METRICS[metric], favorable))


@pytest.mark.parametrize("groups", range(2, 11))
def test_figures_agree_with_fairlearn_and_scikit_learn(groups):
    decided, labels, group = random_rows(groups, groups)
    found = figures(decided, labels, group, groups)
    for metric, oracle in ORACLES.items():
        assert found.gaps[metric] == pytest.approx(oracle(labels, decided, sensitive_features=group))
    assert found.f1 == pytest.approx(sklearn.f1_score(labels, decided))
    assert found.accuracy == pytest.approx(sklearn.accuracy_score(labels, decided))
    assert found.balanced_accuracy == pytest.approx(sklearn.balanced_accuracy_score(labels, decided))
    ratio = fairlearn.demographic_parity_ratio(labels, decided, sensitive_features=group)
    assert found.impact_ratio == pytest.approx(ratio)


def test_equal_opportunity_and_the_ratio_follow_the_favourable_label():
    decided, labels, group = random_rows(0, 3)
    found = figures(decided, labels, group, 3, metric="equal_opportunity", favorable=0)
    flipped = {"y_true": 1 - labels, "y_pred": 1 - decided, "sensitive_features": group}
    assert found.gap == pytest.approx(fairlearn.equal_opportunity_difference(**flipped))
    assert found.impact_ratio == pytest.approx(fairlearn.demographic_parity_ratio(**flipped))


def test_a_rate_over_no_rows_is_undefined_and_left_out():
    labels, group = np.repeat([0, 1, 0, 0], 20), np.repeat([0, 0, 1, 1], 20)
    found = figures(labels, labels, group, 2)
    assert found.gap == 0
    assert np.isnan([found.rates[1].tpr, found.tpr_gap]).all()
    assert found.rates[1].positives == 0


def test_opposite_gaps_do_not_cancel():
    counts = np.array([[[8, 2], [4, 6]], [[6, 4], [6, 4]], [[0, 0], [0, 0]]])
    found = Metrics(Counts(counts[None, None, None]), Axes([[0, 1]]), Criteria())
    assert (found.gap, found.tpr_gap, found.fpr_gap) == pytest.approx((0.2, 0.2, 0.2))


@pytest.mark.parametrize("metric", ORACLES)
@pytest.mark.parametrize("groups", [2, 5, 10])
def test_fairness_gap_does_not_depend_on_batches(metric, groups):
    columns = random_rows(groups, groups)
    expected = ORACLES[metric](columns[1], columns[0], sensitive_features=columns[2])
    for order, size in [(np.argsort(-columns[2]), 7), (np.random.default_rng(0).permutation(900), 128)]:
        gap = nf.FairnessGap(metric=metric, num_groups=groups)
        for batch in zip(*(torch.tensor(column[order]).split(size) for column in columns), strict=True):
            gap(*batch)
        assert float(gap.compute()) == pytest.approx(expected)


def test_fairness_gap_never_guesses_the_kind_of_scores():
    scores, labels, group = torch.tensor([0.2, 0.3, 0.9, 0.1]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1])
    with pytest.raises(ValueError, match="scores='logits'"):
        nf.FairnessGap().update(scores, labels, group)
    assert nf.FairnessGap(scores="logits")(scores, labels, group) == 0
    assert nf.FairnessGap(scores="probabilities")(scores, labels, group) == 1


def test_auc_and_calibration_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=2000).round(1) + 0.01
    labels = (rng.random(2000) < expit(2 * logits)).astype(int)
    quality = score_quality(BinaryTask(), torch.tensor(logits)[:, None], Targets.of(labels, labels, 2))
    assert quality.auc == pytest.approx(sklearn.roc_auc_score(labels, logits))
    observed, predicted = calibration_curve(labels, expit(logits), n_bins=10)
    assert np.allclose(quality.calibration_curve, np.stack([predicted, observed], axis=1))


def test_the_threshold_baseline_is_the_best_threshold_that_keeps_the_floor():
    rng = np.random.default_rng(0)
    labels, group = rng.integers(2, size=(2, 400))
    margins = (2 * labels - 1 + 0.7 * group + rng.normal(size=400)).round(1)
    floor = 0.95 * sklearn.f1_score(labels, margins > 0)

    def gap(cut):
        return figures((margins > cut).astype(int), labels, group, 2).gap

    best = min(gap(cut) for cut in np.unique(margins) if sklearn.f1_score(labels, margins > cut) >= floor)
    assert gap(best_threshold(margins, Targets.of(group, labels, 2), Criteria(hold=("f1",)), 0.95)) == pytest.approx(
        best
    )


def test_the_noise_floor_is_the_mean_gap_with_groups_shuffled_within_labels():
    decided, labels, group = random_rows(1, 3, rows=400)
    rng, gaps = np.random.default_rng(0), []
    for _ in range(600):
        shuffled = group.copy()
        for label in (0, 1):
            shuffled[labels == label] = rng.permutation(group[labels == label])
        gaps.append(figures(decided, labels, shuffled, 3).gap)
    counts = figures(decided, labels, group, 3).counts
    assert noise.noise_floor(Criteria().rates(counts), "binary") == pytest.approx(np.mean(gaps), rel=0.06)


def test_the_joint_test_rejects_a_fair_model_one_time_in_twenty():
    rng, sizes = np.random.default_rng(0), np.array([[400, 60], [90, 30], [200, 200], [0, 0]])
    rejected = []
    for _ in range(400):
        selected = rng.binomial(sizes, [0.15, 0.7])
        counts = Counts(np.stack([sizes - selected, selected], axis=2)[None, None, None])
        rejected.append(noise.p_value(Criteria().rates(counts), "binary") <= 0.05)
    assert 0.02 <= np.mean(rejected) <= 0.08


@pytest.mark.parametrize(("outputs", "classes", "rows"), [(1, 2, 500), (3, 2, 500), (1, 5, 90_000), (1, 30, 500)])
def test_soft_counts_of_whole_shares_are_the_exact_counts(outputs, classes, rows):
    groups, weights = torch.randint(5, (rows, 2)), torch.randint(4, (rows,)).double()
    labels, decided = torch.randint(classes, (2, rows, outputs))
    expected = np.zeros((outputs, 2, 5, classes, classes))
    for output, attribute in np.ndindex(outputs, 2):
        np.add.at(
            expected[output, attribute], (groups[:, attribute], labels[:, output], decided[:, output]), weights.numpy()
        )
    shares, soft = (torch.nn.functional.one_hot(each).double() for each in (labels, decided))
    assert (Targets(groups.numpy(), labels.numpy(), 4, classes, weights.numpy()).count(decided).sums == expected).all()
    counter = SoftCounter(groups, 5, shares * weights[:, None, None])
    assert (counter.table(soft[None, ..., classes == 2 :])[0].numpy() == expected).all()
