"""How a kernel's axes are spread over threads. Maps, rows, columns and windows are all settings of one scheme."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.backend.core import nodes
from minidl.backend.core.kernel import Kernel, Slot, footprint
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import cost_of

THREADS = 256
_SMALL = 4096  # Below this many elements, more threads help more than wider accesses do.
_WORTH_TUNING = 2**22  # Elements.
_LONGEST_TILE = 512  # Instructions. A longer one hides its loads anyway.


class Schedule(NamedTuple):
    """A block is `outer_lanes` by `inner_lanes` threads, and each takes `width` neighbours along the last axis.

    With a `tile`, a thread takes that many such vectors along each axis but the last, and keeps what they share in
    registers. `parts` blocks share each reduction, and meet in a further launch.
    """

    width: int
    outer_lanes: int
    inner_lanes: int
    tile: Shape = ()
    parts: int = 1
    rows: bool = False  # Whether the last axis is inner, so that neighbouring threads work on the same reduction.
    spaced: bool = False  # Whether a tile's vectors are spread over each axis, so that a warp's accesses have no gaps.

    @property
    def threads(self) -> int:
        """The size of a block."""
        return self.outer_lanes * self.inner_lanes

    @property
    def lane_stride(self) -> int:
        """How far apart the threads of one reduction are."""
        return 1 if self.rows else self.outer_lanes

    def counts(self, shape: Shape) -> Shape:
        """How many tiles cover each axis; for the last, how many whole vectors it holds."""
        tiles = (-(-size // each) for size, each in zip(shape[:-1], self.tile or (1,) * len(shape)))
        return (*tiles, *(size // self.width for size in shape[-1:]))


def is_vectorised(slot: Slot, aligned: bool, width: int, axis: int = -1) -> bool:
    """Whether `width` neighbours along `axis` can be moved together."""
    if not (slot.memory and aligned and width > 1 and slot.strides[axis] == 1):
        return False
    others = [*slot.strides, *(stride for _, stride in slot.table)]
    others.remove(1)
    return all(stride % min(width, 16 // slot.dtype.itemsize) == 0 for stride in others)


def state_bytes(node: Node) -> int:
    """At least the size of a reduction's state."""
    return {"sum": 1, "max": 1, "moments": 4}.get(node.detail, 2) * max(4, *(arg.dtype.itemsize for arg in node.args))


def index_slots(kernel: Kernel) -> list[int]:
    """The positions from which the tables' indices are computed, unless those also depend on memory."""
    loads = nodes.loads(index for load in kernel.loads for index in load.args)
    slots = {load.detail: kernel.slots[load.detail] for load in loads}
    return [] if any(one.memory for one in slots.values()) else [n for n in slots if any(slots[n].strides)]


def choose(kernel: Kernel, aligned: Sequence[bool], processors: int) -> Schedule:
    """The best guess for a collapsed kernel. `aligned` says which slots start on a multiple of 16 bytes."""
    return next(_guesses(kernel, aligned, processors))


def schedules(kernel: Kernel, aligned: Sequence[bool], processors: int) -> list[Schedule]:
    """That guess, and for a large kernel a few more that are worth timing."""
    found = list(dict.fromkeys(_guesses(kernel, aligned, processors)))
    return found if kernel.size >= _WORTH_TUNING else found[:1]


