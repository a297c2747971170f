"""The kinds of layer whose inputs can be masked. To support another kind, add its adapter to `ADAPTERS`."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class LayerAdapter:
    """Where a kind of layer keeps its units. Subclass it if a unit is several inputs wide."""

    kind: type[nn.Module]
    call: str  # The torch function that its forward pass calls, as call(input, weight, ...).
    weight_axis: int = 1  # The axis of its weight that meets the input's units.
    trailing_axes: int = 0  # Axes of its input after the units' axis.

    def unit_width(self, layer: Any) -> int:
        """How many neighbouring inputs are one unit."""
        return 1

    def obstacle(self, layer: Any) -> str | None:
        """Why this layer cannot be masked, if it cannot, as the end of a sentence about it."""
        return "is a grouped convolution" if getattr(layer, "groups", 1) != 1 else None


ADAPTERS = (
    LayerAdapter(nn.Linear, "linear"),
    LayerAdapter(nn.Conv1d, "conv1d", trailing_axes=1),
    LayerAdapter(nn.Conv2d, "conv2d", trailing_axes=2),
    LayerAdapter(nn.Conv3d, "conv3d", trailing_axes=3),
)
LAYER_CALLS = {adapter.call for adapter in ADAPTERS}


def adapter_for(layer: nn.Module) -> LayerAdapter | None:
    return next((adapter for adapter in ADAPTERS if isinstance(layer, adapter.kind)), None)
