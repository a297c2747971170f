"""Checking that the output layer's bias can carry a shift of the margins."""

from dataclasses import replace

import torch
from torch import nn

from lightning_neufair.evaluation.caching import agree
from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.evaluation.pieces import HALF_ROUNDING
from lightning_neufair.masking.sites import modules_by_name


def bias_shifts_margins(model: nn.Module, evaluator: Evaluator) -> bool:
    """Whether the last entry of the last site's bias moves the margins one for one."""
    layer = modules_by_name(model)[evaluator.layout.sites[-1].name]
    if not isinstance(layer, nn.Linear) or layer.bias is None or layer.out_features > 2:
        return False
    first = replace(evaluator, pieces=evaluator.pieces[:1])
    before, bias = first.margins(first.unmasked()), layer.bias.clone()
    try:
        layer.bias[-1] += 1
        torch.clear_autocast_cache()
        near = before.abs() < 4  # Probabilities are too coarse farther out.
        return bool(near.any()) and agree(first.margins(first.unmasked())[near], before[near] + 1, HALF_ROUNDING)
    finally:
        layer.bias.copy_(bias)
        torch.clear_autocast_cache()
