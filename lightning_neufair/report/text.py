"""A result for the terminal."""

import textwrap

from tabulate import tabulate

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.report.cautions import cautions
from lightning_neufair.report.formats import TITLES, points, printable
from lightning_neufair.report.tables import Table, figure_row, group_table, shown_scores, widest_table
from lightning_neufair.report.words import gate, verdict
from lightning_neufair.results.result import RepairRecord

WIDTH = 110
MOST_GROUPS, MOST_RATES = 12, 4
HELD_OUT_SCORES = ("f1", "accuracy", "precision", "selection_rate", "auc", "calibration_error")


def wrap(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent="    " if text.startswith(" ") else "")


def laid_out(table: Table) -> str:
    header, *lines = ([printable(cell.replace("→", "->")) for cell in line] for line in table)
    return tabulate(lines, [textwrap.fill(cell, 16) for cell in header], disable_numparse=True)


def details(rows: Comparison) -> list[str]:
    """The widest rates and the largest groups, each after an empty line."""
    largest = sorted(rows.groups, key=lambda group: -rows.before.rates[group].rows)[:MOST_GROUPS]
    tables = [widest_table(rows, MOST_RATES), group_table(rows, [each for each in rows.groups if each in largest])]
    more = [f"The report's page lists all {len(rows.groups)} groups."] * (len(rows.groups) > MOST_GROUPS)
    return [f"\n{laid_out(table)}" for table in tables if table[1:]] + more


def _block(rows: Comparison, title: str) -> Table:
    scores = shown_scores(rows, HELD_OUT_SCORES if rows.held_out else ())
    return [
        [title, "gap (points)", *figure_row(rows, rows.criteria.metric.name), points(rows.noise_floor)],
        *(["", TITLES[name], *figure_row(rows, name), ""] for name in scores),
    ]


def summary(result: RepairRecord) -> str:
    table = [["rows", "[95% interval]", "before", "after", "change", "noise floor"]]
    if result.holdout:
        table += _block(result.holdout, "test (held out)" if result.holdout.held_out else "test (also searched)")
    table += _block(result.searched, "validation (searched)" if result.steps else "validation")
    remarks = filter(
        None, [verdict(result), gate(result.holdout, result.setup.max_gap), *result.notes, *cautions(result)]
    )
    return "\n".join([*map(wrap, remarks), "", laid_out(table), *details(result.holdout or result.searched)])
