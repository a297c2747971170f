"""A simulated population with a planted bias, models trained on it, and independent oracles."""

import copy
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import f1_score
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
INPUTS = 6


def population(rows, seed, groups=2, bias=1.0):
    """The last input reveals the group, and the label depends on it, so an accurate model has a gap."""
    generator = torch.Generator().manual_seed(seed)
    group = torch.randint(groups, (rows,), generator=generator)
    x = torch.randn(rows, INPUTS, generator=generator)
    x[:, -1] = 2 * group / (groups - 1) - 1
    logit = 2 * x[:, 0] + x[:, 1] - x[:, 2] + 0.6 * bias * x[:, -1]
    return x, (torch.rand(rows, generator=generator) < logit.sigmoid()).long(), group


def batches(rows, size=256):
    return list(zip(*(column.split(size) for column in rows), strict=True))


def mlp(*hidden, activation=nn.ReLU, outputs=1):
    widths = [INPUTS, *hidden]
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), activation())]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def logits_of(model, x):
    scores = model(x).reshape(len(x), -1)
    return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores[:, 0]


def train(model, rows=None, steps=80, lr=0.02):
    x, y, _ = rows or population(1500, seed=100)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits_of(model, x), y.float()).backward()
        optimizer.step()
    return model.eval()


@cache
def _trained(hidden, groups, bias):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return train(mlp(*hidden), population(3000, seed=100, groups=groups, bias=bias))


def biased_model(hidden=(24, 16), groups=2, bias=1.0):
    return copy.deepcopy(_trained(hidden, groups, bias))


@torch.no_grad()
def decisions(model, x):
    return (logits_of(model, x) > 0).long().numpy()


def oracle(model, rows):
    """The gap by fairlearn and F1 by scikit-learn, from a plain forward pass."""
    x, y, group = rows
    decided = decisions(model, x)
    return equalized_odds_difference(y.numpy(), decided, sensitive_features=group.numpy()), f1_score(y, decided)


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_weights(one, other):
    one, other = (each.state_dict() if isinstance(each, nn.Module) else each for each in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def python(*arguments, check=True, timeout=300):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def loans(rows=1500, seed=0):
    """A table as an analyst might have it. `hours` stands in for `sex`."""
    rng = np.random.default_rng(seed)
    male = rng.random(rows) < 0.5
    table = pd.DataFrame(
        {
            "customer_id": np.arange(rows) + 1000,
            "sex": np.where(male, "Male", "Female"),
            "age": rng.integers(18, 80, rows),
            "annual_income": rng.lognormal(10, 0.5, rows).round(2),
            "balance": rng.normal(200, 900, rows).round(1),
            "hours": (30 + 12 * male + rng.normal(0, 2, rows)).round(1),
            "region": rng.choice(["North", "South", "São Paulo"], rows),
            "applied": (pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 600, rows), "D")).astype(str),
        }
    )
    merit = 4 * (np.log(table["annual_income"]) - 10) + table["balance"] / 900 + rng.normal(size=rows) + 1.2 * male
    return table.assign(approved=np.where(merit > 0.6, "yes", "no"))


LOANS = ["dataset=table", "dataset.path=loans.csv", "dataset.target=approved", "dataset.positive=yes"]
LOANS += ["dataset.protected=sex", "trainer.max_epochs=4"]
