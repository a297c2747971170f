"""The README's table: each method on the census incomes that ship with the package, with the same rows and floors."""

import argparse
import copy
import time
from collections import defaultdict

import numpy as np
import torch

import lightning_neufair as nf
from lightning_neufair.metrics.criteria import DEFAULT_HOLD
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION

from common import markdown, mean, prepare, rows_of, train
from peers import oxonfair_margins, threshold_optimizer

FLOOR = 0.98


def ours(search):
    def method(model, training, validation, test, seed):
        nf.repair_model(model := copy.deepcopy(model), [validation], extra_data=[training], search=search)
        return model(test[0]).detach()

    return method


def joined(*parts):
    return tuple(map(torch.cat, zip(*parts, strict=True)))


@torch.no_grad()
def oxonfair(model, training, validation, test, seed):
    """It takes one floor, which is on F1."""
    fitting = joined(training, validation)
    margins, hidden = ([part(rows[0]) for rows in (fitting, test)] for part in (model, model.network[:-1]))
    return oxonfair_margins(margins, hidden, *fitting[1:], floor=FLOOR)


def fairlearn(model, training, validation, test, seed):
    """It takes no floor, and keeps as much accuracy as no gap allows."""
    return threshold_optimizer(model, joined(training, validation), test, "equalized_odds", 1, "accuracy_score", seed)


METHODS = {
    "Unrepaired": lambda model, training, validation, test, seed: model(test[0]).detach(),
    "`guided`, the default": ours(nf.GuidedAnnealing(t=FLOOR)),
    "`tune`": ours(nf.WeightTuning(t=FLOOR)),
    "OxonFair, group-blind": oxonfair,
    "fairlearn's ThresholdOptimizer": fairlearn,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    figures = defaultdict(list)
    for seed in range(parser.parse_args().seeds):
        options, dataset = prepare(["dataset=acs_income"], seed)
        model, rows = train(options, dataset), [rows_of(dataset, part) for part in (TRAIN, VALIDATION, TEST)]
        original = None
        for name, method in METHODS.items():
            start = time.perf_counter()
            outputs = method(model, *rows, seed)
            seconds, decided = time.perf_counter() - start, np.asarray(outputs > 0)
            found = nf.audit(outputs, *rows[2][1:]).metrics
            original = original or (found, decided)
            kept = min(getattr(found, score) / getattr(original[0], score) for score in DEFAULT_HOLD)
            changed = (decided != original[1]).mean()
            figures[name].append(
                [found.gap, found.accuracy, found.auc, found.calibration_error, kept, changed, seconds]
            )
    lines = []
    for name, runs in figures.items():
        *scores, changed, seconds = np.mean(runs, axis=0)[1:]
        cells = ["no scores" if np.isnan(each) else f"{each:.3f}" for each in scores]
        timed = f"{seconds:.1f}" * (name != "Unrepaired")
        lines.append([name, mean(np.array(runs)[:, 0], 1, 100), *cells, f"{changed:.1%}", timed])
    headers = ["", "Gap", "Accuracy", "AUC", "Calibration error", "Least score kept", "Decisions changed", "Seconds"]
    print(markdown(lines, headers))


if __name__ == "__main__":
    main()
