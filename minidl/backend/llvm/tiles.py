"""The two inner functions of every product: packing the second factor into panels, and multiplying a register tile.

Elements are found through tables of offsets, one for each of the product's axes, so these serve matrices in any
layout, and the windows of a convolution.
"""

import functools

from minidl.backend.core.dtypes import DType
from minidl.backend.llvm.ir import Function, Register, Variable, least, multiply_add
from minidl.backend.llvm.jobs import pieces

LOOK_AHEAD = 16  # How far past their ends the tables are read, to fetch elements before they are needed.


@functools.cache
def multiply_tile(dtype: DType, lanes: int, rows: int, vectors: int, ragged: bool) -> str:
    """(a, a's rows, a's terms, depth, panel, c, c's rows, addend, its scale, columns, ahead, its rows).

    c = a @ panel + addend. Meanwhile it fetches eight rows of `ahead`, whose terms lie as a's do.
    The addend may be 0 for none. Its rows are c's times its scale. Only a `ragged` tile has fewer columns than lanes.
    """
    function = Function(12)
    a, a_rows, a_terms, depth, panel, c, c_rows, addend, scale, columns, ahead, ahead_rows = function.arguments
    starts = [a.pointer(dtype) + a_rows.pointer()[row] for row in range(rows)]
    totals = [[Variable(function.constant(0, dtype, lanes)) for _ in range(vectors)] for _ in starts]
    targets = [c_rows.pointer()[row] for row in range(rows)]
    with function.loop(0, depth) as term:
        offset, line = a_terms.pointer()[term], panel.pointer(dtype) + term * (vectors * lanes)
        factors = [(line + vector * lanes).load(lanes) for vector in range(vectors)]
        if rows * vectors > 12:  # A smaller tile has no time to spare.
            (ahead.pointer(dtype) + ahead_rows.pointer()[term & 7] + offset).prefetch()
        for start, row in zip(starts, totals):
            element = start[offset].spread(lanes)
            for total, factor in zip(row, factors):
                total.set(multiply_add(element, factor, total.get()))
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
