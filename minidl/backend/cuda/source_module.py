"""Users' own CUDA source, compiled through the cache and launched like any other work."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.calls import RawKernel
from minidl.backend.core import layout
from minidl.backend.core.device import launch
from minidl.backend.core.layout import Shape
from minidl.backend.cuda import opening
from minidl.backend.cuda.array import GPUArray
from minidl.backend.cuda.compiler import compile_source

_GRID_LIMITS, _BLOCK_LIMITS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)


class SourceModule:
    """CUDA C++17 source, compiled by NVRTC and cached. `options` are NVRTC's. Kernels need no `extern "C"`.

    Raises a RuntimeError with the numbered source if it does not compile, which needs no GPU.
    """

    def __init__(self, source: str, options: Sequence[str] = ()) -> None:
        self.source, self._options = source, options if isinstance(options, str) else tuple(options)
        self._cubins: dict[str, bytes] = {}
        cubin = self._cubin(next((device.context.arch for device in opening.opened.values()), "sm_90"))
        # Each kernel, and nothing else, has a section for its parameters.
        self._symbols = sorted({symbol.decode() for symbol in re.findall(rb"\.nv\.constant0\.(\w+)\0", cubin)})

    def get_function(self, name: str) -> Function:
        """The `__global__` function of this name."""
        mangled = [symbol for symbol in self._symbols if symbol.startswith(f"_Z{len(name)}{name}")]
        if name not in self._symbols and len(mangled) != 1:
            raise ValueError(
                f"The source has {len(mangled) or 'no'} kernels named {name!r}; its kernels are {self._symbols}. "
                'Pass one of those, or declare the kernel `extern "C" __global__`.'
            )
        return Function(self, name, name if name in self._symbols else mangled[0])

    def _cubin(self, arch: str) -> bytes:
        if arch not in self._cubins:
            self._cubins[arch] = compile_source(self.source, arch, self._options)
        return self._cubins[arch]


class Function:
    """One kernel of a `SourceModule`."""

    def __init__(self, module: SourceModule, name: str, symbol: str) -> None:
        self._module, self.name, self._symbol = module, name, symbol

    def __call__(
        self, *arguments: Any, grid: int | Shape, block: int | Shape, writes: Sequence[Any], shared: int = 0
    ) -> None:
        """Queue the kernel on `grid` blocks of `block` threads, with `shared` bytes of dynamic shared memory.

        Arguments are C-contiguous GPU arrays or tensors, which arrive as pointers, and NumPy scalars. `writes` lists
        the arrays that the kernel changes: `md.compile` and autograd rely on it.
        """
        values = [self._argument(number, value) for number, value in enumerate(arguments, 1)]
        arrays = [value for value in values if isinstance(value, GPUArray)]
        devices: set[Any] = {array.buffer.device for array in arrays} or {opening.open_device(0)}
        if len(devices) > 1:
            raise ValueError(f"The arrays of {self.name} are on {sorted(map(str, devices))}. Move them to one GPU.")
        outputs = self._written(writes, arrays)
        places = {id(array): place for place, array in enumerate((*arrays, *outputs))}
        packed = tuple(value if isinstance(value, bytes) else places[id(value)] for value in values)
        grid, block = self._sizes("grid", grid, _GRID_LIMITS), self._sizes("block", block, _BLOCK_LIMITS)
        if 0 in block or operator.index(shared) < 0:
            raise ValueError(f"{self.name} needs block > 0 and shared >= 0, but got {block} and {shared}.")
        if 0 not in grid:
            (device,) = devices
            cubin = self._module._cubin(device.context.arch)
            settings = (self.name, cubin, self._symbol, packed, grid, block, int(shared))
            launch(device, RawKernel(tuple(arrays), outputs, *settings))

    def _argument(self, number: int, value: Any) -> GPUArray | bytes:
        if isinstance(value, np.generic):
            return value.tobytes()
        array = _unwrapped(value)
        if not isinstance(array, GPUArray):
            raise TypeError(
                f"Argument {number} of {self.name} must be an array on a GPU or a NumPy scalar, but got "
                f"{type(value).__name__}. Use to_gpu(values) for an array, and np.int32(n) or the like for a number."
            )
        if array.size and not layout.same_strides(
            array.shape, array.element_strides, layout.dense_strides(array.shape)
        ):
            raise ValueError(
                f"Argument {number} of {self.name} must be C-contiguous, but has the shape {array.shape} and the "
                f"strides {array.strides}. Copy it into a new array first."
            )
        return array

    def _written(self, writes: Sequence[Any], arrays: list[GPUArray]) -> tuple[GPUArray, ...]:
        if not isinstance(writes, list | tuple):
            raise TypeError(f"writes is a list of arrays but got {type(writes).__name__}. Write writes=[array].")
        found = {}
        for written in map(_unwrapped, writes):
            matches = [array for array in arrays if isinstance(written, GPUArray) and written.coincides(array)]
            if not matches:
                raise ValueError(f"Everything in writes must be one of the arrays passed to {self.name}.")
            found[id(matches[0])] = matches[0]
        return tuple(array for array in found.values() if array.size)

    def _sizes(self, what: str, sizes: int | Shape, limits: Shape) -> Shape:
        sizes = layout.as_shape(sizes)
        if not 1 <= len(sizes) <= 3 or any(size > limit for size, limit in zip(sizes, limits)):
            raise ValueError(f"The {what} of {self.name} is one to three sizes of at most {limits}, but got {sizes}.")
        return sizes


def _unwrapped(value: Any) -> Any:
    """A tensor's array."""
    return value if isinstance(value, GPUArray | np.ndarray) else getattr(value, "data", value)
