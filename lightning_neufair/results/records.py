"""A repair as tensors and built-in values, in every released version. docs/formats.md describes them."""

from typing import Any, TypeVar

import numpy as np

from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.scores import ScoreQuality
from lightning_neufair.results.result import HistoryEntry, RepairRecord, Setup
from lightning_neufair.support.records import Keys, check_format, reporting_damage

FORMAT, VERSION = "lightning_neufair repair", 2
Result = TypeVar("Result", bound=RepairRecord)

REPAIR = Keys("repaired", "reason", "steps", "seconds", "baseline_cut", "notes")
OPTIONS = Keys("search", "seed", "hold", "target_gap", "groups", "scores", "threshold")
SEARCHED = Keys("searched_counts", "searched_gap", "rows_checksum", "versions")
SOURCES = Keys(
    "weights",
    "checkpoint",
    "data",
    "data_checksum",
    "scored_data",
    "labels",
    "protected",
    "sees_protected",
    "group_accuracy",
)
COMPARISON = Keys("groups", "held_out", "repaired")
CRITERIA = Keys("metric", "favorable", "hold")
QUALITY = Keys("auc", "calibration_error", "calibration_curve")


def write_repair(result: RepairRecord) -> dict[str, Any]:
    return REPAIR.write(result) | {
        "format": FORMAT,
        "version": VERSION,
        "mask": result.mask.to_record(),
        "searched": _write_comparison(result.searched),
        "holdout": result.holdout and _write_comparison(result.holdout),
        "history": [(entry.step, entry.seconds, entry.gap) for entry in result.history],
        "provenance": write_setup(result.setup),
    }


def read_repair(kind: type[Result], record: object, source: object) -> Result:
    stored = check_format(record, FORMAT, VERSION, source)
    with reporting_damage(source):
        if stored["version"] == 1:
            stored = _from_version_1(stored)
        about = stored["provenance"]
        return kind(
            **REPAIR.read(stored),
            mask=NeuronMask.from_record(stored["mask"], source),
            searched=_read_comparison(stored["searched"]),
            holdout=stored["holdout"] and _read_comparison(stored["holdout"]),
            history=[HistoryEntry(step=step, seconds=seconds, gap=gap) for step, seconds, gap in stored["history"]],
            setup=Setup(**OPTIONS.read(about), **SEARCHED.read(about), **SOURCES.read(about)),
        )


def write_setup(setup: Setup) -> dict[str, Any]:
    known = {key: value for key, value in SOURCES.write(setup).items() if value is not None}
    return OPTIONS.write(setup) | {"searched_rows": setup.searched_rows} | SEARCHED.write(setup) | known


def _write_comparison(comparison: Comparison) -> dict[str, Any]:
    return COMPARISON.write(comparison) | {
        "joint": comparison.joint.tolist(),
        "threshold_counts": comparison.threshold_counts.tolist(),
        "criteria": CRITERIA.write(comparison.criteria),
        "quality": tuple(map(QUALITY.write, comparison.quality)),
    }


def _read_comparison(stored: dict[str, Any]) -> Comparison:
    before, after = (ScoreQuality(**QUALITY.read(each)) for each in stored["quality"])
    return Comparison(
        **COMPARISON.read(stored),
        joint=np.array(stored["joint"]),
        threshold_counts=np.array(stored["threshold_counts"]),
        criteria=Criteria(**CRITERIA.read(stored["criteria"])),
        quality=(before, after),
    )


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no target, and held one score: F1, unless another was asked for."""
    criteria = stored["searched"]["criteria"] | {"hold": (stored["searched"]["criteria"]["hold"],)}
    added = {
        "hold": None if criteria["hold"] == ("f1",) else criteria["hold"],
        "target_gap": None,
        "searched_gap": None,
    }
    comparisons = {key: stored[key] and stored[key] | {"criteria": criteria} for key in ("searched", "holdout")}
    return stored | comparisons | {"provenance": stored["provenance"] | added}
