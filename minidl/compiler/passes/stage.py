"""Library calls need fixed addresses, so their operands that move between replays pass through temporaries."""

from dataclasses import replace

from minidl.backend.core.call import Call, Work
from minidl.backend.core.compute import describe, identity
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, View
from minidl.compiler.rewriting import specialised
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
                items.append(_copy(view, known[low, high], inwards=True))
        return view.moved(known[low, high], view.offset - low // view.dtype.itemsize)

    for item in trace.items:
        if isinstance(item, Call):
            inputs = tuple(stand_in(view, read=True) for view in item.inputs)
            outputs = tuple(stand_in(view, read=False) for view in item.outputs)
            items.append(replace(item, inputs=inputs, outputs=outputs))
            moved = [(view, new) for view, new in zip(item.outputs, outputs, strict=True) if view is not new]
            items += [_copy(view, new.buffer, inwards=False) for view, new in moved]
        else:
            items.append(item)
        for buffer in writes(item):
            staged.get(buffer, {}).clear()
    trace.items = items


def _copy(view: View, temporary: Buffer, inwards: bool) -> Launch:
    """A copy between the bytes that `view` spans and `temporary`."""
    size = view.dtype.itemsize
    own = View(temporary, view.dtype, (temporary.nbytes // size,), (1,))
    spanned = own.moved(view.buffer, view.span()[0] // size)
    source, target = (spanned, own) if inwards else (own, spanned)
    return specialised(describe(identity, (source,), out=[target])[1])
