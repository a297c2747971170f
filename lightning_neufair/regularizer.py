"""Olfat and Mintz's moment regulariser."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_neufair.inference.columns import MAX_GROUPS, GroupNumbering, group_key, read_group_indices
from lightning_neufair.inference.tasks import BinaryTask
from lightning_neufair.metrics.counts import LABELS, count, with_rest
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.support.checks import check_number
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import DistributedProcessGroup

MEMORY_ROWS = 1000  # The running moments forget at this rate, so that small batches are no noisier than large.
SHARPNESS = 4.0
AIM = 0.25  # The multipliers aim at this share of the tolerance, which leaves room for their own wandering.


class MomentRegularizer(nn.Module):
    """A penalty on differences between groups in the moments of the output: the mean of sigmoid(logit) ** m.

    Add `regularizer(logits, labels, groups)` to the loss. It is an augmented Lagrangian whose multipliers rise
    while it is in training mode, and are saved in the `state_dict`. A rate over no rows adds nothing.

    Args:
        metric: "equalized_odds", "equal_opportunity" or "demographic_parity".
        num_groups: Groups are numbered from 0 to `num_groups - 1`.
        groups: In place of that, the group values to compare. Other rows add nothing.
        favorable: The label that is good for the person; equal opportunity compares the rows that have it.
        orders: The powers m.
        decisions: Also compare the mean decision, with the gradient of a sharp sigmoid. Matching the soft
            moments alone leaves two or three points between the groups' decisions.
        tolerance: The largest acceptable difference in a moment.
        stiffness: The weight of the quadratic term.
        dual_rate: How fast the multipliers rise, for each batch of 256 rows or more.
        weights: One fixed, signed weight for each order. This gives the poster's own form, the weighted sum
            of the means of sigmoid(logit) ** m * z, where z is +1 for the second of two groups (or for a
            positive group value) and -1 for the first. Nothing is learnt then.
    """

    multipliers: Tensor
    running: Tensor

    def __init__(
        self,
        metric: str = Criteria.metric,
        num_groups: int = 2,
        *,
        groups: Sequence[Any] | None = None,
        favorable: int | None = Criteria.favorable,
        orders: Sequence[int] = (1, 2),
        decisions: bool = True,
        tolerance: float = 0.005,
        stiffness: float = 2.0,
        dual_rate: float = 0.1,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.groups = None if groups is None else [group_key(group) for group in groups]
        self.num_groups = num_groups if self.groups is None else len(self.groups)
        check_number("The number of groups", self.num_groups, 2, MAX_GROUPS, whole=True)
        check_number("The number of orders", len(orders), 1)
        for order in orders:
            check_number("Each of orders", order, 1, 32, whole=True)
        for name, value in {"tolerance": tolerance, "stiffness": stiffness, "dual_rate": dual_rate}.items():
            check_number(name, value, 0)
        if weights is not None and (len(weights) != len(orders) or self.num_groups != 2):
            raise InputError(f"weights needs two groups and one number for each of orders={list(orders)}.")
        self.orders, self.weights = list(orders), None if weights is None else [float(each) for each in weights]
        self.tolerance, self.stiffness, self.dual_rate = tolerance, stiffness, dual_rate
        self._task = BinaryTask()
        self._numbered = self.groups in (None, list(range(self.num_groups)))
        self.criteria = Criteria(metric, favorable)
        self.decisions = decisions and weights is None
        shape, terms = (len(self.criteria.strata), self.num_groups), len(self.orders) + self.decisions
        self.register_buffer("multipliers", torch.zeros(*shape, terms, dtype=torch.float32))
        self.register_buffer("running", torch.zeros(*shape, 1 + terms, dtype=torch.float32))  # Rows, then sums.

    def forward(self, logits: Tensor, labels: Tensor, groups: Any) -> Tensor:
        sums = self._by_stratum(self._sums(logits, labels, groups))
        if self.weights is None:
            return self._lagrangian(sums)
        first, second = sums[..., 1:].sum(dim=0)
        return ((second - first) * sums.new_tensor(self.weights)).sum() / max(labels.numel(), 1)

    def _lagrangian(self, sums: Tensor) -> Tensor:
        """The penalty, from [stratum, group, 1 + term]. Training moves the multipliers."""
        if self.training and dist.is_available() and dist.is_initialized():
            # DDP averages the ranks' gradients, where the sum is wanted.
            ranks = DistributedProcessGroup(sums.device)
            sums = ranks.sum(sums.detach()) + ranks.size * (sums - sums.detach())
        rows, present = sums[..., 0].sum().detach(), sums[..., :1] > 0
        seen = sums.detach() + self.training * self.running.to(sums) * torch.exp(-rows / MEMORY_ROWS)
        # The value uses the running moments, and the gradient flows through this batch's.
        batch = _differences(sums)
        differences = _differences(seen) * present * (present.sum(dim=1, keepdim=True) > 1) + (batch - batch.detach())
        multipliers, slack = self.multipliers.to(sums, copy=True), AIM * self.tolerance / 2
        if self.training:
            rate, sound = self.dual_rate * (rows / 256).clamp(max=1), seen.isfinite().all()
            risen = _shrink(multipliers + rate * differences.detach(), rate * slack)
            self.multipliers.copy_(risen.where(sound, multipliers))
            self.running.copy_(seen.where(sound, self.running.to(seen)))
        return (multipliers * differences + self.stiffness / 2 * _shrink(differences, slack).square()).sum()

    @torch.no_grad()
    def violation(self, logits: Tensor, labels: Tensor, groups: Any) -> float:
        """The largest difference between two groups in any moment, on these rows."""
        sums = self._sums(logits, labels, groups).numpy(force=True)
        return float(np.nan_to_num(self.criteria.gap(with_rest(sums[..., :1], sums[..., 1:]))).max())

    def selection_score(self, score: float | Tensor, violation: float) -> float:
        """What a checkpoint should maximise: `score` where the tolerance is met, and otherwise the nearness to it."""
        return float(score) if violation <= self.tolerance else -violation

    def _sums(self, logits: Tensor, labels: Tensor, groups: Any) -> Tensor:
        """The rows, then the sums of each power and of the decisions, as [group, label, 1 + term]."""
        margins = self._task.margins(logits)
        terms = [torch.ones_like(margins), *(margins.sigmoid() ** order for order in self.orders)]
        if self.decisions:
            soft = self._task.soft_decisions(margins, 1 / SHARPNESS)
            terms.append(self._task.decisions(margins) + (soft - soft.detach()))
        shares = nn.functional.one_hot(self._task.labels(labels, len(margins)), LABELS).to(margins)
        numbers = self._group_numbers(groups, len(margins)).to(margins.device)
        return count((self.num_groups + 1, LABELS, len(terms)), numbers, shares, torch.stack(terms, dim=1))

    def _by_stratum(self, sums: Tensor) -> Tensor:
        return (sums.new_tensor(self.criteria.strata)[:, None, :, None] * sums[:-1]).sum(dim=2)

    def _group_numbers(self, groups: Any, rows: int) -> Tensor:
        if self.groups is None:
            signed = self.weights is not None and isinstance(groups, Tensor)
            return read_group_indices(
                groups.long().masked_fill(groups == -1, 0) if signed else groups, rows, self.num_groups
            )
        if self._numbered and isinstance(groups, Tensor) and groups.shape == (rows,) and groups.dtype == torch.long:
            return groups  # A number outside the compared ones adds nothing.
        numbering = GroupNumbering()
        numbers = numbering.read(groups, rows)
        places = [self.groups.index(key) if key in self.groups else self.num_groups for key in numbering.numbers]
        return torch.tensor(places, dtype=torch.long)[numbers]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The state follows the module's device but stays in float32, since bf16 would round its steps away.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def _differences(sums: Tensor) -> Tensor:
    """Each group's moments, less their mean over the stratum's groups that have rows. The others give zero."""
    present = sums[..., :1] > 0
    moments = sums[..., 1:] / sums[..., :1].where(present, 1)
    return (moments - moments.sum(dim=1, keepdim=True) / present.sum(dim=1, keepdim=True).clamp(min=1)) * present


def _shrink(values: Tensor, by: Any) -> Tensor:
    return values - values.clamp(-by, by)
