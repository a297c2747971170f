"""The CUDA path, against the same oracles as the CPU's. These tests are skipped without a GPU."""

import copy
import json
from pathlib import Path

import lightning as L
import pytest
import torch
from fairlearn.metrics import equalized_odds_difference
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import f1_score
from torch import nn

import lightning_neufair as nf

from projects import QUIET, TEST, VALIDATION, Data, Project
from support import INPUTS, LOANS, batches, biased_model, loans, oracle, population, same_weights, train, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROWS, EXTRA = population(3000, seed=1, bias=1.5), population(30_000, seed=3, bias=1.5)
SEARCHES = [
    nf.GuidedAnnealing(steps=100),
    nf.Rescaling(steps=100),
    nf.SimulatedAnnealing(steps=500),
    nf.RandomWalk(steps=500),
    nf.SingleNeuron(t=0.9),
    nf.Exhaustive(min_dropped=1, max_dropped=2, t=0.9),
]


class OnGpu(nn.Module):
    """Lets the CPU's oracle run a model where, and in the precision in which, it is deployed."""

    def __init__(self, model, autocast=None):
        super().__init__()
        self.model, self.autocast = model.cuda(), autocast

    def forward(self, x):
        with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None):
            return self.model(x.cuda().to(next(self.model.parameters()).dtype)).cpu()


def convolutional():
    body = [nn.Linear(INPUTS, 16 * 36), nn.Unflatten(1, (16, 6, 6)), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return train(nn.Sequential(*body, nn.Conv2d(32, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 1)), lr=0.005)


@pytest.fixture(params=["highest", "high"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.usefixtures("matmul_precision")
@pytest.mark.parametrize("search", SEARCHES, ids=lambda search: search.name)
def test_each_search_repairs_a_model_on_its_device(search):
    model = biased_model().cuda()
    original, state = weights(model), torch.cuda.get_rng_state()
    result = nf.repair_model(model, batches(ROWS), search=search, extra_data=batches(EXTRA))
    assert result.repaired
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert oracle(OnGpu(model), ROWS) == pytest.approx((result.after.gap, result.after.f1), abs=0.003)
    result.mask.undo(model)
    assert same_weights(model, original)


@pytest.mark.parametrize("build", [biased_model, convolutional])
@pytest.mark.parametrize("search", SEARCHES[:2], ids=lambda search: search.name)
def test_one_seed_gives_one_mask(search, build):
    model = build().cuda()
    first, *others = (
        nf.repair_model(copy.deepcopy(model), batches(ROWS), search=search, extra_data=batches(EXTRA)) for _ in range(3)
    )
    assert first.repaired
    assert all(other.mask == first.mask for other in others)


@pytest.mark.parametrize("search", SEARCHES[:2], ids=lambda search: search.name)
def test_a_mask_from_the_gpu_applies_on_the_cpu(search):
    model = biased_model()
    on_gpu = copy.deepcopy(model).cuda()
    nf.repair_model(on_gpu, batches([column.cuda() for column in ROWS]), search=search).mask.save("repair.mask")
    nf.NeuronMask.load("repair.mask").apply(model)
    assert same_weights(model, on_gpu.cpu())


@pytest.mark.parametrize(
    ("precision", "autocast"),
    [
        ("32-true", None),
        ("64-true", None),
        ("bf16-true", None),
        ("bf16-mixed", torch.bfloat16),
        ("16-mixed", torch.half),
    ],
)
def test_the_callback_reports_what_the_gpu_decides(precision, autocast):
    model, repair = Project(), nf.NeuFairRepair(search=nf.GuidedAnnealing(steps=60), extra_data="train")
    saver = ModelCheckpoint("checkpoints", monitor="val_score", mode="max")
    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 3}
    trainer = L.Trainer(**QUIET | options, callbacks=[saver, repair])
    trainer.fit(model, Data())
    trainer.test(model, Data(), ckpt_path="best")
    assert repair.result.repaired
    assert same_weights(torch.load(saver.best_model_path, weights_only=True)["state_dict"], model)
    for rows, figures in ((VALIDATION, repair.result.after), (TEST, repair.result.holdout.after)):
        assert oracle(OnGpu(model, autocast), rows) == pytest.approx((figures.gap, figures.f1), abs=0.004)


def test_the_regularizer_and_the_metric_agree_with_the_cpu():
    x, labels, groups = ROWS
    found = []
    for device in ("cpu", "cuda"):
        logits, regularizer = x[:, 0].to(device).requires_grad_(), nf.MomentRegularizer().to(device)
        for _ in range(3):
            penalty = regularizer(logits, labels.to(device), groups.to(device))
        found.append((penalty.cpu(), torch.autograd.grad(penalty, logits)[0].cpu()))
    torch.testing.assert_close(*found)
    decided = (x[:, 0] > 0).long()
    gap = nf.FairnessGap().cuda()(decided.cuda(), labels.cuda(), groups.cuda())
    assert float(gap) == pytest.approx(equalized_odds_difference(labels, decided, sensitive_features=groups))


def test_a_run_trained_on_the_gpu_scores_on_the_cpu(command):
    table = loans()
    table.to_csv("loans.csv", index=False)
    on_gpu = ["trainer.accelerator=cuda", "trainer.precision=bf16-mixed", "regularizer=moments"]
    command("train", *LOANS, *on_gpu, "search.steps=40", "hydra.run.dir=run")
    test = [part == "test" for part in Path("run/split.csv").read_text().split()[1:]]
    scored = nf.TableModel.load("run").predict(table)[test]
    reported = json.loads(Path("run/report.json").read_text())["test"]["after"]["f1"]
    assert f1_score(scored["approved"], scored["neufair_prediction"], pos_label="yes") == pytest.approx(reported)
