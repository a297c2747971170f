"""A repair as data: what it drops, scales or tunes, and what it takes to undo that exactly."""

import copy
import hashlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_neufair.inference.modes import uncompiled
from lightning_neufair.masking.edit import Edit, OutputCorrection, OutputLayer
from lightning_neufair.masking.layers import MaskedLayer, calling_hooks, modules_by_name, plain_name
from lightning_neufair.support.errors import InputError, InputTypeError
from lightning_neufair.support.files import PathLike, load_tensors, save_tensors
from lightning_neufair.support.records import Keys, check_format, reporting_damage

FORMAT, VERSION = "lightning_neufair mask", 3

LAYER = Keys("scales", "columns", "delta", "axis", "rows")  # Versions 1 and 2 have no rows.
Weights = nn.Module | Mapping[str, Any]  # A model or its state dict.

# The last mask applied to each model. It is kept off the model, which must pickle without this library.
_last_applied: "weakref.WeakKeyDictionary[nn.Module, NeuronMask]" = weakref.WeakKeyDictionary()


def last_applied(model: nn.Module) -> "NeuronMask | None":
    return _last_applied.get(uncompiled(model))


@contextmanager
def without_repair(model: nn.Module, restore: bool) -> Iterator[bool]:
    """Undo an earlier repair, so that repairs never stack. It comes back after a failure, or with `restore`."""
    earlier = last_applied(model)
    if earlier is None or not earlier.undo_if_applied(model):
        yield False
        return
    try:
        yield True
    except BaseException:
        restore = True
        raise
    finally:
        if restore:
            earlier.apply(model)


def _state(weights: Weights) -> dict[str, Tensor]:
    state = weights.state_dict() if isinstance(weights, nn.Module) else weights
    return {plain_name(name): value.detach() for name, value in state.items() if isinstance(value, Tensor)}


