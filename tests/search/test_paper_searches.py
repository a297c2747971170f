import math
import random
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn

import lightning_neufair as nf
from lightning_neufair.forward.counter import MaskCounter
from lightning_neufair.forward.dense.incremental import IncrementalCounter, fastest_counter
from lightning_neufair.inference.modes import evaluating
from lightning_neufair.search.paper.cost import CostFunction
from lightning_neufair.search.paper.walk import Walk, temperature_for

from problems import problem_of
from support import INPUTS, batches, biased_model, logits_of, mlp, population, train

ROWS = population(1000, seed=1, groups=3)
PAIRS = population(1000, seed=1)


@torch.no_grad()
def hooked_logits(model, masked_layers, dropped, x):
    """The oracle: plain hooks that zero the consumers' inputs."""
    keep = torch.ones(sum(masked_layer.units for masked_layer in masked_layers)).index_fill(
        0, torch.tensor(list(dropped), dtype=int), 0
    )
    parts = zip(masked_layers, keep.split([masked_layer.units for masked_layer in masked_layers]), strict=True)
    hooks = [
        model.get_submodule(masked_layer.name).register_forward_pre_hook(lambda _, args, part=part: args[0] * part)
        for masked_layer, part in parts
    ]
    logits = logits_of(model, x)
    for hook in hooks:
        hook.remove()
    return logits


def count(logits, rows):
    counts = np.zeros((int(rows[2].max()) + 2, 2, 2), dtype=int)
    np.add.at(counts, (rows[2].numpy(), rows[1].numpy(), (logits > 0).long().numpy()), 1)
    return counts


def gap_and_f1(counts):
    rates = counts[:-1, :, 1] / counts[:-1].sum(axis=2)
    (_, fp), (fn, tp) = counts.sum(axis=0)
    return np.ptp(rates, axis=0).max(), 2 * tp / (2 * tp + fp + fn)


def with_batch_norm():
    blocks = [(nn.Linear(size, 9), nn.BatchNorm1d(9), nn.ReLU(inplace=True), nn.Dropout()) for size in (INPUTS, 9, 9)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(9, 1), nn.Flatten(0))


@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (lambda: mlp(9), None),
        (lambda: mlp(9, 7), None),
        (lambda: mlp(9, 33, 7, outputs=2), None),
        (lambda: mlp(9, 8, 7, 6, 5, activation=lambda: nn.LeakyReLU(0.2)), None),
        (lambda: mlp(9, 8, 7), ["2"]),
        (with_batch_norm, None),
    ],
)
def test_incremental_counts_equal_the_hooked_forward_pass_over_a_long_walk(build, layers, monkeypatch):
    # Several blocks in each of three uneven parts, as a large problem would have.
    monkeypatch.setattr("lightning_neufair.forward.dense.incremental.WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr("lightning_neufair.forward.dense.incremental.available_threads", lambda: 3)
    model = train(build(), steps=20)
    evaluator = problem_of(model, ROWS, layers=layers).evaluator
    with evaluating(model), fastest_counter(evaluator) as counter:
        assert isinstance(counter, IncrementalCounter)
    counter.block, counter.threaded = 96, build is with_batch_norm
    rng, dropped = random.Random(0), set()
    for step in range(3000):
        unit = rng.choice(sorted(dropped) if len(dropped) > evaluator.units // 3 else range(evaluator.units))
        counts = counter.counts_after(unit)
        if step % 20 == 0:
            logits = hooked_logits(model, evaluator.layout.masked_layers, dropped ^ {unit}, ROWS[0])
            # Only a row within rounding of the threshold may differ.
            assert np.abs(counts - count(logits, ROWS)).sum() <= 2 * (logits.abs() < 1e-5).sum()
        if rng.random() < 0.7:
            unit = unit if rng.random() < 0.8 else rng.randrange(evaluator.units)
            counter.flip(unit)
            dropped ^= {unit}


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU6, nn.GELU])
def test_other_models_are_not_taken_for_dense_chains(activation):
    model = train(mlp(9, 7, activation=activation), steps=20)
    evaluator = problem_of(model, ROWS).evaluator
    with evaluating(model), fastest_counter(evaluator) as counter:
        assert type(counter) is MaskCounter
        assert (
            counter.counts_after(3) == count(hooked_logits(model, evaluator.layout.masked_layers, [3], ROWS[0]), ROWS)
        ).all()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_exhaustive_single_and_annealing_find_the_optima_of_a_plain_enumeration(activation):
    model = train(mlp(7, 6, activation=activation))
    masked_layers = problem_of(model, PAIRS).evaluator.layout.masked_layers
    floor = 0.95 * gap_and_f1(count(hooked_logits(model, masked_layers, [], PAIRS[0]), PAIRS))[1]

    def optimum(*sizes):
        masks = [mask for size in sizes for mask in combinations(range(13), size)]
        figures = [gap_and_f1(count(hooked_logits(model, masked_layers, mask, PAIRS[0]), PAIRS)) for mask in masks]
        return min(gap for gap, f1 in figures if f1 >= floor), len(masks)

    def run(search):
        result = nf.repair_model(model, batches(PAIRS), search=search)
        result.mask.undo(model)
        return result.after.gap, result.steps

    assert run(nf.Exhaustive(max_dropped=4, t=0.95)) == pytest.approx(optimum(2, 3, 4))
    assert run(nf.SingleNeuron(t=0.95)) == pytest.approx(optimum(1))
    assert run(nf.SimulatedAnnealing(max_dropped=4, t=0.95, steps=30_000)) == pytest.approx(
        (optimum(2, 3, 4)[0], 30_000)
    )


