"""The array on a GPU, and how it shares memory with other libraries."""

from __future__ import annotations

from typing import Any, cast

from minidl.backend.core import layout, recording
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.view import Buffer
from minidl.backend.cuda import dlpack
from minidl.backend.cuda.discovery import open_device

_ALIGNMENT = 256


class GPUArray(Array):
    """An array in a GPU's memory, with NumPy's arithmetic, views and reductions. `to_gpu` makes one.

    PyTorch, CuPy and others can use its memory without a copy, through DLPack or `__cuda_array_interface__`.
    """

    __slots__ = ()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, False),
            "stream": self._export().context.stream.handle,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, cast(Any, self.buffer.device).index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"An array on {self.buffer.device} cannot be shared with the device {dl_device}.")
            return self.get().__dlpack__(max_version=max_version)
        array = self.copy() if copy else self
        if any(step < 0 and size > 1 for size, step in zip(array.shape, array.element_strides)):
            raise BufferError("A reversed view cannot be shared, since PyTorch has no negative strides. Pass a copy.")
        device = array._export()
        if stream not in (None, -1, 1):  # The default stream is ordered with ours already; -1 asks for no order.
            device.signal(stream)
        return dlpack.export(
            array.restride(array.shape, tuple(map(abs, array.element_strides))), device.index, max_version
        )

    def _export(self) -> Any:
        recording.refuse("Sharing memory with another library", "Return the tensor and share it outside.")
        self.buffer.require_memory()
        self.buffer.exported = True
        return self.buffer.device


def to_gpu(values: Any, dtype: DTypeLike | None = None, index: int = 0) -> GPUArray:
    """A copy of host values on the GPU numbered `index`. NumPy's dtypes are kept, and Python floats become float32."""
    return cast(GPUArray, from_host(values, open_device(index), dtype))


def from_dlpack(source: Any) -> GPUArray:
    """An array that shares the memory of another library's array on a GPU, and keeps it alive."""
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
        borrowed = dlpack.consume(source.__dlpack__(stream=device.context.stream.handle))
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
    return GPUArray(buffer, borrowed.dtype, borrowed.shape, borrowed.strides, (borrowed.address - start) // size)


class _Loan:
    """Stands for memory that another library owns."""
