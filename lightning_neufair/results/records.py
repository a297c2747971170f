"""A repair as tensors and built-in values. docs/formats.md describes them."""

from dataclasses import astuple
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_neufair.inference.tasks.choosing import TASKS
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.axes import Axes
from lightning_neufair.metrics.comparison import Comparison, CustomRates
from lightning_neufair.metrics.counts import Counts
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.definitions import METRICS, Metric
from lightning_neufair.metrics.intervals import Interval, Intervals
from lightning_neufair.metrics.rates import Rates
from lightning_neufair.metrics.scores import ScoreQuality
from lightning_neufair.results.migrations import migrated
from lightning_neufair.results.result import HistoryEntry, OtherOutputs, RepairRecord, Setup
from lightning_neufair.support.records import Keys, check_format, reporting_damage

FORMAT, VERSION = "lightning_neufair repair", 3
Result = TypeVar("Result", bound=RepairRecord)

REPAIR = Keys("repaired", "reason", "steps", "seconds", "baseline_cut", "notes")
OPTIONS = Keys("search", "seed", "hold", "target_gap", "max_gap", "groups")
TASK = Keys("width", "threshold", "ignore_index", scores="kind")
REGRESSION = Keys("cuts", "centre", "scale")
SEARCHED = Keys("searched_gap", "original_gap", "rows_checksum", "versions")
SOURCES = Keys(
    *("weights", "checkpoint", "data", "data_checksum", "scored_data"),
    *("inputs", "protected", "sees_protected", "group_accuracy"),
)
COMPARISON = Keys("held_out", "repaired")
AXES = Keys("groups", "attributes", "classes", "cuts")
CRITERIA = Keys("favorable", "hold", "task")
QUALITY = Keys("auc", "calibration_error", "calibration_curve", "mse", "aucs")
OTHER_OUTPUTS = Keys("layer", "number", "largest_change", "flipped")


def write_repair(result: RepairRecord) -> dict[str, Any]:
    return REPAIR.write(result) | {
        "format": FORMAT,
        "version": VERSION,
        "mask": result.mask.to_record(),
        "searched": _write_comparison(result.searched),
        "holdout": result.holdout and _write_comparison(result.holdout),
        "searched_counts": list(map(_write_counts, result.setup.searched_counts)),
        "history": [(entry.step, entry.seconds, entry.gap) for entry in result.history],
        "other_outputs": result.other_outputs and OTHER_OUTPUTS.write(result.other_outputs),
        "provenance": write_setup(result.setup),
    }


def read_repair(kind: type[Result], record: object, source: object) -> Result:
    stored = check_format(record, FORMAT, VERSION, source)
    with reporting_damage(source):
        stored = migrated(stored)
        about = stored["provenance"]
        setup = Setup(
            **OPTIONS.read(about),
            **SEARCHED.read(about),
            **SOURCES.read(about),
            task=TASKS[about["task"]](**TASK.read(about), **REGRESSION.read(about)),
            searched_counts=list(map(_read_counts, stored["searched_counts"])),
        )
        return kind(
            **REPAIR.read(stored),
            mask=NeuronMask.from_record(stored["mask"], source),
            searched=_read_comparison(stored["searched"]),
            holdout=stored["holdout"] and _read_comparison(stored["holdout"]),
            history=[HistoryEntry(step=step, seconds=seconds, gap=gap) for step, seconds, gap in stored["history"]],
            other_outputs=stored["other_outputs"] and OtherOutputs(**OTHER_OUTPUTS.read(stored["other_outputs"])),
            setup=setup,
        )


def write_setup(setup: Setup) -> dict[str, Any]:
    task = {"task": setup.task.name} | TASK.write(setup.task)
    task |= REGRESSION.write(setup.task) if setup.task.name == "regression" else {}
    known = {key: value for key, value in SOURCES.write(setup).items() if value is not None}
    return OPTIONS.write(setup) | task | {"searched_rows": setup.searched_rows} | SEARCHED.write(setup) | known


def _write_counts(counts: Counts) -> torch.Tensor:
    return torch.tensor(counts.tables)


def _read_counts(stored: Any) -> Counts:
    return Counts(np.asarray(stored))


def _write_comparison(rows: Comparison) -> dict[str, Any]:
    name, custom = rows.criteria.metric.name, None
    if name not in METRICS:
        rates = [each and each.compared[name] for each in (rows.before, rows.after, rows.threshold_only)]
        arrays = [each and torch.tensor(np.stack([each.values, each.sizes, each.variances])) for each in rates]
        custom = {"rates": arrays, "correlations": torch.tensor(rows.correlations(name))}
    return COMPARISON.write(rows) | {
        "counts": list(map(_write_counts, rows.counts)),
        "threshold_counts": rows.threshold_counts and _write_counts(rows.threshold_counts),
        "axes": AXES.write(rows.axes),
        "criteria": CRITERIA.write(rows.criteria) | {"metric": name},
        "quality": tuple(map(QUALITY.write, rows.quality)),
        "error_intervals": rows.error_intervals and list(map(tuple, astuple(rows.error_intervals))),
        "custom": custom,
    }


def _read_comparison(stored: dict[str, Any]) -> Comparison:
    before, after, unchanged = map(_read_counts, stored["counts"])
    name, custom, errors = stored["criteria"]["metric"], stored["custom"], stored["error_intervals"]
    if custom:
        rates: Any = [None if each is None else Rates(*each.numpy(), trials=None) for each in custom["rates"]]  # type: ignore[misc]
        custom = CustomRates(rates[0], rates[1], rates[2], custom["correlations"].numpy())
    return Comparison(
        **COMPARISON.read(stored),
        counts=(before, after, unchanged),
        threshold_counts=None if stored["threshold_counts"] is None else _read_counts(stored["threshold_counts"]),
        axes=Axes(**AXES.read(stored["axes"])),
        criteria=Criteria(Metric(name) if custom else METRICS[name], **CRITERIA.read(stored["criteria"])),
        quality=(
            ScoreQuality(**QUALITY.read(stored["quality"][0])),
            ScoreQuality(**QUALITY.read(stored["quality"][1])),
        ),
        error_intervals=errors and Intervals(*(Interval(*each) for each in errors)),
        custom=custom,
    )
