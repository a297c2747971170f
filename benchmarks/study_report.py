"""The study's tables and figures. `cases` maps each benchmark to its seeds' records."""

import math

import numpy as np
from matplotlib.figure import Figure

from common import markdown, mean

WITH_TRAINING = " + training rows"
DEFAULT = f"guided{WITH_TRAINING}"
PEERS = [
    f"{peer}{rows}" for rows in (WITH_TRAINING, "") for peer in ("ThresholdOptimizer", "OxonFair", "one threshold")
]
METHODS = [DEFAULT, f"rescale{WITH_TRAINING}", f"tune{WITH_TRAINING}", "guided", "sa", "rw", "single", *PEERS]
STYLES = {"gap": (2, 100), "f1": (3, 1), "accuracy": (3, 1)}  # Digits and scale.


def tables(cases, brute):
    def column(method, figure, rows="test"):
        """As [benchmark, seed]."""
        return np.array([[case[method][rows][figure] for case in seeds] for seeds in cases.values()])

    def kept(method, figure):
        return column(method, figure) / column("unrepaired", figure)

    def behind(peer):
        differences = column(peer, "gap") - column(DEFAULT, "gap")
        return [*differences, differences.mean(axis=0)]

    def as_in_paper(method, parts):
        columns = [(column(method, figure, rows), style) for rows in parts for figure, style in STYLES.items()]
        lines = [[name, *(mean(each[index], *style) for each, style in columns)] for index, name in enumerate(cases)]
        return markdown(lines, ["", *(head for rows in parts for head in (f"{rows.title()} gap", "F1", "Accuracy"))])

    def summary(method):
        seconds = np.median([case[method]["seconds"] for seeds in cases.values() for case in seeds])
        return [
            method,
            mean(column(method, "gap").mean(axis=0), 2, 100),
            *(mean(kept(method, figure).mean(axis=0), 3) for figure in ("f1", "accuracy")),
            f"{seconds:.2g}",
            "the group, and randomness" if method.startswith("ThresholdOptimizer") else "nothing",
        ]

    def by_benchmark(methods, values, *style):
        return [[method, *(mean(seeds, *style) for seeds in values(method))] for method in methods]

    heads = ["", "Test gap", "F1 kept", "Accuracy kept", "Median seconds", "Needs, beyond the model's inputs"]
    unrepaired = ["unrepaired", mean(column("unrepaired", "gap").mean(axis=0), 2, 100), "1", "1", "", ""]
    yield "Over all benchmarks", markdown([unrepaired, *map(summary, METHODS)], heads)
    gaps = by_benchmark(["unrepaired", *METHODS], lambda method: column(method, "gap"), 1, 100)
    floors = [f"{100 * np.mean([case['noise floor'] for case in seeds]):.1f}" for seeds in cases.values()]
    yield "Test gap", markdown([*gaps, ["noise floor", *floors]], ["", *cases])
    for figure, title in {"f1": "F1", "accuracy": "accuracy"}.items():
        lines = [[method, *(f"{share:.3f}" for share in kept(method, figure).mean(axis=1))] for method in METHODS]
        yield f"Share of test {title} kept", markdown(lines, ["", *cases])
    lines = by_benchmark(PEERS, behind, 1, 100)
    yield f"A peer's test gap minus that of {DEFAULT}, paired by seed", markdown(lines, ["", *cases, "All"])

    yield "Table 3: unrepaired", as_in_paper("unrepaired", ["validation", "test"])
    yield "Table 4: annealing", as_in_paper("sa", ["validation", "test"])
    yield "Table 4: random walk", as_in_paper("rw", ["validation", "test"])
    yield "Table 6: one neuron", as_in_paper("single", ["test"])
    lines = [
        [
            method,
            f"{each['steps']:,}",
            *(f"{100 * gap:.3f}" for gap in (each["before"], each["validation"]["gap"])),
            f"{each['seconds']:.1f}",
        ]
        for method, each in brute.items()
    ]
    yield "Table 7: brute force", markdown(lines, ["", "Masks", "Validation gap before", "After", "Seconds"])


def draw(cases, folder):
    for method, title in {"sa": "Figure 3: simulated annealing", "rw": "Figure 4: random walk"}.items():
        _progress(cases, method, title).savefig(folder / f"progress-{method}.png", dpi=80)
    if swept := {name: seeds[0]["penalties"] for name, seeds in cases.items() if "penalties" in seeds[0]}:
        _penalties(swept).savefig(folder / "penalties.png", dpi=80)


def _progress(cases, method, title):
    rows = math.ceil(len(cases) / 4)
    figure = Figure(figsize=(13, 0.5 + 2.6 * rows), layout="constrained")
    for index, (name, seeds) in enumerate(cases.items()):
        axes = figure.add_subplot(rows, 4, index + 1, title=name, xscale="log")
        for case in seeds:
            history = [(0, case["unrepaired"]["validation"]["gap"]), *case[method]["history"]]
            steps, gaps = np.array([*history, (case[method]["steps"], history[-1][1])]).T
            axes.step(steps + 1, 100 * gaps, "o-", where="post", linewidth=1, markersize=4, markevery=[0])
        axes.set_ylim(bottom=0)
    figure.suptitle(f"{title}, a line for each seed from a dot at its unrepaired gap")
    figure.supxlabel("Step")
    figure.supylabel("Best mask's validation gap (points)")
    return figure


def _penalties(swept):
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    for index, (name, by_penalty) in enumerate(swept.items()):
        axes = figure.add_subplot(1, 4, index + 1, title=name)
        for rows in ("validation", "test"):
            gaps = [100 * record[rows]["gap"] for record in by_penalty.values()]
            axes.plot(list(map(float, by_penalty)), gaps, "o-", label=rows)
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle("Figure 5: the F1 penalty in simulated annealing, on one seed")
    figure.supxlabel("Penalty multiplier p")
    figure.supylabel("Gap (points)")
    return figure
