"""Finding out which corrections of the margins the model's last layer can take."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.forward.masked import NotDifferentiable, gradient
from lightning_neufair.masking.edit import OutputLayer
from lightning_neufair.masking.layers import modules_by_name

PROBE_GAIN, PROBE_SHIFT = 0.5, 1.0
TOLERANCE = 0.02  # As a share of the largest logit. It allows for half precision.


def probe_output_layer(model: nn.Module, evaluator: Evaluator) -> OutputLayer:
    """Try a gain and a shift on the first rows, and keep what moves their margins as it should."""
    layer: Any = modules_by_name(model)[evaluator.layout.output]
    chunk, own = evaluator.chunks[0], dict(layer.named_parameters(recurse=False))
    # A parametrized bias is not among the layer's own parameters, and a shared one would move another layer too.
    owners = sum(each is own.get("bias") for _, each in model.named_parameters(remove_duplicate=False))
    bias = own["bias"] if owners == 1 else None
    margins, rows, slopes = _margins_and_slopes(evaluator, layer.weight, bias)
    shifts, last = torch.zeros(len(rows), dtype=torch.float32), int(rows.nonzero().max())
    shifts[last] = 1 / slopes[last] if slopes[last] else 1
    output = OutputLayer(evaluator.layout.output, rows, shifts, False, False, evaluator.task.cut)
    # Probabilities are too coarse far from a half.
    central = (margins + evaluator.task.cut).abs()
    near = central <= central.median().clamp(min=4)

    def takes(gain: float, shift: float, with_bias: bool) -> bool:
        correction = output.correction(gain, shift)
        replacements = {layer.weight: correction.weight_from(layer.weight)}
        if with_bias and bias is not None:
            replacements[bias] = correction.bias_from(bias)
        error = (evaluator.task.margins(chunk.outputs(replacements)) - gain * (margins + shift))[near].abs().max()
        return all(evaluator.ranks.gather(bool(error <= TOLERANCE * (1 + central[near].max()))))

    can_shift = bias is not None and takes(1.0, PROBE_SHIFT, with_bias=True)
    found = replace(output, can_scale=takes(PROBE_GAIN, 0.0, with_bias=can_shift), can_shift=can_shift)
    return evaluator.ranks.gather(found)[0]


def _margins_and_slopes(evaluator: Evaluator, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The first rows' margins, which of the layer's outputs they use, and their derivative by its bias."""
    leaves = {each: each.detach().clone().requires_grad_() for each in (weight, bias) if each is not None}
    with torch.enable_grad():
        margins = evaluator.task.margins(evaluator.chunks[0].outputs(leaves))
        try:
            central = margins[(margins.detach() + evaluator.task.cut).abs().argmin()]
            gradients = gradient(central, list(leaves.values()))
        except NotDifferentiable:
            gradients = [torch.zeros_like(each) for each in leaves]
    rows = torch.cat([each.reshape(len(weight), -1) != 0 for each in gradients], dim=1).any(dim=1).cpu()
    slopes = torch.zeros(len(rows)) if bias is None else gradients[1].float().cpu()
    return margins.detach(), rows | ~rows.any(), slopes
