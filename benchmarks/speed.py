"""Annealing steps against a plain loop, and how the default search grows with rows and units."""

import argparse
import resource
import time
from itertools import count, pairwise

import numpy as np
import torch
from sklearn.metrics import accuracy_score, f1_score
from torch import nn

import lightning_neufair as nf
from lightning_neufair.tabular.splitting import VALIDATION

from common import BENCHMARKS, figures_of, markdown, prepare, quiet, rows_of, train


@torch.no_grad()
def plain_rate(model, rows, dataset):
    """Masks a second when each costs a forward pass and scikit-learn's metrics."""
    start = time.perf_counter()
    for masks in count(1):
        decisions = (model(rows[0]) > 0).long()
        figures_of(decisions, rows, dataset), f1_score(rows[1], decisions), accuracy_score(rows[1], decisions)
        if (seconds := time.perf_counter() - start) > 1:
            return masks / seconds


def annealing():
    lines = []
    for name in ("adult_sex", "compas_paper_sex", "bank", "default", "meps"):
        options, dataset = prepare(BENCHMARKS[name], 0)
        model, rows = train(options, dataset), rows_of(dataset, VALIDATION)
        plain = plain_rate(model, rows, dataset)
        for steps in (100, 30_000):  # The first warms up.
            search = nf.SimulatedAnnealing(max_dropped=options.dataset.max_dropped, steps=steps)
            result = nf.repair_model(model, [rows], groups=[0, 1], search=search)
            result.mask.undo(model)
        rate = result.steps / result.seconds
        lines.append([name, f"{plain:,.0f}", f"{rate:,.0f}", f"{rate / plain:.0f}"])
    print(markdown(lines, ["", "Plain masks a second", "Annealing steps a second", "Ratio"]))


def simulated(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, 138, generator=generator)
    groups = (inputs[:, -1] > 0).long()
    chances = torch.sigmoid(inputs[:, :8].sum(dim=1) + 1.5 * groups - 2)
    return inputs, torch.bernoulli(chances, generator=generator).long(), groups


def perceptron(width):
    """Three hidden layers, as for MEPS, trained on simulated rows."""
    torch.manual_seed(0)
    blocks = [(nn.Linear(*shape), nn.ReLU()) for shape in pairwise([138, width, width, width])]
    model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.4 / width)
    for step in range(150):
        inputs, labels, _ = simulated(256, -step - 1)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs).flatten(), labels.float()).backward()
        optimizer.step()
    return model


def scaling():
    lines = []
    for rows, width in [(10_000, 128), (100_000, 128), (1_000_000, 128), (10_000, 1280)]:
        model = perceptron(width)
        data = [simulated(1000, seed) for seed in range(rows // 1000)]
        start = time.perf_counter()
        with torch.no_grad():
            for inputs, _, _ in data:
                model(inputs)
        forward = time.perf_counter() - start
        result = nf.repair_model(model, data)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        gaps = f"{100 * result.before.gap:.1f} to {100 * result.after.gap:.1f}"
        lines.append([f"{rows:,}", 3 * width, f"{forward:.2f}", f"{result.seconds:.1f}", f"{peak:.1f}", gaps])
    print(markdown(lines, ["Rows", "Units", "Forward pass (s)", "Repair (s)", "Peak so far (GB)", "Searched gap"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["annealing", "scaling"])
    quiet()
    np.seterr(all="ignore")
    {"annealing": annealing, "scaling": scaling}[parser.parse_args().which]()
