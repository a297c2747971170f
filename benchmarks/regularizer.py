"""The poster's comparison on Adult, the honest COMPAS and Wine, and what the regulariser adds to an epoch."""

import argparse
import timeit
from functools import partial
from unittest import mock

import numpy as np
import torch
from fairret.loss import NormLoss
from fairret.statistic import PositiveRate, TruePositiveRate
from torch import nn

from lightning_neufair.metrics.counts import Targets
from lightning_neufair.tabular.repairing import prepare_repair
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION
from lightning_neufair.tabular.training.classifier import Classifier

import peers
from common import figures_of, in_parallel, markdown, mean, prepare, rows_of, train

TASKS = {
    "adult": ["dataset=adult", "metric=demographic_parity"],
    "compas": ["dataset=compas", "dataset.protected=race", "metric=equal_opportunity"],
    "wine": ["dataset=wine", "metric=demographic_parity"],
}


def reweighed_step(training):
    """Kamiran and Calders: weigh each group and label so that the two look independent."""
    sizes = torch.from_numpy(
        Targets.of(training[2], training[1], 2).count(training[1]).rows[0, 0, :-1].sum(axis=-1)
    ).float()
    weights = sizes.sum(1, keepdim=True) * sizes.sum(0) / sizes.sum() / sizes

    def step(model, batch):
        inputs, labels, groups = batch
        return nn.functional.binary_cross_entropy_with_logits(model(inputs), labels.float(), weights[groups, labels])

    return step


def fairret_step(metric, favorable):
    penalty = NormLoss(PositiveRate() if metric == "demographic_parity" else TruePositiveRate())

    def step(model, batch):
        inputs, labels, groups = batch
        logits, good = model(inputs), (labels == favorable).float()[:, None]
        extra = () if metric == "demographic_parity" else (good,)
        unfairness = penalty((2 * favorable - 1) * logits[:, None], nn.functional.one_hot(groups, 2).float(), *extra)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels.float()) + unfairness.nan_to_num()

    return step


def one_case(schema, seed):
    options, dataset = prepare(TASKS[schema], seed)
    metric, favorable = options.metric, dataset.schema.classes.favorable
    training, validation, test = (rows_of(dataset, part) for part in (TRAIN, VALIDATION, TEST))
    figures = {}

    def trained(name, *overrides):
        chosen = prepare([*TASKS[schema], *overrides], seed)[0]
        model = train(chosen, dataset)
        figures[name] = figures_of(model(test[0]) > 0, test, dataset, metric)
        return model

    def repaired(model):
        repair = prepare_repair(model, dataset, metric=metric, hold="accuracy", seed=seed)
        return repair.run(repair.options.chosen_search).holdout.after

    for name, step in [("reweighing", reweighed_step(training)), ("fairret", fairret_step(metric, favorable))]:
        with mock.patch.object(Classifier, "training_step", step):
            trained(name)
    plain = trained("unmodified")
    decisions = peers.threshold_optimizer(plain, validation, test, metric, favorable, "accuracy_score", seed)
    figures["ThresholdOptimizer"] = figures_of(decisions, test, dataset, metric)
    figures["NeuFair"] = repaired(plain)
    trained("first order", "regularizer=moments", "regularizer.orders=[1]")
    figures["second order, then NeuFair"] = repaired(trained("second order", "regularizer=moments"))
    return {name: (each.gap, each.accuracy, each.f1) for name, each in figures.items()}


def overhead(schema):
    """The regularised fit's time over the plain one's, each the best of three."""
    fits = [prepare([*TASKS[schema], *extra, "optimizer.epochs=6"], 0) for extra in ([], ["regularizer=moments"])]
    seconds = np.array([[timeit.timeit(partial(train, *each), number=1) for each in fits] for _ in range(3)]).min(
        axis=0
    )
    return seconds[1] / seconds[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    tasks = options.only
    calls = [partial(one_case, schema, seed) for seed in range(options.seeds) for schema in tasks]
    results = in_parallel(calls, options.jobs)
    by_task = {schema: results[index :: len(tasks)] for index, schema in enumerate(tasks)}
    names = [
        "unmodified",
        "reweighing",
        "ThresholdOptimizer",
        "fairret",
        "first order",
        "second order",
        "NeuFair",
        "second order, then NeuFair",
    ]
    lines = [
        [name, *(mean([case[name][which] for case in cases], 3) for cases in by_task.values() for which in range(3))]
        for name in names
    ]
    print(markdown(lines, ["", *(f"{schema} {figure}" for schema in tasks for figure in ("gap", "accuracy", "F1"))]))
    for schema in tasks:
        print(f"{schema}: the regulariser adds {overhead(schema) - 1:.0%} to an epoch")


if __name__ == "__main__":
    main()
