"""The fast path for a chain of linear layers: exact counts, one flip at a time, in numba."""
