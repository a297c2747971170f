"""Olfat and Mintz's moment regulariser."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_neufair.inference.columns import MAX_GROUPS, GroupNumbering, group_key, read_group_indices
from lightning_neufair.inference.tasks.base import Task
from lightning_neufair.inference.tasks.choosing import TaskOptions
from lightning_neufair.inference.tasks.regression import QUANTILES, RegressionTask
from lightning_neufair.metrics.criteria import DEFAULT_METRIC, Criteria
from lightning_neufair.metrics.definitions import METRICS
from lightning_neufair.metrics.rates import spreads
from lightning_neufair.metrics.soft_counts import SoftCounter
from lightning_neufair.support.checks import check_choice, check_number
from lightning_neufair.support.errors import InputError
from lightning_neufair.support.process_group import DistributedProcessGroup

MEMORY_ROWS = 1000  # The running moments forget at this rate, so that small batches are no noisier than large.
SHARPNESS = 4.0
DECILES = slice(1, None, 2)  # Of a regression's quantiles.
CUT_WIDTH = 0.25  # Of the sigmoid at a regression's cut, in standard deviations of the target.
AIM = 0.25  # The multipliers aim at this share of the tolerance, which leaves room for their own wandering.


class MomentRegularizer(nn.Module):
    """A penalty on differences between groups in the moments of the output: the mean of sigmoid(logit) ** m.

    Add `regularizer(logits, labels, groups)` to the loss. It is an augmented Lagrangian whose multipliers rise
    while it is in training mode, and are saved in the `state_dict`. A rate over no rows adds nothing.

    Args:
        metric: "equalized_odds", "equal_opportunity", "demographic_parity" or "false_positive_rate".
        task: "regression" matches the moments of whether the output is above each of nine cuts, which are the
            deciles of the first targets that it sees.
        num_classes: For a multiclass task. The moments are those of each class's probability.
        num_labels: For a multilabel task.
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
    scale: Tensor  # Of a regression: its cuts, then the mean and the standard deviation of its target.

    def __init__(
        self,
        metric: str = DEFAULT_METRIC,
        num_groups: int = 2,
        *,
        task: str | None = None,
        num_classes: int | None = None,
        num_labels: int | None = None,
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
        self._task = TaskOptions(task, "logits").declared(num_classes, num_labels)
        if weights is not None and self._task.name != "binary":
            raise InputError("weights gives the poster's form, which is for a binary task. Leave it out.")
        self._numbered = self.groups in (None, list(range(self.num_groups)))
        check_choice("metric", metric, [name for name in METRICS if name != "predictive_parity"])
        self.criteria = Criteria(METRICS[metric], favorable)
        self.decisions, outputs = decisions and weights is None, self._task.outputs
        if task == "regression":
            outputs = len(QUANTILES[DECILES])
            self.register_buffer("scale", torch.zeros(outputs + 2, dtype=torch.float32))
        rates = outputs * len(self.criteria.pairs(self._task.classes)[0])
        shape, terms = (rates, self.num_groups), len(self.orders) + self.decisions
        self.register_buffer("multipliers", torch.zeros(*shape, terms, dtype=torch.float32))
        self.register_buffer("running", torch.zeros(*shape, 1 + terms, dtype=torch.float32))  # Rows, then sums.

    def forward(self, logits: Tensor, labels: Tensor, groups: Any) -> Tensor:
        sums = self._sums(logits, labels, groups)
        if self.weights is None:
            return self._lagrangian(sums)
        first, second = sums[..., 1:].sum(dim=0)
        return ((second - first) * sums.new_tensor(self.weights)).sum() / max(labels.numel(), 1)

    def _lagrangian(self, sums: Tensor) -> Tensor:
        """The penalty, from [rate, group, 1 + term]. Training moves the multipliers."""
        if self.training and dist.is_available() and dist.is_initialized():
            # DDP averages the ranks' gradients, where the sum is wanted.
            ranks = DistributedProcessGroup(sums.device)
            sums = ranks.sum(sums.detach()) + ranks.size * (sums - sums.detach())
        # Each row is counted once for each output, and for each class that it could be given.
        copies = len(sums) // (self._task.classes if self.criteria.metric.name.startswith("equal") else 1)
        rows, present = sums[..., 0].sum().detach() / max(copies, 1), sums[..., :1] > 0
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
        penalties = multipliers * differences + self.stiffness / 2 * _shrink(differences, slack).square()
        return penalties.sum() / (len(self.scale) - 2 if self._task.name == "regression" else 1)

    @torch.no_grad()
    def violation(self, logits: Tensor, labels: Tensor, groups: Any) -> float:
        """The largest difference between two groups in any moment, on these rows."""
        sums = self._sums(logits, labels, groups).transpose(1, 2)
        return float(np.nan_to_num(spreads((sums[:, 1:] / sums[:, :1]).numpy(force=True), True)).max())

    def selection_score(self, score: float | Tensor, violation: float) -> float:
        """What a checkpoint should maximise: `score` where the tolerance is met, and otherwise the nearness to it."""
        return float(score) if violation <= self.tolerance else -violation

    def _sums(self, logits: Tensor, labels: Tensor, groups: Any) -> Tensor:
        """The rows, then the sums of each power and of the decisions, as [rate, group, 1 + term]."""
        task, width = self._task_for(labels), CUT_WIDTH if self._task.name == "regression" else 1.0
        margins = task.margins(logits)
        chances = task.soft_decisions(margins, width)
        terms = [torch.ones_like(chances), *(chances**order for order in self.orders)]
        listed = torch.arange(task.classes, device=margins.device)
        if self.decisions:
            soft = task.soft_decisions(margins, width / SHARPNESS)
            terms.append((task.decisions(margins)[..., None] == listed[-soft.shape[-1] :]) + (soft - soft.detach()))
        shares = (task.labels(task.targets(labels, len(margins))).to(margins.device)[..., None] == listed).to(margins)
        numbers = self._group_numbers(groups, len(margins)).to(margins.device)
        numbers = numbers.where((numbers >= 0) & (numbers < self.num_groups), self.num_groups)
        counter = SoftCounter(numbers[:, None], self.num_groups + 1, shares)
        # As [output, group, label, decision, term].
        sums = counter.sums(torch.stack(terms, dim=-1).flatten(2)[None])[0, :, 0, :-1].unflatten(-1, (-1, len(terms)))
        own, decided = self.criteria.pairs(task.classes)
        decided = decided * (task.classes > 2)
        # Which rows a rate is over: those with its label, those without, or both.
        inside, outside = (self.criteria.metric.share(*each)[1] for each in ((1, 0, 0, 0), (0, 1, 0, 0)))  # type: ignore[misc]
        picked = (inside - outside) * sums[:, :, own, decided] if inside != outside else 0
        picked = picked + sums.sum(dim=2)[:, :, decided] if outside else picked
        return picked.transpose(1, 2).flatten(0, 1)  # type: ignore[union-attr]

    def _task_for(self, labels: Tensor) -> Task:
        if not isinstance(self._task, RegressionTask):
            return self._task
        if not self.scale.any():  # Under DDP, every rank gets the first one's buffer before the next step.
            targets = self._task.targets(labels, labels.numel()).float()
            cuts = targets.quantile(targets.new_tensor(QUANTILES[DECILES]))
            if len(targets) >= 2 and targets.std() > 0:
                self.scale.copy_(torch.cat([cuts, torch.stack(torch.std_mean(targets)[::-1])]))
        *known, centre, scale = self.scale.tolist()
        return replace(self._task, cuts=tuple(known), centre=centre, scale=scale or 1.0)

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
    """Each group's moments, less their mean over the rate's groups that have rows. The others give zero."""
    present = sums[..., :1] > 0
    moments = sums[..., 1:] / sums[..., :1].where(present, 1)
    return (moments - moments.sum(dim=1, keepdim=True) / present.sum(dim=1, keepdim=True).clamp(min=1)) * present


def _shrink(values: Tensor, by: Any) -> Tensor:
    return values - values.clamp(-by, by)
