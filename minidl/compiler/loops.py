"""A kernel in the form that passes rewrite: each load names its own buffer and strides, so fusion is substitution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from minidl.backend.core import layout, nodes
from minidl.backend.core.dtypes import DType
from minidl.backend.core.kernel import Kernel, Routine, Slot, Store, collapse, footprint, roots_of
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import Buffer, View

MOST_NODES, MOST_OPERANDS = 400, 40  # Fusion stops here, before compile time or registers suffer.


class Access(NamedTuple):
    """A `Slot` together with its argument. With no buffer it is a position."""

    buffer: Buffer | None
    dtype: DType
    offset: int
    strides: Shape
    table: tuple[tuple[int, int], ...] = ()


class Axis(NamedTuple):
    """An axis of a reshaped loop: a step along it is `factor` strides along the old axis `source`, if there is one."""

    size: int
    source: int | None
    factor: int = 1


@dataclass(frozen=True, eq=False)
class Loop:
    """A generated kernel. A load's `detail` and a store's `slot` are accesses. `batch` marks a shared launch."""

    names: tuple[str, ...]
    shape: Shape
    inner: Shape
    stores: tuple[Store, ...]
    batch: int | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, arguments first."""
        return nodes.walk(roots_of(self.stores))

    @cached_property
    def loads(self) -> list[Node]:
        """The loads from memory."""
        return [node for node in self.nodes if node.op == "load" and node.detail.buffer is not None]

    @cached_property
    def accesses(self) -> list[Access]:
        """Every distinct access, those that store first."""
        loaded = (node.detail for node in self.nodes if node.op == "load")
        return list(dict.fromkeys([*(store.slot for store in self.stores), *loaded]))

    @cached_property
    def reduces(self) -> bool:
        """Whether it holds a reduction."""
        return any(node.op == "reduce" for node in self.nodes)

    @property
    def size(self) -> int:
        """How many elements it visits."""
        return math.prod(self.shape)

    @property
    def is_small_enough(self) -> bool:
        """Whether fusion may go this far."""
        return len(self.nodes) <= MOST_NODES and len(self.accesses) <= MOST_OPERANDS

    def bytes_of(self, access: Access) -> int:
        """About how many bytes of memory an access touches."""
        elements = footprint(self.shape, access.strides) * math.prod(size for size, _ in access.table)
        return min(elements, self.size) * access.dtype.itemsize

    def overwrites(self, store: Store) -> bool:
        """Whether a store replaces all of its buffer."""
        access = store.slot
        own = tuple(size if stride else 1 for size, stride in zip(self.shape, access.strides, strict=True))
        whole = math.prod(own) * access.dtype.itemsize == access.buffer.nbytes
        return whole and not store.condition and not store.indices and layout.is_dense(own, access.strides)

    def rewritten(self, rule: Callable[[Node, tuple[Node, ...]], Node | None], **changes: Any) -> Loop:
        """This loop after `nodes.rewrite`."""
        replaced = nodes.rewrite(roots_of(self.stores), rule)
        return replace(self, stores=tuple(store.rewritten(replaced, store.slot) for store in self.stores), **changes)

    def mapped(self, loaded: Callable[[Access], Access], stored: Callable[[Access], Access], **changes: Any) -> Loop:
        """This loop with its accesses replaced."""
        moved = replace(self, stores=tuple(store._replace(slot=stored(store.slot)) for store in self.stores))
        return moved.rewritten(
            lambda old, args: nodes.node("load", args, old.dtype, loaded(old.detail)) if old.op == "load" else None,
            **changes,
        )

    def reshaped(self, axes: Sequence[Axis]) -> Loop:
        """The same work over other axes."""

        def follow(access: Access) -> Access:
            return access._replace(strides=restrided(access.strides, axes))

        inner = tuple(number for number, axis in enumerate(axes) if axis.source in self.inner)
        return self.mapped(follow, follow, shape=tuple(axis.size for axis in axes), inner=inner)

    def tidied(self) -> Loop:
        """The same work on the fewest axes, and with no inner ones unless it needs them."""
        shape, inner = self.shape, self.inner
        if not self.reduces:
            used = [any(access.strides[axis] for access in self.accesses) for axis in range(len(shape))]
            shape = tuple(size if needed else 1 for size, needed in zip(shape, used, strict=True))
            if all(store.flag or footprint(shape, store.slot.strides) == math.prod(shape) for store in self.stores):
                inner = ()
        strides = [access.strides for access in self.accesses]
        groups = collapse(shape, inner, strides, [access.strides for access in self.accesses if access.buffer])
        axes = [Axis(math.prod(shape[axis] for axis in group), group[-1]) for group in groups]
        if inner == self.inner and axes == [Axis(size, axis) for axis, size in enumerate(self.shape)]:
            return self
        return replace(self, inner=inner).reshaped(axes)

    def races(self, buffer: Buffer | None, writer: Loop) -> bool:
        """Whether one thread could write a place in `buffer` while another still needs its old value.

        `writer` is the loop, now a part of this one, that made those stores.
        """
        stores = [store for store in self.stores if store.slot.buffer is buffer]
        loads = [load for load in self.loads if load.detail.buffer is buffer]
        meetings = [(load, store) for load in loads for store in stores if not _apart(load.detail, store.slot)]
        if any((load.detail, load.args) != (store.slot, store.indices) for load, store in meetings):
            return True
        # Indices may repeat. Only a kernel that itself updates in place, as a sparse step does, knows that they do not.
        distinct = any(load.detail.buffer is buffer for load in writer.loads)
        if not distinct and any(store.indices for _, store in meetings):
            return True
        if not loads or not stores or not self.inner or any(stores[0].slot.strides[axis] for axis in self.inner):
            return False
        # All threads of a reduction load an outer element, and one of them stores it.
        inside = [store for store in self.stores if any(store.slot.strides[axis] for axis in self.inner)]
        early = nodes.loads([*roots_of(inside), *(node for node in self.nodes if node.op == "reduce")])
        return any(load in early for load in loads)

    def kernel(self) -> Kernel:
        """The kernel that a device runs."""
        slots = {access: number for number, access in enumerate(self.accesses)}
        numbered: Any = slots.__getitem__
        routine = Routine(
            " ".join(dict.fromkeys(self.names)),
            self.shape,
            self.inner,
            tuple(Slot(one.buffer is not None, one.dtype, one.strides, one.table) for one in slots),
            self.mapped(numbered, numbered).stores,
        )
        views = [View(one.buffer, one.dtype, (), (), one.offset) if one.buffer else one.offset for one in slots]
        return Kernel(routine, views)


