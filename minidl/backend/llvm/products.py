"""Products as jobs. A task packs a block of the second factor, and multiplies the first with it tile by tile."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.backend.calls import Fused, Matmul
from minidl.backend.core.dtypes import DType
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.view import View
from minidl.backend.llvm.epilogues import epilogue_for, run_epilogue
from minidl.backend.llvm.ir import Variable, least, where
from minidl.backend.llvm.jobs import Job, Machine, Task, evenly, pieces, temporary
from minidl.backend.llvm.kernels import formula_jobs, kernel_jobs
from minidl.backend.llvm.nests import LANES
from minidl.backend.llvm.tiles import LOOK_AHEAD, multiply_thin, multiply_tile, pack_panels

Axes: TypeAlias = tuple[tuple[int, int], ...]  # The sizes and strides of the axes that an index counts through.

# The most columns of a task, and the elements of its panels and of its result, which share the second cache.
# Processors with narrower vectors have less of that.
_LIMITS = {True: (192, 192 * 384, 192 * 512), False: (128, 128 * 256, 128 * 256)}
_PACK_CYCLES, _READ_CYCLES, _TASK_CYCLES = 0.4, 0.15, 1000  # For an element of b, for one of a, and for any task.
_STRAGGLING, _SHARING_CYCLES = 0.15, 4000  # The share of a task by which the last thread is late, and what more.
_LEAST_TERMS, _MOST_PARTS = 512, 48  # Where tasks share a sum.
_MOST_THIN_TERMS = 2**13  # A longer sum is more exact in blocks.
_FEW_ROWS = 96  # Up to here, one task has all the rows that an epilogue sums, so no cut decides that order.
_ASSUMED_THREADS = 16  # Where the cuts decide the order of a sum.


class Operand(NamedTuple):
    """A batch of matrices: the first element, the stride between matrices, and where rows and columns lie."""

    view: View
    between: int
    rows: Axes
    columns: Axes


def size_of(axes: Axes) -> int:
    """How far an index counts."""
    return math.prod(size for size, _ in axes)


def offsets(axes: Axes) -> np.ndarray[Any, Any]:
    """The offset for each value of an index. The memory after the table holds `LOOK_AHEAD` entries more."""
    (size, stride), *others = axes
    rounded = size if others else 1 << (size - 1).bit_length()  # So that a causal attention's blocks share tables.
    return _table(((rounded, stride), *others))[: size_of(axes)]


@functools.lru_cache(64)
def _table(axes: Axes) -> np.ndarray[Any, Any]:
    table = np.zeros(1, np.int64)
    for size, stride in axes:
        table = (table[:, None] + np.arange(size) * stride).ravel()
    return np.append(table, [table[-1]] * LOOK_AHEAD)


def run_of(axes: Axes) -> int:
    """How many values of an index in a row are neighbours in memory."""
    run = 1
    for size, stride in reversed(axes):
        if size > 1 and stride != run:
            break
        run *= size
    return run


def matmul_jobs(call: Matmul, machine: Machine, fused: Fused | None = None) -> Iterator[Job]:
    """For float32 and float64."""
    a, b, c = (
        Operand(view, view.element_strides[0], *(((view.shape[n], view.element_strides[n]),) for n in (1, 2)))
        for view in (*call.inputs[:2], call.outputs[0])
    )
    if thin := _thin_job(call, machine):
        yield thin
        yield from kernel_jobs(fused.work) if fused else ()
    else:
        yield from product_jobs(machine, c.view.shape[0], a, b, c, call.bias, fused)
    if call.sums is not None:
        sums = call.sums.restride((1, *call.sums.shape, 1), (0, *call.sums.element_strides, 0))
        yield from formula_jobs(sum_of, a.view, out=sums, axis=(0, 2))


def _thin_job(call: Matmul, machine: Machine) -> Job | None:
    """For a few rows, such as one sample's. Each element is one task's whole sum, so the cuts decide no bits."""
    (a, b), c = call.inputs[:2], call.outputs[0]
    (batch, rows, terms), columns, lanes = a.shape, c.shape[2], machine.vector_bytes // c.dtype.itemsize
    by_terms = a.element_strides[2] == b.element_strides[1] == 1 and terms >= 4 * LANES
    by_columns = b.element_strides[2] == 1 and columns >= 4 * LANES
    if rows > machine.registers // 8 or terms > _MOST_THIN_TERMS or not (by_terms or by_columns):
        return None
    shares = min(pieces(machine.threads, batch), pieces(terms * columns, 2**15))
    across = evenly(columns, min(pieces(columns, shares), 2**13 // rows), LANES)
    words = [word for view in (a, b, c) for word in (view, *view.element_strides)]
    words += [0 if call.bias is None else call.bias, terms]
    source = multiply_thin(c.dtype, lanes, rows, by_terms)
    return Job(source, words, (batch, columns), (1, across), across * terms * (1 + rows) / lanes)


def product_jobs(
    machine: Machine,
    batch: int,
    a: Operand,
    b: Operand,
    c: Operand,
    bias: View | None = None,
    fused: Fused | None = None,
) -> Iterator[Job]:
    """c = a @ b + bias, and the epilogue of `fused`. Along b's rows or its columns, whole vectors are neighbours."""
    rows, columns, terms = size_of(c.rows), size_of(c.columns), size_of(a.columns)
    parts = 1
    if terms >= 4 * max(rows, columns):
        tiles = batch * pieces(rows, 256) * pieces(columns, 128)
        parts = max(min(terms // _LEAST_TERMS, _MOST_PARTS // tiles), 1)
    if parts == 1 and run_of(c.columns) == columns:
        yield from _tasks(machine, batch, terms, a, b, c, bias, fused)
        return
    share = evenly(terms, pieces(terms, parts), LANES)
    sizes = [size for size, _ in (*c.rows, *c.columns)]
    partial = temporary(c.view, (pieces(terms, share), batch, *sizes))
    yield from _tasks(
        machine, batch, share, a, b, Operand(partial, rows * columns, ((rows, columns),), ((columns, 1),))
    )
    target = c.view.restride((1, batch, *sizes), (0, c.between, *(stride for _, stride in (*c.rows, *c.columns))))
    yield from formula_jobs(_total, partial, bias, out=target, axis=(0,))
    if fused:
        yield from kernel_jobs(fused.work)


def _total(partial: Any, bias: Any) -> Any:
    return sum_of(partial) if bias is None else sum_of(partial) + bias


def _tile(machine: Machine, lanes: int, columns: int) -> tuple[int, int]:
    """The rows and vectors of a tile. It leaves registers for one line of the panel and one element of a."""
    vectors = pieces(columns, lanes)
    if machine.registers < 32:
        return (6, 2) if vectors > 1 else (8, 1)
    vectors = evenly(vectors, 4)
    return 6 if vectors > 2 else 8, vectors


@functools.lru_cache(1024)
def _block(machine: Machine, others: int, shape: tuple[int, int, int], tile: tuple[int, int]) -> tuple[int, int]:
    """A task's rows and columns. Fewer rows mean more packing, and fewer columns more passes over a."""
    (rows, columns, terms), (height, width), threads = shape, tile, machine.threads
    most_columns, _, result = _LIMITS[machine.vector_bytes == 64]

    def cycles(block: tuple[int, int]) -> float:
        down, across = min(block[0], rows), min(block[1], columns)
        each = (terms + 8) * down * across / 32 + terms * (across * _PACK_CYCLES + down * _READ_CYCLES) + _TASK_CYCLES
        tasks = others * pieces(rows, down) * pieces(columns, across)
        return each * pieces(tasks, threads) + (each * _STRAGGLING + _SHARING_CYCLES if min(tasks, threads) > 1 else 0)

    blocks = []
    for across in (evenly(columns, most_columns // share, width) for share in (1, 2, 3, 4)):
        fewest = pieces(rows, result // max(across, 96))
        blocks += [(evenly(rows, pieces(rows, count), height), across) for count in range(fewest, fewest + 4 * threads)]
    return min(blocks, key=cycles)


def _tasks(
    machine: Machine,
    batch: int,
    share: int,
    a: Operand,
    b: Operand,
    c: Operand,
    bias: View | None = None,
    fused: Fused | None = None,
) -> Iterator[Job]:
    """Each `share` of the terms gives its own batch of results."""
    dtype, rows, columns, terms = c.view.dtype, size_of(c.rows), size_of(c.columns), size_of(a.columns)
    lanes = machine.vector_bytes // dtype.itemsize
    height, vectors = _tile(machine, lanes, columns)
    width, (most_columns, panels, _) = vectors * lanes, _LIMITS[machine.vector_bytes == 64]
    sums = fused is not None and fused.epilogue.reduces
    if sums and rows > _FEW_ROWS:
        machine = machine._replace(threads=_ASSUMED_THREADS)
    tile = height, math.lcm(width, LANES)
    down, across = _block(machine, batch * pieces(terms, share), (rows, columns, share), tile)
    down = evenly(rows, rows, height) if sums and rows <= _FEW_ROWS else down
    depth = evenly(share, panels // max(evenly(columns, most_columns), 128), LANES)
    run = run_of(b.columns)
    transposing = run < columns and run % lanes > 0
    # The larger factor is the one that the caches do not hold.
    fetched = columns if transposing and rows <= 2 * columns and run_of(a.columns) == terms else 0
    last = (columns - 1) % width + 1
    tiles = [
        multiply_tile(dtype, lanes, count, pieces(size, lanes), size % lanes > 0)
        for count in (min(height, rows), rows % height or height)
        for size in (min(width, columns), last)
    ]
    epilogue = epilogue_for(fused, down, across)
    c_rows = ((rows, epilogue.pitch),) if epilogue.pitch else c.rows
    words = _Words(
        *(a.view, a.between, offsets(a.rows), offsets(a.columns)),
        *(b.view, b.between, offsets(b.rows), offsets(b.columns)),
        *(c.view, c.between, offsets(c_rows), batch, 0 if bias is None else bias, epilogue.pitch),
        *(depth, height, width, across, fetched, pack_panels(dtype, lanes, transposing), *tiles),
    )
    room = (depth + bool(epilogue.pitch) * down) * across * dtype.itemsize
    cycles = down * across * share / (2 * lanes) + epilogue.cycles
    shape, block = (batch, terms, rows, columns), (1, share, down, across)
    yield Job(_driver(dtype), [*words, *epilogue.words], shape, block, cycles, room)
    yield from epilogue.closing


class _Words(NamedTuple):
    a: Any
    a_between: Any
    a_rows: Any
    a_terms: Any
    b: Any
    b_between: Any
    b_terms: Any
    b_columns: Any
    c: Any
    c_between: Any
    c_rows: Any
    batch: Any
    bias: Any
    pitch: Any  # Of the result in the room, if it is not stored.
    depth: Any
    height: Any
    width: Any
    across: Any
    fetched: Any  # The columns of b that tiles fetch ahead, in place of a's rows: all of them, or none.
    pack: Any
    tile: Any
    narrow_tile: Any
    low_tile: Any
    corner_tile: Any


@functools.cache
def _driver(dtype: DType) -> str:
    task = Task()
    words = task.named_words(_Words)
    batch, terms, rows, columns = map(task.range, range(4))
    a = words.a.pointer(dtype) + batch.start * words.a_between
    b = words.b.pointer(dtype) + batch.start * words.b_between
    panels = task.room.of(dtype)
    stored = words.c.pointer(dtype) + (terms.number * words.batch + batch.start) * words.c_between
    unstored = panels + (words.depth * words.across - rows.start * words.pitch - columns.start)
    c = where(words.pitch > 0, unstored.address, stored.address).pointer(dtype)
    with task.loop(terms.start, terms.stop, words.depth) as first:
        depth, later = least(words.depth, terms.stop - first), first > terms.start
        b_terms, b_columns = words.b_terms.pointer() + first, words.b_columns.pointer() + columns.start
        sizes = columns.stop - columns.start, panels.address, words.width, words.width * words.depth
        task.call(words.pack, b.address, b_terms.address, depth, b_columns.address, *sizes)
        # b's next block has further terms, or else belongs to the task that this thread is likely to take next.
        further = first + depth < terms.stop
        next_b = b + where(further, depth, terms.start - first)
        cursor = Variable(where(further, columns.start, columns.stop))
        end = least(cursor.get() + words.across, words.fetched)
        a_terms = (words.a_terms.pointer() + first).address
        with task.loop(rows.start, rows.stop, words.height) as top:
            low, a_rows = rows.stop - top < words.height, words.a_rows.pointer() + top
            with task.loop(columns.start, columns.stop, words.width) as left:
                count = columns.stop - left
                tiles = where(low, words.corner_tile, words.narrow_tile), where(low, words.low_tile, words.tile)
                bias = where(words.bias.equals(0), 0, (words.bias.pointer(dtype) + left).address)
                of_b = next_b.address, (words.b_columns.pointer() + cursor.get()).address
                of_a = a.address, (a_rows + 8).address
                task.call(
                    where(count < words.width, *tiles),
                    *(a.address, a_rows.address, a_terms),
                    *(depth, (panels + (left - columns.start) * words.depth).address),
                    *((c + left).address, (words.c_rows.pointer() + top).address),
                    *(where(later, (c + left).address, bias), later.to(count.dtype), count),
                    *(where(cursor.get() < end, one, other) for one, other in zip(of_b, of_a)),
                )
                cursor.set(cursor.get() + 8)
    run_epilogue(task, task.words + len(words), c.address, rows, columns)
    return task.source()
