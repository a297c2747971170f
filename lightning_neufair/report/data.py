"""A result as JSON-ready data. Figures are fractions, and an undefined one is null."""

import math
from dataclasses import asdict
from typing import Any

from lightning_neufair.metrics.comparison import Comparison, Metrics
from lightning_neufair.report.words import cautions, group_name, verdict
from lightning_neufair.results.records import write_setup
from lightning_neufair.results.result import RepairRecord

REPORTED = (
    "gap",
    "f1",
    "accuracy",
    "balanced_accuracy",
    "precision",
    "recall",
    "selection_rate",
    "tpr_gap",
    "fpr_gap",
    "impact_ratio",
    "auc",
)


def _metrics(metrics: Metrics) -> dict[str, Any]:
    return {
        **{name: getattr(metrics, name) for name in (*REPORTED, "calibration_error", "gaps")},
        "groups": [{"group": group, **asdict(rates)} for group, rates in metrics.rates.items()],
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "held_out": comparison.held_out,
        "rows": comparison.rows,
        "before": _metrics(comparison.before),
        "after": _metrics(comparison.after),
        "intervals": {name: vars(intervals) for name, intervals in comparison.intervals.items()},
        "noise_floor": comparison.noise_floor,
        "decisions_changed": comparison.changed,
        "worse_off": None if comparison.criteria.favorable is None else list(map(group_name, comparison.worse_off)),
        "threshold_only": _metrics(comparison.threshold_only),
    }


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def report_data(result: RepairRecord) -> dict[str, Any]:
    data = {
        "repaired": result.repaired,
        "reason": result.reason,
        "verdict": verdict(result),
        **asdict(result.searched.criteria),
        "target_gap": result.setup.target_gap,
        "target_reached": result.target_reached,
        "test": result.holdout and _comparison(result.holdout),
        "validation": _comparison(result.searched),
        "dropped": result.mask.dropped,
        "steps": result.steps,
        "seconds": result.seconds,
        "history": [{"step": entry.step, "seconds": entry.seconds, "gap": entry.gap} for entry in result.history],
        "notes": result.notes,
        "cautions": cautions(result),
        "provenance": write_setup(result.setup),
    }
    return dict(_without_nan(data))


def logged_metrics(result: RepairRecord) -> dict[str, float]:
    """Scalars for loggers, held-out ones first. Each name says which rows it is from."""
    metrics = {}
    for rows, comparison in (("holdout", result.holdout), ("searched", result.searched)):
        for name in ("gap", "f1", "accuracy") if comparison and comparison.held_out == (rows == "holdout") else ():
            for moment in ("before", "after"):
                metrics[f"neufair/{rows}_{name}_{moment}"] = getattr(getattr(comparison, moment), name)
    return metrics | {"neufair/repaired": float(result.repaired), "neufair/dropped": float(result.mask.num_dropped)}
