"""The figures of every task, against fairlearn and scikit-learn, and their honesty by simulation."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from fairlearn import metrics as fairlearn
from scipy.special import softmax
from scipy.stats import ks_2samp
from sklearn import metrics as sklearn

import lightning_neufair as nf
from lightning_neufair.metrics import noise
from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.counts import Targets
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import Metric
from lightning_neufair.metrics.intervals import mean_interval
from lightning_neufair.metrics.scores import ScoreQuality

ROWS = 3000
RATES = {
    "equal_opportunity": fairlearn.true_positive_rate,
    "demographic_parity": fairlearn.selection_rate,
    "predictive_parity": sklearn.precision_score,
    "false_positive_rate": fairlearn.false_positive_rate,
}
weighted = pytest.mark.parametrize("weighted", [False, True])


def spread(rate, labels, decided, groups, weights):
    parameters = {} if weights is None else {"sample_weight": weights}
    columns = {"y_true": labels.astype(int), "y_pred": decided.astype(int), "sensitive_features": groups}
    return fairlearn.MetricFrame(metrics=rate, **columns, sample_params=parameters).difference()


def random_rows(seed, width, weighted):
    rng = np.random.default_rng(seed)
    groups = rng.integers(3, size=ROWS)
    logits = rng.normal(size=(ROWS, width)) + 0.3 * rng.normal(size=(3, width))[groups]
    return logits, logits + rng.normal(size=logits.shape), groups, rng.uniform(0.2, 3, ROWS) if weighted else None


@weighted
def test_multiclass(weighted):
    logits, noisy, groups, weights = random_rows(0, 3, weighted)
    labels, decided = noisy.argmax(axis=1), logits.argmax(axis=1)
    found = nf.audit(logits, labels, groups, weights=weights).metrics
    of = partial(spread, groups=groups, weights=weights)
    for name, rate in RATES.items():
        assert found.gaps[name] == pytest.approx(max(of(rate, labels == c, decided == c) for c in range(3)))
    pairs = itertools.product(range(3), repeat=2)
    assert found.gap == pytest.approx(
        max(of(fairlearn.true_positive_rate, labels == a, decided == b) for a, b in pairs)
    )
    for name, score in {"f1": sklearn.f1_score, "precision": sklearn.precision_score}.items():
        assert getattr(found, name) == pytest.approx(score(labels, decided, average="macro", sample_weight=weights))
    assert found.accuracy == pytest.approx(sklearn.accuracy_score(labels, decided, sample_weight=weights))
    area = sklearn.roc_auc_score(labels, softmax(logits, axis=1), multi_class="ovr", sample_weight=weights)
    assert found.auc == pytest.approx(area, abs=1e-5)
    assert nf.audit(decided, labels, groups, weights=weights).gap == found.gap
    assert nf.audit(logits, np.eye(3)[labels], groups, weights=weights, task="multiclass").gap == found.gap
    gap = nf.FairnessGap(num_groups=3, num_classes=3, scores="logits")
    for rows in np.array_split(np.arange(ROWS), 3):
        gap(*(torch.tensor(each[rows]) for each in (logits, labels, groups, weights) if each is not None))
    assert gap.compute() == pytest.approx(found.gap, abs=1e-6)


@weighted
@pytest.mark.parametrize("width", [1, 3])
def test_binary_and_multilabel(width, weighted):
    logits, noisy, groups, weights = random_rows(1, width, weighted)
    labels, decided = noisy > 0, logits > 0
    found = nf.audit(logits, labels, groups, weights=weights).metrics
    for name, rate in RATES.items():
        each = [spread(rate, *pair, groups, weights) for pair in zip(labels.T, decided.T, strict=True)]
        assert found.gaps[name] == pytest.approx(max(each))
    average = "macro" if width > 1 else "binary"
    assert found.f1 == pytest.approx(sklearn.f1_score(labels, decided, average=average, sample_weight=weights))
    assert found.auc == pytest.approx(sklearn.roc_auc_score(labels, logits, sample_weight=weights), abs=1e-5)
    gap = nf.FairnessGap(num_groups=3, num_labels=width)
    columns = (torch.tensor(each) for each in (decided, labels, groups, weights) if each is not None)
    assert gap(*columns) == pytest.approx(found.gap, abs=1e-6)


@weighted
def test_regression(weighted):
    predicted, targets, groups, weights = random_rows(2, 1, weighted)
    predicted, targets, groups = 1e5 + 1e4 * predicted[:, 0], 1e5 + 1e4 * targets[:, 0], groups % 2
    options = {"task": "regression", "metric": "demographic_parity"}
    found = nf.audit(predicted, targets, groups, weights=weights, **options)
    assert found.metrics.mse == pytest.approx(sklearn.mean_squared_error(targets, predicted, sample_weight=weights))
    rate, cuts = fairlearn.selection_rate, found.rows.axes.cuts
    assert found.gap == pytest.approx(
        max(spread(rate, targets > cut, predicted > cut, groups, weights) for cut in cuts)
    )
    assert weighted or found.gap == pytest.approx(
        ks_2samp(*(predicted[groups == g] for g in (0, 1))).statistic, abs=0.015
    )
    columns = (torch.tensor(each) for each in (predicted, targets, groups, weights) if each is not None)
    assert nf.FairnessGap(**options)(*columns) == pytest.approx(found.gap, abs=1e-6)


def test_whole_weights_give_the_gap_of_repeated_rows_and_no_false_precision():
    logits, noisy, groups, _ = random_rows(3, 4, False)
    columns, weights = (logits, noisy.argmax(axis=1), groups), np.arange(ROWS) % 4
    found = nf.audit(*columns, weights=weights)
    assert found.metrics.gaps == pytest.approx(nf.audit(*(each.repeat(weights, 0) for each in columns)).metrics.gaps)
    assert nf.audit(*columns, weights=1000 * weights).intervals["gap"] == pytest.approx(found.intervals["gap"])


def test_attributes_are_judged_apart():
    logits, noisy, groups, _ = random_rows(4, 1, False)
    columns = {"race": groups, "young": logits[:, 0] - noisy[:, 0] > 0.5}
    found = nf.audit(logits, noisy > 0, columns)
    apart = {name: nf.audit(logits, noisy > 0, column).gap for name, column in columns.items()}
    assert (found.metrics.attribute_gaps, found.gap) == (apart, max(apart.values()))
    assert found.rates["young", True].rows == columns["young"].sum()
    gap = nf.FairnessGap(num_groups={"race": 3, "young": 2}, scores="logits")
    tensors = {name: torch.tensor(column) for name, column in columns.items()}
    assert gap(torch.tensor(logits), torch.tensor(noisy > 0), tensors) == pytest.approx(found.gap)
    assert "return them as a dict" in str(nf.audit(logits, noisy > 0, random_rows(0, 5, False)[0] > 0))


def test_a_users_metric_is_its_preset():
    logits, noisy, groups, _ = random_rows(5, 1, False)
    own, preset = (
        nf.audit(logits, noisy > 0, groups, metric=metric)
        for metric in (lambda tp, fp, fn, tn: tp / (tp + fp), "predictive_parity")
    )
    assert own.gap == pytest.approx(preset.gap)
    assert (*own.intervals["gap"], own.noise_floor) == pytest.approx(
        (*preset.intervals["gap"], preset.noise_floor), abs=0.005
    )
    with pytest.raises(TypeError, match="no `if`"):
        nf.audit(logits, noisy > 0, groups, metric=lambda tp, fp, fn, tn: tp if fp else 0)


def test_labels_of_minus_one_and_ignored_labels():
    logits, noisy, groups, _ = random_rows(6, 1, False)
    labels, kept = (noisy[:, 0] > 0).astype(int), np.arange(ROWS) % 3 > 0
    assert nf.audit(logits, 2 * labels - 1, groups).gap == nf.audit(logits, labels, groups).gap
    expected = nf.audit(logits[kept], labels[kept], groups[kept]).gap
    assert nf.audit(logits, np.where(kept, labels, -100), groups).gap == expected
    assert nf.audit(logits, np.where(kept, labels, -1), groups, ignore_index=-1).gap == expected
    with pytest.raises(ValueError, match="ignore_index=-1"):
        nf.audit(logits, np.where(kept, labels, -1), groups)
    with pytest.raises(ValueError, match="one-hot"):
        nf.audit(np.c_[logits, -logits, logits], np.eye(3)[groups], groups)


def simulate(rng, task, rows, shifts):
    """Two models on the same rows. Each group's scores are moved by its share of each model's shift."""
    groups = rng.choice(5, rows, p=[0.4, 0.3, 0.15, 0.1, 0.05])
    truth = rng.normal(size=(rows, {"multiclass": 5, "multilabel": 3}.get(task, 1)))
    scores = truth + 0.7 * rng.normal(size=truth.shape)
    lean = (groups == 1)[:, None] * (np.arange(truth.shape[1]) == 0)
    outputs = truth, scores + shifts[0] * lean, scores + shifts[1] * lean + 0.2 * rng.normal(size=truth.shape)
    if task == "multiclass":
        labels, before, after = (each.argmax(axis=1, keepdims=True) for each in outputs)
    else:
        labels, before, after = (each > (np.linspace(-1.6, 1.6, 19) if task == "regression" else 0) for each in outputs)
    # As in reject inference, the weights go with the score; and one group is oversampled.
    weights = np.where(scores[:, 0] < -0.3, 5.0, 1) * np.where(groups == 2, 0.2, 1) if task == "weighted" else None
    targets = Targets(groups[:, None], labels.astype(int), 5, 5 if task == "multiclass" else 2, weights)
    return targets.count(before), targets.count(after), targets.count(before, torch.tensor(before == after))


def comparison(counts, task, metric):
    criteria = Criteria(Metric.of(metric), None, ("mse",) if task == "regression" else ("f1",), task)
    return Comparison(counts, Axes([list(range(5))]), criteria, (ScoreQuality(),) * 2, held_out=True, repaired=True)


SIMULATED = [(task, "equalized_odds") for task in ("multiclass", "multilabel", "regression", "weighted")]
SIMULATED += [("regression", "demographic_parity"), ("binary", "predictive_parity")]
SIMULATED += [("binary", lambda tp, fp, fn, tn: tn / (tn + fn))]


@pytest.mark.parametrize(("task", "metric"), SIMULATED)
def test_intervals_cover_the_truth_with_five_groups(task, metric):
    rng, covered = np.random.default_rng(0), []
    truth = comparison(simulate(rng, task, 400_000, (0.5, 0.2)), task, metric)
    names = ["gap"] if task == "regression" else ["gap", "f1", "accuracy"]
    for _ in range(60):
        found = comparison(simulate(rng, task, 4000, (0.5, 0.2)), task, metric).intervals
        for name in names:
            before, after = getattr(truth.before, name), getattr(truth.after, name)
            pairs = zip(vars(found[name]).values(), (before, after, after - before), strict=True)
            covered.append([low <= value <= high for (low, high), value in pairs])
    assert np.mean(covered) >= 0.93
    assert np.mean(covered[:: len(names)], axis=0).min() >= 0.93


@pytest.mark.parametrize(("task", "metric"), SIMULATED)
def test_a_fair_model_passes_the_guard_and_shows_the_noise_floor(task, metric):
    rng = np.random.default_rng(0)
    criteria = comparison(None, task, metric).criteria
    fair = [criteria.rates(simulate(rng, task, 4000, (0, 0))[0]) for _ in range(150)]
    assert np.mean([noise.p_value(rates, task) <= 0.05 for rates in fair]) <= 0.1
    floor = np.mean([noise.noise_floor(rates, task) for rates in fair[:4]])
    assert floor == pytest.approx(np.mean([rates.gap for rates in fair]), rel=0.15)
    assert noise.p_value(criteria.rates(simulate(rng, task, 8000, (0.7, 0))[0]), task) < 0.01


def test_the_squared_errors_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    found = [mean_interval(rng.normal(size=200) ** 2, rng.uniform(0.1, 2, 200)) for _ in range(1000)]
    assert np.mean([low <= 1 <= high for low, high in found]) >= 0.93


def test_a_regressions_cuts_follow_the_weights_and_keep_large_whole_numbers():
    predicted, targets, groups, _ = random_rows(7, 1, False)
    predicted, targets, weights = 100 * predicted[:, 0], (100 * targets[:, 0]).astype(int), np.arange(ROWS) % 4
    expected = nf.audit(*(each.repeat(weights) for each in (predicted, targets, groups)), task="regression").metrics
    targets = np.where(weights > 0, targets + 1_700_000_000, 10**15)
    found = nf.audit(
        predicted + 1.7e9, targets, groups, weights=weights, task="regression", metric="demographic_parity"
    )
    assert (found.gap, found.metrics.mse) == pytest.approx(
        (expected.gaps["demographic_parity"], expected.mse), rel=1e-4
    )
    with pytest.raises(ValueError, match="weight of 0"):
        nf.audit(predicted, targets, groups, task="regression", ignore_index=-1)


def test_multiclass_decisions_may_be_one_hot_or_ignored():
    logits, noisy, groups, _ = random_rows(8, 3, False)
    labels, decided = noisy.argmax(axis=1), logits.argmax(axis=1)
    expected = nf.audit(decided, labels, groups).gap
    assert nf.audit(np.eye(3)[decided], labels, groups, task="multiclass").gap == expected
    columns = (torch.tensor(np.append(each, fill)) for each, fill in ((decided, -100), (labels, -100), (groups, 0)))
    assert nf.FairnessGap(num_groups=3, num_classes=3)(*columns) == pytest.approx(expected)
