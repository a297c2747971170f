"""Running a user's model on a batch, as it would run when deployed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_neufair.inference.batches import copy_to
from lightning_neufair.inference.columns import GroupNumbering, check_aligned
from lightning_neufair.inference.tasks import BinaryTask, score_tensor
from lightning_neufair.support.errors import InputTypeError

Step = Callable[[Any, Any], tuple[Any, Any, Any]]
Precision = Callable[[], AbstractContextManager[Any]]  # Makes the context that a forward pass runs in.

WRITE_A_STEP = (
    "Give the module a method `neufair_step(self, batch)`, or pass step=, a function (model, batch); "
    "either returns (scores, labels, groups)."
)


def default_step(model: Any, batch: Any) -> tuple[Any, Any, Any]:
    if hasattr(model, "neufair_step"):
        return model.neufair_step(batch)
    if not isinstance(batch, tuple | list) or len(batch) != 3:
        size = f" of {len(batch)} items" if isinstance(batch, tuple | list | dict) else ""
        raise InputTypeError(
            f"A batch is a {type(batch).__name__}{size}, where (x, y, group) was expected. {WRITE_A_STEP}"
        )
    inputs, labels, groups = batch
    if isinstance(labels, int | float) or getattr(labels, "ndim", None) == 0:
        raise InputTypeError(
            "A batch holds one bare label, so it is a row and not a batch. Wrap a Dataset in a DataLoader."
        )
    try:
        return model(inputs), labels, groups
    except (NotImplementedError, TypeError) as error:
        raise InputTypeError(f"Calling model(x) on a batch (x, y, group) failed: {error}. {WRITE_A_STEP}") from error


class Scorer:
    """Calls the step on a copy of each batch, on the model's device."""

    def __init__(self, model: nn.Module, step: Step | None, task: BinaryTask, precision: Precision) -> None:
        self.model = model
        self.step = step or default_step
        self.task = task
        self.precision = precision
        self.device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))

    def __call__(self, batch: Any, around: AbstractContextManager[Any] | None = None) -> tuple[Tensor, Any, Any]:
        """Return (scores, labels, groups). Only the step itself runs inside `around`."""
        batch = copy_to(batch, self.device)
        with self.precision(), around or nullcontext():
            output = self.step(self.model, batch)
            if not isinstance(output, tuple | list) or len(output) != 3:
                raise InputTypeError(
                    f"The step must return (scores, labels, groups), and returned a {type(output).__name__}."
                )
            scores, labels, groups = score_tensor(output[0]), output[1], output[2]
            if scores.shape == (2,) and np.shape(labels) in ((), (1,), (1, 1)):
                scores = scores[None]  # One row's two logits, after a squeeze.
        return scores, labels, groups

    def checked(self, batch: Any, numbering: GroupNumbering) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
        """The scores as they came, then each row's margin, label and group number, checked and on the CPU."""
        scores, labels, groups = self(batch)
        check_aligned(batch)
        check_aligned((labels, groups))
        margins = self.task.checked_margins(scores)
        rows = len(margins)
        # Copies, since a step may return the same buffers each time.
        copies = [each.numpy(force=True).copy() for each in (margins, self.task.labels(labels, rows))]
        return scores, copies[0], copies[1], numbering.read(groups, rows)

    def margins(self, batch: Any) -> Tensor:
        return self.task.margins(self(batch)[0])
