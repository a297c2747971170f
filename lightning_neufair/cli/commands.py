"""Training and repairing, from checked options to a finished run."""

import inspect
import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_neufair.checks import check_choice, suggest
from lightning_neufair.cli import runs
from lightning_neufair.cli.config import RepairConfig, SearchConfig, TrainConfig
from lightning_neufair.cli.overview import overview
from lightning_neufair.data.dataset import Dataset
from lightning_neufair.data.splits import VALIDATION
from lightning_neufair.repair import check_batch
from lightning_neufair.report.text import summary
from lightning_neufair.search.annealing import RandomWalk, SimulatedAnnealing
from lightning_neufair.search.base import Search
from lightning_neufair.search.exhaustive import Exhaustive, SingleNeuron
from lightning_neufair.search.guided import GuidedAnnealing
from lightning_neufair.search.rescaling import Rescaling
from lightning_neufair.settings import Settings
from lightning_neufair.tabular import TableModel, described, prepare_repair
from lightning_neufair.tradeoff import Frontier
from lightning_neufair.training.classifier import Classifier
from lightning_neufair.training.fit import UNREPAIRED_FILE, fit

SEARCHES: dict[str, Any] = {
    kind.name: kind for kind in (GuidedAnnealing, SimulatedAnnealing, RandomWalk, SingleNeuron, Exhaustive, Rescaling)
}


def train(options: TrainConfig, folder: Path) -> None:
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first_rank:
        runs.check_unused(folder)
    search = build_search(options.search, options.dataset.max_dropped, options.frontier)
    repair_options: dict[str, Any] = {
        "metric": options.metric,
        "hold": options.hold,
        "layers": options.layers,
        "seed": options.seed,
    }
    settings = Settings(**repair_options)
    _check_trainer_options(options.trainer)

    dataset = Dataset.build(options.dataset, options.seed)
    if is_first_rank:
        print(overview(dataset), flush=True)
    untrained = Classifier(dataset.task.encoding.width, options.model.hidden).eval()
    check_batch(settings.scorer(untrained), dataset.batches(VALIDATION)[0], settings)
    regularizer = regularizer_options(options, dataset)
    try:
        trained = fit(dataset, options.model, options.optimizer, regularizer, options.trainer, options.seed, folder)
    except MisconfigurationException as error:
        raise ValueError(f"The trainer's options do not work: {error}") from error
    except SystemExit as stop:  # How Lightning passes on Ctrl-C.
        raise KeyboardInterrupt from stop
    if trained is None:
        return
    print(trained.selection, flush=True)
    # A search that fails or is interrupted must leave the training in a form that repair.py can take.
    unrepaired = folder / UNREPAIRED_FILE
    measured = prepare_repair(trained.model, dataset, **repair_options).run(None)
    TableModel(trained.model, dataset.task, described(measured, dataset), trained.checkpoint).save(unrepaired)
    try:
        _repair_and_write(trained.model, trained.checkpoint, dataset, search, repair_options, options, folder)
    except (ValueError, OSError) as error:
        raise ValueError(f"{error} The training is kept: repair it with run={runs.shown(unrepaired)}") from error
    unrepaired.unlink()


def repair(options: RepairConfig, folder: Path) -> None:
    runs.check_unused(folder)
    source = runs.latest(Path(options.runs)) if options.run is None else Path(options.run).expanduser()
    earlier = TableModel.load(source)
    task, criteria = earlier.task, earlier.result.searched.criteria
    search = build_search(options.search, task.recipe.max_dropped, options.frontier)
    repair_options: dict[str, Any] = {
        "metric": options.metric or criteria.metric,
        "hold": options.hold or criteria.hold,
        "layers": options.layers,
        "seed": earlier.result.provenance["seed"] if options.seed is None else options.seed,
    }
    Settings(**repair_options)
    print(
        f"Starting from the unrepaired weights of {runs.shown(source)} ({earlier.result.provenance['data']}).",
        flush=True,
    )
    if options.data is not None:
        task = replace(task, recipe=replace(task.recipe, path=str(Path(options.data).expanduser().absolute())))
    dataset = Dataset.rebuild(task)
    earlier.result.mask.undo(earlier.model)
    options = replace(options, run=str(source.absolute()))
    _repair_and_write(earlier.model, earlier.checkpoint, dataset, search, repair_options, options, folder)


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
    if issubclass(kind, RandomWalk | Exhaustive):
        given = {"max_dropped": paper_bound} | given
    search = kind(**{name: value for name, value in given.items() if name in known})
    for t in frontier or ():
        replace(search, t=t)  # Checks t.
    return search


def regularizer_options(options: TrainConfig, dataset: Dataset) -> dict[str, Any] | None:
    """The keywords of the classifier's `MomentRegularizer`, if it has one."""
    given = {name: value for name, value in asdict(options.regularizer).items() if value is not None}
    if not given.pop("enabled"):
        if given:
            raise ValueError(f"regularizer.{next(iter(given))} needs regularizer=moments. Add that to the command.")
        return None
    groups = list(range(len(dataset.rows.group_names)))
    return given | {"metric": options.metric, "groups": groups, "favorable": dataset.task.classes.favorable}


def _check_trainer_options(options: dict[str, Any]) -> None:
    known = set(inspect.signature(Trainer).parameters) - {"callbacks", "default_root_dir"}
    for name in options.keys() - known:
        raise ValueError(f"There is no option trainer.{name}. {suggest(name, sorted(known))}")


def _repair_and_write(
    model: Classifier,
    checkpoint: dict[str, Any],
    dataset: Dataset,
    search: Search | None,
    repair_options: dict[str, Any],
    options: TrainConfig | RepairConfig,
    folder: Path,
) -> None:
    prepared = prepare_repair(model, dataset, search=search, **repair_options)
    frontier = Frontier.explore(prepared, options.frontier) if options.frontier else None
    if frontier is not None and search is not None and search.t in frontier.results:
        result = frontier[search.t]
        result.mask.apply(model)
    else:
        result = prepared.run(search)
    result = described(result, dataset)
    written = runs.write_run(folder, TableModel(model, dataset.task, result, checkpoint), options, frontier)
    if frontier is not None:
        print(f"\n{frontier}\nTo take a point, repair again with search.t= set to it.")
    print(f"\n{summary(result)}\n{runs.list_written(written)}")
