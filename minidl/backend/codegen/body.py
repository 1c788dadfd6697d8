"""A kernel and its schedule as a loop program: its loops, and how threads find their elements."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from minidl.backend.codegen.loops import BLOCK, THREAD, For, If, Loops, Once, Reduce, State, Value, apply, constant
from minidl.backend.codegen.schedule import Schedule, closing, state_bytes
from minidl.backend.codegen.statements import Point, Writer
from minidl.backend.core import nodes
from minidl.backend.core.dtypes import bool_
from minidl.backend.core.kernel import Kernel, roots_of
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import cost_of

_WORTH_A_BARRIER = 48  # Instructions.


def write_loops(
    kernel: Kernel, schedule: Schedule, aligned: Sequence[bool], numbers: Mapping[int, float], static: bool
) -> list[Loops]:
    """One launch; or where several blocks share a reduction, one for each reducing pass and one to finish."""
    phases = range(kernel.passes.stages + 1) if schedule.parts > 1 else [None]
    return [_Launch(Writer(kernel, aligned, numbers, static), schedule, phase).loops() for phase in phases]


class _Launch:
    """Phase p merges the partial results of earlier passes and runs pass p. Phase None runs them all."""

    def __init__(self, writer: Writer, schedule: Schedule, phase: int | None) -> None:
        self.writer, self.kernel, self.phase, self.parts = writer, writer.kernel, phase, schedule.parts
        self.passes = self.kernel.passes
        self.schedule = closing(schedule) if phase == len(self.passes.reductions) else schedule
        self.last = len(self.kernel.shape) - 1
        self.outer = [axis for axis in range(self.last + 1) if axis not in self.kernel.inner]
        self.reductions = [node for loop in self.passes.reductions for node in loop]
        self.width = 1 if self.schedule.rows else self.schedule.width  # Of the outer axes.
        self.items = self.kernel.outer_size // self.width
        self.tail = self.width > 1 and self.last == 0 and (not writer.static or self.kernel.outer_size % self.width > 0)
        self.zero = self.lane = self.part = constant(0, writer.count)
        self.active: Value | None = None

    def loops(self) -> Loops:
        writer, schedule = self.writer, self.schedule
        extra = self.kernel.outer_size % self.width if self.tail else 0
        groups = -(-(self.items + extra) // (schedule.outer_lanes * schedule.repeats))
        first, items = self._find_lanes(groups), self._count("items", self.items)
        point = Point(self.width, {}, {}, {})
        if schedule.repeats > 1:
            self._repeated(point, first, items)
        elif schedule.inner_lanes == 1 and self.parts == 1:
            with writer.inside(If(first < items, [])):
                self._element(point, first, self.outer)
            if self.tail:
                item, total = first + items * (self.width - 1), self._count("elements", self.kernel.outer_size)
                with writer.inside(If(apply("less_equal", items, first, dtype=bool_) & (item < total), [])):
                    self._element(point.moved({}, 1), item, self.outer)
        else:
            # Threads past the end must still reach the barriers, so they repeat the last element and store nothing.
            self.active = writer.let("active", first < items)
            self._element(point, writer.let("item", apply("where", self.active, first, items - 1)), self.outer)
        scratch = self._scratch_before(len(self.reductions)) if self.parts > 1 else 0
        return Loops(writer.body, writer.sizes, groups * schedule.parts, schedule, scratch)

    def _count(self, name: str, value: int) -> Value:
        return self.writer.size(name, value).to(self.writer.count)

    def _scratch_before(self, number: int) -> int:
        each = self.kernel.outer_size * self.parts
        return sum(-(-each * state_bytes(node) // 16) * 16 for node in self.reductions[:number])

    def _find_lanes(self, groups: int) -> Value:
        """Set this thread's lane and part of a reduction, and return the number of its first outer vector."""
        writer, schedule = self.writer, self.schedule
        across, along = schedule.outer_lanes, schedule.inner_lanes
        block, own = BLOCK.to(writer.count), THREAD.to(writer.count)
        if along > 1:
            self.lane = writer.let("lane", own % along if schedule.rows else own // across)
            own = own // along if schedule.rows else own % across
        if schedule.parts > 1:
            self.part = writer.let("part", block // self._count("groups", groups))
            block %= self._count("groups", groups)
        return writer.let("first", block * (across * schedule.repeats) + own)

    def _repeated(self, point: Point, first: Value, items: Value) -> None:
        """Several vectors of a map, at the same place along the last axis."""
        writer, schedule, kernel = self.writer, self.schedule, self.kernel
        across = self._count(f"size{self.last}", kernel.shape[self.last] // self.width)
        point = self._locate(point, THREAD.to(writer.count) % across, [self.last], self.width)
        self._hoist(point, kernel.varying(self.outer[:-1]) | kernel.varying(kernel.inner), roots_of(kernel.stores))
        ragged = not writer.static or self.items % (schedule.outer_lanes * schedule.repeats)
        turns = []
        for turn in range(schedule.repeats):
            vector = writer.let("vector", first + turn * schedule.outer_lanes)
            item = (apply("minimum", vector, items - 1) if ragged else vector) // across
            turns.append((vector, self._locate(point, item, self.outer[:-1], self.width)))
            writer.load_vectors(turns[-1][1], [] if kernel.inner else roots_of(kernel.stores))
        for vector, there in turns:
            with writer.inside(If(vector < items if ragged else constant(True, bool_), [])):
                self._element(there, vector, ())

    def _locate(self, point: Point, flat: Value, axes: Sequence[int], lanes: int) -> Point:
        """The point whose coordinates along `axes` are those of vector number `flat`."""
        coordinates, flat = {}, self.writer.let("flat", flat)
        for axis in reversed(axes):
            step = lanes if axis == self.last else 1
            coordinate = flat
            if axis != axes[0]:
                size = self._count(f"size{axis}", max(self.kernel.shape[axis] // step, 1))
                coordinate, flat = flat % size, flat // size
            coordinates[axis] = self.writer.let(f"i{axis}", (coordinate * step).to(self.writer.index))
        return point.moved(coordinates, lanes)

    def _hoist(self, point: Point, varying: set[Node], roots: Sequence[Node]) -> None:
        """Evaluate, ahead of a loop, what it needs that does not vary in it and waits for no reduction."""
        blocked, ready = set(varying), []
        for node in filter(point.lacks, nodes.walk(roots, enter=point.lacks)):
            if node in blocked or node.op == "reduce" or blocked.intersection(node.args):
                blocked.add(node)
            else:
                ready.append(node)
        if not (self.schedule.rows and self.schedule.inner_lanes >= 256 and cost_of(ready) > _WORTH_A_BARRIER):
            self.writer.evaluate(point, ready)
            return
        # One thread finds what all of a block's warps would otherwise repeat.
        used = {*roots, *(arg for node in blocked for arg in node.args)}
        wanted, alone = [node for node in ready if node in used], point.moved({})
        with self.writer.inside(once := Once([], [])):
            self.writer.evaluate(alone, wanted)
        point.values.update({node: alone.values[node] for node in wanted})
        once.variables.extend(alone.values[node] for node in wanted if alone.values[node].op == "variable")

    def _element(self, point: Point, item: Value, axes: Sequence[int]) -> None:
        """All the work for one vector of outer elements."""
        writer, schedule, passes = self.writer, self.schedule, self.passes
        point = self._locate(point, item, axes, point.lanes)
        leader = self.active and self.active & (self.lane + self.part < 1)
        for number, reductions in enumerate(passes.reductions[: None if self.phase is None else self.phase + 1]):
            states = [State(writer.variable("r", node.dtype).detail, node, point.lanes) for node in reductions]
            point.states.update(zip(reductions, states))
            self._step("start", states)
            if self.phase in (None, number):
                self._pass(point, number)
                self._step("settle", states)
            else:
                other = writer.variable("other", writer.count)
                parts = self._count("parts", self.parts)
                with writer.inside(For(other, self.lane, parts, schedule.inner_lanes, None, [])):
                    self._step("gather", states, item, other)
            self._step("share", states if schedule.inner_lanes > 1 else [])
            if self.active and self.phase == number and reductions:
                with writer.inside(If(self.active & (self.lane < 1), [])):
                    self._step("save", states, item, self.part)
                return
        if passes.outer_stores and leader:
            with writer.inside(If(leader, [])):
                writer.store(point, passes.outer_stores)
        else:
            writer.store(point, passes.outer_stores)

    def _step(self, action: Any, states: Iterable[State], *saved: Value) -> None:
        """The same step for several states. `saved` are the item and the part that have a place in the scratch."""
        for state in states:
            place: tuple[Value, ...] = ()
            if saved:
                (item, part), number = saved, self.reductions.index(state.node)
                element = item * state.lanes + Value("lane", (), item.dtype, None, state.lanes)
                start = self.writer.size(f"partials{number}", self._scratch_before(number))
                place = start, element * self._count("parts", self.parts) + part
            self.writer.body.append(Reduce(action, state, place, state.lanes))

    def _pass(self, point: Point, number: int) -> None:
        """One loop over this thread's share of the inner axes."""
        writer, schedule, kernel = self.writer, self.schedule, self.kernel
        stores = self.passes.inner_stores if number == len(self.passes.reductions) - 1 else []
        reductions = self.passes.reductions[number]
        inputs = [arg for node in reductions for arg in node.args]
        self._hoist(point, kernel.varying(kernel.inner), [*inputs, *roots_of(stores)])
        if number and stores and schedule.threads == 1024:  # Other blocks' long rows need the room in L2.
            of_one_row = (n for n, slot in enumerate(kernel.slots) if all(slot.strides))
            writer.last_use = set(of_one_row).difference(kernel.written)

        def work(flats: Iterable[Value], lanes: int = schedule.width if schedule.rows else point.lanes) -> None:
            points = [self._locate(point, flat, kernel.inner, lanes) for flat in flats]
            # The compiler would leave each load behind the last turn's stores, and so only one in flight.
            for there in points if len(points) > 1 else ():
                writer.load_vectors(there, [*inputs, *roots_of(stores)])
            for there in points:
                writer.evaluate(there, inputs)
                for node in reductions:
                    writer.body.append(
                        Reduce("add", there.states[node], tuple(map(there.values.__getitem__, node.args)), lanes)
                    )
                writer.store(there, stores, self.active)

        width = schedule.width if schedule.rows else 1
        # A block of 1,024 has no registers to spare for several turns' loads.
        self._walk(work, kernel.inner_size // width, bool(number % 2), bool(stores) and schedule.threads < 1024)
        if width > 1 and len(kernel.inner) == 1 and (not writer.static or kernel.inner_size % width):
            flat = writer.variable("single", writer.count)
            start = self._count("vectors", kernel.inner_size // width) * width + self.lane
            stop = self._count("length", kernel.inner_size)
            stop = apply("where", self.part < 1, stop, 0) if schedule.parts > 1 else stop
            with writer.inside(For(flat, start, stop, schedule.inner_lanes, None, [])):
                work([flat], 1)

    def _walk(self, work: Callable[[list[Value]], None], vectors: int, backwards: bool, grouped: bool) -> None:
        """Call `work` for this thread's share of `vectors`; if `grouped`, for several at a time where it can."""
        writer, schedule, lanes = self.writer, self.schedule, self.schedule.inner_lanes
        start, end = self.lane, self._count("vectors", vectors)
        if schedule.parts > 1:
            chunk = self._count("chunk", -(-vectors // (schedule.parts * lanes)) * lanes)
            start = writer.let("start", self.part * chunk + start)
            end = writer.let("end", apply("minimum", (self.part + 1) * chunk, end))
        even = vectors // lanes if writer.static and schedule.parts == 1 and vectors % lanes == 0 else None
        steps = apply("where", start < end, (end - start + (lanes - 1)) // lanes, 0)
        steps = writer.let("steps", steps if even is None else constant(even, writer.count))
        turns = self._unrolling(even)

        def loop(first: Value, stop: Value, together: int, unroll: int | None) -> None:
            step = writer.variable("step", writer.count)
            with writer.inside(For(step, first, stop, together, unroll, [])):
                # Every other pass walks backwards: the end of the row is what the cache still holds.
                places = [steps - (turn + 1) - step if backwards else step + turn for turn in range(together)]
                work([start + place * lanes for place in places])

        if not grouped or turns == 1:
            loop(self.zero, steps, 1, turns)
            return
        whole = writer.let("whole", steps // turns * turns)
        loop(self.zero, whole, turns, None)
        if even is None or even % turns:
            loop(whole, steps, 1, 1)

    def _unrolling(self, steps: int | None) -> int:
        """Enough to keep several loads in flight, unless that makes the code long."""
        length = cost_of(self.kernel.varying(self.kernel.inner)) * self.schedule.width
        if steps is not None and 0 < steps <= 9 and length * steps <= 2048 and self.schedule.threads < 1024:
            return steps
        return 4 if length <= 512 else 2 if length <= 1024 else 1
