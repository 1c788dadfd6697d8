"""A generated kernel, as a value: outer axes, inner axes, and one graph of loads, reductions and stores."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from minidl.backend.core import nodes
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import Buffer, View


class Slot(NamedTuple):
    """How a kernel walks one operand.

    The place of an element is the sum of coordinate * stride over the kernel's axes, and of index * stride over the
    `table` axes, which are (size, stride) pairs that the formula indexes. A slot in `memory` reads or writes there.
    Any other slot's value is its argument plus that place: with no strides a plain number, else a position.
    """

    memory: bool
    dtype: DType
    strides: Shape
    table: tuple[tuple[int, int], ...] = ()


class Store(NamedTuple):
    """`value` goes to a slot, at `indices` of its table axes, if `condition` holds. For `flag` see `Write`."""

    slot: int
    value: Node
    indices: tuple[Node, ...] = ()
    condition: Node | None = None
    flag: bool = False

    @property
    def roots(self) -> tuple[Node, ...]:
        """The nodes that this store needs."""
        return (self.value, *self.indices, *([self.condition] if self.condition else []))


def roots_of(stores: Iterable[Store]) -> list[Node]:
    """The nodes that `stores` need."""
    return [root for store in stores for root in store.roots]


def rewritten(stores: Sequence[Store], rule: nodes.Rule) -> tuple[Store, ...]:
    """`stores` after `nodes.rewrite`."""
    new = nodes.rewrite(roots_of(stores), rule).__getitem__
    return tuple(
        Store(slot, new(value), tuple(map(new, indices)), condition and new(condition), flag)
        for slot, value, indices, condition, flag in stores
    )


def renumbered(stores: Sequence[Store], operands: Sequence[Any]) -> tuple[tuple[Store, ...], list[Any]]:
    """`stores` with their slots numbered in order of use, and the operands of those. Equal operands share a slot."""
    numbers: dict[Any, int] = {}

    def number(slot: int) -> int:
        return numbers.setdefault(operands[slot], len(numbers))

    stores = rewritten(
        stores, lambda old, args: nodes.load(number(old.detail), old.dtype, args) if old.is_load else None
    )
    return tuple(store._replace(slot=number(store.slot)) for store in stores), list(numbers)


class Axis(NamedTuple):
    """An axis of a reshaped kernel: a step along it is `factor` steps along the old axis `source`, if there is one."""

    size: int
    source: int | None
    factor: int = 1

    def stride(self, strides: Shape) -> int:
        """The stride along this axis of an operand that had `strides`."""
        return 0 if self.source is None else strides[self.source] * self.factor


class Passes(NamedTuple):
    """The loops over the inner axes: the reductions of each, and which stores are made inside the last."""

    reductions: list[list[Node]]
    inner_stores: list[Store]
    outer_stores: list[Store]

    @property
    def stages(self) -> int:
        """How many of the loops reduce."""
        return sum(map(bool, self.reductions))


@dataclass(frozen=True, eq=False, init=False)
class Kernel:
    """Work on numbered operands, made from the formulas `names`. Equal kernels are one object, as equal nodes are.

    Reductions run over the `inner` axes. An element's loads all happen before its stores.
    """

    names: tuple[str, ...]
    shape: Shape
    inner: Shape
    slots: tuple[Slot, ...]
    stores: tuple[Store, ...] = field(repr=False)  # The rest prints the same in every process.

    def __new__(
        cls, names: Iterable[str], shape: Shape, inner: Shape, slots: tuple[Slot, ...], stores: tuple[Store, ...]
    ) -> Kernel:
        kernel = super().__new__(cls)
        vars(kernel).update(names=tuple(dict.fromkeys(names)), shape=shape, inner=inner, slots=slots, stores=stores)
        return nodes.interned(tuple(vars(kernel).values()), kernel)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Where devices keep what they derive from this kernel."""
        return {}

    @property
    def name(self) -> str:
        """What a profile calls this kernel."""
        return " ".join(self.names)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, arguments first."""
        return nodes.walk(roots_of(self.stores))

    @cached_property
    def digest(self) -> str:
        """A hash of all of it, which is the same in every process."""
        place = {node: number for number, node in enumerate(self.nodes)}.get
        graph = [(node.op, node.dtype.str, node.detail, *map(place, node.args)) for node in self.nodes]
        stores = [(one.slot, one.flag, len(one.indices), *map(place, one.roots)) for one in self.stores]
        return hashlib.sha256(repr((self, graph, stores)).encode()).hexdigest()[:32]

    @cached_property
    def loads(self) -> list[Node]:
        """The loads from memory."""
        return [node for node in self.nodes if node.is_load and self.slots[node.detail].memory]

    @cached_property
    def in_memory(self) -> Shape:
        """The slots whose arguments are views."""
        return tuple(number for number, slot in enumerate(self.slots) if slot.memory)

    @cached_property
    def written(self) -> Shape:
        """The slots that are stored to."""
        return tuple(dict.fromkeys(store.slot for store in self.stores))

    @cached_property
    def reduces(self) -> bool:
        """Whether it holds a reduction."""
        return any(node.op == "reduce" for node in self.nodes)

    @cached_property
    def outer_size(self) -> int:
        """How many independent elements, rows or windows there are."""
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.inner)

    @cached_property
    def inner_size(self) -> int:
        """How many elements each reduction takes."""
        return math.prod(self.shape[axis] for axis in self.inner)

    @property
    def size(self) -> int:
        """How many elements it visits."""
        return self.outer_size * self.inner_size

    def bytes_of(self, number: int) -> int:
        """About how many bytes of memory a slot touches."""
        slot = self.slots[number]
        elements = footprint(self.shape, slot.strides) * math.prod(size for size, _ in slot.table)
        return min(elements, self.size) * slot.dtype.itemsize

    def varying(self, axes: Iterable[int]) -> set[Node]:
        """The nodes whose value changes along any of `axes`."""
        axes = tuple(axes)
        moving = [any(slot.strides[axis] for axis in axes) for slot in self.slots]
        reduced = all(axis in self.inner for axis in axes)
        found: set[Node] = set()
        for node in self.nodes:
            if node.op == "reduce" and reduced:
                continue
            if (node.is_load and moving[node.detail]) or any(arg in found for arg in node.args):
                found.add(node)
        return found

    @cached_property
    def passes(self) -> Passes:
        """The order of the reductions. Inner stores wait for the last loop, since an earlier one would spoil a load."""
        depth: dict[Node, int] = {}
        for node in self.nodes:
            depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "part")
        inner = [store for store in self.stores if any(self.slots[store.slot].strides[axis] for axis in self.inner)]
        varying = self.varying(self.inner)
        inner += [store for store in self.stores if store not in inner and varying.intersection(store.roots)]
        reductions = [node for node in self.nodes if node.op == "reduce"]
        count = max((depth[node] + 1 for node in (*reductions, *roots_of(inner))), default=0)
        loops = [[node for node in reductions if depth[node] == stage] for stage in range(count)]
        return Passes(loops, inner, [store for store in self.stores if store not in inner])

    def reshaped(self, axes: Sequence[Axis]) -> Kernel:
        """The same work, on the same arguments, over other axes."""
        slots = tuple(slot._replace(strides=tuple(axis.stride(slot.strides) for axis in axes)) for slot in self.slots)
        inner = tuple(number for number, axis in enumerate(axes) if axis.source in self.inner)
        return replace(self, shape=tuple(axis.size for axis in axes), inner=inner, slots=slots)

    @cached_property
    def collapsed(self) -> Kernel:
        """The same work on the fewest axes, in the order in which the largest operand lies in memory."""
        arrays = [*(self.slots[number] for number in self.written), *(slot for slot in self.slots if slot.memory)]
        order = [axis for axis, size in enumerate(self.shape) if size != 1]
        if arrays:
            leader = max(arrays, key=lambda slot: footprint(self.shape, slot.strides))
            order.sort(key=lambda axis: -abs(leader.strides[axis]) or -math.inf)
        axes: list[Axis] = []
        for last, axis in zip([None, *order], order):
            size = self.shape[axis]
            alike = last is not None and size and (last in self.inner) == (axis in self.inner)
            if alike and all(axes[-1].stride(slot.strides) == slot.strides[axis] * size for slot in self.slots):
                size *= axes.pop().size
            axes.append(Axis(size, axis))
        return self.reshaped(axes)


def footprint(shape: Shape, strides: Shape) -> int:
    """How many elements an operand with these strides visits."""
    return math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)


class Access(NamedTuple):
    """A slot, and where its argument starts. With no buffer, `offset` is the slot's number."""

    buffer: Buffer | None
    offset: int
    slot: Slot


@dataclass(eq=False)
class Launch:
    """A kernel with an argument for each slot: a view for memory, of which only the start counts, else a number.

    In a trace, launches with the same `batch` were made together.
    """

    kernel: Kernel
    arguments: Sequence[Any]
    batch: int | None = None
    pure: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return self.kernel.name

    @property
    def inputs(self) -> list[View]:
        """The views that it reads."""
        return [self.arguments[load.detail] for load in self.kernel.loads]

    @property
    def outputs(self) -> list[View]:
        """The views that it writes."""
        return [self.arguments[slot] for slot in self.kernel.written]

    def view_of(self, number: int) -> View:
        """All that a slot in memory reaches."""
        slot = self.kernel.slots[number]
        axes = [axis for axis in (*zip(self.kernel.shape, slot.strides, strict=True), *slot.table) if axis[1]]
        return self.arguments[number].restride(tuple(size for size, _ in axes), tuple(stride for _, stride in axes))

    @cached_property
    def accesses(self) -> list[Access]:
        """One for each slot."""
        return [
            Access(value.buffer, value.offset, slot) if slot.memory else Access(None, value, slot)
            for slot, value in zip(self.kernel.slots, self.arguments, strict=True)
        ]
