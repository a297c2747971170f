"""Exact counts for dense chains, recomputing only what a flip changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numba
import numpy as np
import scipy.linalg  # noqa: F401 (loads the BLAS that numba calls, so that its threads can be limited)
import torch
from threadpoolctl import threadpool_limits

from lightning_neufair.forward.chunks import Replay
from lightning_neufair.forward.counter import CALL_OVERHEAD, MaskCounter
from lightning_neufair.forward.dense import kernels
from lightning_neufair.forward.dense.chain import DenseLayer, dense_chain
from lightning_neufair.forward.dense.threads import ThreadChoice
from lightning_neufair.forward.evaluator import Evaluator

FLIPS_BETWEEN_REFRESHES = 512  # Rounding drifts under repeated updates.
BLOCK_VALUES = 2**14  # Of one layer, in a block of rows.
WORK_FOR_A_THREAD = 1e7  # Multiply-adds in a pass over all rows.


@contextmanager
def fastest_counter(evaluator: Evaluator) -> Iterator[MaskCounter]:
    chain = dense_chain(evaluator) if evaluator.targets.is_plain else None
    if chain and 8 * evaluator.rows * sum(dense.weight.shape[1] for dense in chain) <= evaluator.memory:
        counter = IncrementalCounter(evaluator, chain)
        with threadpool_limits(1, user_api="blas"), ExitStack() as restoring:  # The kernels share out the rows.
            if counter.threaded:
                restoring.callback(numba.set_num_threads, numba.get_num_threads())
            yield counter
    else:
        yield MaskCounter(evaluator)


def available_threads() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def _empty(*shape: int) -> np.ndarray:
    # torch aligns its arrays to cache lines, and NumPy does not.
    return torch.empty(shape, dtype=torch.float32).numpy()


class IncrementalCounter(MaskCounter):
    """Keeps every layer's pre-activations, and applies a flip as a rank-one change to the next layer's.

    The first and the last layer are unit-major, since they are read a unit at a time. Those between are
    row-major, since only the rows where a flipped unit is active are read.
    """

    tried: int  # The unit whose flip `trial` holds, or -1.
    change: np.ndarray  # What that flip adds to the next layer for each unit of activity.
    shares: np.ndarray | None  # Each last-layer unit's share of each margin, once it has been asked for.

    def __init__(self, evaluator: Evaluator, chain: list[DenseLayer]) -> None:
        self.evaluator = evaluator
        cells, num_cells = evaluator.targets.cells, math.prod(evaluator.targets.shape)
        worthwhile = int(len(cells) * evaluator.layout.cost.multiply_adds / WORK_FOR_A_THREAD)
        parts = max(1, min(worthwhile, available_threads()))
        part_rows = -(-len(cells) // parts)
        rows, self.last = parts * part_rows, len(chain) - 1
        # Rows are dealt in turn, so that each part has a like share of any unit's activity. Those that even out
        # the parts are in no cell.
        cells = np.pad(cells, (0, rows - len(cells)), constant_values=num_cells)
        dealt = np.argsort(cells, kind="stable").reshape(-1, parts).T
        order = dealt.ravel() % evaluator.rows
        edges = [np.searchsorted(cells[part], np.arange(num_cells + 1)) for part in dealt]
        self.edges = np.array(edges) + part_rows * np.arange(parts)[:, None]
        self.bounds, self.ends = np.arange(parts + 1) * part_rows, np.zeros(parts, dtype=np.int64)
        self.threaded = parts > 1
        self.thread_choice = ThreadChoice(min(parts, numba.config.NUMBA_NUM_THREADS))
        depths = {dense.masked_layer: depth for depth, dense in enumerate(chain)}
        masked_layers = evaluator.layout.masked_layers
        self.places = [
            (depths[index], unit)
            for index, masked_layer in enumerate(masked_layers)
            for unit in range(masked_layer.units)
        ]

        weights = [np.ascontiguousarray(dense.weight.numpy().T) for dense in chain]
        # What a flip adds to the next layer for each unit of activity, as [whether kept, unit, next unit].
        self.changes = [np.stack([weight, -weight]) for weight in weights]
        self.output = np.append(weights[-1], chain[-1].bias.numpy())
        # The dropped units' rows are zeroed. The last matrix is a view of `output`.
        self.weights = (*(weight.copy() for weight in weights[:-1]), self.output[:-1, None])
        self.biases = tuple(dense.bias.numpy().copy() for dense in chain)
        self.slopes = np.array([dense.slope for dense in chain], dtype=np.float32)

        widths = [len(weight) for weight in weights]
        inputs = [tensor for chunk in evaluator.chunks if isinstance(chunk, Replay) for tensor in chunk.by_row.values()]
        self.first = torch.cat([each.cpu() for each in inputs])[order].T.contiguous().numpy()
        self.middle = tuple(_empty(rows, width) for width in widths[1:-1])
        self.final = _empty(parts, widths[-1], part_rows)
        self.changed = tuple(_empty(rows, width) for width in widths[2:])
        self.margins, self.trial, self.activity = (_empty(rows) for _ in range(3))
        self.rows = np.empty(rows, dtype=np.uint32)
        self.table = np.zeros((1, *evaluator.targets.shape, 2), dtype=np.int64)
        self.table_by_cell = self.table.reshape(-1, 2)
        self.block = max(32, BLOCK_VALUES // max(widths))
        self.reset([])

    def reset(self, dropped: Sequence[int]) -> None:
        self.kept = [1] * len(self.places)
        for weight, changes in zip(self.weights, self.changes, strict=True):
            weight[:] = changes[0]
        for unit in dropped:
            self._toggle(unit)
        self._refresh()

    def counts(self) -> np.ndarray:
        kernels.count(self.margins, self.edges, self.table_by_cell)
        return self.table

    def counts_after(self, unit: int) -> np.ndarray:
        if self.threaded:
            self.thread_choice.tick()
        self._try(unit)
        kernels.count(self.trial, self.edges, self.table_by_cell)
        return self.table

    def flip(self, unit: int) -> None:
        if unit != self.tried:
            self._try(unit)
        depth = self.places[unit][0]
        if depth == self.last - 1:
            kernels.adopt_shallow[self.threaded](self.bounds, self.activity, self.change, self.final)
        elif depth < self.last:
            kernels.adopt_deep[self.threaded](
                self.bounds, self.block, depth, self.ends, self.rows, self.activity, self.change,
                self.middle, self.changed, self.biases[-2], self.final,
            )  # fmt: skip
        self._toggle(unit)
        self.margins, self.trial, self.tried = self.trial, self.margins, -1
        self.flips += 1
        if self.flips == FLIPS_BETWEEN_REFRESHES:
            self._refresh()

    def counts_without(self, subsets: np.ndarray) -> np.ndarray:
        if self.places[-1][0] != self.last:
            return super().counts_without(subsets)
        if self.shares is None or self.flips:
            layer = np.concatenate(self.final, axis=1)
            self.shares = np.maximum(layer, self.slopes[-1] * layer) * self.weights[-1]
        counts = np.empty((len(subsets), *self.table_by_cell.shape), dtype=np.int64)
        first = len(self.places) - len(self.shares)
        kernels.count_subsets(self.margins, self.shares, subsets - first, self.edges, counts)
        return counts.reshape(-1, *self.table.shape)

    def affordable_flips(self, wanted: int) -> int:
        return wanted

    @property
    def work_per_mask(self) -> float:
        return self.evaluator.rows * self.evaluator.layout.cost.multiply_adds + CALL_OVERHEAD

    @property
    def work_per_subset(self) -> float:
        return 3 * len(self.margins) + 2000 if self.places[-1][0] == self.last else self.work_per_mask

    def _toggle(self, unit: int) -> None:
        depth, index = self.places[unit]
        self.weights[depth][index] = 0 if self.kept[unit] else self.changes[depth][0, index]
        self.kept[unit] ^= 1

    def _try(self, unit: int) -> None:
        """Fill `trial` with the margins after flipping `unit`, and keep what `flip` needs to adopt them."""
        depth, index = self.places[unit]
        self.tried, self.change = unit, self.changes[depth][self.kept[unit], index]
        if depth == self.last:
            kernels.activate(self.final[:, index].ravel(), self.slopes[depth], self.activity)
            kernels.add_scaled(self.margins, self.change[0], self.activity, self.trial)
            return
        source = self.middle[depth - 1][:, index] if depth else self.first[index]
        if depth == self.last - 1:
            kernels.try_shallow[self.threaded](
                self.bounds, source, self.slopes, self.activity, self.change, self.final, self.output, self.trial
            )
        else:
            self.trial[:] = self.margins
            kernels.try_deep[self.threaded](
                self.bounds, self.block, depth, source, self.slopes, self.ends, self.rows, self.activity, self.change,
                self.middle, self.weights[1:-1], self.biases[1:-1], self.output, self.changed, self.trial,
            )  # fmt: skip

    def _refresh(self) -> None:
        """Recompute every layer from the first."""
        layer = torch.from_numpy(self.first).T
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth == self.last:
                torch.from_numpy(self.final).copy_(layer.T.unflatten(1, (len(self.final), -1)).transpose(0, 1))
            elif depth:
                torch.from_numpy(self.middle[depth - 1]).copy_(layer)
            active = torch.nn.functional.leaky_relu(layer, float(self.slopes[depth])) if depth else layer
            layer = torch.addmm(torch.from_numpy(bias)[:, None], torch.from_numpy(weight).T, active.T).T
        self.margins[:] = layer.flatten().numpy()
        self.flips, self.tried, self.shares = 0, -1, None