def test_exhaustive_refuses_a_space_that_it_cannot_finish():
    with pytest.raises(ValueError, match="cannot finish.*max_dropped"):
        nf.repair_model(biased_model((64, 64)), batches(PAIRS), search=nf.Exhaustive())
    with pytest.raises(ValueError, match="780 masks.*100 steps"):
        nf.repair_model(biased_model(), batches(PAIRS), search=nf.Exhaustive(max_dropped=2, steps=100))


def test_the_cost_is_equation_2():
    problem = problem_of(biased_model(), PAIRS, search=nf.SimulatedAnnealing())
    original_gap, original_f1 = gap_and_f1(problem.counts)
    rng, penalised = np.random.default_rng(0), set()
    for _ in range(50):
        counts = problem.counts + rng.integers(0, 12, problem.counts.shape)
        gap, f1 = gap_and_f1(counts)
        penalised.add(below := f1 < 0.98 * original_f1)
        assert CostFunction(problem, 2.5, None)(counts, []) == pytest.approx(gap + 2.5 * original_gap * below)
    assert penalised == {True, False}


@pytest.mark.parametrize("acceptance", [0.3, 0.75, 0.95])
def test_the_temperature_gives_the_asked_acceptance_rate(acceptance):
    rng = np.random.default_rng(0)
    starts = rng.random(500) * 0.2
    rises = rng.exponential(0.01, 500) + 0.3 * (rng.random(500) < 0.2)
    temperature = temperature_for(list(zip(starts, starts + rises, strict=True)), acceptance)
    # At equilibrium, a move starts from a state in proportion to that state's Boltzmann weight.
    visits = np.exp(-starts / temperature)
    moves = rng.choice(500, 100_000, p=visits / visits.sum())
    accepted = rng.random(100_000) <= np.exp(-rises[moves] / temperature)
    assert accepted.mean() == pytest.approx(acceptance, abs=0.01)


def test_a_walk_stays_within_its_bounds_and_proposes_neighbours_evenly():
    model = biased_model()
    problem = problem_of(model, PAIRS)
    with evaluating(model), fastest_counter(problem.evaluator) as counter:
        walk = Walk(problem, counter, CostFunction(problem, 3, None), range(2, 5))
    sizes = set()
    for _ in range(500):
        walk.move(*walk.propose())
        sizes.add(len(set(walk.dropped)))
    assert sizes == {2, 3, 4}
    walk.restart([0, 1])
    proposed = np.bincount([walk.propose()[0] for _ in range(19_000)])
    assert not proposed[:2].any()
    assert np.abs(proposed[2:] - 500).max() < 5 * math.sqrt(500)


def test_the_paper_searches_drop_from_two_units_to_two_fifths_and_use_no_extra_rows():
    search = nf.RandomWalk(steps=3000, t=0.01)
    result = nf.repair_model(biased_model(), batches(PAIRS), search=search, extra_data=batches(population(500, 9)))
    assert 2 <= result.mask.num_dropped <= 16
    assert result.mask == nf.repair_model(biased_model(), batches(PAIRS), search=search).mask
    assert "validation rows only" in result.notes[0]
