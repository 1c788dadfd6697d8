"""Does equal work once, and drops copies of what does not change afterwards."""

from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer
from minidl.compiler.trace import Trace, Uses, overwrites, reads, relocated, sole_store, writes


def share_equal_work(trace: Trace) -> None:
    """Point the readers of a repeated result, or of a copy, at the original."""
    uses = Uses(trace.items)
    moves: dict[Buffer, tuple[Buffer, int]] = {}
    done: dict[Any, list[Buffer]] = {}
    remaining = []
    for place, item in enumerate(trace.items):
        item = relocated(item, moves, {})
        results = writes(item)
        settled = overwrites(item) == results and all(len(uses.writers[buffer]) == 1 for buffer in results)
        if settled and item.pure:
            originals = done.setdefault(
                (_work(item), *(uses.version(buffer, place) for buffer in reads(item))), results
            )
            sources = [(buffer, 0) for buffer in originals] if originals is not results else _copied(item)
            if (
                sources
                and all(map(trace.is_temporary, results))
                and uses.unchanged((buffer for buffer, _ in sources), place, len(trace.items))
            ):
                moves.update(zip(results, (moves.get(buffer, (buffer, start)) for buffer, start in sources)))
                continue
        remaining.append(item)
    trace.items = remaining


def _work(item: Work) -> tuple[Any, ...]:
    """All about an item but the buffers that it writes."""
    if isinstance(item, Launch):
        sources = (item.accesses[node.detail] for node in item.kernel.nodes if node.is_load)
        return item.kernel.shape, item.kernel.inner, item.kernel.stores, *sources, *(one.slot for one in item.accesses)
    layouts = ((view.dtype, view.offset, view.shape, view.element_strides) for view in (*item.inputs, *item.outputs))
    return item.settings, *(view.buffer for view in item.inputs), *layouts


def _copied(item: Work) -> list[tuple[Buffer, int]]:
    """The place that a plain copy reads, if it is as well aligned as a buffer of its own."""
    store = sole_store(item)
    if store is None or not isinstance(item, Launch) or not store.value.is_load:
        return []
    buffer, offset, slot = item.accesses[store.value.detail]
    start = offset * slot.dtype.itemsize
    return (
        [(buffer, start)]
        if buffer and slot == item.kernel.slots[store.slot] and not (buffer.address + start) % 16
        else []
    )
