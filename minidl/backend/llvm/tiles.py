"""The inner functions of products: packing the second factor into panels, and multiplying a register tile.

Elements are found through tables of offsets, one for each of the product's axes, so these serve matrices in any
layout, and the windows of a convolution.
"""

import functools
from collections.abc import Iterator

from minidl.backend.core.dtypes import DType
from minidl.backend.llvm.ir import Function, Register, Variable, least, multiply_add
from minidl.backend.llvm.jobs import Task, pieces
from minidl.backend.llvm.reductions import lane_total

LOOK_AHEAD = 16  # How far past their ends the tables are read, to fetch elements before they are needed.
_DEEP = 64  # With this many terms, the lines of c arrive before a tile stores them.
_THIN_TILE = 4  # The lines of b that a thin product reads side by side.


@functools.cache
def multiply_tile(dtype: DType, lanes: int, rows: int, vectors: int, ragged: bool) -> str:
    """(a, a's rows, a's terms, depth, panel, c, c's rows, addend, its scale, columns, ahead, lines, pace).

    c = a @ panel + addend. Meanwhile it fetches what lies at the offsets `lines` from `ahead`, one in 2 ** pace terms.
    The addend may be 0 for none. Its rows are c's times its scale. Only a `ragged` tile has fewer columns than lanes.
    """
    function = Function(13)
    a, a_rows, a_terms, depth, panel, c, c_rows, addend, scale, columns, ahead, lines, pace = function.arguments
    starts = [a.pointer(dtype) + a_rows.pointer()[row] for row in range(rows)]
    totals = [[Variable(function.constant(0, dtype, lanes)) for _ in range(vectors)] for _ in starts]
    targets = [c_rows.pointer()[row] for row in range(rows)]
    with function.when(depth >= _DEEP):
        for target in targets:
            for vector in range(vectors):
                (c.pointer(dtype) + target + vector * lanes).prefetch()
    with function.loop(0, depth) as term:
        offset, line = a_terms.pointer()[term], panel.pointer(dtype) + term * (vectors * lanes)
        factors = [(line + vector * lanes).load(lanes) for vector in range(vectors)]
        for start, row in zip(starts, totals):
            element = start[offset].spread(lanes)
            for total, factor in zip(row, factors):
                total.set(multiply_add(element, factor, total.get()))
        if rows * vectors > 12:  # A smaller tile has no time to spare. Any earlier, LLVM would spill registers.
            (ahead.pointer(dtype) + lines.pointer()[term >> pace]).prefetch(soon=False)
    last = function.first_lanes(columns - (vectors - 1) * lanes, lanes) if ragged else None
    masks = [*[None] * (vectors - 1), last]
    with function.when(addend.differs(0)):
        for target, row in zip(targets, totals):
            line = addend.pointer(dtype) + target * scale
            for vector, total in enumerate(row):
                total.set(total.get() + (line + vector * lanes).load(lanes, masks[vector]))
    for target, row in zip(targets, totals):
        for vector, total in enumerate(row):
            (c.pointer(dtype) + target + vector * lanes).store(total.get(), masks[vector])
    return function.source()


@functools.cache
def multiply_thin(dtype: DType, lanes: int, rows: int, by_terms: bool) -> str:
    """A task of a product with so few `rows` that it reads b where it lies, since packing would take longer.

    The words are a, b and c, each with the strides of its three axes, then the bias or 0, and the number of terms.
    Vectors lie along b's columns; or `by_terms`, along the terms of both factors.
    """
    task = Task()
    batch, columns = task.range(0).start, task.range(1)
    a, b, c = (task.words[first].pointer(dtype) + batch * task.words[first + 1] for first in (0, 4, 8))
    a_row, a_term, b_term, b_column, c_row, bias, terms = (task.words[n] for n in (2, 3, 6, 7, 10, 12, 13))
    zeros, biases = task.constant(0, dtype, lanes), bias.pointer(dtype)

    def in_vectors(start: Register | int, stop: Register) -> Iterator[tuple[Register, Register | None]]:
        whole = stop - (stop - start) % lanes
        with task.loop(start, whole, lanes) as place:
            yield place, None
        with task.when(whole < stop):
            yield whole, task.first_lanes(stop - whole, lanes)

    if by_terms:
        with task.loop(columns.start, columns.stop, _THIN_TILE) as left:
            places = [least(left + step, columns.stop - 1) for step in range(_THIN_TILE)]  # The last may repeat.
            totals = [[Variable(zeros) for _ in range(rows)] for _ in places]
            for term, mask in in_vectors(0, terms):
                firsts = [(a + row * a_row + term).load(lanes, mask) for row in range(rows)]
                for place, sums in zip(places, totals):
                    second = (b + place * b_column + term).load(lanes, mask)
                    (b + (place + _THIN_TILE) * b_column + term).prefetch()
                    for first, total in zip(firsts, sums):
                        total.set(multiply_add(first, second, total.get()))
            for place, sums in zip(places, totals):
                for row, total in enumerate(sums):
                    c[row * c_row + place] = lane_total(total.get()) + (biases + place).or_zeros(bias.differs(0)).load()
        return task.source()
    for column, mask in in_vectors(columns.start, columns.stop):
        for row in range(rows):
            (c + row * c_row + column).store((biases + column).or_zeros(bias.differs(0)).load(lanes, mask), mask)
    with task.loop(0, terms, _THIN_TILE) as top:  # Each pass over c adds a few lines of b. Past the last come zeros.
        lines = [(top + step, top + step < terms) for step in range(_THIN_TILE)]
        elements = [[(a + row * a_row + n * a_term).or_zeros(on).load() for n, on in lines] for row in range(rows)]
        for column, mask in in_vectors(columns.start, columns.stop):
            seconds = [(b + n * b_term + column).or_zeros(on).load(lanes, mask) for n, on in lines]
            for n, _ in lines:
                (b + (n + _THIN_TILE) * b_term + column).prefetch()
            for row, firsts in enumerate(elements):
                part, target = zeros, c + row * c_row + column
                for first, second in zip(firsts, seconds):
                    part = multiply_add(first, second, part)
                target.store(target.load(lanes, mask) + part, mask)
    return task.source()


