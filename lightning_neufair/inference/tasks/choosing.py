"""From what the user says of the scores, and their shape, to a task."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_neufair.inference.tasks.base import IGNORE_INDEX, Task
from lightning_neufair.inference.tasks.binary import BinaryTask, MultilabelTask
from lightning_neufair.inference.tasks.multiclass import MulticlassTask
from lightning_neufair.inference.tasks.regression import RegressionTask
from lightning_neufair.support.checks import check_choice, check_number
from lightning_neufair.support.errors import InputError

TASKS: dict[str, Any] = {kind.name: kind for kind in (BinaryTask, MulticlassTask, MultilabelTask, RegressionTask)}
SCORE_KINDS = (None, "logits", "probabilities")
MAX_WIDTH = 1000


@dataclass(frozen=True)
class TaskOptions:
    name: str | None = None
    kind: str | None = None
    threshold: float = Task.threshold
    ignore_index: int | None = IGNORE_INDEX

    def __post_init__(self) -> None:
        check_choice("task", self.name, (None, *TASKS))
        check_number("threshold (a probability)", self.threshold, 1e-9, 1 - 1e-9)
        if self.ignore_index is not None:
            check_number("ignore_index", self.ignore_index, -(2**31), 2**31 - 1, whole=True)
        if self.name == "regression" and (self.kind == "probabilities" or self.threshold != Task.threshold):
            raise InputError("A regression has no probabilities and no threshold. Leave out scores= and threshold=.")
        if self.name == "regression" and self.ignore_index not in (None, IGNORE_INDEX):
            raise InputError(
                "Any number can be a regression's target. Give missing ones a weight of 0, not ignore_index."
            )

    def for_batch(self, scores: Tensor, labels: Any) -> Task:
        if scores.ndim > 2:
            raise InputError(
                f"The scores have shape {list(scores.shape)}. Return a row of scores for each label and group: "
                "flatten any further axes into rows."
            )
        width = scores.shape[1] if scores.ndim == 2 else 1
        has_a_label_each = width > 1 and tuple(np.shape(labels)) == scores.shape
        return self.of_width(self.name or ("multilabel" if has_a_label_each else "multiclass"), width)

    def declared(self, num_classes: int | None, num_labels: int | None) -> Task:
        """For those who must know the task before they see a batch."""
        sizes = {"multiclass": ("num_classes", num_classes), "multilabel": ("num_labels", num_labels)}
        given = [name for name, (_, size) in sizes.items() if size is not None]
        name = self.name or (given[0] if given else "binary")
        if given not in ([], [name]):
            raise InputError(f"{sizes[given[-1]][0]} does not go with a {name} task. Leave out one of them.")
        keyword, size = sizes.get(name, ("", 1))
        check_number(keyword, size, 1, whole=True)
        return self.of_width(name, size or 1)

    def of_width(self, name: str, width: int) -> Task:
        """Two classes, or one label, are a binary task."""
        if name == "regression":
            return RegressionTask(kind="logits", ignore_index=None)
        if name == "binary" or width <= (2 if name == "multiclass" else 1):
            name, width = "binary", 1
        if width > MAX_WIDTH:
            raise InputError(f"There are {width:,} scores a row, and the limit is {MAX_WIDTH:,}. Join or pick classes.")
        if name == "multiclass" and self.threshold != Task.threshold:
            raise InputError("With several classes, the decision is the highest score. Leave out threshold=.")
        ignore_index = None if self.ignore_index is None else int(self.ignore_index)
        return TASKS[name](width, self.kind, float(self.threshold), ignore_index)