def closing(kernel: Kernel, schedule: Schedule) -> Schedule:
    """The schedule of a last launch that only merges the parts' results for each outer element."""
    lanes = min(_power_of_two(schedule.parts / 2), THREADS)
    if saves_by_part(kernel, schedule):
        return Schedule(1, 16, 16) if lanes >= 16 else Schedule(1, 32, 8)
    return Schedule(1, THREADS // lanes, lanes, rows=True)


def saves_by_part(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether one part's states lie side by side in the scratch, and not one element's. That suits many elements."""
    return bool(schedule.tile) and not schedule.rows and kernel.outer_size >= 1024


def _guesses(kernel: Kernel, aligned: Sequence[bool], processors: int) -> Iterator[Schedule]:
    width, filling = _width(kernel, aligned), processors * 4 * THREADS
    if kernel.size >= filling and (windows := _Windows.of(kernel)):
        yield from windows.guesses(min(width, 4), processors)
        return
    rows = len(kernel.shape) - 1 in kernel.inner
    if kernel.size >= 4 * filling:
        yield from _turning(kernel, aligned, width, processors)
    if width == 8 and not rows and _holds_much(kernel):
        width = 4
    shares = len(kernel.shape) > 1 and not kernel.inner and width > 1 and _per_channel(kernel)
    tile = _tile(kernel, {len(kernel.shape) - 2: 4}) if shares and kernel.size >= 2 * filling * width else ()
    if not tile and not kernel.inner and kernel.size >= 4 * filling:
        tile = _for_narrow(kernel, width)
    yield (plain := _spread(kernel, width, tile, processors)._replace(spaced=bool(tile)))
    if plain.parts > 1 and not rows and kernel.passes.inner_stores and kernel.passes.stages == 1:
        # Columns that also store take many registers, and gain from longer runs of neighbours.
        items = kernel.outer_size // width
        across = next(one for one in (32, 16, 8, 4, 2, 1) if -items % one <= items // 7)
        parts = max(2 * processors // -(-items // across), 1)
        yield plain._replace(outer_lanes=across, inner_lanes=THREADS // across, parts=parts)


def _spread(kernel: Kernel, width: int, tile: Shape, processors: int, threads: int = THREADS) -> Schedule:
    """The lanes and parts that suit a width and a tile."""
    rows, filling = len(kernel.shape) - 1 in kernel.inner, processors * 4 * THREADS
    schedule = Schedule(width, threads, 1, tile, rows=rows)
    counts = schedule.counts(kernel.shape)
    steps = math.prod(counts[axis] for axis in kernel.inner)
    items = max(math.prod(count for axis, count in enumerate(counts) if axis not in kernel.inner), 1)
    if steps <= 4 or (not rows and (steps <= 16 or (items >= filling and steps <= 256))):
        return schedule
    if rows:
        lanes = min(_power_of_two(steps / (4 if items * steps > 4 * filling and not tile else 1)), threads)
        if steps >= 4096 and (items >= processors or steps <= 8192) and not tile:
            lanes = 1024  # Fewer rows at a time, so that a second pass still finds them in L2.
    else:
        across = min(_power_of_two(items), 8 if items < 8 * processors else 16)
        if tile:  # The most that leave few threads idle.
            across = next(one for one in (32, 16, 8, 4, 2, 1) if -items % one <= items // 7)
        while across > 2 and items < across * processors and items * steps <= 2 * filling and not tile:
            across //= 2  # A small problem has no other way to reach every processor.
        lanes = min(threads // across, max(_power_of_two(steps), 16))
    schedule = schedule._replace(outer_lanes=max(threads // lanes, 1), inner_lanes=lanes)
    blocks, each = -(-items // schedule.outer_lanes), steps // lanes
    if blocks >= processors or each <= (2 if tile else 16) or not kernel.passes.stages:
        return schedule
    # Every block of a later pass merges all the parts again, which limits how many pay.
    most = 4 * lanes if len(kernel.passes.reductions) > 1 else math.inf
    if rows:  # One wave of blocks; but where each would run for long, many, so that no processor idles at the end.
        parts = max(min(processors * 4 // blocks, each // 4), min(processors * 32 // blocks, each // 32))
    else:  # Columns take more registers, and more time to merge.
        parts = min(processors * (2 if math.prod(tile) > 256 else 3) // blocks, each // (2 if tile else 8))
    return schedule._replace(parts=max(int(min(parts, most)), 1))


class _Windows(NamedTuple):
    """A kernel whose windows slide along the axes `places`. Its largest plain operand stands still along `taps`.

    Neighbouring places read the same elements of a table, at other taps. `unit` places pass before indices that are
    divided by a stride repeat their pattern.
    """

    kernel: Kernel
    places: list[int]
    taps: list[int]
    unit: int

    @classmethod
    def of(cls, kernel: Kernel) -> "_Windows | None":
        """None unless the last axis holds independent channels."""
        positions, last = [kernel.slots[number] for number in index_slots(kernel)], len(kernel.shape) - 1
        if not positions or not kernel.inner or last in kernel.inner or any(one.strides[-1] for one in positions):
            return None
        plain = (slot.strides for slot in kernel.slots if slot.memory and not slot.table)
        leader = max(plain, key=lambda strides: footprint(kernel.shape, strides), default=(0,) * last)
        places = [axis for axis in range(last) if leader[axis] and any(one.strides[axis] for one in positions)]
        divisors = [node.args[1] for node in kernel.nodes if node.op == "floor_divide" and node.dtype.kind == "i"]
        unit = max((node.detail for node in divisors if node.op == "constant"), default=1)
        taps = [axis for axis in range(last) if not leader[axis]]
        sums = len(kernel.passes.reductions) == 1 and all(one.detail == "sum" for one in kernel.passes.reductions[0])
        return cls(kernel, places, taps, unit if 0 < unit <= 4 else 1) if taps and sums else None

    def guesses(self, width: int, processors: int) -> Iterator[Schedule]:
        """Few taps leave registers for more channels."""
        few = math.prod(self.kernel.shape[axis] for axis in self.taps) <= 16
        yield self.schedule(min(width, 2), 2, 7, processors)
        if few and self.kernel.size >= 32 * _WORTH_TUNING:
            yield self.schedule(width, 2 if self.taps[0] in self.kernel.inner else 4, 4, processors)

    def schedule(self, width: int, rows: int, columns: int, processors: int) -> Schedule:
        """A thread takes as many taps as fit in its registers, at about `rows` by `columns` places."""
        shape, room = self.kernel.shape, 49
        sizes: dict[int, int] = {}
        for axis in reversed(self.taps):
            sizes[axis] = shape[axis] if shape[axis] <= room else _fitting(shape[axis], 16, 1) if not sizes else 1
            room //= sizes[axis]
        wanted = (columns, rows) if len(self.places) > 1 else (rows * columns,)
        for axis, most in zip(reversed(self.places), wanted):
            sizes[axis] = _fitting(shape[axis], most, self.unit, summed=axis in self.kernel.inner)
        return _spread(self.kernel, width, _tile(self.kernel, sizes), processors, THREADS // 2)


def _fitting(size: int, wanted: int, unit: int, summed: bool = False) -> int:
    """A multiple of `unit` near `wanted` whose tiles pass the end of an axis by little.

    Passing the end of a `summed` axis puts a branch around each term, which is slow to compile.
    """

    def cost(tile: int) -> float:
        waste = -size % tile / size
        return waste + 0.1 * (summed and waste > 0) + 0.3 * abs(math.log(tile / wanted))

    return min(range(unit, max(wanted + 1, unit) + 1, unit), key=cost)


def _turning(kernel: Kernel, aligned: Sequence[bool], width: int, processors: int) -> Iterator[Schedule]:
    """Where a large operand lies across the last axis: tiles along its own axis, which use the whole of each sector."""
    for load in kernel.loads:
        slot = kernel.slots[load.detail]
        if 1 in slot.strides[:-1] and footprint(kernel.shape, slot.strides) == kernel.size and not load.args:
            axis, sector = slot.strides.index(1), min(32 // slot.dtype.itemsize, 16)
            for lanes, size in ((8, sector // 2), (2, sector)):
                size = (
                    math.gcd(size, kernel.shape[axis]) if kernel.shape[axis] % 4 == 0 else min(size, kernel.shape[axis])
                )
                yield _spread(kernel, min(width, lanes), _tile(kernel, {axis: size}), processors)
            return


def _for_narrow(kernel: Kernel, width: int) -> Shape:
    """Where odd sizes leave a map's threads only a few bytes each, a tile that keeps several accesses in flight."""
    widest = max(slot.dtype.itemsize for slot in kernel.slots if slot.memory)
    count = min(8, 32 // (width * widest), _LONGEST_TILE // (width * max(cost_of(kernel.nodes), 1)))
    axis = max(range(len(kernel.shape) - 1), key=kernel.shape.__getitem__, default=None)
    if axis is None or count < 4 or kernel.shape[axis] < 4 * count or any(slot.table for slot in kernel.slots):
        return ()
    return _tile(kernel, {axis: count})


def _tile(kernel: Kernel, sizes: dict[int, int]) -> Shape:
    return tuple(sizes.get(axis, 1) for axis in range(len(kernel.shape)))


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _width(kernel: Kernel, aligned: Sequence[bool]) -> int:
    """As many elements as fill 16 bytes of the widest large operand, if one of those can be vectorised."""
    moving = [(slot, flag) for slot, flag in zip(kernel.slots, aligned) if slot.memory and any(slot.strides[-1:])]
    if math.prod(kernel.shape) < _SMALL or not moving:
        return 1
    most = max(footprint(kernel.shape, slot.strides) for slot, _ in moving)
    large = [(slot, flag) for slot, flag in moving if footprint(kernel.shape, slot.strides) == most]
    width = min(16 // max(slot.dtype.itemsize for slot, _ in large), 8 if kernel.inner else 16)
    # Only a lone axis can end in a tail of single elements.
    alone = kernel.inner == (len(kernel.shape) - 1,) or len(kernel.shape) == 1
    while width > 1 and not (
        (alone or kernel.shape[-1] % width == 0) and any(is_vectorised(slot, flag, width) for slot, flag in large)
    ):
        width //= 2
    return width


def _per_channel(kernel: Kernel) -> int:
    """How many operands vary along the last axis alone."""
    return sum(bool(slot.strides[-1]) and not any(slot.strides[:-1]) for slot in kernel.slots)


def _holds_much(kernel: Kernel) -> bool:
    """Whether a thread keeps so much for each channel that eight channels would take too many registers."""
    states = sum(state_bytes(node) // 4 for node in kernel.nodes if node.op == "reduce") * (kernel.inner_size > 16)
    return len(kernel.shape) > 1 and _per_channel(kernel) + states >= 3
