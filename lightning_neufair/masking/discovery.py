"""Choosing the layers whose inputs may be dropped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from lightning_neufair.inference.modes import differentiating
from lightning_neufair.inference.scorer import Scorer
from lightning_neufair.inference.tasks.base import UNDECLARED_PROBABILITIES
from lightning_neufair.masking.adapters import LAYER_CALLS, LayerAdapter, adapter_for
from lightning_neufair.masking.layers import MaskedLayer, calling_hooks, modules_by_name, plain_name
from lightning_neufair.masking.peft_models import NOT_SAVED, unsaved_parameters
from lightning_neufair.masking.structure import RESHAPES, ComputeCost, Structure
from lightning_neufair.masking.trace import Call, Trace
from lightning_neufair.support.checks import listing
from lightning_neufair.support.errors import InputError

# By default, layers are added from the output backward while a candidate costs at most this much a row.
MOST_MULTIPLY_ADDS = 500_000


@dataclass(frozen=True)
class Layout:
    masked_layers: list[MaskedLayer]  # In the order of the forward pass.
    cost: ComputeCost  # Of one row, from the first masked layer on.
    whole_cost: ComputeCost  # Of one row through the whole model.
    output: str  # The last layer that can be edited.
    used_outputs: Tensor  # Whether each of that layer's outputs has a part in the scores.

    @property
    def units(self) -> int:
        return sum(masked_layer.units for masked_layer in self.masked_layers)


def find_layout(scorer: Scorer, batch: Any, patterns: Sequence[str] | None, needs_hidden_units: bool) -> Layout:
    """Trace one batch, and choose the layers that `patterns` name or else the hidden units nearest the output."""
    modules: dict[str, Any] = modules_by_name(scorer.model)
    adapters = {name: adapter for name, module in modules.items() if (adapter := adapter_for(module))}
    layers = {name: modules[name] for name in adapters}
    trace = Trace(Trace.tensors_of(scorer.model))
    with calling_hooks():
        scores = scorer(batch, around=trace)[0]
    rows = max(len(scorer.task.margins(scores)), 1)
    structure = Structure(trace, trace.slot_of(scores))
    last_calls = [call.name for call in structure.calls if call.name not in RESHAPES | {"__getitem__"}][-1:]
    if scorer.task.kind is None and last_calls in (["sigmoid"], ["softmax"]):
        raise InputError(UNDECLARED_PROBABILITIES)

    owners = Counter(
        parameter.data_ptr() for module in scorer.model.modules() for parameter in module.parameters(False)
    )
    unsaved = unsaved_parameters(scorer.model)
    verdicts = {
        name: _call_or_obstacle(layers[name], adapters[name], owners, unsaved, trace, structure) for name in layers
    }
    usable = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, Call)}
    usable = dict(sorted(usable.items(), key=lambda item: item[1].outputs[0]))
    output = next(reversed(usable), "")
    is_head = bool(usable) and not any(call.name in LAYER_CALLS for call in structure.following(usable[output])[1:])
    # At a transformer's end, the residual stream has the head for its only reader.
    reads_stream = is_head and any(map(structure.is_attention, structure.calls))
    hidden = [
        name
        for name, call in usable.items()
        if (name == output and reads_stream)
        or (
            (structure.is_hidden(call.inputs[0], call) or structure.head_width(call.inputs[0], call))
            and not structure.feeds_other_outputs(call)
        )
    ]
    used = torch.ones(layers[output].weight.shape[1 - adapters[output].weight_axis] if usable else 0, dtype=torch.bool)
    if is_head and adapters[output].weight_axis == 1:
        used = _used_outputs(scorer, batch, layers[output], adapters[output], scores, used)
    if patterns is not None:
        named = {name for pattern in patterns for name in _matching(plain_name(pattern), verdicts, hidden)}
        chosen = [name for name in usable if name in named]
    elif output in hidden and not used.all():  # Earlier layers also feed the outputs that the step leaves out.
        chosen = [output]
    elif hidden:
        chosen = hidden[-1:]
        for name in reversed(hidden[:-1]):
            if structure.cost_from(usable[name]).multiply_adds > MOST_MULTIPLY_ADDS * rows:
                break
            if any(map(structure.is_attention, structure.following(usable[name]))):  # It would cost every token.
                break
            chosen.insert(0, name)
    elif usable and not needs_hidden_units:
        chosen = list(usable)[-1:]
    else:
        remedy = (
            "search=WeightTuning() (`search=tune`) needs none. To drop a layer's inputs anyway, name it with layers=, "
            f"from {listing(usable)}."
        ) * bool(usable)
        obstacles = "".join(f" {name!r} {why}." for name, why in list(verdicts.items())[-3:] if isinstance(why, str))
        raise InputError(
            "Found no hidden units to drop: that takes an nn.Linear or a convolution which is the only consumer "
            f"of an earlier layer's output, and feeds no other head.{obstacles} {remedy}".strip()
        )

    masked_layers = []
    for name in chosen:
        call, adapter = usable[name], adapters[name]
        span = structure.span(call.inputs[0], call)
        masked_layers.append(MaskedLayer(name, layers[name].weight.shape[adapter.weight_axis] // span, span, adapter))
    heaviest = max(structure.cost_from(usable[name]) for name in chosen)
    whole = ComputeCost(*(total / rows for total in structure.cost_of(trace.calls)))
    return Layout(masked_layers, ComputeCost(*(total / rows for total in heaviest)), whole, output, used)


def _used_outputs(
    scorer: Scorer, batch: Any, layer: Any, adapter: LayerAdapter, scores: Tensor, every: Tensor
) -> Tensor:
    """A step may pick some outputs of a wider layer. The scores' gradient tells which, or else it is `every`."""
    if len(every) <= scorer.task.width or (len(every) == 2 and scores.shape[1:] == (2,)):
        return every
    leaves: list[Tensor] = []

    def as_leaf(_: Any, __: Any, outputs: Tensor) -> Tensor:
        leaves.append(outputs.detach().requires_grad_())
        return leaves[-1].clone()

    with differentiating(scorer.model), calling_hooks(), layer.register_forward_hook(as_leaf), torch.enable_grad():
        try:
            scores = scorer(batch).scores.flatten()
            (slopes,) = torch.autograd.grad(scores, leaves, torch.arange(len(scores)).to(scores).cos())
        except RuntimeError:  # The step has no gradient, and so may use them all.
            return every
    used = (slopes.movedim(-1 - adapter.trailing_axes, 0).reshape(len(every), -1) != 0).any(dim=1).cpu()
    return used if used.any() else every


