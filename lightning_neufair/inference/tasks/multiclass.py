"""One of three classes or more."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_neufair.inference.tasks.base import UNLABELLED, Task, numbers, widened
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError

FEW_CLASSES = 16


@dataclass(frozen=True)
class MulticlassTask(Task):
    """The margins are each row's logits, less their mean. The decision is the largest."""

    name: ClassVar[str] = "multiclass"

    @property
    def outputs(self) -> int:
        return 1

    @property
    def classes(self) -> int:
        return self.width

    @property
    def gains(self) -> int:
        return 1

    def margins(self, scores: Tensor) -> Tensor:
        if self.kind == "decisions" and scores.shape[1:] != (self.width,):
            return one_hot(self._class_numbers(scores.reshape(-1), "Decisions").long(), self.width).float()
        if scores.ndim != 2 or scores.shape[1] != self.width:
            raise InputError(f"The scores have shape {list(scores.shape)}. Return them shaped [N, {self.width}].")
        logits = widened(scores).clamp(min=1e-30).log() if self.kind == "probabilities" else widened(scores)
        # A class that is ruled out has a logit of minus infinity, which would spoil the mean.
        logits = logits.clamp(min=logits.detach().amax(dim=1, keepdim=True) - 100)
        return (logits - logits.mean(dim=1, keepdim=True)).float()

    def targets(self, labels: Any, rows: int) -> Tensor:
        values = numbers(labels, f"Labels must be the numbers 0 to {self.width - 1}. Number the classes first.")
        if values.shape == (rows, self.width) and (values.amax(dim=1) == 1).all() and values.sum() == rows:
            values = values.argmax(dim=1)
        if values.numel() != rows:
            raise InputError(
                f"There are {rows} rows of scores, and the labels have shape {list(values.shape)}. Return one class "
                "number for each row, or one-hot rows."
            )
        self._class_numbers(values[~self._is_ignored(values)], "Labels")
        return values.reshape(rows, 1).to(torch.int32)

    def labels(self, targets: Tensor) -> Tensor:
        return targets.masked_fill(self._is_ignored(targets), UNLABELLED).to(torch.int16)

    def log_odds(self, margins: Tensor) -> Tensor:
        logs = margins.log_softmax(dim=-1)
        return logs - torch.log(-torch.expm1(logs.clamp(max=-1e-7)))

    def decisions(self, margins: Tensor) -> Tensor:
        return margins.argmax(dim=-1, keepdim=True)

    def soft_decisions(self, margins: Tensor, softness: Tensor | float) -> Tensor:
        return _softmax(margins / softness)[..., None, :]

    def boundary_distances(self, margins: Tensor) -> Tensor:
        return torch.maximum(margins.amax(dim=-1, keepdim=True) - margins, self.deviations(margins, margins))

    def deviations(self, margins: Tensor, mean: Tensor) -> Tensor:
        first, place = margins.max(dim=-1, keepdim=True)
        return first - margins.scatter(-1, place, -torch.inf).max(dim=-1, keepdim=True).values

    def contrasts(self, margins: Tensor, most: int) -> tuple[Tensor, Tensor]:
        leading = margins.topk(min(most + 1, self.width)).indices
        directions = one_hot(leading, self.width).to(margins)
        return leading[:, 1:], directions[:, 1:] - directions[:, :1]

    def predictions(self, margins: Tensor) -> Tensor:
        return _softmax(margins)

    def margins_of(self, predictions: Tensor) -> Tensor:
        return predictions.clamp(min=1e-9).log()

    def divergence(self, original: Tensor, margins: Tensor) -> Tensor:
        if self.width > FEW_CLASSES:
            logs = original.log_softmax(dim=-1)
            return (logs.exp() * (logs - margins.log_softmax(dim=-1))).sum(dim=-1)
        moved = (self.predictions(original) * (original - margins)).sum(dim=-1)
        return moved + margins.logsumexp(dim=-1) - original.logsumexp(dim=-1)

    def gain_derivatives(self, original: Tensor, margins: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
        now = self.predictions(gains * margins)
        centred = margins - (now * margins).sum(dim=-1, keepdim=True)
        terms = -self.predictions(original) * centred, now * centred.square()
        return terms[0].sum(dim=-1, keepdim=True), terms[1].sum(dim=-1, keepdim=True)

    def _class_numbers(self, values: Tensor, what: str) -> Tensor:
        if len(strays := values[(values != values.long()) | (values < 0) | (values >= self.width)]):
            raise InputError(
                f"{what} must be class numbers from 0 to {self.width - 1}, and these hold "
                f"{listing(strays.unique().tolist(), 6)}. Number the classes from 0, name a missing label with "
                "ignore_index=, or say what the scores are with scores=."
            )
        return values


def _softmax(logits: Tensor) -> Tensor:
    """torch's own is several times slower over a short last axis. The floor avoids denormal numbers, which are too."""
    if logits.shape[-1] > FEW_CLASSES:
        return logits.softmax(dim=-1)
    powers = (logits - logits.detach().amax(dim=-1, keepdim=True)).clamp(min=-25).exp()
    return powers / powers.sum(dim=-1, keepdim=True)
