"""The gap as a torchmetrics `Metric`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_neufair.inference.columns import MAX_GROUPS, read_group_indices
from lightning_neufair.inference.tasks import BinaryTask
from lightning_neufair.metrics.counts import LABELS, count
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.support.checks import check_number
from lightning_neufair.support.errors import InputError, InputTypeError


class FairnessGap(Metric):
    """The largest difference between groups in the rates that `metric` compares.

    Groups are numbered from 0 to `num_groups - 1`. Predictions are decisions, 0 or 1, unless `scores`
    declares them as "logits" or "probabilities". A rate over no rows is left out of the gap, and the gap is NaN
    if no two groups can be compared. Rows whose target is `ignore_index` are left out.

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

    def __init__(
        self,
        metric: str = Criteria.metric,
        num_groups: int = 2,
        favorable: int | None = Criteria.favorable,
        scores: str | None = None,
        threshold: float = BinaryTask.threshold,
        ignore_index: int | None = None,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("num_groups", num_groups, 2, MAX_GROUPS, whole=True)
        self.criteria = Criteria(metric, favorable)
        self.task = BinaryTask(scores, threshold)
        self.num_groups, self.ignore_index, self.validate_args = num_groups, ignore_index, validate_args
        self.add_state("counts", torch.zeros(num_groups + 1, LABELS, LABELS, dtype=torch.long), dist_reduce_fx="sum")
        # A MetricCollection shares the counts of metrics whose states are equal after one batch. A state that is
        # named for how the rows are read keeps apart those that would later differ.
        reading = f"reads_{scores}_{float(threshold)}_{ignore_index}"
        self.add_state(reading.replace(".", "_"), torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        # Not in place: after `trainer.validate`, the counts are a tensor of inference mode.
        self.counts = self.counts + count(self.counts.shape, *self._read(preds, target, groups))

    def forward(self, preds: Tensor, target: Tensor, groups: Tensor) -> Any:
        self._read(preds, target, groups)  # torchmetrics empties the state first, and an error would leave it so.
        return super().forward(preds, target, groups)

    def compute(self) -> Tensor:
        gap = self.criteria.gap_or_nan(self.counts.numpy(force=True))
        return torch.tensor(gap, dtype=torch.float32, device=self.counts.device)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        return self._plot(val, ax)

    def _read(self, preds: Tensor, target: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's group, label and decision. As in torchmetrics, further axes are more rows."""
        if not all(isinstance(each, Tensor) for each in (preds, target, groups)):
            raise InputTypeError("preds, target and groups must be tensors. Number the groups from 0 first.")
        if any(each.device != self.counts.device for each in (preds, target, groups)):
            raise InputError(f"The metric is on {self.counts.device}, and a tensor is not. Move it with .to(device).")
        rows = target.numel()
        if groups.numel() != rows or preds.numel() not in ((rows, 2 * rows) if self.task.kind else (rows,)):
            shapes = ", ".join(str(list(each.shape)) for each in (preds, target, groups))
            raise InputError(f"preds, target and groups have the shapes {shapes}. Give each row one of each.")
        if preds.numel() > rows and preds.ndim > 2:
            preds = preds.movedim(1, -1)  # The classes' axis.
        preds, target, groups = preds.reshape(rows, 1 + (preds.numel() > rows)), target.flatten(), groups.flatten()
        if self.ignore_index is not None:
            kept = target != self.ignore_index
            preds, target, groups = preds[kept], target[kept], groups[kept]
        if self.validate_args:
            self._validate(preds, target, groups)
        decisions = self.task.decisions(self.task.margins(preds)) if self.task.kind else preds[:, 0] == 1
        return groups.long(), target.long(), decisions

    def _validate(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        if self.task.kind:
            self.task.checked_margins(preds)
        elif ((preds != 0) & (preds != 1)).any():
            raise InputError(
                "preds must hold one decision, 0 or 1, for each row. To pass scores, declare them with "
                "FairnessGap(scores='logits') or FairnessGap(scores='probabilities')."
            )
        self.task.labels(target, len(target))
        read_group_indices(groups, len(target), self.num_groups)
