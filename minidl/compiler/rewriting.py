"""What the passes do to a launch: tidy it after a change, split its axes, and ask whether its threads race."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minidl.backend.core import nodes
from minidl.backend.core.compute import describe, identity
from minidl.backend.core.kernel import (
    Access,
    Axis,
    Kernel,
    Launch,
    Slot,
    Store,
    footprint,
    renumbered,
    rewritten,
    roots_of,
)
from minidl.backend.core.layout import Shape, extent
from minidl.backend.core.nodes import Node
from minidl.backend.core.scalar import argument, index_nodes
from minidl.backend.core.view import Buffer, View

MOST_NODES, MOST_OPERANDS = 400, 40  # Fusion stops here, before compile time or registers suffer.


def rebuilt(work: Launch, stores: Sequence[Store], accesses: Sequence[Access] = (), **changes: Any) -> Launch:
    """`work` with other stores, whose slots number `accesses`, by default its own.

    The result is tidy: no slot is idle or there twice, and it has the fewest axes, inner ones only if needed.
    """
    stores, accesses = renumbered(stores, accesses or work.accesses)
    kernel = replace(work.kernel, slots=tuple(access.slot for access in accesses), stores=stores, **changes)
    if not kernel.reduces:
        used = (any(slot.strides[axis] for slot in kernel.slots) for axis in range(len(kernel.shape)))
        shape = tuple(size if needed else 1 for size, needed in zip(kernel.shape, used, strict=True))
        plain = all(one.flag or footprint(shape, kernel.slots[one.slot].strides) == math.prod(shape) for one in stores)
        kernel = replace(kernel, shape=shape, inner=() if plain else kernel.inner)
    arguments = [View(buffer, slot.dtype, (), (), offset) if buffer else offset for buffer, offset, slot in accesses]
    tidy = Launch(kernel.collapsed, arguments, work.batch)
    # Two accesses may have differed only along an axis of size 1.
    return tidy if len(set(tidy.accesses)) == len(accesses) else rebuilt(tidy, stores)


def specialised(work: Launch) -> Launch:
    """A tidy launch in which the numbers are constants."""

    def constant(old: Node, _: object) -> Node | None:
        if not old.is_load or (slot := work.kernel.slots[old.detail]).memory or any(slot.strides):
            return None
        return nodes.constant(work.arguments[old.detail], slot.dtype)

    return rebuilt(work, rewritten(work.kernel.stores, constant))


def copy_of(source: View, target: View) -> Launch:
    """A tidy launch that copies elements."""
    return specialised(describe(identity, (source,), out=[target])[1])


def with_operand(work: Launch, slot: int, view: View) -> Launch:
    """`work` loading one of its plain numbers from `view`, which has the slot's dtype."""
    slots, arguments = list(work.kernel.slots), list(work.arguments)
    slots[slot], arguments[slot] = slots[slot]._replace(memory=True), view
    return Launch(replace(work.kernel, slots=tuple(slots)), arguments, work.batch)


def with_offset(work: Launch, slot: int, view: View) -> Launch:
    """`work` loading from `view` the offset at which one of its operands starts in its buffer."""
    kernel, operand = work.kernel, work.arguments[slot]
    slots, arguments, old = list(kernel.slots), [*work.arguments, view], kernel.slots[slot]
    sizes, strides = zip(*zip(kernel.shape, old.strides, strict=True), *old.table, (1, 0), strict=True)
    low, high = extent(sizes, strides)
    # One more table axis, along which each element is a place where the operand could start.
    places = operand.buffer.nbytes // operand.dtype.itemsize - (high - low) + 1
    slots[slot], arguments[slot] = old._replace(table=(*old.table, (places, 1))), operand.moved(operand.buffer, -low)
    index = index_nodes(argument(len(slots), view.dtype) + low)
    slots.append(Slot(True, view.dtype, (0,) * len(kernel.shape)))

    def indexed(node: Node, indices: tuple[Node, ...]) -> Node | None:
        return nodes.load(slot, node.dtype, (*indices, *index)) if node.is_load and node.detail == slot else None

    stores = tuple(
        store._replace(indices=(*store.indices, *index)) if store.slot == slot else store
        for store in rewritten(kernel.stores, indexed)
    )
    return Launch(replace(kernel, slots=tuple(slots), stores=stores), arguments, work.batch)


def reshaped(work: Launch, axes: Sequence[Axis]) -> Launch:
    """The same work over other axes."""
    return replace(work, kernel=work.kernel.reshaped(axes))


def split_axes(shape: Shape, strides: Shape, boundaries: Sequence[int]) -> list[Axis]:
    """The axes of `shape`, each split evenly wherever its `strides` pass one of the `boundaries`."""
    axes = []
    for number, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        for boundary in sorted(boundaries, reverse=True):
            factor = boundary // abs(stride) if stride and boundary % stride == 0 else 0
            if 1 < factor < size and size % factor == 0:
                axes.append(Axis(size // factor, number, factor))
                size = factor
        axes.append(Axis(size, number))
    return axes


def stored_value(kernel: Kernel, store: Store) -> Node:
    """What a later load of a store would give, 16-bit rounding included."""
    value, dtype = store.value, kernel.slots[store.slot].dtype
    return value if value.is_load and kernel.slots[value.detail].dtype == dtype else nodes.cast(value, dtype)


def is_sound(fused: Launch, writer: Launch, buffers: Sequence[Buffer]) -> bool:
    """Whether a fused launch is small enough, and has no race in those `buffers` that its part `writer` wrote."""
    small = len(fused.kernel.nodes) <= MOST_NODES and len(fused.arguments) <= MOST_OPERANDS
    return small and not any(_races(fused, view.buffer, writer) for view in writer.outputs if view.buffer in buffers)


def _races(work: Launch, buffer: Buffer, writer: Launch) -> bool:
    """Whether one thread could write a place in `buffer` while another still needs its old value."""
    kernel, accesses = work.kernel, work.accesses
    stores = [store for store in kernel.stores if accesses[store.slot].buffer is buffer]
    loads = [load for load in kernel.loads if accesses[load.detail].buffer is buffer]
    meetings = [
        (load, one) for load in loads for one in stores if not _apart(accesses[load.detail], accesses[one.slot])
    ]
    if any((load.detail, load.args) != (store.slot, store.indices) for load, store in meetings):
        return True
    # Indices may repeat. Only a kernel that itself updates in place, as a sparse step does, knows that they do not.
    if any(store.indices for _, store in meetings) and not any(view.buffer is buffer for view in writer.inputs):
        return True
    if (
        not loads
        or not stores
        or not kernel.inner
        or any(kernel.slots[stores[0].slot].strides[a] for a in kernel.inner)
    ):
        return False
    # All threads of a reduction load an outer element, and one of them stores it.
    reductions = [node for loop in kernel.passes.reductions for node in loop]
    return not set(loads).isdisjoint(nodes.walk([*roots_of(kernel.passes.inner_stores), *reductions]))


def _apart(first: Access, second: Access) -> bool:
    """Whether two accesses to a buffer each stay at one element, and not at the same one."""
    return first.slot == second.slot and not any((*first.slot.strides, *first.slot.table)) and first != second
