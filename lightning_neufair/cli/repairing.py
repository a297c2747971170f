"""Repairing a network that was trained on a table, from checked options to a finished run."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from lightning_neufair.checks import check_choice
from lightning_neufair.cli import runs
from lightning_neufair.cli.config import RepairConfig, SearchConfig, TrainConfig
from lightning_neufair.data.dataset import Dataset
from lightning_neufair.data.recipe import as_list
from lightning_neufair.data.splits import TEST, TRAIN, VALIDATION
from lightning_neufair.repair import Repair
from lightning_neufair.report.text import summary
from lightning_neufair.result import RepairResult
from lightning_neufair.search.base import Search
from lightning_neufair.search.gradient.dropping import GuidedAnnealing
from lightning_neufair.search.gradient.rescaling import Rescaling
from lightning_neufair.search.gradient.tuning import WeightTuning
from lightning_neufair.search.paper.annealing import RandomWalk, SimulatedAnnealing
from lightning_neufair.search.paper.base import BoundedSearch
from lightning_neufair.search.paper.exhaustive import Exhaustive, SingleNeuron
from lightning_neufair.settings import Settings
from lightning_neufair.tabular import TableModel
from lightning_neufair.team import Team
from lightning_neufair.tradeoff import Frontier
from lightning_neufair.training.perceptron import Perceptron

SEARCHES: dict[str, Any] = {
    kind.name: kind
    for kind in (GuidedAnnealing, SimulatedAnnealing, RandomWalk, SingleNeuron, Exhaustive, Rescaling, WeightTuning)
}


def repair(options: RepairConfig, folder: Path) -> None:
    runs.check_unused(folder)
    source = runs.latest(Path(options.runs)) if options.run is None else Path(options.run).expanduser()
    earlier = TableModel.load(source)
    task, criteria = earlier.task, earlier.result.searched.criteria
    search = build_search(options.search, task.recipe.max_dropped, options.frontier)
    repair_options: dict[str, Any] = {
        "metric": options.metric or criteria.metric,
        "layers": options.layers,
    }
    for name in ("hold", "target_gap", "seed"):
        repair_options[name] = (
            earlier.result.provenance[name] if getattr(options, name) is None else getattr(options, name)
        )
    Settings(**repair_options)
    print(
        f"Starting from the unrepaired weights of {runs.shown(source)} ({earlier.result.provenance['data']}).",
        flush=True,
    )
    if options.data is not None:
        task = replace(task, recipe=replace(task.recipe, path=str(Path(options.data).expanduser().absolute())))
    dataset = Dataset.rebuild(task)
    earlier.result.mask.undo(earlier.model)
    prepared = prepare_repair(earlier.model, dataset, search=search, **repair_options)
    repair_and_write(prepared, search, earlier, dataset, replace(options, run=str(source.absolute())), folder)


def build_search(options: SearchConfig, paper_bound: int | None, frontier: list[float] | None) -> Search | None:
    check_choice("search", options.name, [*SEARCHES, "none"])
    if options.name == "none":
        if frontier:
            raise ValueError("A frontier needs a search. Leave out search=none.")
        return None
    kind = SEARCHES[options.name]
    given = {name: value for name, value in asdict(options).items() if value is not None and name != "name"}
    known = {field.name for field in fields(kind)}
    for name in sorted(given.keys() - known):
        # Not an error, so that one sweep can cover several searches.
        print(f"search.{name} has no effect on search={options.name}.")
    if issubclass(kind, BoundedSearch):
        given = {"max_dropped": paper_bound} | given
    search = kind(**{name: value for name, value in given.items() if name in known})
    for t in frontier or ():
        replace(search, t=t)  # Checks t.
    return search


def prepare_repair(model: Perceptron, dataset: Dataset, **options: Any) -> Repair:
    """Set up a search on the validation and training rows, with the test rows held out."""
    groups = list(range(len(dataset.rows.group_names)))
    settings = Settings(groups=groups, favorable=dataset.task.classes.favorable, scores="logits", **options)
    validation, training, test = (dataset.batches(part) for part in (VALIDATION, TRAIN, TEST))
    extra = training if settings.search.uses_extra_data else None
    return Repair(settings.scorer(model), validation, extra, test, settings, Team())


def described(result: RepairResult, dataset: Dataset) -> RepairResult:
    """Put the table's own names into a result."""
    task, names = dataset.task, list(dataset.rows.group_names)
    about = {
        "data": Path(task.recipe.path).name if task.recipe.path else task.recipe.name,
        "data_checksum": task.checksum,
        "labels": [f"{task.recipe.target} = {name}" for name in task.classes.names],
        "protected": ", ".join(map(str, as_list(task.recipe.protected))),
        "sees_protected": task.sees_protected,
    }
    return replace(
        result,
        searched=replace(result.searched, groups=[*names]),
        holdout=result.holdout and replace(result.holdout, groups=[*names]),
        notes=[*task.warnings, *result.notes],
        provenance=result.provenance | about,
    )


def repair_and_write(
    prepared: Repair,
    search: Search | None,
    start: TableModel,
    dataset: Dataset,
    options: TrainConfig | RepairConfig,
    folder: Path,
) -> None:
    frontier = Frontier.explore(prepared, options.frontier) if options.frontier else None
    if frontier is not None and search is not None and search.t in frontier.results:
        result = frontier[search.t]
        result.mask.apply(start.model)
    else:
        result = prepared.run(search)
    result = described(result, dataset)
    if frontier is not None:  # The test rows speak for the point that is taken, and must not help to choose it.
        frontier = Frontier({t: replace(each, holdout=None) for t, each in frontier.results.items()})
    written = runs.write_run(folder, replace(start, task=dataset.task, result=result), options, frontier)
    if frontier is not None:
        print(f"\n{frontier}\nTo take a point, repair again with search.t= set to it.")
    print(f"\n{summary(result)}\n{runs.list_written(written)}")
