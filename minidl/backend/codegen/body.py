"""The device function for one launch of one kernel: its loops, and how threads find their elements."""

from collections.abc import Sequence
from typing import NamedTuple

from minidl.backend.codegen import spelling
from minidl.backend.codegen.schedule import Schedule, closing
from minidl.backend.codegen.statements import Writer
from minidl.backend.core import nodes
from minidl.backend.core.kernel import Kernel, roots_of
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import cost_of

_WORTH_A_BARRIER = 48  # Instructions.


class Body(NamedTuple):
    """Statements that use `block`, the slots' parameters, `sizes`, and `shared` and `scratch` if they need bytes."""

    text: str
    size_type: str
    sizes: dict[str, int]
    blocks: int
    threads: int
    shared: int
    scratch: int


def write_bodies(
    kernel: Kernel, schedule: Schedule, aligned: Sequence[bool], numbers: dict[int, str], static: bool
) -> list[Body]:
    """One body; or where several blocks share a reduction, one for each reducing pass and one to finish."""
    phases = range(kernel.passes.stages + 1) if schedule.parts > 1 else [None]
    return [_Launch(Writer(kernel, aligned, numbers, static), schedule, phase).body() for phase in phases]


class _Launch:
    """Phase p merges the partial results of earlier passes and runs pass p. Phase None runs them all."""

    def __init__(self, writer: Writer, schedule: Schedule, phase: int | None) -> None:
        self.writer, self.kernel, self.phase, self.parts = writer, writer.kernel, phase, schedule.parts
        self.passes = self.kernel.passes
        self.schedule = closing(self.parts) if phase == len(self.passes.reductions) else schedule
        self.last = len(self.kernel.shape) - 1
        self.outer = [axis for axis in range(self.last + 1) if axis not in self.kernel.inner]
        self.reductions = [node for loop in self.passes.reductions for node in loop]
        self.width = 1 if self.schedule.rows else self.schedule.width  # Of the outer axes.
        self.items = self.kernel.outer_size // self.width
        self.tail = self.width > 1 and self.last == 0 and (not writer.static or self.kernel.outer_size % self.width > 0)
        self.allowed: list[str] = []
        self.passed = 0  # Bytes of shared memory through which one thread gives values to the others.

    def body(self) -> Body:
        writer, schedule = self.writer, self.schedule
        extra = self.kernel.outer_size % self.width if self.tail else 0
        groups = -(-(self.items + extra) // (schedule.outer_lanes * schedule.repeats))
        writer.width = self.width
        self._find_lanes(groups)
        if schedule.inner_lanes == 1 and self.parts == 1:
            self._independent_threads()
        else:
            # Threads past the end must still reach the barriers, so they repeat the last element and store nothing.
            writer.line(f"const bool active = first < {self._count('items', self.items)};")
            writer.line(f"const {writer.count} item = active ? first : {self._count('items', self.items)} - 1;")
            self.allowed = ["active"]
            self._element(self.outer)
        sizes = [spelling.state_bytes(node) for node in self.reductions]
        stride = 1 if schedule.rows else schedule.outer_lanes
        shared = max(sizes, default=0) * self.width * stride * schedule.threads // 32
        return Body(
            "\n".join(writer.lines),
            writer.index,
            writer.sizes,
            groups * schedule.parts,
            schedule.threads,
            max(shared, self.passed) if schedule.inner_lanes > 1 and schedule.inner_lanes * stride > 32 else 0,
            self._scratch_before(len(sizes)) if self.parts > 1 else 0,
        )

    def _count(self, name: str, value: int) -> str:
        return f"({self.writer.count}){self.writer.size(name, value)}"

    def _scratch_before(self, number: int) -> int:
        each = self.kernel.outer_size * self.parts
        return sum(-(-each * spelling.state_bytes(node) // 16) * 16 for node in self.reductions[:number])

    def _find_lanes(self, groups: int) -> None:
        writer, schedule = self.writer, self.schedule
        across, along = schedule.outer_lanes, schedule.inner_lanes
        own = "threadIdx.x"
        if along > 1:
            writer.line(f"const u32 lane = threadIdx.x {f'% {along}' if schedule.rows else f'/ {across}'};")
            own += f" / {along}" if schedule.rows else f" % {across}"
        if schedule.parts > 1:
            writer.line(f"const u32 part = block / {self._count('groups', groups)};")
            writer.line(f"block %= {self._count('groups', groups)};")
        writer.line(f"const {writer.count} first = ({writer.count})block * {across * schedule.repeats} + {own};")

    def _independent_threads(self) -> None:
        writer, schedule = self.writer, self.schedule
        items = self._count("items", self.items)
        axes = self.outer
        if schedule.repeats > 1:
            self._repeated(items)
            return
        with writer.scope(f"if (first < {items})"):
            writer.line(f"const {writer.count} item = first;")
            self._element(axes)
        if self.tail:
            total = self._count("elements", self.kernel.outer_size)
            with writer.scope(f"else if (first + {items} * {self.width - 1} < {total})", width=1):
                writer.line(f"const {writer.count} item = first + {items} * {self.width - 1};")
                self._element(axes)

    def _repeated(self, items: str) -> None:
        """Several vectors of a map, at the same place along the last axis."""
        writer, schedule, kernel = self.writer, self.schedule, self.kernel
        self._coordinates("threadIdx.x", [self.last], self.width, outermost=False)
        self._hoist(kernel.varying(self.outer[:-1]) | kernel.varying(kernel.inner))
        ragged = not writer.static or self.items % (schedule.outer_lanes * schedule.repeats)

        def locate() -> None:
            writer.line(f"const {writer.count} vector = first + turn * {schedule.outer_lanes};")
            vector = f"minimum<{writer.count}>(vector, {items} - 1)" if ragged else "vector"
            across = self._count(f"size{self.last}", kernel.shape[self.last] // self.width)
            writer.line(f"const {writer.count} item = {vector} / {across};")
            self._coordinates("item", self.outer[:-1], self.width)

        def work() -> None:
            if ragged:
                writer.line(f"if (vector >= {items}) return;")
            self._element(())

        writer.in_turns(schedule.repeats, [] if kernel.inner else roots_of(kernel.stores), locate, work)

    def _coordinates(self, flat: str, axes: Sequence[int], width: int, outermost: bool = True) -> None:
        """Split `flat`, a count of vectors, into the coordinates of `axes`."""
        for axis in reversed(axes):
            step = width if axis == self.last else 1
            coordinate = flat
            if axis != axes[0] or not outermost:
                size = self._count(f"size{axis}", max(self.kernel.shape[axis] // step, 1))
                coordinate, flat = f"{flat} % {size}", f"{flat} / {size}"
            self.writer.line(f"const {self.writer.index} i{axis} = {coordinate}{f' * {step}' if step > 1 else ''};")

    def _hoist(self, varying: set[Node], roots: Sequence[Node] | None = None) -> None:
        """Evaluate, ahead of a loop, what it needs that does not vary in it and waits for no reduction."""
        known, blocked, ready = self.writer.values, set(varying), []
        for node in nodes.walk(roots or roots_of(self.kernel.stores), enter=lambda found: found not in known):
            if node not in known and (node in blocked or node.op == "reduce" or blocked.intersection(node.args)):
                blocked.add(node)
            else:
                ready.append(node)
        cost = cost_of(node for node in ready if node not in known)
        if self.schedule.rows and self.schedule.inner_lanes >= 256 and cost > _WORTH_A_BARRIER:
            used = {*(roots or ()), *(arg for node in blocked for arg in node.args)}
            self._in_one_thread(
                [node for node in ready if node in used and node not in known and node.op != "constant"]
            )
        else:
            self.writer.evaluate(ready)

    def _in_one_thread(self, wanted: Sequence[Node]) -> None:
        """Evaluate once, and pass through shared memory, what all of a block's warps would otherwise repeat."""
        writer = self.writer
        places = [f"*({spelling.TYPES[node.dtype]}*)((u64*)shared + {number})" for number, node in enumerate(wanted)]
        self.passed = max(self.passed, 8 * len(wanted))
        with writer.scope("if (threadIdx.x == 0)"):
            writer.evaluate(wanted)
            for node, place in zip(wanted, places):
                writer.line(f"{place} = {writer.values[node]};")
        writer.line("__syncthreads();")
        for node, place in zip(wanted, places):
            writer.define(node, place)
        writer.line("__syncthreads();")

    def _element(self, axes: Sequence[int]) -> None:
        """All the work for one vector of outer elements."""
        writer, passes = self.writer, self.passes
        self._coordinates("item", axes, writer.width)
        for number, reductions in enumerate(passes.reductions[: None if self.phase is None else self.phase + 1]):
            for node in reductions:
                writer.values[node] = f"r{self.reductions.index(node)}[{'k' if writer.width > 1 else 0}]"
                writer.line(f"{spelling.reducer(node)} r{self.reductions.index(node)}[{writer.width}];")
            if self.phase in (None, number):
                self._pass(number)
                writer.each_lane([f"{writer.values[node]}.settle();" for node in reductions])
            else:
                self._gather(reductions)
            self._merge(reductions)
            if self.phase == number and reductions:
                with writer.scope("if (active && lane == 0)"):
                    writer.each_lane([f"{self._partial(node, 'part')} = {writer.values[node]};" for node in reductions])
                return
        leader = ["lane == 0"] * (self.schedule.inner_lanes > 1) + ["part == 0"] * (self.schedule.parts > 1)
        if passes.outer_stores and (conditions := self.allowed + leader):
            with writer.scope(f"if ({' && '.join(conditions)})"):
                writer.store(passes.outer_stores)
        else:
            writer.store(passes.outer_stores)

    def _merge(self, reductions: Sequence[Node]) -> None:
        lanes, stride = self.schedule.inner_lanes, 1 if self.schedule.rows else self.schedule.outer_lanes
        for node in reductions if lanes > 1 else ():
            self.writer.line(f"merge_lanes<{lanes}, {stride}>(r{self.reductions.index(node)}, shared);")

    def _partial(self, node: Node, part: str) -> str:
        """The place in the scratch of one part's state, for lane k of this item."""
        number, writer = self.reductions.index(node), self.writer
        element = f"(item * {writer.width} + k)" if writer.width > 1 else "item"
        start = writer.size(f"partials{number}", self._scratch_before(number))
        return (
            f"(({spelling.reducer(node)}*)(scratch + {start}))[{element} * {writer.size('parts', self.parts)} + {part}]"
        )

    def _gather(self, reductions: Sequence[Node]) -> None:
        writer, lanes = self.writer, self.schedule.inner_lanes
        start, parts = "lane" if lanes > 1 else "0", self._count("parts", self.parts)
        with writer.scope(f"for (u32 other = {start}; other < {parts}; other += {lanes})"):
            writer.each_lane([f"{writer.values[node]}.merge({self._partial(node, 'other')});" for node in reductions])

    def _pass(self, number: int) -> None:
        """One loop over this thread's share of the inner axes."""
        writer, schedule, kernel = self.writer, self.schedule, self.kernel
        stores = self.passes.inner_stores if number == len(self.passes.reductions) - 1 else []
        reductions = self.passes.reductions[number]
        inputs = [arg for node in reductions for arg in node.args]
        self._hoist(kernel.varying(kernel.inner), [*inputs, *roots_of(stores)])
        if number and stores and schedule.threads == 1024:  # Other blocks' long rows need the room in L2.
            of_one_row = (n for n, slot in enumerate(kernel.slots) if all(slot.strides))
            writer.last_use = set(of_one_row).difference(kernel.written)

        def locate(flat: str) -> None:
            self._coordinates(flat, kernel.inner, writer.width if schedule.rows else 1)

        def work() -> None:
            writer.evaluate(inputs)
            each = []
            for node in reductions:
                state, text = writer.values[node], ", ".join(writer.values[arg] for arg in node.args)
                if node.detail == "softmax" and schedule.rows and text.endswith("[k]"):
                    writer.line(f"{state}.add({text.removesuffix('[k]')});")
                else:
                    each.append(f"{state}.add({text});")
            writer.each_lane(each)
            writer.store(stores, self.allowed)

        width, lanes, count = schedule.width if schedule.rows else 1, schedule.inner_lanes, writer.count
        vectors = kernel.inner_size // width
        start, end = "lane" if lanes > 1 else "0", self._count("vectors", vectors)
        if schedule.parts > 1:
            chunk = self._count("chunk", -(-vectors // (schedule.parts * lanes)) * lanes)
            start, end = f"part * {chunk} + lane", f"minimum<{count}>((part + 1) * {chunk}, {end})"
        with writer.scope(""):
            writer.line(f"const {count} start = {start}, end = {end};")
            even = writer.static and schedule.parts == 1 and vectors % lanes == 0
            steps = vectors // lanes if even else f"start < end ? (end - start + {lanes - 1}) / {lanes} : 0"
            writer.line(f"const {count} steps = {steps};")
            turns = self._unrolling(vectors // lanes if even else None)

            def locate_step(step: str) -> None:
                # Every other pass walks backwards: the end of the row is what the cache still holds.
                writer.line(
                    f"const {count} flat = start + {f'(steps - 1 - {step})' if number % 2 else step} * {lanes};"
                )
                locate("flat")

            # A block of 1,024 has no registers to spare.
            grouped = stores and turns > 1 and schedule.threads < 1024
            inside = width if schedule.rows else None
            writer.line(f"{count} step = 0;")
            if grouped:
                with writer.scope(f"for (; step + {turns} <= steps; step += {turns})", inside):
                    writer.in_turns(turns, [*inputs, *roots_of(stores)], lambda: locate_step("(step + turn)"), work)
            if not (grouped and even and vectors // lanes % turns == 0):
                writer.line(f"#pragma unroll {1 if grouped else turns}")
                with writer.scope("for (; step < steps; ++step)", inside):
                    locate_step("step")
                    work()
        if width > 1 and len(kernel.inner) == 1 and (not writer.static or kernel.inner_size % width):
            start = f"{self._count('vectors', vectors)} * {width}{' + lane' if lanes > 1 else ''}"
            bound = f"flat < {self._count('length', kernel.inner_size)}{' && part == 0' if schedule.parts > 1 else ''}"
            with writer.scope(f"for ({count} flat = {start}; {bound}; flat += {lanes})", 1):
                locate("flat")
                work()

    def _unrolling(self, steps: int | None) -> int:
        """Enough to keep several loads in flight, unless that makes the code long."""
        length = cost_of(self.kernel.varying(self.kernel.inner)) * self.schedule.width
        if steps is not None and 0 < steps <= 9 and length * steps <= 2048 and self.schedule.threads < 1024:
            return steps
        return 4 if length <= 512 else 2 if length <= 1024 else 1
