"""A task turns a model's outputs and a batch's targets into decisions and labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.support.checks import check_choice, check_number, listing
from lightning_neufair.support.errors import InputError, InputTypeError

SCORE_KINDS = (None, "logits", "probabilities")
UNDECLARED_PROBABILITIES = (
    "The scores all lie between 0 and 1, so they look like probabilities. Say which they are: "
    "scores='probabilities' or scores='logits'."
)


def score_tensor(output: Any) -> Tensor:
    """Take the scores out of a model's output, which may be a Hugging Face output or a dict."""
    scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(scores, Tensor):
        raise InputTypeError(
            f"The scores must be a tensor, or carry one as `logits`, and they are a {type(output).__name__}. "
            "Pass step=, a function (model, batch) -> (scores, labels, groups), that picks them out."
        )
    return scores


@dataclass(frozen=True)
class BinaryTask:
    """Two classes. Outputs are read as margins: logits, shifted so that the decision is 1 above zero."""

    kind: str | None = None
    threshold: float = 0.5

    def __post_init__(self) -> None:
        check_choice("scores", self.kind, SCORE_KINDS)
        check_number("threshold (a probability)", self.threshold, 1e-9, 1 - 1e-9)

    @property
    def cut(self) -> float:
        """The threshold as a logit."""
        return math.log(self.threshold / (1 - self.threshold))

    def margins(self, scores: Tensor) -> Tensor:
        """Return one margin a row, from scores shaped [N], [N, 1] or [N, 2]."""
        if scores.ndim > 2 or (scores.ndim == 2 and scores.shape[1] not in (1, 2)):
            raise InputError(
                f"The scores have shape {list(scores.shape)}. Only binary classifiers are supported: return "
                "scores shaped [N], [N, 1] or [N, 2]."
            )
        two_classes = scores.ndim == 2 and scores.shape[1] == 2
        if self.kind == "probabilities":
            chance = scores[:, 1] if two_classes else scores.reshape(-1)
            margins = torch.logit(chance.float(), eps=1e-7) - self.cut
            # Rounding must not move a row across the threshold.
            return torch.where(chance > self.threshold, margins.clamp(min=1e-12), margins.clamp(max=0))
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        logits = scores[:, 1] - scores[:, 0] if two_classes else scores.reshape(-1)
        return (logits - self.cut if self.cut else logits).float()

    def checked_margins(self, scores: Tensor) -> Tensor:
        if not scores.is_floating_point():
            raise InputTypeError(f"The scores are {scores.dtype}. Return the model's logits, not its decisions.")
        margins = self.margins(scores)
        if margins.isnan().any():
            raise InputError("Some scores are NaN. Look for missing values in the inputs, or diverged weights.")
        if self.kind == "probabilities" and not in_unit_interval(scores):
            raise InputError("scores='probabilities', but some scores lie outside 0 to 1. Pass scores='logits'.")
        return margins

    def decisions(self, margins: Any) -> Any:
        return margins > 0

    def soft_decisions(self, margins: Tensor, width: float) -> Tensor:
        return torch.sigmoid(margins / width)

    def labels(self, labels: Any, rows: int) -> Tensor:
        try:
            values = labels if isinstance(labels, Tensor) else torch.tensor(np.asarray(labels))
        except (TypeError, ValueError) as error:
            raise InputTypeError("Labels must be the numbers 0 and 1. Convert them, as in `label == 'yes'`.") from error
        if values.numel() != rows:
            raise InputError(
                f"There are {rows} scores, and the labels have shape {list(values.shape)}. Return one label, "
                "0 or 1, for each row."
            )
        if ((values != 0) & (values != 1)).any():
            raise InputError(
                f"Labels must be 0 or 1, and these hold {listing(values.unique().tolist(), 6)}. Convert them to two "
                "classes, as in `label > 0`, and leave out rows without a label."
            )
        return values.reshape(-1).long()


def in_unit_interval(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())
