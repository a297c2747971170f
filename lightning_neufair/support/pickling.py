"""Users' functions are often lambdas, which must not stop a project from pickling its callbacks."""

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle


@dataclass(frozen=True)
class PickledByValue:
    """Comes back from a pickle or a deep copy as the plain function."""

    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self.function),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.function, memo)


def picklable(state: dict[str, Any], *names: str) -> dict[str, Any]:
    """An object's state, with those of the named entries that are functions wrapped."""
    return state | {name: PickledByValue(state[name]) for name in names if callable(state[name])}
