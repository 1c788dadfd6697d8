"""Library calls need fixed addresses, so their operands that move between replays pass through temporaries."""

from dataclasses import replace

from minidl.backend.core.call import Call, Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, View
from minidl.compiler.rewriting import copy_of
from minidl.compiler.trace import Trace, writes


def stage_indirect_operands(trace: Trace) -> None:
    """Copy such an operand in before a call, once while it does not change, and out after it."""
    staged: dict[Buffer, dict[tuple[int, int], Buffer]] = {buffer: {} for buffer in trace.indirect}
    items: list[Work] = []

    def stand_in(view: View, read: bool) -> View:
        if view.buffer not in staged:
            return view
        known, (low, high) = staged[view.buffer], view.span()
        if (low, high) not in known:
            known[low, high] = Buffer(view.buffer.device, high - low)
            if read:
                items.append(_copy_in(view, known[low, high]))
        return view.moved(known[low, high], view.offset - low // view.dtype.itemsize)

    for item in trace.items:
        if isinstance(item, Call):
            inputs = tuple(stand_in(view, read=True) for view in item.inputs)
            outputs = tuple(stand_in(view, read=False) for view in item.outputs)
            items.append(replace(item, inputs=inputs, outputs=outputs))
            # Element by element, since the gaps in one output may hold another.
            items += [copy_of(new, view) for view, new in zip(item.outputs, outputs, strict=True) if view is not new]
        else:
            items.append(item)
        for buffer in writes(item):
            staged.get(buffer, {}).clear()
    trace.items = items


def _copy_in(view: View, temporary: Buffer) -> Launch:
    """A copy of the bytes that `view` spans."""
    size = view.dtype.itemsize
    own = View(temporary, view.dtype, (temporary.nbytes // size,), (1,))
    return copy_of(own.moved(view.buffer, view.span()[0] // size), own)