@functools.cache
def pack_panels(dtype: DType, lanes: int, transposing: bool) -> str:
    """(b, b's terms, depth, b's columns, how many, panels, a panel's width, its pitch): copy a block of b.

    A panel has a line for each term, and room for a multiple of `lanes` of them. The last panel may be narrower.
    In b, each vector's columns are neighbours; or if `transposing`, each `lanes` terms are.
    """
    function = Function(8)
    b, terms, depth, columns, count, panels, width, pitch = function.arguments
    source, rounded = b.pointer(dtype), pieces(count, lanes) * lanes

    def copy(top: Register, left: Register) -> None:
        panel = left // width
        step = least(width, rounded - panel * width)
        target = panels.pointer(dtype) + (panel * pitch + left - panel * width + top * step)
        rest = depth - top if transposing else count - left
        for whole in (True, False):
            with function.when(rest >= lanes if whole else rest < lanes):
                mask = None if whole else function.first_lanes(rest, lanes)
                if not transposing:
                    column = source + columns.pointer()[left]
                    with function.loop(top, least(top + lanes, depth)) as term:
                        (target + (term - top) * step).store((column + terms.pointer()[term]).load(lanes, mask))
                        (column + terms.pointer()[term + LOOK_AHEAD]).prefetch()
                    continue
                first = source + terms.pointer()[top]
                places = [first + columns.pointer()[least(left + lane, count - 1)] for lane in range(lanes)]
                for lane, place in enumerate(places):
                    (staged + lane * lanes).store(place.load(lanes, mask))
                    (place + 4 * LOOK_AHEAD).prefetch()  # The processor follows only a few streams by itself.
        if transposing:
            lines = _transposed([(staged + lane * lanes).load(lanes) for lane in range(lanes)])
            for lane, line in enumerate(lines):
                (target + lane * step).store(line)

    staged = function.stack(dtype, lanes * lanes)
    # Either way, the inner loop follows b's memory.
    slow, fast = (count, depth) if transposing else (depth, count)
    with function.loop(0, slow, lanes) as outer, function.loop(0, fast, lanes) as inner:
        copy(*((inner, outer) if transposing else (outer, inner)))
    return function.source()


@functools.cache
def pack_strips(dtype: DType, height: int) -> str:
    """A task that copies a block of a, whose rows are neighbours, into strips with `height` rows for each term.

    The words are a, the stride between its matrices, its terms, the strips, the stride between theirs, and a's terms.
    """
    task = Task()
    batch, rows, terms = task.range(0).start, task.range(1), task.range(2)
    a, strips = (task.words[first].pointer(dtype) + batch * task.words[first + 1] for first in (0, 2))
    a_terms, length = task.words[4].pointer(), task.words[5]
    with task.loop(terms.start, terms.stop, LOOK_AHEAD) as first, task.loop(rows.start, rows.stop, height) as top:
        for whole in (True, False):
            with task.when(rows.stop - top >= height if whole else rows.stop - top < height):
                mask = None if whole else task.first_lanes(rows.stop - top, height)
                with task.loop(first, least(first + LOOK_AHEAD, terms.stop)) as term:
                    (strips + (top * length + term * height)).store((a + top + a_terms[term]).load(height, mask))
                    (a + top + a_terms[term + LOOK_AHEAD]).prefetch()
    return task.source()


def _transposed(lines: list[Register]) -> list[Register]:
    """Swap ever smaller blocks across the diagonal."""
    size, half = len(lines), len(lines) // 2
    while half:
        low = [lane - half + size if lane & half else lane for lane in range(size)]
        for row in (row for row in range(size) if not row & half):
            first, second = lines[row], lines[row + half]
            lines[row] = first.shuffle(second, low)
            lines[row + half] = first.shuffle(second, [place + half for place in low])
        half //= 2
    return lines
