"""A result as one self-contained page. Every value is escaped, and the page runs no script."""

import base64
import io
import warnings
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure

from lightning_neufair.metrics.criteria import DEFAULT_HOLD, METRICS, SCORE_TITLES
from lightning_neufair.report import plots, words
from lightning_neufair.report.text import figure_row
from lightning_neufair.results.records import write_setup
from lightning_neufair.results.result import RepairRecord


def _image(figure: Figure) -> str:
    """An SVG inside an <img>, where it can run nothing. Its text is drawn with the reader's own fonts."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # About glyphs in matplotlib's font.
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render(result: RepairRecord) -> str:
    rows = result.holdout or result.searched
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "neufair", "text.usetex": False}):
        images = {"rates": _image(plots.rates_plot(rows)), "calibration": _image(plots.calibration_plot(rows))}
        if result.history:
            images["progress"] = _image(plots.progress_plot(result))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"points": words.points, "decimal": words.decimal, "group": words.group_name}
    environment.filters["count"] = "{:,}".format
    template = environment.from_string((resources.files(__package__) / "report.html.jinja").read_text("utf-8"))
    return template.render(
        result=result,
        rows=rows,
        criteria=rows.criteria,
        about=write_setup(result.setup),
        verdict=words.verdict(result),
        cautions=[*words.cautions(result), *result.notes],
        outcomes=[words.outcome_name(result, label) for label in (0, 1)],
        decision_rule=words.decision_rule(result),
        proxy_strength=words.proxy_strength,
        figure_row=figure_row,
        metrics=sorted(METRICS, key=lambda metric: metric != rows.criteria.metric),
        scores={name: SCORE_TITLES[name] for name in (*DEFAULT_HOLD, *rows.criteria.hold)},
        images=images,
    )
