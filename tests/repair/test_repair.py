"""What holds for every search."""

import random

import numpy as np
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_neufair as nf

from support import batches, biased_model, decisions, has_hooks, oracle, population, python, same_weights, weights

ROWS, UNSEEN = population(2000, seed=1), population(3000, seed=2)
SEARCHES = [
    nf.GuidedAnnealing(steps=80),
    nf.Rescaling(steps=60),
    nf.SimulatedAnnealing(steps=2000),
    nf.RandomWalk(steps=2000),
    nf.SingleNeuron(),
    nf.Exhaustive(max_dropped=2),
    nf.WeightTuning(steps=60),
]
each_search = pytest.mark.parametrize("search", SEARCHES, ids=lambda search: search.name)
QUICK = SEARCHES[2]


@each_search
def test_figures_are_those_of_the_folded_model_and_undo_is_exact(search):
    model, original = biased_model(), biased_model()
    result = nf.repair_model(model, batches(ROWS), search=search, holdout=batches(UNSEEN))
    assert result.repaired
    assert result.reason is None
    for figures, network, rows in [
        (result.before, original, ROWS),
        (result.after, model, ROWS),
        (result.holdout.before, original, UNSEEN),
        (result.holdout.after, model, UNSEEN),
    ]:
        assert (figures.gap, figures.f1) == pytest.approx(oracle(network, rows))
    assert result.after.gap < result.before.gap
    assert result.after.f1 >= 0.98 * result.before.f1
    assert result.holdout.changed == (decisions(model, UNSEEN[0]) != decisions(original, UNSEEN[0])).sum()
    assert not has_hooks(model)
    with result.mask.hooked(original):
        assert torch.allclose(original(ROWS[0]), model(ROWS[0]), atol=1e-4)
    result.mask.undo(model)
    assert same_weights(model, original)
    assert same_weights(original, biased_model())


@each_search
def test_one_seed_gives_one_mask_whatever_is_held_out(search):
    first = nf.repair_model(biased_model(), batches(ROWS), search=search, seed=3)
    torch.manual_seed(99)
    second = nf.repair_model(biased_model(), batches(ROWS), search=search, seed=3, holdout=batches(UNSEEN))
    assert first.repaired
    assert first.mask == second.mask


@each_search
def test_other_metrics_and_scores_over_four_groups(search):
    rows, model = population(3000, seed=1, groups=4), biased_model(groups=4)
    result = nf.repair_model(model, batches(rows), search=search, metric="demographic_parity", hold="accuracy")
    decided = decisions(model, rows[0])
    expected = demographic_parity_difference(rows[1].numpy(), decided, sensitive_features=rows[2].numpy())
    assert result.before.gap > result.after.gap == pytest.approx(expected)
    assert accuracy_score(rows[1], decided) >= 0.98 * result.before.accuracy


def test_balanced_accuracy_can_be_held():
    model = biased_model()
    result = nf.repair_model(model, batches(ROWS), search=nf.GuidedAnnealing(t=0.995), hold="balanced_accuracy")
    assert result.repaired
    assert balanced_accuracy_score(ROWS[1], decisions(model, ROWS[0])) >= 0.995 * result.before.balanced_accuracy


@pytest.mark.parametrize("kind", [nf.SimulatedAnnealing, nf.RandomWalk, nf.GuidedAnnealing])
def test_the_floor_holds_without_a_penalty(kind):
    model = biased_model()
    result = nf.repair_model(model, batches(ROWS), search=kind(p=0, t=0.99, steps=300))
    assert result.repaired
    assert oracle(model, ROWS)[1] >= 0.99 * result.before.f1


def test_when_no_mask_is_better_the_model_is_left_alone_and_the_user_is_told(caplog):
    model = biased_model()
    result = nf.repair_model(model, batches(ROWS), search=nf.RandomWalk(min_dropped=38, max_dropped=40, t=1, steps=50))
    assert not result.repaired
    assert "lower t" in result.reason
    assert result.reason in caplog.text
    assert result.after == result.before
    assert result.mask.dropped == {}
    assert same_weights(model, biased_model())


def test_modes_gradients_and_random_generators_are_left_as_they_were():
    model = biased_model().train()
    model[1].eval()
    model[0].weight.requires_grad_(False)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    assert nf.repair_model(model, DataLoader(TensorDataset(*ROWS), 200, shuffle=True), search=SEARCHES[0]).repaired
    assert [model.training, model[1].training, model[2].training] == [True, False, True]
    assert [model[0].weight.requires_grad, model[2].weight.requires_grad] == [False, True]
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_default_search_works_where_gradients_are_off(mode):
    model = biased_model()
    with mode():
        assert nf.repair_model(model, batches(population(2000, seed=1)), search=SEARCHES[0]).repaired


