"""Fused float32 loops for dense chains.

An activation is max(z, slope * z): slope 0 is ReLU, and 1 is none. A flip adds the outer product of the unit's
`activity` and its `change` to the next layer's pre-activations. `bounds` cuts the rows into parts. Each part
stays with one thread from step to step, because moving its layers between cores costs more than the arithmetic.
So the last hidden layer, `last`, is [part, unit, row within the part].
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np

from lightning_neufair.support.compiling import compiled

OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"contract", "nnan", "nsz"},
}
ONLY_PRANGE = dict.fromkeys(
    ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"], False
)
kernel = compiled(**OPTIONS)
Layers = tuple[np.ndarray, ...]


def over_parts(function: Callable[..., None]) -> tuple[Callable[..., None], Callable[..., None]]:
    """Compile a loop over parts for one thread, and for several."""
    threaded = FunctionType(function.__code__, function.__globals__, function.__name__)
    threaded.__qualname__ += "_threaded"  # numba's cache goes by name.
    return kernel(function), compiled(parallel=dict(ONLY_PRANGE), **OPTIONS)(threaded)


@kernel
def activate(source: np.ndarray, slope: float, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = max(source[index], slope * source[index])


@kernel
def add_scaled(base: np.ndarray, weight: float, activity: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = base[row] + weight * activity[row]


@kernel
def _read_out(
    last: np.ndarray, activity: np.ndarray, change: np.ndarray, slope: float, weights: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` from the last hidden layer [unit, row] as changed. `weights` ends in the bias."""
    for row in range(len(out)):
        out[row] = weights[-1]
    for unit in range(len(last)):
        values, step, weight = last[unit], change[unit], weights[unit]
        if weight != 0:
            for row in range(len(out)):
                value = values[row] + step * activity[row]
                out[row] += weight * max(value, slope * value)


@over_parts
def try_shallow(
    bounds: np.ndarray,
    source: np.ndarray,
    slopes: np.ndarray,
    activity: np.ndarray,
    change: np.ndarray,
    last: np.ndarray,
    weights: np.ndarray,
    trial: np.ndarray,
) -> None:
    """The margins after a flip in the layer before the last."""
    for part in numba.prange(len(bounds) - 1):
        low, high = bounds[part], bounds[part + 1]
        activate(source[low:high], slopes[-2], activity[low:high])
        _read_out(last[part], activity[low:high], change, slopes[-1], weights, trial[low:high])


@kernel
def _change_units(last: np.ndarray, activity: np.ndarray, change: np.ndarray) -> None:
    for unit in range(len(last)):
        values, step = last[unit], change[unit]
        for row in range(len(activity)):
            values[row] += step * activity[row]


@over_parts
def adopt_shallow(bounds: np.ndarray, activity: np.ndarray, change: np.ndarray, last: np.ndarray) -> None:
    for part in numba.prange(len(bounds) - 1):
        _change_units(last[part], activity[bounds[part] : bounds[part + 1]], change)


@kernel
def _find_active(source: np.ndarray, slope: float, low: int, rows: np.ndarray, activity: np.ndarray) -> int:
    """Fill the start of `rows` and `activity` with where a unit is active, and how much. Return their number."""
    found = np.uint64(0)
    for row in range(len(source)):
        value = max(source[row], slope * source[row])
        rows[found], activity[found] = low + row, value
        found += np.uint64(value != 0)  # A branch here would be mispredicted half the time.
    return np.int64(found)  # type: ignore[return-value]


@kernel
def _try_block(
    depth: int,
    at: int,
    rows: np.ndarray,
    activity: np.ndarray,
    change: np.ndarray,
    slopes: np.ndarray,
    middle: Layers,
    matrices: Layers,
    biases: Layers,
    weights: np.ndarray,
    changed: Layers,
    trial: np.ndarray,
) -> None:
    """Carry a flip through the later layers, on few enough rows to stay in the cache.

    The new pre-activations go into `changed` from row `at`: row-major, but unit-major for the last layer.
    """
    size, layer, slope = len(rows), middle[depth], slopes[depth + 1]
    inputs = np.empty((size, len(change)), dtype=np.float32)
    for index in range(size):
        row, amount = rows[index], activity[index]
        for unit in range(len(change)):
            value = layer[row, unit] + amount * change[unit]
            inputs[index, unit] = max(value, slope * value)
    for later in range(depth + 1, len(middle)):
        outputs, bias, slope = changed[later - 1][at : at + size], biases[later - 1], slopes[later + 1]
        np.dot(inputs, matrices[later - 1], outputs)
        inputs = np.empty((size, len(bias)), dtype=np.float32)
        for index in range(size):
            for unit in range(len(bias)):
                outputs[index, unit] += bias[unit]
                inputs[index, unit] = max(outputs[index, unit], slope * outputs[index, unit])
    last = changed[-1][at : at + size].reshape(-1, size)
    np.dot(matrices[-1].T, inputs.T, last)
    ones, margins = np.ones(size, dtype=np.float32), np.empty(size, dtype=np.float32)
    _read_out(last, ones, biases[-1], slopes[-1], weights, margins)
    for index in range(size):
        trial[rows[index]] = margins[index]


