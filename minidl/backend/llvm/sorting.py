"""Sorts and running sums as jobs, so that a step with an embedding's gradient need not return to Python."""

import functools
from collections.abc import Iterator

from minidl.backend.calls import Argsort, Scan
from minidl.backend.core.dtypes import DType, float64, is_float
from minidl.backend.llvm.ir import Pointer, Register, Variable, least, most, where
from minidl.backend.llvm.jobs import Job, Task, evenly, temporary
from minidl.backend.llvm.nests import LANES

_TASK_ELEMENTS = 2**12


def argsort_jobs(call: Argsort) -> Iterator[Job]:
    """A task sorts whole rows."""
    (keys,), (rows, length) = call.inputs, call.inputs[0].shape
    block = evenly(rows, _TASK_ELEMENTS // length)
    words = [keys, *call.outputs, temporary(keys, (rows, 3, length)), length, (length - 1).bit_length()]
    yield Job(_merge_sort(), words, (rows,), (block,), 8 * block * length * length.bit_length())


@functools.cache
def _merge_sort() -> str:
    """Runs of doubling length go back and forth between two arrays of keys and two of places. No branch needs a key."""
    task = Task()
    length, passes, rows = task.words[3], task.words[4], task.range(0)
    with task.loop(rows.start, rows.stop) as row:
        given, order = (task.words[number].pointer() + row * length for number in (0, 1))
        spare = task.words[2].pointer() + 3 * row * length

        def arrays(left: Register, spare: Pointer = spare, order: Pointer = order) -> list[Pointer]:
            """The keys and places when so many passes are left."""
            odd = left & 1
            return [spare + odd * length, where(odd.equals(0), order.address, (spare + 2 * length).address).pointer()]

        keys, places = arrays(passes)
        with task.loop(0, length) as place:
            keys[place], places[place] = given[place], place
        with task.loop(0, passes) as number:
            (keys, places), (new_keys, new_places) = arrays(passes - number), arrays(passes - number - 1)
            run = task.constant(1) << number
            with task.loop(0, length, 2 * run) as start:
                middle, end = least(start + run, length), least(start + 2 * run, length)
                left, right = Variable(start), Variable(middle)
                with task.loop(start, end) as place:
                    first, second = left.get(), right.get()
                    smaller = keys[least(second, end - 1)] < keys[least(first, end - 1)]
                    from_right = (first >= middle) | ((second < end) & smaller)
                    taken = where(from_right, second, first)
                    new_keys[place], new_places[place] = keys[taken], places[taken]
                    left.set(first + (~from_right).to(first.dtype))
                    right.set(second + from_right.to(first.dtype))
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
