"""Auditing the scores or the decisions in a table."""

from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lightning_neufair.cli import runs
from lightning_neufair.cli.config import AuditConfig
from lightning_neufair.repair.audit import audit as audit_arrays
from lightning_neufair.report.audit import AuditResult
from lightning_neufair.support.checks import counted
from lightning_neufair.support.errors import InputError, UserError
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features.merging import check_options
from lightning_neufair.tabular.features.targets import Classes, read_numbers
from lightning_neufair.tabular.io.non_records import describe
from lightning_neufair.tabular.io.reading import checksum, read_table
from lightning_neufair.tabular.rows import Outcomes


def audit(options: AuditConfig) -> bool | None:
    """Return whether the rows pass `max_gap`."""
    source, output = Path(options.input).expanduser(), options.output and Path(options.output).expanduser()
    _check(options, output)
    wanted = [options.score, options.decision, options.target, *as_list(options.protected)]
    table = read_table(source, options, list(filter(None, wanted)))
    try:
        result = _audit(table.records, options)
    except UserError as error:  # The table's readers speak of the training command's options.
        raise InputError(_in_own_words(str(error))) from error
    notes = [f"Left out: {describe(table.non_records, 'line')}."] * bool(table.non_records) + result.notes
    result = replace(
        result, notes=list(map(_in_own_words, notes)), source=f"{source.name} (sha256 {checksum([source])})"
    )
    print(result)
    if output:
        print(runs.list_written(runs.write_reports(result, output.with_suffix(".html"), output.with_suffix(".json"))))
    return result.passed


def _in_own_words(message: str) -> str:
    return message.replace("dataset.", "").replace("train with", "add").replace("the model knows", "the target has")


def _check(options: AuditConfig, output: Path | str | None) -> None:
    if (options.score is None) == (options.decision is None):
        raise InputError("Name the model's column with either score= or decision=.")
    needs = {"multiclass": "decision", "regression": "score"}.get(options.task)
    if needs and getattr(options, needs) is None:
        raise InputError(f"task={options.task} takes the model's predictions from {needs}=. Name that column.")
    if options.threshold is not None and (options.decision or needs):
        raise InputError("threshold= is for the score of a binary task. Leave it out.")
    if output and (Path(output).suffix not in (".html", ".json") or not Path(output).parent.is_dir()):
        raise InputError(f"output={output} must end in .html or .json, in a folder that exists. Both are written.")


def _audit(table: pd.DataFrame, options: AuditConfig) -> AuditResult:
    shared = {field.name for field in fields(DatasetConfig)}
    config = DatasetConfig(**{name: value for name, value in asdict(options).items() if name in shared})
    check_options(table, config)
    classes, names = _classes(table, config, options)
    outcomes = Outcomes.read(table, classes, config, all_present=True)
    outputs, kind = _outputs(table, config, options, classes)
    rows, notes = (outcomes.labels >= 0) & ~np.isnan(outputs), outcomes.notes
    if unscored := int((np.isnan(outputs) & (outcomes.labels >= 0)).sum()):
        notes = [*notes, f"Left out: {counted(unscored, 'row')} with no {options.score or options.decision!r}."]
    if not outcomes.groups.can_compare(rows):
        raise InputError("An audit needs rows from two groups or more. Check protected=, cuts= and groups=.")
    targets, groups, *weights = outcomes[torch.from_numpy(rows)]
    numbers = outcomes.groups.numbers
    result = audit_arrays(
        outputs[rows],
        None if options.target is None else targets,
        groups,
        scores=kind,
        threshold=options.threshold,
        task=options.task,
        metric=options.metric,
        favorable=classes.favorable,
        weights=next(iter(weights), None),
        compared=numbers.get(None, numbers),
        max_gap=options.max_gap,
    )
    axes = replace(result.rows.axes, groups=outcomes.groups.names, classes=names or None)
    return replace(result, rows=replace(result.rows, axes=axes), notes=notes + result.notes)


def _classes(table: pd.DataFrame, config: DatasetConfig, options: AuditConfig) -> tuple[Classes, list[str]]:
    """The values of the target, or else of the decisions, and their names for the report."""
    if options.target is not None or options.task == "regression":
        column, classes = options.target, Classes.find(table, replace(config, target=options.target or options.score))
    elif options.decision is not None:
        own = replace(config, target=options.decision, positive=options.selected or options.positive)
        column, classes = options.decision, Classes.find(table, own)
    elif options.favorable in (None, "0", "1"):
        favorable = None if options.favorable is None else int(options.favorable)
        return Classes(["0", "1"], favorable), ["a low score", "a high score"]
    else:
        raise InputError("Without a target, favorable= is 1 if a high score is good for the person, and else 0.")
    return classes, [f"{column} = {name}" for name in classes.names]


def _outputs(
    table: pd.DataFrame, config: DatasetConfig, options: AuditConfig, classes: Classes
) -> tuple[np.ndarray, str | None]:
    """The model's column as numbers, with NaN where it is empty, and their kind."""
    if options.decision is not None:
        own = replace(config, target=options.decision, positive=options.selected, favorable=None)
        try:
            decisions = (Classes.find(table, own) if options.selected else classes).labels(table, own)
        except InputError as error:
            advice = " Say which decision predicts the positive value with selected=." * (options.task == "binary")
            raise InputError(
                str(error).replace("The target", "The decision") + advice * (not options.selected)
            ) from error
        return np.where(decisions < 0, np.nan, decisions), "decisions"
    scores = read_numbers(table, options.score, options.decimal, "score")
    if options.task == "regression":
        return scores, None
    if not ((scores < 0) | (scores > 1)).any():
        return scores, "probabilities"
    if options.threshold is None:
        raise InputError(
            f"{options.score!r} is not a probability. Say above which score the decision is 1 with threshold=."
        )
    return scores, "raw"
