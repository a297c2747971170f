"""The searched rows as a function of the units' scales."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_neufair.evaluation.caching import PIECE_ROWS, cached_pieces
from lightning_neufair.evaluation.pieces import Piece, Replay
from lightning_neufair.masking.discovery import Layout
from lightning_neufair.masking.sites import gating_by
from lightning_neufair.metrics.counts import cell_of
from lightning_neufair.rows.scored import ScoredRows
from lightning_neufair.rows.scorer import Scorer
from lightning_neufair.team import Team

NOT_DIFFERENTIABLE = (
    "This search needs gradients of the scores with respect to the hidden units, and this model gives none. "
    "Use search=SimulatedAnnealing() (`search=sa`), which needs only forward passes."
)


@dataclass(frozen=True)
class Evaluator:
    """This rank's rows. Scales are one vector over all sites: 1 keeps a unit and 0 drops it.

    Only the pieces run on the model's device. What goes in and comes out is on the CPU, where a search's many
    small sums are faster than on a GPU, and are added in a fixed order.
    """

    pieces: Sequence[Piece]
    cells: Tensor
    num_groups: int
    layout: Layout
    team: Team
    device: torch.device
    memory: float  # Bytes that a backward pass or an incremental evaluator may hold.

    @classmethod
    def build(cls, scorer: Scorer, layout: Layout, parts: Sequence[ScoredRows], memory: float) -> "Evaluator":
        pieces: list[Piece] = []
        for rows in parts:
            cached = sum(piece.bytes for piece in pieces if isinstance(piece, Replay))
            pieces += cached_pieces(scorer, layout.sites, rows, memory - cached)
        cells = torch.from_numpy(np.concatenate([rows.cells for rows in parts]))
        return cls(pieces, cells, len(parts[0].groups), layout, parts[0].team, scorer.device, memory)

    @property
    def units(self) -> int:
        return self.layout.units

    @property
    def num_cells(self) -> int:
        return int(cell_of(self.num_groups + 1, 0))

    def unmasked(self) -> Tensor:
        return torch.ones(self.units)

    def margins(self, scales: Tensor) -> Tensor:
        def run(piece: Piece, scales: Tensor) -> Tensor:
            return piece.margins(gating_by(self.layout.sites, scales))

        scales = scales.to(self.device)
        if scales.requires_grad and 4 * self.layout.load.values * len(self.cells) > self.memory:
            parts = [checkpoint(run, piece, scales, use_reentrant=False) for piece in self.pieces]
        else:
            parts = [run(piece, scales) for piece in self.pieces]
        return torch.cat(parts).cpu()

    def sum_by_cell(self, values: Tensor, weights: Tensor, rows: slice = slice(None)) -> Tensor:
        """Weigh [rows, columns] and sum it into [group, label, columns], on this rank alone."""
        sums = values.new_zeros(self.num_cells + 1, values.shape[1])
        if values.shape[1] > self.num_cells:  # Then a product is faster than scattered sums.
            members = sums.new_zeros(len(values), len(sums)).scatter_(1, self.cells[rows, None], weights[rows, None])
            with torch.autocast("cpu", enabled=False):
                sums = members.T @ values
        else:
            sums = sums.scatter_add(0, self.cells[rows, None].expand_as(values), values * weights[rows, None])
        return sums[:-1].unflatten(0, (-1, 2))

    def local_counts(self, margins: Tensor) -> np.ndarray:
        found = torch.bincount(2 * self.cells + (margins > 0), minlength=2 * self.num_cells)
        return found[: 2 * self.num_cells].view(-1, 2, 2).numpy()

    def slopes(self, scales: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each piece's rows, their margins, and each margin's derivative by each scale, as [rows, units]."""
        sites, start = self.layout.sites, 0
        gating = gating_by(sites, scales.detach().to(self.device).requires_grad_())
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def remembering(index: int, inputs: Tensor) -> Tensor:
            seen[index] = inputs.detach(), gating(index, inputs)
            return seen[index][1]

        for piece in self.pieces:
            seen.clear()
            with torch.enable_grad():
                margins = piece.margins(remembering)
                gradients = gradient(margins.sum(), [gated for _, gated in seen.values()])
            by_site = [margins.new_zeros(piece.rows, site.units) for site in sites]
            for (index, (inputs, _)), upstream in zip(seen.items(), gradients, strict=True):
                by_site[index] = sites[index].sum_by_row_and_unit(inputs * upstream, piece.rows).float()
            yield slice(start, start + piece.rows), margins.detach().cpu(), torch.cat(by_site, dim=1).cpu()
            start += piece.rows

    def sample(self, chances: Tensor, generator: torch.Generator) -> tuple["Evaluator", Tensor, Tensor]:
        """Keep each row with its chance. Return the smaller evaluator, its rows' positions here, and their weights.

        Rows that cannot be separated from their batch are kept or left together.
        """
        pieces: list[Piece] = []
        positions, weights, start = [], [], 0
        for piece, chance in zip(self.pieces, chances.split([piece.rows for piece in self.pieces]), strict=True):
            if not piece.separable:
                chance = chance.mean().expand(piece.rows)
            if not pieces and piece is self.pieces[-1]:
                chance = torch.ones_like(chance) if not piece.separable else chance.index_fill(0, torch.tensor(0), 1)
            rows = (torch.rand(piece.rows if piece.separable else 1, generator=generator) < chance).nonzero().flatten()
            if len(rows):
                _append(pieces, piece.take(rows) if isinstance(piece, Replay) and piece.separable else piece)
                positions.append(start + rows)
                weights.append(1 / chance[rows])
            start += piece.rows
        kept = torch.cat(positions)
        return replace(self, pieces=pieces, cells=self.cells[kept]), kept, torch.cat(weights)


def _append(pieces: list[Piece], piece: Piece) -> None:
    last = pieces[-1] if pieces else None
    if (
        isinstance(last, Replay)
        and isinstance(piece, Replay)
        and last.separable
        and piece.separable
        and last.rows + piece.rows <= PIECE_ROWS
        and last.can_join(piece)
    ):
        pieces[-1] = Replay.join([last, piece])
    else:
        pieces.append(piece)


def gradient(value: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not value.requires_grad:
        raise ValueError(NOT_DIFFERENTIABLE)
    try:
        return torch.autograd.grad(value, inputs, materialize_grads=True)
    except RuntimeError as error:
        if "not implemented" in str(error) or "inplace operation" in str(error):
            raise ValueError(f"{NOT_DIFFERENTIABLE} ({error})") from error
        raise
