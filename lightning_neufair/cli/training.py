"""Training a classifier and repairing it, from checked options to a finished run."""

import inspect
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_neufair.checks import suggest
from lightning_neufair.cli import runs
from lightning_neufair.cli.config import TrainConfig
from lightning_neufair.cli.overview import overview
from lightning_neufair.cli.repairing import build_search, described, prepare_repair, repair_and_write
from lightning_neufair.data.dataset import Dataset
from lightning_neufair.data.splits import VALIDATION
from lightning_neufair.repair import check_batch
from lightning_neufair.settings import Settings
from lightning_neufair.tabular import TableModel
from lightning_neufair.training.fit import fit
from lightning_neufair.training.perceptron import Perceptron


def train(options: TrainConfig, folder: Path) -> None:
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first_rank:
        runs.check_unused(folder)
    search = build_search(options.search, options.dataset.max_dropped, options.frontier)
    repair_options = {name: getattr(options, name) for name in ("metric", "hold", "target_gap", "layers", "seed")}
    settings = Settings(search=search, **repair_options)
    _check_trainer_options(options.trainer)

    dataset = Dataset.build(options.dataset, options.seed)
    if is_first_rank:
        print(overview(dataset), flush=True)
    untrained = Perceptron(dataset.task.encoding.width, options.model.hidden).eval()
    check_batch(settings.scorer(untrained), dataset.batches(VALIDATION)[0], settings)
    regularizer, best_epoch = regularizer_options(options, dataset), folder / runs.BEST_EPOCH_FILE
    try:
        trained = fit(dataset, options.model, options.optimizer, regularizer, options.trainer, options.seed, best_epoch)
    except MisconfigurationException as error:
        raise ValueError(f"The trainer's options do not work: {error}") from error
    except SystemExit as stop:  # How Lightning passes on Ctrl-C.
        raise KeyboardInterrupt from stop
    if trained is None:
        return
    print(trained.selection, flush=True)

    # A search that fails or is interrupted must leave the training in a form that repair.py can take.
    prepared = prepare_repair(trained.model, dataset, search=search, **repair_options)
    start = TableModel(trained.model, dataset.task, described(prepared.run(None), dataset), trained.checkpoint)
    start.save(unrepaired := folder / runs.UNREPAIRED_FILE)
    best_epoch.unlink()
    try:
        repair_and_write(prepared, search, start, dataset, options, folder)
    except (ValueError, OSError) as error:
        raise ValueError(f"{error} The training is kept: repair it with run={runs.shown(unrepaired)}") from error
    unrepaired.unlink()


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