def _apart(first: Access, second: Access) -> bool:
    """Whether two accesses to a buffer each stay at one element, and not at the same one."""
    still = not any((*first.strides, *first.table, *second.strides, *second.table))
    return still and first.dtype == second.dtype and first.offset != second.offset


def loop_of(kernel: Kernel, batch: int | None = None) -> Loop:
    """The loop for a kernel. Its numbers become constants."""
    routine = kernel.routine
    accesses = [
        Access(value.buffer if slot.memory else None, slot.dtype, value.offset if slot.memory else value, *slot[2:])
        for slot, value in zip(routine.slots, kernel.arguments, strict=True)
    ]

    def bind(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old.op != "load":
            return None
        access = accesses[old.detail]
        if access.buffer is None and not any(access.strides):
            return nodes.constant(access.offset, access.dtype)
        return nodes.node("load", args, old.dtype, access)

    stores = tuple(store._replace(slot=accesses[store.slot]) for store in routine.stores)
    return Loop((routine.name,), routine.shape, routine.inner, stores, batch).rewritten(bind).tidied()


def restrided(strides: Shape, axes: Sequence[Axis]) -> Shape:
    """Strides along `axes`."""
    return tuple(0 if axis.source is None else strides[axis.source] * axis.factor for axis in axes)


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


def stored_value(store: Store) -> Node:
    """What a later load of a store would give, 16-bit rounding included."""
    value, dtype = store.value, store.slot.dtype
    return value if value.op == "load" and value.detail.dtype == dtype else nodes.cast(value, dtype)
