"""A kernel and its schedule as a loop program: its loops, and how threads find their elements."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from minidl.backend.codegen.loops import BLOCK, THREAD, For, If, Loops, Once, Reduce, State, Value, apply, constant
from minidl.backend.codegen.schedule import Schedule, closing, saves_by_part, state_bytes
from minidl.backend.codegen.statements import Point, Writer, every
from minidl.backend.codegen.tiles import TileWriter, sharing_order
from minidl.backend.core import nodes
from minidl.backend.core.kernel import Kernel, roots_of
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import cost_of

_WORTH_A_BARRIER = 48  # Instructions.


def write_loops(
    kernel: Kernel, schedule: Schedule, aligned: Sequence[bool], numbers: Mapping[int, float], static: bool
) -> list[Loops]:
    """One launch; or where several blocks share a reduction, one for each reducing pass and one to finish."""
    found = []
    for phase in range(kernel.passes.stages + 1) if schedule.parts > 1 else [None]:
        own = closing(kernel, schedule) if phase == len(kernel.passes.reductions) else schedule
        settings = kernel, aligned, numbers, static
        writer = TileWriter(*settings, own) if own.tile else Writer(*settings)
        found.append(_Launch(writer, own, phase, schedule.parts, saves_by_part(kernel, schedule)).loops())
    return found


def partial_starts(kernel: Kernel, parts: int) -> list[int]:
    """Where in the scratch the saved states of each reduction start, and where the last ones end."""
    sizes = (kernel.outer_size * parts * state_bytes(node) for loop in kernel.passes.reductions for node in loop)
    return list(itertools.accumulate((-(-size // 16) * 16 for size in sizes), initial=0))


class _Launch:
    """Phase p merges the partial results of earlier passes and runs pass p. Phase None runs them all."""

    def __init__(self, writer: Writer, schedule: Schedule, phase: int | None, parts: int, by_part: bool) -> None:
        self.by_part = by_part
        self.writer, self.schedule, self.phase, self.parts = writer, schedule, phase, parts
        self.kernel, self.passes = writer.kernel, writer.kernel.passes
        self.last = len(self.kernel.shape) - 1
        self.outer = [axis for axis in range(self.last + 1) if axis not in self.kernel.inner]
        self.reductions = [node for loop in self.passes.reductions for node in loop]
        self.tile, self.counts = schedule.tile or (1,) * (self.last + 1), schedule.counts(self.kernel.shape)
        self.zero = self.lane = self.part = constant(0, writer.count)
        self.active: Value | None = None

    def loops(self) -> Loops:
        writer, schedule, size = self.writer, self.schedule, self.kernel.outer_size
        width, count = 1 if schedule.rows else schedule.width, math.prod(self.counts[axis] for axis in self.outer)
        tail = width > 1 and self.last == 0 and (not writer.static or size % width > 0)
        groups = -(-(count + size % width * tail) // schedule.outer_lanes)
        first, items = self._find_lanes(groups), self._count("items", count)
        if schedule.inner_lanes == 1 and self.parts == 1:
            with writer.inside(If(first < items, [])):
                self._element(first, width)
            if tail:
                item, total = first + items * (width - 1), self._count("elements", size)
                with writer.inside(If(item < total, [], otherwise=True)):
                    self._element(item, 1)
        else:
            # Threads past the end must still reach the barriers, so they repeat the last element and store nothing.
            self.active = writer.let("active", first < items)
            self._element(apply("where", self.active, first, items - 1), width)
        scratch = partial_starts(self.kernel, self.parts)[-1] if self.parts > 1 else 0
        return Loops(writer.body, writer.sizes, groups * schedule.parts, schedule, scratch)

    def _count(self, name: str, value: int) -> Value:
        return self.writer.size(name, value).to(self.writer.count)

    def _find_lanes(self, groups: int) -> Value:
        """Set this thread's lane and part of a reduction, and return the number of its outer item."""
        writer, schedule = self.writer, self.schedule
        across, along = schedule.outer_lanes, schedule.inner_lanes
        block, own = BLOCK.to(writer.count), THREAD.to(writer.count)
        if along > 1:
            self.lane = writer.let("lane", own % along if schedule.rows else own // across)
            own = own // along if schedule.rows else own % across
        if schedule.parts > 1:
            self.part = writer.let("part", block // self._count("groups", groups))
            block %= self._count("groups", groups)
        return writer.let("first", block * across + own)

    def _locate(self, flat: Value, axes: Sequence[int], lanes: int) -> list[dict[int, Value]]:
        """The coordinates along `axes` of each vector in tile number `flat`."""
        writer, along, flat = self.writer, {}, self.writer.let("flat", flat)
        moving = [axis for axis in axes if self.tile[axis] == 1 or self.counts[axis] > 1]
        for axis in reversed(axes):
            start = flat if axis in moving else self.zero
            if axis in moving[1:]:
                count = self._count(f"count{axis}", max(self.counts[axis], 1))
                start, flat = flat % count, flat // count
            tile, size = self.tile[axis], self.kernel.shape[axis]
            start = writer.let(f"i{axis}", (start * (lanes if axis == self.last else 1)).to(writer.index))
            spaced = self.schedule.spaced and tile > 1
            gap = writer.size(f"count{axis}", self.counts[axis]) if spaced else 1
            corner = start if spaced else start * tile
            along[axis] = [writer.let(f"i{axis}", corner + gap * step if step else corner) for step in range(tile)]
            if size % tile:
                whole = size // self.counts[axis] if spaced else size % tile  # The steps that are always inside.
                for coordinate in along[axis][whole if writer.static else 1 :]:
                    writer.limits[axis, coordinate] = writer.let(
                        "inside", coordinate < writer.size(f"size{axis}", size)
                    )
        return [dict(zip(axes, chosen)) for chosen in itertools.product(*(along[axis] for axis in axes))]

    def _hoist(self, point: Point, roots: Sequence[Node]) -> None:
        """Evaluate, ahead of a pass, what it needs that does not vary in it and waits for no reduction."""
        blocked, ready = self.kernel.varying(self.kernel.inner), []
        for node in filter(point.lacks, nodes.walk(roots, enter=point.lacks)):
            if node in blocked or node.op == "reduce" or blocked.intersection(node.args):
                blocked.add(node)
            else:
                ready.append(node)
        wide = self.schedule.rows and self.schedule.inner_lanes >= 256 and not self.schedule.tile
        if not (wide and cost_of(ready) > _WORTH_A_BARRIER):
            self.writer.evaluate(point, ready)
            return
        # One thread finds what all of a block's warps would otherwise repeat.
        used = {*roots, *(arg for node in blocked for arg in node.args)}
        wanted, alone = [node for node in ready if node in used], point.moved({})
        with self.writer.inside(once := Once([], [])):
            self.writer.evaluate(alone, wanted)
        point.values.update({node: alone.values[node] for node in wanted})
        once.variables.extend(alone.values[node] for node in wanted if alone.values[node].op == "variable")

    def _element(self, item: Value, lanes: int) -> None:
        """All the work for one tile of outer vectors."""
        writer, schedule, passes = self.writer, self.schedule, self.passes
        points = [Point(lanes, coordinates, {}, {}) for coordinates in self._locate(item, self.outer, lanes)]
        for number, reductions in enumerate(passes.reductions[: None if self.phase is None else self.phase + 1]):
            for point, node in itertools.product(points, reductions):
                point.states[node] = State(writer.variable("r", node.dtype).detail, node, lanes)
            self._step("start", points, reductions)
            if self.phase in (None, number):
                self._pass(points, number)
                self._step("settle", points, reductions)
            else:
                other, parts = writer.variable("other", writer.count), self._count("parts", self.parts)
                with writer.inside(For(other, self.lane, parts, schedule.inner_lanes, None, [])):
                    self._step("gather", points, reductions, other)
            self._step("share", points, reductions if schedule.inner_lanes > 1 else [])
            if self.active and self.phase == number and reductions:
                with writer.inside(If(self.active & (self.lane < 1), [])):
                    self._step("save", points, reductions, self.part)
                return
        with writer.inside(If(self.active and self.active & (self.lane + self.part < 1), [])):
            self._load_ahead(points, roots_of(passes.outer_stores))
            for point in points:
                writer.store(point, passes.outer_stores)

    def _load_ahead(self, points: Sequence[Point], roots: Sequence[Node]) -> None:
        """The compiler would leave each load behind the last point's stores, and so only one in flight."""
        for point in points if len(points) > 1 else ():
            self.writer.load_vectors(point, roots)

    def _step(
        self, action: Any, points: Sequence[Point], reductions: Sequence[Node], part: Value | None = None
    ) -> None:
        """The same step for several states. With a `part`, it concerns that part's place in the scratch."""
        writer = self.writer
        for point, node in itertools.product(points, reductions):
            if part is None:
                writer.body.append(Reduce(action, point.states[node], (), point.lanes))
                continue
            element, number = self.zero, self.reductions.index(node)
            for axis in self.outer:
                element = element * self._count(f"size{axis}", self.kernel.shape[axis])
                element += point.coordinates[axis].to(writer.count)
            element += Value("lane", (), writer.count, None, point.lanes)
            start = writer.size(f"partials{number}", partial_starts(self.kernel, self.parts)[number])
            if self.by_part:
                place = start, element + part * self._count("outer", self.kernel.outer_size)
            else:
                place = start, element * self._count("parts", self.parts) + part
            with writer.inside(If(every(writer.within(point, self.outer)), [])):
                writer.body.append(Reduce(action, point.states[node], place, point.lanes))

    def _pass(self, outer: Sequence[Point], number: int) -> None:
        """One loop over this thread's share of the inner axes."""
        writer, schedule, kernel = self.writer, self.schedule, self.kernel
        stores = self.passes.inner_stores if number == len(self.passes.reductions) - 1 else []
        reductions = self.passes.reductions[number]
        inputs = [arg for node in reductions for arg in node.args]
        for point in outer:
            self._hoist(point, [*inputs, *roots_of(stores)])
        if number and stores and schedule.threads == 1024:  # Other blocks' long rows need the room in L2.
            of_one_row = (n for n, slot in enumerate(kernel.slots) if all(slot.strides))
            writer.last_use = set(of_one_row).difference(kernel.written)
        order = sharing_order(kernel, self.tile)

        def work(flats: Iterable[Value], lanes: int = schedule.width if schedule.rows else outer[0].lanes) -> None:
            points = []
            for inner in [self._locate(flat, kernel.inner, lanes) for flat in flats]:
                points += [outer[one].moved(inner[other], lanes) for one, other in order]
            self._load_ahead(points if stores else [], [*inputs, *roots_of(stores)])
            for point in points:
                writer.accumulate(point, reductions)
                writer.store(point, stores, self.active)

        vectors = math.prod(self.counts[axis] for axis in kernel.inner)
        if schedule.tile and vectors == schedule.inner_lanes == 1 and all(self.tile[axis] > 1 for axis in kernel.inner):
            work([self.zero])
            return
        # What the last pass or the last kernel reached at its end is what the cache still holds, so a pass over rows
        # turns round each time, and a split one over columns starts from the end.
        backwards = number % 2 != (schedule.parts > 1 and not schedule.rows)
        # A block of 1,024 has no registers to spare for several turns' loads.
        self._walk(work, vectors, backwards, bool(stores) and schedule.threads < 1024)
        width = schedule.width if schedule.rows else 1
        if width > 1 and len(kernel.inner) == 1 and (not writer.static or kernel.inner_size % width):
            flat, stop = writer.variable("single", writer.count), self._count("length", kernel.inner_size)
            start = self._count("vectors", vectors) * width + self.lane
            stop = apply("where", self.part < 1, stop, 0) if schedule.parts > 1 else stop
            with writer.inside(For(flat, start, stop, schedule.inner_lanes, None, [])):
                work([flat], 1)

    def _walk(self, work: Callable[[list[Value]], None], vectors: int, backwards: bool, grouped: bool) -> None:
        """Call `work` for this thread's share of `vectors`; if `grouped`, for several at a time where it can."""
        writer, lanes = self.writer, self.schedule.inner_lanes
        start, end = writer.let("start", self.part * lanes + self.lane), self._count("vectors", vectors)
        stride = self._count("stride", lanes * self.parts) if self.parts > 1 else constant(lanes, writer.count)
        even = vectors // lanes if writer.static and self.parts == 1 and vectors % lanes == 0 else None
        steps = (end + stride - 1 - start) // stride if even is None else constant(even, writer.count)
        steps, turns = writer.let("steps", steps), self._unrolling(even, vectors // (lanes * self.parts))

        def loop(first: Value, stop: Value, together: int, unroll: int | None) -> None:
            step = writer.variable("step", writer.count)
            with writer.inside(For(step, first, stop, together, unroll, [])):
                places = [steps - (turn + 1) - step if backwards else step + turn for turn in range(together)]
                work([start + place * stride for place in places])

        if not grouped or turns == 1:
            loop(self.zero, steps, 1, turns)
            return
        whole = writer.let("whole", steps // turns * turns)
        loop(self.zero, whole, turns, None)
        if even is None or even % turns:
            loop(whole, steps, 1, 1)

    def _unrolling(self, steps: int | None, least: int) -> int:
        """Enough to keep several loads in flight, unless that makes the code long. Each thread takes `least` steps."""
        if self.schedule.tile:
            return 1
        length = cost_of(self.kernel.varying(self.kernel.inner)) * self.schedule.width
        if steps is not None and 0 < steps <= 9 and length * steps <= 2048 and self.schedule.threads < 1024:
            return steps
        if self.schedule.width <= 2 and length <= 32 and least >= 64:  # Narrow loads need more turns to fill the bus.
            return 16 // self.schedule.width
        return 4 if length <= 512 else 2 if length <= 1024 else 1
