"""Device memory, and strided views of it."""

from __future__ import annotations

import math
from typing import Any, Self

from minidl.backend.core import layout
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape


class Buffer:
    """A block of one device's memory. `version` advances with every write.

    `memory` is whatever keeps the block alive. It is None in a buffer made during a recording, until it is planned.
    """

    __slots__ = ("__weakref__", "address", "copies", "device", "exported", "memory", "nbytes", "version")

    def __init__(self, device: Any, nbytes: int, memory: Any = None, address: int = 0) -> None:
        self.device, self.nbytes, self.memory, self.address = device, nbytes, memory, address
        self.version = 0
        self.copies: dict[DType, Any] | None = None  # A weight's 16-bit copies.
        self.exported = False  # Whether another library holds the address, and may write unseen.

    def require_memory(self) -> None:
        """Raise if this buffer has no contents that outside code may use."""
        if self.memory is None:
            raise RuntimeError(
                "This tensor was made inside md.compile, where intermediate values are not kept. "
                "Return it from the compiled function to use it outside."
            )


class LateBuffer(Buffer):
    """Eight bytes of a recording that each replay sets to a Python number."""

    __slots__ = ()


class View:
    """Elements of a buffer, seen through a shape and strides. A `weak` view holds a Python number."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "element_strides", "weak")

    def __init__(
        self, buffer: Buffer, dtype: DType, shape: Shape, strides: Shape, offset: int = 0, weak: bool = False
    ) -> None:
        self.buffer, self.dtype, self.shape = buffer, dtype, shape
        self.element_strides = strides  # Strides in elements; NumPy's `strides` count bytes.
        self.offset, self.weak = offset, weak

    @property
    def address(self) -> int:
        """Where the first element is."""
        return self.buffer.address + self.offset * self.dtype.itemsize

    def restride(self, shape: Shape, strides: Shape, shift: int = 0) -> Self:
        """Another view of the same buffer, starting `shift` elements on. Nothing is checked."""
        return type(self)(self.buffer, self.dtype, shape, strides, self.offset + shift, self.weak)

    def moved(self, buffer: Buffer, offset: int | None = None) -> Self:
        """The same layout in another buffer."""
        return type(self)(
            buffer, self.dtype, self.shape, self.element_strides, self.offset if offset is None else offset, self.weak
        )

    def span(self) -> tuple[int, int]:
        """The range of the buffer's bytes in which the elements lie."""
        low, high = layout.extent(self.shape, self.element_strides)
        return (self.offset + low) * self.dtype.itemsize, (self.offset + high) * self.dtype.itemsize

    def covers_buffer(self) -> bool:
        """Whether every byte of the buffer belongs to one element."""
        whole = math.prod(self.shape) * self.dtype.itemsize == self.buffer.nbytes
        return whole and layout.is_dense(self.shape, self.element_strides)

    def coincides(self, other: View) -> bool:
        """Whether both show the same elements in the same places."""
        return (
            self.buffer is other.buffer
            and (self.offset, self.shape, self.dtype) == (other.offset, other.shape, other.dtype)
            and layout.same_strides(self.shape, self.element_strides, other.element_strides)
        )

    def overlaps(self, other: View) -> bool:
        """Whether the two may share memory."""
        if self.buffer is not other.buffer:
            return False
        (low, high), (other_low, other_high) = self.span(), other.span()
        return low < other_high and other_low < high
