"""A masked layer is a layer whose inputs are hidden units. Dropping a unit zeroes that input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_neufair.inference.modes import eagerly
from lightning_neufair.masking.adapters import LayerAdapter

Gating = Callable[[int, Tensor], Tensor]  # (index of the masked layer, its input) -> the input to use


def plain_name(name: str) -> str:
    """Remove what torch.compile adds to the names of modules and weights."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    # A compiled wrapper comes just before the module that it wraps, so the real one wins.
    return {plain_name(name): module for name, module in model.named_modules()}


@dataclass(frozen=True)
class MaskedLayer:
    name: str
    units: int
    span: int  # Inputs per unit: more than one where channels were flattened.
    adapter: LayerAdapter

    def scale(self, inputs: Tensor, scales: Tensor) -> Tensor:
        return self._scale_along(inputs, scales, self.adapter.trailing_axes)

    def scale_weight(self, weight: Tensor, scales: Tensor) -> Tensor:
        """The weight that has the same effect as `scale` has on the inputs."""
        return self._scale_along(weight, scales, weight.ndim - 1 - self.adapter.weight_axis)

    def has_dropped_units(self, weight: Tensor) -> bool:
        return not weight.movedim(self.adapter.weight_axis, 0).flatten(1).any(dim=1).all()

    def _scale_along(self, values: Tensor, scales: Tensor, trailing_axes: int) -> Tensor:
        if self.span > 1:
            scales = scales.repeat_interleave(self.span)
        return values * scales.to(values).view(-1, *[1] * trailing_axes)

    def sum_by_row_and_unit(self, values: Tensor, rows: int) -> Tensor:
        """Reduce a tensor shaped like this masked layer's input to [rows, units]."""
        if values.shape == (rows, self.units):
            return values
        values = values.movedim(-1 - self.adapter.trailing_axes, -1)
        if rows in values.shape[:-1]:
            values = values.movedim(values.shape.index(rows), 0)
        elif values[..., 0].numel() % rows:
            # No axis belongs to the rows, so each gets an equal share.
            return (values.reshape(-1, self.units, self.span).sum(dim=(0, 2)) / rows).expand(rows, -1)
        return values.reshape(rows, -1, self.units, self.span).sum(dim=(1, 3))


def gating_by(masked_layers: Sequence[MaskedLayer], scales: Tensor) -> Gating:
    """Scale each masked layer's units by its part of one vector over all the masked layers."""
    parts = scales.split([masked_layer.units for masked_layer in masked_layers])
    return lambda index, inputs: masked_layers[index].scale(inputs, parts[index])


@contextmanager
def calling_hooks() -> Iterator[None]:
    """Turn off compiled code and the attention fast path, which skip hooks or hand them nested tensors."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with eagerly():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
