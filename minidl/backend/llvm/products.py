"""Products as jobs. A task packs a block of the second factor, and multiplies the first with it tile by tile."""

import functools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.backend.calls import Fused, Matmul
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.view import View
from minidl.backend.llvm.blocks import Words, fetching, multiply_block, pack_block
from minidl.backend.llvm.epilogues import epilogue_for
from minidl.backend.llvm.jobs import Job, Machine, evenly, pieces, temporary
from minidl.backend.llvm.kernels import formula_jobs, kernel_jobs
from minidl.backend.llvm.nests import LANES
from minidl.backend.llvm.tiles import LOOK_AHEAD, multiply_thin, multiply_tile, pack_panels, pack_strips

Axes: TypeAlias = tuple[tuple[int, int], ...]  # The sizes and strides of the axes that an index counts through.

# The most columns of a task, and the elements of its panels and of its result, which share the second cache.
# Processors with narrower vectors have less of that.
_LIMITS = {True: (192, 192 * 384, 192 * 512), False: (128, 128 * 256, 128 * 256)}
_PACK_CYCLES, _READ_CYCLES, _TASK_CYCLES = 1.0, 0.15, 1000  # For an element of b, for one of a, and for any task.
_STRAGGLING, _SHARING_CYCLES = 0.15, 4000  # The share of a task by which the last thread is late, and what more.
_LEAST_TERMS, _MOST_PARTS = 512, 48  # Where tasks share a sum.
_MOST_THIN_TERMS = 2**13  # A longer sum is more exact in blocks.
_FEW_ROWS = 96  # Up to here, one task has all the rows that an epilogue sums, so no cut decides that order.
_FEW_STRIPS = 4
_STRIPS_BLOCK = 16, 512  # The strips and terms that a task copies.
_ASSUMED_THREADS = 16  # Where the cuts decide the order of a sum.


class Operand(NamedTuple):
    """A batch of matrices: the first element, the stride between matrices, and where rows and columns lie."""

    view: View
    between: int
    rows: Axes
    columns: Axes


@dataclass
class Kept:
    """What products of one shape with the same single matrix `b` make of it only once."""

    b: View
    wide: View | None = None  # Its copy in float32.
    packed: dict[str, Any] | None = None  # The words that lead to its panels.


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


def matmul_jobs(call: Matmul, machine: Machine, fused: Fused | None = None, kept: Kept | None = None) -> Iterator[Job]:
    """For float32 and float64."""
    a, b, c = (
        Operand(view, view.element_strides[0], *(((view.shape[n], view.element_strides[n]),) for n in (1, 2)))
        for view in (*call.inputs[:2], call.outputs[0])
    )
    if thin := _thin_job(call, machine):
        yield thin
        yield from kernel_jobs(fused.work) if fused else ()
    else:
        yield from product_jobs(machine, c.view.shape[0], a, b, c, call.bias, fused, kept)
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
    kept: Kept | None = None,
) -> Iterator[Job]:
    """c = a @ b + bias, and the epilogue of `fused`. Along b's rows or its columns, whole vectors are neighbours."""
    rows, columns, terms = size_of(c.rows), size_of(c.columns), size_of(a.columns)
    parts = 1
    if terms >= 4 * max(rows, columns):
        tiles = batch * pieces(rows, 256) * pieces(columns, 128)
        parts = max(min(terms // _LEAST_TERMS, _MOST_PARTS // tiles), 1)
    if parts == 1 and run_of(c.columns) == columns:
        yield from _tasks(machine, batch, terms, a, b, c, bias, fused, kept)
        return
    share = evenly(terms, pieces(terms, parts), LANES)
    sizes = [size for size, _ in (*c.rows, *c.columns)]
    partial = temporary(c.view, (pieces(terms, share), batch, *sizes))
    dense = Operand(partial, rows * columns, ((rows, columns),), ((columns, 1),))
    yield from _tasks(machine, batch, share, a, b, dense, kept=kept)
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
    kept: Kept | None = None,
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
    run, shape = run_of(b.columns), (batch, terms, rows, columns)
    transposing, last = run < columns and run % lanes > 0, (columns - 1) % width + 1
    reach = 1 + sum((size - 1) * abs(stride) for size, stride in (*a.rows, *a.columns))
    if run_of(a.rows) == rows > height and columns > width and rows * terms <= reach:  # Windows may overlap.
        a = yield from _in_strips(a, batch if a.between else 1, height)
    tiles = [
        multiply_tile(dtype, lanes, count, pieces(size, lanes), size % lanes > 0)
        for count in (min(height, rows), rows % height or height)
        for size in (min(width, columns), last)
    ]
    a_rows, a_terms, b_terms, b_columns = map(offsets, (a.rows, a.columns, b.rows, b.columns))
    in_row = pieces(min(across, columns), width)
    for_a = rows > _FEW_STRIPS * height  # Otherwise a is small, and every tile is needed to fetch b.
    for_b = (in_row - for_a) * pieces(min(down, rows), height)
    b_steps = (lanes, 1) if transposing else (1, lanes)
    epilogue = epilogue_for(fused, down, across)
    words = Words(
        *(a.view, a.between, a_rows, a_terms, b.view, b.between, b_terms, b_columns),
        *(c.view, c.between, offsets(((rows, epilogue.pitch),) if epilogue.pitch else c.rows), batch),
        *(0 if bias is None else bias, epilogue.pitch, depth, height, width, across),
        *fetching(a_rows[:height, None] + a_terms[:depth], dtype, for_a, depth),
        *fetching(b_terms[: depth : b_steps[0], None] + b_columns[: across : b_steps[1]], dtype, for_b, depth),
        *(not sums, pack_panels(dtype, lanes, transposing), *tiles),
    )
    if kept is not None:
        pitch = pieces(terms, LANES) * LANES
        if kept.packed is None:
            panels = temporary(b.view, (pieces(columns, across) * across, pitch))
            block = 1, share, max(rows, 1), across
            yield Job(pack_block(dtype), [*words, panels, pitch], shape, block, share * across * _PACK_CYCLES)
            starts = offsets(((terms, across),)), offsets(((columns, pitch),))
            lines = fetching(np.arange(0, depth * across, lanes), dtype, for_b, depth)
            names = "b", "b_terms", "b_columns", "b_lines", "b_count", "b_pace", "pack"
            kept.packed = dict(zip(names, (panels, *starts, *lines, 0), strict=True))
        words = words._replace(**kept.packed)
    room = (depth + bool(epilogue.pitch) * down) * across * dtype.itemsize
    cycles = down * across * share / (2 * lanes) + epilogue.cycles
    yield Job(multiply_block(dtype), [*words, *epilogue.words], shape, (1, share, down, across), cycles, room)
    yield from epilogue.closing


def _in_strips(a: Operand, batch: int, height: int) -> Generator[Job, None, Operand]:
    """Give the job that copies a transposed a, and return the copy. In a itself each term is a cache line apart."""
    rows, terms = size_of(a.rows), size_of(a.columns)
    strips = temporary(a.view, (batch, pieces(rows, height), terms, height))
    between, apart = strips.element_strides[:2]
    block = 1, evenly(rows, _STRIPS_BLOCK[0] * height, height), evenly(terms, _STRIPS_BLOCK[1])
    words = a.view, a.between, strips, between, offsets(a.columns), terms
    yield Job(pack_strips(a.view.dtype, height), words, (batch, rows, terms), block, math.prod(block) * _PACK_CYCLES)
    return Operand(strips, a.between and between, ((pieces(rows, height), apart), (height, 1)), ((terms, height),))
