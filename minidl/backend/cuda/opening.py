"""Opening each GPU once, and the first arrays on it."""

import os
import sys
import threading
from typing import Any, cast

from minidl.backend.core import layout, recording
from minidl.backend.core.array import from_host
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.view import Buffer
from minidl.backend.cuda import discovery, dlpack
from minidl.backend.cuda.array import GPUArray
from minidl.backend.cuda.discovery import FORKED, INSTALL

_ALIGNMENT = 256

opened: dict[int, Any] = {}
_opening = threading.Lock()


def open_device(index: int) -> Any:
    """The GPU with this number. Raises RuntimeError, with the fix, if it cannot be used."""
    if any(device.context.forked for device in tuple(opened.values())):
        raise RuntimeError(FORKED)
    with _opening:
        if index not in opened:
            opened[index] = _open(index)
        return opened[index]


def _open(index: int) -> Any:
    if not discovery.driver_present():
        raise RuntimeError(
            f"Cannot use cuda:{index}: no NVIDIA GPU is visible. Check that nvidia-smi lists one and that "
            'CUDA_VISIBLE_DEVICES does not hide it, or use the device "cpu".'
        )
    if (version := discovery.driver_version()) < 13:  # Before PyCUDA's import, which would fail on a missing symbol.
        raise RuntimeError(
            f"Cannot use cuda:{index}: the NVIDIA driver supports CUDA {version}, but minidl needs CUDA 13. "
            "Update the driver to 580 or later."
        )
    try:
        from minidl.backend.cuda.device import CudaDevice
    except ImportError as error:
        raise RuntimeError(f"Cannot use cuda:{index}: {error}. {INSTALL}") from error
    return CudaDevice(index)


def _after_fork() -> None:
    for device in opened.values():
        device.context.forked = True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def to_gpu(values: Any, dtype: DTypeLike | None = None, index: int = 0) -> GPUArray:
    """A copy of host values on the GPU numbered `index`. NumPy's dtypes are kept, and Python floats become float32."""
    return cast(GPUArray, from_host(values, open_device(index), dtype))


def from_dlpack(source: Any) -> GPUArray:
    """An array that shares the memory of another library's array on a GPU, and keeps it alive.

    One that is marked read-only is copied.
    """
    if isinstance(source, GPUArray):
        return source.restride(source.shape, source.element_strides)
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"from_dlpack needs an array with __dlpack__ but got {type(source).__name__}. Use to_gpu.")
    kind, index = source.__dlpack_device__()
    if kind != dlpack.CUDA:
        raise ValueError(f"from_dlpack needs an array on a CUDA GPU but got DLPack's device type {kind}. Use to_gpu.")
    recording.refuse("Sharing memory with another library", "Call from_dlpack outside, and pass the result in.")
    device = open_device(index)
    with device.context:
        borrowed = dlpack.borrow(source, device.context.stream.handle)
    if 0 in borrowed.shape:
        borrowed.release()
        return cast(GPUArray, device.empty(borrowed.shape, borrowed.dtype))

    def release() -> None:
        device.wait()  # The owner may reuse the memory at once, on a stream that does not wait for ours.
        borrowed.release()

    # Kernels take a buffer's start to be aligned, so it begins at the boundary below the array.
    size = borrowed.dtype.itemsize
    low, high = (borrowed.address + reach * size for reach in layout.extent(borrowed.shape, borrowed.strides))
    start = low - low % _ALIGNMENT
    buffer = Buffer(device, high - start, _Loan(), start)
    buffer.exported = True
    device.context.on_release(buffer.memory, release)
    array = GPUArray(buffer, borrowed.dtype, borrowed.shape, borrowed.strides, (borrowed.address - start) // size)
    return array.copy() if borrowed.read_only else array


class _Loan:
    """Stands for memory that another library owns."""
