"""A kernel as the loop program of one task: a nest of loops over its block, with vectors along the last axis.

Sizes and strides are variables, so that one compilation serves nearly all shapes.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minidl.backend.codegen.loops import UINT64, For, If, Reduce, State, Value, apply, constant
from minidl.backend.codegen.statements import Point, Writer
from minidl.backend.core import layout, nodes
from minidl.backend.core.dtypes import int64
from minidl.backend.core.kernel import Kernel, roots_of
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import cost_of
from minidl.backend.llvm.reductions import STATE_WORDS
from minidl.backend.llvm.render import render

LANES = 16  # A cache line of float32 on any processor, which takes as many registers as it needs.
_SMALL_STRIDE = 4  # Up to this, a stride is a constant.
_WINDOW, _WINDOW_COST = 9, 400  # The most elements and instructions of inner axes that are written out.
_STRIP = 16  # How many rows share what is the same for a column.


class _Writer(Writer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, [True] * len(kernel.slots), {}, static=False)
        self.index, self.count = int64, UINT64
        self._strides: dict[tuple[str, int], Value] = {}

    def size(self, name: str, size: int) -> Value:
        """Slots that are laid out alike share their strides, and with them their offsets."""
        if not name.startswith("stride"):
            return super().size(name, size)
        key = name.partition("_")[2], size
        if key not in self._strides:
            self._strides[key] = constant(size, int64) if abs(size) <= _SMALL_STRIDE else super().size(name, size)
        return self._strides[key]

    def _is_vector(self, point: Point, slot: int, controls: Iterable[Value | None]) -> bool:
        """Nothing need be aligned, and conditions may differ among the lanes."""
        own = self.kernel.slots[slot]
        shared = all(one.lanes == 1 for one in controls if one and one.dtype.kind != "b")
        return own.memory and point.lanes > 1 and own.strides[-1] == 1 and shared


def saved_bytes(kernel: Kernel, parts: int) -> int:
    """What one reduction needs for the states of its parts."""
    return parts * kernel.outer_size * 8 * STATE_WORDS


def write_task(kernel: Kernel, counts: Shape, phase: int | None) -> tuple[str, list[int]]:
    """The source of a task, and the sizes that follow its other words. There are `counts` tasks along each axis.

    Where tasks share a reduction, phase p merges the parts of earlier passes and runs pass p, and one more phase makes
    the outer stores. Phase None does it all.
    """
    nest = _Nest(kernel, counts, phase)
    outer = [axis for axis in range(len(kernel.shape)) if axis not in kernel.inner]
    for point in nest.loops(Point(1, {}, {}, {}), outer, roots_of(kernel.stores)):
        nest.element(point)
    sizes = nest.writer.sizes
    return render(kernel, nest.writer.body, list(sizes), nest.width), list(sizes.values())


def _variable(name: str) -> Value:
    return Value("variable", (), int64, name)


class _Nest:
    def __init__(self, kernel: Kernel, counts: Shape, phase: int | None) -> None:
        self.kernel, self.counts, self.phase, self.writer = kernel, counts, phase, _Writer(kernel)
        self.last = len(kernel.shape) - 1
        self.width = min(1 << max(kernel.shape[-1] - 1, 0).bit_length(), LANES)
        self.rows = self.last in kernel.inner
        window = kernel.inner_size <= _WINDOW and kernel.inner_size * cost_of(kernel.nodes) <= _WINDOW_COST
        self.written_out = [axis for axis in kernel.inner if window and phase is None and axis != self.last]

    def loops(self, point: Point, axes: Sequence[int], roots: Sequence[Node]) -> Iterator[Point]:
        """Open the loops over `axes`, and give each point at which their body must be written."""
        if not axes:
            yield point
            return
        writer, axis = self.writer, axes[0]
        self._hoist(point, axes, roots)
        start, stop = _variable(f"start{axis}"), _variable(f"stop{axis}")
        if axis in self.written_out:
            for place in range(self.kernel.shape[axis]):
                yield from self.loops(point.moved({axis: constant(place, int64)}), axes[1:], roots)
        elif axis == self.last:
            yield from self._vectors(point)
        elif list(axes[1:]) == [self.last] and not self.rows and self._gains_from_strips(point, axis):
            top, row = writer.variable("top", int64), writer.variable(f"i{axis}", int64)
            with writer.inside(For(top, start, stop, _STRIP, None, [])):
                for column in self._vectors(point):
                    self._hoist(column, [axis], roots)
                    with writer.inside(For(row, top, apply("minimum", top + _STRIP, stop), 1, None, [])):
                        yield column.moved({axis: row})
        else:
            counter = writer.variable(f"i{axis}", int64)
            with writer.inside(For(counter, start, stop, 1, None, [])):
                yield from self.loops(point.moved({axis: counter}), axes[1:], roots)

    def _vectors(self, point: Point) -> Iterator[Point]:
        """Blocks start at multiples of the width, so only the last one can end in a shorter vector."""
        writer, last, width, size = self.writer, self.last, self.width, self.kernel.shape[-1]
        if size <= width:
            yield from [point.moved({last: constant(0, int64)}, size)] if size else []
            return
        stop, counter = _variable(f"stop{last}"), writer.variable(f"i{last}", int64)
        whole = writer.let("whole", apply("and", stop, -width)) if size % width else stop
        with writer.inside(For(counter, _variable(f"start{last}"), whole, width, None, [])):
            yield point.moved({last: counter}, width)
        if size % width:
            with writer.inside(If(whole < stop, [])):
                yield point.moved({last: whole}, size % width)

    def _gains_from_strips(self, point: Point, axis: int) -> bool:
        """Whether something lies along the rows' axis, or is costly and the same for all rows."""
        kernel = self.kernel
        if any(slot.memory and abs(slot.strides[axis]) == 1 and abs(slot.strides[-1]) > 1 for slot in kernel.slots):
            return True
        shared = kernel.varying([self.last]) - kernel.varying([axis]) - kernel.varying(kernel.inner)
        return cost_of(node for node in shared if not node.is_load) >= 6

    def _hoist(self, point: Point, axes: Sequence[int], roots: Sequence[Node]) -> None:
        """Evaluate what `roots` need that is the same along `axes` and waits for no reduction."""
        blocked, ready = self.kernel.varying([*axes, *(set(self.kernel.inner) - set(point.coordinates))]), []
        for node in filter(point.lacks, nodes.walk(roots, enter=point.lacks)):
            if node in blocked or node.op == "reduce" or blocked.intersection(node.args):
                blocked.add(node)
            else:
                ready.append(node)
        self.writer.evaluate(point, ready)

    def element(self, point: Point) -> None:
        """All the work for one vector of outer elements."""
        writer, passes = self.writer, self.kernel.passes
        for number, reductions in enumerate(passes.reductions[: None if self.phase is None else self.phase + 1]):
            states = [State(writer.variable("r", int64).detail, node, point.lanes) for node in reductions]
            if self.phase not in (None, number):
                point.states.update(zip(reductions, states))
                self._step("start", states, 0)
                part = writer.variable("part", int64)
                with writer.inside(For(part, constant(0, int64), writer.size("parts", self._parts), 1, None, [])):
                    self._step("gather", states, point.lanes, point, part)
                continue
            self._step("start", states, self.width if self.rows else point.lanes)
            stores = passes.inner_stores if number == len(passes.reductions) - 1 else []
            inputs = [arg for node in reductions for arg in node.args]
            for there in self.loops(point, self.kernel.inner, [*inputs, *roots_of(stores)]):
                writer.evaluate(there, inputs)
                for state in states:
                    args = tuple(there.values[arg] for arg in state.node.args)
                    writer.body.append(Reduce("add", state, args, there.lanes))
                writer.store(there, stores)
            self._step("settle", states, point.lanes)
            point.states.update(zip(reductions, states))
            if self.phase == number:
                numbers = {axis: _variable(f"number{axis}") for axis in self.kernel.inner}
                self._step("save", states, point.lanes, point, self._flat("part", numbers, self.counts))
                return
        writer.store(point, passes.outer_stores)

    @property
    def _parts(self) -> int:
        return math.prod(self.counts[axis] for axis in self.kernel.inner)

    def _flat(self, name: str, coordinates: dict[int, Value], sizes: Shape) -> Value:
        axes, flat = sorted(coordinates), constant(0, int64)
        for axis, stride in zip(axes, layout.dense_strides(tuple(sizes[axis] for axis in axes))):
            flat += coordinates[axis] * self.writer.size(f"{name}_step{axis}", stride)
        return flat

    def _step(self, action: Any, states: Iterable[State], lanes: int, *saved: Any) -> None:
        """The same step for several states. `saved` are the point and the part that have a place in the scratch."""
        writer, kernel = self.writer, self.kernel
        for state in states:
            place: tuple[Value, ...] = ()
            if saved:
                (point, part), number = saved, [*itertools.chain(*kernel.passes.reductions)].index(state.node)
                start = writer.size(f"partials{number}", number * saved_bytes(kernel, self._parts))
                element = self._flat("element", point.coordinates, kernel.shape)
                place = start, part * writer.size("elements", kernel.outer_size) + element
            writer.body.append(Reduce(action, state, place, lanes))
