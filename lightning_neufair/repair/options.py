"""The options of a repair, checked before any work starts."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import nn

from lightning_neufair.inference.columns import group_key
from lightning_neufair.inference.modes import uncompiled
from lightning_neufair.inference.scorer import Precision, Scorer
from lightning_neufair.inference.steps import DictStep
from lightning_neufair.inference.tasks.base import IGNORE_INDEX, Task
from lightning_neufair.inference.tasks.choosing import SCORE_KINDS, TaskOptions
from lightning_neufair.metrics.criteria import DEFAULT_METRIC, Criteria
from lightning_neufair.metrics.definitions import Metric
from lightning_neufair.search.base import Search
from lightning_neufair.search.gradient.dropping import GuidedAnnealing
from lightning_neufair.support.checks import check_choice, check_number, listing, suggest
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.pickling import picklable


@dataclass(kw_only=True)
class RepairOptions:
    """The one place for the defaults. See `repair_model` for the meaning of each."""

    step: Callable[..., Any] | None = None
    group_column: str | Sequence[str] | None = None
    weight_column: str | None = None
    search: Search | None = None
    task: str | None = None
    metric: str | Callable[..., Any] = DEFAULT_METRIC
    favorable: int | None = Criteria.favorable
    hold: str | Sequence[str] | None = None
    target_gap: float | None = None
    max_gap: float | None = None
    groups: Any = None
    layers: str | Sequence[str] | None = None
    scores: str | None = None
    threshold: float = Task.threshold
    ignore_index: int | None = IGNORE_INDEX
    memory_gb: float = 2.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.step is not None and not callable(self.step):
            raise InputTypeError(
                f"step must be a function (model, batch) -> (scores, labels, groups), not {self.step!r}."
            )
        if (self.step and self.group_column is not None) or (self.weight_column and self.group_column is None):
            raise InputError("Pass either step=, or group_column= with any weight_column=, which stand for a step.")
        if self.search is not None and not isinstance(self.search, Search):
            raise InputTypeError(
                f"search must be a search object, such as WeightTuning() or SimulatedAnnealing(), not {self.search!r}."
            )
        check_number("memory_gb", self.memory_gb, 0)
        check_number("seed", self.seed, 0, 2**63 - 1, whole=True)
        self.target_gap, self.max_gap = checked_gap("target_gap", self.target_gap), checked_gap("max_gap", self.max_gap)
        self.seed = int(self.seed)
        self.groups = checked_groups(self.groups)
        self.layers = None if self.layers is None else _checked_layers(self.layers)
        self.chosen_search = GuidedAnnealing() if self.search is None else self.search
        self.asked_hold = None if self.hold is None else _checked_hold(self.hold)
        check_choice("scores", self.scores, SCORE_KINDS)
        self.task_options = TaskOptions(self.task, self.scores, self.threshold, self.ignore_index)
        hold = ("mse",) if self.task == "regression" else self.chosen_search.default_hold
        hold = hold if self.asked_hold is None else self.asked_hold
        self.criteria = Criteria(Metric.of(self.metric), self.favorable, hold, self.task)
        self.memory = self.memory_gb * 2**30

    def __getstate__(self) -> dict[str, Any]:
        return picklable(vars(self), "step", "metric")

    def criteria_for(self, task: Task) -> Criteria:
        self.criteria.check_favorable(task.classes)
        return replace(self.criteria, task=task.name)

    def scorer(self, model: nn.Module, precision: Precision = nullcontext) -> Scorer:
        step = self.step if self.group_column is None else DictStep(self.group_column, self.weight_column)
        return Scorer(uncompiled(model), step, self.task_options, precision)


def check_keywords(names: Iterable[str]) -> None:
    """Give a mistaken keyword its remedy, which Python's own error would not."""
    known = [field.name for field in fields(RepairOptions)]
    for name in set(names).difference(known):
        if name in GuidedAnnealing.__dataclass_fields__:
            raise InputTypeError(f"{name} is a setting of the search: pass search=GuidedAnnealing({name}=...).")
        raise InputTypeError(f"There is no keyword {name!r}. {suggest(name, known)}")


def _checked_hold(hold: Any) -> tuple[str, ...]:
    names = list(hold) if hasattr(hold, "__iter__") and not isinstance(hold, str) else [hold]
    return tuple(dict.fromkeys(map(str, names)))


def checked_gap(name: str, gap: float | None) -> float | None:
    if gap is not None:
        check_number(f"{name} (a fraction: 0.03 is three points)", gap, 0, 1)
    return None if gap is None else float(gap)


def checked_groups(groups: Any) -> Any:
    if isinstance(groups, Mapping):
        return {str(name): _checked_values(values) for name, values in groups.items()}
    return None if groups is None else _checked_values(groups)


def _checked_values(groups: Any) -> list[Hashable]:
    keys = [] if isinstance(groups, str) or not hasattr(groups, "__iter__") else [group_key(each) for each in groups]
    if len(keys) < 2 or len(set(keys)) < len(keys):
        raise InputError(
            f"groups must list two or more different group values to compare, not {listing([groups])}. Each row's own "
            "group comes from the batch."
        )
    return keys


def _checked_layers(layers: Any) -> list[str]:
    names = list(layers) if hasattr(layers, "__iter__") and not isinstance(layers, str) else [layers]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputTypeError(
            f"layers must hold names from model.named_modules(), or patterns like 'head.*', not {layers!r}."
        )
    return names
