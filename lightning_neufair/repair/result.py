"""The result that users hold: a repair's data, with its reports."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from lightning_neufair.report.data import provenance, report_data
from lightning_neufair.report.saving import Reportable
from lightning_neufair.report.text import summary
from lightning_neufair.results.checkpoint import KEY, read_record
from lightning_neufair.results.records import read_repair, write_repair
from lightning_neufair.results.result import RepairRecord
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.files import PathLike


class RepairResult(RepairRecord, Reportable):
    """Every figure comes from a plain forward pass of the model as it is deployed.

    `before` and `after` are on the searched rows, which flatter the repair. `holdout` has the figures to
    believe, with their intervals.
    """

    def __repr__(self) -> str:
        return summary(self)

    @property
    def provenance(self) -> dict[str, Any]:
        """Settings, versions and checksums, as report.json has them."""
        return provenance(self)

    def with_setup(self, **known: Any) -> Self:
        return replace(self, setup=replace(self.setup, **known))

    def to_dict(self) -> dict[str, Any]:
        return report_data(self)

    def to_html(self) -> str:
        from lightning_neufair.report.html import render  # Loads the plotting library.

        return render(self)

    def to_record(self) -> dict[str, Any]:
        """The result as tensors and built-in values, as a checkpoint stores it."""
        return write_repair(self)

    @classmethod
    def from_record(cls, record: object, source: object) -> Self:
        return read_repair(cls, record, source)


def result_in(checkpoint: Mapping[str, Any], source: object) -> RepairResult | None:
    return RepairResult.from_record(checkpoint[KEY], source) if KEY in checkpoint else None


def load_result(path: PathLike) -> RepairResult:
    """Read the result that a repaired checkpoint records. `result.mask.undo(model)` restores the original."""
    if (record := read_record(path)) is None:
        raise InputError(f"{path} has no record of a repair. Check that it is the checkpoint that was repaired.")
    return RepairResult.from_record(record, path)