@over_parts
def try_deep(
    bounds: np.ndarray,
    block: int,
    depth: int,
    source: np.ndarray,
    slopes: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
    activity: np.ndarray,
    change: np.ndarray,
    middle: Layers,
    matrices: Layers,
    biases: Layers,
    weights: np.ndarray,
    changed: Layers,
    trial: np.ndarray,
) -> None:
    """Update `trial` for a flip in an earlier layer, on the rows where the unit is active."""
    for part in numba.prange(len(bounds) - 1):
        low, high = bounds[part], bounds[part + 1]
        ends[part] = low + _find_active(source[low:high], slopes[depth], low, rows[low:high], activity[low:high])
        for at in range(low, ends[part], block):
            stop = min(at + block, ends[part])
            _try_block(
                depth, at, rows[at:stop], activity[at:stop], change, slopes,
                middle, matrices, biases, weights, changed, trial,
            )  # fmt: skip


@kernel
def _adopt_block(
    depth: int,
    at: int,
    rows: np.ndarray,
    activity: np.ndarray,
    change: np.ndarray,
    middle: Layers,
    changed: Layers,
    bias: np.ndarray,
    last: np.ndarray,
    low: int,
) -> None:
    size, layer = len(rows), middle[depth]
    for index in range(size):
        row, amount = rows[index], activity[index]
        for unit in range(len(change)):
            layer[row, unit] += amount * change[unit]
    for later in range(depth + 1, len(middle)):
        layer, outputs = middle[later], changed[later - 1]
        for index in range(size):
            for unit in range(layer.shape[1]):
                layer[rows[index], unit] = outputs[at + index, unit]
    outputs = changed[-1][at : at + size].reshape(-1, size)
    for unit in range(len(last)):
        values, source, offset = last[unit], outputs[unit], bias[unit]
        for index in range(size):
            values[np.uint64(rows[index] - low)] = source[index] + offset


@over_parts
def adopt_deep(
    bounds: np.ndarray,
    block: int,
    depth: int,
    ends: np.ndarray,
    rows: np.ndarray,
    activity: np.ndarray,
    change: np.ndarray,
    middle: Layers,
    changed: Layers,
    bias: np.ndarray,
    last: np.ndarray,
) -> None:
    for part in numba.prange(len(bounds) - 1):
        for at in range(bounds[part], ends[part], block):
            stop = min(at + block, ends[part])
            _adopt_block(
                depth, at, rows[at:stop], activity[at:stop], change, middle, changed, bias, last[part], bounds[part]
            )


@kernel
def count(margins: np.ndarray, edges: np.ndarray, counts: np.ndarray) -> None:
    """Fill counts[cell, decision]. Each part's rows are sorted by cell, and edges[part, cell] is where one starts."""
    for cell in range(len(counts)):
        rows, positive = 0, np.int32(0)
        for part in range(len(edges)):
            values = margins[edges[part, cell] : edges[part, cell + 1]]
            rows += len(values)
            for row in range(len(values)):
                positive = np.int32(positive + np.int32(values[row] > 0))
        counts[cell, 0], counts[cell, 1] = rows - positive, positive


@kernel
def count_subsets(
    margins: np.ndarray, shares: np.ndarray, subsets: np.ndarray, edges: np.ndarray, counts: np.ndarray
) -> None:
    """Fill counts[subset, cell, decision] with each subset's shares of the margins taken away.

    Shares are [unit, row]. Subsets in lexicographic order mostly begin alike, so the partial sums are reused.
    """
    size = subsets.shape[1]
    partial = np.empty((size + 1, len(margins)), dtype=np.float32)
    for row in range(len(margins)):
        partial[0, row] = margins[row]
    for index in range(len(subsets)):
        same = 0
        while index and same < size and subsets[index, same] == subsets[index - 1, same]:
            same += 1
        for depth in range(same, size):
            add_scaled(partial[depth], np.float32(-1), shares[subsets[index, depth]], partial[depth + 1])
        count(partial[size], edges, counts[index])
