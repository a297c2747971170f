"""The gap as a torchmetrics `Metric`."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_neufair.inference.columns import MAX_GROUPS, read_group_indices
from lightning_neufair.inference.tasks import SCORE_KINDS, BinaryTask
from lightning_neufair.metrics.counts import count
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.support.checks import check_choice, check_number
from lightning_neufair.support.errors import InputError


class FairnessGap(Metric):
    """The largest difference between groups in the rates that `metric` compares.

    Groups are numbered from 0 to `num_groups - 1`. Predictions are decisions, 0 or 1, unless `scores`
    declares them as "logits" or "probabilities". A rate over no rows is left out of the gap.

    >>> gap = FairnessGap(metric="demographic_parity", num_groups=2)
    >>> gap.update(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    >>> gap.compute()
    tensor(0.5000)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    counts: Tensor

    def __init__(
        self,
        metric: str = Criteria.metric,
        num_groups: int = 2,
        favorable: int = Criteria.favorable,
        scores: str | None = None,
        threshold: float = BinaryTask.threshold,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("num_groups", num_groups, 2, MAX_GROUPS, whole=True)
        check_choice("scores", scores, SCORE_KINDS)
        self.criteria = Criteria(metric, favorable)
        self.task = BinaryTask(scores, threshold)
        self.num_groups = num_groups
        self._one_batch = False
        self.add_state("counts", torch.zeros(num_groups + 1, 2, 2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor, groups: Tensor) -> None:
        if self.task.kind:
            decisions = self.task.decisions(self.task.checked_margins(predictions))
        elif predictions.numel() != len(labels) or ((predictions != 0) & (predictions != 1)).any():
            raise InputError(
                "predictions must hold one decision, 0 or 1, for each row. To pass scores, declare them with "
                "FairnessGap(scores='logits') or FairnessGap(scores='probabilities')."
            )
        else:
            decisions = predictions.flatten() == 1
        rows = len(decisions)
        groups, labels = read_group_indices(groups, rows, self.num_groups), self.task.labels(labels, rows)
        self.counts += count(self.counts.shape, groups, labels, decisions)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulate a batch and return its own gap, which is NaN if the batch has nothing to compare."""
        self._one_batch = True
        try:
            return super().forward(*args, **kwargs)
        finally:
            self._one_batch = False

    def compute(self) -> Tensor:
        counts = self.counts.cpu().numpy()
        if self.criteria.is_defined(counts):
            return torch.tensor(float(self.criteria.gap(counts)), device=self.counts.device)
        if self._one_batch:
            return torch.tensor(torch.nan, device=self.counts.device)
        raise InputError(
            f"The {self.criteria.title} gap needs two groups with rows to compare, and the rows by group and "
            f"label are {counts[:-1].sum(axis=2).tolist()}. Update the metric with more rows first."
        )
