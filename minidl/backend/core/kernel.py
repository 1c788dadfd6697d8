"""A generated kernel, as a value: outer axes, inner axes, and one graph of loads, reductions and stores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from minidl.backend.core import nodes
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import View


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

    slot: Any
    value: Node
    indices: tuple[Node, ...] = ()
    condition: Node | None = None
    flag: bool = False

    @property
    def roots(self) -> tuple[Node, ...]:
        """The nodes that this store needs."""
        return (self.value, *self.indices, *([self.condition] if self.condition else []))

    def rewritten(self, replaced: dict[Node, Node], slot: Any) -> Store:
        """This store with its nodes replaced, going to `slot`."""
        indices = tuple(replaced[index] for index in self.indices)
        return Store(slot, replaced[self.value], indices, self.condition and replaced[self.condition], self.flag)


def roots_of(stores: Iterable[Store]) -> list[Node]:
    """The nodes that `stores` need."""
    return [root for store in stores for root in store.roots]


@dataclass(frozen=True, eq=False)
class Routine:
    """All of a kernel but its arguments. Reductions run over the `inner` axes.

    An element's loads all happen before its stores. Devices keep what they derive from a routine in `cache`.
    """

    name: str
    shape: Shape
    inner: Shape
    slots: tuple[Slot, ...]
    stores: tuple[Store, ...]
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, arguments first."""
        return nodes.walk(roots_of(self.stores))

    @cached_property
    def written(self) -> Shape:
        """The slots that are stored to."""
        return tuple(dict.fromkeys(store.slot for store in self.stores))

    @cached_property
    def outer_size(self) -> int:
        """How many independent elements, rows or windows there are."""
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.inner)

    @cached_property
    def inner_size(self) -> int:
        """How many elements each reduction takes."""
        return math.prod(self.shape[axis] for axis in self.inner)

    def varying(self, axes: Iterable[int]) -> set[Node]:
        """The nodes whose value changes along any of `axes`."""
        axes = tuple(axes)
        moving = [any(slot.strides[axis] for axis in axes) for slot in self.slots]
        reduced = all(axis in self.inner for axis in axes)
        found: set[Node] = set()
        for node in self.nodes:
            if node.op == "reduce" and reduced:
                continue
            if (node.op == "load" and moving[node.detail]) or any(arg in found for arg in node.args):
                found.add(node)
        return found

    @cached_property
    def collapsed(self) -> Routine:
        """The same work on the fewest axes, slowest in memory first."""
        stored = [self.slots[slot].strides for slot in self.written]
        loaded = [slot.strides for slot in self.slots if slot.memory]
        groups = collapse(self.shape, self.inner, [slot.strides for slot in self.slots], stored + loaded)
        return Routine(
            self.name,
            tuple(math.prod(self.shape[axis] for axis in group) for group in groups),
            tuple(number for number, group in enumerate(groups) if group[0] in self.inner),
            tuple(slot._replace(strides=tuple(slot.strides[group[-1]] for group in groups)) for slot in self.slots),
            self.stores,
        )


def collapse(shape: Shape, inner: Shape, strides: Sequence[Shape], leaders: Sequence[Shape]) -> list[list[int]]:
    """Group the axes that every operand walks as one. The order is that in memory of the largest of `leaders`."""
    ranked = sorted(leaders, key=lambda own: -footprint(shape, own))
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if ranked:
        axes.sort(key=lambda axis: -abs(ranked[0][axis]) or -math.inf)
    groups: list[list[int]] = []
    for axis in axes:
        last = groups[-1][-1] if groups else None
        if (
            last is not None
            and (last in inner) == (axis in inner)
            and all(own[last] == own[axis] * shape[axis] for own in strides)
            and shape[axis]
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def footprint(shape: Shape, strides: Shape) -> int:
    """How many elements an operand with these strides visits."""
    return math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)


class Kernel(NamedTuple):
    """A routine with an argument for each slot: a view for memory, else a number."""

    routine: Routine
    arguments: Sequence[Any]

    @property
    def name(self) -> str:
        """What a profile calls this kernel."""
        return self.routine.name

    @property
    def outputs(self) -> list[View]:
        """The views that this kernel writes."""
        return [self.arguments[slot] for slot in self.routine.written]
