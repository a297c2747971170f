"""Training a classifier and repairing it, from checked options to a finished run."""

import inspect
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_neufair.cli import runs
from lightning_neufair.cli.config import TrainConfig
from lightning_neufair.cli.overview import overview
from lightning_neufair.cli.repairing import build_search, repair_and_write
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import check_model
from lightning_neufair.support.checks import suggest
from lightning_neufair.support.errors import InputError, UserError
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.model import TableModel
from lightning_neufair.tabular.repairing import described, prepare_repair, repair_options
from lightning_neufair.tabular.splitting import VALIDATION
from lightning_neufair.tabular.training.calibration import calibrate
from lightning_neufair.tabular.training.fit import fit
from lightning_neufair.tabular.training.perceptron import Perceptron


def train(options: TrainConfig, folder: Path) -> bool | None:
    """Return whether the run passes its `max_gap`."""
    is_first_rank = os.environ.get("LOCAL_RANK", "0") == "0"
    with runs.claimed(folder) if is_first_rank else nullcontext():
        return _train(options, folder, is_first_rank)


def _train(options: TrainConfig, folder: Path, is_first_rank: bool) -> bool | None:
    search = build_search(options.search, options.dataset.max_dropped, options.frontier)
    names = ("metric", "hold", "target_gap", "max_gap", "layers", "seed")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    RepairOptions(search=search, task="regression" if options.dataset.task == "regression" else None, **given)
    _check_trainer_options(options.trainer)

    dataset = Dataset.build(options.dataset, options.seed)
    if is_first_rank:
        print(overview(dataset), flush=True)
    untrained = Perceptron(dataset.schema.encoding.width, options.model.hidden, outputs=dataset.schema.outputs).eval()
    repair_settings = repair_options(dataset, search=search, **given)
    check_model(repair_settings.scorer(untrained), dataset.batches(VALIDATION), repair_settings)
    regularizer, best_epoch = options.regularizer_keywords(), folder / runs.BEST_EPOCH_FILE
    try:
        trained = fit(dataset, options.model, options.optimizer, regularizer, options.trainer, options.seed, best_epoch)
    except SystemExit as stop:  # How Lightning passes on Ctrl-C.
        raise KeyboardInterrupt from stop
    if trained is None:
        return None
    print(trained.selection, flush=True)
    threshold = calibrate(trained.model, dataset.batches(VALIDATION))

    # A search that fails or is interrupted must leave the training in a form that repair.py can take.
    prepared = prepare_repair(trained.model, dataset, search=search, threshold=threshold, **given)
    result = described(prepared.run(None), dataset, dataset.group_accuracy)
    start = TableModel(trained.model, dataset.schema, dataset.training, result, trained.checkpoint)
    start.save(unrepaired := folder / runs.UNREPAIRED_FILE)
    best_epoch.unlink()
    try:
        passed = repair_and_write(prepared, search, start, dataset, options, folder)
    except (UserError, OSError) as error:
        raise InputError(f"{error} The training is kept: repair it with run={runs.shown(unrepaired)}") from error
    unrepaired.unlink()
    return passed


def _check_trainer_options(options: dict[str, Any]) -> None:
    known = set(inspect.signature(Trainer).parameters) - {"callbacks", "default_root_dir"}
    for name in options.keys() - known:
        raise InputError(f"There is no option trainer.{name}. {suggest(name, sorted(known))}")
