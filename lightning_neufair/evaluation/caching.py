"""Computing what lies before the searched layers once, wherever a check shows that this is exact."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_neufair.evaluation.pieces import HookedBatch, Piece, Replay
from lightning_neufair.masking.sites import Gating, Site, gating_by, modules_by_name
from lightning_neufair.masking.trace import Trace
from lightning_neufair.progress import progress
from lightning_neufair.rows.scored import ScoredRows
from lightning_neufair.rows.scorer import Scorer

# Small batches are joined up to this size: large enough to hide Python's overhead, small enough for the cache.
PIECE_ROWS = 4096
PIECE_BYTES = 16 * 2**20
PROBE_ROWS = 67


def agree(margins: Tensor, reference: Tensor, rounding: float) -> bool:
    """Whether two computations of the same margins differ by rounding alone."""
    tolerance = rounding * (1e-3 + float(reference.abs().max()))
    return margins.shape == reference.shape and bool((margins - reference).abs().max() <= tolerance)


def probe_scales(sites: Sequence[Site]) -> Tensor:
    """Uneven scales for every unit, which any difference between two computations should reveal."""
    return 0.25 + torch.rand(sum(site.units for site in sites), generator=torch.Generator().manual_seed(0))


def cached_pieces(scorer: Scorer, sites: Sequence[Site], rows: ScoredRows, budget: float) -> list[Piece]:
    """Cover the rows, in order, with replays while they fit in `budget` bytes, and otherwise with hooks."""
    probe = gating_by(sites, probe_scales(sites))
    pieces: list[Piece] = []
    waiting: list[Replay] = []
    waiting_rows = waiting_bytes = 0
    for piece in _recorded(scorer, sites, rows, probe, budget):
        full = waiting_rows >= PIECE_ROWS or waiting_bytes >= PIECE_BYTES
        if waiting and (full or not (isinstance(piece, Replay) and waiting[0].can_join(piece))):
            pieces += _joined(waiting, probe)
            waiting, waiting_rows, waiting_bytes = [], 0, 0
        if isinstance(piece, Replay):
            waiting.append(piece)
            waiting_rows, waiting_bytes = waiting_rows + piece.rows, waiting_bytes + piece.bytes
        else:
            pieces.append(piece)
    return pieces + (_joined(waiting, probe) if waiting else [])


def _recorded(scorer: Scorer, sites: Sequence[Site], rows: ScoredRows, probe: Gating, budget: float) -> Iterator[Piece]:
    by_name = modules_by_name(scorer.model)
    modules = [by_name[site.name] for site in sites]
    model_tensors = Trace.tensors_of(scorer.model)
    faithful: dict[tuple[str, ...], bool] = {}
    for index in progress(range(len(rows.batches)), "Caching", rows.team, len(rows.batches)):
        if not rows.batch_sizes[index]:
            continue
        through_hooks = HookedBatch(scorer, modules, rows.batches, index, rows.batch_sizes[index])
        replay = Replay.record(scorer, modules, model_tensors, rows.batches[index]) if budget > 0 else None
        if replay is not None:
            path = tuple(call.name for call in replay.calls)
            if path not in faithful:
                faithful[path] = _replays_as(replay, through_hooks.margins({}, probe), probe)
            if faithful[path] and (budget := budget - replay.bytes) >= 0:
                yield replay
                continue
        yield through_hooks


def _joined(replays: list[Replay], probe: Gating) -> list[Replay]:
    """Join the replays if a reversed sample of the rows keeps its margins; rows may depend on their batch."""
    whole, firsts = Replay.join(replays), replays[: max(1, PROBE_ROWS // replays[0].rows)]
    reference = torch.cat([each.margins({}, probe) for each in firsts])
    sample = torch.arange(len(reference) - 1, -1, -max(2, len(reference) // PROBE_ROWS))
    if whole.by_row and _replays_as(whole.take(sample), reference[sample], probe):
        return [replace(whole, separable=True)]
    return replays


def _replays_as(replay: Replay, reference: Tensor, probe: Gating) -> bool:
    try:
        return agree(replay.margins({}, probe), reference, replay.rounding)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False  # Shapes that were recorded for one batch need not fit other rows.
