"""How far a repair moves the outputs that the step leaves out of a wider layer."""

from typing import Any

import torch
from torch import Tensor

from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.adapters import adapter_for
from lightning_neufair.masking.discovery import Layout
from lightning_neufair.masking.layers import calling_hooks, modules_by_name
from lightning_neufair.masking.mask import NeuronMask
from lightning_neufair.repair.scored_rows import ScoredRows
from lightning_neufair.results.result import OtherOutputs

MOST_ROWS = 5000


def measure_other_outputs(scorer: Scorer, layout: Layout, mask: NeuronMask, rows: ScoredRows) -> OtherOutputs | None:
    """The model must hold the repair, and does so again afterwards."""
    if not (others := ~layout.used_outputs).any():
        return None
    if set(mask.changed_layers) <= {layout.output}:  # The mask leaves their rows of that layer alone.
        return OtherOutputs(layout.output, int(others.sum()), 0.0, 0.0)
    layer: Any = modules_by_name(scorer.model)[layout.output]
    axis = -1 - getattr(adapter_for(layer), "trailing_axes", 0)

    def outputs() -> Tensor:
        seen: list[Tensor] = []

        def keep(_: Any, __: Any, values: Tensor) -> None:
            seen.append(values.movedim(axis, -1).reshape(-1, len(others)).float().cpu()[:, others])

        with calling_hooks(), layer.register_forward_hook(keep):
            for batch in rows.batches:
                if sum(map(len, seen)) < MOST_ROWS:
                    scorer(batch)
        return torch.cat(seen)

    after = outputs()
    mask.undo(scorer.model)
    before = outputs()
    mask.apply(scorer.model)
    moved = float((after - before).abs().max()), float(((after > 0) != (before > 0)).float().mean(dim=0).max())
    return OtherOutputs(layout.output, int(others.sum()), *map(max, zip(*rows.ranks.gather(moved), strict=True)))
