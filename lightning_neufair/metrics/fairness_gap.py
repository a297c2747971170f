"""The gap as a torchmetrics `Metric`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_neufair.inference.columns import MAX_GROUPS, read_group_indices, read_weights
from lightning_neufair.inference.tasks.base import IGNORE_INDEX, Task
from lightning_neufair.inference.tasks.binary import BOTH_SPELLINGS, MultilabelTask
from lightning_neufair.inference.tasks.choosing import SCORE_KINDS, TaskOptions
from lightning_neufair.inference.tasks.regression import RegressionTask
from lightning_neufair.metrics import definitions
from lightning_neufair.metrics.counts import count
from lightning_neufair.metrics.criteria import DEFAULT_METRIC, Criteria
from lightning_neufair.metrics.rates import widest
from lightning_neufair.support.checks import check_choice, check_number, listing
from lightning_neufair.support.errors import InputError, InputTypeError

Groups = Tensor | Mapping[str, Tensor]


class FairnessGap(Metric):
    """The largest difference between groups in the rates that `metric` compares.

    Groups are numbered from 0 to `num_groups - 1`. For several attributes, `num_groups` and the groups are dicts.
    Predictions are decisions, unless `scores` declares them as "logits" or "probabilities". Give `num_classes`,
    `num_labels` or `task="regression"` for a task that is not binary; a regression keeps its rows until `compute`.
    Every rate that has a row counts, and the gap is NaN if no two groups can be compared. Rows whose target is
    `ignore_index` are left out.

    >>> gap = FairnessGap(metric="demographic_parity", num_groups=2)
    >>> gap.update(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    >>> gap.compute()
    tensor(0.5000)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    counts: Tensor
    weighted: Tensor
    spellings: Tensor
    rows: list[Tensor]

    def __init__(
        self,
        metric: str | Callable[..., Any] = DEFAULT_METRIC,
        num_groups: int | Mapping[str, int] = 2,
        favorable: int | None = Criteria.favorable,
        scores: str | None = None,
        threshold: float = Task.threshold,
        ignore_index: int | None = IGNORE_INDEX,
        validate_args: bool = True,
        *,
        task: str | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("scores", scores, SCORE_KINDS)
        self.sizes: dict[Any, int] = dict(num_groups) if isinstance(num_groups, Mapping) else {None: num_groups}
        for size in list(self.sizes.values()) or [0]:
            check_number("num_groups", size, 2, MAX_GROUPS, whole=True)
        options = TaskOptions(task, scores or "decisions", threshold, ignore_index)
        self.task = options.declared(num_classes, num_labels)
        hold = ("mse",) if task == "regression" else Criteria.hold
        self.criteria = Criteria(definitions.Metric.of(metric), favorable, hold, self.task.name)
        self.validate_args = validate_args
        shape = self._shape(self.task)
        self.add_state("counts", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("weighted", torch.zeros(shape), dist_reduce_fx="sum")
        self.add_state("spellings", torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum")
        if task == "regression":
            self.add_state("rows", [], dist_reduce_fx="cat")
        # A MetricCollection shares the counts of metrics whose states are equal after one batch. A state that is
        # named for how the rows are read keeps apart those that would later differ.
        reading = f"reads_{scores}_{float(threshold)}_{ignore_index}_{list(self.sizes)}"
        self.add_state(reading.replace(".", "_"), torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, groups: Groups, weights: Tensor | None = None) -> None:
        preds, target, numbers, weights = self._read(preds, target, groups, weights)
        if self.task.name == "regression":
            weights = torch.ones_like(target) if weights is None else weights[:, None]
            self.rows.append(torch.cat([preds.detach().reshape(-1, 1), target, weights, numbers], dim=1))
            return
        table = self._count(self.task, preds, target, numbers, weights)
        # Not in place: after `trainer.validate`, the states are tensors of inference mode.
        if weights is None:
            self.counts = self.counts + table
        else:
            self.weighted = self.weighted + table.to(self.weighted)
        if isinstance(self.task, MultilabelTask):
            self.spellings = self.spellings + self.task.spellings(target)

    def forward(self, preds: Tensor, target: Tensor, groups: Groups, weights: Tensor | None = None) -> Any:
        # torchmetrics empties the state first, and an error would leave it so.
        self._read(preds, target, groups, weights)
        return super().forward(preds, target, groups, weights)

    def compute(self) -> Tensor:
        if self.spellings.all():
            raise InputError(BOTH_SPELLINGS)
        counts = self.counts.cpu() + self.weighted.cpu().double()
        if isinstance(self.task, RegressionTask) and len(self.rows):
            rows = dim_zero_cat(self.rows).cpu()
            if len(rows[rows[:, 2] > 0, 1].unique()) > 1:
                task = self.task.fitted(rows[:, 1], rows[:, 2])
                counts = self._count(task, rows[:, :1], rows[:, 1:2], rows[:, 3:].long(), rows[:, 2].double())
        gap = float(widest(self.criteria.values(counts.numpy()))) if counts.numel() else math.nan
        return torch.tensor(gap, dtype=torch.float32, device=self.counts.device)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        return self._plot(val, ax)

    def _shape(self, task: Task) -> tuple[int, ...]:
        return task.outputs, len(self.sizes), max(self.sizes.values()) + 1, task.classes, task.classes

    def _count(self, task: Task, preds: Tensor, target: Tensor, groups: Tensor, weights: Tensor | None) -> Tensor:
        return count(self._shape(task), groups, task.labels(target), task.decisions(task.margins(preds)), weights)

    def _read(
        self, preds: Tensor, target: Tensor, groups: Groups, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """One row for each entry of the groups. As in torchmetrics, further axes are more rows."""
        named: Mapping[Any, Tensor] = groups if isinstance(groups, Mapping) else {None: groups}
        if named.keys() != self.sizes.keys():
            raise InputError(
                f"The groups have the attributes {listing(named)}, and num_groups has {listing(self.sizes)}. For "
                "several attributes, give both as dicts with the same keys."
            )
        tensors = [preds, target, *named.values(), *([] if weights is None else [weights])]
        if not all(isinstance(each, Tensor) for each in tensors):
            raise InputTypeError("preds, target and groups must be tensors. Number the groups from 0 first.")
        if any(each.device != self.counts.device for each in tensors):
            raise InputError(f"The metric is on {self.counts.device}, and a tensor is not. Move it with .to(device).")
        task, rows = self.task, tensors[2].numel()
        widths = (
            {task.outputs or 1} if task.kind == "decisions" else {task.width, task.classes if task.width == 1 else 0}
        )
        if target.numel() != rows * (task.outputs or 1) or preds.numel() not in {rows * width for width in widths}:
            shapes = ", ".join(str(list(each.shape)) for each in tensors[:3])
            raise InputError(
                f"preds, target and groups have the shapes {shapes}, which do not fit a {task.name} task. Give each "
                "row one of each, and set num_classes, num_labels or scores to match."
            )
        preds, target = (
            (each.movedim(1, -1) if each.ndim > 2 and each.numel() > rows else each).reshape(rows, width)
            for each in (preds, target)
            for width in [each.numel() // rows if rows else task.width]
        )
        target = task.targets(target[:, : task.outputs or 1], rows)
        if task.kind == "decisions":  # An ignored row's may be anything.
            preds = preds.masked_fill(task.labels(target) < 0, 0)
        numbers = [named[name].reshape(-1).long() for name in self.sizes]
        if self.validate_args:
            counted = slice(None) if task.name == "regression" else (task.labels(target) >= 0).any(dim=1)
            task.checked_margins(preds[counted])
            for name, size in self.sizes.items():
                read_group_indices(named[name].reshape(-1)[counted], len(target[counted]), size)
        return preds, target, torch.stack(numbers, dim=1), None if weights is None else read_weights(weights, rows)
