"""Proposing masks from a quadratic model of the loss, for the price of one backward pass."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from lightning_neufair.forward.masked import NotDifferentiable, gradient
from lightning_neufair.masking.edit import Edit
from lightning_neufair.search.gradient.state import SearchState
from lightning_neufair.search.objective import quadratic_penalty
from lightning_neufair.search.rows import finite

MOST_UNITS = 512  # In the model; the most promising are taken.
MOST_RESIDUALS = 16  # Whose curvature is in the model; the heaviest are taken.
MOST_CONTRASTS = 3  # Of each row's margins; those nearest to changing a decision are taken.
PAIRED_UNITS = 64  # The best single flips, each of which is also tried with every other unit.
MOVES = 32  # On one descent of the model.
DAMPINGS = (0.1, 0.5)  # Each gives a descent that prefers the flips which are small, and so well predicted.
LEAST_GAIN = 1e-6  # A unit is not dropped for less.


class QuadraticModel:
    """The Gauss-Newton model of the loss around one mask, with the output's gain and shift at their best for each."""

    def __init__(self, state: SearchState, edit: Edit, stiffness: float) -> None:
        ranks, output, task = state.evaluator.ranks, state.problem.output, state.evaluator.task
        self.origin, self.margins = edit.scales.numpy(), finite(state.evaluator.margins(edit))
        picked, directions = task.contrasts(self.margins, MOST_CONTRASTS)
        chunks = iter(directions.split([chunk.rows for chunk in state.evaluator.chunks]))
        jacobian = state.evaluator.jacobian(
            edit.scales, lambda outputs: (next(chunks) * (edit.gain * task.margins(outputs))[:, None]).sum(dim=-1)
        )
        if not any(ranks.gather(bool(jacobian.any()))):
            raise NotDifferentiable
        jacobian = jacobian.nan_to_num_(0, 0, 0).flatten(0, 1)

        by_residual, by_row = state.objective.curvatures(state.statistics, state.rows, self.margins, stiffness)
        heaviest = by_residual.topk(min(MOST_RESIDUALS, int((by_residual > 0).sum()))).indices
        by_margin = _gradients(state, self.margins, heaviest, stiffness)
        by_margin[:-1] *= by_residual[heaviest, None, None].sqrt()
        by_margin, by_row = by_margin.gather(2, picked.expand(len(by_margin), -1, -1)), by_row.gather(1, picked)
        by_margin, by_row = by_margin.flatten(1), by_row.flatten()

        self.units = np.arange(len(self.origin))
        if len(self.units) > MOST_UNITS:
            slopes = ranks.sum(by_margin @ jacobian)
            curvature = ranks.sum(by_row @ jacobian.square()) + slopes[:-1].square().sum(dim=0)
            promise = slopes[-1].abs() / (curvature.sqrt() + 1e-12)
            chosen = promise.topk(MOST_UNITS).indices.sort().values
            self.units, jacobian = chosen.numpy(force=True), jacobian[:, chosen]

        by_gain = (directions * self.margins[:, None]).unflatten(2, (task.gains, -1)).sum(dim=-1)
        correction = torch.cat([by_gain * output.can_scale, directions * output.can_shift], dim=2).flatten(0, 1)
        jacobian = torch.cat([jacobian, correction], dim=1)
        slopes = ranks.sum(by_margin @ jacobian)
        hessian = ranks.sum((jacobian * by_row[:, None]).T @ jacobian) + slopes[:-1].T @ slopes[:-1]
        # With the gradient as a last row, one Schur complement takes the correction out of it and of the Hessian.
        both, units = torch.cat([hessian, slopes[-1:]]).cpu().double(), len(self.units)
        others = [*range(units), -1]
        correction = -torch.linalg.pinv(both[units:-1, units:], rtol=1e-6, hermitian=True) @ both[others, units:].T
        reduced = (both[others, :units] + correction.T @ both[units:-1, :units]).float().numpy()
        self.hessian, self.gradient = reduced[:-1], reduced[-1]
        # Of several margins, those that the loss wants to shift.
        wanted = correction[-task.width :, -1] + 1e-30
        self.shift_direction = (wanted / wanted.abs().max()).to(self.margins)

    def proposals(self, allowed: range) -> Iterator[np.ndarray]:
        """Masks that the model expects to be good, from bold to cautious."""
        path = list(self._descent(0.0, allowed))
        yield from path[-1:]
        for damping in DAMPINGS:
            yield from list(self._descent(damping, allowed))[-1:]
        yield from (path[2**power - 1] for power in reversed(range(len(path).bit_length())))

    def neighbours(self, allowed: range) -> Iterator[np.ndarray]:
        """The masks one flip away, the most promising first. A large unit's flip is the worst predicted."""
        for index in self._flip_losses(self.origin, self.gradient, self.hessian).argsort(kind="stable"):
            scales = self.origin.copy()
            scales[self.units[index]] = 1 - scales[self.units[index]]
            if self.hessian[index, index] > LEAST_GAIN and int((scales == 0).sum()) in allowed:
                yield scales

    def _flip_losses(self, scales: np.ndarray, slopes: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        return (1 - 2 * scales[self.units]) * (slopes - LEAST_GAIN) + hessian.diagonal() / 2

    def _descent(self, damping: float, allowed: range) -> Iterator[np.ndarray]:
        """Take the best flip or pair of flips, again and again. Pairs matter, as one unit can make up for another."""

        def steps() -> Iterator[np.ndarray]:
            scales, slopes = self.origin.copy(), self.gradient.copy()
            hessian = self.hessian + damping * np.diag(self.hessian.diagonal())
            while True:
                directions, singles = 1 - 2 * scales[self.units], self._flip_losses(scales, slopes, hessian)
                firsts = singles.argsort(kind="stable")[:PAIRED_UNITS]
                losses = singles[firsts, None] + singles + hessian[firsts] * directions[firsts, None] * directions
                dropped = int((scales == 0).sum())
                alone = np.arange(len(firsts)), firsts  # A unit paired with itself stands for its single flip.
                losses[alone] = singles[firsts]
                if not allowed[0] <= max(dropped - 2, 0) <= min(dropped + 2, len(scales)) <= allowed[-1]:
                    after = dropped - directions[firsts, None] - directions
                    after[alone] += directions[firsts]
                    losses[(after < min(allowed[0], dropped + 1)) | (after > allowed[-1])] = np.inf
                row, second = np.unravel_index(losses.argmin(), losses.shape)
                if losses[row, second] >= (0 if dropped in allowed else np.inf):
                    return
                for index in sorted({firsts[row], second}):
                    slopes += directions[index] * hessian[index]
                    scales[self.units[index]] += directions[index]
                if int((scales == 0).sum()) in allowed:
                    yield scales.copy()

        return islice(steps(), max(MOVES, len(self.units) // 4))


def _gradients(state: SearchState, margins: Tensor, residuals: Tensor, stiffness: float) -> Tensor:
    """The gradients of these residuals, and last of the loss, by each row's margin.

    Each takes a candidate to itself, so that one backward pass gives them all.
    """
    with torch.enable_grad():
        copies = margins.repeat(len(residuals) + 1, 1, 1).requires_grad_()
        sums = state.estimate(copies)
        chosen = torch.cat(state.objective.residuals(sums), dim=1)[:, residuals].diagonal().sum()
        return gradient(chosen + state.objective.loss(sums, quadratic_penalty(stiffness))[-1], [copies])[0]
