"""Some rows, and the means to compute the model's outputs for them under an edit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_neufair.inference.batches import Batches
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.masking.adapters import LAYER_CALLS, LayerCalls
from lightning_neufair.masking.layers import Gating, calling_hooks
from lightning_neufair.masking.structure import MIXING
from lightning_neufair.masking.trace import Call, Slot, Trace, substitute, tensors_in

# How far rounding can move an output, as a share of the largest. A GPU may multiply float32 with a shorter mantissa.
ROUNDING, GPU_ROUNDING, HALF_ROUNDING = 1e-4, 3e-3, 3e-2

Replacements = Mapping[Tensor, Tensor]  # Values to use in place of some of the model's parameters.


class Editing(LayerCalls):
    """Hands torch's functions the replacements, so that gradients reach those and the model stays as it is.

    The inputs of the layers that have `weights` pass through `gating`.
    """

    def __init__(self, replacements: Replacements, weights: Sequence[Any], gating: Gating | None) -> None:
        super().__init__()
        self.replacements, self.gating = replacements, gating
        self.index_of = {id(weight): index for index, weight in enumerate(weights)}

    def on_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def replaced(value: Any) -> Any:
            return self.replacements.get(value, value) if isinstance(value, nn.Parameter) else value

        if self.gating and len(args) > 1 and id(args[1]) in self.index_of and func.__name__ in LAYER_CALLS:
            args = self.gating(self.index_of[id(args[1])], args[0]), *args[1:]
        return func(*map(replaced, args), **{name: replaced(value) for name, value in kwargs.items()})


@dataclass(frozen=True)
class WholeModelBatch:
    """One batch through the whole model. This works for any model."""

    scorer: Scorer
    modules: Sequence[nn.Module]
    batches: Batches
    index: int
    rows: int
    separable = False

    def outputs(self, replacements: Replacements, gating: Gating | None = None) -> Tensor:
        editing = Editing(replacements, [module.weight for module in self.modules], gating)
        with calling_hooks():
            scores = self.scorer(self.batches[self.index], around=editing)[0]
        return scores.reshape(self.rows, -1)


@dataclass(frozen=True)
class RowCount:
    """Stands for the number of rows in a recorded `view` or `reshape`."""


@dataclass(frozen=True)
class Replay:
    """The recorded calls from the first masked layer to the scores, with the tensors that entered them."""

    calls: list[Call]
    masked_layers: dict[int, int]  # The masked layer of each gated call, by the call's position.
    fixed: dict[int, Tensor]  # Weights, and other inputs without an axis of rows.
    by_row: dict[int, Tensor]
    scores: int
    scorer: Scorer
    rows: int
    half_precision: bool
    separable: bool = False  # Whether any subset of the rows can be replayed.

    @classmethod
    def record(cls, scorer: Scorer, modules: Sequence[Any], model_tensors: set[int], batch: Any) -> "Replay | None":
        """Trace one batch. Return None if values after the first masked layer can steer the Python code."""
        trace = Trace(model_tensors, after=[module.weight for module in modules])
        scores = scorer(batch, around=trace)[0]
        slot = trace.slot_of(scores)
        if trace.escaped or slot is None:
            return None
        rows = len(scores) if scores.ndim else 1
        calls = [_with_row_count(call, rows) for call in trace.leading_to(slot)]
        used = {each for call in calls for each in call.inputs}
        sources = {each: tensor for each, tensor in trace.sources.items() if each in used}
        for each, tensor in list(sources.items()):
            if tensor.ndim == 3 and tensor.shape[0] != rows == tensor.shape[1]:  # torch's attention has tokens first.
                sources[~each] = sources.pop(each).transpose(0, 1).contiguous()
                calls.insert(0, Call("transpose", torch.transpose, (Slot(~each), 0, 1), {}, [~each], [each]))
        index_of = {id(module.weight): index for index, module in enumerate(modules)}
        masked_layers = {
            position: index_of[id(weight)]
            for position, call in enumerate(calls)
            if call.name in LAYER_CALLS and id(weight := trace.weights.get(call.inputs[1])) in index_of
        }
        by_row = {each: tensor for each, tensor in sources.items() if tensor.shape[:1] == (rows,)}
        fixed = {each: tensor for each, tensor in (trace.weights | sources).items() if each not in by_row}
        return cls(calls, masked_layers, fixed, by_row, slot, scorer, rows, trace.half_precision)

    @property
    def bytes(self) -> int:
        inputs = (*self.by_row.values(), *self.fixed.values())
        return sum(tensor.nbytes for tensor in inputs if not isinstance(tensor, nn.Parameter))

    @property
    def rounding(self) -> float:
        if self.half_precision:
            return HALF_ROUNDING
        return ROUNDING if self.scorer.device.type == "cpu" else GPU_ROUNDING

    def outputs(self, replacements: Replacements, gating: Gating | None = None) -> Tensor:
        with self.scorer.precision():
            scores = self._scores(replacements, gating)
        return scores.reshape(self.rows, -1)

    def _scores(self, replacements: Replacements, gating: Gating | None) -> Tensor:
        values = {slot: replacements.get(tensor, tensor) for slot, tensor in self.fixed.items()} | self.by_row

        def resolve(marker: Slot | RowCount) -> Any:
            return values[marker.index] if isinstance(marker, Slot) else self.rows

        for position, call in enumerate(self.calls):
            if call.in_place and (call.inputs[0] in self.by_row or call.inputs[0] in self.fixed):
                values[call.inputs[0]] = values[call.inputs[0]].clone()
            args, kwargs = substitute((call.args, call.kwargs), (Slot, RowCount), resolve)
            if gating and position in self.masked_layers:
                args = (gating(self.masked_layers[position], args[0]), *args[1:])
            result = call.function(*args, **kwargs)
            values.update(zip(call.outputs, tensors_in(args[0] if result is None else result), strict=True))
        return values[self.scores]

    def at_one_token(self) -> "Replay | None":
        """The same for the one position that the scores are read from, as a class token's. It may not be faithful."""
        picks = {
            position: call.picked_token for position, call in enumerate(self.calls) if call.picked_token is not None
        }
        if len(picks) != 1 or any(call.name in MIXING for call in self.calls):
            return None
        ((position, token),), calls = picks.items(), list(self.calls)
        calls[position] = replace(calls[position], args=(calls[position].args[0], (slice(None), 0)))
        by_row = {
            slot: tensor[:, token % tensor.shape[1], None].clone() if tensor.ndim == 3 else tensor
            for slot, tensor in self.by_row.items()
        }
        return replace(self, calls=calls, by_row=by_row)

    def take(self, rows: Tensor) -> "Replay":
        return replace(self, by_row={slot: tensor[rows] for slot, tensor in self.by_row.items()}, rows=len(rows))

    def can_join(self, other: "Replay") -> bool:
        def outline(replay: Replay) -> Any:
            shapes = {slot: (tensor.shape[1:], tensor.dtype) for slot, tensor in replay.by_row.items()}
            return [(call.name, repr(call.args), repr(call.kwargs)) for call in replay.calls], shapes

        return outline(self) == outline(other) and all(
            tensor is other.fixed.get(slot) or (slot in other.fixed and torch.equal(tensor, other.fixed[slot]))
            for slot, tensor in self.fixed.items()
        )

    @staticmethod
    def join(replays: Sequence["Replay"]) -> "Replay":
        by_row = {slot: torch.cat([each.by_row[slot] for each in replays]) for slot in replays[0].by_row}
        return replace(replays[0], by_row=by_row, rows=sum(each.rows for each in replays))


Chunk = WholeModelBatch | Replay


def _with_row_count(call: Call, rows: int) -> Call:
    if call.name not in ("view", "reshape") or len(call.args) < 2:
        return call
    shape = call.args[1] if isinstance(call.args[1], tuple | list) else call.args[1:]
    if len(shape) and isinstance(shape[0], int) and shape[0] == rows:
        return replace(call, args=(call.args[0], (RowCount(), *shape[1:])))
    return call
