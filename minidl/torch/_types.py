"""PyTorch's small value types: dtypes, devices, sizes and generators."""

import functools
import math
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any, Self

import ml_dtypes
import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.random import RandomState, random_state

# The name of each dtype's conversion method, which also names its tensor type: x.long(), LongTensor.
CONVERSIONS = {"half": "float16", "float": "float32", "double": "float64", "bfloat16": "bfloat16", "bool": "bool"}
CONVERSIONS |= {"byte": "uint8", "char": "int8", "short": "int16", "int": "int32", "long": "int64"}


def as_dtype(dtype: Any) -> dtypes.DType:
    """The dtype for one of PyTorch's, for which Python's float is float64."""
    return dtypes.float64 if dtype is float else dtypes.as_dtype(dtype)


def finfo(dtype: Any = "float32") -> SimpleNamespace:
    """The limits of a floating dtype, as Python numbers."""
    limits = ml_dtypes.finfo(as_dtype(dtype))
    names = ("eps", "max", "min", "tiny", "smallest_normal", "resolution")
    return SimpleNamespace(bits=limits.bits, **{name: float(getattr(limits, name)) for name in names})


class device(str):
    """A device's name, which also has PyTorch's `type` and `index`."""

    __slots__ = ()

    def __new__(cls, type: str | int, index: int | None = None) -> Self:
        if isinstance(type, int):
            return cls("cuda", type)
        return super().__new__(cls, type if index is None else f"{type}:{index}")

    @property
    def type(self) -> str:
        """The kind of device: "cpu" or "cuda"."""
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        """The GPU's number, if the name has one."""
        return int(self.partition(":")[2]) if ":" in self else None


@functools.cache
def as_device(name: str | int) -> str:
    """minidl's name for one of PyTorch's devices."""
    return "cpu" if name == "cpu:0" else f"cuda:{name}" if isinstance(name, int | np.integer) else str(name)


class Size(tuple[int, ...]):
    """A shape."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Size(tuple(self) + other)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class _Count(int):
    """The number of elements, which can also be called for the shape or for one of its sizes."""

    shape: Size

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@functools.lru_cache(maxsize=4096)
def count(shape: tuple[int, ...]) -> _Count:
    """What `x.size` is for this shape."""
    size = _Count(math.prod(shape))
    size.shape = Size(shape)
    return size


class Mirror(dict[Any, Any]):
    """A dict of what is kept elsewhere, to which it passes its changes. `write` returns the value as it is kept."""

    def __init__(self, items: Any, write: Callable[[Any, Any], Any], remove: Callable[[Any], Any]) -> None:
        super().__init__(items)
        self._write, self._remove = write, remove

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, self._write(key, value))

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)
        self._remove(key)

    def pop(self, key: Any, *default: Any) -> Any:
        if key in self:
            self._remove(key)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    popitem, clear = MutableMapping.popitem, MutableMapping.clear  # type: ignore[assignment]
    update, setdefault = MutableMapping.update, MutableMapping.setdefault  # type: ignore[assignment]


class Generator:
    """A random stream of its own. Like minidl's, it gives the same values on every device, but not PyTorch's."""

    def __init__(self, device: str | None = None) -> None:
        self._state = RandomState().state_dict()

    def manual_seed(self, seed: int) -> Self:
        """Restart the stream."""
        self._state = {"seed": seed, "draws": 0}
        return self

    def run(self, draw: Callable[[], Any]) -> Any:
        """`draw()`, with this stream in place of the global one."""
        outer = random_state.state_dict()
        random_state.load_state_dict(self._state)
        try:
            return draw()
        finally:
            self._state = random_state.state_dict()
            random_state.load_state_dict(outer)


class DefaultGenerator(Generator):
    """minidl's own stream."""

    def manual_seed(self, seed: int) -> Self:
        random_state.load_state_dict({"seed": seed, "draws": 0})
        return self

    def run(self, draw: Callable[[], Any]) -> Any:
        return draw()
