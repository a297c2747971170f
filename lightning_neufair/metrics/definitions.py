"""The fairness metrics. Each is a function of a group's four counts, for some pairs of a label and a decision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.pickling import picklable

STEP = 1e-5  # Of a count, as a share of the group's, for a numerical derivative.
Pairs = tuple[np.ndarray, np.ndarray]  # The label and the decision that each rate takes for "positive".


def _each_class(classes: int, favorable: int | None) -> Pairs:
    chosen = np.arange(classes) if classes > 2 else np.ones(1, dtype=int)
    return chosen, chosen


def _each_label(classes: int, favorable: int | None) -> Pairs:
    return np.divmod(np.arange(classes**2), classes) if classes > 2 else (np.arange(2), np.ones(2, dtype=int))


def _deserving(classes: int, favorable: int | None) -> Pairs:
    labels, decisions = _each_class(classes, favorable)
    return labels * (classes > 2 or favorable != 0), decisions


@dataclass(frozen=True)
class Metric:
    name: str
    share: Callable[..., tuple[Any, Any]] | None = None  # (tp, fp, fn, tn) -> (part, whole), for a preset.
    pairs: Callable[[int, int | None], Pairs] = _each_class
    function: Callable[..., Any] | None = None  # A user's own. A stored result has neither this nor `share`.

    @classmethod
    def of(cls, given: Any) -> "Metric":
        """From a preset's name or a user's function."""
        if isinstance(given, Metric):
            return given
        if not callable(given):
            if not isinstance(given, str) or given not in METRICS:
                raise InputError(
                    f"metric={given!r} is not allowed. Choose from {', '.join(map(repr, METRICS))}, or pass a "
                    "function of (tp, fp, fn, tn)."
                )
            return METRICS[given]
        name = getattr(given, "__name__", "")
        name = "custom" if not name.isidentifier() else f"custom_{name}" if name in (*METRICS, *RESERVED) else name
        metric = cls(name, function=given)
        try:
            metric.values(*np.arange(1.0, 25).reshape(4, 2, 3))
        except Exception as error:
            raise InputTypeError(
                f"metric must be a function of four NumPy arrays (tp, fp, fn, tn) that gives one number for each of "
                f"their entries, and trying it gave {error!r}. Use arithmetic and NumPy's functions, with no `if`: "
                "0/0 is left out of the gap."
            ) from error
        return metric

    def __reduce__(self) -> tuple[Any, ...]:
        if self.share:
            return Metric.of, (self.name,)
        return Metric, (self.name, None, self.pairs, picklable(vars(self), "function")["function"])

    @property
    def title(self) -> str:
        return self.name.replace("_", " ")

    @np.errstate(invalid="ignore", divide="ignore")
    def values(self, *cells: Any) -> Any:
        """Of (tp, fp, fn, tn), in NumPy or torch. NaN where it is undefined."""
        if self.share:
            part, whole = self.share(*cells)
            return part / whole
        if self.function is None:
            raise InputError(
                f"A stored result keeps no code for its metric {self.name!r}. Pass the same metric= again."
            )
        if isinstance(cells[0], Tensor):
            return self._with_gradient(cells)
        values = np.asarray(self.function(*(each.astype(float) for each in cells)), dtype=float).reshape(cells[0].shape)
        return np.where(np.isfinite(values), values, np.nan)

    def slopes(self, cells: np.ndarray) -> np.ndarray:
        """The derivative by each of the four counts, which lie on the first axis."""
        step, value = STEP * cells.sum(axis=0) + 1e-300, self.values(*cells)
        moved = (self.values(*(cells + np.multiply.outer(each, step))) for each in np.eye(4))
        return np.nan_to_num(np.stack([(each - value) / step for each in moved]))

    def _with_gradient(self, cells: tuple[Tensor, ...]) -> Tensor:
        """A user's function may call NumPy, so torch sees only its tangent."""
        stacked = torch.stack(cells)
        plain = stacked.numpy(force=True).astype(float).clip(min=0)
        values = stacked.new_tensor(np.nan_to_num(self.values(*plain)))
        if not stacked.requires_grad:
            return values
        return values + (stacked.new_tensor(self.slopes(plain)) * (stacked - stacked.detach())).sum(dim=0)


METRICS = {
    each.name: each
    for each in (
        Metric("equalized_odds", lambda tp, fp, fn, tn: (tp, tp + fn), _each_label),
        Metric("equal_opportunity", lambda tp, fp, fn, tn: (tp, tp + fn), _deserving),
        Metric("demographic_parity", lambda tp, fp, fn, tn: (tp + fp, tp + fp + fn + tn)),
        Metric("predictive_parity", lambda tp, fp, fn, tn: (tp, tp + fp)),
        Metric("false_positive_rate", lambda tp, fp, fn, tn: (fp, fp + tn)),
    )
}
# A result lists its figures by name, so a user's function must not take one of these.
RESERVED = ("gap", "f1", "accuracy", "balanced_accuracy", "precision", "recall", "selection_rate", "auc", "mse")


def four_counts(counts: Any, pairs: Pairs) -> tuple[Any, Any, Any, Any]:
    """(tp, fp, fn, tn) of each compared group, as [output, attribute, rate, group]."""
    labels, decisions = (
        (torch.as_tensor(each, device=counts.device) for each in pairs) if isinstance(counts, Tensor) else pairs
    )
    counts = counts[..., :-1, :, :]
    by_label = counts.sum(-1)
    tp, labelled, decided = counts[..., labels, decisions], by_label[..., labels], counts.sum(-2)[..., decisions]
    fp, fn = decided - tp, labelled - tp
    cells = tp, fp, fn, by_label.sum(-1)[..., None] - labelled - fp
    if isinstance(counts, np.ndarray) and counts.dtype.kind == "f":  # A difference of sums may miss zero by rounding.
        cells = tuple(np.where(each > 1e-12 * by_label.sum(-1)[..., None], each, 0) for each in cells)  # type: ignore[assignment]
    return tuple(each.swapaxes(-1, -2) for each in cells)
