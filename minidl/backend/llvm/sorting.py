"""Sorts and running sums as jobs, so that a step with an embedding's gradient need not return to Python."""

import functools
from collections.abc import Iterator

from minidl.backend.calls import Argsort, Scan
from minidl.backend.codegen.loops import UINT64
from minidl.backend.core.dtypes import DType, bool_, float64, int64, is_float
from minidl.backend.llvm.ir import Pointer, Register, Variable, least, most, where
from minidl.backend.llvm.jobs import Job, Task, evenly, temporary
from minidl.backend.llvm.nests import LANES

_TASK_ELEMENTS = 2**12
_MOST_INSERTED = 48  # Beyond this, moving the larger keys aside takes longer than counting digits.


def argsort_jobs(call: Argsort) -> Iterator[Job]:
    """A task sorts whole rows."""
    rows, length = call.inputs[0].shape
    block, wanted = evenly(rows, _TASK_ELEMENTS // length), call.wanted or length
    if wanted <= _MOST_INSERTED:
        source, last, room = _insertion_sort(), wanted, 8 * wanted
    else:
        source, last, room = _radix_sort(), temporary(call.inputs[0], (rows, length)), 0
    yield Job(source, [*call.operands, length, last], (rows,), (block,), 32 * block * length, room)


@functools.cache
def _insertion_sort() -> str:
    """Keeps the wanted number of smallest keys in order. In a long row, most keys take one comparison."""
    task = Task()
    length, wanted, best = task.words[2], task.words[3], task.room
    with task.loop(*task.range(0)[:2]) as row, task.loop(0, length) as place:
        keys, order = (task.words[number].pointer() + row * length for number in (0, 1))
        key, hole = keys[place], Variable(least(place, wanted - 1))
        with task.when((place < wanted) | (key < best[most(least(place, wanted) - 1, 0)])):
            with task.repeat() as until:
                until(hole.get().equals(0))
                before = hole.get() - 1
                until(best[before] <= key)
                best[before + 1], order[before + 1] = best[before], order[before]
                hole.set(before)
            best[hole.get()], order[hole.get()] = key, place
    return task.source()


@functools.cache
def _radix_sort() -> str:
    """Orders the places by eight bits at a time, from the lowest. Bits in which no keys differ are passed over."""
    task = Task()
    length, starts = task.words[2], task.stack(int64, 256)
    with task.loop(*task.range(0)[:2]) as row:
        keys, order, spare = (task.words[number].pointer() + row * length for number in (0, 1, 3))
        lowest, differing = Variable(keys[0]), Variable(task.constant(0))
        with task.loop(0, length) as place:
            lowest.set(least(lowest.get(), keys[place]))
        with task.loop(0, length) as place:  # The differences are unsigned.
            differing.set(differing.get() | (keys[place] - lowest.get()))
            order[place] = place
        ordered = Variable(order.address)
        with task.repeat() as until:
            until(differing.get().equals(0))
            shift = task.call("@llvm.cttz.i64", differing.get(), task.constant(False, bool_))
            differing.set(differing.get() & ~(task.constant(255) << shift))
            old, new = ordered.get().pointer(), (order.address ^ spare.address ^ ordered.get()).pointer()

            def start_of(key: Register, lowest: Variable = lowest, shift: Register = shift) -> Pointer:
                return starts + ((key - lowest.get()).to(UINT64) >> shift & 255)

            with task.loop(0, 256) as digit:
                starts[digit] = 0
            with task.loop(0, length) as place:
                count = start_of(keys[place])
                count[0] += 1
            total = Variable(task.constant(0))
            with task.loop(0, 256) as digit:
                starts[digit], following = total.get(), total.get() + starts[digit]
                total.set(following)
            with task.loop(0, length) as place:
                start = start_of(keys[taken := old[place]])
                new[start[0]], start[0] = taken, start[0] + 1
            ordered.set(new.address)
        with task.when(ordered.get().differs(order.address)), task.loop(0, length) as place:
            order[place] = spare[place]
    return task.source()


def scan_jobs(call: Scan) -> Iterator[Job]:
    """A task takes whole columns."""
    (values, *segments), (count, length, columns) = call.inputs, call.inputs[0].shape
    across = min(evenly(columns, max(_TASK_ELEMENTS // length, 2 * LANES), LANES), columns)
    block = evenly(count, _TASK_ELEMENTS // (length * across))
    source = _scan(values.dtype, LANES if columns > 1 else 1, bool(segments))
    words = [values, *call.outputs, length, columns, *segments]
    yield Job(source, words, (count, columns), (block, across), 4 * block * length * (1 + across // LANES))


@functools.cache
def _scan(dtype: DType, lanes: int, segmented: bool) -> str:
    task = Task()
    values, sums, length, width = (
        task.words[0].pointer(dtype),
        task.words[1].pointer(dtype),
        task.words[2],
        task.words[3],
    )
    with task.loop(*task.range(0)[:2]) as outer, task.loop(*task.range(1)[:2], lanes) as column:
        mask = task.first_lanes(width - column, lanes) if lanes > 1 else None
        total = Variable(task.constant(0, float64 if is_float(dtype) else dtype, lanes))
        with task.loop(0, length) as row:
            before, place = total.get(), (outer * length + row) * width + column
            if segmented:
                segments = task.words[4].pointer() + outer * length
                before = where(segments[row].equals(segments[most(row - 1, 0)]), before, 0)
            total.set(before + (values + place).load(lanes, mask).to(before.dtype))
            (sums + place).store(total.get().to(dtype), mask)
    return task.source()
