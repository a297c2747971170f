"""Auditing the scores or the decisions in a table."""

from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lightning_neufair.cli import runs
from lightning_neufair.cli.config import AuditConfig
from lightning_neufair.metrics.rates import FEWEST_ROWS
from lightning_neufair.repair.audit import audit as audit_arrays
from lightning_neufair.report.audit import AuditResult
from lightning_neufair.support.checks import counted
from lightning_neufair.support.errors import InputError, UserError
from lightning_neufair.tabular.config import DatasetConfig, as_list
from lightning_neufair.tabular.features.groups import Groups
from lightning_neufair.tabular.features.merging import check_options, merged_values, place_of
from lightning_neufair.tabular.features.targets import Classes, read_numbers
from lightning_neufair.tabular.features.text import find_column
from lightning_neufair.tabular.io.non_records import describe
from lightning_neufair.tabular.io.reading import checksum, read_table
from lightning_neufair.tabular.rows import Outcomes

UNEVEN_LOSS = 0.05  # Between two groups' shares of rows left out.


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
    if (unscored := np.isnan(outputs) & (outcomes.labels >= 0)).any():
        column = options.score or options.decision
        notes = [*notes, f"Left out: {counted(int(unscored.sum()), 'row')} with no {column!r}."]
    notes = notes + _uneven_losses(outcomes.groups, rows)
    if kind == "raw":
        ends = f"{np.nanmin(outputs):g} to {np.nanmax(outputs):g}"
        notes.append(f"{options.score!r} runs from {ends}, so it and the threshold are points and not probabilities.")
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
        if options.task == "binary":
            selected = options.selected or options.positive
            if selected is None:
                raise InputError(f"Say which value of {options.decision!r} selects a person with selected=.")
            is_good = (
                None if options.favorable is None else _is_value(table, config, options.decision, options.favorable)
            )
            was_selected = _is_value(table, config, options.decision, selected)
            favorable = None if is_good is None else int(np.array_equal(is_good, was_selected, equal_nan=True))
            return Classes(["0", "1"], favorable), [f"{options.decision} {sign} {selected}" for sign in ("≠", "=")]
        column, classes = options.decision, Classes.find(table, replace(config, target=options.decision))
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
        if options.task == "binary" and (options.selected or options.target is None):
            return _is_value(table, config, options.decision, options.selected or options.positive), "decisions"
        try:
            decisions = classes.labels(table, replace(config, target=options.decision))
        except InputError as error:
            advice = " Say which decision predicts the positive value with selected=." * (options.task == "binary")
            raise InputError(str(error).replace("The target", "The decision") + advice) from error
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


def _is_value(table: pd.DataFrame, config: DatasetConfig, column: str, value: str) -> np.ndarray:
    """1 where a column has the value, 0 where it has any other, and NaN where it is empty."""
    values = merged_values(table, find_column(table.columns, column, "decision"), config)
    return np.where(values.codes < 0, np.nan, values.codes == place_of(values, value, f"The option for {column!r}"))


def _uneven_losses(groups: Groups, used: np.ndarray) -> list[str]:
    """Rows that are missing mostly from one group can hide a gap."""
    notes = []
    for attribute in groups.attributes.values():
        sizes, lost = (np.bincount(attribute.codes + 1, each, len(attribute.names) + 1)[1:] for each in (None, ~used))
        shares = np.where(sizes >= FEWEST_ROWS, lost / sizes.clip(min=1), np.nan)
        if np.fmax.reduce(shares) - np.fmin.reduce(shares) > UNEVEN_LOSS:
            most, least = (
                f"{shares[at]:.0%} of {attribute.names[at]}" for at in (np.nanargmax(shares), np.nanargmin(shares))
            )
            notes.append(f"The rows left out are {most} and {least}, which can hide a gap or make one.")
    return notes
