"""Finding out which corrections of the margins the model's last layer can take."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_neufair.forward.evaluator import Evaluator
from lightning_neufair.forward.masked import NotDifferentiable, gradient
from lightning_neufair.masking.adapters import adapter_for
from lightning_neufair.masking.edit import OutputLayer
from lightning_neufair.masking.layers import modules_by_name

PROBE_GAINS, PROBE_SHIFT = (0.5, 0.7), 1.0
TOLERANCE = 0.02  # As a share of the largest margin. It allows for half precision.


def probe_output_layer(model: nn.Module, evaluator: Evaluator) -> OutputLayer:
    """Try a gain and a shift on the first rows, and keep what moves their margins as it should."""
    layer: Any = modules_by_name(model)[evaluator.layout.output]
    task, chunk, own = evaluator.task, evaluator.chunks[0], dict(layer.named_parameters(recurse=False))
    # A parametrized bias is not among the layer's own parameters, and a shared one would move another layer too.
    owners = sum(each is own.get("bias") for _, each in model.named_parameters(remove_duplicate=False))
    bias, rows = own["bias"] if owners == 1 else None, evaluator.layout.used_outputs
    if getattr(adapter_for(layer), "weight_axis", 1) != 1:
        zeros = torch.zeros(len(rows), dtype=torch.long)
        return OutputLayer(evaluator.layout.output, rows, zeros, zeros.float(), False, False, task.cut)
    # Uneven, so that outputs in another order are noticed. Several classes can only move against each other.
    uneven = torch.arange(task.width, dtype=torch.float32).cos() + 2
    uneven = PROBE_SHIFT / 3 * (uneven if task.classes == 2 else 2 * (uneven - uneven.mean()))
    margins, slopes = _margins_and_slopes(evaluator, bias, uneven.to(evaluator.device))
    places = (rows.cumsum(0) - 1).clamp(0, task.width - 1)
    moves = rows & (slopes != 0) & (rows.cumsum(0) > rows.sum() - task.width)  # Of two logits, the second.
    steps = (uneven[places] / slopes).where(moves, 0)
    output = OutputLayer(evaluator.layout.output, rows, places, steps, False, False, task.cut)
    # Probabilities are too coarse far from a half.
    central = (margins + task.cut * task.has_temperature).abs().amax(dim=1)
    near = central <= central.median().clamp(min=4)

    def takes(gain: Tensor, shift: Tensor, with_bias: bool) -> bool:
        correction = output.correction(gain, shift)
        replacements = {layer.weight: correction.weight_from(layer.weight)}
        if with_bias and bias is not None:
            replacements[bias] = correction.bias_from(bias)
        wanted = gain.to(margins) * (margins + shift.to(margins))
        error = (task.margins(chunk.outputs(replacements)) - wanted)[near].abs().max()
        return all(evaluator.ranks.gather(bool(error <= TOLERANCE * (1 + central[near].max().clamp(max=12)))))

    can_shift = bias is not None and takes(torch.ones(1), uneven, with_bias=True)
    can_scale = takes(torch.linspace(*PROBE_GAINS, task.gains), torch.zeros(1), with_bias=can_shift)
    return evaluator.ranks.gather(replace(output, can_scale=can_scale, can_shift=can_shift))[0]


def _margins_and_slopes(evaluator: Evaluator, bias: Tensor | None, mix: Tensor) -> tuple[Tensor, Tensor]:
    """The first rows' margins, and the derivative by the layer's bias of a mix of one row's."""
    leaves = {} if bias is None else {bias: bias.detach().clone().requires_grad_()}
    slopes = torch.zeros(len(evaluator.layout.used_outputs), dtype=torch.float32)
    with torch.enable_grad():
        margins = evaluator.task.margins(evaluator.chunks[0].outputs(leaves))
        central = margins[(margins.detach() + evaluator.task.cut).abs().amax(dim=1).argmin()]
        with suppress(NotDifferentiable):
            slopes = gradient((central * mix).sum(), list(leaves.values()))[0].float().cpu() if leaves else slopes
    return margins.detach(), slopes
