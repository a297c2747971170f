"""Noticing that validation uses other weights than the module's own, as under a hand-written EMA."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_neufair.masking.layers import modules_by_name

SAMPLED_VALUES = 64  # Of each searched layer's weight.
SWAPPED = (
    "Something swaps other weights into the module for validation and out again, as an EMA callback does. A repair "
    "of the module would not reach those. Use Lightning's WeightAveraging or EMAWeightAveraging, or else train without "
    "NeuFairRepair, load the averaged weights and call repair_model."
)


class ValidatedWeights:
    """Watches the searched layers around each validation. `problem` says what would make a repair of them useless."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        modules: dict[str, Any] = modules_by_name(module)
        self.layers, output = [modules[name] for name in names], modules[names[-1]]
        self.problem: str | None = None
        self._before: list[Tensor] | None = None
        self._during: list[Tensor] | None = None
        self._called: set[str] = set()
        self._output = names[-1]
        self._lookalikes = {
            name: layer
            for name, layer in modules.items()
            if type(layer) is type(output) and layer.weight.shape == output.weight.shape
        }
        self._hooks = ExitStack()

    def after_training_step(self) -> None:
        self._before = self._sample()

    def before_first_batch(self) -> None:
        self._during = self._sample()
        if len(self._lookalikes) > 1:
            for name, layer in self._lookalikes.items():
                self._hooks.enter_context(layer.register_forward_hook(lambda *_, name=name: self._called.add(name)))

    def after_first_batch(self) -> None:
        self._hooks.close()
        if self._called and self._output not in self._called:
            self.problem = (
                f"Validation runs {min(self._called)!r} and not {self._output!r}, which the repair would change. If "
                "you deploy the first, as with an EMA copy, return its scores from `neufair_step`."
            )

    def after_validation(self) -> None:
        """Weights that only change, as by pruning or clamping, are not swapped: swapped ones come back."""
        during, self._during = self._during, None
        if during is not None:
            after = self._sample()
            before = self._before or after
            if _distance(before, after) < min(_distance(before, during), _distance(during, after)):
                self.problem = SWAPPED

    def _sample(self) -> list[Tensor]:
        weights = (layer.weight.detach().flatten() for layer in self.layers)
        return [weight[:: len(weight) // SAMPLED_VALUES + 1].clone() for weight in weights]


def _distance(one: list[Tensor], other: list[Tensor]) -> float:
    return sum(float((a.cpu().float() - b.cpu().float()).abs().sum()) for a, b in zip(one, other, strict=True))
