"""Each Python interface on small and large inputs, beside the plain work that it is measured against."""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import lightning as L
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_neufair as nf

from commands import TABLE, write_table
from common import markdown, quiet
from speed import perceptron, simulated


def seconds(job, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    return (time.perf_counter() - start) / repeats


@torch.no_grad()
def forward_pass(model, batches):
    for batch in batches:
        model(batch[0])


def loader(rows, batch_size, seed=0):
    return DataLoader(TensorDataset(*simulated(rows, seed)), batch_size)


def repairs():
    for rows, batch_size in [(1000, 100), (20_000, 1000), (20_000, 32), (20_000, 1), (500_000, 64)]:
        model, data = perceptron(32), loader(rows, batch_size)
        repair = partial(nf.repair_model, model, data, search=nf.GuidedAnnealing(guard=False))
        plain = seconds(partial(forward_pass, model, data))
        yield f"`repair_model`, {rows:,} rows in batches of {batch_size:,}", seconds(repair), "a forward pass", plain
    data = loader(20_000, 1000)
    one = seconds(partial(nf.repair_model, model, data))
    yield "`frontier`, five points, 20,000 rows", seconds(partial(nf.frontier, model, data)), "one repair", one
    result = nf.repair_model(model, data, holdout=loader(20_000, 1000, seed=1))
    yield "`save_report`, with its imports", seconds(result.save_report), "one repair", one


def task_rows(task, rows, width):
    generator = torch.Generator().manual_seed(rows)
    inputs, _, groups = simulated(rows, 0)
    amounts = inputs[:, :width] + 0.5 * (2 * groups[:, None] - 1) * (torch.arange(width) % 2 == 0)
    amounts = amounts + 0.5 * torch.randn(rows, width, generator=generator)
    targets = {"multiclass": amounts.argmax(dim=1), "multilabel": (amounts > 0).float()}.get(task, amounts)
    return inputs, targets, groups


def tasks():
    losses = {"multiclass": nn.CrossEntropyLoss(), "multilabel": nn.BCEWithLogitsLoss(), "regression": nn.MSELoss()}
    for task, width in [("multiclass", 5), ("multiclass", 100), ("multilabel", 5), ("regression", 1)]:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(138, 128), nn.ReLU(), nn.Linear(128, width))
        optimizer, (inputs, targets, _) = torch.optim.Adam(model.parameters(), 0.01), task_rows(task, 40_000, width)
        for part, wanted in zip(inputs.split(200), targets.split(200), strict=True):
            optimizer.zero_grad()
            losses[task](model(part), wanted).backward()
            optimizer.step()
        sizes = {"multiclass": {"num_classes": width}, "multilabel": {"num_labels": width}}.get(task, {})
        for rows in (2000, 200_000):
            data, name = task_rows(task, rows, width), f"{task}, {rows:,} rows by {width}"
            plain, outputs = seconds(partial(forward_pass, model, [data]), 3), model(data[0]).detach()
            batches = list(zip(*(column.split(1000) for column in data), strict=True))
            jobs = {
                "repair_model": partial(
                    nf.repair_model, model, batches, task=task, search=nf.GuidedAnnealing(guard=False)
                ),
                "audit": lambda data=data, outputs=outputs, task=task: str(nf.audit(outputs, *data[1:], task=task)),
                "FairnessGap": partial(nf.FairnessGap(scores="logits", task=task, **sizes), outputs, *data[1:]),
            }
            for interface, job in jobs.items():
                yield f"`{interface}`, {name}", seconds(job), "a forward pass", plain


class Project(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = perceptron(32)

    def forward(self, inputs):
        return self.network(inputs).flatten()

    def training_step(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1].float())

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def callbacks():
    def fit_and_test(rows, *callbacks):
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer, model = L.Trainer(max_epochs=3, callbacks=list(callbacks), **options), Project()
        trainer.fit(model, loader(3 * rows, 64), loader(rows, 64, seed=1))
        trainer.test(model, loader(rows, 64, seed=2), verbose=False)

    fit_and_test(100)  # Warms up.
    for rows in (2000, 50_000):
        plain = seconds(partial(fit_and_test, rows))
        repaired = seconds(partial(fit_and_test, rows, nf.NeuFairRepair(extra_data="train")))
        yield f"Three epochs and a test with `NeuFairRepair`, {5 * rows:,} rows", repaired, "without it", plain


def predictions():
    write_table(Path("table.csv"), 200_000)
    train = [Path(sys.executable).with_name("neufair-train"), *TABLE, "trainer.max_epochs=1", "hydra.run.dir=run"]
    subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
    model = nf.TableModel.load("run")
    for rows, repeats in [(1, 20), (1000, 5), (200_000, 1)]:
        read = partial(pd.read_csv, "table.csv", nrows=rows)
        spent = seconds(partial(model.predict, read()), repeats)
        yield f"`TableModel.predict`, {rows:,} by 50", spent, "reading them", seconds(read, repeats)


def main():
    parts = {part.__name__: part for part in (repairs, tasks, callbacks, predictions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    quiet()
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        timings = [line for name in chosen for line in parts[name]()]
    lines = [[name, f"{spent:.3g}", against, f"{spent / plain:.1f}"] for name, spent, against, plain in timings]
    print(markdown(lines, ["", "Seconds", "Against", "Ratio"]))


if __name__ == "__main__":
    main()
