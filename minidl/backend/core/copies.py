"""The 16-bit copies that a weight's buffer keeps under mixed precision, so that no step has to cast it."""

from dataclasses import dataclass

from minidl.backend.core import recording
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, identity
from minidl.backend.core.dtypes import DType
from minidl.backend.core.view import Buffer


@dataclass
class Copy:
    """A whole buffer's elements of dtype `source`, converted. Fresh while the buffer's version is `version`."""

    array: Array
    source: DType
    version: int = -1

    def refresh(self, buffer: Buffer) -> None:
        """Convert `buffer` again if it may have changed."""
        if self.version != buffer.version or buffer.exported:
            compute(identity, type(self.array)(buffer, self.source, self.array.shape, (1,)), out=[self.array])
            self.version = buffer.version


def lowered(weight: Array, dtype: DType) -> Array:
    """`weight` in `dtype`, from its buffer's copy where it can have one."""
    buffer = weight.buffer
    if buffer.exported or buffer.memory is None:
        return weight.astype(dtype)
    if buffer.copies is None:
        buffer.copies = {}
    if dtype not in buffer.copies:
        with recording.paused():
            array = buffer.device.empty((buffer.nbytes // weight.dtype.itemsize,), dtype)
        buffer.copies[dtype] = Copy(array, weight.dtype)
    copy, recorder = buffer.copies[dtype], recording.current.recorder
    if recorder is None or not recorder.needs_copy(buffer, dtype):
        copy.refresh(buffer)
    return copy.array.restride(weight.shape, weight.element_strides, weight.offset)


def live_copies(weight: Array) -> list[Array]:
    """The copies that an update of `weight` should write too. Call `mark_written` once it is launched."""
    buffer = weight.buffer
    if not buffer.copies or buffer.exported:
        return []
    recorded = recording.current.recorder is not None
    live = [dtype for dtype, copy in buffer.copies.items() if recorded or copy.version == buffer.version]
    return [lowered(weight, dtype) for dtype in live]


def mark_written(weight: Array, copies: list[Array]) -> None:
    """Note that the launch which last wrote `weight` also wrote `copies`."""
    for copy in copies:
        assert weight.buffer.copies is not None
        weight.buffer.copies[copy.dtype].version = weight.buffer.version
