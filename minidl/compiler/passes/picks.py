"""A sum that keeps one element of each long row, such as a label's score, becomes a look-up in a kernel of its own."""

import math
from dataclasses import replace

from minidl.backend.core import layout, nodes
from minidl.backend.core.dtypes import int64
from minidl.backend.core.kernel import Access, Launch, Slot, Store, rewritten
from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar
from minidl.backend.core.view import Buffer
from minidl.compiler.rewriting import rebuilt
from minidl.compiler.trace import Trace

LEAST_ELEMENTS, _LEAST_ROW = 2**26, 64  # With fewer, the further launch costs more than the additions.


def look_up_picks(trace: Trace) -> None:
    """It runs after fusion, which a look-up would stand in the way of."""
    trace.items = [one for item in trace.items for one in (_split(item) if isinstance(item, Launch) else [item])]


def _split(work: Launch) -> list[Launch]:
    kernel = work.kernel
    if len(kernel.inner) != 1 or kernel.size < LEAST_ELEMENTS or kernel.inner_size < _LEAST_ROW:
        return [work]
    for state in (node for node in kernel.nodes if node.op == "reduce" and node.detail == "sum"):
        if (index := _picked(work, state.args[0])) is not None:
            first, found = _look_up(work, state.args[0].args[1], index)
            load = nodes.load(len(work.accesses), state.dtype)
            stores = rewritten(kernel.stores, lambda old, _: load if old.args == (state,) else None)  # noqa: B023
            return [first, *_split(rebuilt(work, stores, [*work.accesses, found]))]
    return [work]


def _picked(work: Launch, term: Node) -> Node | None:
    """The index, if `term` is where(place == index, value, 0) for the place in the row and an index that is per row."""
    kernel, (axis,) = work.kernel, work.kernel.inner
    if term.op != "where" or term.args[0].op != "equal" or term.args[2] is not nodes.constant(0, term.dtype):
        return None
    along = tuple(int(one == axis) for one in range(len(kernel.shape)))
    places = {
        n for n, one in enumerate(work.accesses) if (one.buffer, one.offset, one.slot.strides) == (None, 0, along)
    }
    moving = kernel.varying([axis])
    for place, index in (term.args[0].args, term.args[0].args[::-1]):
        place = place.args[0] if place.op == "cast" and place.dtype == int64 else place
        if place.is_load and place.detail in places and index not in moving and index.dtype.kind == "i":
            return None if any(node.op == "part" for node in nodes.walk([term])) else index
    return None


def _look_up(work: Launch, value: Node, index: Node) -> tuple[Launch, Access]:
    """The launch that stores `value` at `index` of each row, or 0 if that is outside; and how to read its result."""
    kernel, (axis,), place = work.kernel, work.kernel.inner, Scalar(nodes.cast(index, int64))
    shape, accesses = tuple(1 if one == axis else size for one, size in enumerate(kernel.shape)), []
    for access in work.accesses:
        slot, stride = access.slot, access.slot.strides[axis]
        table = (*slot.table, (kernel.inner_size, stride)) if stride and slot.memory else slot.table
        strides = (*slot.strides[:axis], 0, *slot.strides[axis + 1 :])
        accesses.append(access._replace(slot=slot._replace(strides=strides, table=table)))

    def at_index(old: Node, indices: tuple[Node, ...]) -> Node | None:
        if not old.is_load or not (stride := kernel.slots[old.detail].strides[axis]):
            return None
        if kernel.slots[old.detail].memory:
            return nodes.load(old.detail, old.dtype, (*indices, place._node))
        return nodes.cast((Scalar(old) + place * stride)._node, old.dtype)

    picked = where((place >= 0) & (place < kernel.inner_size), Scalar(nodes.rewrite([value], at_index)[value]), 0)
    buffer = Buffer(work.outputs[0].buffer.device, math.prod(shape) * value.dtype.itemsize)
    strides = layout.broadcast_strides(shape, layout.dense_strides(shape), len(shape))
    found, stores = Access(buffer, 0, Slot(True, value.dtype, strides)), [Store(len(accesses), picked._node)]
    return rebuilt(replace(work, batch=None), stores, [*accesses, found], shape=shape, names=["pick"]), found
