"""The searched rows' margins and counts, as a function of an edit."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lightning_neufair.forward.masked import MaskedForward
from lightning_neufair.inference.tasks.base import Task
from lightning_neufair.masking.edit import Edit
from lightning_neufair.metrics.counts import Counts, Targets
from lightning_neufair.support.process_group import ProcessGroup


@dataclass(frozen=True)
class Evaluator(MaskedForward):
    """A masked forward pass, with the task that reads its outputs and the targets that they are counted by."""

    task: Task
    targets: Targets
    ranks: ProcessGroup

    def margins(self, edit: Edit) -> Tensor:
        return edit.gain * (self.task.margins(self.outputs(edit)) + edit.shift)

    def local_counts(self, margins: Tensor) -> Counts:
        return self.targets.count(self.task.decisions(margins))

    def counts(self, margins: Tensor) -> Counts:
        """Over all ranks."""
        return Counts(self.ranks.sum_counts(self.local_counts(margins).tables))

    def sample(self, chances: Tensor, order: Tensor) -> tuple[Self, Tensor, Tensor]:
        smaller, kept, weights = super().sample(chances, order)
        return replace(smaller, targets=self.targets[kept.numpy(force=True)]), kept, weights
