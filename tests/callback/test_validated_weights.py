"""The weights and the rows that validation really uses."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from fitting import assert_repaired, best, fit, repairing
from projects import TEST, VALIDATION, Project, loader
from support import batches, has_hooks, oracle


class Ema(L.Callback):
    def __init__(self, first_epoch=0):
        self.first_epoch = first_epoch

    def on_fit_start(self, trainer, module):
        self.average = [each.detach().clone() for each in module.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        for average, each in zip(self.average, module.parameters(), strict=True):
            average.lerp_(each.detach(), 0.2)

    def swap(self, trainer, module):
        for average, each in zip(self.average, module.parameters(), strict=True):
            if trainer.current_epoch >= self.first_epoch:
                kept = each.detach().clone()
                each.data.copy_(average)
                average.copy_(kept)

    on_validation_start = on_validation_end = swap


@pytest.mark.parametrize("order", [1, -1])
def test_weights_that_are_swapped_in_for_validation_are_refused_in_the_first_epoch(order):
    with pytest.raises(ValueError, match="EMAWeightAveraging"):
        fit(*[repairing(), Ema()][::order], best(), model=(model := Project()))
    assert model.trainer.current_epoch == 0


def test_a_swap_that_starts_later_keeps_the_training():
    with pytest.raises(ValueError, match="EMAWeightAveraging") as caught:
        fit(repairing(), Ema(first_epoch=1), best(), model=(model := Project()))
    assert model.trainer.current_epoch == 3
    assert "unrepaired-" in caught.value.__notes__[0]


class WithCopy(Project):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.net)

    def validation_step(self, batch, index):
        self.average(batch[0])
        super().validation_step(batch, index)


def test_validating_a_copy_of_the_network_is_refused():
    with pytest.raises(ValueError, match="runs 'average.4' and not 'net.4'"):
        fit(repairing(), best(), model=(model := WithCopy()))
    assert not has_hooks(model)


def test_weights_that_only_change_between_epochs_are_no_swap():
    class Shrinking(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.net[2].weight.data.clamp_(-0.4, 0.4)

        def on_validation_epoch_end(self, trainer, module):
            module.net[2].weight.data *= 0.99

        def on_train_epoch_end(self, trainer, module):
            module.net[2].weight.data *= 0.99

    _, model = fit(callback := repairing(), Shrinking(), best())
    assert_repaired(callback, model)


class OneShot(IterableDataset):
    def __init__(self):
        self.batches = iter(batches(VALIDATION, 250))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(("epochs", "sanity_steps"), [(1, 0), (2, 0), (1, 2)])
def test_a_validation_stream_that_can_be_read_once(epochs, sanity_steps):
    options = {"max_epochs": epochs, "num_sanity_val_steps": sanity_steps, "enable_checkpointing": False}
    _, model = fit(callback := repairing(), validation=DataLoader(OneShot(), batch_size=None), **options)
    rows = callback.result.searched.rows
    assert callback.result.repaired
    assert rows == 1501 or (sanity_steps and rows > 700)
    assert oracle(model, [column[-rows:] for column in VALIDATION])[0] == pytest.approx(callback.result.after.gap)


def test_rows_that_samplers_repeat_count_once():
    def oversampled(rows):
        return loader(rows, sampler=WeightedRandomSampler(1.0 + 3 * rows[1], 4000))

    trainer, model = fit(callback := repairing(), validation=oversampled(VALIDATION))
    trainer.test(model, oversampled(TEST), verbose=False)
    assert_repaired(callback, model)
    assert (callback.result.searched.rows, callback.result.holdout.rows) == (1501, 1201)
    assert callback.result.holdout.after.gap == pytest.approx(oracle(model, TEST)[0])


def test_test_rows_that_overlap_the_searched_ones_are_not_called_held_out():
    trainer, model = fit(callback := repairing())
    trainer.test(model, loader([torch.cat([new, old[:200]]) for new, old in zip(TEST, VALIDATION, strict=True)]))
    assert not callback.result.holdout.held_out
    trainer.test(model, loader(TEST, shuffle=True))
    assert callback.result.holdout.held_out


def test_a_callback_with_a_lambda_can_be_pickled_and_copied():
    callback = repairing(step=lambda model, batch: (model(batch[0]), batch[1], batch[2]))
    _, model = fit(revived := pickle.loads(pickle.dumps(copy.deepcopy(callback))))
    assert_repaired(revived, model)
    assert pickle.loads(pickle.dumps(revived)).result.mask == revived.result.mask
