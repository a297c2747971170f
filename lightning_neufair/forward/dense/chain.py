"""Recognising a replay as a dense chain: linear layers with (leaky) ReLUs between them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_neufair.forward.caching import agree, probe_scales
from lightning_neufair.forward.chunks import Replay
from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.masking.layers import gating_by
from lightning_neufair.masking.structure import RESHAPES
from lightning_neufair.masking.trace import Slot, substitute

# Calls that may follow the last layer. They change the scores' form, and the margins undo that.
ENDINGS = RESHAPES | {"sigmoid", "softmax", "log_softmax", "__getitem__", "float", "to"}


@dataclass
class DenseLayer:
    """One linear layer: weight @ (scales * activation(input)) + bias."""

    weight: Tensor
    bias: Tensor
    slope: float  # Of the activation before the layer, below zero.
    masked_layer: int | None


def dense_chain(evaluator: Evaluator) -> list[DenseLayer] | None:
    """The searched layers as a chain on the CPU that ends in the margin, if that reproduces the forward pass."""
    first = evaluator.chunks[0]
    if not isinstance(first, Replay) or len(first.by_row) != 1:
        return None
    if not all(isinstance(chunk, Replay) and chunk.separable and first.can_join(chunk) for chunk in evaluator.chunks):
        return None
    (inputs,) = first.by_row.values()
    if inputs.ndim != 2 or inputs.dtype != torch.float32 or first.half_precision:
        return None
    chain = _parse(first)
    if (
        not chain
        or len(chain[-1].weight) > 2
        or any(masked_layer.span > 1 for masked_layer in evaluator.layout.masked_layers)
    ):
        return None
    last = chain[-1]
    if len(last.weight) == 2:
        last.weight, last.bias = last.weight.diff(dim=0), last.bias.diff()
    last.bias = last.bias - evaluator.task.cut

    gating = gating_by(evaluator.layout.masked_layers, probe_scales(evaluator.layout.masked_layers))
    values = inputs
    for dense in chain:
        values = torch.maximum(values, dense.slope * values)
        values = (
            values if dense.masked_layer is None else gating(dense.masked_layer, values)
        ) @ dense.weight.T + dense.bias
        dense.weight, dense.bias = dense.weight.cpu(), dense.bias.cpu()
    # Probabilities lose their precision far from the threshold, where only the sign matters.
    reach = 5 if evaluator.task.kind == "probabilities" else torch.inf
    margins, reference = (
        each.flatten().clamp(-reach, reach) for each in (values, evaluator.task.margins(first.outputs({}, gating)))
    )
    return chain if agree(margins, reference, first.rounding) else None


def _parse(replay: Replay) -> list[DenseLayer] | None:
    chain: list[DenseLayer] = []
    slope = 1.0
    (current,) = replay.by_row
    last_layer = max((position for position, call in enumerate(replay.calls) if call.name == "linear"), default=-1)
    for position, call in enumerate(replay.calls):
        if call.inputs[0] != current or not all(slot in replay.fixed for slot in call.inputs[1:]):
            return None
        current = call.outputs[0]
        args, kwargs = substitute((call.args[1:], call.kwargs), Slot, lambda slot: replay.fixed.get(slot.index))
        name = call.name.removesuffix("_")
        if position > last_layer:
            if call.name not in ENDINGS:
                return None
        elif name == "linear":
            weight, bias = _arguments(args, kwargs, weight=None, bias=None)
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            chain.append(DenseLayer(weight.detach(), bias.detach(), slope, replay.masked_layers.get(position)))
            slope = 1.0
        elif name == "relu" and chain:
            slope = 0.0
        elif name == "leaky_relu" and chain:
            slope *= _arguments(args, kwargs, negative_slope=0.01)[0]
        elif name == "batch_norm" and chain and slope == 1:
            mean, variance, gain, offset, training, _, eps = _arguments(
                args,
                kwargs,
                running_mean=None,
                running_var=None,
                weight=1,
                bias=0,
                training=False,
                momentum=0,
                eps=1e-5,
            )
            if training:
                return None
            gain = gain / (variance + eps).sqrt()
            chain[-1].weight, chain[-1].bias = chain[-1].weight * gain[:, None], (chain[-1].bias - mean) * gain + offset
        elif name != "dropout":
            return None
    return chain if all(0 <= dense.slope <= 1 for dense in chain) else None


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any], **defaults: Any) -> list[Any]:
    given = dict(zip(defaults, args, strict=False)) | kwargs
    return [default if given.get(name) is None else given[name] for name, default in defaults.items()]
