import pytest
import torch
from torch import nn

import lightning_neufair as nf
from lightning_neufair.inference.modes import differentiating, evaluating
from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.gradient.state import SearchState

from problems import problem_of
from support import batches, biased_model, decisions, mlp, oracle, population, same_weights, train, weights

ROWS, EVERYONE = population(4000, seed=1), population(40_000, seed=2)
guarded = pytest.mark.parametrize("kind", [nf.GuidedAnnealing, nf.Rescaling, nf.WeightTuning])


@guarded
def test_the_true_gap_falls_by_half(kind):
    model = biased_model()
    gap, f1 = oracle(model, EVERYONE)
    result = nf.repair_model(model, batches(ROWS), search=kind())
    new_gap, new_f1 = oracle(model, EVERYONE)
    assert new_gap < gap / 2
    assert new_f1 > 0.97 * f1
    scales = torch.cat(list(result.mask.scales.values()))
    assert bool(((scales == 0) | (scales == 1)).all()) == (kind is not nf.Rescaling)
    assert 0 <= scales.min() <= scales.max() <= 4


def test_the_true_gap_over_four_intersecting_groups_falls_by_half():
    def step(model, batch):
        return model(batch[0]), batch[1], (batch[2] // 2, batch[2] % 2)

    model, everyone = biased_model(groups=4), population(60_000, seed=2, groups=4)
    gap = oracle(model, everyone)[0]
    result = nf.repair_model(model, batches(population(10_000, seed=1, groups=4)), step)
    assert list(result.after.rates) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert oracle(model, everyone)[0] < gap / 2


@guarded
def test_a_fair_model_is_left_alone_unless_the_guard_is_off(kind):
    def fair_rows(seed):
        x, y, _ = population(1000, seed)
        return [(x, y, torch.randint(2, (1000,), generator=torch.Generator().manual_seed(seed + 500)))]

    results = [nf.repair_model(biased_model(), fair_rows(seed), search=kind(steps=20)) for seed in range(40)]
    assert sum(result.repaired for result in results) <= 5
    seed = next(seed for seed, result in enumerate(results) if not result.repaired and result.before.gap > 0.04)
    assert "sampling noise" in results[seed].reason
    assert nf.repair_model(biased_model(), fair_rows(seed), search=kind(guard=False)).repaired


@guarded
def test_the_floor_is_on_all_the_searched_rows_even_when_they_are_sampled(kind):
    model, extra = biased_model(), population(30_000, seed=3)
    together = tuple(map(torch.cat, zip(ROWS, extra, strict=True)))
    gap, f1 = oracle(model, together)
    result = nf.repair_model(model, batches(ROWS), search=kind(t=0.995), extra_data=batches(extra, 2000))
    new_gap, new_f1 = oracle(model, together)
    assert (result.provenance["searched_rows"], result.searched.rows) == (34_000, 4000)
    assert new_gap < gap
    assert new_f1 >= 0.995 * f1


def test_memorised_training_rows_do_not_change_the_repair():
    seen = population(600, seed=100, bias=2)
    model = train(mlp(64, 64), seen, steps=400)
    assert oracle(model, seen)[1] > 0.99
    data = batches(population(2000, seed=1, bias=2))
    alone = nf.repair_model(model, data)
    alone.mask.undo(model)
    helped = nf.repair_model(model, data, extra_data=batches(seen))
    assert alone.repaired
    assert helped.mask == alone.mask
    assert "memorised" in helped.notes[0]


def test_a_cell_of_five_rows_is_not_chased():
    x, y, group = (column.clone() for column in ROWS)
    with torch.no_grad():
        missed = ((biased_model()(x).flatten() < -1) & (y == 1)).nonzero().flatten()[:5]
    group[missed] = 2
    model = biased_model()
    result = nf.repair_model(model, [(x, y, group)])
    assert result.repaired
    assert oracle(model, EVERYONE)[0] < oracle(biased_model(), EVERYONE)[0] / 2
    assert oracle(model, EVERYONE)[1] > 0.975 * oracle(biased_model(), EVERYONE)[1]


@pytest.mark.parametrize(("fewest", "most"), [(0, 1), (0, 3), (4, 4), (20, None)])
def test_bounds_apply_when_the_user_sets_them(fewest, most):
    result = nf.repair_model(
        biased_model(), batches(ROWS), search=nf.GuidedAnnealing(min_dropped=fewest, max_dropped=most)
    )
    assert result.repaired
    assert fewest <= result.mask.num_dropped <= (most or 40)


@pytest.mark.parametrize("steps", [1, 2, 7, 50])
@guarded
def test_the_step_budget_is_kept(kind, steps):
    assert 0 < nf.repair_model(biased_model(), batches(ROWS), search=kind(steps=steps)).steps <= steps


class ThroughNumpy(nn.Module):
    def forward(self, logits):
        return torch.from_numpy(logits.detach().numpy() * 1.0)


class Rounded(nn.Module):
    def forward(self, logits):
        return logits.round() + 0.1


@pytest.mark.parametrize("ending", [ThroughNumpy, Rounded])
def test_a_model_without_gradients_is_pointed_to_annealing(ending):
    model = nn.Sequential(*biased_model(), ending())
    with pytest.raises(ValueError, match="search=sa"):
        nf.repair_model(model, batches(ROWS))
    assert same_weights(model, biased_model())
    assert nf.repair_model(model, [ROWS], search=nf.SimulatedAnnealing(steps=200)).repaired


def test_groups_of_one_row_do_not_block_the_repair():
    x, y, group = (column.clone() for column in ROWS)
    with torch.no_grad():
        logits = biased_model()(x).flatten().masked_fill(y == 0, 0)
    group[logits.argmin()], group[logits.argmax()] = 2, 3
    result = nf.repair_model(model := biased_model(), [(x, y, group)])
    assert oracle(model, EVERYONE)[0] < oracle(biased_model(), EVERYONE)[0] / 2
    assert "too few rows (under 20)" in " ".join(result.to_dict()["cautions"])


def test_very_many_rows_are_repaired_from_a_sample_with_the_floor_on_all():
    model, rows = biased_model(), population(200_000, seed=4)
    result = nf.repair_model(model, batches(rows, 4000), search=nf.GuidedAnnealing(t=0.99))
    (gap, f1), (new_gap, new_f1) = oracle(biased_model(), rows), oracle(model, rows)
    assert new_gap == pytest.approx(result.after.gap)
    assert new_gap < gap / 2
    assert new_f1 >= 0.99 * f1


@pytest.mark.parametrize("metric", ["equalized_odds", "equal_opportunity"])
def test_a_gap_in_a_cell_too_small_to_search_by_is_not_called_noise(metric):
    x, y, _ = ROWS
    denied, group = torch.from_numpy(decisions(biased_model(), x)) == 0, torch.zeros_like(y)
    group[(denied & (y == 1)).nonzero()[:19]] = group[(y == 0).nonzero()[:200]] = 1
    result = nf.repair_model(biased_model(), [(x, y, group)], metric=metric)
    assert not result.repaired
    assert "may be real" in result.reason
    assert "within sampling noise" not in result.reason


def test_torchs_defaults_are_honoured_or_refused():
    model, (x, y, group) = biased_model().double(), EVERYONE
    data = [(x.double(), y, group)]
    torch.set_default_dtype(torch.float64)
    try:
        assert nf.repair_model(model, data, search=nf.GuidedAnnealing(steps=40)).repaired
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"), pytest.raises(ValueError, match="default device"):
        nf.repair_model(model, data)


@pytest.mark.parametrize("through_hooks", [False, True])
def test_the_sample_estimates_the_loss_on_all_rows(through_hooks):
    problem = problem_of(model := biased_model(), EVERYONE, 1000, memory_gb=0 if through_hooks else 2)
    edit = Edit(problem.evaluator.unmasked().index_fill(0, torch.tensor([1, 5, 30]), 0))
    with evaluating(model), differentiating(model):
        state = SearchState(problem, nf.GuidedAnnealing(p=0))
        original = state.loss(0)
        estimate = float(state.objective.loss(state.estimate(state.evaluator.margins(edit)[None]), torch.zeros_like))
        state.examine(edit)
    assert len(state.rows.weights) < 15_000
    assert abs(estimate - state.loss(0)) < 0.006 < abs(original - state.loss(0))


@guarded
def test_the_same_people_change_whatever_the_seed(kind):
    one, other = (nf.repair_model(biased_model(), batches(ROWS), search=kind(steps=36), seed=seed) for seed in (0, 1))
    assert one.repaired
    assert one.mask == other.mask


def test_a_wide_layer_is_searched_through_a_shortlist():
    model = biased_model((700,))
    gap = oracle(model, EVERYONE)[0]
    nf.repair_model(model, batches(ROWS))
    assert oracle(model, EVERYONE)[0] < gap / 2


def test_a_linear_model_is_pointed_to_tuning_which_repairs_it():
    model = train(mlp(), population(3000, seed=100), steps=200)
    (gap, f1), original = oracle(model, EVERYONE), weights(model)
    with pytest.raises(ValueError, match="WeightTuning"):
        nf.repair_model(model, batches(ROWS))
    result = nf.repair_model(model, batches(ROWS), search=nf.WeightTuning())
    assert oracle(model, EVERYONE)[0] < gap / 2
    assert oracle(model, EVERYONE)[1] > 0.975 * f1
    assert "tuned the weights of 1 layer" in str(result)
    result.mask.save("tuned.mask")
    nf.NeuronMask.load("tuned.mask").undo(model)
    assert same_weights(model, original)


@pytest.mark.parametrize("kind", [nf.Rescaling, nf.WeightTuning])
def test_a_descent_that_ends_past_a_floor_retreats_to_an_answer(kind):
    """Without a penalty, nothing keeps it inside."""
    result = nf.repair_model(
        biased_model(bias=3.0), [population(4000, 1, bias=3.0)], search=kind(p=0, steps=16, t=0.99)
    )
    assert result.repaired and all(result.searched.floors_held(0.99).values())
