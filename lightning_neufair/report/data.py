"""A result as JSON-ready data. Figures are fractions, and an undefined one is null."""

import math
import re
from dataclasses import asdict
from typing import Any

import numpy as np

from lightning_neufair.metrics.axes import Group
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.model_metrics import Metrics
from lightning_neufair.report.cautions import cautions, harms
from lightning_neufair.report.formats import group_name
from lightning_neufair.report.tables import SHOWN, shown_scores
from lightning_neufair.report.words import verdict
from lightning_neufair.results.records import OTHER_OUTPUTS, write_setup
from lightning_neufair.results.result import RepairRecord

REPORTED = ("gap", *SHOWN, "mse", "tpr_gap", "fpr_gap", "impact_ratio", "selection_ratio", "gaps")
LOGGED_GROUPS = 20


def _named(group: Any) -> dict[str, Any]:
    return {"attribute": group.attribute, "group": group.value} if isinstance(group, Group) else {"group": group}


def metrics_data(metrics: Metrics) -> dict[str, Any]:
    enough: Any = metrics.compared[metrics.criteria.metric.name].enough_rows.all(axis=(0, 2))
    return {
        **{name: getattr(metrics, name) for name in REPORTED},
        "attribute_gaps": metrics.attribute_gaps if metrics.axes.attributes else None,
        "groups": [
            {**_named(group), **asdict(metrics.rates[group]), "too_few_rows": not enough[place]}
            for group, place in metrics.axes.places.items()
        ],
    }


def _comparison(rows: Comparison) -> dict[str, Any]:
    return {
        "held_out": rows.held_out,
        "rows": rows.rows,
        "weighted": rows.counts[0].weighted,
        "before": metrics_data(rows.before),
        "after": metrics_data(rows.after),
        "intervals": {name: vars(intervals) for name, intervals in rows.intervals.items()},
        "noise_floor": rows.noise_floor,
        "decisions_changed": rows.changed,
        "share_changed": rows.changed_share,
        "changes": [_named(group) | changes._asdict() for group, changes in rows.changes.items() if changes],
        "worse_off": None if rows.criteria.favorable is None else list(map(group_name, rows.worse_off)),
        "threshold_only": rows.threshold_only and metrics_data(rows.threshold_only),
    }


def json_ready(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: json_ready(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(part) for part in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def provenance(result: RepairRecord) -> dict[str, Any]:
    labels = result.searched.axes.classes
    return write_setup(result.setup) | ({"labels": labels} if labels else {})


def report_data(result: RepairRecord) -> dict[str, Any]:
    criteria = result.searched.criteria
    data = {
        "repaired": result.repaired,
        "reason": result.reason,
        "verdict": verdict(result),
        "task": criteria.task,
        "metric": criteria.metric.name,
        "favorable": criteria.favorable,
        "hold": criteria.hold,
        "target_gap": result.setup.target_gap,
        "target_reached": result.target_reached,
        "max_gap": result.setup.max_gap,
        "passed": result.passed,
        "gap_fell_beyond_chance": result.gap_fell_beyond_chance,
        "floors_held": result.floors_held,
        "harmful": bool(harms(result)),
        "test": result.holdout and _comparison(result.holdout),
        "validation": _comparison(result.searched),
        "dropped": result.mask.dropped,
        "other_outputs": result.other_outputs and OTHER_OUTPUTS.write(result.other_outputs),
        "steps": result.steps,
        "seconds": result.seconds,
        "history": [{"step": entry.step, "seconds": entry.seconds, "gap": entry.gap} for entry in result.history],
        "notes": result.notes,
        "cautions": cautions(result),
        "provenance": provenance(result),
    }
    return dict(json_ready(data))


def logged_metrics(result: RepairRecord) -> dict[str, float]:
    """Scalars for loggers, held-out ones first. Each name says which rows it is from."""
    metrics: dict[str, float] = {}
    for which, rows in (("holdout", result.holdout), ("searched", result.searched)):
        if rows and rows.held_out == (which == "holdout"):
            metrics |= {f"neufair/{which}_{name}": value for name, value in _scalars(rows).items()}
    return metrics | {"neufair/repaired": float(result.repaired), "neufair/dropped": float(result.mask.num_dropped)}


def _scalars(rows: Comparison) -> dict[str, float]:
    found = {
        f"{name}_{moment}": getattr(getattr(rows, moment), name)
        for name in ("gap", *shown_scores(rows))
        for moment in ("before", "after")
    }
    found["changed"] = rows.changed_share
    for group, changes in list(rows.changes.items())[:LOGGED_GROUPS]:
        name = re.sub(r"[^\w-]+", "_", group_name(group), flags=re.ASCII)[:60]  # All that every logger takes.
        while f"gained/{name}" in found:
            name += "_"
        found |= {f"gained/{name}": float(changes.gained), f"lost/{name}": float(changes.lost)} if changes else {}
    return found
