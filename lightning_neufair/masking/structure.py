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
MIXING |= {"scaled_dot_product_attention", "attention_heads", "baddbmm", "rnn_tanh", "rnn_relu"}
ATTENTIONS = {"scaled_dot_product_attention", "attention_heads"}
PRODUCTS = {"matmul", "bmm", "einsum"}
CASTS = {"to", "float", "type_as", "type", "clone", "dropout"}
VALUE_WORK = 20  # Multiply-adds that take as long as making one value in memory.


class ComputeCost(NamedTuple):
    multiply_adds: float
    values: float  # Held for a backward pass.

    @property
    def work(self) -> float:
        """What time goes by, in multiply-adds."""
        return self.multiply_adds + VALUE_WORK * self.values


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

    def head_width(self, slot: int, consumer: Call) -> int | None:
        """If a tensor is several attention heads side by side, which only `consumer` reads, how wide each is."""
        path = [consumer]
        while (call := self.producers.get(slot)) and self._feeds_only(call, path):
            if self.is_attention(call):
                width, whole = self.trace.shapes[call.outputs[0]][-1], self.trace.shapes[consumer.inputs[0]][-1]
                return width if width < whole and whole % width == 0 else None
            if call.name not in RESHAPES | AXIS_MOVES | CASTS:
                break
            path, slot = [call], call.inputs[0]
        return None

    def is_attention(self, call: Call) -> bool:
        """Whether a call gives attention's weighted values: in one step, or as a product with a softmax."""

        def is_softmax(slot: int) -> bool:
            source = self.producers.get(slot)
            if source and source.name in RESHAPES | CASTS:
                return is_softmax(source.inputs[0])
            return source is not None and source.name == "softmax"

        return call.name in ATTENTIONS or (_base_name(call) in PRODUCTS and any(map(is_softmax, call.inputs)))

    def following(self, start: Call) -> list[Call]:
        """A layer's call, and every one that depends on it."""
        reached, found = {start.inputs[1]}, []
        for call in self.calls:
            if reached.intersection(call.inputs):
                reached.update(call.outputs)
                found.append(call)
        return found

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
        """How many of a linear layer's inputs come from one attention head, or one channel of a convolution."""
        if width := self.head_width(slot, consumer):
            return width
        path, entering = self._path_back(slot, consumer)
        sources = [self.producers[part] for part in entering if part in self.producers]
        convolutions = [source for source in sources if source.name.startswith("conv")]
        shape = self.trace.shapes[slot]
        if consumer.name != "linear" or len(shape) != 2 or not convolutions or any(c.name in AXIS_MOVES for c in path):
            return 1
        channels = self.trace.shapes[convolutions[0].outputs[0]][1]
        return shape[1] // channels if shape[1] % channels == 0 else 1

    def cost_from(self, start: Call) -> ComputeCost:
        """Of a layer's call and of everything that depends on it. Tokens that the scores never read cost nothing."""
        calls, shapes = self.following(start), self.trace.shapes
        picks = [place for place, call in enumerate(calls) if call.picked_token is not None]
        tokens, split = 1, 0
        if len(picks) == 1 and len(shapes[start.inputs[0]]) == 3 and not any(call.name in MIXING for call in calls):
            tokens, split = shapes[calls[picks[0]].inputs[0]][1], picks[0]
        before, after = self.cost_of(calls[:split]), self.cost_of(calls[split:])
        inputs = 2 * prod(shapes[start.inputs[0]])
        return ComputeCost(
            before.multiply_adds / tokens + after.multiply_adds, (before.values + inputs) / tokens + after.values
        )

    def cost_of(self, calls: list[Call]) -> ComputeCost:
        shapes, work, values = self.trace.shapes, 0.0, 0
        for call in calls:
            shape = shapes[call.outputs[0]]
            size, depth = prod(shape), 0.0
            if call.name in LAYER_CALLS:
                weight = shapes[call.inputs[1]]
                depth = weight[0] if call.name == "transposed_linear" else prod(weight[1:])
            elif call.name in MIXING:
                first = shapes[call.inputs[0]]
                depth = sum(prod(shapes[slot]) for slot in call.inputs if slot in self.trace.weights) / max(
                    prod(first[-1:]), 1
                )
                if call.name in ATTENTIONS | PRODUCTS:  # Over the tokens twice, or over the inner axis.
                    depth += 2 * first[-2] if call.name in ATTENTIONS else prod(first[-1:])
            work += size * (1 + depth)
            values += size * (call.name not in RESHAPES | AXIS_MOVES and "dropout" not in call.name)
        return ComputeCost(work, values)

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
