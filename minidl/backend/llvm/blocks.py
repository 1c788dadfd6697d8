"""A product's task: the loops over its block that call the packing, the tiles and the epilogue."""

import functools
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.core.dtypes import DType
from minidl.backend.llvm.epilogues import run_epilogue
from minidl.backend.llvm.ir import Register, Variable, least, where
from minidl.backend.llvm.jobs import Task, pieces
from minidl.backend.llvm.nests import LANES

_LINE_BYTES = 64
_SLOWEST_PACE = 4


class Words(NamedTuple):
    """The first words of `multiply_block` and `pack_block`, whose axes are the batch, terms, rows and columns."""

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
    a_lines: Any  # These three and the next are from `fetching`: for a tile's rows of a, and for a block of b.
    a_count: Any
    a_pace: Any
    b_lines: Any
    b_count: Any
    b_pace: Any
    by_strips: Any  # Whether the epilogue follows each row of tiles, and not the whole block.
    pack: Any  # 0 if b is packed already. Its tables then say where the blocks start.
    tile: Any
    narrow_tile: Any
    low_tile: Any
    corner_tile: Any


def fetching(offsets: np.ndarray[Any, Any], dtype: DType, tiles: int, depth: int) -> tuple[Any, int, int]:
    """The cache lines of these elements, from the first element's; their number; and the pace for so many tiles."""
    line = _LINE_BYTES // dtype.itemsize
    lines = np.unique((offsets - offsets.flat[0]) // line) * line if tiles and offsets.size else np.zeros(0, np.int64)
    pace = min(max((tiles * depth // max(len(lines), 1)).bit_length() - 1, 0), _SLOWEST_PACE)
    return np.append(lines, np.zeros(depth, np.int64)), len(lines), pace


def _pack(task: Task, words: Words, dtype: DType, first: Register, depth: Register, panels: Register) -> None:
    b, columns = words.b.pointer(dtype) + task.range(0).start * words.b_between, task.range(3)
    b_terms, b_columns = words.b_terms.pointer() + first, words.b_columns.pointer() + columns.start
    sizes = columns.stop - columns.start, panels, words.width, words.width * pieces(depth, LANES) * LANES
    task.call(words.pack, b.address, b_terms.address, depth, b_columns.address, *sizes)


@functools.cache
def pack_block(dtype: DType) -> str:
    """Packs b for later products. The last words are the panels, and the stride between their columns."""
    task = Task()
    words, terms = task.named_words(Words), task.range(1)
    panels = task.words[len(words)].pointer(dtype) + task.range(3).start * task.words[len(words) + 1]
    with task.loop(terms.start, terms.stop, words.depth) as first:
        depth = least(words.depth, terms.stop - first)
        _pack(task, words, dtype, first, depth, (panels + first * words.across).address)
    return task.source()


@functools.cache
def multiply_block(dtype: DType) -> str:
    """The last words are the epilogue's. In each row of tiles, the first fetch a's next rows and the others b."""
    task = Task()
    words = task.named_words(Words)
    batch, terms, rows, columns = map(task.range, range(4))
    a = words.a.pointer(dtype) + batch.start * words.a_between
    b = words.b.pointer(dtype) + batch.start * words.b_between
    b_terms, b_columns, room = words.b_terms.pointer(), words.b_columns.pointer(), task.room.of(dtype)
    stored = words.c.pointer(dtype) + (terms.number * words.batch + batch.start) * words.c_between
    # A strip that is finished in one pass leaves its place in the room, and in the first cache, to the next.
    passing = (words.by_strips > 0) & (terms.stop - terms.start <= words.depth)
    with task.loop(terms.start, terms.stop, words.depth) as first:
        depth, later = least(words.depth, terms.stop - first), first > terms.start
        packed = b + (b_terms[first] + b_columns[columns.start])
        panels = where(words.pack.equals(0), packed.address, room.address).pointer(dtype)
        with task.when(words.pack.differs(0)):
            _pack(task, words, dtype, first, depth, room.address)
        # b's next block has further terms, or else belongs to the task that this thread is likely to take next.
        further = first + depth < terms.stop
        next_b = b + where(further, b_terms[first + depth], b_terms[terms.start])
        next_b += where(further, b_columns[columns.start], b_columns[columns.stop])
        a_terms, b_line = words.a_terms.pointer() + first, Variable(task.constant(0))
        with task.loop(rows.start, rows.stop, words.height) as top:
            low, a_rows = rows.stop - top < words.height, words.a_rows.pointer() + top
            next_a, a_line = a + (a_rows[words.height] + a_terms[0]), Variable(task.constant(0))
            unstored = room + (words.depth * words.across - where(passing, top, rows.start) * words.pitch)
            c = where(words.pitch > 0, (unstored + -columns.start).address, stored.address).pointer(dtype)
            with task.loop(columns.start, columns.stop, words.width) as left:
                count, for_a = columns.stop - left, a_line.get() < words.a_count
                tiles = where(low, words.corner_tile, words.narrow_tile), where(low, words.low_tile, words.tile)
                bias = where(words.bias.equals(0), 0, (words.bias.pointer(dtype) + left).address)
                of_a = next_a.address, (words.a_lines.pointer() + a_line.get()).address, words.a_pace
                of_b = next_b.address, (words.b_lines.pointer() + b_line.get()).address, words.b_pace
                task.call(
                    where(count < words.width, *tiles),
                    *(a.address, a_rows.address, a_terms.address),
                    *(depth, (panels + (left - columns.start) * pieces(depth, LANES) * LANES).address),
                    *((c + left).address, (words.c_rows.pointer() + top).address),
                    *(where(later, (c + left).address, bias), later.to(count.dtype), count),
                    *(where(for_a, one, other) for one, other in zip(of_a, of_b)),
                )
                a_line.set(a_line.get() + (words.depth >> words.a_pace))
                b_line.set(least(b_line.get() + where(for_a, 0, depth >> words.b_pace), words.b_count))
            bottom = least(top + words.height, rows.stop)
            with task.when(~further & ((words.by_strips > 0) | bottom.equals(rows.stop))):
                done = rows._replace(start=where(words.by_strips > 0, top, rows.start), stop=bottom)
                run_epilogue(task, task.words + len(words), c.address, done, columns)
    return task.source()
