"""Exact counts for dense chains, recomputing only what a flip changes."""

from collections.abc import Sequence

import numpy as np
import torch

from lightning_neufair.evaluation import kernels
from lightning_neufair.evaluation.chain import Link, dense_chain
from lightning_neufair.evaluation.counter import MaskCounter
from lightning_neufair.evaluation.evaluator import Evaluator
from lightning_neufair.evaluation.pieces import Replay

FLIPS_BETWEEN_REFRESHES = 256  # Rounding drifts under repeated updates.


def fastest_counter(evaluator: Evaluator) -> MaskCounter:
    links = dense_chain(evaluator)
    if links and 8 * len(evaluator.cells) * sum(link.weight.shape[1] for link in links) <= evaluator.memory:
        return IncrementalCounter(evaluator, links)
    return MaskCounter(evaluator)


class IncrementalCounter(MaskCounter):
    """Keeps every layer's pre-activations, and applies a flip as a rank-one change to the next layer's.

    Layers are indexed [row, unit]. In memory the first and the last are unit-major, since they are read a unit
    at a time; those between are row-major, since only the rows where a flipped unit is active are read.
    """

    tried: int  # The unit whose flip `trial` holds, or -1.
    change: np.ndarray  # What that flip adds to the next layer for each unit of activity.
    shares: np.ndarray | None  # Each last-layer unit's share of each margin, once it has been asked for.

    def __init__(self, evaluator: Evaluator, links: list[Link]) -> None:
        self.evaluator = evaluator
        cells = evaluator.cells.numpy()
        order = np.argsort(cells, kind="stable")
        self.edges = np.searchsorted(cells[order], np.arange(evaluator.num_cells + 1))
        order = order[: self.edges[-1]]
        rows = len(order)

        weights = [np.ascontiguousarray(link.weight.numpy().T) for link in links]
        # What a flip adds to the next layer for each unit of activity, as [whether kept, unit, next unit].
        self.changes = [np.stack([weight, -weight]) for weight in weights]
        self.weights = [weight.copy() for weight in weights]  # With the dropped units' rows zeroed.
        self.biases = [link.bias for link in links]
        self.output_bias = np.float32(links[-1].bias.item())
        self.slopes = [np.float32(link.slope) for link in links]
        depths = {link.site: depth for depth, link in enumerate(links)}
        sites = evaluator.layout.sites
        self.places = [(depths[index], unit) for index, site in enumerate(sites) for unit in range(site.units)]
        self.last = len(links) - 1

        # torch aligns its arrays to cache lines, and NumPy does not.
        self.scratch = [torch.empty(rows * len(weight), dtype=torch.float32).numpy() for weight in weights]
        self.layers = [self._shaped(torch.tensor(flat).numpy(), depth, rows) for depth, flat in enumerate(self.scratch)]
        inputs = [tensor for piece in evaluator.pieces if isinstance(piece, Replay) for tensor in piece.by_row.values()]
        self.layers[0][:] = torch.cat(inputs).numpy()[order]
        self.margins, self.trial, self.activity, self.amounts = (np.empty(rows, dtype=np.float32) for _ in range(4))
        self.rows = np.empty(rows, dtype=np.uint32)
        self.no_change = np.zeros(len(weights[-1]), dtype=np.float32)
        self.table = np.zeros((evaluator.num_groups + 1, 2, 2), dtype=np.int64)
        self.table_by_cell = self.table.reshape(-1, 2)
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
        self._try(unit)
        kernels.count(self.trial, self.edges, self.table_by_cell)
        return self.table

    def flip(self, unit: int) -> None:
        if unit != self.tried:
            self._try(unit)
        depth = self.places[unit][0]
        if depth == self.last - 1:
            kernels.change_units(self.layers[-1].T, self.activity, self.change)
        elif depth < self.last:
            rows = self.rows[: self.active]
            kernels.change_rows(self.layers[depth + 1], rows, self.amounts, self.change)
            for later in range(depth + 2, self.last):
                self.layers[later][rows] = self._shaped(self.scratch[later], later, self.active)
            kernels.scatter_units(self.layers[-1].T, rows, self._shaped(self.scratch[-1], self.last, self.active).T)
        self._toggle(unit)
        self.margins, self.trial, self.tried = self.trial, self.margins, -1
        self.flips += 1
        if self.flips == FLIPS_BETWEEN_REFRESHES:
            self._refresh()

    def counts_without(self, subsets: np.ndarray) -> np.ndarray:
        if self.places[-1][0] != self.last:
            return super().counts_without(subsets)
        if self.shares is None or self.flips:
            self.shares = self._activations(self.last).T * self.weights[-1]
        counts = np.empty((len(subsets), *self.table_by_cell.shape), dtype=np.int64)
        first = len(self.places) - len(self.shares)
        kernels.count_subsets(self.margins, self.shares, subsets - first, self.edges, counts)
        return np.moveaxis(counts.reshape(-1, *self.table.shape), 0, -1)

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
        kernels.activate(self.layers[depth][:, index], self.slopes[depth], self.activity)
        if depth == self.last:
            kernels.add_scaled(self.margins, self.change[0], self.activity, self.trial)
        elif depth == self.last - 1:
            self._read_out(self.layers[-1], self.change, self.trial)
        else:
            self._try_deep(depth)

    def _try_deep(self, depth: int) -> None:
        """Recompute the later layers, on the rows where the flipped unit is active."""
        self.active = active = kernels.find_active(self.activity, self.rows, self.amounts)
        rows, inputs = self.rows[:active], self._shaped(self.scratch[depth + 1], depth + 1, active)
        kernels.changed_activations(
            self.layers[depth + 1], rows, self.amounts, self.change, self.slopes[depth + 1], inputs
        )
        for later in range(depth + 2, self.last + 1):
            layer = self._shaped(self.scratch[later], later, active)
            self._multiply(later - 1, inputs, layer)
            if later < self.last:
                inputs = np.maximum(layer, self.slopes[later] * layer)
        margins = np.empty(active, dtype=np.float32)
        self._read_out(layer, self.no_change, margins)
        self.trial[:] = self.margins
        kernels.scatter_units(self.trial[None], rows, margins[None])

    def _read_out(self, layer: np.ndarray, change: np.ndarray, out: np.ndarray) -> None:
        weights = self.weights[-1].ravel()
        kernels.changed_margins(layer.T, self.activity, change, self.slopes[-1], weights, self.output_bias, out)

    def _multiply(self, depth: int, inputs: np.ndarray, out: np.ndarray) -> None:
        # torch's threads are already running, and NumPy's would compete with them.
        weight = torch.from_numpy(self.weights[depth])
        torch.addmm(self.biases[depth], torch.from_numpy(inputs), weight, out=torch.from_numpy(out))

    def _shaped(self, flat: np.ndarray, depth: int, rows: int) -> np.ndarray:
        units = len(self.weights[depth])
        return flat[: rows * units].reshape((rows, units), order="C" if 0 < depth < self.last else "F")

    def _activations(self, depth: int) -> np.ndarray:
        if self.slopes[depth] == 1:
            return self.layers[depth]
        self.tried = -1  # The buffer may hold a trial's layer.
        kernels.activate(self.layers[depth].ravel("K"), self.slopes[depth], self.scratch[depth])
        return self._shaped(self.scratch[depth], depth, len(self.margins))

    def _refresh(self) -> None:
        for depth, out in enumerate([*self.layers[1:], self.margins[:, None]]):
            self._multiply(depth, self._activations(depth), out)
        self.flips, self.tried = 0, -1
        self.shares = None
