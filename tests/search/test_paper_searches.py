import math
from itertools import combinations

import numpy as np
import pytest
from torch import nn

import lightning_neufair as nf
from lightning_neufair.forward.dense.incremental import fastest_counter
from lightning_neufair.inference.modes import evaluating
from lightning_neufair.search.paper.cost import CostFunction
from lightning_neufair.search.paper.walk import Walk, temperature_for

from problems import count, hooked_logits, problem_of
from support import batches, biased_model, mlp, population, train

PAIRS = population(1000, seed=1)


def gap_and_f1(counts):
    counts = counts.reshape(-1, 2, 2)
    rates = counts[:-1, :, 1] / counts[:-1].sum(axis=2)
    (_, fp), (fn, tp) = counts.sum(axis=0)
    return np.ptp(rates, axis=0).max(), 2 * tp / (2 * tp + fp + fn)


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
    original_gap, original_f1 = gap_and_f1(problem.counts.tables)
    rng, penalised = np.random.default_rng(0), set()
    for _ in range(50):
        counts = problem.counts.tables + rng.integers(0, 12, problem.counts.tables.shape)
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