def test_an_interruption_at_any_point_leaves_the_weights_as_they_were():
    calls = []

    def step(model, batch):
        calls.append(None)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return model(batch[0]), batch[1], batch[2]

    interrupt_at, options = 0, {"step": step, "search": nf.SingleNeuron(), "holdout": [UNSEEN]}
    assert nf.repair_model(biased_model(), [ROWS], **options).repaired
    for interrupt_at in range(1, len(calls) + 1):
        calls.clear()
        model = biased_model()
        with pytest.raises(KeyboardInterrupt):
            nf.repair_model(model, [ROWS], **options)
        assert same_weights(model, biased_model()), interrupt_at
        assert not has_hooks(model)


def test_a_time_limit_ends_a_search_without_a_step_budget():
    result = nf.repair_model(biased_model(), batches(ROWS), search=nf.RandomWalk(time_limit=0.05))
    assert 0 < result.steps < 100_000


def test_batch_size_and_the_memory_budget_do_not_change_the_mask():
    search = nf.SimulatedAnnealing(steps=150)
    expected = nf.repair_model(biased_model(), [ROWS], search=search).mask
    assert expected.num_dropped
    assert nf.repair_model(biased_model(), batches(ROWS, 37), search=search).mask == expected
    assert nf.repair_model(biased_model(), iter(batches(ROWS, 700)), search=search, memory_gb=0).mask == expected


def test_the_default_search_works_within_no_memory_at_all():
    result = nf.repair_model(biased_model(), iter(batches(ROWS, 700)), search=SEARCHES[0], memory_gb=0)
    assert result.after.gap < result.before.gap / 2


def test_an_endless_stream_is_capped_aloud(monkeypatch):
    monkeypatch.setattr("lightning_neufair.inference.batches.STREAM_ROWS", 3000)
    result = nf.repair_model(biased_model(), (population(500, seed) for seed in range(10**9)), search=QUICK)
    assert result.searched.rows == 3000
    assert "first 6 batches" in result.notes[0]


@pytest.mark.parametrize(
    ("convert", "expected"),
    [
        (lambda group: [["f", "m"][each] for each in group], ["f", "m"]),
        (lambda group: np.array(["f", "m"])[group.numpy()], ["f", "m"]),
        (lambda group: group.bool(), [False, True]),
        (lambda group: group[:, None] * 7.0 - 3, [-3, 4]),
        (lambda group: torch.stack([group, group * 0], dim=1), [(0, 0), (1, 0)]),
        (lambda group: (group, ["x"] * len(group)), [(0, "x"), (1, "x")]),
    ],
)
def test_groups_of_any_type(convert, expected):
    data = [(x, y, convert(group)) for x, y, group in batches(ROWS)]
    result = nf.repair_model(biased_model(), data, search=nf.SingleNeuron())
    assert list(result.before.rates) == expected
    assert result.before.gap == pytest.approx(oracle(biased_model(), ROWS)[0])


def test_rows_outside_the_compared_groups_count_toward_f1_only():
    rows, model = population(2000, seed=1, groups=3), biased_model()
    result = nf.repair_model(model, batches(rows), groups=[2, 0], search=QUICK)
    assert result.repaired
    compared = tuple(column[rows[2] != 1] for column in rows)
    assert result.after.gap == pytest.approx(oracle(model, compared)[0])
    assert result.after.f1 == pytest.approx(oracle(model, rows)[1])


@pytest.mark.parametrize("search", SEARCHES[:3], ids=lambda search: search.name)
def test_probabilities_and_another_threshold(search):
    model = nn.Sequential(*biased_model(), nn.Sigmoid())
    with pytest.raises(ValueError, match="scores='probabilities'"):
        nf.repair_model(model, batches(ROWS))
    result = nf.repair_model(model, batches(ROWS), search=search, scores="probabilities", threshold=0.3)
    assert result.repaired
    assert result.after.f1 == pytest.approx(oracle(lambda x: model(x) - 0.3, ROWS)[1])


def test_a_step_may_consume_its_batch():
    def step(model, batch):
        return {"logits": model(batch.pop("x").mul_(2))}, batch.pop("y"), batch.pop("group")

    data = [{"x": x / 2, "y": y, "group": group} for x, y, group in batches(ROWS)]
    expected = nf.repair_model(biased_model(), batches(ROWS), search=QUICK).mask
    assert expected.num_dropped
    assert nf.repair_model(biased_model(), data, step, QUICK).mask == expected


