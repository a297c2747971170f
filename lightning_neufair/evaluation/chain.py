"""Recognising a replay as a dense chain: linear layers with (leaky) ReLUs between them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_neufair.evaluation.caching import agree, probe_scales
from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.evaluation.pieces import Replay
from lightning_neufair.masking.sites import gating_by
from lightning_neufair.masking.structure import RESHAPES
from lightning_neufair.masking.trace import Slot, substitute

# Calls that may follow the last layer. They change the scores' form, and the margins undo that.
ENDINGS = RESHAPES | {"sigmoid", "softmax", "log_softmax", "__getitem__", "float", "to"}


@dataclass
class Link:
    """One linear layer: weight @ (scales * activation(input)) + bias."""

    weight: Tensor
    bias: Tensor
    slope: float  # Of the activation before the layer, below zero.
    site: int | None


def dense_chain(evaluator: Evaluator) -> list[Link] | None:
    """The searched layers as a chain on the CPU that ends in the margin, if that reproduces the forward pass."""
    first = evaluator.pieces[0]
    if not isinstance(first, Replay) or len(first.by_row) != 1:
        return None
    if not all(isinstance(piece, Replay) and piece.separable and first.can_join(piece) for piece in evaluator.pieces):
        return None
    (inputs,) = first.by_row.values()
    if inputs.ndim != 2 or inputs.dtype != torch.float32 or first.half_precision:
        return None
    links = _parse(first)
    if not links or len(links[-1].weight) > 2 or any(site.span > 1 for site in evaluator.layout.sites):
        return None
    last = links[-1]
    if len(last.weight) == 2:
        last.weight, last.bias = last.weight.diff(dim=0), last.bias.diff()
    last.bias = last.bias - first.scorer.reader.cut

    gating = gating_by(evaluator.layout.sites, probe_scales(evaluator.layout.sites))
    values = inputs
    for link in links:
        values = torch.maximum(values, link.slope * values)
        values = (values if link.site is None else gating(link.site, values)) @ link.weight.T + link.bias
        link.weight, link.bias = link.weight.cpu(), link.bias.cpu()
    # Probabilities lose their precision far from the threshold, where only the sign matters.
    reach = 5 if first.scorer.reader.kind == "probabilities" else torch.inf
    margins, reference = (each.clamp(-reach, reach) for each in (values.flatten(), first.margins({}, gating)))
    return links if agree(margins, reference, first.rounding) else None


def _parse(replay: Replay) -> list[Link] | None:
    links: list[Link] = []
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
            links.append(Link(weight.detach(), bias.detach(), slope, replay.sites.get(position)))
            slope = 1.0
        elif name == "relu" and links:
            slope = 0.0
        elif name == "leaky_relu" and links:
            slope *= _arguments(args, kwargs, negative_slope=0.01)[0]
        elif name == "batch_norm" and links and slope == 1:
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
            links[-1].weight, links[-1].bias = links[-1].weight * gain[:, None], (links[-1].bias - mean) * gain + offset
        elif name != "dropout":
            return None
    return links if all(0 <= link.slope <= 1 for link in links) else None


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any], **defaults: Any) -> list[Any]:
    given = dict(zip(defaults, args, strict=False)) | kwargs
    return [default if given.get(name) is None else given[name] for name, default in defaults.items()]
