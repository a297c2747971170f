"""Repairing a network that was trained on a table."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.repair.options import RepairOptions
from lightning_neufair.repair.repair import Repair
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.tabular.config import as_list
from lightning_neufair.tabular.dataset import Dataset
from lightning_neufair.tabular.features.groups import Groups
from lightning_neufair.tabular.rows import step
from lightning_neufair.tabular.schema import TableSchema
from lightning_neufair.tabular.splitting import TEST, TRAIN, VALIDATION
from lightning_neufair.tabular.training.perceptron import Perceptron


def repair_options(dataset: Dataset, **options: Any) -> RepairOptions:
    schema, numbers = dataset.schema, dataset.groups.numbers
    fixed: dict[str, Any] = {"task": schema.config.task, "favorable": schema.classes.favorable, "scores": "logits"}
    return RepairOptions(step=step, groups=numbers.get(None, numbers), **fixed, **options)


def named(rows: Comparison, schema: TableSchema, groups: Groups) -> Comparison:
    """Put the table's own names into the figures."""
    classes = [f"{schema.config.target} = {name}" for name in schema.classes.names] or None
    return replace(rows, axes=replace(rows.axes, groups=groups.names, classes=classes))


def prepare_repair(model: Perceptron, dataset: Dataset, **options: Any) -> Repair:
    """Set up a search on the validation and training rows, with the test rows held out."""
    checked = repair_options(dataset, **options)
    validation, training, test = (dataset.batches(split) for split in (VALIDATION, TRAIN, TEST))
    extra = training if checked.chosen_search.uses_extra_data else None
    return Repair(checked.scorer(model), validation, extra, test, checked, ProcessGroup())


def described(result: RepairResult, dataset: Dataset, group_accuracy: float | None) -> RepairResult:
    schema = dataset.schema
    result = result.with_setup(
        data=Path(dataset.training.path).name if dataset.training.path else schema.config.name,
        data_checksum=schema.checksum,
        inputs=list(map(str, schema.encoding.names)),
        protected=", ".join(map(str, as_list(schema.config.protected))),
        sees_protected=schema.sees_protected,
        group_accuracy=group_accuracy,
    )
    return replace(
        result,
        searched=named(result.searched, schema, dataset.groups),
        holdout=result.holdout and named(result.holdout, schema, dataset.groups),
        notes=[*schema.warnings, *result.notes],
    )
