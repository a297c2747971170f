"""A record of the torch calls in one real forward pass, with the tensors that flow between them."""

import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_neufair.masking.adapters import LayerCalls

# Calls through which a tensor's values leave torch, and can steer Python code.
ESCAPES = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor in a recorded call's arguments."""

    index: int


@dataclass(slots=True)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[int]
    outputs: list[int]

    @property
    def in_place(self) -> bool:
        named_so = self.name.endswith("_") and not self.name.endswith("__")
        return named_so or self.name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")

    @property
    def picked_token(self) -> int | None:
        """The position in a call such as `hidden[:, 0]` or `hidden[:, -1, :]`."""
        index = self.args[1] if self.name == "__getitem__" and isinstance(self.args[1], tuple) else ()
        is_pick = len(index) > 1 and type(index[1]) is int
        others = (each for place, each in enumerate(index) if place != 1)
        return index[1] if is_pick and all(isinstance(each, slice) and each == slice(None) for each in others) else None


def substitute(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """Replace everything of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list | tuple):
        parts = [substitute(part, kind, replace) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, dict):
        return {key: substitute(part, kind, replace) for key, part in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    substitute(value, Tensor, found.append)
    return found


class Trace(LayerCalls):
    """Records every call, or with `after` only the calls that depend on a use of one of those weights.

    `sources` holds the tensors that enter the recorded calls from outside.
    """

    def __init__(self, model_tensors: Collection[int], after: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.shapes: list[torch.Size] = []
        self.weights: dict[int, Tensor] = {}
        self.sources: dict[int, Tensor] = {}
        self.escaped = False
        self.half_precision = False
        self._model_tensors = model_tensors
        self._after = None if after is None else {id(weight) for weight in after}
        self._slots: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    @staticmethod
    def tensors_of(model: nn.Module) -> set[int]:
        return {id(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def slot_of(self, tensor: Tensor) -> int | None:
        reference, slot = self._slots.get(id(tensor), (None, None))
        return slot if reference is not None and reference() is tensor else None

    def leading_to(self, slot: int | None) -> list[Call]:
        """The calls on which a tensor depends, in order."""
        needed, calls = {slot}, []
        for call in reversed(self.calls):
            if needed.intersection(call.outputs):
                needed.update(call.inputs)
                calls.append(call)
        return calls[::-1]

    def on_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((args, kwargs))
        if self._after is not None and not any(map(self._is_followed, tensors)):
            return func(*args, **kwargs)
        inputs: list[int] = []

        def refer(tensor: Tensor) -> Slot:
            inputs.append(self._input_slot(tensor))
            return Slot(inputs[-1])

        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # A property, such as `shape` or `T`.
        recorded_args, recorded_kwargs = substitute((args, kwargs), Tensor, refer)
        result = func(*args, **kwargs)
        self.escaped |= name in ESCAPES
        if outputs := tensors_in(args[0] if name == "__setitem__" else result):
            slots = [self._new_slot(output, produced=True) for output in outputs]
            self.calls.append(Call(name, func, recorded_args, recorded_kwargs, inputs, slots))
        return result

    def _is_followed(self, tensor: Tensor) -> bool:
        assert self._after is not None
        if id(tensor) in self._model_tensors:
            return id(tensor) in self._after
        return self.slot_of(tensor) is not None

    def _input_slot(self, tensor: Tensor) -> int:
        if (slot := self.slot_of(tensor)) is not None:
            return slot
        is_weight = id(tensor) in self._model_tensors
        slot = self._new_slot(tensor, produced=is_weight or self._after is None)
        if is_weight:
            self.weights[slot] = tensor
        elif self._after is not None:
            self.sources[slot] = tensor.detach().clone()  # The model may yet overwrite it in place.
        return slot

    def _new_slot(self, tensor: Tensor, produced: bool) -> int:
        self.shapes.append(tensor.shape)
        self.half_precision |= tensor.dtype in (torch.float16, torch.bfloat16)
        # A no-op such as `weight.to(dtype)` returns the weight itself, which must keep its slot.
        if produced and self.slot_of(tensor) not in self.weights:
            self._slots[id(tensor)] = weakref.ref(tensor), len(self.shapes) - 1
        return len(self.shapes) - 1
