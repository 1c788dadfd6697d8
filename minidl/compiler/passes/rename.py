"""Gives a temporary a new buffer each time it is wholly overwritten, so that most buffers have one writer."""

from minidl.backend.core.view import Buffer
from minidl.compiler.trace import Trace, overwrites, relocated, writes


def rename_overwrites(trace: Trace) -> None:
    """Going backwards, so that the last contents stay in the buffer that others know."""
    earlier: dict[Buffer, tuple[Buffer, int]] = {}
    first_writer = {buffer: place for place, item in reversed(list(enumerate(trace.items))) for buffer in writes(item)}
    for place, item in reversed(list(enumerate(trace.items))):
        written = {buffer: earlier[buffer] for buffer in writes(item) if buffer in earlier}
        for buffer in overwrites(item):
            if trace.is_planned(buffer) and first_writer[buffer] < place:
                earlier[buffer] = Buffer(buffer.device, buffer.nbytes), 0
        trace.items[place] = relocated(item, earlier, written)
