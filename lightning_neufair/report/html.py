"""A result as one self-contained page. Every value is escaped, and the page runs no script."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.rates import FEWEST_ROWS
from lightning_neufair.report import formats, plots, tables, words
from lightning_neufair.report.cautions import cautions
from lightning_neufair.report.data import provenance
from lightning_neufair.results.result import RepairRecord


def _image(plot: Callable[..., Figure], *arguments: Any) -> str:
    """An SVG inside an <img>, where it can run nothing. Its text is drawn with the reader's own fonts."""
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "neufair", "text.usetex": False}),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # About glyphs in matplotlib's font.
    ):
        plot(*arguments).savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def page(template: str, rows: Comparison, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(str(__package__), "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"points": formats.points, "decimal": formats.decimal, "count": "{:,}".format}
    environment.filters |= {"capitalised": formats.capitalised, "group": formats.group_name}
    environment.globals |= {"formats": formats, "tables": tables, "words": words, "plots": plots, "image": _image}
    return environment.get_template(f"{template}.html.jinja").render(rows=rows, fewest_rows=FEWEST_ROWS, **values)


def render(result: RepairRecord) -> str:
    return page(
        "repair",
        result.holdout or result.searched,
        result=result,
        about=provenance(result),
        verdict=words.verdict(result),
        gate=words.gate(result.holdout, result.setup.max_gap),
        is_good=result.repaired and result.passed is not False,
        cautions=[*cautions(result), *result.notes],
    )
