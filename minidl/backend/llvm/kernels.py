"""A kernel as jobs: the axis of its vectors, and how it is cut into tasks. The cuts depend only on its shape."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.backend.core.compute import describe
from minidl.backend.core.dtypes import uint8
from minidl.backend.core.kernel import Axis, Kernel, Launch
from minidl.backend.core.layout import Shape
from minidl.backend.core.primitives import cost_of
from minidl.backend.core.view import View
from minidl.backend.llvm.jobs import Job, evenly, pieces, temporary
from minidl.backend.llvm.nests import LANES, saved_bytes, write_task

_TASK_CYCLES = 2**14  # Taking a task costs about a hundredth of this.
_GATHER_COST, _FOLD_COST = 40, 30  # In instructions.
_MOST_TASKS, _MOST_PARTS = 1024, 64
_LONGEST_TASK = 2**26  # Elements. Ctrl-C waits for a task to end.
_LEAST_ROWS, _LEAST_COLUMNS = 128, 128  # Of a task that adds up columns.


def kernel_jobs(work: Launch) -> Iterator[Job]:
    """One job; or where tasks share a reduction, one for each pass and one to finish."""
    if kernel_jobs not in work.kernel.cache:
        kernel = _arranged(work.kernel.collapsed)
        work.kernel.cache[kernel_jobs] = kernel, _block(kernel)
    kernel, block = work.kernel.cache[kernel_jobs]
    return jobs_in_blocks(kernel, block, work.arguments)


def formula_jobs(formula: Any, *operands: Any, out: View, axis: Shape = ()) -> Iterator[Job]:
    """The jobs of a formula with one result."""
    return kernel_jobs(describe(formula, operands, axis, [out])[1])


def jobs_in_blocks(kernel: Kernel, block: Shape, arguments: Sequence[Any], parts: int = 0) -> Iterator[Job]:
    """The jobs of a kernel whose vectors lie along its last axis, where `block` is whole or a multiple of `LANES`.

    A caller that runs the tasks itself may cut the first axis into more `parts`.
    """
    shape, passes = kernel.shape, kernel.passes
    counts = Job("", (), shape, block, 0).counts
    counts = (parts or counts[0], *counts[1:])
    parts = math.prod(counts[axis] for axis in kernel.inner)
    phases: Sequence[int | None] = [None]
    saved: Any = 0
    if parts > 1:
        phases = range(len(passes.reductions) + bool(passes.outer_stores))
        beside = next(one for one in arguments if isinstance(one, View))
        saved = temporary(beside, (sum(map(len, passes.reductions)) * saved_bytes(kernel, parts),), uint8)
    for phase in phases:
        if (key := (write_task, counts, phase)) not in kernel.cache:
            kernel.cache[key] = write_task(kernel, counts, phase)
        source, sizes = kernel.cache[key]
        job = Job(source, [*arguments, saved, *sizes], shape, block, math.prod(block) * _cycles(kernel))
        if phase == len(passes.reductions):
            merging = [size if axis in kernel.inner else block[axis] for axis, size in enumerate(shape)]
            merging[-1] = merging[-1] if len(shape) - 1 in kernel.inner else 4 * LANES
            job = job._replace(block=tuple(merging), cycles=parts * 4 * LANES)
        yield job


def _cycles(kernel: Kernel) -> float:
    """About what one element takes."""
    return (1 + cost_of(kernel.nodes) + 4 * len(kernel.loads) + 8 * len(kernel.stores)) / (2 * LANES)


def _arranged(kernel: Kernel) -> Kernel:
    """The kernel with the axis last along which vectors take the fewest instructions."""
    if not kernel.shape:
        return kernel.reshaped([Axis(1, None)])

    def cost(axis: int) -> float:
        varying, size = kernel.varying([axis]), max(kernel.shape[axis], 1)
        uses = [(load.detail, load.args, 1) for load in kernel.loads]
        uses += [(store.slot, store.indices, 2) for store in kernel.stores]
        gathers = 0
        for number, indices, weight in uses:
            slot = kernel.slots[number]
            steps = [stride for index, (_, stride) in zip(indices, slot.table) if index in varying]
            gathers += weight * (slot.strides[axis] + sum(steps) not in (0, 1))
        folding = _FOLD_COST / max(kernel.inner_size, 1) if axis in kernel.inner else 0
        return (cost_of(kernel.nodes) + gathers * _GATHER_COST) * pieces(size, LANES) / size + folding

    last = len(kernel.shape) - 1
    best = min(range(last + 1), key=lambda axis: cost(axis) * (1 if axis == last else 1.5))
    order = [axis for axis in range(last + 1) if axis != best]
    # What lies along another axis is walked in strips of that one.
    across = [axis for axis in order if any(slot.memory and slot.strides[axis] == 1 for slot in kernel.slots)]
    order.sort(key=across.__contains__)
    return kernel.reshaped([Axis(kernel.shape[axis], axis) for axis in (*order, best)])


def _block(kernel: Kernel) -> Shape:
    shape, last = kernel.shape, len(kernel.shape) - 1
    block = [max(size, 1) for size in shape]
    if any(store.indices for store in kernel.stores):  # Where several elements store to one place, the last wins.
        return tuple(block)
    elements = max(int(_TASK_CYCLES / _cycles(kernel)), min(kernel.size // _MOST_TASKS, _LONGEST_TASK), LANES)

    def cut(axes: Sequence[int], limit: int) -> int:
        """Cut the slowest of `axes` until a block has about `limit` elements of them, and return how many it has."""
        for place, axis in enumerate(axes):
            rest = math.prod(block[later] for later in axes[place + 1 :])
            strips = axis == last - 1 and any(slot.memory and slot.strides[axis] == 1 for slot in kernel.slots)
            block[axis] = min(evenly(shape[axis], limit // rest, LANES if axis == last or strips else 1), block[axis])
            limit = max(limit // block[axis], 1)
        return math.prod(block[axis] for axis in axes)

    outer = [axis for axis in range(last + 1) if axis not in kernel.inner]
    inner, least = max(kernel.inner_size, 1), 1 if last in kernel.inner else min(shape[-1], _LEAST_COLUMNS)
    if kernel.outer_size < _MOST_PARTS * least and inner > 2 * _LEAST_ROWS and kernel.size > 2 * elements:
        inner = cut(kernel.inner, max(elements // least, inner // _MOST_PARTS, _LEAST_ROWS))
    cut(outer, max(elements // inner, least))
    return tuple(block)
