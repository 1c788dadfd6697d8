"""Arrays on their way into a file and out of one, whatever its format."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.core.dtypes import bfloat16

# The names that lead from the root to a group, such as ("state", "schedule").
Location = tuple[str, ...]
Groups = Mapping[Location, Mapping[str, Any]]
MODEL = ("model",)


class Stored(NamedTuple):
    """An array that a file declares. Nothing is allocated until `read`, which may be given a slice of rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[..., np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor or a NumPy array."""
    return isinstance(value, np.ndarray) or hasattr(value, "numpy")


def to_host(value: Any, name: str) -> np.ndarray:
    """The numbers of a tensor or array, in C order and this machine's byte order."""
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.kind not in "biufc" and array.dtype != bfloat16:
        raise TypeError(
            f"Cannot save {name}: it should be a tensor or an array of numbers, but is a {type(value).__name__} "
            f"of dtype {array.dtype}."
        )
    return np.asarray(array, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")
