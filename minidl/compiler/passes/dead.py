"""Removes stores and calls whose results nobody reads: unused gradients, overwritten fills, fused intermediates."""

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer
from minidl.compiler.rewriting import rebuilt
from minidl.compiler.trace import Trace, overwrites, reads, writes


def remove_dead_work(trace: Trace) -> None:
    """Going backwards, a buffer is needed from a read of it, or from the end if it is visible, up to an overwrite."""
    needed: dict[Buffer, bool] = {}
    alive: list[Work] = []
    for item in reversed(trace.items):
        wanted = [buffer for buffer in writes(item) if needed.get(buffer, not trace.is_temporary(buffer))]
        if not wanted and item.pure:
            continue
        if isinstance(item, Launch) and len(wanted) < len(writes(item)):
            item = rebuilt(item, [one for one in item.kernel.stores if item.arguments[one.slot].buffer in wanted])
        needed.update(dict.fromkeys(overwrites(item), False))
        needed.update(dict.fromkeys(reads(item), True))
        alive.append(item)
    trace.items = alive[::-1]
