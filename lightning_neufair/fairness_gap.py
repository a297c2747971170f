"""The gap as a torchmetrics `Metric`."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_neufair.checks import check_choice, check_number
from lightning_neufair.metrics.counts import cell_of
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.rows.columns import MAX_GROUPS, read_group_indices, read_labels
from lightning_neufair.rows.scores import SCORE_KINDS, ScoreReader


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
        metric: str = "equalized_odds",
        num_groups: int = 2,
        favorable: int = 1,
        scores: str | None = None,
        threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_number("num_groups", num_groups, 2, MAX_GROUPS, whole=True)
        check_choice("scores", scores, SCORE_KINDS)
        self.criteria = Criteria(metric, favorable)
        self.reader = ScoreReader(scores, threshold)
        self.num_groups = num_groups
        self._one_batch = False
        self.add_state("counts", torch.zeros(num_groups + 1, 2, 2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor, groups: Tensor) -> None:
        if self.reader.kind:
            decisions = self.reader.checked_margins(predictions) > 0
        elif predictions.numel() != len(labels) or ((predictions != 0) & (predictions != 1)).any():
            raise ValueError(
                "predictions must hold one decision, 0 or 1, for each row. To pass scores, declare them with "
                "FairnessGap(scores='logits') or FairnessGap(scores='probabilities')."
            )
        else:
            decisions = predictions.flatten() == 1
        rows = len(decisions)
        cells = cell_of(read_group_indices(groups, rows, self.num_groups), read_labels(labels, rows))
        self.counts += torch.bincount(2 * cells + decisions, minlength=self.counts.numel()).view_as(self.counts)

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
        raise ValueError(
            f"The {self.criteria.title} gap needs two groups with rows to compare, and the rows by group and "
            f"label are {counts[:-1].sum(axis=2).tolist()}. Update the metric with more rows first."
        )
