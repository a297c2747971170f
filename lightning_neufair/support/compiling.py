"""numba, with its cache wherever that can be written."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True)` raises in a read-only install without a home folder. This compiles each time there."""

    def compile_later(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(error_model="numpy", **options)(function)
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        return dispatcher

    return compile_later
