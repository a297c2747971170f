"""A repair as data: which units are dropped or scaled, and what it takes to undo that exactly."""

import hashlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_neufair.files import PathLike, check_format, load_tensors, reporting_damage, save_tensors
from lightning_neufair.masking.sites import Site, gating_by, hooked, modules_by_name, plain_name
from lightning_neufair.rows.modes import uncompiled

FORMAT, VERSION = "lightning_neufair mask", 1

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
    columns: Tensor  # The original weight columns of the units whose scale is not 1.
    shift: float = 0.0  # Added to the last entry of the bias.
    bias: Tensor | None = None  # The original bias, where it is shifted.

    def column_scales(self, weight: Tensor) -> Tensor:
        return self.scales.repeat_interleave(weight.shape[1] // len(self.scales)).to(weight.device)


def _key(layer: str, parameter: str) -> str:
    return f"{layer}.{parameter}".lstrip(".")


@dataclass(frozen=True, eq=False, repr=False)
class NeuronMask:
    """The units that a repair drops or scales, tied to the weights that it was found for.

    Layers are named by the module that consumes the units. `apply` and `undo` take a model or a state
    dict, change it in place, and do nothing if it is already in the asked state.
    """

    original: str  # Fingerprints of the weights before and after.
    repaired: str
    layers: dict[str, LayerMask] = field(default_factory=dict)

    @classmethod
    def empty(cls, model: nn.Module) -> "NeuronMask":
        digest = fingerprint(model)
        return cls(digest, digest)

    @classmethod
    def fold(cls, model: nn.Module, sites: Sequence[Site], scales: Tensor, shift: float = 0.0) -> "NeuronMask":
        """Make the mask with these scales, and a shift of the last site's bias. The model is left as it was."""
        state, layers = _state(model), {}
        for site, part in zip(sites, scales.float().cpu().split([site.units for site in sites]), strict=True):
            changed = (part != 1).repeat_interleave(site.span)
            columns = state[_key(site.name, "weight")].cpu()[:, changed]
            if shift and site is sites[-1]:
                layers[site.name] = LayerMask(
                    part.clone(), columns, shift, state[_key(site.name, "bias")].cpu().clone()
                )
            else:
                layers[site.name] = LayerMask(part.clone(), columns)
        draft = cls(fingerprint(model), "", layers)
        try:
            draft._write(state, repair=True)
            return cls(draft.original, fingerprint(model), layers)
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
    def scales(self) -> dict[str, Tensor]:
        return {name: layer.scales.clone() for name, layer in self.layers.items()}

    def __repr__(self) -> str:
        return f"NeuronMask(dropped={self.dropped}, rescaled={self.num_rescaled})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NeuronMask) and (self.original, self.repaired) == (other.original, other.repaired)

    def is_applied(self, weights: Weights) -> bool:
        """Whether the weights are the repaired ones. Raises ValueError if they are not the original ones either."""
        digest = fingerprint(weights)
        if digest not in (self.original, self.repaired):
            raise ValueError(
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
                by_name = modules_by_name(model)
                modules: list[Any] = [by_name[name] for name in self.layers]
                sites = []
                for module, (name, layer) in zip(modules, self.layers.items(), strict=True):
                    units = len(layer.scales)
                    sites.append(Site(name, units, module.weight.shape[1] // units, module.weight.ndim - 2))
                    if layer.bias is not None:
                        offset = torch.zeros_like(module.bias)
                        offset[-1] = layer.shift
                        stack.enter_context(module.register_forward_hook(lambda _, __, out, by=offset: out + by))
                stack.enter_context(hooked(modules, gating_by(sites, torch.cat(list(self.scales.values())))))
            yield model

    def to_record(self) -> dict[str, Any]:
        layers = {name: dict(vars(layer)) for name, layer in self.layers.items()}
        return {"format": FORMAT, "version": VERSION, **vars(self), "layers": layers}

    @classmethod
    def from_record(cls, record: object, source: object) -> "NeuronMask":
        fields = check_format(record, FORMAT, VERSION, source)
        with reporting_damage(source):
            layers = {name: LayerMask(**layer) for name, layer in fields["layers"].items()}
            if not all(layer.scales.ndim == 1 and layer.columns.ndim > 1 for layer in layers.values()):
                raise TypeError("a tensor has the wrong shape")
            return cls(fields["original"], fields["repaired"], layers)

    def save(self, path: PathLike) -> None:
        save_tensors(self.to_record(), path)

    @classmethod
    def load(cls, path: PathLike) -> "NeuronMask":
        return cls.from_record(load_tensors(path), path)

    def _change(self, weights: Weights, repair: bool) -> None:
        """Write the mask or the originals, and put everything back unless the result is the expected one."""
        state = _state(weights)
        keys = [key for name in self.layers for key in (_key(name, "weight"), _key(name, "bias")) if key in state]
        saved = {key: state[key].clone() for key in keys}
        try:
            self._write(state, repair)
            if fingerprint(weights) != (self.repaired if repair else self.original):
                raise ValueError("The mask does not give the weights that it records, so it is damaged. Find it anew.")
        except BaseException:
            for key, value in saved.items():
                state[key].copy_(value)
            raise

    def _write(self, state: dict[str, Tensor], repair: bool) -> None:
        for name, layer in self.layers.items():
            weight = state[_key(name, "weight")]
            scales = layer.column_scales(weight)
            changed = scales != 1
            columns = layer.columns.to(weight.device)
            if repair:
                columns = (columns * scales[changed].view(-1, *[1] * (weight.ndim - 2))).to(columns.dtype)
            weight[:, changed] = columns.to(weight.dtype)
            if layer.bias is not None:
                bias = layer.bias.clone()
                if repair:
                    bias[-1] += layer.shift
                state[_key(name, "bias")].copy_(bias)
        torch.clear_autocast_cache()
