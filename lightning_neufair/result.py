"""What a repair did, and what it achieved."""

import json
from dataclasses import dataclass
from typing import Any

from lightning_neufair.files import PathLike, check_format, reporting_damage, write_text
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.figures import Comparison, Figures
from lightning_neufair.report.data import report_data
from lightning_neufair.report.text import summary
from lightning_neufair.search.base import HistoryEntry

FORMAT, VERSION = "lightning_neufair repair", 2


@dataclass(frozen=True, eq=False, repr=False)
class RepairResult:
    """Every figure comes from a plain forward pass of the model as it is deployed.

    `before` and `after` are on the searched rows, which flatter the repair. `holdout` has the figures to
    believe, with their intervals.
    """

    repaired: bool
    reason: str | None  # Why the model was left alone.
    mask: NeuronMask
    searched: Comparison  # On `data`, without `extra_data`.
    holdout: Comparison | None
    steps: int
    seconds: float
    history: list[HistoryEntry]
    baseline_cut: float  # The margin at which the threshold-only baseline decides.
    notes: list[str]
    provenance: dict[str, Any]  # Settings, versions and checksums, as built-in values.

    @property
    def before(self) -> Figures:
        return self.searched.before

    @property
    def after(self) -> Figures:
        return self.searched.after

    @property
    def target_reached(self) -> bool | None:
        """Whether the gap is within `target_gap`: on held-out rows if there are any. None without a target."""
        if (target := self.provenance["target_gap"]) is None:
            return None
        held_out = self.holdout is not None and self.holdout.held_out
        return bool(
            (self.holdout.after.gap if self.holdout and held_out else self.provenance["searched_gap"]) <= target
        )

    def __repr__(self) -> str:
        return summary(self)

    def to_dict(self) -> dict[str, Any]:
        """The contents of report.json."""
        return report_data(self)

    def to_html(self) -> str:
        from lightning_neufair.report.html import render  # Loads the plotting library.

        return render(self)

    def save_report(self, path: PathLike = "report.html") -> None:
        """Write the report as one self-contained HTML file, or as JSON if the name ends in .json."""
        if str(path).lower().endswith(".json"):
            write_text(path, json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")
        else:
            write_text(path, self.to_html())

    def to_record(self) -> dict[str, Any]:
        """The result as tensors and built-in values, as a checkpoint stores it."""
        return {
            "format": FORMAT,
            "version": VERSION,
            **vars(self),
            "mask": self.mask.to_record(),
            "searched": self.searched.to_record(),
            "holdout": self.holdout and self.holdout.to_record(),
            "history": [tuple(milestone) for milestone in self.history],
        }

    @classmethod
    def from_record(cls, record: object, source: object) -> "RepairResult":
        fields = dict(check_format(record, FORMAT, VERSION, source))
        with reporting_damage(source):
            if fields["version"] == 1:
                fields["provenance"] = fields["provenance"] | _not_in_version_1(fields)
            del fields["format"], fields["version"]
            fields["mask"] = NeuronMask.from_record(fields["mask"], source)
            fields["searched"] = Comparison.from_record(fields["searched"])
            fields["holdout"] = fields["holdout"] and Comparison.from_record(fields["holdout"])
            fields["history"] = [HistoryEntry(*milestone) for milestone in fields["history"]]
            return cls(**fields)


def _not_in_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had no target, and held F1 unless another score was asked for."""
    hold = fields["searched"]["criteria"]["hold"]
    return {"hold": None if hold == "f1" else (hold,), "target_gap": None, "searched_gap": None}
