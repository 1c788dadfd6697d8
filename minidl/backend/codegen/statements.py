"""Writes the statements that evaluate a kernel's nodes and make its stores, at one vector of elements at a time."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from minidl.backend.codegen.loops import (
    UINT32,
    UINT64,
    Access,
    For,
    If,
    Let,
    Once,
    Put,
    Reduce,
    State,
    Statement,
    Value,
    constant,
)
from minidl.backend.codegen.schedule import is_vectorised
from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.kernel import Kernel, Slot, Store, roots_of
from minidl.backend.core.nodes import Node


class Point(NamedTuple):
    """`lanes` neighbours along the last axis, from the `coordinates` on, and what is known there so far."""

    lanes: int
    coordinates: dict[int, Value]
    values: dict[Node, Value]
    states: dict[Node, State]

    def moved(self, coordinates: Mapping[int, Value], lanes: int | None = None) -> Point:
        """A point with further coordinates. What is found there stays there."""
        return Point(lanes or self.lanes, {**self.coordinates, **coordinates}, dict(self.values), dict(self.states))

    def lacks(self, node: Node) -> bool:
        """Whether `node` is yet to be evaluated."""
        return node not in self.values and node not in self.states


def every(conditions: Iterable[Value | None]) -> Value | None:
    """The conjunction of the conditions that there are."""
    present = [condition for condition in conditions if condition]
    return functools.reduce(operator.and_, present) if present else None


class Writer:
    """Fills a `body`. `numbers` are the slots' arguments that are constants. Unless `static`, sizes are variables."""

    def __init__(self, kernel: Kernel, aligned: Sequence[bool], numbers: Mapping[int, float], static: bool) -> None:
        self.kernel, self.aligned, self.numbers, self.static = kernel, aligned, numbers, static
        self.body: list[Statement] = []
        self.sizes: dict[Value, int] = {}
        self.last_use: set[int] = set()  # The slots whose elements are now being read for the last time.
        self.fixed: Sequence[int] = ()  # The slots whose strides are constants in any case.
        # For a coordinate that may pass its axis's end, the condition that it does not.
        self.limits: dict[tuple[int, Value], Value] = {}
        self.index = dtypes.int64 if _reach(kernel) >= 2**30 else dtypes.int32
        self.count: dtypes.DType = UINT64 if self.index == dtypes.int64 else UINT32
        self._names: Counter[str] = Counter()

    @contextmanager
    def inside(self, statement: If | For | Once) -> Iterator[None]:
        """Add a statement, and fill its body."""
        if isinstance(statement, If) and statement.condition is None:
            yield
            return
        self.body.append(statement)
        outside, self.body = self.body, statement.body
        yield
        self.body = outside

    def variable(self, name: str, dtype: dtypes.DType, lanes: int = 1) -> Value:
        """A variable that no other shares."""
        self._names[name] += 1
        return Value("variable", (), dtype, name if self._names[name] == 1 else f"{name}_{self._names[name]}", lanes)

    def let(self, name: str, value: Value) -> Value:
        """A variable that holds `value`, unless that is as simple already."""
        if value.op in ("constant", "variable"):
            return value
        self.body.append(Let(variable := self.variable(name, value.dtype, value.lanes), value))
        return variable

    def size(self, name: str, size: int) -> Value:
        """A size or stride: a constant, or a variable called `name` that the caller sets."""
        if self.static:
            return constant(size, self.index)
        self.sizes[variable := Value("variable", (), self.index, name)] = size
        return variable

    def evaluate(self, point: Point, roots: Iterable[Node]) -> None:
        """Put `roots` among the point's values: first what all lanes share, with the vector loads, then the rest."""
        needed = [node for node in nodes.walk(roots, enter=point.lacks) if point.lacks(node)]
        lane_by_lane = []
        # Loads first: the compiler moves none ahead of a branch, and logarithms and divisions hold branches.
        for node in sorted(needed, key=lambda found: bool(found.args)):
            value = self._value(point, node)
            point.values[node] = self.let("t", value)
            is_new = point.values[node] is not value
            if is_new and value.lanes > 1 and not (node.is_load and value.op == "load" and value.detail.vector):
                lane_by_lane.append(self.body.pop())
        self.body += lane_by_lane

    def load_vectors(self, point: Point, roots: Iterable[Node]) -> None:
        """Evaluate no more than the plain loads that `roots` need, of vectors or of an element or two."""
        loads = [node for node in nodes.walk(roots, enter=point.lacks) if node.is_load and not node.args]
        self.evaluate(point, [node for node in loads if point.lanes <= 2 or self._is_vector(point, node.detail, ())])

    def accumulate(self, point: Point, reductions: Sequence[Node]) -> None:
        """Add the point's elements to its states."""
        self.evaluate(point, [arg for node in reductions for arg in node.args])
        inside = every(self.within(point, self.kernel.inner))
        for node in reductions:
            args = tuple(point.values[arg] for arg in node.args)
            if not (node.detail == "sum" and args[0] == constant(0, node.dtype)):
                step = Reduce("add", point.states[node], args, point.lanes)
                self.body.append(If(inside, [step]) if inside else step)

    def within(self, point: Point, axes: Iterable[int]) -> list[Value | None]:
        """The conditions that a point of a tile lies within `axes`."""
        return [self.limits.get((axis, point.coordinates[axis])) for axis in axes] if self.limits else []

    def store(self, point: Point, stores: Sequence[Store], allowed: Value | None = None) -> None:
        """Evaluate and make `stores`, in the threads for which `allowed` holds."""
        stores = [self._unrounded(store) for store in stores]
        self.evaluate(point, roots_of(stores))
        for store in stores:
            value, condition = point.values[store.value], point.values[store.condition] if store.condition else None
            access = self._access(
                point, store.slot, store.indices, allowed, condition, *self.within(point, point.coordinates)
            )
            lanes = max(one.lanes for one in (value, access.offset, access.guard) if one)
            self.body.append(Put(access, value, point.lanes if access.vector else lanes))

    def _unrounded(self, store: Store) -> Store:
        """Storing rounds anyway."""
        value, dtype = store.value, self.kernel.slots[store.slot].dtype
        if value.op == "cast" and value.detail == dtype and value.args[0].dtype == value.dtype:
            return store._replace(value=value.args[0])
        return store

    def _value(self, point: Point, node: Node) -> Value:
        if node.op == "part":
            state = point.states[node.args[0]]
            return Value("part", (), node.dtype, (state, node.detail), state.lanes)
        if not node.is_load:
            args = tuple(point.values[arg] for arg in node.args)
            return Value(node.op, args, node.dtype, node.detail, max((arg.lanes for arg in args), default=1))
        slot = self.kernel.slots[node.detail]
        inside = self.within(point, (axis for axis, stride in enumerate(slot.strides) if stride and slot.memory))
        access = self._access(point, node.detail, node.args, *inside)
        if slot.memory:
            lanes = max(access.offset.lanes, access.guard.lanes if access.guard else 1)
            return Value("load", (), node.dtype, access, point.lanes if access.vector else lanes)
        known = node.detail in self.numbers
        number = (
            constant(self.numbers[node.detail], node.dtype) if known else Value("number", (), node.dtype, node.detail)
        )
        return number + access.offset.to(node.dtype)

    def _is_vector(self, point: Point, slot: int, controls: Iterable[Value | None]) -> bool:
        shared = all(control.lanes == 1 for control in controls if control)
        return shared and is_vectorised(self.kernel.slots[slot], self.aligned[slot], point.lanes)

    def _access(self, point: Point, number: int, indices: Sequence[Node], *conditions: Value | None) -> Access:
        slot, last = self.kernel.slots[number], len(self.kernel.shape) - 1
        places = [point.values[index] for index in indices]
        vector = self._is_vector(point, number, [*places, *conditions])
        coordinates = point.coordinates | {last + 1 + axis: place.to(self.index) for axis, place in enumerate(places)}
        if point.lanes > 1 and not vector and slot.strides[last]:
            coordinates[last] += Value("lane", (), self.index, None, point.lanes)
        offset = constant(0, self.index)
        for axis, stride in enumerate((*slot.strides, *(stride for _, stride in slot.table))):
            if stride:
                fixed = stride == 1 or number in self.fixed
                offset += coordinates[axis] * (stride if fixed else self.size(f"stride{number}_{axis}", stride))
        guards = list(conditions)
        for axis, (place, (size, _)) in enumerate(zip(places, slot.table, strict=True)):
            unsigned = self.count if place.dtype.itemsize == 4 else UINT64  # So that a negative index is a huge one.
            guards.append(place.to(unsigned) < self.size(f"bound{number}_{axis}", size).to(unsigned))
        return Access(number, offset, every(guards), vector, number in self.last_use)


def _reach(kernel: Kernel) -> int:
    """The largest count or offset that the kernel meets."""

    def span(slot: Slot) -> int:
        sizes, strides = zip(*zip(kernel.shape, slot.strides), *slot.table, (1, 0))
        low, high = layout.extent(sizes, strides)
        return max(high - low, *sizes)

    return max(kernel.outer_size, kernel.inner_size, *map(span, kernel.slots))
