"""DLPack's capsules: reading another library's, and making our own."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.core import dtypes, layout
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import View

CPU, CUDA = 1, 2
_CODES = {dtype: 4 if dtype == dtypes.bfloat16 else "iuf___b".index(dtype.kind) for dtype in dtypes.ALL.values()}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}
_VERSIONED_HEADER_BYTES = 32  # Version, owner, deleter and flags come before the tensor.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("owner", ctypes.c_void_p), ("deleter", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)))


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *parameters)((name, ctypes.pythonapi))


_get_name = _python_function("PyCapsule_GetName", ctypes.c_char_p)
_get_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_set_name = _python_function("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)
_USED = b"used_dltensor"  # A capsule points to its name, so this must outlive it.


def export(view: View, index: int, max_version: tuple[int, int] | None) -> Any:
    """A capsule for a view on GPU `index`, which keeps the buffer alive.

    NumPy makes it, as if for host memory that it never reads, and then the device and type are corrected. A deleter
    written in Python would crash when a consumer called it during an exception or after the interpreter ended.
    """
    size = view.dtype.itemsize
    interface = {
        "version": 3,
        "data": (view.address, False),
        "shape": view.shape,
        "strides": tuple(step * size for step in view.element_strides),
        "typestr": f"<u{size}",
    }
    disguised = np.asarray(SimpleNamespace(__array_interface__=interface, buffer=view.buffer))
    capsule = disguised.__dlpack__() if max_version is None else disguised.__dlpack__(max_version=max_version)
    name = _get_name(capsule)
    tensor = _Tensor.from_address(_get_pointer(capsule, name) + (0 if name == b"dltensor" else _VERSIONED_HEADER_BYTES))
    tensor.device_type, tensor.device_id, tensor.code = CUDA, index, _CODES[view.dtype]
    return capsule


class Borrowed(NamedTuple):
    """Another library's array. Call `release` once, when nothing uses its memory any more."""

    address: int
    dtype: DType
    shape: Shape
    strides: Shape
    release: Callable[[], None]


def consume(capsule: Any) -> Borrowed:
    """Take over the array in a capsule."""
    pointer = _get_pointer(capsule, b"dltensor")
    managed = _ManagedTensor.from_address(pointer)
    tensor = managed.tensor
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(
            f"minidl has no dtype for DLPack's type code {tensor.code} with {tensor.bits} bits. "
            f"Convert to one of {', '.join(dtypes.ALL)}."
        )
    address = tensor.data + tensor.byte_offset
    if address % dtype.itemsize:
        raise BufferError(f"This array's address is not a multiple of the size of {dtype}. Pass a copy.")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = (
        tuple(tensor.strides[axis] for axis in range(tensor.ndim)) if tensor.strides else layout.dense_strides(shape)
    )
    _set_name(capsule, _USED)
    return Borrowed(address, dtype, shape, strides, lambda: managed.deleter(pointer) if managed.deleter else None)
