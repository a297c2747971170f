"""Computing what lies before the searched layers once, wherever a check shows that this is exact."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_neufair.forward.chunks import Chunk, Replay, WholeModelBatch
from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.layers import Gating, MaskedLayer, gating_by, modules_by_name
from lightning_neufair.masking.trace import Trace
from lightning_neufair.support.process_group import ProcessGroup
from lightning_neufair.support.progress import progress

# Small batches are joined up to this size: large enough to hide Python's overhead, small enough for the cache.
CHUNK_ROWS = 4096
CHUNK_BYTES = 16 * 2**20
PROBE_ROWS = 67


def agree(outputs: Tensor, reference: Tensor, rounding: float) -> bool:
    """Whether two computations of the same outputs differ by rounding alone."""
    tolerance = rounding * (1e-3 + float(reference.abs().max()))
    return outputs.shape == reference.shape and bool((outputs - reference).abs().max() <= tolerance)


def probe_scales(masked_layers: Sequence[MaskedLayer]) -> Tensor:
    """Uneven scales for every unit, which any difference between two computations should reveal."""
    return 0.25 + torch.rand(
        sum(masked_layer.units for masked_layer in masked_layers), generator=torch.Generator().manual_seed(0)
    )


def cached_chunks(
    scorer: Scorer,
    masked_layers: Sequence[MaskedLayer],
    batches: Batches,
    batch_sizes: Sequence[int],
    ranks: ProcessGroup,
    budget: float,
) -> list[Chunk]:
    """Cover the rows, in order, with replays while they fit in `budget` bytes, and otherwise with the whole model."""
    probe = gating_by(masked_layers, probe_scales(masked_layers))
    chunks: list[Chunk] = []
    waiting: list[Replay] = []
    waiting_rows = waiting_bytes = 0
    for chunk in _recorded(scorer, masked_layers, batches, batch_sizes, ranks, probe, budget):
        full = waiting_rows >= CHUNK_ROWS or waiting_bytes >= CHUNK_BYTES
        if waiting and (full or not (isinstance(chunk, Replay) and waiting[0].can_join(chunk))):
            chunks += _joined(waiting, probe)
            waiting, waiting_rows, waiting_bytes = [], 0, 0
        if isinstance(chunk, Replay):
            waiting.append(chunk)
            waiting_rows, waiting_bytes = waiting_rows + chunk.rows, waiting_bytes + chunk.bytes
        else:
            chunks.append(chunk)
    return chunks + (_joined(waiting, probe) if waiting else [])


def _recorded(
    scorer: Scorer,
    masked_layers: Sequence[MaskedLayer],
    batches: Batches,
    batch_sizes: Sequence[int],
    ranks: ProcessGroup,
    probe: Gating,
    budget: float,
) -> Iterator[Chunk]:
    by_name = modules_by_name(scorer.model)
    modules = [by_name[masked_layer.name] for masked_layer in masked_layers]
    model_tensors = Trace.tensors_of(scorer.model)
    faithful: dict[tuple[str, ...], int | None] = {}  # For each path, the first of its forms that is.
    for index in progress(range(len(batches)), "Caching", ranks, len(batches)):
        if not batch_sizes[index]:
            continue
        whole_model = WholeModelBatch(scorer, modules, batches, index, batch_sizes[index])
        replay = Replay.record(scorer, modules, model_tensors, batches[index]) if budget > 0 else None
        if replay is not None:
            path = tuple(call.name for call in replay.calls)
            forms = [*filter(None, [replay.at_one_token()]), replay]
            if path not in faithful:
                reference = whole_model.outputs({}, probe)
                agreeing = (
                    place - len(forms) for place, form in enumerate(forms) if _replays_as(form, reference, probe)
                )
                faithful[path] = next(agreeing, None)
            if (form := faithful[path]) is not None and (budget := budget - forms[form].bytes) >= 0:
                yield forms[form]
                continue
        yield whole_model


def _joined(replays: list[Replay], probe: Gating) -> list[Replay]:
    """Join the replays if a reversed sample of the rows keeps its outputs; rows may depend on their batch."""
    whole, firsts = Replay.join(replays), replays[: max(1, PROBE_ROWS // replays[0].rows)]
    reference = torch.cat([each.outputs({}, probe) for each in firsts])
    sample = torch.arange(len(reference) - 1, -1, -max(2, len(reference) // PROBE_ROWS))
    if whole.by_row and _replays_as(whole.take(sample), reference[sample], probe):
        return [replace(whole, separable=True)]
    return replays


def _replays_as(replay: Replay, reference: Tensor, probe: Gating) -> bool:
    try:
        return agree(replay.outputs({}, probe), reference, replay.rounding)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False  # Shapes that were recorded for one batch need not fit other rows.
