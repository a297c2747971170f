"""Repairing a network that was trained on a table, from checked options to a finished run."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from lightning_neufair.cli import runs
from lightning_neufair.cli.config import RepairConfig, SearchConfig, TrainConfig
from lightning_neufair.repair.frontier import Frontier
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import Repair
from lightning_neufair.report.formats import decision_rule
from lightning_neufair.report.text import summary, wrap
from lightning_neufair.search.base import Search
from lightning_neufair.search.paper.base import BoundedSearch
from lightning_neufair.search.registry import SEARCHES
from lightning_neufair.support.checks import check_choice
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.model import TRAINING_ROWS_FILE, TableModel
from lightning_neufair.tabular.repairing import described, prepare_repair


def repair(options: RepairConfig, folder: Path) -> bool | None:
    """Return whether the run passes its `max_gap`."""
    with runs.claimed(folder):
        return _repair(options, folder)


def _repair(options: RepairConfig, folder: Path) -> bool | None:
    source = runs.latest(Path(options.runs)) if options.run is None else Path(options.run).expanduser()
    earlier = TableModel.load(source)
    schema, criteria = earlier.schema, earlier.result.searched.criteria
    search = build_search(options.search, schema.config.max_dropped, options.frontier)
    repair_options: dict[str, Any] = {
        "metric": options.metric or criteria.metric.name,
        "max_gap": options.max_gap,
        "layers": options.layers,
    }
    for name in ("hold", "target_gap", "seed"):
        repair_options[name] = (
            getattr(earlier.result.setup, name) if getattr(options, name) is None else getattr(options, name)
        )
    RepairOptions(task=schema.config.task, **repair_options)
    print(
        f"Starting from the unrepaired weights of {runs.shown(source)} ({earlier.result.setup.data}).",
        flush=True,
    )
    if (training := earlier.training) is None:
        raise InputError(
            f"{source} is without its {TRAINING_ROWS_FILE}, which tells the test rows from the others. "
            "Name the folder that training wrote with run=."
        )
    if options.data is not None:
        training = replace(training, path=str(Path(options.data).expanduser().absolute()))
    dataset = Dataset.rebuild(schema, training)
    earlier.result.mask.undo(earlier.model)
    prepared = prepare_repair(earlier.model, dataset, search=search, threshold=earlier.threshold, **repair_options)
    return repair_and_write(prepared, search, earlier, dataset, replace(options, run=str(source.absolute())), folder)


def build_search(options: SearchConfig, paper_bound: int | None, frontier: list[float] | None) -> Search | None:
    check_choice("search", options.name, [*SEARCHES, "none"])
    if options.name == "none":
        if frontier:
            raise InputError("A frontier needs a search. Leave out search=none.")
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


def repair_and_write(
    prepared: Repair,
    search: Search | None,
    start: TableModel,
    dataset: Dataset,
    options: TrainConfig | RepairConfig,
    folder: Path,
) -> bool | None:
    frontier = Frontier.explore(prepared, options.frontier) if options.frontier else None
    if frontier is not None and search is not None and search.t in frontier.results:
        result = frontier[search.t]
        result.mask.apply(start.model)
    else:
        result = prepared.run(search)
    result = described(result, dataset, start.result.setup.group_accuracy)
    if frontier is not None:  # The test rows speak for the point that is taken, and must not help to choose it.
        frontier = Frontier({t: replace(each, holdout=None) for t, each in frontier.results.items()})
        result = replace(result, frontier=frontier.results)
    written = runs.write_run(folder, replace(start, training=dataset.training, result=result), options, frontier)
    if frontier is not None:
        print(f"\n{frontier}\nTo take a point, repair again with search.t= set to it.")
    rule = decision_rule(result.setup.task, result.searched)
    print(f"\n{summary(result)}\n\n{wrap(rule)}\n{runs.list_written(written)}")
    return result.passed
