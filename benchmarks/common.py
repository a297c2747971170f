"""Networks that the project trains itself, and tables of means with 95% intervals."""

import logging
import tempfile
import warnings
from pathlib import Path

import hydra
import numpy as np
import torch
from joblib import Parallel, delayed
from scipy import stats
from tabulate import tabulate

from lightning_neufair.cli import config
from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.counts import Targets
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import METRICS
from lightning_neufair.metrics.model_metrics import Metrics
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.training.fit import fit

BENCHMARKS = {
    "adult_sex": ["dataset=adult"],
    "adult_race": ["dataset=adult", "dataset.protected=race"],
    "compas_paper_sex": ["dataset=compas_paper"],
    "compas_paper_race": ["dataset=compas_paper", "dataset.protected=race"],
    "bank": ["dataset=bank"],
    "default": ["dataset=default"],
    "meps": ["dataset=meps"],
    "compas_race": ["dataset=compas", "dataset.protected=race"],
}


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def in_parallel(calls, processes):
    """Each call's result. A call has one thread, so its figures do not depend on the number of processes."""
    return Parallel(processes)(map(delayed(_on_one_thread), calls))


def _on_one_thread(call):
    torch.set_num_threads(1)
    return call()


def prepare(overrides, seed):
    """The options and the dataset that `train.py` would use."""
    quiet()
    with hydra.initialize_config_dir(str(Path(__file__).resolve().parent.parent / "conf"), version_base="1.3"):
        options = config.checked(config.TrainConfig, hydra.compose("train", [*overrides, f"seed={seed}"]))
    return options, Dataset.build(options.dataset, seed)


def train(options, dataset):
    regularizer = options.regularizer_keywords()
    with tempfile.TemporaryDirectory() as folder:
        settings = (
            options.model,
            options.optimizer,
            regularizer,
            options.trainer,
            options.seed,
            Path(folder, "best.ckpt"),
        )
        return fit(dataset, *settings).model


def rows_of(dataset, part):
    """One part of the split as (inputs, labels, groups)."""
    return tuple(map(torch.cat, zip(*dataset.batches(part), strict=True)))


def figures_of(decisions, rows, dataset, metric="equalized_odds"):
    names = dataset.groups.names[0]
    counts = Targets.of(rows[2], rows[1], len(names)).count(np.asarray(decisions).astype(int))
    return Metrics(counts, Axes([names]), Criteria(METRICS[metric], dataset.schema.classes.favorable))


def mean(values, digits=2, scale=1):
    """A mean with the half-width of its 95% interval over seeds."""
    values = scale * np.asarray(values, dtype=float)
    if len(values) < 2:
        return f"{values.mean():.{digits}f}"
    return f"{values.mean():.{digits}f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.{digits}f}"


def markdown(lines, headers):
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)
