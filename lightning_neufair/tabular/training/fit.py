"""Training a classifier on a dataset, and keeping its best epoch."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm.auto import tqdm
from typing_extensions import override

from lightning_neufair.results.checkpoint import read_checkpoint
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.splitting import TRAIN
from lightning_neufair.tabular.training.classifier import Classifier
from lightning_neufair.tabular.training.datamodule import TableDataModule
from lightning_neufair.tabular.training.options import Architecture, Optimization
from lightning_neufair.tabular.training.perceptron import Perceptron, restore


class Trained(NamedTuple):
    model: Perceptron
    checkpoint: dict[str, Any]
    selection: str  # Which epoch was kept, and why.


class _EpochBar(Callback):
    """One bar for the whole fit: an epoch here takes a fraction of a second."""

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hidden = not (trainer.is_global_zero and sys.stderr.isatty())
        self.bar = tqdm(desc="Training", total=trainer.max_epochs, unit="epoch", leave=False, disable=hidden)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        name = str(pl_module.score_name)
        self.bar.set_postfix({name: float(trainer.callback_metrics.get(name, torch.nan))}, refresh=False)
        self.bar.update()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()


def fit(
    dataset: Dataset,
    architecture: Architecture,
    optimization: Optimization,
    regularizer: dict[str, Any] | None,
    trainer_options: dict[str, Any],
    seed: int,
    path: Path,
) -> Trained | None:
    """Train, writing the best epoch to `path`. Only the first rank gets the result."""
    labels, task = dataset.rows.outcomes.targets[dataset.splits == TRAIN], dataset.schema.config.task
    outputs, scale, balance = dataset.schema.outputs, None, 1.0
    if task == "binary":
        balance = float((labels == 0).sum() / labels.sum()) ** optimization.balance
    elif task == "regression":
        scale = [float(labels.mean()), float(labels.std())]
    if regularizer is not None:
        if None not in dataset.groups.numbers:
            raise InputError("regularizer=moments takes one set of groups. Leave out dataset.crossed=false.")
        regularizer = regularizer | {
            "groups": dataset.groups.numbers[None],
            "favorable": dataset.schema.classes.favorable,
        }
        regularizer |= {"task": task, "num_classes": outputs if task == "multiclass" else None}
    torch.manual_seed(seed)
    classifier = Classifier(
        inputs=dataset.schema.encoding.width,
        hidden=architecture.hidden,
        dropout=architecture.dropout,
        optimizer=optimization.name,
        lr=optimization.lr,
        weight_decay=optimization.weight_decay,
        decay=optimization.decay,
        positive_weight=balance,
        outputs=outputs,
        target_scale=scale,
        regularizer=regularizer,
    )
    saver = ModelCheckpoint(path.parent, path.stem, monitor="val_selection", mode="max", enable_version_counter=False)
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options: dict[str, Any] = (
        defaults | trainer_options | {"default_root_dir": path.parent, "callbacks": [saver, _EpochBar()]}
    )
    if options.get("max_epochs") is None:
        options["max_epochs"] = optimization.num_epochs(len(labels))
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"The trainer's options do not work: {error}") from error
    trainer.fit(classifier, TableDataModule(dataset, optimization.batch_rows(len(labels)), optimization.even_sampling))
    if dist.is_available() and dist.is_initialized():
        # Lightning does this for NCCL alone, and gloo's threads can abort the interpreter as it exits.
        dist.destroy_process_group()
    if not trainer.is_global_zero:
        return None
    if not saver.best_model_path:
        raise InputError(
            "Training ended before any validation, so there is no model to keep. Train for an epoch or more."
        )

    checkpoint = read_checkpoint(saver.best_model_path)
    model, name = restore(checkpoint), "R²" if scale else "F1"
    if scale:
        model.rescale_output(gain=scale[1], shift=scale[0])
    score = next(state["best_model_score"] for state in checkpoint["callbacks"].values() if "best_model_score" in state)
    selection = f"Kept epoch {checkpoint['epoch'] + 1} of {options['max_epochs']}: "
    if model.regularizer is None or model.regularizer.weights is not None:
        return Trained(model, checkpoint, f"{selection}the best validation {name}, {score:.3f}.")
    tolerance = f"the tolerance of {model.regularizer.tolerance:g}"
    if score >= 0:
        selection += f"the best validation {name}, {score:.3f}, among epochs whose training moments met {tolerance}."
    else:
        selection += f"no epoch's training moments met {tolerance}, and this one came nearest, at {-score:.3f}."
    return Trained(model, checkpoint, selection)
