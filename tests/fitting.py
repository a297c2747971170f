"""Short fits with the callback, and the check that one ended in a repair."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_neufair as nf

from projects import QUIET, VALIDATION, Project, loader, training_loader
from support import has_hooks, oracle, same_weights


def repairing(**options):
    return nf.NeuFairRepair(**{"search": nf.GuidedAnnealing(steps=40)} | options)


def best(**options):
    return ModelCheckpoint(**{"dirpath": "checkpoints", "monitor": "val_score", "mode": "max"} | options)


def fit(*callbacks, model=None, ckpt_path=None, validation=None, **options):
    torch.manual_seed(0)
    model = Project() if model is None else model
    trainer = L.Trainer(**QUIET | {"max_epochs": 3, "callbacks": list(callbacks)} | options)
    trainer.fit(model, training_loader(), loader(VALIDATION) if validation is None else validation, ckpt_path=ckpt_path)
    return trainer, model


def stored(path):
    return torch.load(path, weights_only=True)


def assert_repaired(callback, model, path=None):
    result = callback.result
    assert result.repaired
    assert result.after.gap < result.before.gap
    assert oracle(model, VALIDATION) == pytest.approx((result.after.gap, result.after.f1))
    assert not has_hooks(model)
    if path:
        assert same_weights(stored(path)["state_dict"], model)
        assert nf.load_result(path).mask == result.mask
