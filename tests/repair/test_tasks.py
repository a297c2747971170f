"""Repairs beyond one yes or no: other tasks, several attributes, weights, other metrics, and wider layers."""

import json
import pickle

import lightning as L
import pytest
import torch
from torch import nn

import lightning_neufair as nf

from projects import QUIET, loader
from support import batches, biased_model, mlp, population, same_weights, train
from tasks import CLASSES, LABELS, TASKS, loss, model_for, options_for, people

each_task = pytest.mark.parametrize("task", TASKS)


@torch.no_grad()
def audited(model, rows, **options):
    return nf.audit(model(rows[0]), *rows[1:3], **options)


def stored(result):
    torch.save(result.to_record(), "record.pt")
    return nf.RepairResult.from_record(torch.load("record.pt", weights_only=True), "record.pt")


@each_task
@pytest.mark.parametrize("kind", [nf.GuidedAnnealing, nf.Rescaling, nf.WeightTuning, nf.SimulatedAnnealing])
def test_the_gap_falls_on_new_rows_within_the_floors(task, kind):
    model, options, test = model_for(task), options_for(task), people(task, 20_000, 2)
    search = kind(steps=300 if kind is nf.SimulatedAnnealing else 96, t=0.96)
    before = audited(model, test, **options)
    result = nf.repair_model(model, batches(people(task, 4000, 1), 1000), search=search, holdout=[test], **options)
    assert result.repaired, result.reason
    assert all(result.searched.floors_held(0.96).values())
    after = audited(model, test, **options)
    assert after.gap < (1 if kind is nf.SimulatedAnnealing else 0.8) * before.gap
    assert result.holdout.after.gap == pytest.approx(after.gap, abs=0.04 * (task == "regression"))
    if kind is not nf.SimulatedAnnealing:  # Which may move the operating point.
        assert not after.metrics.calibration_error > before.metrics.calibration_error + 0.03
    again = stored(result)
    assert (again.to_dict(), str(again)) == (result.to_dict(), str(result))
    result.mask.undo(model)
    assert same_weights(model, model_for(task))


@each_task
def test_the_callback_the_frontier_and_the_page(task):
    class Project(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = model_for(task)

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch):
            return loss(task, self(batch[0]), batch[1])

        validation_step = test_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-6)

    rows, options = people(task, 3000, 1), options_for(task) | {"search": nf.GuidedAnnealing(steps=48, t=0.95)}
    model, repair = Project(), nf.NeuFairRepair(report="report.html", **options)
    trainer = L.Trainer(**QUIET, max_epochs=1, callbacks=[repair])
    trainer.fit(model, loader(rows), loader(rows))
    trainer.test(model, loader(people(task, 3000, 2)), verbose=False)
    assert nf.load_result(trainer.checkpoint_callback.best_model_path).after == repair.result.after
    assert (
        trainer.callback_metrics["neufair/holdout_gap_after"] < trainer.callback_metrics["neufair/holdout_gap_before"]
    )
    assert "Where the groups differ most" in repair.result.to_html()
    frontier = nf.frontier(model, [rows], [0.98, 0.9], **options)
    assert frontier[0.9].after.gap < frontier[0.9].before.gap
    assert "unrepaired" in str(frontier) and "The frontier" in frontier[0.9].to_html()


@each_task
def test_auc_is_held_or_refused(task):
    options = options_for(task) | {"hold": "auc", "search": nf.WeightTuning(steps=32, t=0.99)}
    if task == "regression":
        with pytest.raises(ValueError, match="'mse'"):
            nf.repair_model(model_for(task), [people(task, 2000, 1)], **options)
    else:
        result = nf.repair_model(model_for(task), [people(task, 2000, 1)], **options)
        assert result.repaired and (result.after.by_output("auc") >= 0.99 * result.before.by_output("auc")).all()


def test_a_hundred_classes():
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(100, 24, generator=generator)

    def rows(size):
        labels, groups = (
            torch.randint(100, (size,), generator=generator),
            torch.randint(2, (size,), generator=generator),
        )
        return (
            torch.cat([centres[labels] + torch.randn(size, 24, generator=generator), groups[:, None]], 1),
            labels,
            groups,
        )

    # The nearest centre, except that the second group is pushed away from five classes.
    model = nn.Sequential(nn.Linear(25, 50), nn.ReLU(), nn.Linear(50, 100))
    weight = torch.cat([centres, -6.0 * (torch.arange(100) < 5)[:, None]], 1)
    state = {"0.weight": torch.cat([torch.eye(25), -torch.eye(25)]), "0.bias": torch.zeros(50)}
    model.load_state_dict(state | {"2.weight": torch.cat([weight, -weight], 1), "2.bias": -centres.square().sum(1) / 2})
    result = nf.repair_model(model, [rows(20_000)], search=nf.GuidedAnnealing(steps=24), holdout=[rows(60_000)])
    assert result.holdout.after.gap < 0.6 * result.holdout.before.gap
    assert result.gap_fell_beyond_chance and all(result.floors_held.values())


def test_several_attributes_and_weights():
    def step(model, batch):
        x, y, group = batch
        return model(x), y, {"sex": group, "young": x[:, 3] > 1}, 1 + 3 * (x[:, 4] > 0)

    model, test = biased_model(), population(20_000, 2)
    result = nf.repair_model(model, batches(population(4000, 1)), step, holdout=[test], groups={"sex": [1, 0]})
    scores, labels, groups, weights = step(model, test)
    assert result.holdout.after.gap == pytest.approx(nf.audit(scores, labels, groups, weights=weights).gap)
    assert result.holdout.after.gap < result.holdout.before.gap / 2
    assert result.holdout.groups == [("sex", 1), ("sex", 0), ("young", False), ("young", True)]
    assert str(stored(result)) == str(result) and "not young" in str(result)


