"""The NeuFair paper's study, beside its peers, on networks that this project trains.

Each benchmark and seed is saved as it finishes, so the same command resumes after an interruption.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from matplotlib.figure import Figure

import lightning_neufair as nf
from lightning_neufair.data.splits import TEST, TRAIN, VALIDATION
from lightning_neufair.files import write_text
from lightning_neufair.tabular import prepare_repair

import peers
from common import BENCHMARKS, figures_of, markdown, mean, prepare, rows_of, train

PENALTIES = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
SWEPT = ("adult_sex", "bank", "default", "meps")
NEEDS = {"ThresholdOptimizer": ("yes", "yes")}
METHODS = ("guided", "rescale", "sa", "rw", "single", "ThresholdOptimizer", "OxonFair", "one threshold")


def brief(figures):
    return {"gap": figures.gap, "f1": figures.f1, "accuracy": figures.accuracy}


def repaired(model, dataset, search, seed):
    result = prepare_repair(model, dataset, search=search, seed=seed).run(search)
    result.mask.undo(model)
    record = {"validation": brief(result.after), "test": brief(result.holdout.after), "seconds": result.seconds}
    return result, record | {"history": [(each.step, each.gap) for each in result.history]}


def one_case(name, seed, steps):
    options, dataset = prepare(BENCHMARKS[name], seed)
    model, bound = train(options, dataset), options.dataset.max_dropped
    searches = [nf.GuidedAnnealing(), nf.Rescaling(), nf.SingleNeuron()]
    searches += [kind(max_dropped=bound, steps=steps) for kind in (nf.SimulatedAnnealing, nf.RandomWalk)]
    case = {}
    for search in searches:
        result, case[search.name] = repaired(model, dataset, search, seed)
    case["unrepaired"] = {"validation": brief(result.before), "test": brief(result.holdout.before)}
    case["noise floor"] = result.holdout.noise_floor
    baseline = prepare_repair(model, dataset).run(None)
    case["one threshold"] = {"test": brief(baseline.holdout.threshold_only), "seconds": baseline.seconds}

    training, validation, test = (rows_of(dataset, part) for part in (TRAIN, VALIDATION, TEST))
    rivals = {
        "ThresholdOptimizer": lambda: peers.threshold_optimizer(
            model, validation, test, "equalized_odds", 1, "balanced_accuracy_score", seed
        ),
        "OxonFair": lambda: peers.oxonfair_blind(model, training, validation, test, 0.98),
    }
    for rival, decide in rivals.items():
        start = time.perf_counter()
        case[rival] = {"test": brief(figures_of(decide(), test, dataset)), "seconds": time.perf_counter() - start}
    if seed == 0 and name in SWEPT:
        sweep = (nf.SimulatedAnnealing(p=p, max_dropped=bound, steps=steps) for p in PENALTIES)
        case["penalties"] = [repaired(model, dataset, search, seed)[1]["validation"]["gap"] for search in sweep]
    return case


def brute_force(seed, most):
    """Table 7: Adult with two layers of 16."""
    options, dataset = prepare(["dataset=adult", "model.hidden=[16,16]"], seed)
    model, case = train(options, dataset), {}
    for kind in (nf.Exhaustive, nf.SimulatedAnnealing):
        result, case[kind.name] = repaired(model, dataset, kind(min_dropped=4, max_dropped=most), seed)
        case[kind.name] |= {"steps": result.steps, "before": result.before.gap}
    return case


def saved(path, job, *arguments):
    if not path.exists():
        torch.set_num_threads(1)
        write_text(path, json.dumps(job(*arguments)))
        print("finished", path.stem, flush=True)
    return json.loads(path.read_text())


def tables(cases, brute):
    def column(name, method, rows, figure):
        return np.array([case[method][rows][figure] for case in cases[name]])

    def figures(name, method, parts=("validation", "test")):
        styles = {"gap": (2, 100), "f1": (3, 1), "accuracy": (3, 1)}
        return [mean(column(name, method, rows, figure), *style) for rows in parts for figure, style in styles.items()]

    def kept(name, method):
        return column(name, method, "test", "f1") / column(name, "unrepaired", "test", "f1")

    heads = ["", "Validation gap", "F1", "Accuracy", "Test gap", "F1", "Accuracy"]
    for title, method in [
        ("Table 3: unrepaired", "unrepaired"),
        ("Table 4: annealing", "sa"),
        ("Table 4: random walk", "rw"),
    ]:
        yield title, markdown([[name, *figures(name, method)] for name in cases], heads)
    yield (
        "Table 6: one neuron",
        markdown([[name, *figures(name, "single", ["test"])] for name in cases], ["", *heads[4:]]),
    )
    lines = [
        [
            method,
            f"{each['steps']:,}",
            *(f"{100 * gap:.3f}" for gap in (each["before"], each["validation"]["gap"])),
            f"{each['seconds']:.0f}",
        ]
        for method, each in brute.items()
    ]
    yield "Table 7: brute force", markdown(lines, ["", "Masks", "Validation gap before", "After", "Seconds"])
    lines = [
        [method, *(mean(column(name, method, "test", "gap"), 1, 100) for name in cases)]
        for method in ("unrepaired", *METHODS)
    ]
    lines.append(
        ["noise floor", *(f"{100 * np.mean([case['noise floor'] for case in each]):.1f}" for each in cases.values())]
    )
    yield "Test gap by method", markdown(lines, ["", *cases])
    lines = [[method, *(f"{kept(name, method).mean():.3f}" for name in cases)] for method in METHODS]
    yield "Share of test F1 kept", markdown(lines, ["", *cases])
    lines = [
        [
            method,
            mean(np.mean([column(name, method, "test", "gap") for name in cases], axis=0), 2, 100),
            mean(np.mean([kept(name, method) for name in cases], axis=0), 3),
            f"{np.median([case[method]['seconds'] for each in cases.values() for case in each]):.1f}",
            *NEEDS.get(method, ("no", "no")),
        ]
        for method in METHODS
    ]
    yield (
        "Over all benchmarks",
        markdown(lines, ["", "Test gap", "F1 kept", "Median seconds", "Needs the group", "Random"]),
    )


def draw(cases, steps, folder):
    for method in ("sa", "rw"):
        figure = Figure(figsize=(14, 3 * math.ceil(len(cases) / 4)), layout="constrained")
        for index, (name, seeds) in enumerate(cases.items()):
            axes = figure.add_subplot(math.ceil(len(cases) / 4), 4, index + 1, title=name, xscale="log", xlabel="Step")
            for case in seeds:
                history = [(0, case["unrepaired"]["validation"]["gap"]), *case[method]["history"]]
                places, gaps = np.array([*history, (steps, history[-1][1])]).T
                axes.step(places + 1, 100 * gaps, where="post")
            axes.set_ylim(bottom=0)
        figure.supylabel("Best mask's validation gap (points)")
        figure.savefig(folder / f"progress-{method}.png", dpi=80)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Penalty multiplier p", ylabel="Validation gap (points)")
    for name in filter(cases.__contains__, SWEPT):
        axes.plot(PENALTIES, 100 * np.array(cases[name][0]["penalties"]), "o-", label=name)
    axes.legend(frameon=False)
    figure.savefig(folder / "penalties.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two seeds, 5,000 steps, and a smaller Table 7")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--steps", type=int, help="for sa and rw")
    parser.add_argument("--jobs", type=int, default=-1, help="processes, each on one core")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    options = parser.parse_args()
    seeds, steps, most = (2, 5000, 7) if options.quick else (10, 100_000, 9)
    seeds, steps = options.seeds or seeds, options.steps or steps
    folder = options.out / f"{steps}-steps"
    folder.mkdir(parents=True, exist_ok=True)

    keys = [(name, seed) for seed in range(seeds) for name in options.only]
    jobs = [delayed(saved)(options.out / f"brute-force-{most}.json", brute_force, 0, most)]
    jobs += [delayed(saved)(folder / f"{name}-{seed}.json", one_case, name, seed, steps) for name, seed in keys]
    brute, *results = Parallel(options.jobs)(jobs)
    cases = {name: results[index :: len(options.only)] for index, name in enumerate(options.only)}
    text = "\n\n".join(f"### {title}\n\n{table}" for title, table in tables(cases, brute))
    write_text(folder / "tables.md", text + "\n")
    draw(cases, steps, folder)
    print(f"{text}\n\nGaps are in points. The tables and the figures are in {folder}.")


if __name__ == "__main__":
    main()
