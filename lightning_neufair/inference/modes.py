"""Putting a user's model, and torch, into the state that a repair needs, and back."""

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_neufair.support.errors import InputError, InputTypeError


def uncompiled(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    return getattr(model, "_orig_mod", model)


def eagerly() -> AbstractContextManager[Any]:
    """Bypass compiled code, which ignores hooks. Nothing is compiled unless the slow import has happened."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run eagerly, in eval mode and without gradients, then restore every mode and random generator."""
    if (default := torch.get_default_device()).type != "cpu":
        raise InputError(
            f"torch's default device is {default}, and a repair does its counting on the CPU. Call "
            "torch.set_default_device(None) first; the model may stay where it is."
        )
    _leave_inference_mode(model)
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


def _leave_inference_mode(model: nn.Module) -> None:
    """Tensors that were made under inference mode can be neither edited nor differentiated, so each becomes a copy."""
    with torch.inference_mode(False), torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_inference():
                normal = tensor.clone()
                is_parameter = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, nn.Parameter(normal, tensor.requires_grad) if is_parameter else normal)


def seed_generators(seed: int) -> None:
    """Make a loader's own shuffling and augmentation repeatable. Call it inside `evaluating`, which undoes it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """Keep autograd from recording the layers before the searched ones, and make cuDNN's gradients repeatable."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    cudnn, repeatable = torch.backends.cudnn, torch.backends.cudnn.deterministic
    try:
        cudnn.deterministic = True
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        cudnn.deterministic = repeatable
        for parameter in trainable:
            parameter.requires_grad_(True)
