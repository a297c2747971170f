"""A result for the terminal."""

import textwrap

from tabulate import tabulate

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.criteria import SCORE_TITLES
from lightning_neufair.report.words import cautions, decimal, points, printable, verdict, with_interval
from lightning_neufair.results.result import RepairRecord

WIDTH = 110


def figure_row(rows: Comparison, name: str) -> list[str]:
    """One figure before and after, and its change, each with its interval where it has one."""
    is_score = name in SCORE_TITLES
    before, after = (getattr(each, name) if is_score else each.gaps[name] for each in (rows.before, rows.after))
    style, intervals = decimal if is_score else points, rows.intervals.get(name)
    if intervals is None:
        return [style(before), style(after), style(after - before, "+")]
    return [
        with_interval(before, intervals.before, style),
        with_interval(after, intervals.after, style),
        with_interval(after - before, intervals.change if rows.repaired else None, style, "+"),
    ]


def _block(rows: Comparison, title: str) -> list[list[str]]:
    scores = dict.fromkeys(["f1", "accuracy", *rows.criteria.hold, "auc"] if rows.held_out else rows.criteria.hold)
    return [
        [title, "gap (points)", *figure_row(rows, rows.criteria.metric), points(rows.noise_floor)],
        *(["", SCORE_TITLES[name], *figure_row(rows, name), ""] for name in scores),
    ]


def wrap(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent="    " if text.startswith(" ") else "")


def summary(result: RepairRecord) -> str:
    lines = []
    if result.holdout:
        lines += _block(result.holdout, "test (held out)" if result.holdout.held_out else "test (also searched)")
    lines += _block(result.searched, "validation (searched)" if result.steps else "validation")
    table = tabulate(
        lines, ["rows", "[95% interval]", "before", "after", "change", "noise floor"], disable_numparse=True
    )
    remarks = [*result.notes, *cautions(result)]
    return "\n".join([wrap(verdict(result)), *map(wrap, remarks), "", table])
