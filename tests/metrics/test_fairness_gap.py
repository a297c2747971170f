"""FairnessGap through the life cycle of a torchmetrics class."""

import pickle

import lightning as L
import pytest
import torch
from fairlearn.metrics import equalized_odds_difference
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy

import lightning_neufair as nf

from projects import QUIET, VALIDATION, Project, loader, training_loader
from support import oracle, population

X, Y, GROUP = population(2000, seed=1)
LOGITS = 2 * X[:, 0] + X[:, -1]


def expected(threshold=0.5, rows=slice(None)):
    return equalized_odds_difference(Y[rows], LOGITS[rows].sigmoid() > threshold, sensitive_features=GROUP[rows])


def test_a_collection_keeps_thresholds_apart_and_passes_keywords():
    gaps = {name: nf.FairnessGap(scores="logits", threshold=t) for name, t in (("a", 0.5), ("b", 0.5001), ("c", 0.6))}
    collection = MetricCollection(gaps | {"twin": gaps["a"].clone(), "accuracy": BinaryAccuracy()})
    for rows in (slice(2), slice(2, None)):
        collection.update(preds=LOGITS[rows], target=Y[rows], groups=GROUP[rows])
    values = collection.compute()
    assert [values[name] for name in ("a", "twin", "c")] == pytest.approx([expected(), expected(), expected(0.6)])


@pytest.mark.parametrize("call", ["forward", "update"])
def test_a_refused_batch_loses_nothing(call):
    gap = nf.FairnessGap(scores="logits")
    gap(LOGITS[:1900], Y[:1900], GROUP[:1900])
    for batch in (
        (LOGITS * torch.nan, Y, GROUP),
        (LOGITS, Y, GROUP + 1),
        (LOGITS, Y - 1, GROUP),
        (LOGITS[:5], Y, GROUP),
    ):
        with pytest.raises(ValueError):
            getattr(gap, call)(*batch)
    assert gap(LOGITS[1900:], Y[1900:], GROUP[1900:]) == pytest.approx(expected(rows=slice(1900, None)))
    assert pickle.loads(pickle.dumps(gap)).compute() == pytest.approx(expected())


def test_an_undefined_gap_is_nan():
    gap, ones = nf.FairnessGap(), torch.ones(4, dtype=torch.long)
    assert gap(ones, ones, ones).isnan()
    assert gap(ones[:0], ones[:0], ones[:0]).isnan()
    assert gap.compute().isnan()


@pytest.mark.parametrize("validate_args", [True, False])
def test_ignored_targets_and_further_axes(validate_args):
    gap = nf.FairnessGap(scores="logits", ignore_index=-100, validate_args=validate_args)
    gap.update(*(each.view(40, 50) for each in (LOGITS, Y.index_fill(0, torch.arange(300), -100), GROUP)))
    assert gap.compute() == pytest.approx(expected(rows=slice(300, None)))
    assert gap.plot()[1].get_ylim()[1] >= 1


class Logging(Project):
    def __init__(self):
        super().__init__()
        self.gap = nf.FairnessGap(scores="logits")

    def validation_step(self, batch, index):
        self.gap.update(self(batch[0]), batch[1], batch[2])
        self.log("gap", self.gap)


def test_sorted_rows_pass_the_sanity_check_before_and_after_validate():
    model, trainer = Logging(), L.Trainer(**QUIET, max_epochs=1, enable_checkpointing=False)
    by_group = loader([column[VALIDATION[2].argsort()] for column in VALIDATION], 64)
    trainer.validate(model, by_group, verbose=False)
    trainer.fit(model, training_loader(), by_group)
    assert trainer.callback_metrics["gap"] == pytest.approx(oracle(model, VALIDATION)[0])
    trainer.validate(model, by_group, verbose=False)
    model.gap.update(LOGITS, Y, GROUP)
    assert model.gap.compute() == pytest.approx(expected())
