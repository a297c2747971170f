"""What a repair did, and what it achieved."""

import json
from dataclasses import dataclass
from typing import Any

from lightning_neufair.files import PathLike, check_format, reporting_damage, write_text
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.metrics.figures import Comparison, Figures
from lightning_neufair.report.data import report_data
from lightning_neufair.report.text import summary
from lightning_neufair.search.base import Milestone

FORMAT, VERSION = "lightning_neufair repair", 1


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
    history: list[Milestone]
    baseline_cut: float  # The margin at which the threshold-only baseline decides.
    notes: list[str]
    provenance: dict[str, Any]  # Settings, versions and checksums, as built-in values.

    @property
    def before(self) -> Figures:
        return self.searched.before

    @property
    def after(self) -> Figures:
        return self.searched.after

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
            del fields["format"], fields["version"]
            fields["mask"] = NeuronMask.from_record(fields["mask"], source)
            fields["searched"] = Comparison.from_record(fields["searched"])
            fields["holdout"] = fields["holdout"] and Comparison.from_record(fields["holdout"])
            fields["history"] = [Milestone(*milestone) for milestone in fields["history"]]
            return cls(**fields)
