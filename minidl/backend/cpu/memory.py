"""NumPy's view of a CPU buffer."""

import ctypes
from typing import Any, TypeAlias

import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import View

Host: TypeAlias = np.ndarray[Any, Any]
LINE_BYTES = 64


def host(view: View, shape: Shape | None = None, strides: Shape | None = None) -> Host:
    """The elements of `view`, sharing its memory; or those at other `strides` from its first one."""
    shape, strides = (view.shape, view.element_strides) if shape is None or strides is None else (shape, strides)
    if 0 in shape:
        return np.empty(shape, view.dtype)
    view.buffer.require_memory()
    size = view.dtype.itemsize
    return np.ndarray(shape, view.dtype, view.buffer.memory, view.offset * size, [step * size for step in strides])


def widened(view: View) -> Host:
    """The elements of `view` in the type in which arithmetic on them is done."""
    return host(view).astype(dtypes.wide(view.dtype), copy=False)


def address_of(memory: Any) -> int:
    """Where a contiguous array starts."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(memory))  # Several times quicker than what follows.
    except (TypeError, ValueError):  # It is read-only, or empty.
        return memory.ctypes.data


def aligned(nbytes: int) -> Host:
    """New bytes. Unless they are few they start a cache line, so that no vector in them straddles two."""
    if nbytes < 16 * LINE_BYTES:
        return np.empty(nbytes, np.uint8)
    memory = np.empty(nbytes + LINE_BYTES, np.uint8)
    start = -address_of(memory) % LINE_BYTES
    return memory[start : start + nbytes]
