import random

import numpy as np
import pytest
from torch import nn

from lightning_neufair.forward.counter import MaskCounter
from lightning_neufair.forward.dense.incremental import IncrementalCounter, fastest_counter
from lightning_neufair.inference.modes import evaluating

from problems import count, hooked_logits, problem_of
from support import INPUTS, mlp, population, train

ROWS = population(1000, seed=1, groups=3)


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
