"""What one traced forward pass says about a layer's inputs."""

from collections import defaultdict
from math import prod
from typing import NamedTuple

from lightning_neufair.masking.adapters import LAYER_CALLS
from lightning_neufair.masking.trace import Call, Trace

RESHAPES = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "contiguous"}
AXIS_MOVES = {"permute", "transpose", "movedim", "swapaxes", "T", "mT"}
REDUCTIONS = {"mean", "sum", "amax", "max", "__getitem__", "select", "pad", "interpolate"}
# Calls that keep the shape without being an activation.
NOT_ACTIVATIONS = {"add", "sub", "rsub", "mul", "div", "truediv", "neg", "to", "float", "type_as", "clone", "detach"}
NOT_ACTIVATIONS |= {"masked_fill", "normalize", "expand", "expand_as"}
# Calls that keep the shape but mix rows, positions or units.
MIXING = {"matmul", "bmm", "mm", "addmm", "einsum", "softmax", "log_softmax", "cat", "concat", "stack", "lstm", "gru"}
MIXING |= {"scaled_dot_product_attention", "multi_head_attention_forward", "rnn_tanh", "rnn_relu"}


class ComputeCost(NamedTuple):
    multiply_adds: float
    values: float  # Held for a backward pass.


class Structure:
    """The calls that lead to the scores, indexed by the tensors that they make and use."""

    def __init__(self, trace: Trace, scores: int | None) -> None:
        self.trace = trace
        # Scores that left torch on their way have no known history, so then every call may matter.
        leading = trace.leading_to(scores)
        lost = trace.escaped and not any(call.name in LAYER_CALLS for call in leading)
        self.calls = trace.calls if lost else leading
        self.producers = {slot: call for call in self.calls for slot in call.outputs}
        self.users: dict[int, list[Call]] = defaultdict(list)
        for call in self.calls:
            for slot in set(call.inputs):
                self.users[slot].append(call)

    def is_hidden(self, slot: int, consumer: Call) -> bool:
        """Whether a tensor holds hidden units that reach the scores through `consumer` alone.

        Going back through calls that keep units apart and feed nothing else, we must come to a layer. If
        other tensors join on the way, as in a residual stream, we must also have passed an activation.
        """
        producer = self.producers.get(slot)
        if producer and producer.name in ("cat", "concat") and self._feeds_only(producer, [consumer]):
            return all(self.is_hidden(part, producer) for part in producer.inputs)
        path, entering = self._path_back(slot, consumer)
        if path and path[-1].name in ("cat", "concat"):
            return self.is_hidden(path[-1].outputs[0], path[-2])
        from_layers = [
            (source := self.producers.get(part)) is not None
            and source.name in LAYER_CALLS
            and self._feeds_only(source, [consumer, *path])
            for part in entering
        ]
        return any(from_layers) and (all(from_layers) or any(map(self._is_activation, path)))

    def feeds_other_outputs(self, start: Call) -> bool:
        """Whether a layer's output also reaches a layer that has no part in the scores, such as a second head."""
        reached, on_the_way = set(start.outputs), set(map(id, self.calls))
        for call in self.trace.calls:
            if reached.intersection(call.inputs):
                if call.name in LAYER_CALLS and id(call) not in on_the_way:
                    return True
                reached.update(call.outputs)
        return False

    def span(self, slot: int, consumer: Call) -> int:
        """How many of a linear layer's inputs come from one channel of a convolution."""
        path, entering = self._path_back(slot, consumer)
        sources = [self.producers[part] for part in entering if part in self.producers]
        convolutions = [source for source in sources if source.name.startswith("conv")]
        shape = self.trace.shapes[slot]
        if consumer.name != "linear" or len(shape) != 2 or not convolutions or any(c.name in AXIS_MOVES for c in path):
            return 1
        channels = self.trace.shapes[convolutions[0].outputs[0]][1]
        return shape[1] // channels if shape[1] % channels == 0 else 1

    def cost_from(self, start: Call) -> ComputeCost:
        """The load of a layer's call and of everything that depends on it."""
        reached, work, values = {start.inputs[1]}, 0, 0
        for call in self.calls:
            if reached.intersection(call.inputs):
                reached.update(call.outputs)
                size = prod(self.trace.shapes[call.outputs[0]])
                weights = [self.trace.shapes[slot] for slot in call.inputs if slot in self.trace.weights]
                work += size * (1 + sum(prod(shape[1:]) for shape in weights if len(shape) > 1))
                values += size
        return ComputeCost(work, values + 2 * prod(self.trace.shapes[start.inputs[0]]))

    def _path_back(self, slot: int, consumer: Call) -> tuple[list[Call], set[int]]:
        """The unit-wise calls that exist only to feed `consumer`, last first, and the tensors that enter them."""
        path: list[Call] = []
        entering = {slot}
        for call in reversed(self.calls):
            if not entering.intersection(call.outputs) or not self._feeds_only(call, [consumer, *path]):
                continue
            if (
                call.name in ("cat", "concat")
                and path
                and len(entering) == 1
                and not any(map(self._is_activation, path))
            ):
                return [*path, call], set()
            if self._is_unit_wise(call):
                path.append(call)
                entering = entering.difference(call.outputs).union(call.inputs).difference(self.trace.weights)
        return path, entering

    def _feeds_only(self, call: Call, allowed: list[Call]) -> bool:
        identities = set(map(id, allowed))
        return all(id(user) in identities for slot in call.outputs for user in self.users[slot])

    def _is_unit_wise(self, call: Call) -> bool:
        name = _base_name(call)
        if name in LAYER_CALLS or name in MIXING or not call.inputs:
            return False
        same_shape = self.trace.shapes[call.outputs[0]] in [self.trace.shapes[slot] for slot in call.inputs]
        return same_shape or _moves_values(call) or name in ("chunk", "split", "glu")

    def _is_activation(self, call: Call) -> bool:
        name = _base_name(call)
        return not (name in NOT_ACTIVATIONS or _moves_values(call) or "norm" in name or "dropout" in name)


def _base_name(call: Call) -> str:
    """`add` for add, add_, __add__, __iadd__ and __radd__."""
    name = call.name.strip("_")
    return name[1:] if call.name.startswith(("__i", "__r")) and name[1:] in NOT_ACTIVATIONS | MIXING else name


def _moves_values(call: Call) -> bool:
    return call.name in RESHAPES | AXIS_MOVES | REDUCTIONS or "pool" in call.name
