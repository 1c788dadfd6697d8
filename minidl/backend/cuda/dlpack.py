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
_READ_ONLY, _IS_COPIED = 1, 2
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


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
    _fields_ = (("tensor", _Tensor), ("owner", ctypes.c_void_p), ("deleter", _Deleter))


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *parameters)((name, ctypes.pythonapi))


_get_name = _python_function("PyCapsule_GetName", ctypes.c_char_p)
_get_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_set_name = _python_function("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)
# A capsule points to its name, so these must outlive it.
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


def _contents(capsule: Any) -> Any:
    name = _get_name(capsule)
    return (_ManagedTensor if name == b"dltensor" else _VersionedTensor).from_address(_get_pointer(capsule, name))


def export(view: View, index: int, max_version: tuple[int, int] | None, copied: bool = False) -> Any:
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
    managed = _contents(capsule)
    managed.tensor.device_type, managed.tensor.device_id, managed.tensor.code = CUDA, index, _CODES[view.dtype]
    if copied and isinstance(managed, _VersionedTensor):
        managed.flags |= _IS_COPIED
    return capsule


class Borrowed(NamedTuple):
    """Another library's array. Call `release` once, when nothing uses its memory any more."""

    address: int
    dtype: DType
    shape: Shape
    strides: Shape
    read_only: bool
    release: Callable[[], None]


def borrow(source: Any, stream: int | None) -> Borrowed:
    """Ask another library for its array, ready for work on `stream`."""
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # The protocol's way to find a producer from before version 1.
        capsule = source.__dlpack__(stream=stream)
    return consume(capsule)


def consume(capsule: Any) -> Borrowed:
    """Take over the array in a capsule."""
    managed = _contents(capsule)
    pointer, tensor = ctypes.addressof(managed), managed.tensor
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
    _set_name(capsule, _USED[_get_name(capsule)])
    read_only = bool(getattr(managed, "flags", 0) & _READ_ONLY)
    return Borrowed(
        address, dtype, shape, strides, read_only, lambda: managed.deleter(pointer) if managed.deleter else None
    )
