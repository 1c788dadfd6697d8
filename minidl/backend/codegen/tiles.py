"""The statements of a thread that takes a tile of elements, whose points share whatever they have in common.

Neighbouring windows overlap. Once their indices are written as sums of multiples of the tile's corner, equal indices
are equal values, and so each element is loaded once and kept in a register.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.backend.codegen.loops import Access, For, If, Once, Value, constant
from minidl.backend.codegen.schedule import Schedule, index_slots, is_vectorised
from minidl.backend.codegen.statements import Point, Writer
from minidl.backend.core import dtypes, nodes
from minidl.backend.core.kernel import Kernel
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import PRIMITIVES

_Sum = dict[Value | None, int]  # A factor for each variable, and under None the constant.


def sharing_order(kernel: Kernel, tile: Shape) -> list[tuple[int, int]]:
    """A tile's points, as numbers among its outer and inner ones. Those that read one element follow each other."""
    moves = [kernel.slots[number].strides for number in index_slots(kernel)]

    def reaches(inner: bool) -> list[list[int]]:
        steps = (range(size if (axis in kernel.inner) == inner else 1) for axis, size in enumerate(tile))
        return [[sum(map(int.__mul__, step, move)) for move in moves] for step in itertools.product(*steps)]

    outer, inner = reaches(False), reaches(True)
    pairs = itertools.product(range(len(outer)), range(len(inner)))
    return sorted(pairs, key=lambda pair: [a + b for a, b in zip(outer[pair[0]], inner[pair[1]])])


