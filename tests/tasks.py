"""A simulated population and a biased model for each task."""

import copy
from functools import cache

import torch
from torch.nn import functional as F

from support import mlp, population

CLASSES, LABELS = 4, 3
TASKS = ("multiclass", "multilabel", "regression")


def people(task, rows, seed, groups=2, bias=1.0, classes=CLASSES):
    x, _, group = population(rows, seed, groups)
    noise = torch.randn(rows, LABELS, generator=torch.Generator().manual_seed(seed + 10**6))
    amounts = 1.5 * x[:, :LABELS] + 0.5 * x[:, 3:4] + 0.5 * bias * x[:, -1:] + noise
    if task == "multilabel":
        return x, (amounts > 0.5).long(), group
    if task == "multiclass":
        return x, torch.bucketize(amounts[:, 0].contiguous(), torch.linspace(-1.3, 1.3, classes - 1)), group
    return x, 50 + 10 * amounts[:, 0], group


@cache
def _trained(task, groups, bias, classes):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = mlp(32, 24, outputs={"multiclass": classes, "multilabel": LABELS, "regression": 1}[task])
        x, y, _ = people(task, 3000, 100, groups, bias, classes)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(80):
            optimizer.zero_grad()
            loss(task, model(x), (y - 50) / 10 if task == "regression" else y).backward()
            optimizer.step()
    if task == "regression":
        model[-1].weight.data *= 10
        model[-1].bias.data.mul_(10).add_(50)
    return model.eval()


def loss(task, outputs, targets):
    if task == "multiclass":
        return F.cross_entropy(outputs, targets)
    if task == "multilabel":
        return F.binary_cross_entropy_with_logits(outputs, targets.float())
    return F.mse_loss(outputs[:, 0], targets)


def model_for(task, groups=2, bias=1.0, classes=CLASSES):
    return copy.deepcopy(_trained(task, groups, bias, classes))


def options_for(task):
    return {"task": task} if task == "regression" else {}
