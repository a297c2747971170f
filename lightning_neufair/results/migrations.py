"""Bringing a repair's record from each earlier version to the next."""

from typing import Any

import numpy as np

from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import METRICS


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    for step in (_from_version_1, _from_version_2)[stored["version"] - 1 :]:
        stored = step(stored)
    return stored


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no target, and held one score: F1, unless another was asked for."""
    criteria = stored["searched"]["criteria"] | {"hold": (stored["searched"]["criteria"]["hold"],)}
    hold = None if criteria["hold"] == ("f1",) else criteria["hold"]
    comparisons = {key: stored[key] and stored[key] | {"criteria": criteria} for key in ("searched", "holdout")}
    about = stored["provenance"] | {"hold": hold, "target_gap": None, "searched_gap": None}
    return stored | comparisons | {"provenance": about}


def _from_version_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had a binary task with one attribute and no weights."""
    about, criteria = stored["provenance"], stored["searched"]["criteria"]

    def tables(counts: Any) -> np.ndarray:
        return np.array(counts)[None, None, None]

    def comparison(old: dict[str, Any]) -> dict[str, Any]:
        joint = np.array(old["joint"])  # [group, label, decision before, decision after]
        return old | {
            "counts": [tables(each) for each in (joint.sum(axis=3), joint.sum(axis=2), joint.diagonal(0, 2, 3))],
            "threshold_counts": tables(old["threshold_counts"]),
            "axes": {"groups": [old["groups"]], "classes": about.get("labels")},
            "criteria": old["criteria"] | {"task": "binary"},
            "error_intervals": None,
            "custom": None,
        }

    searched = list(map(tables, about["searched_counts"]))
    gap = Criteria(METRICS[criteria["metric"]], criteria["favorable"]).rates(Counts(np.sum(searched, axis=0))).gap
    return stored | {
        **{key: stored[key] and comparison(stored[key]) for key in ("searched", "holdout")},
        "searched_counts": searched,
        "other_outputs": None,
        "provenance": about | {"task": "binary", "max_gap": None, "original_gap": gap},
    }
