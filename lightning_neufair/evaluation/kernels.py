"""Fused float32 loops for dense chains.

An activation is max(z, slope * z): slope 0 is ReLU, and 1 is none. A flip adds the outer product of the unit's
`activity` and its `change` to the next layer's pre-activations.
"""

import numba
import numpy as np

kernel = numba.njit(cache=True, nogil=True, fastmath={"contract", "nnan", "nsz"}, error_model="numpy")


@kernel
def activate(source: np.ndarray, slope: float, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = max(source[index], slope * source[index])


@kernel
def add_scaled(base: np.ndarray, weight: float, activity: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        out[row] = base[row] + weight * activity[row]


@kernel
def find_active(activity: np.ndarray, rows: np.ndarray, amounts: np.ndarray) -> int:
    """Fill the start of `rows` and `amounts` with where a unit is active, and how much. Return their number."""
    found = np.uint64(0)
    for row in range(len(activity)):
        rows[found], amounts[found] = row, activity[row]
        found += np.uint64(activity[row] != 0)  # A branch here would be mispredicted half the time.
    return int(found)


@kernel
def change_rows(by_row: np.ndarray, rows: np.ndarray, amounts: np.ndarray, change: np.ndarray) -> None:
    for index in range(len(rows)):
        row, amount = rows[index], amounts[index]
        for unit in range(len(change)):
            by_row[row, unit] += amount * change[unit]


@kernel
def change_units(by_unit: np.ndarray, activity: np.ndarray, change: np.ndarray) -> None:
    for unit in range(len(by_unit)):
        values, weight = by_unit[unit], change[unit]
        for row in range(len(values)):
            values[row] += weight * activity[row]


@kernel
def changed_activations(
    by_row: np.ndarray, rows: np.ndarray, amounts: np.ndarray, change: np.ndarray, slope: float, out: np.ndarray
) -> None:
    for index in range(len(rows)):
        row, amount = rows[index], amounts[index]
        for unit in range(len(change)):
            value = by_row[row, unit] + amount * change[unit]
            out[index, unit] = max(value, slope * value)


@kernel
def changed_margins(
    by_unit: np.ndarray,
    activity: np.ndarray,
    change: np.ndarray,
    slope: float,
    weights: np.ndarray,
    bias: float,
    out: np.ndarray,
) -> None:
    """The margins from the last hidden layer, as it would be after a change."""
    for row in range(len(out)):
        out[row] = bias
    for unit in range(len(by_unit)):
        values, step, weight = by_unit[unit], change[unit], weights[unit]
        if weight != 0:
            for row in range(len(out)):
                value = values[row] + step * activity[row]
                out[row] += weight * max(value, slope * value)


@kernel
def scatter_units(by_unit: np.ndarray, rows: np.ndarray, changed: np.ndarray) -> None:
    for unit in range(len(by_unit)):
        values, source = by_unit[unit], changed[unit]
        for index in range(len(rows)):
            values[rows[index]] = source[index]


@kernel
def count(margins: np.ndarray, edges: np.ndarray, counts: np.ndarray) -> None:
    """Fill counts[cell, decision] from margins whose rows are sorted by cell."""
    for cell in range(len(edges) - 1):
        part = margins[edges[cell] : edges[cell + 1]]
        positive = np.int32(0)
        for row in range(len(part)):
            positive = np.int32(positive + np.int32(part[row] > 0))
        counts[cell, 0], counts[cell, 1] = len(part) - positive, positive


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
