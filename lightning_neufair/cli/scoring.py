"""Scoring a file with a finished run."""

from dataclasses import fields, replace
from pathlib import Path

import pandas as pd

from lightning_neufair.cli import runs
from lightning_neufair.cli.config import PredictConfig
from lightning_neufair.repair.options import checked_gap
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.report.formats import decision_rule
from lightning_neufair.report.text import summary, wrap
from lightning_neufair.report.words import action, gate
from lightning_neufair.support.checks import counted
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.features.encoding import Inputs
from lightning_neufair.tabular.features.numbers import NumberReader
from lightning_neufair.tabular.io.non_records import describe
from lightning_neufair.tabular.io.reading import checksum, files_of, read_table
from lightning_neufair.tabular.io.writing import check_output, write_table
from lightning_neufair.tabular.model import PREDICTION, TableModel


def predict(options: PredictConfig) -> bool | None:
    """Return whether the rows pass `max_gap`."""
    max_gap = checked_gap("max_gap", options.max_gap)
    source, output = Path(options.input).expanduser(), Path(options.output).expanduser()
    reports = output.with_suffix(".report.html"), output.with_suffix(".report.json")
    check_output(output)
    files_of(source)
    model = TableModel.load(Path(options.run).expanduser())
    run = Path(options.run).expanduser()
    kept = [
        source,
        Path((model.training and model.training.path) or source),
        *((run if run.is_dir() else run.parent) / name for name in runs.FILES),
    ]
    if any(each.exists() and other.exists() and each.samefile(other) for each in (output, *reports) for other in kept):
        raise InputError(f"output={output} would overwrite the input, the training data or the run. Name another file.")

    digest = checksum([source])
    if digest == model.schema.checksum:  # Then it must be read as it was in training.
        options = replace(
            options, **{field.name: getattr(model.schema.config, field.name) for field in fields(FileFormat)}
        )
    table = read_table(source, options, model.schema.encoding.names)
    records = table.records
    inputs, notes = model.schema.encoding.encode(records, options)
    for note in (
        [f"No decision for {describe(table.non_records, 'line')}."] * bool(table.non_records) + notes + model.warnings
    ):
        print(wrap(note))
    scored, mark = model.with_predictions(table, inputs), "."
    if table.separator:
        usual = "." if table.separator == "," else model.schema.encoding.decimal_mark
        mark = NumberReader(records, options.decimal).table_mark(usual)
    write_table(scored, output, mark)
    told = f"Scored {counted(len(records), 'row')}."
    if model.schema.classes.names:
        sizes = scored.frame[PREDICTION].value_counts().sort_index()
        told = f"{told[:-1]}: {'; '.join(f'{value} {size:,}' for value, size in sizes.items())}. "
        told += decision_rule(model.result.setup.task, model.result.searched)
    print(wrap(told))
    written = [output]
    try:
        result = _audit(model, records, inputs, options, digest).with_setup(max_gap=max_gap)
    except InputError as error:
        print(wrap(f"{action(model.result)} There is no fairness report for these rows. {error} {gate(None, max_gap)}"))
        passed = None if max_gap is None else False
        if reports[0].exists():
            print(wrap(f"{reports[0]} is from an earlier scoring, and does not describe these rows."))
    else:
        passed = result.passed
        written += runs.write_reports(result, *reports)
        print(f"\n{summary(result)}")
    print(runs.list_written(written))
    return passed


def _audit(model: TableModel, table: pd.DataFrame, inputs: Inputs, options: PredictConfig, digest: str) -> RepairResult:
    if model.training is None and digest == model.schema.checksum:
        raise InputError(
            "This is the table that the model was trained on, and only its run's folder tells the test rows."
        )
    result = model.audit_encoded(table, inputs, options)
    return result.with_setup(scored_data=f"{Path(options.input).name} (sha256 {digest})")
