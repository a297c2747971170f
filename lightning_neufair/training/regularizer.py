"""Olfat and Mintz's moment regulariser."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_neufair.checks import check_number
from lightning_neufair.metrics.counts import cell_of
from lightning_neufair.metrics.criteria import Criteria
from lightning_neufair.metrics.scores import sigmoid
from lightning_neufair.rows.columns import MAX_GROUPS, GroupNumbering, group_key, read_group_indices, read_labels
from lightning_neufair.rows.scores import ScoreReader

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
        metric: str = "equalized_odds",
        num_groups: int = 2,
        *,
        groups: Sequence[Any] | None = None,
        favorable: int = 1,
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
            raise ValueError(f"weights needs two groups and one number for each of orders={list(orders)}.")
        self.orders, self.weights = list(orders), None if weights is None else [float(each) for each in weights]
        self.tolerance, self.stiffness, self.dual_rate = tolerance, stiffness, dual_rate
        self._reader = ScoreReader()
        self._numbered = self.groups in (None, list(range(self.num_groups)))
        self.strata = np.array(Criteria(metric, favorable).strata, dtype=float)
        self.decisions = decisions and weights is None
        shape, terms = (len(self.strata), self.num_groups), len(self.orders) + self.decisions
        self.register_buffer("multipliers", torch.zeros(*shape, terms, dtype=torch.float32))
        self.register_buffer(
            "running", torch.zeros(*shape, 1 + terms, dtype=torch.float32)
        )  # Rows, then sums of powers.

    def forward(self, logits: Tensor, labels: Tensor, groups: Any) -> Tensor:
        # The arrays are small, so NumPy is several times faster here. Autograd sees only the last product.
        margins = self._reader.margins(logits)
        (terms, slopes), cells = self._terms(margins), self._cells(labels, groups, len(margins))
        if self.weights is None:
            value, by_cell = self._lagrangian(*self._sums(terms, cells, margins.device, self.training))
        else:
            by_cell = np.outer([-1, 1, 0], self.strata.sum(axis=0)).reshape(-1, 1) * self.weights / max(len(cells), 1)
            value = (terms.T * by_cell[cells]).sum()
        gradient = margins.new_tensor((slopes * by_cell.T[:, cells]).sum(axis=0))
        linear = (margins * gradient).sum()
        return linear + (float(value) - linear.item())

    def _lagrangian(self, sums: np.ndarray, ranks: int) -> tuple[float, np.ndarray]:
        """The penalty, and its derivative by each term of a row in each cell. Training moves the multipliers."""
        multipliers, seen = self.multipliers.numpy(force=True), sums
        if self.training:
            rows = sums[..., 0].sum()
            seen = self.running.numpy(force=True) * np.exp(-rows / MEMORY_ROWS) + sums
        present = sums[..., :1] > 0
        differences = _differences(seen) * present * (present.sum(axis=1, keepdims=True) > 1)
        slack = AIM * self.tolerance / 2
        excess = _shrink(differences, slack)
        value = (multipliers * differences + self.stiffness / 2 * excess**2).sum()
        pull = multipliers + self.stiffness * excess
        if self.training and np.isfinite(seen).all():
            rate = self.dual_rate * min(1, rows / 256)
            self.multipliers.copy_(torch.from_numpy(_shrink(multipliers + rate * differences, rate * slack)))
            self.running.copy_(torch.from_numpy(seen))

        # The value uses the running moments, and the gradient flows through this batch's. DDP averages the
        # ranks' gradients, where the sum is wanted.
        by_group = _centred(pull, sums) / np.maximum(sums[..., :1], 1) * ranks
        by_cell = np.zeros((self.num_groups + 1, 2, pull.shape[-1]))
        by_cell[:-1] = self.strata.T @ by_group.swapaxes(0, 1)
        return value, by_cell.reshape(-1, pull.shape[-1])

    @torch.no_grad()
    def violation(self, logits: Tensor, labels: Tensor, groups: Any) -> float:
        """The largest difference between two groups in any moment, on these rows."""
        margins = self._reader.margins(logits)
        sums, _ = self._sums(self._terms(margins)[0], self._cells(labels, groups, len(margins)), margins.device, False)
        return float(np.ptp(_differences(sums), axis=1).max())

    def selection_score(self, score: float | Tensor, violation: float) -> float:
        """What a checkpoint should maximise: `score` where the tolerance is met, and otherwise the nearness to it."""
        return float(score) if violation <= self.tolerance else -violation

    def _terms(self, margins: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each row's powers, and its decision, as [term, row]; and their derivatives by its logit."""
        logits = margins.numpy(force=True)
        chances = sigmoid(logits)
        terms = [chances**order for order in self.orders]
        slopes = [order * term * (1 - chances) for order, term in zip(self.orders, terms, strict=True)]
        if self.decisions:
            sharp = sigmoid(SHARPNESS * logits)
            terms.append(logits > 0)
            slopes.append(SHARPNESS * sharp * (1 - sharp))
        return np.array(terms), np.array(slopes)

    def _cells(self, labels: Tensor, groups: Any, rows: int) -> np.ndarray:
        if self._numbered and _is_index(groups) and _is_index(labels) and len(groups) == len(labels) == rows:
            # The usual case, checked in NumPy, where that costs a fraction.
            numbers, classes = groups.numpy(force=True), labels.numpy(force=True)
            outside = (numbers < 0) | (numbers >= self.num_groups)
            if not (classes >> 1).any() and (self.groups is not None or not outside.any()):
                return cell_of(np.where(outside, self.num_groups, numbers), classes)
        if self.groups is not None:
            numbering = GroupNumbering()
            numbers = numbering.read(groups, rows)
            places = [self.groups.index(key) if key in self.groups else self.num_groups for key in numbering.numbers]
            indices = torch.tensor(places, dtype=torch.long)[numbers]
        elif self.weights is not None and isinstance(groups, Tensor):
            indices = read_group_indices(groups.long().masked_fill(groups == -1, 0), rows, 2)
        else:
            indices = read_group_indices(groups, rows, self.num_groups)
        return cell_of(indices.numpy(force=True), read_labels(labels, rows).numpy(force=True))

    def _sums(self, terms: np.ndarray, cells: np.ndarray, device: torch.device, shared: bool) -> tuple[np.ndarray, int]:
        """Rows and sums of terms as [stratum, group, 1 + term], and how many ranks they cover."""
        sums = np.array([np.bincount(cells, each, 2 * self.num_groups + 2) for each in (None, *terms)], dtype=float)
        ranks = dist.get_world_size() if shared and dist.is_available() and dist.is_initialized() else 1
        if ranks > 1:
            dist.all_reduce(total := torch.from_numpy(sums).to(device))
            sums = total.numpy(force=True)
        return (sums.reshape(len(sums), -1, 2)[:, :-1] @ self.strata.T).T, ranks

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The state follows the module's device but stays in float32, since bf16 would round its steps away.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def _is_index(groups: Any) -> bool:
    return isinstance(groups, Tensor) and groups.ndim == 1 and groups.dtype == torch.long


def _centred(values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Subtract each stratum's mean over the groups that have rows; the others give zero."""
    present = sums[..., :1] > 0
    if present.all():
        return values - values.sum(axis=1, keepdims=True) / values.shape[1]
    mean = (values * present).sum(axis=1, keepdims=True) / np.maximum(present.sum(axis=1, keepdims=True), 1)
    return (values - mean) * present


def _differences(sums: np.ndarray) -> np.ndarray:
    return _centred(sums[..., 1:] / np.maximum(sums[..., :1], 1e-30), sums)


def _shrink(values: np.ndarray, by: float) -> np.ndarray:
    return values - np.minimum(np.maximum(values, -by), by)
