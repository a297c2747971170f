"""The model's raw outputs on some rows, as a function of an edit. It knows no labels or groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_neufair.forward.caching import CHUNK_ROWS
from lightning_neufair.forward.chunks import Chunk, Replay
from lightning_neufair.masking.discovery import Layout
from lightning_neufair.masking.edit import Edit
from lightning_neufair.masking.layers import gating_by
from lightning_neufair.support.errors import InputError


class NotDifferentiable(InputError):
    def __init__(self, cause: str = "") -> None:
        super().__init__(
            "This search needs gradients of the scores with respect to the hidden units, and this model gives none. "
            f"Use search=SimulatedAnnealing() (`search=sa`), which needs only forward passes. {cause}".strip()
        )


@dataclass(frozen=True)
class MaskedForward:
    """This rank's rows. Outputs come out on the model's device."""

    chunks: Sequence[Chunk]
    layout: Layout
    weights: list[Tensor]  # Of the searched layers.
    device: torch.device
    memory: float  # Bytes that a backward pass or an incremental evaluator may hold.

    @property
    def units(self) -> int:
        return self.layout.units

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def unmasked(self) -> Tensor:
        return torch.ones(self.units)

    def outputs(self, edit: Edit) -> Tensor:
        """As [row, output], without the gain and shift. The edit goes into the weights, which are small."""
        masked_layers, replacements = self.layout.masked_layers, {}
        scales = edit.scales.to(self.device).split([masked_layer.units for masked_layer in masked_layers])
        for index, (masked_layer, weight) in enumerate(zip(masked_layers, self.weights, strict=True)):
            edited = masked_layer.scale_weight(weight, scales[index])
            replacements[weight] = (edited + edit.deltas[index]).to(weight.dtype) if edit.deltas else edited
        if torch.is_grad_enabled() and 4 * self.layout.cost.values * self.rows > self.memory:
            parts = [checkpoint(partial(chunk.outputs, replacements), use_reentrant=False) for chunk in self.chunks]
        else:
            parts = [chunk.outputs(replacements) for chunk in self.chunks]
        return torch.cat(parts)

    def jacobian(self, scales: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        """The derivative by each scale of the numbers that `read` makes of each row's outputs: [row, number, unit]."""
        masked_layers = self.layout.masked_layers
        gating = gating_by(masked_layers, scales.detach().to(self.device).requires_grad_())
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def remembering(index: int, inputs: Tensor) -> Tensor:
            seen[index] = inputs.detach(), gating(index, inputs)
            return seen[index][1]

        blocks = []
        for chunk in self.chunks:
            seen.clear()
            with torch.enable_grad():
                totals = read(chunk.outputs({}, remembering)).sum(dim=0).unbind()
            blocks.append(torch.zeros(chunk.rows, len(totals), self.units, dtype=torch.float32, device=self.device))
            for total, block in zip(totals, blocks[-1].unbind(dim=1), strict=True):
                gradients = gradient(total, [gated for _, gated in seen.values()], again=len(totals) > 1)
                by_layer = block.split([masked_layer.units for masked_layer in masked_layers], dim=1)
                for (index, (inputs, _)), upstream in zip(seen.items(), gradients, strict=True):
                    by_layer[index].copy_(masked_layers[index].sum_by_row_and_unit(inputs * upstream, chunk.rows))
        return torch.cat(blocks)

    def sample(self, chances: Tensor, order: Tensor) -> tuple[Self, Tensor, Tensor]:
        """Keep each row with its chance. Return the pass over those, their positions here, and their weights.

        The sample is systematic along `order`, so it is spread evenly over that and needs no random numbers.
        Rows that cannot be separated from their batch are kept or left together.
        """
        sizes = [chunk.rows for chunk in self.chunks]
        chances, order = chances.cpu(), order.cpu()
        picked = torch.zeros(len(chances), dtype=torch.bool).index_put((order,), _systematic(chances[order]))
        chunk_chances = torch.stack([part.mean() for part in chances.split(sizes)])
        picked_chunks = _systematic(chunk_chances)
        chunks: list[Chunk] = []
        part: Chunk
        positions, weights, start = [], [], 0
        for index, chunk in enumerate(self.chunks):
            if isinstance(chunk, Replay) and chunk.separable:
                rows = picked[start : start + chunk.rows].nonzero().flatten()
                part, chance = chunk.take(rows), chances[start + rows]
            else:
                rows = torch.arange(chunk.rows if picked_chunks[index] else 0)
                part, chance = chunk, chunk_chances[index].expand(len(rows))
            if len(rows):
                _append(chunks, part)
                positions.append(start + rows)
                weights.append(1 / chance)
            start += chunk.rows
        kept = torch.cat(positions)
        smaller = replace(self, chunks=chunks)
        return smaller, kept.to(self.device), torch.cat(weights).to(self.device)


def _systematic(chances: Tensor) -> Tensor:
    """Pick the items at which the running sum of the chances passes a whole number, the first among them."""
    passed = chances.double().cumsum(0).ceil()
    return torch.diff(passed, prepend=passed.new_zeros(1)) > 0


def _append(chunks: list[Chunk], chunk: Chunk) -> None:
    last = chunks[-1] if chunks else None
    if (
        isinstance(last, Replay)
        and isinstance(chunk, Replay)
        and last.separable
        and chunk.separable
        and last.rows + chunk.rows <= CHUNK_ROWS
        and last.can_join(chunk)
    ):
        chunks[-1] = Replay.join([last, chunk])
    else:
        chunks.append(chunk)


def gradient(value: Tensor, inputs: Sequence[Tensor], again: bool = False) -> Sequence[Tensor]:
    if not value.requires_grad:
        raise NotDifferentiable
    try:
        return torch.autograd.grad(value, inputs, retain_graph=again, materialize_grads=True)
    except RuntimeError as error:
        if "not implemented" in str(error) or "inplace operation" in str(error):
            raise NotDifferentiable(f"({error})") from error
        raise
