"""An audit's figures, with their reports."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from lightning_neufair.inference.tasks.base import Task
from lightning_neufair.metrics.comparison import Comparison
from lightning_neufair.metrics.intervals import Interval
from lightning_neufair.metrics.model_metrics import GroupRates, Metrics
from lightning_neufair.report import text, words
from lightning_neufair.report.cautions import lack_of_skill, small_cells
from lightning_neufair.report.data import json_ready, metrics_data
from lightning_neufair.report.formats import TITLES, decimal, decision_rule, points
from lightning_neufair.report.saving import Reportable
from lightning_neufair.report.tables import figure_row, shown_scores

BACKWARD = 0.45  # An AUC or a balanced accuracy that only a mix-up explains.


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult(Reportable):
    """`metrics` has every figure, as a repair's `before` and `after` do."""

    rows: Comparison  # Of the model with itself.
    task: Task
    max_gap: float | None
    notes: list[str]
    source: str | None = None  # The file that was audited.

    @property
    def metrics(self) -> Metrics:
        return self.rows.before

    @property
    def gap(self) -> float:
        return self.metrics.gap

    @property
    def rates(self) -> dict[Hashable, GroupRates]:
        return self.metrics.rates

    @property
    def ratio(self) -> float:
        """The lowest group's share of favourable decisions over the highest's; without `favorable`, of decisions 1."""
        return self.metrics.selection_ratio if self.rows.criteria.favorable is None else self.metrics.impact_ratio

    @property
    def intervals(self) -> dict[str, Interval]:
        known = ("gap", *self.metrics.gaps, *shown_scores(self.rows))
        return {name: each.before for name, each in self.rows.intervals.items() if name in known}

    @property
    def noise_floor(self) -> float:
        return self.rows.noise_floor

    @property
    def beyond_chance(self) -> bool:
        """Whether the gap's interval lies above zero."""
        return self.intervals["gap"].low > 0

    @property
    def passed(self) -> bool | None:
        """Whether the gap is within `max_gap`. None without one."""
        return None if self.max_gap is None else self.passes(self.max_gap)

    def passes(self, max_gap: float) -> bool:
        return self.rows.is_within(max_gap)

    @property
    def verdict(self) -> str:
        sentences = [words.finding(self.rows)]
        if self.gap > 0:
            sentences.append("That is more than chance would explain." if self.beyond_chance else "It may be chance.")
        if self.ratio >= 0:
            share = "selected" if self.rows.criteria.favorable is None else "with the favourable decision"
            sentences.append(f"The lowest group's share {share} is {decimal(self.ratio)} of the highest's.")
        return " ".join(sentences)

    @property
    def cautions(self) -> list[str]:
        name = "auc" if self.metrics.auc >= 0 else "balanced_accuracy"
        backward = (
            f"The outputs run against the outcomes: {TITLES[name]} is {decimal(getattr(self.metrics, name))}. The "
            "groups' shares may then be the wrong way round. A high score, or the selected decision, must predict "
            "label 1: if it means repaying, the positive value is the one for repaid."
        )
        found = [backward] * (self.rows.criteria.task == "binary" and getattr(self.metrics, name) < BACKWARD)
        return [*found, *self.notes, *lack_of_skill(self.rows), *small_cells(self.rows)]

    def __repr__(self) -> str:
        rows = self.rows
        table = [["", "value [95% interval]", "noise floor"]]
        table.append(["gap (points)", figure_row(rows, rows.criteria.metric.name)[0], points(self.noise_floor)])
        table += [[TITLES[name], figure_row(rows, name)[0], ""] for name in shown_scores(rows)]
        remarks = filter(None, [self.verdict, words.gate(rows, self.max_gap), *self.cautions])
        rule = text.wrap(decision_rule(self.task, rows))
        return "\n".join([*map(text.wrap, remarks), "", text.laid_out(table), *text.details(rows), "", rule])

    def to_dict(self) -> dict[str, Any]:
        criteria = self.rows.criteria
        data = {
            "verdict": self.verdict,
            "task": criteria.task,
            "metric": criteria.metric.name,
            "favorable": criteria.favorable,
            "threshold": None if self.task.kind == "decisions" else self.task.threshold,
            "max_gap": self.max_gap,
            "passed": self.passed,
            "gap_beyond_chance": self.beyond_chance,
            "rows": self.rows.rows,
            "weighted": self.rows.counts[0].weighted,
            **metrics_data(self.metrics),
            "intervals": self.intervals,
            "noise_floor": self.noise_floor,
            "cautions": self.cautions,
            "source": self.source,
        }
        return dict(json_ready(data))

    def to_html(self) -> str:
        from lightning_neufair.report.html import page  # Loads the plotting library.

        gate, is_good = (
            words.gate(self.rows, self.max_gap),
            not self.beyond_chance if self.passed is None else self.passed,
        )
        return page(
            "audit", self.rows, audit=self, verdict=self.verdict, gate=gate, is_good=is_good, cautions=self.cautions
        )