def fingerprint(weights: Weights) -> str:
    """A checksum of all the weights. Devices, compilation and a cast to float64 leave it alone."""
    digest = hashlib.sha256()
    for name, tensor in sorted(_state(weights).items()):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update((tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous().numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class LayerMask:
    scales: Tensor  # One for each unit; 0 drops it.
    columns: Tensor  # The original weight columns that change.
    delta: Tensor | None  # Added to the whole weight, where it is tuned.
    axis: int  # The weight's axis of inputs, which is the second axis of `columns`.
    rows: Tensor | None = None  # Which of the layer's outputs lose the units, where that is not all.

    def column_scales(self, weight: Tensor) -> Tensor:
        return self.scales.repeat_interleave(weight.shape[self.axis] // len(self.scales)).to(weight.device)

    def changed_columns(self, weight: Tensor) -> Tensor:
        return (self.column_scales(weight) != 1) | (self.delta is not None)

    def write(self, weight: Tensor, repair: bool) -> None:
        changed, columns = self.changed_columns(weight), self.columns.to(weight.device)
        if repair:
            repaired = columns * self.column_scales(weight)[changed].view(-1, *[1] * (weight.ndim - 2))
            if self.delta is not None:
                repaired = repaired + self.delta.to(weight.device).movedim(self.axis, 1)
            if self.rows is not None:
                repaired = repaired.where(self.rows.to(weight.device).view(-1, *[1] * (weight.ndim - 1)), columns)
            columns = repaired.to(columns.dtype)
        weight.movedim(self.axis, 1)[:, changed] = columns.to(weight.dtype)


def _key(layer: str, parameter: str) -> str:
    return f"{layer}.{parameter}".lstrip(".")


@dataclass(frozen=True, eq=False, repr=False)
class NeuronMask:
    """What a repair changes, tied to the weights that it was found for.

    Layers are named by the module that consumes the units. `apply` and `undo` take a model or a state
    dict, change it in place, and do nothing if it is already in the asked state.
    """

    original: str  # Fingerprints of the weights before and after.
    repaired: str
    layers: dict[str, LayerMask] = field(default_factory=dict)
    correction: OutputCorrection | None = None
    uncorrected: dict[str, Tensor] = field(default_factory=dict)  # The output layer's original parameters.

    @classmethod
    def empty(cls, model: nn.Module) -> "NeuronMask":
        digest = fingerprint(model)
        return cls(digest, digest)

    @classmethod
    def fold(
        cls, model: nn.Module, masked_layers: Sequence[MaskedLayer], edit: Edit, output: OutputLayer
    ) -> "NeuronMask":
        """Make the mask for an edit. The model is left as it was."""
        state, layers = _state(model), {}
        parts = edit.scales.float().cpu().split([masked_layer.units for masked_layer in masked_layers])
        for index, (masked_layer, part) in enumerate(zip(masked_layers, parts, strict=True)):
            weight = state[_key(masked_layer.name, "weight")].cpu()
            layer = LayerMask(
                part.clone(),
                weight,
                edit.deltas[index].float().cpu() if edit.deltas else None,
                masked_layer.adapter.weight_axis,
                output.rows if masked_layer.name == output.name and not output.rows.all() else None,
            )
            layers[masked_layer.name] = replace(
                layer, columns=weight.movedim(layer.axis, 1)[:, layer.changed_columns(weight)]
            )
        draft = cls(fingerprint(model), "", layers)
        correction = output.correction(edit.gain, edit.shift)
        if (scaled := bool((correction.gains != 1).any())) or correction.shifts.any():
            names = ["weight"] * scaled + ["bias"] * output.can_shift
            uncorrected = {name: state[_key(output.name, name)].cpu().clone() for name in names}
            draft = replace(draft, correction=correction, uncorrected=uncorrected)
        try:
            draft._write(state, repair=True)
            return replace(draft, repaired=fingerprint(model))
        finally:
            draft._write(state, repair=False)

    @property
    def dropped(self) -> dict[str, list[int]]:
        """The dropped units of each layer that has any."""
        units = {name: (layer.scales == 0).nonzero().flatten().tolist() for name, layer in self.layers.items()}
        return {name: indices for name, indices in units.items() if indices}

    @property
    def num_dropped(self) -> int:
        return sum(map(len, self.dropped.values()))

    @property
    def num_rescaled(self) -> int:
        return sum(int((layer.scales != 1).sum()) for layer in self.layers.values()) - self.num_dropped

    @property
    def tuned(self) -> list[str]:
        """The layers whose weights are tuned."""
        return [name for name, layer in self.layers.items() if layer.delta is not None]

    @property
    def changed_layers(self) -> list[str]:
        return list(dict.fromkeys([*self.layers, *([self.correction.layer] if self.correction else [])]))

    @property
    def scales(self) -> dict[str, Tensor]:
        return {name: layer.scales.clone() for name, layer in self.layers.items()}

    def __repr__(self) -> str:
        return f"NeuronMask(dropped={self.dropped}, rescaled={self.num_rescaled}, tuned={self.tuned})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NeuronMask) and (self.original, self.repaired) == (other.original, other.repaired)

    def is_applied(self, weights: Weights) -> bool:
        """Whether the weights are the repaired ones. Raises ValueError if they are not the original ones either."""
        digest = fingerprint(weights)
        if digest not in (self.original, self.repaired):
            raise InputError(
                "This mask was found for other weights, and would do unknown harm to these. Load the checkpoint "
                "that it came from, or repair this model anew."
            )
        return digest == self.repaired

    def undo_if_applied(self, weights: Weights) -> bool:
        """Like `undo`, but leave unrelated weights alone. Return whether anything was undone."""
        applied = bool(self.layers) and fingerprint(weights) == self.repaired
        if applied:
            self._change(weights, repair=False)
        return applied

    def apply(self, weights: Weights) -> None:
        if not self.is_applied(weights):
            self._change(weights, repair=True)
        if isinstance(weights, nn.Module) and self.layers:
            _last_applied[uncompiled(weights)] = self

    def undo(self, weights: Weights) -> None:
        if self.is_applied(weights) and self.layers:
            self._change(weights, repair=False)

    @contextmanager
    def hooked(self, model: nn.Module) -> Iterator[nn.Module]:
        """Give the model the repaired behaviour through forward hooks, with its weights untouched."""
        with ExitStack() as stack:
            if not self.is_applied(model):
                stack.enter_context(calling_hooks())
                modules = modules_by_name(model)
                # nn.MultiheadAttention uses its projection's weights without calling it.
                parents = {name: name.rpartition(".")[0] for name in self.changed_layers}
                called = (
                    up if isinstance(modules[up], nn.MultiheadAttention) else name for name, up in parents.items()
                )
                layers = {name: modules[name] for name in called}
                copies = {name: copy.deepcopy(layer) for name, layer in layers.items()}
                state = {_key(name, key): value for name in copies for key, value in _state(copies[name]).items()}
                self._write(state, repair=True)
                for name, layer in layers.items():
                    hook = partial(_call_instead, copies[name])
                    stack.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
            yield model

    def to_record(self) -> dict[str, Any]:
        correction = self.correction
        return {
            "format": FORMAT,
            "version": VERSION,
            "original": self.original,
            "repaired": self.repaired,
            "layers": {name: LAYER.write(layer) for name, layer in self.layers.items()},
            "output": correction
            and {
                "layer": correction.layer,
                "gains": correction.gains,
                "shifts": correction.shifts,
                "original": self.uncorrected,
            },
        }

    @classmethod
    def from_record(cls, record: object, source: object) -> "NeuronMask":
        fields = check_format(record, FORMAT, VERSION, source)
        with reporting_damage(source):
            if fields["version"] == 1:
                fields = _from_version_1(fields)
            layers = {name: LayerMask(**LAYER.read(layer)) for name, layer in fields["layers"].items()}
            if not all(layer.scales.ndim == 1 and layer.columns.ndim > 1 for layer in layers.values()):
                raise InputTypeError("a tensor has the wrong shape")
            if (output := fields["output"]) is None:
                return cls(fields["original"], fields["repaired"], layers)
            correction = OutputCorrection(output["layer"], output["gains"], output["shifts"])
            return cls(fields["original"], fields["repaired"], layers, correction, dict(output["original"]))

    def save(self, path: PathLike) -> None:
        save_tensors(self.to_record(), path)

    @classmethod
    def load(cls, path: PathLike) -> "NeuronMask":
        return cls.from_record(load_tensors(path), path)

    def _change(self, weights: Weights, repair: bool) -> None:
        """Write the mask or the originals, and put everything back unless the result is the expected one."""
        state = _state(weights)
        keys = state.keys() & {_key(layer, name) for layer in self.changed_layers for name in ("weight", "bias")}
        saved = {key: state[key].clone() for key in keys}
        try:
            with torch.inference_mode(any(state[key].is_inference() for key in keys)):
                self._write(state, repair)
            if fingerprint(weights) != (self.repaired if repair else self.original):
                raise InputError("The mask does not give the weights that it records, so it is damaged. Find it anew.")
        except BaseException:
            for key, value in saved.items():
                state[key].copy_(value)
            raise

    def _write(self, state: dict[str, Tensor], repair: bool) -> None:
        for name, layer in self.layers.items():
            layer.write(state[_key(name, "weight")], repair)
        for name, original in self.uncorrected.items():
            assert self.correction is not None
            parameter = state[_key(self.correction.layer, name)]
            corrected = self.correction.weight_from if name == "weight" else self.correction.bias_from
            # In the stored type, so that a model which was since cast to float64 gets the same values.
            parameter.copy_(corrected(parameter.to(original.dtype)) if repair else original)
        torch.clear_autocast_cache()


def _call_instead(layer: nn.Module, _: nn.Module, args: Any, kwargs: Any, __: Any) -> Any:
    return layer.forward(*args, **kwargs)


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 tuned no weights, and kept a shift of the bias's last entry with the last layer."""
    output = None
    for name, layer in fields["layers"].items():
        if (bias := layer["bias"]) is not None:
            shifts = torch.zeros(len(bias), dtype=torch.promote_types(bias.dtype, torch.float32))
            shifts[-1] = layer["shift"]
            output = {"layer": name, "gains": torch.ones(len(bias)), "shifts": shifts, "original": {"bias": bias}}
    layers = {name: layer | {"delta": None, "axis": 1} for name, layer in fields["layers"].items()}
    return fields | {"layers": layers, "output": output}
