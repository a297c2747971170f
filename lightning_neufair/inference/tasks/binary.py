"""Yes or no, for one label or for several."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lightning_neufair.inference.tasks.base import UNLABELLED, Task, numbers, widened
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError

BOTH_SPELLINGS = (
    "The labels hold both 0 and -1, so -1 may be a class or a missing label. Pass ignore_index=-1 if it is missing, "
    "or make each label 0 or 1."
)


@dataclass(frozen=True)
class MultilabelTask(Task):
    """Each margin is a logit, shifted so that the decision is 1 above zero."""

    name: ClassVar[str] = "multilabel"

    @property
    def cut(self) -> float:
        return math.log(self.threshold / (1 - self.threshold))

    def margins(self, scores: Tensor) -> Tensor:
        scores = self._columns(scores)
        if self.kind == "decisions":
            return (scores > 0).float() - 0.5
        if self.kind == "probabilities":
            margins = torch.logit(scores.float(), eps=1e-7) - self.cut
            # Rounding must not move a row across the threshold.
            return torch.where(scores > self.threshold, margins.clamp(min=1e-12), margins.clamp(max=0))
        return (widened(scores) - self.cut if self.cut else scores).float()

    def checked_margins(self, scores: Tensor) -> Tensor:
        if self.kind == "decisions" and ((scores != 0) & (widened(scores).abs() != 1)).any():
            raise InputError(
                "Decisions must be 0 or 1. To pass scores, declare them with scores='logits' or "
                "scores='probabilities'; in an audit, a scorecard's points are scores='raw'."
            )
        return super().checked_margins(scores)

    def targets(self, labels: Any, rows: int) -> Tensor:
        values = numbers(labels, "Labels must be the numbers 0 and 1. Convert them, as in `label == 'yes'`.")
        if values.numel() != rows * self.width or (self.width > 1 and values.shape[-1] != self.width):
            wanted = "one label, 0 or 1," if self.width == 1 else f"{self.width} labels, each 0 or 1,"
            raise InputError(
                f"There are {rows} scores, and the labels have shape {list(values.shape)}. "
                f"Return {wanted} for each row."
            )
        if ((values != 0) & (values.abs() != 1) & ~self._is_ignored(values)).any():
            raise InputError(
                f"Labels must be 0 or 1, and these hold {listing(values.unique().tolist(), 6)}. Convert them to two "
                "classes, as in `label > 0`, or name a missing label with ignore_index=. For more classes, return a "
                "score for each; for an amount, pass task='regression'."
            )
        return values.reshape(rows, self.width).to(torch.int32)

    def spellings(self, targets: Tensor) -> Tensor:
        """Whether some label is 0, and whether some is -1. Either can stand for no, but not both."""
        given = ~self._is_ignored(targets)
        return torch.stack([((targets == each) & given).any() for each in (0, -1)])

    def labels(self, targets: Tensor) -> Tensor:
        if self.spellings(targets).all():
            raise InputError(BOTH_SPELLINGS)
        return targets.clamp(min=0).masked_fill(self._is_ignored(targets), UNLABELLED).to(torch.int16)

    def predictions(self, margins: Tensor) -> Tensor:
        return torch.sigmoid(margins + self.cut)

    def margins_of(self, predictions: Tensor) -> Tensor:
        return predictions.logit(1e-6) - self.cut

    def divergence(self, original: Tensor, margins: Tensor) -> Tensor:
        original, logits = original + self.cut, margins + self.cut
        return (softplus(logits) - softplus(original) - original.sigmoid() * (logits - original)).sum(dim=-1)

    def _columns(self, scores: Tensor) -> Tensor:
        if scores.ndim != 2 or scores.shape[1] != self.width:
            raise InputError(f"The scores have shape {list(scores.shape)}. Return them shaped [N, {self.width}].")
        return scores


@dataclass(frozen=True)
class BinaryTask(MultilabelTask):
    """One label, whose scores are shaped [N], [N, 1] or [N, 2]."""

    name: ClassVar[str] = "binary"

    def _columns(self, scores: Tensor) -> Tensor:
        if scores.ndim > 2 or (scores.ndim == 2 and scores.shape[1] not in (1, 2)):
            raise InputError(
                f"The scores have shape {list(scores.shape)}, and a binary task takes [N], [N, 1] or [N, 2]. "
                "Flatten any further axes into rows, or name another task."
            )
        if scores.ndim < 2 or scores.shape[1] == 1:
            return scores.reshape(-1, 1)
        return scores[:, 1:] if self.kind == "probabilities" else widened(scores).diff(dim=1)
