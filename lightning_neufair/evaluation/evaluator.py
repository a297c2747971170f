"""The searched rows as a function of an edit to the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_neufair.evaluation.caching import PIECE_ROWS, cached_pieces
from lightning_neufair.evaluation.pieces import Piece, Replay
from lightning_neufair.masking.discovery import Layout
from lightning_neufair.masking.edit import Edit
from lightning_neufair.masking.sites import gating_by, modules_by_name
from lightning_neufair.metrics.counts import cell_of
from lightning_neufair.rows.scored import ScoredRows
from lightning_neufair.rows.scorer import Scorer
from lightning_neufair.team import Team


class NotDifferentiable(ValueError):
    def __init__(self, cause: str = "") -> None:
        super().__init__(
            "This search needs gradients of the scores with respect to the hidden units, and this model gives none. "
            f"Use search=SimulatedAnnealing() (`search=sa`), which needs only forward passes. {cause}".strip()
        )


@dataclass(frozen=True)
class Evaluator:
    """This rank's rows. Margins come out on the model's device."""

    pieces: Sequence[Piece]
    cells: Tensor
    num_groups: int
    layout: Layout
    weights: list[Tensor]  # Of the searched layers.
    cut: float  # The threshold, as a logit.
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
        layers: dict[str, Any] = modules_by_name(scorer.model)
        weights = [layers[site.name].weight for site in layout.sites]
        groups, team = len(parts[0].groups), parts[0].team
        return cls(pieces, cells, groups, layout, weights, scorer.reader.cut, team, scorer.device, memory)

    @property
    def units(self) -> int:
        return self.layout.units

    @property
    def num_cells(self) -> int:
        return int(cell_of(self.num_groups + 1, 0))

    def unmasked(self) -> Tensor:
        return torch.ones(self.units)

    def margins(self, edit: Edit) -> Tensor:
        """The edit goes into the weights, which are far smaller than the activations."""
        sites, replacements = self.layout.sites, {}
        scales = edit.scales.to(self.device).split([site.units for site in sites])
        for index, (site, weight) in enumerate(zip(sites, self.weights, strict=True)):
            edited = site.scale(weight, scales[index])
            replacements[weight] = (edited + edit.deltas[index]).to(weight.dtype) if edit.deltas else edited
        if torch.is_grad_enabled() and 4 * self.layout.load.values * len(self.cells) > self.memory:
            parts = [checkpoint(partial(piece.margins, replacements), use_reentrant=False) for piece in self.pieces]
        else:
            parts = [piece.margins(replacements) for piece in self.pieces]
        return edit.gain * (torch.cat(parts) + edit.shift)

    def local_counts(self, margins: Tensor) -> np.ndarray:
        found = torch.bincount(2 * self.cells + (margins > 0).cpu(), minlength=2 * self.num_cells)
        return found[: 2 * self.num_cells].view(-1, 2, 2).numpy()

    def jacobian(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The margins, and each one's derivative by each scale as [rows, units], from one backward pass."""
        sites = self.layout.sites
        gating = gating_by(sites, scales.detach().to(self.device).requires_grad_())
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def remembering(index: int, inputs: Tensor) -> Tensor:
            seen[index] = inputs.detach(), gating(index, inputs)
            return seen[index][1]

        sizes = [piece.rows for piece in self.pieces]
        margins = torch.empty(sum(sizes), dtype=torch.float32, device=self.device)
        jacobian = margins.new_zeros(len(margins), self.units)
        for piece, its_margins, block in zip(self.pieces, margins.split(sizes), jacobian.split(sizes), strict=True):
            seen.clear()
            with torch.enable_grad():
                outputs = piece.margins({}, remembering)
                gradients = gradient(outputs.sum(), [gated for _, gated in seen.values()])
            its_margins.copy_(outputs.detach())
            by_site = block.split([site.units for site in sites], dim=1)
            for (index, (inputs, _)), upstream in zip(seen.items(), gradients, strict=True):
                by_site[index].copy_(sites[index].sum_by_row_and_unit(inputs * upstream, piece.rows))
        return margins, jacobian

    def sample(self, chances: Tensor, order: Tensor) -> tuple["Evaluator", Tensor, Tensor]:
        """Keep each row with its chance. Return the smaller evaluator, its rows' positions here, and their weights.

        The sample is systematic along `order`, so it is spread evenly over that and needs no random numbers.
        Rows that cannot be separated from their batch are kept or left together.
        """
        sizes = [piece.rows for piece in self.pieces]
        chances, order = chances.cpu(), order.cpu()
        picked = torch.zeros(len(chances), dtype=torch.bool).index_put((order,), _systematic(chances[order]))
        piece_chances = torch.stack([part.mean() for part in chances.split(sizes)])
        picked_pieces = _systematic(piece_chances)
        pieces: list[Piece] = []
        part: Piece
        positions, weights, start = [], [], 0
        for index, piece in enumerate(self.pieces):
            if isinstance(piece, Replay) and piece.separable:
                rows = picked[start : start + piece.rows].nonzero().flatten()
                part, chance = piece.take(rows), chances[start + rows]
            else:
                rows = torch.arange(piece.rows if picked_pieces[index] else 0)
                part, chance = piece, piece_chances[index].expand(len(rows))
            if len(rows):
                _append(pieces, part)
                positions.append(start + rows)
                weights.append(1 / chance)
            start += piece.rows
        kept = torch.cat(positions)
        smaller = replace(self, pieces=pieces, cells=self.cells[kept])
        return smaller, kept.to(self.device), torch.cat(weights).to(self.device)


def _systematic(chances: Tensor) -> Tensor:
    """Pick the items at which the running sum of the chances passes a whole number, the first among them."""
    passed = chances.double().cumsum(0).ceil()
    return torch.diff(passed, prepend=passed.new_zeros(1)) > 0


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
        raise NotDifferentiable
    try:
        return torch.autograd.grad(value, inputs, materialize_grads=True)
    except RuntimeError as error:
        if "not implemented" in str(error) or "inplace operation" in str(error):
            raise NotDifferentiable(f"({error})") from error
        raise