def with_nan(x):
    return x.index_fill(0, torch.tensor([5]), torch.nan)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no batches"),
        (ROWS[0], {}, "iterable of batches"),
        ([ROWS[:2]], {}, "neufair_step"),
        ([{"x": ROWS[0]}], {}, "neufair_step"),
        ([(ROWS[0], 2 * ROWS[1], ROWS[2])], {}, "0 or 1.*0, 2"),
        ([(ROWS[0], ["yes"] * 2000, ROWS[2])], {}, "Labels must be"),
        ([(ROWS[0], ROWS[1] * 0, ROWS[2])], {}, "same label"),
        ([(ROWS[0], ROWS[1][:5], ROWS[2])], {}, "one label"),
        ([(ROWS[0], ROWS[1], ROWS[2] * 0)], {}, "two groups"),
        ([(ROWS[0], ROWS[1], ROWS[1])], {}, "No two groups"),
        ([(ROWS[0], ROWS[1], ROWS[0][:, 0])], {}, "into bands"),
        ([(ROWS[0], ROWS[1], with_nan(ROWS[2].float()))], {}, "missing"),
        ([(ROWS[0], ROWS[1], [None, *"ab" * 999, "a"])], {}, "missing"),
        ([(ROWS[0], ROWS[1], [np.nan, *"ab" * 999, "a"])], {}, "missing"),
        ([(with_nan(ROWS[0]), ROWS[1], ROWS[2])], {}, "NaN"),
        ([ROWS], {"groups": [0, 5]}, "5, which no row has"),
        ([ROWS], {"groups": ["0", "1"]}, "No row is in the groups"),
        ([ROWS], {"groups": [0]}, "two or more"),
        ([ROWS], {"metric": "odds"}, "equalized_odds"),
        ([ROWS], {"search": "sa"}, "search object"),
        ([ROWS], {"layers": "head"}, "candidates are '2', '4'"),
        ([ROWS], {"scores": "probabilities"}, "outside 0 to 1"),
        ([ROWS], {"step": lambda model, batch: model(batch[0])}, "must return"),
        ([ROWS], {"step": lambda model, batch: (model(batch[0])[..., None], *batch[1:])}, "flatten"),
        ([ROWS], {"step": lambda model, batch: (model(batch[0]).clamp(0, 1), *batch[1:])}, "look like probabilities"),
        ([ROWS], {"holdout": [ROWS[:2]]}, "neufair_step"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(data, options, message):
    model = biased_model()
    before = weights(model)
    with pytest.raises((ValueError, TypeError), match=message):
        nf.repair_model(model, data, **options)
    assert same_weights(model, before)


@pytest.mark.parametrize(
    "options",
    [{"t": 0}, {"t": 98}, {"p": -1}, {"p": "3"}, {"steps": 0}, {"steps": 1.5}, {"min_dropped": 5, "max_dropped": 2}],
)
def test_bad_search_settings_are_refused_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        nf.SimulatedAnnealing(**options)


def test_the_searched_rows_cannot_pass_for_held_out_ones():
    result = nf.repair_model(biased_model(), batches(ROWS), search=QUICK, holdout=batches(ROWS, 99))
    assert result.holdout.intervals["gap"].after is None
    assert "also searched" in str(result)
    assert "held" not in result.to_dict()["verdict"].split("Searched")[0]


def test_imports_stay_light():
    heavy = "{'hydra', 'pandas', 'duckdb', 'jinja2', 'numba', 'sklearn', 'matplotlib'}"
    loaded = f"import sys; print(sorted({heavy} & set(sys.modules)))"
    ours = python("-c", f"import lightning_neufair as nf; nf.NeuFairRepair(); {loaded}").stdout
    assert ours == python("-c", f"import lightning; {loaded}").stdout
    assert python("-c", f"import lightning_neufair as nf; nf.repair_model; {loaded}").stdout.strip() == "[]"


def test_repairs_do_not_stack():
    model = biased_model()
    first = nf.repair_model(model, batches(ROWS), search=QUICK)
    with pytest.raises(ValueError):
        nf.repair_model(model, [])
    assert first.mask.is_applied(model)
    second = nf.repair_model(model, batches(ROWS), search=QUICK, seed=1)
    assert first.repaired and second.repaired
    assert second.before == first.before
    copied = biased_model()
    copied.load_state_dict(model.state_dict())
    assert "already dropped" in nf.repair_model(copied, batches(ROWS), search=nf.SingleNeuron()).notes[0]
    second.mask.undo(model)
    assert same_weights(model, biased_model())


def test_a_dataset_in_place_of_a_loader_is_named_as_the_cause():
    with pytest.raises(TypeError, match="Wrap a Dataset in a DataLoader"):
        nf.repair_model(biased_model(), TensorDataset(*ROWS))


@pytest.mark.parametrize(
    ("keywords", "remedy"), [({"t": 0.99}, r"search=GuidedAnnealing\(t=...\)"), ({"metrik": ""}, "mean 'metric'")]
)
def test_an_unknown_keyword_gets_its_remedy(keywords, remedy):
    with pytest.raises(TypeError, match=remedy):
        nf.NeuFairRepair(**keywords)
