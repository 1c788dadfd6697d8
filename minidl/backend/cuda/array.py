"""The array on a GPU, and how it shares memory with other libraries."""

from __future__ import annotations

from typing import Any, cast

from minidl.backend.core import recording
from minidl.backend.core.array import Array
from minidl.backend.cuda import dlpack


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
            return self.get().__dlpack__(max_version=max_version, copy=True)
        array = self.copy() if copy else self
        if any(step < 0 and size > 1 for size, step in zip(array.shape, array.element_strides)):
            raise BufferError("A reversed view cannot be shared, since PyTorch has no negative strides. Pass a copy.")
        device = array._export()
        if stream not in (None, -1, 1):  # The default stream is ordered with ours already; -1 asks for no order.
            device.signal(stream)
        return dlpack.export(
            array.restride(array.shape, tuple(map(abs, array.element_strides))), device.index, max_version, bool(copy)
        )

    def _export(self) -> Any:
        recording.refuse("Sharing memory with another library", "Return the tensor and share it outside.")
        self.buffer.require_memory()
        self.buffer.exported = True
        return self.buffer.device
