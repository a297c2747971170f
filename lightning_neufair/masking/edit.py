"""What a search proposes, before it is tied to a model's weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Edit(NamedTuple):
    """A change to the searched layers, after which the margins become gain * (margins + shift)."""

    scales: Tensor  # One for each unit of all the searched layers: 1 keeps it and 0 drops it.
    deltas: tuple[Tensor, ...] = ()  # Added to each searched layer's weight.
    gain: Any = 1.0  # A number, or a tensor with one for each margin.
    shift: Any = 0.0


@dataclass(frozen=True, eq=False)
class OutputCorrection:
    """Factors on the output layer's rows, and shifts of its bias, which restore the scores' scale and level."""

    layer: str
    gains: Tensor
    shifts: Tensor

    def weight_from(self, weight: Tensor) -> Tensor:
        return (weight * self.gains.to(weight.device).view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)

    def bias_from(self, bias: Tensor) -> Tensor:
        return ((bias + self.shifts.to(bias.device)) * self.gains.to(bias.device)).to(bias.dtype)


@dataclass(frozen=True)
class OutputLayer:
    """The layer that gives the scores, and the parts of a correction that it can take."""

    name: str
    rows: Tensor  # Whether each of its outputs has a part in the scores.
    margins: Tensor  # The margin that each output has that part in.
    steps: Tensor  # The change to each output's bias that adds 1 to its margin.
    can_scale: bool
    can_shift: bool
    cut: float  # What the task takes from the logits.

    def correction(self, gain: Any, shift: Any) -> OutputCorrection:
        """Fold an edit's gain and shift. The gain is about the threshold, so it changes no decision."""
        gain, shift = (
            (values := torch.as_tensor(each).cpu().float().flatten())[self.margins.clamp(max=len(values) - 1)]
            for each in (gain, shift)
        )
        return OutputCorrection(self.name, gain.where(self.rows, 1.0), (shift + self.cut * (1 / gain - 1)) * self.steps)
