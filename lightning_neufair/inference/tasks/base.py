"""What every task offers.

A task reads scores as *margins*, shaped [row, width]: numbers on the scale of logits, which the output layer can scale
and shift. Methods that take margins allow further axes in front, for several candidates at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.support.errors import InputError, InputTypeError

UNLABELLED = -1  # The label of a row that is in no table: one that is ignored, or that another rank counts.
IGNORE_INDEX = -100  # torch's own.
UNDECLARED_PROBABILITIES = (
    "The scores all lie between 0 and 1, so they look like probabilities. Say which they are: "
    "scores='probabilities' or scores='logits'."
)


@dataclass(frozen=True)
class Task(ABC):
    name: ClassVar[str]
    has_temperature: ClassVar[bool] = True  # Whether scaling the margins leaves the decisions alone.

    width: int = 1
    kind: str | None = None  # Of the scores: "logits", "probabilities" or "decisions". None is undeclared logits.
    threshold: float = 0.5
    ignore_index: int | None = IGNORE_INDEX

    @property
    def outputs(self) -> int:
        """How many decisions a row gets."""
        return self.width

    @property
    def classes(self) -> int:
        return 2

    @property
    def gains(self) -> int:
        """How many factors scale the margins: one for each, or one for all."""
        return self.width

    @property
    def cut(self) -> float:
        """What was taken from the logits to give the margins."""
        return 0.0

    @abstractmethod
    def margins(self, scores: Tensor) -> Tensor: ...

    @abstractmethod
    def targets(self, labels: Any, rows: int) -> Tensor:
        """A batch's labels as they were given, checked and shaped [row, column]."""

    @abstractmethod
    def labels(self, targets: Tensor) -> Tensor:
        """The class of each row in each output, from all the rows' targets."""

    def checked_margins(self, scores: Tensor) -> Tensor:
        if self.kind != "decisions" and not scores.is_floating_point():
            raise InputTypeError(f"The scores are {scores.dtype}. Return the model's logits, not its decisions.")
        margins = self.margins(scores)
        if scores.isnan().any():
            raise InputError(
                "Some scores are NaN. Leave those rows out, or look for missing inputs or diverged weights."
            )
        if self.kind == "probabilities" and not in_unit_interval(scores):
            raise InputError("scores='probabilities', but some scores lie outside 0 to 1. Pass scores='logits'.")
        return margins

    def log_odds(self, margins: Tensor) -> Tensor:
        """Of each output's label 1, or of each class against the rest."""
        return margins + self.cut

    def decisions(self, margins: Tensor) -> Tensor:
        """As [row, output]."""
        return margins > 0

    def soft_decisions(self, margins: Tensor, softness: Tensor | float) -> Tensor:
        """Each row's share of each decision, as [row, output, decision]. Of two decisions, only 1 is listed."""
        return torch.sigmoid(margins / softness)[..., None]

    def boundary_distances(self, margins: Tensor) -> Tensor:
        """How far each margin must move to change a decision."""
        return margins.abs()

    def deviations(self, margins: Tensor, mean: Tensor) -> Tensor:
        """As [row, gain]. Their mean is the margins' spread."""
        return (margins - mean).abs()

    def contrasts(self, margins: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """The few margins of each row that can change its decisions soonest, and the directions that they move in.

        The shapes are [row, contrast] and [row, contrast, width].
        """
        picked = self.boundary_distances(margins).topk(min(most, self.width), largest=False).indices
        return picked, torch.nn.functional.one_hot(picked, self.width).to(margins)

    @abstractmethod
    def predictions(self, margins: Tensor) -> Tensor:
        """The probabilities, or the predicted value."""

    @abstractmethod
    def divergence(self, original: Tensor, margins: Tensor) -> Tensor:
        """Kullback and Leibler's, of each row's predictions from its original ones."""

    def curvature(self, margins: Tensor) -> Tensor:
        """The divergence's second derivative by each margin."""
        chances = self.predictions(margins)
        return chances * (1 - chances)

    def gain_derivatives(self, original: Tensor, margins: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
        """The first and second derivative of the divergence of `gains * margins` by the gains, as [row, gain]."""
        now = self.predictions(gains * margins)
        return (now - self.predictions(original)) * margins, now * (1 - now) * margins.square()

    @abstractmethod
    def margins_of(self, predictions: Tensor) -> Tensor:
        """The inverse of `predictions`."""

    def _is_ignored(self, targets: Tensor) -> Tensor:
        if self.ignore_index is None:
            return torch.zeros_like(targets, dtype=torch.bool)
        return targets == self.ignore_index


def score_tensor(output: Any) -> Tensor:
    """Take the scores out of a model's output, which may be a Hugging Face output or a dict."""
    scores = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(scores, Tensor):
        raise InputTypeError(
            f"The scores must be a tensor, or carry one as `logits`, and they are a {type(output).__name__}. "
            "Pass step=, a function (model, batch) -> (scores, labels, groups), that picks them out."
        )
    return scores


def numbers(values: Any, refusal: str) -> Tensor:
    """In a signed type that holds them exactly."""
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    except (TypeError, ValueError) as error:
        raise InputTypeError(refusal) from error
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else torch.long)


def widened(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def in_unit_interval(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())
