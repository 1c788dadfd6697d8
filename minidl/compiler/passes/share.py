"""Does equal work once, and drops copies of what does not change afterwards."""

from typing import Any

from minidl.backend.core.view import Buffer
from minidl.compiler.loops import Loop
from minidl.compiler.trace import Item, Trace, Uses, overwrites, reads, relocated, same_place, sole_store, writes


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
        if settled and (isinstance(item, Loop) or item.pure):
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


def _work(item: Item) -> tuple[Any, ...]:
    """All about an item but the buffers that it writes."""
    if isinstance(item, Loop):
        return item.shape, item.inner, *((store.value, store.slot[1:]) for store in item.stores)
    layouts = ((view.dtype, view.offset, view.shape, view.element_strides) for view in (*item.inputs, *item.outputs))
    return item.settings, *(view.buffer for view in item.inputs), *layouts


def _copied(item: Item) -> list[tuple[Buffer, int]]:
    """The place that a plain copy reads, if it is as well aligned as a buffer of its own."""
    store = sole_store(item)
    if store is None or store.value.op != "load":
        return []
    source = store.value.detail
    start = source.offset * source.dtype.itemsize
    if source.buffer is None or not same_place(source, store.slot) or (source.buffer.address + start) % 16:
        return []
    return [(source.buffer, start)]
