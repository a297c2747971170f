"""Ordinary batches and models that once gave wrong figures, or none."""

import enum

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, TensorDataset

import lightning_neufair as nf

from support import batches, biased_model, mlp, oracle, population, python, train

X, Y, GROUP = ROWS = population(2000, seed=1)
GAP, QUICK = oracle(biased_model(), ROWS)[0], nf.SingleNeuron()


def repair(data, *step, **options):
    return nf.repair_model(biased_model(), data, *step, **{"search": QUICK} | options)


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: pd.Series(array, copy=False)])
def test_a_loader_may_refill_its_buffers(wrap):
    def refilling():
        labels, groups = np.empty(500), np.empty(500, dtype=int)
        for x, y, group in batches(ROWS, 500):
            labels[:], groups[:] = y.numpy(), group.numpy()
            yield x, wrap(labels), wrap(groups)

    assert repair(refilling()).before.gap == pytest.approx(GAP)


def test_a_step_may_edit_an_array_in_place():
    def halving(model, batch):
        batch["x"] /= 2
        return model(torch.as_tensor(batch["x"])), Y, GROUP

    doubled = 2 * X.numpy()
    assert repair([{"x": doubled}], halving).before.gap == pytest.approx(GAP)
    assert (doubled == 2 * X.numpy()).all()


def test_pandas_columns_in_different_orders_are_refused():
    labels, groups = pd.Series(Y.numpy()), pd.Series(GROUP.numpy())
    for shuffled in (groups.sample(frac=1, random_state=0), (groups, groups[::-1])):
        with pytest.raises(ValueError, match="different indexes"):
            repair([(X, labels, shuffled)])
    assert repair([(X, labels, groups.set_axis(groups.index + 5000))]).before.gap == pytest.approx(GAP)


class Sex(enum.Enum):
    FEMALE, MALE = 0, 1


@pytest.mark.parametrize(
    ("groups", "names"),
    [
        (pd.cut(pd.Series(20 + 40 * GROUP.numpy()), [0, 40, 99]), ["(0, 40]", "(40, 99]"]),
        (list(map(Sex, GROUP.tolist())), ["FEMALE", "MALE"]),
    ],
)
def test_bands_and_enums_as_groups(groups, names):
    result = repair([(X, Y, groups)])
    assert (list(result.before.rates), result.before.gap) == (names, pytest.approx(GAP))


@pytest.mark.parametrize("search", [nf.GuidedAnnealing(steps=90), nf.SimulatedAnnealing(steps=300)], ids=repr)
def test_shuffling_and_repeats_do_not_change_the_repair(search):
    dataset = TensorDataset(*ROWS)
    expected = repair(DataLoader(dataset, 128), search=search)
    for options in (
        {"shuffle": True, "drop_last": True},
        {"sampler": RandomSampler(dataset, replacement=True, num_samples=5000)},
        {"sampler": [*range(2000), *range(700)]},
        {"sampler": SubsetRandomSampler(torch.arange(2000))},
    ):
        result = repair(DataLoader(dataset, 128, **options), search=search)
        assert (result.repaired, result.searched.rows, result.mask) == (True, 2000, expected.mask)


def test_searched_rows_are_recognised_in_a_holdout_and_in_extra_rows():
    unseen = population(2000, seed=2)
    mixed = [torch.cat([new, old[:100]]) for new, old in zip(unseen, ROWS, strict=True)]
    assert not repair(batches(ROWS), holdout=batches(mixed, 77)).holdout.held_out
    result = repair(batches(ROWS), search=nf.GuidedAnnealing(steps=24), extra_data=batches(ROWS, 99), holdout=[unseen])
    assert (result.provenance["searched_rows"], result.holdout.held_out) == (2000, True)


def test_different_people_who_look_alike_are_still_held_out():
    def coarse(seed):
        x, y, group = population(3000, seed)
        return [(x.round(), y, group)]

    assert repair(coarse(1), holdout=coarse(2)).holdout.held_out


def test_a_step_may_leave_out_the_whole_first_batch():
    def labelled(model, batch):
        x, y, group = (column[batch[1] >= 0] for column in batch)
        return model(x), y, group

    result = repair(batches((X, Y.index_fill(0, torch.arange(500), -100), GROUP), 500), labelled, search=None)
    assert (result.repaired, result.searched.rows) == (True, 1500)


def test_a_last_batch_of_one_row_squeezed_to_two_logits():
    model = train(mlp(24, 16, outputs=2))
    result = nf.repair_model(model, batches(ROWS, 1999), lambda m, b: (m(b[0]).squeeze(), b[1], b[2]))
    assert result.repaired
    assert result.after.gap == pytest.approx(oracle(model, ROWS)[0])


def test_weights_that_were_made_under_inference_mode():
    state = biased_model().state_dict()
    with torch.inference_mode():
        (model := mlp(24, 16)).load_state_dict(state)
        (other := mlp(24, 16)).load_state_dict(state)
    result = nf.repair_model(model, batches(ROWS))
    assert result.after.gap == pytest.approx(oracle(model, ROWS)[0])
    assert result.repaired and all(each.requires_grad for each in model.parameters())
    result.mask.apply(other)
    assert oracle(other, ROWS) == oracle(model, ROWS)


@pytest.mark.parametrize("search", [nf.GuidedAnnealing(), nf.Rescaling(steps=48)], ids=lambda search: search.name)
def test_a_parametrized_output_bias(search):
    model = biased_model()
    model[-1].bias.data += 0.3
    parametrize.register_parametrization(model[-1], "bias", nn.Softsign())
    result = nf.repair_model(model, batches(ROWS), search=search)
    assert result.before.gap / 2 > result.after.gap == pytest.approx(oracle(model, ROWS)[0])


class AlwaysDropout(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.2)


def test_a_model_that_is_random_in_eval_mode_is_said_to_be():
    with pytest.raises(ValueError, match="random in eval mode"):
        nf.repair_model(nn.Sequential(AlwaysDropout(), *biased_model()), batches(ROWS))


def test_compiled_code_works_where_numba_cannot_write_its_cache():
    # Code without a source file has nowhere to be cached, as in a read-only install.
    script = "from lightning_neufair.support.compiling import compiled; print(compiled()(lambda x: x + 1)(1))"
    assert python("-c", script).stdout == "2\n"
