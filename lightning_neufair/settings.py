"""The options of a repair, checked before any work starts."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from inspect import signature
from typing import Any

from torch import nn

from lightning_neufair.checks import check_number, suggest
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.rows.columns import group_key
from lightning_neufair.rows.modes import uncompiled
from lightning_neufair.rows.scorer import Precision, Scorer
from lightning_neufair.rows.scores import ScoreReader
from lightning_neufair.search.base import Search
from lightning_neufair.search.gradient.dropping import GuidedAnnealing


class Settings:
    """See `repair_model` for the meaning of each keyword."""

    def __init__(
        self,
        step: Callable[..., Any] | None = None,
        search: Search | None = None,
        metric: str = "equalized_odds",
        favorable: int = 1,
        hold: str | Sequence[str] | None = None,
        groups: Sequence[Any] | None = None,
        layers: str | Sequence[str] | None = None,
        scores: str | None = None,
        threshold: float = 0.5,
        memory_gb: float = 2.0,
        seed: int = 0,
        target_gap: float | None = None,
        **unknown: Any,
    ) -> None:
        for name, value in unknown.items():
            if name in GuidedAnnealing.__dataclass_fields__:
                raise TypeError(f"{name} is a setting of the search: pass search=GuidedAnnealing({name}={value!r}).")
            raise TypeError(f"There is no keyword {name!r}. {suggest(name, [*signature(Settings).parameters][:-1])}")
        if step is not None and not callable(step):
            raise TypeError(f"step must be a function (model, batch) -> (scores, labels, groups), not {step!r}.")
        if search is not None and not isinstance(search, Search):
            raise TypeError(f"search must be a search object, such as SimulatedAnnealing(), not {search!r}.")
        check_number("memory_gb", memory_gb, 0)
        if target_gap is not None:
            check_number("target_gap (a fraction: 0.03 is three points)", target_gap, 0, 1)
        check_number("seed", seed, 0, 2**63 - 1, whole=True)
        self.step = step
        self.search = GuidedAnnealing() if search is None else search
        self.hold = None if hold is None else _checked_hold(hold)
        self.criteria = Criteria(metric, favorable, self.search.default_hold if self.hold is None else self.hold)
        self.target_gap = None if target_gap is None else float(target_gap)
        self.groups = None if groups is None else _checked_groups(groups)
        self.layers = None if layers is None else _checked_layers(layers)
        self.reader = ScoreReader(scores, threshold)
        self.memory = memory_gb * 2**30
        self.seed = int(seed)

    def scorer(self, model: nn.Module, precision: Precision = nullcontext) -> Scorer:
        return Scorer(uncompiled(model), self.step, self.reader, precision)


def _checked_hold(hold: Any) -> tuple[str, ...]:
    names = list(hold) if hasattr(hold, "__iter__") and not isinstance(hold, str) else [hold]
    return tuple(dict.fromkeys(map(str, names)))


def _checked_groups(groups: Any) -> list[Hashable]:
    keys = [] if isinstance(groups, str) or not hasattr(groups, "__iter__") else [group_key(each) for each in groups]
    if len(keys) < 2 or len(set(keys)) < len(keys):
        raise ValueError(f"groups must list two or more different group values to compare, not {groups!r}.")
    return keys


def _checked_layers(layers: Any) -> list[str]:
    names = list(layers) if hasattr(layers, "__iter__") and not isinstance(layers, str) else [layers]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"layers must hold names from model.named_modules(), or patterns like 'head.*', not {layers!r}."
        )
    return names
