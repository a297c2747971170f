"""The kinds of layer whose inputs can be masked. To support another kind, add its adapter to `ADAPTERS`."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class LayerAdapter:
    """Where a kind of layer keeps its units."""

    kind: str  # The class's name, so that no optional library is imported.
    call: str  # The function that its forward pass comes down to, as call(input, weight, ...).
    weight_axis: int = 1  # The axis of its weight that meets the input's units.
    trailing_axes: int = 0  # Axes of its input after the units' axis.

    def obstacle(self, layer: Any) -> str | None:
        """Why this layer cannot be masked, if it cannot, as the end of a sentence about it."""
        return "is a grouped convolution" if getattr(layer, "groups", 1) != 1 else None


ADAPTERS = (
    LayerAdapter("torch.nn.modules.linear.Linear", "linear"),
    LayerAdapter("torch.nn.modules.conv.Conv1d", "conv1d", trailing_axes=1),
    LayerAdapter("torch.nn.modules.conv.Conv2d", "conv2d", trailing_axes=2),
    LayerAdapter("torch.nn.modules.conv.Conv3d", "conv3d", trailing_axes=3),
    LayerAdapter("transformers.pytorch_utils.Conv1D", "transposed_linear", weight_axis=0),
)
LAYER_CALLS = {adapter.call for adapter in ADAPTERS}
ATTENTION_ARGUMENTS = inspect.signature(functional.multi_head_attention_forward)


def adapter_for(layer: nn.Module) -> LayerAdapter | None:
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(layer).__mro__}
    return next((adapter for adapter in ADAPTERS if adapter.kind in kinds), None)


def transposed_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, inputs, weight)


def attention_heads(**arguments: Any) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` up to its output projection, with the heads on an axis of their own."""
    weight = arguments["in_proj_weight"] if arguments["in_proj_weight"] is not None else arguments["q_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    joined, attention = functional.multi_head_attention_forward(
        **arguments, out_proj_weight=identity, out_proj_bias=None
    )
    return joined.unflatten(-1, (arguments["num_heads"], -1)), attention


class LayerCalls(TorchFunctionMode):
    """Sees every torch call, and each layer's product as a call of its own in the form of its adapter."""

    def on_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.addmm and len(args) == 3 and not kwargs and isinstance(args[2], nn.Parameter):
            return self.on_call(transposed_linear, (args[1], args[2], args[0]), {})
        if func is functional.multi_head_attention_forward:
            arguments = dict(ATTENTION_ARGUMENTS.bind(*args, **kwargs).arguments)
            projection = arguments.pop("out_proj_weight"), arguments.pop("out_proj_bias")
            heads, attention = self.on_call(attention_heads, (), arguments)
            joined = self.on_call(torch.flatten, (heads, -2), {})
            return self.on_call(functional.linear, (joined, *projection), {}), attention
        return self.on_call(func, args, kwargs)
