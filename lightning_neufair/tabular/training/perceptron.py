"""The paper's multilayer perceptron. Repairing and scoring need only this, and so skip Lightning's slow import."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_neufair.regularizer import MomentRegularizer


class Perceptron(nn.Module):
    """Linear layers with ReLU and dropout, giving an output a row, or one a class. It holds any regulariser's state."""

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        dropout: float = 0.0,
        regularizer: dict[str, Any] | None = None,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        blocks = [(nn.Linear(*shape), nn.ReLU(), nn.Dropout(dropout)) for shape in pairwise(widths)]
        self.network = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(widths[-1], outputs))
        self.regularizer = None if regularizer is None else MomentRegularizer(**regularizer)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs).squeeze(-1)

    @torch.no_grad()
    def rescale_output(self, gain: float, shift: float) -> None:
        output: Any = self.network[-1]
        output.weight *= gain
        output.bias.mul_(gain).add_(shift)


def restore(checkpoint: Mapping[str, Any]) -> Perceptron:
    """The network in a `Classifier`'s checkpoint, on the CPU, in float32 and in eval mode."""
    names = {"inputs", "hidden", "dropout", "regularizer", "outputs"}
    shape = {name: value for name, value in checkpoint["hyper_parameters"].items() if name in names}
    with torch.random.fork_rng([]):
        model = Perceptron(**shape)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()
