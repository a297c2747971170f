"""Scoring a file with a finished run."""

from dataclasses import fields, replace
from pathlib import Path

import pandas as pd

from lightning_neufair.cli import runs
from lightning_neufair.cli.config import PredictConfig
from lightning_neufair.repair.result import RepairResult
from lightning_neufair.report.text import summary, wrap
from lightning_neufair.report.words import action
from lightning_neufair.support.checks import counted
from lightning_neufair.support.errors import InputError
from lightning_neufair.tabular.config import FileFormat
from lightning_neufair.tabular.dataset import checksum
from lightning_neufair.tabular.features.encoding import Inputs
from lightning_neufair.tabular.io.reading import check_input, read_table
from lightning_neufair.tabular.io.writing import check_output, write_table
from lightning_neufair.tabular.model import PREDICTION, TableModel


def predict(options: PredictConfig) -> None:
    source, output = check_input(Path(options.input).expanduser()), Path(options.output).expanduser()
    reports = output.with_suffix(".report.html"), output.with_suffix(".report.json")
    check_output(output)
    model = TableModel.load(Path(options.run).expanduser())
    run = Path(options.run).expanduser()
    kept = [
        source,
        Path(model.schema.config.path or source),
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
    inputs, notes = model.schema.encoding.encode(table, options)
    for note in notes:
        print(wrap(note))
    scored = model.with_predictions(table, inputs)
    write_table(scored, output)
    decided = "; ".join(f"{value} {size:,}" for value, size in scored[PREDICTION].value_counts().sort_index().items())
    print(wrap(f"Scored {counted(len(table), 'row')}: {decided}."))

    written = [output]
    try:
        result = _audit(model, table, inputs, options, digest)
    except InputError as error:
        print(wrap(f"{action(model.result)} There is no fairness report for these rows. {error}"))
        if reports[0].exists():
            print(wrap(f"{reports[0]} is from an earlier scoring, and does not describe these rows."))
    else:
        written += runs.write_reports(result, *reports)
        print(f"\n{summary(result)}")
    print(runs.list_written(written))


def _audit(model: TableModel, table: pd.DataFrame, inputs: Inputs, options: PredictConfig, digest: str) -> RepairResult:
    result = model.audit_encoded(table, inputs, options)
    return result.with_setup(scored_data=f"{Path(options.input).name} (sha256 {digest})")