class TileWriter(Writer):
    """Never computes a value twice, and writes its statements in the order in which they are asked for."""

    def __init__(
        self, kernel: Kernel, aligned: Sequence[bool], numbers: Mapping[int, float], static: bool, schedule: Schedule
    ) -> None:
        super().__init__(kernel, aligned, numbers, static)
        self.fixed = index_slots(kernel)
        self._neighbours = (1,) * len(schedule.tile) if schedule.spaced else schedule.tile
        self._known: dict[Any, Value] = {}  # What is in scope, by its expression or by its node and what decides that.
        self._sums: dict[Value, _Sum] = {}
        self._walks: dict[tuple[Node, ...], list[Node]] = {}
        self._axes = [[axis for axis, stride in enumerate(slot.strides) if stride] for slot in kernel.slots]

    @contextmanager
    def inside(self, statement: If | For | Once) -> Iterator[None]:
        known = dict(self._known)
        with super().inside(statement):
            yield
        self._known = known

    def evaluate(self, point: Point, roots: Iterable[Node]) -> None:
        roots, values = tuple(roots), point.values
        if roots not in self._walks:
            walked = nodes.walk(roots, enter=lambda node: node.op != "reduce")
            self._walks[roots] = [node for node in walked if node.op != "reduce"]
        for node in self._walks[roots]:
            if node not in values:
                place = [point.coordinates[axis] for axis in self._axes[node.detail]] if node.is_load else []
                key = (node, point.lanes, *place, *[values.get(arg) or point.states[arg].name for arg in node.args])
                values[node] = self._known.get(key) or self.let("t", self._value(point, node))
                self._known[key] = values[node]

    def let(self, name: str, value: Value) -> Value:
        if (variable := self._known.get(value)) is None:
            variable = self._known[value] = self._new(name, value)
        return variable

    def _new(self, name: str, value: Value) -> Value:
        terms = self._sum(value)
        if value in terms:
            args = value.args if value.op == "vector" else tuple([self.let("t", arg) for arg in value.args])
            value = _folded(Value(value.op, args, *value[2:]))
        else:
            value = self._spelled(terms, value.dtype)
        if value not in self._known:
            self._known[value] = variable = super().let(name, value)
            self._sums[variable] = (
                terms if value.op in ("add", "multiply") and None in terms else {variable: 1, None: 0}
            )
        return self._known[value]

    def _sum(self, value: Value) -> _Sum:
        """An index as a sum. Any other value is its own only term."""
        if value.dtype not in (dtypes.int32, dtypes.int64):
            return {value: 1}
        if value.op == "constant":
            return {None: value.detail}
        if value.op == "variable":
            return self._sums.get(value, {value: 1})
        if value.op == "cast" and value.args[0].dtype == dtypes.int64:
            return {term and term.to(value.dtype): factor for term, factor in self._sum(value.args[0]).items()}
        if value.op not in ("add", "subtract", "multiply", "floor_divide", "remainder"):
            return {value: 1}
        first, second = (self._sum(self.let("t", arg) if arg in self._sum(arg) else arg) for arg in value.args)
        total, number = Counter(first), second[None] if second.keys() == {None} else 0
        if value.op in ("add", "subtract"):
            (total.update if value.op == "add" else total.subtract)(second)
            return {None: 0} | total
        if value.op == "multiply" and number and all(abs(factor * number) < 2**31 for factor in first.values()):
            return {None: 0} | {term: factor * number for term, factor in first.items()}
        if value.op != "multiply" and number > 0 and not any(first[term] % number for term in first if term):
            whole = {None: 0} | {term: factor // number for term, factor in first.items()}
            return whole if value.op == "floor_divide" else {None: total[None] % number}
        return {value: 1}

    def _spelled(self, terms: _Sum, dtype: dtypes.DType) -> Value:
        """A variable plus a constant, which costs nothing in an address."""
        moving = constant(0, dtype)
        for term, factor in terms.items():
            if term and factor:
                moving += term * factor
        if moving not in self._known:
            self._known[moving] = variable = super().let("t", moving)
            self._sums[variable] = terms | {None: 0}
        return self._known[moving] + terms.get(None, 0)

    def _access(self, point: Point, number: int, indices: Sequence[Node], *conditions: Value | None) -> Access:
        access = super()._access(point, number, indices, *conditions)
        offset = self._spelled(self._sum(access.offset), self.index) if access.offset.lanes == 1 else access.offset
        return access._replace(offset=offset, guard=access.guard and self.let("inside", access.guard))

    def _value(self, point: Point, node: Node) -> Value:
        """An operand that lies along a tiled axis is loaded in vectors along that, and so is turned in registers."""
        slot = self.kernel.slots[node.detail] if node.is_load and not node.args else None
        if slot is None or 1 not in slot.strides[:-1] or not slot.strides[-1]:
            return super()._value(point, node)
        axis, last = slot.strides.index(1), len(slot.strides) - 1
        size = self._neighbours[axis]
        whole = size.bit_count() == 1 and self.kernel.shape[axis] % size == 0
        if not whole or not is_vectorised(slot, self.aligned[node.detail], size, axis):
            return super()._value(point, node)
        step, picked = self._sum(point.coordinates[axis])[None] % size, []
        for lane in range(point.lanes):
            corner = {axis: point.coordinates[axis] - step, last: point.coordinates[last] + lane}
            access = self._access(point.moved(corner, 1), node.detail, (), *self.within(point, self._axes[node.detail]))
            vector = self.let("t", Value("load", (), node.dtype, access._replace(vector=True), size))
            picked.append(Value("pick", (vector,), node.dtype, step))
        return Value("vector", tuple(picked), node.dtype, None, point.lanes) if point.lanes > 1 else picked[0]


def _folded(value: Value) -> Value:
    """Settles the conditions that a tile's constant offsets decide."""
    known = [arg.op == "constant" for arg in value.args]
    if value.op == "where" and known[0]:
        return value.args[1 if value.args[0].detail else 2]
    if value.dtype == dtypes.bool_ and value.op in PRIMITIVES and all(known):
        return constant(bool(PRIMITIVES[value.op].numpy(*(np.array(arg.detail) for arg in value.args))), value.dtype)
    return value
