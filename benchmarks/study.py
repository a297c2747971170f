"""The NeuFair paper's study, beside its peers, on networks that this project trains.

Each benchmark and seed is saved as it finishes, so the same command resumes after an interruption.
After changing the code, choose another --out.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import torch

import lightning_neufair as nf
from lightning_neufair.support.files import write_text
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION

import peers
import study_report
from common import BENCHMARKS, figures_of, in_parallel, prepare, rows_of, train
from study_report import WITH_TRAINING

FLOOR = 0.98
PENALTIES = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
SWEPT = ("adult_sex", "bank", "default", "meps")


def timed(job, *arguments, **options):
    """CPU seconds, since jobs share the machine. Each has one thread."""
    start = time.process_time()
    return job(*arguments, **options), time.process_time() - start


def brief(figures):
    return {"gap": figures.gap, "f1": figures.f1, "accuracy": figures.accuracy}


def repaired(model, dataset, search, seed, with_training=False):
    result, seconds = timed(
        nf.repair_model,
        model,
        dataset.batches(VALIDATION),
        search=search,
        groups=[0, 1],
        extra_data=dataset.batches(TRAIN) if with_training else None,
        holdout=dataset.batches(TEST),
        seed=seed,
    )
    result.mask.undo(model)
    record = {"validation": brief(result.after), "test": brief(result.holdout.after), "seconds": seconds}
    history = [(each.step, each.gap) for each in result.history]
    return result, record | {"history": history, "steps": result.steps, "repaired": result.repaired}


def by_peers(model, dataset, seed):
    training, validation, test = (rows_of(dataset, part) for part in (TRAIN, VALIDATION, TEST))
    both = tuple(map(torch.cat, zip(training, validation, strict=True)))
    methods = {}
    for suffix, fitting in {"": validation, WITH_TRAINING: both}.items():
        optimize = partial(peers.threshold_optimizer, model, fitting, metric="equalized_odds", favorable=1, seed=seed)
        # It has no F1 floor, so it gets whichever of its objectives keeps more F1.
        _, objective = max(
            (figures_of(optimize(fitting, objective=objective), fitting, dataset).f1, objective)
            for objective in ("accuracy_score", "balanced_accuracy_score")
        )
        methods[f"ThresholdOptimizer{suffix}"] = partial(optimize, test, objective=objective)
        methods[f"OxonFair{suffix}"] = partial(peers.oxonfair_blind, model, training, fitting, test, FLOOR)
        methods[f"one threshold{suffix}"] = partial(peers.one_threshold, model, fitting, test, FLOOR)
    for name, method in methods.items():
        decisions, seconds = timed(method)
        yield name, {"test": brief(figures_of(decisions, test, dataset)), "seconds": seconds}


def one_case(name, seed, steps):
    options, dataset = prepare(BENCHMARKS[name], seed)
    model, bounds = train(options, dataset), {"max_dropped": options.dataset.max_dropped, "steps": steps}
    case = dict(by_peers(model, dataset, seed))
    for search in (nf.GuidedAnnealing(), nf.Rescaling(), nf.WeightTuning()):
        _, case[search.name + WITH_TRAINING] = repaired(model, dataset, search, seed, with_training=True)
    for search in (nf.GuidedAnnealing(), nf.SimulatedAnnealing(**bounds), nf.RandomWalk(**bounds), nf.SingleNeuron()):
        result, case[search.name] = repaired(model, dataset, search, seed)
    case["unrepaired"] = {"validation": brief(result.before), "test": brief(result.holdout.before)}
    case["noise floor"] = result.holdout.noise_floor
    if seed == 0 and name in SWEPT:
        sweep = {p: nf.SimulatedAnnealing(p=p, **bounds) for p in PENALTIES}
        case["penalties"] = {p: repaired(model, dataset, search, seed)[1] for p, search in sweep.items()}
    return case


def brute_force(seed, most):
    """Table 7: Adult with two layers of 16."""
    options, dataset = prepare(["dataset=adult", "model.hidden=[16,16]"], seed)
    model, case = train(options, dataset), {}
    for kind in (nf.Exhaustive, nf.SimulatedAnnealing, nf.RandomWalk):
        result, case[kind.name] = repaired(model, dataset, kind(min_dropped=4, max_dropped=most), seed)
        case[kind.name]["before"] = result.before.gap
    return case


def saved(path, job, *arguments):
    if not path.exists():
        write_text(path, json.dumps(job(*arguments)))
        print("finished", path.stem, flush=True)
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two seeds, 5,000 steps, and a smaller Table 7")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--steps", type=int, help="for sa and rw; 100,000, which is their own default")
    parser.add_argument("--jobs", type=int, default=-1, help="processes, each on one core")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    options = parser.parse_args()
    seeds, steps, most = (2, 5000, 7) if options.quick else (10, 100_000, 9)
    seeds, steps = options.seeds or seeds, options.steps or steps
    folder = options.out / f"{steps}-steps"
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:  # A missing file should show now, and not after an hour.
        prepare(BENCHMARKS[name], 0)

    keys = [(name, seed) for seed in range(seeds) for name in options.only]
    calls = [partial(saved, options.out / f"brute-force-{most}.json", brute_force, 0, most)]
    calls += [partial(saved, folder / f"{name}-{seed}.json", one_case, name, seed, steps) for name, seed in keys]
    brute, *results = in_parallel(calls, options.jobs)
    cases = {name: results[index :: len(options.only)] for index, name in enumerate(options.only)}
    text = "\n\n".join(f"### {title}\n\n{table}" for title, table in study_report.tables(cases, brute))
    write_text(folder / "tables.md", text + "\n")
    study_report.draw(cases, folder)
    print(f"{text}\n\nGaps are in points. The tables and the figures are in {folder}.")


if __name__ == "__main__":
    main()
