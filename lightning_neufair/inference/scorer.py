"""Running a user's model on a batch, as it would run when deployed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_neufair.inference.batches import copy_to
from lightning_neufair.inference.columns import AttributeNumbering, check_aligned, read_weights
from lightning_neufair.inference.padding import EncoderPadding
from lightning_neufair.inference.steps import Step, default_step
from lightning_neufair.inference.tasks.base import Task, score_tensor
from lightning_neufair.inference.tasks.choosing import TaskOptions
from lightning_neufair.support.errors import InputTypeError

Precision = Callable[[], AbstractContextManager[Any]]  # Makes the context that a forward pass runs in.


class StepOutput(NamedTuple):
    scores: Tensor
    labels: Any
    groups: Any
    weights: Any = None


class ScoredBatch(NamedTuple):
    """Checked copies on the CPU, since a step may return the same buffers each time."""

    scores: Tensor
    targets: Tensor
    groups: np.ndarray
    weights: Tensor | None


class Scorer:
    """Calls the step on a copy of each batch, on the model's device. The first checked batch settles the task."""

    task: Task

    def __init__(self, model: nn.Module, step: Step | None, options: TaskOptions, precision: Precision) -> None:
        self.model = model
        self.step = step or default_step
        self.options = options
        self.precision = precision
        self.device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self.padding = EncoderPadding(model)

    def __call__(self, batch: Any, around: AbstractContextManager[Any] | None = None) -> StepOutput:
        """Only the step itself runs inside `around`."""
        batch = copy_to(batch, self.device)
        padding = self.padding.as_deployed() if around else self.padding.observing()
        with self.precision(), padding, around or nullcontext():
            output = self.step(self.model, batch)
            if not isinstance(output, tuple | list) or len(output) not in (3, 4):
                raise InputTypeError(
                    f"The step must return (scores, labels, groups), and may add weights. It returned a "
                    f"{type(output).__name__}."
                )
            scores = score_tensor(output[0])
            one_row = [(), (1,), (1, 1), *[(1, *scores.shape)] * (hasattr(self, "task") and self.task.width > 1)]
            if scores.ndim == 1 and len(scores) > 1 and np.shape(output[1]) in one_row:
                scores = scores[None]  # One row's logits, after a squeeze.
        return StepOutput(scores, *output[1:])

    def checked(self, batch: Any, numbering: AttributeNumbering) -> ScoredBatch | None:
        """None for a batch of which the step leaves no rows."""
        scores, labels, groups, weights = self(batch)
        if not scores.numel():
            return None
        check_aligned(batch)
        check_aligned((labels, groups, weights))
        if not hasattr(self, "task"):
            self.task = self.options.for_batch(scores, labels)
        rows = len(self.task.checked_margins(scores))
        return ScoredBatch(
            scores.detach().to("cpu", copy=True).reshape(rows, -1),
            self.task.targets(labels, rows).to("cpu", copy=True),
            numbering.read(groups, rows),
            None if weights is None else read_weights(weights, rows).to("cpu", copy=True),
        )

    def margins(self, batch: Any) -> Tensor:
        return self.task.margins(self(batch).scores)
