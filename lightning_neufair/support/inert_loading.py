"""Reading one entry of a torch file whose other entries may hold any Python object, without running code.

`torch.load(weights_only=True)` refuses the whole of such a file. This reader imports nothing that the file names:
each class or function becomes a stand-in that does nothing.
"""

import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

DTYPES = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16}
DTYPES |= {"Long": torch.int64, "Bool": torch.bool}


class _StandIn:
    """Takes whatever a pickle does to an object, and keeps only its name and arguments."""

    name = ""
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def _ignore(self, *_: Any, **__: Any) -> "_StandIn":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: OrderedDict()
        return type("StandIn", (_StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_entry(file: IO[bytes], key: str) -> Any:
    """The entry of the saved dict, or None. It must hold only built-in values and plain tensors."""
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]

        def built(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: built(part) for name, part in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(built, value))
            if isinstance(value, _StandIn) and value.name == "torch._utils._rebuild_tensor_v2":
                return tensor(*value.arguments[:4])
            if value is None or isinstance(value, str | int | float):
                return value
            raise pickle.UnpicklingError(f"{key!r} holds a Python object")

        def tensor(storage: tuple[Any, ...], offset: int, size: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
            dtype = DTYPES[storage[1].name.removeprefix("torch.").removesuffix("Storage")]
            data = bytearray(archive.read(f"{folder}/data/{storage[2]}"))
            return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).as_strided(
                size, stride, offset
            )

        with archive.open(f"{folder}/data.pkl") as contents:
            return built(_Unpickler(contents).load().get(key))
