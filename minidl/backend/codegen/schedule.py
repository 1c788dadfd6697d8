"""How a kernel's axes are spread over threads. Maps, rows, columns and windows are all settings of one scheme."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.backend.core.kernel import Kernel, Slot, footprint
from minidl.backend.core.nodes import Node

THREADS = 256
_SMALL = 4096  # Below this many elements, more threads help more than wider accesses do.


class Schedule(NamedTuple):
    """A block is `outer_lanes` by `inner_lanes` threads, and each takes `width` neighbours along the last axis.

    A thread of a map takes `repeats` vectors. `parts` blocks share each reduction, and meet in a further launch.
    """

    width: int
    outer_lanes: int
    inner_lanes: int
    repeats: int = 1
    parts: int = 1
    rows: bool = False  # Whether the last axis is inner, so that neighbouring threads work on the same reduction.

    @property
    def threads(self) -> int:
        """The size of a block."""
        return self.outer_lanes * self.inner_lanes

    @property
    def lane_stride(self) -> int:
        """How far apart the threads of one reduction are."""
        return 1 if self.rows else self.outer_lanes


def is_vectorised(slot: Slot, aligned: bool, width: int) -> bool:
    """Whether `width` neighbours along the last axis can be moved together."""
    if not (slot.memory and aligned and width > 1 and slot.strides[-1] == 1):
        return False
    unit = min(width, 16 // slot.dtype.itemsize)
    return all(stride % unit == 0 for stride in (*slot.strides[:-1], *(stride for _, stride in slot.table)))


def state_bytes(node: Node) -> int:
    """At least the size of a reduction's state."""
    return {"sum": 1, "max": 1, "moments": 4}.get(node.detail, 2) * max(4, *(arg.dtype.itemsize for arg in node.args))


def choose(kernel: Kernel, aligned: Sequence[bool], processors: int) -> Schedule:
    """The schedule for a collapsed kernel. `aligned` says which slots start on a multiple of 16 bytes."""
    width = _width(kernel, aligned)
    rows = len(kernel.shape) - 1 in kernel.inner
    if width == 8 and not rows and _holds_much(kernel):
        width = 4
    items = kernel.outer_size if rows else -(-kernel.outer_size // width)
    steps = kernel.inner_size // width if rows else kernel.inner_size
    filling = processors * 4 * THREADS
    if steps <= 4:
        return Schedule(width, THREADS, 1, _repeats(kernel, width, items, filling), rows=rows)
    if rows:
        lanes = min(_power_of_two(steps / (4 if items * steps > 4 * filling else 1)), THREADS)
        if steps >= 4096 and (items >= processors or steps <= 8192):
            lanes = 1024  # Fewer rows at a time, so that a second pass still finds them in L2.
        schedule = Schedule(width, max(THREADS // lanes, 1), lanes, rows=True)
    elif steps <= 16 or (items >= filling and steps <= 256):
        return Schedule(width, THREADS, 1)
    else:
        across = min(_power_of_two(items), 8 if items < 8 * processors else 16)
        while across > 2 and items < across * processors and items * steps <= 2 * filling:
            across //= 2  # A small problem has no other way to reach every processor.
        lanes = min(THREADS // across, max(_power_of_two(steps), 16))
        schedule = Schedule(width, THREADS // lanes, lanes)
    blocks, each = -(-items // schedule.outer_lanes), steps // schedule.inner_lanes
    if blocks >= processors or each <= 16 or not kernel.passes.stages:
        return schedule
    # Every block of a later pass merges all the parts again, which limits how many pay.
    most = 4 * schedule.inner_lanes if len(kernel.passes.reductions) > 1 else math.inf
    if rows:  # One wave of blocks; but where each would run for long, many, so that no processor idles at the end.
        parts = max(min(processors * 4 // blocks, each // 4), min(processors * 32 // blocks, each // 32))
    else:  # Columns take more registers, and more time to merge.
        parts = min(processors * 3 // blocks, each // 8)
    return schedule._replace(parts=int(min(parts, most)))


def closing(schedule: Schedule) -> Schedule:
    """The schedule of a last launch that only merges the parts' results for each outer element."""
    threads = THREADS if schedule.threads > 1 else 1
    lanes = min(_power_of_two(schedule.parts / 2), threads)
    return Schedule(1, threads // lanes, lanes, rows=True)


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
    if len(kernel.shape) < 2:
        return False
    if kernel.inner_size > 16:
        return _per_channel(kernel) + sum(state_bytes(node) // 4 for node in kernel.nodes if node.op == "reduce") >= 3
    return _per_channel(kernel) >= 3 and THREADS % (kernel.shape[-1] // 4) == 0


def _repeats(kernel: Kernel, width: int, items: int, filling: int) -> int:
    """More than 1 where a thread can keep its place along the last axis, and with it any per-channel operands."""
    if len(kernel.shape) < 2 or len(kernel.shape) - 1 in kernel.inner or THREADS % (kernel.shape[-1] // width):
        return 1
    if width == 1 or items < 2 * filling or not _per_channel(kernel):
        return 1
    return 2 if kernel.inner else 4
