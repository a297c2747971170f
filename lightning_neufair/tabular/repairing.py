"""Repairing a network that was trained on a table."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import Repair
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.tabular.config import as_list
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION
from lightning_neufair.tabular.training.perceptron import Perceptron


def prepare_repair(model: Perceptron, dataset: Dataset, **options: Any) -> Repair:
    """Set up a search on the validation and training rows, with the test rows held out."""
    groups = list(range(len(dataset.rows.group_names)))
    checked = RepairOptions(groups=groups, favorable=dataset.schema.classes.favorable, scores="logits", **options)
    validation, training, test = (dataset.batches(split) for split in (VALIDATION, TRAIN, TEST))
    extra = training if checked.chosen_search.uses_extra_data else None
    return Repair(checked.scorer(model), validation, extra, test, checked, ProcessGroup())


def described(result: RepairResult, dataset: Dataset, group_accuracy: float | None) -> RepairResult:
    """Put the table's own names into a result."""
    schema, names = dataset.schema, list(dataset.rows.group_names)
    result = result.with_setup(
        data=Path(dataset.training.path).name if dataset.training.path else schema.config.name,
        data_checksum=schema.checksum,
        labels=[f"{schema.config.target} = {name}" for name in schema.classes.names],
        protected=", ".join(map(str, as_list(schema.config.protected))),
        sees_protected=schema.sees_protected,
        group_accuracy=group_accuracy,
    )
    return replace(
        result,
        searched=replace(result.searched, groups=[*names]),
        holdout=result.holdout and replace(result.holdout, groups=[*names]),
        notes=[*schema.warnings, *result.notes],
    )