def _call_or_obstacle(
    layer: Any, adapter: LayerAdapter, owners: Counter[int], unsaved: set[int], trace: Trace, structure: Structure
) -> Call | str:
    """Return the layer's one call, or why a mask cannot be folded into its weights."""
    if "weight" not in dict(layer.named_parameters(recurse=False)):
        return "recomputes its weight (weight norm, spectral norm or pruning), which would undo the repair"
    if owners[layer.weight.data_ptr()] > 1:
        return "shares its weight with another layer"
    if obstacle := adapter.obstacle(layer):
        return obstacle
    slot = trace.slot_of(layer.weight)
    if (calls := sum(call.name in LAYER_CALLS and call.inputs[1] == slot for call in trace.calls)) != 1:
        return f"is called {calls} times in a forward pass" if calls else "is never called, so a mask has no effect"
    if id(layer.weight) in unsaved:
        return NOT_SAVED
    users = structure.users[slot] if slot is not None else []
    users = [user for user in users if user.name not in ("to", "type_as") or user.inputs[0] == slot]
    if not users:
        return "has no effect on the scores"
    if len(users) > 1 or users[0].name not in LAYER_CALLS or users[0].inputs[1] != slot:
        return "has a weight that is also used outside the layer's own product"
    return users[0]


def _matching(pattern: str, verdicts: dict[str, Call | str], hidden: list[str]) -> list[str]:
    verdict = verdicts.get(pattern)
    if isinstance(verdict, Call):
        return [pattern]
    usable = [name for name, each in verdicts.items() if isinstance(each, Call)]
    matches = [name for name in verdicts if fnmatchcase(name, pattern)]
    # A pattern stands for hidden units where it can, so that "*" does not drop raw features.
    for pool in (hidden, usable):
        if found := [name for name in matches if name in pool]:
            return found
    problem = f"{matches[0]!r} {verdicts[matches[0]]}" if matches else "it matches no linear layer or convolution"
    raise InputError(
        f"layers={pattern!r} cannot be used: {problem}. Name the layer that consumes the units. "
        f"The candidates are {listing(hidden or usable, 40) or 'none'}."
    )
