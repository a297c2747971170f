"""Running a user's model on a batch, as it would run when deployed."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_neufair.rows.batches import copy_to
from lightning_neufair.rows.scores import ScoreReader, score_tensor

Step = Callable[[Any, Any], tuple[Any, Any, Any]]
Precision = Callable[[], AbstractContextManager[Any]]  # Makes the context that a forward pass runs in.

WRITE_A_STEP = (
    "Give the module a method `neufair_step(self, batch)`, or pass step=, a function (model, batch); "
    "either returns (scores, labels, groups)."
)


def uncompiled(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    return getattr(model, "_orig_mod", model)


def eagerly() -> AbstractContextManager[Any]:
    """Bypass compiled code, which ignores hooks. Nothing is compiled unless the slow import has happened."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run eagerly, in eval mode and without gradients, then restore every mode and random generator."""
    modes = {module: module.training for module in model.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = list({parameter.device for parameter in model.parameters() if parameter.is_cuda})
    try:
        model.eval()
        with torch.random.fork_rng(devices), torch.inference_mode(False), torch.no_grad(), eagerly():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def default_step(model: Any, batch: Any) -> tuple[Any, Any, Any]:
    if hasattr(model, "neufair_step"):
        return model.neufair_step(batch)
    if not isinstance(batch, tuple | list) or len(batch) != 3:
        size = f" of {len(batch)} items" if isinstance(batch, tuple | list | dict) else ""
        raise TypeError(f"A batch is a {type(batch).__name__}{size}, where (x, y, group) was expected. {WRITE_A_STEP}")
    inputs, labels, groups = batch
    try:
        return model(inputs), labels, groups
    except (NotImplementedError, TypeError) as error:
        raise TypeError(f"Calling model(x) on a batch (x, y, group) failed: {error}. {WRITE_A_STEP}") from error


class Scorer:
    """Calls the step on a copy of each batch, on the model's device."""

    def __init__(self, model: nn.Module, step: Step | None, reader: ScoreReader, precision: Precision) -> None:
        self.model = model
        self.step = step or default_step
        self.reader = reader
        self.precision = precision
        self.device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))

    def __call__(self, batch: Any, around: AbstractContextManager[Any] | None = None) -> tuple[Tensor, Any, Any]:
        """Return (scores, labels, groups). Only the step itself runs inside `around`."""
        batch = copy_to(batch, self.device)
        with self.precision(), around or nullcontext():
            output = self.step(self.model, batch)
        if not isinstance(output, tuple | list) or len(output) != 3:
            raise TypeError(f"The step must return (scores, labels, groups), and returned a {type(output).__name__}.")
        return score_tensor(output[0]), output[1], output[2]

    def margins(self, batch: Any) -> Tensor:
        return self.reader.margins(self(batch)[0])
