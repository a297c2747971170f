"""What a repair must leave as it was, measured with scikit-learn on rows that were not searched."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import lightning_neufair as nf

from support import INPUTS, batches, biased_model, decisions, logits_of, mlp, oracle, population, same_weights, train

ROWS, EVERYONE = population(6000, seed=1), population(60_000, seed=2)
GRADIENT = [nf.GuidedAnnealing(), nf.Rescaling(steps=80), nf.WeightTuning(steps=80)]
PAPER = [nf.SimulatedAnnealing(steps=3000), nf.RandomWalk(steps=3000), nf.SingleNeuron(), nf.Exhaustive(max_dropped=2)]


def each(searches):
    return pytest.mark.parametrize("search", searches, ids=lambda search: search.name)


@torch.no_grad()
def scores_of(model, rows):
    x, y, _ = rows
    chance = logits_of(model, x).sigmoid().numpy()
    decided, excess = chance > 0.5, np.bincount(np.minimum(chance * 10, 9).astype(int), chance - y.numpy())
    by_decision = ("f1", "accuracy", "balanced_accuracy", "precision", "recall")
    return {name: getattr(metrics, f"{name}_score")(y, decided) for name in by_decision} | {
        "auc": metrics.roc_auc_score(y, chance),
        "selection_rate": decided.mean(),
        "calibration_error": np.abs(excess).sum() / len(y),
    }


@each(GRADIENT)
def test_the_gap_closes_and_little_else_changes_on_new_rows(search):
    model, original = biased_model(), biased_model()
    nf.repair_model(model, batches(ROWS), search=search)
    before, after = scores_of(original, EVERYONE), scores_of(model, EVERYONE)
    assert oracle(model, EVERYONE)[0] < oracle(original, EVERYONE)[0] / 3
    for name in ("f1", "accuracy", "balanced_accuracy", "auc"):
        assert after[name] > 0.98 * before[name], name
    assert after["selection_rate"] == pytest.approx(before["selection_rate"], rel=0.1)
    assert after["calibration_error"] < before["calibration_error"] + 0.015
    assert (decisions(model, EVERYONE[0]) != decisions(original, EVERYONE[0])).mean() < 0.1


def mostly_positive(rows, seed):
    x, _, group = population(rows, seed)
    chance = torch.sigmoid(1.6 * x[:, 0] + x[:, -1] + 2.6)
    return x, torch.bernoulli(chance, generator=torch.Generator().manual_seed(seed + 9)).long(), group


@pytest.mark.parametrize("hold", [None, "accuracy", "recall"])
@each([*GRADIENT, *PAPER[:2]])
def test_no_search_and_no_hold_approves_everyone(search, hold):
    model, rows = train(mlp(16, 16), mostly_positive(4000, 5), steps=100), mostly_positive(5000, 6)
    skill = scores_of(model, rows)["balanced_accuracy"] - 0.5
    nf.repair_model(model, batches(rows), search=search, hold=hold)
    assert scores_of(model, rows)["balanced_accuracy"] - 0.5 > 0.66 * skill > 0.01


@each([GRADIENT[0], PAPER[0]])
def test_a_constant_model_is_called_that(search):
    model = biased_model()
    model[-1].bias.data += 100
    result = nf.repair_model(model, batches(ROWS), search=search, holdout=[EVERYONE])
    assert not result.repaired
    assert "constant" in result.reason
    assert "not therefore fair" in result.to_dict()["verdict"]


@pytest.mark.parametrize("hold", [["precision", "recall"], "auc", "selection_rate"], ids=str)
@each([nf.GuidedAnnealing(t=0.99), nf.WeightTuning(t=0.99, steps=64), nf.SimulatedAnnealing(t=0.99, steps=600)])
def test_each_named_score_holds(search, hold):
    model, names = biased_model(), [hold] if isinstance(hold, str) else hold
    result = nf.repair_model(model, batches(ROWS), search=search, hold=hold, holdout=[EVERYONE])
    before, after = scores_of(biased_model(), ROWS), scores_of(model, ROWS)
    assert result.repaired
    assert result.to_dict()["hold"] == names
    for name in names:
        assert getattr(result.after, name) == pytest.approx(after[name])
        assert 0.99 <= after[name] / before[name] <= (1 / 0.99 if name == "selection_rate" else 2)
    assert "held out" in str(result)
    assert "held-out rows" in result.to_html()


def test_an_explicit_hold_replaces_the_default_list():
    def repaired(**options):
        model = biased_model(bias=3.0)
        nf.repair_model(model, batches(rows), metric="demographic_parity", **options)
        return scores_of(model, rows)["accuracy"] / scores_of(biased_model(bias=3.0), rows)["accuracy"]

    rows = population(6000, seed=1, bias=3.0)
    assert repaired(hold="selection_rate") < 0.97 < 0.98 <= repaired()


@pytest.mark.parametrize("options", [{"hold": []}, {"hold": ["f1", "f2"]}, {"target_gap": 3}, {"target_gap": "0.1"}])
def test_bad_goals_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        nf.NeuFairRepair(**options)


def test_a_high_threshold_keeps_its_operating_point():
    model = biased_model()
    with torch.no_grad():
        threshold = float(model(ROWS[0]).sigmoid().quantile(0.9))
        before = (model(EVERYONE[0]).sigmoid() > threshold).numpy().mean()
        assert nf.repair_model(model, batches(ROWS), threshold=threshold).repaired
        assert (model(EVERYONE[0]).sigmoid() > threshold).numpy().mean() == pytest.approx(before, rel=0.15)


@pytest.mark.parametrize(("outputs", "threshold"), [(1, 0.5), (2, 0.5), (1, 0.3)])
@each(PAPER)
def test_the_papers_searches_keep_their_decisions_and_get_a_temperature(search, outputs, threshold):
    model = train(mlp(24, 16, outputs=outputs))
    result = nf.repair_model(model, batches(ROWS), search=search, threshold=threshold)
    assert result.repaired
    with torch.no_grad():
        repaired = logits_of(model, ROWS[0]).sigmoid()
        result.mask.undo(model)
        original = logits_of(model, ROWS[0]).sigmoid()
        for name, scales in result.mask.scales.items():
            model.get_submodule(name).weight *= scales
        dropped_only = logits_of(model, ROWS[0]).sigmoid()
    assert torch.equal(repaired > threshold, dropped_only > threshold)
    loss = nn.functional.binary_cross_entropy
    assert loss(repaired, original) < loss(dropped_only, original)


class Squashed(nn.Module):
    def forward(self, logits):
        return 4 * torch.tanh(logits / 4 + 0.1)


@each([*GRADIENT, nf.SimulatedAnnealing(steps=1500)])
def test_the_search_itself_keeps_the_probabilities_where_the_output_layer_cannot(search):
    model = train(nn.Sequential(*mlp(24, 16), Squashed()))
    before = scores_of(model, EVERYONE)["calibration_error"]
    result = nf.repair_model(model, batches(ROWS), search=search)
    assert result.after.gap < 0.7 * result.before.gap
    assert result.mask.correction is None or bool((result.mask.correction.gains == 1).all())
    assert scores_of(model, EVERYONE)["calibration_error"] < before + 0.02


def test_an_output_layer_without_a_bias_takes_a_temperature():
    model = train(nn.Sequential(nn.Linear(INPUTS, 32), nn.ReLU(), nn.Linear(32, 1, bias=False)))
    result = nf.repair_model(model, batches(ROWS))
    assert result.after.gap < result.before.gap / 2
    assert result.mask.correction.gains.item() != 1


def test_the_correction_leaves_the_output_layers_other_rows_alone():
    model = train(nn.Sequential(*biased_model()[:-1], nn.Linear(16, 2)))
    other = model[-1].weight[0].clone(), model[-1].bias[0].clone()
    result = nf.repair_model(model, batches(ROWS), lambda m, b: (m(b[0])[:, 1], *b[1:]), layers="2")
    assert result.mask.correction.gains[1] != 1
    assert torch.equal(model[-1].weight[0], other[0])
    assert torch.equal(model[-1].bias[0], other[1])


@each([*GRADIENT, PAPER[0]])
def test_a_target_is_reached_on_new_rows_with_less_change(search):
    rows = batches(population(20_000, seed=1), 4000)
    full, partial = (
        nf.repair_model(biased_model(), rows, search=search, target_gap=target, holdout=[EVERYONE])
        for target in (None, 0.07)
    )
    assert full.target_reached is None
    assert partial.target_reached
    assert full.holdout.after.gap < partial.holdout.after.gap <= 0.07 < partial.holdout.before.gap
    assert partial.holdout.changed < full.holdout.changed


def test_a_model_under_its_target_is_left_alone():
    result = nf.repair_model(model := biased_model(), batches(ROWS), target_gap=0.3)
    assert (result.repaired, result.target_reached) == (False, True)
    assert "within the target of 30" in result.reason
    assert same_weights(model, biased_model())


def test_a_target_beyond_the_floors_is_told_how_near_it_came():
    rows = population(6000, seed=1, bias=3.0)
    result = nf.repair_model(biased_model(bias=3.0), batches(rows), metric="demographic_parity", target_gap=0.01)
    assert (result.repaired, result.target_reached) == (True, False)
    assert f"nearest within the floors is {100 * result.after.gap:.1f}" in " ".join(str(result).split())


def test_floors_hold_on_new_rows_when_few_are_searched():
    everyone, options = population(40_000, seed=2, bias=3.0), {"metric": "demographic_parity"}
    results = [
        nf.repair_model(biased_model(bias=3.0), [population(600, seed, bias=3.0)], holdout=[everyone], **options)
        for seed in range(10, 20)
    ]
    assert all(result.repaired for result in results)
    assert np.mean([result.holdout.after.accuracy / result.holdout.before.accuracy for result in results]) > 0.98