def test_weights_steer_the_search():
    """The model has a gap on the rows that count, and the opposite one on the rows that hardly do."""
    x, y, group = population(8000, 1)
    light = torch.arange(8000) % 2 == 0
    batch, model = (x, y, torch.where(light, 1 - group, group), torch.where(light, 0.01, 1)), biased_model()
    assert not nf.repair_model(model, [batch[:3]]).repaired
    nf.repair_model(model, [batch], lambda model, batch: (model(batch[0]), *batch[1:]))
    test = population(20_000, 2)
    assert audited(model, test).gap < audited(biased_model(), test).gap / 2


@pytest.mark.parametrize("kind", [nf.GuidedAnnealing, nf.SimulatedAnnealing])
@pytest.mark.parametrize("metric", ["predictive_parity", "false_positive_rate", lambda tp, fp, fn, tn: fn / (fn + tn)])
def test_other_metrics(metric, kind):
    model, test = biased_model(bias=2.0), population(20_000, 2, bias=0.0)
    search = kind(steps=500 if kind is nf.SimulatedAnnealing else 96)
    result = nf.repair_model(model, [population(4000, 1, bias=0.0)], search=search, metric=metric, holdout=[test])
    assert result.holdout.after.gap == audited(model, test, metric=metric).gap < result.holdout.before.gap / 2
    assert stored(result).to_dict() == pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert stored(result).searched.criteria.metric.function is None and "lambda" not in json.dumps(result.to_dict())


@pytest.mark.parametrize("kind", [nf.GuidedAnnealing, nf.WeightTuning, nf.SingleNeuron])
def test_outputs_that_the_step_leaves_out_stay_as_they_were(kind):
    def step(model, batch):
        return model(batch[0])[:, 1], batch[1][:, 1], batch[2]

    model, rows = model_for("multilabel"), people("multilabel", 3000, 1)
    result = nf.repair_model(model, [rows], step, kind())
    assert result.repaired and result.other_outputs == ("4", LABELS - 1, 0, 0) and "did not move" in str(result)
    original = model_for("multilabel")(rows[0])
    assert torch.equal(model(rows[0])[:, ::2], original[:, ::2])
    result = nf.repair_model(model, [rows], step, kind(), layers="2")
    moved = (model(rows[0]) - original)[:, ::2].abs().max().item()
    assert result.other_outputs.largest_change == pytest.approx(moved) and "moved by up to" in str(result)
    result.mask.undo(model)
    assert same_weights(model, model_for("multilabel"))


def test_unlabelled_rows_do_not_count():
    x, y, group = population(6000, 1)
    padded = [(x, (2 * y - 1).where(torch.arange(6000) < 3000, -100), group)]
    one, other = (nf.repair_model(biased_model(), data) for data in (padded, [(x[:3000], y[:3000], group[:3000])]))
    assert one.before == other.before and one.after.gap < one.before.gap / 2


@each_task
def test_the_regularizer_narrows_the_gap(task):
    sizes = {"multiclass": {"num_classes": CLASSES}, "multilabel": {"num_labels": LABELS}}.get(task, {"task": task})
    regularizer, model = nf.MomentRegularizer("demographic_parity", **sizes), model_for(task)
    optimizer, (x, y, group) = torch.optim.Adam(model.parameters(), 0.003), people(task, 4000, 1)
    for rows in torch.randint(4000, (200, 256)):
        optimizer.zero_grad()
        outputs = model(x[rows])
        fit = loss(task, outputs, y[rows]) / (100 if task == "regression" else 1)
        (fit + regularizer(outputs, y[rows], group[rows])).backward()
        optimizer.step()
    options, test = options_for(task) | {"metric": "demographic_parity"}, people(task, 20_000, 2)
    assert audited(model, test, **options).gap < audited(model_for(task), test, **options).gap / 2


def test_a_two_class_model_is_binary():
    result = nf.repair_model(
        train(mlp(8, outputs=2)), [population(500, 1)], task="multiclass", search=nf.SingleNeuron()
    )
    assert result.to_dict()["task"] == "binary"


def test_a_holdout_must_have_every_attribute():
    x, y, group = population(500, 1)
    with pytest.raises(ValueError, match="same ones for both"):
        nf.repair_model(
            biased_model(), [(x, y, {"sex": group, "old": x[:, 3] > 0})], holdout=[(x, y, {"old": x[:, 3] > 0})]
        )


@pytest.mark.parametrize(
    ("task", "bias"), [("multilabel", -5.0), ("multilabel", -3.0), ("multiclass", -20.0), ("multiclass", -3.0)]
)
def test_an_output_that_is_never_given_does_not_block_the_repair(task, bias):
    model, (x, y, group) = model_for(task), people(task, 3000, 1)
    last = model[-1]
    last.weight = nn.Parameter(torch.cat([last.weight, 0.3 * last.weight[:1]]))
    last.bias = nn.Parameter(torch.cat([last.bias, torch.tensor([bias])]))
    y = torch.cat([y, (torch.arange(3000) % 30 == 0)[:, None]], 1) if task == "multilabel" else y
    result = nf.repair_model(model, [(x, y, group)], search=nf.Rescaling(steps=64))
    assert result.after.gap < 0.7 * result.before.gap


def test_a_squeezed_last_row_of_several_labels():
    data = batches(people("multilabel", 501, 1), 250)
    result = nf.repair_model(
        model_for("multilabel"), data, lambda model, batch: (model(batch[0]).squeeze(), *batch[1:]), nf.SingleNeuron()
    )
    assert result.searched.rows == 501
