"""Convolutions in which each channel is its own group. Vectors lie along the channels.

All three roles are out[i] = the sum over j of padded[outputs[i] + terms[j]] * factor[j], where one index counts pixels
and the other taps. A table says where each padded pixel lies. A task looks it up there, or, if it will read each many
times, first copies the rows that it needs into its room.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.calls import Convolution, Fused
from minidl.backend.core import layout
from minidl.backend.core.compute import identity
from minidl.backend.core.dtypes import DType
from minidl.backend.core.reductions import sum_of
from minidl.backend.llvm.epilogues import epilogue_for, run_epilogue
from minidl.backend.llvm.ir import Variable, least, multiply_add, where
from minidl.backend.llvm.jobs import Job, Machine, Range, Task, evenly, pieces, temporary
from minidl.backend.llvm.kernels import formula_jobs
from minidl.backend.llvm.nests import LANES
from minidl.backend.llvm.products import offsets

_CHANNELS = 96  # Of a task that copies. Others take twice as many.
_CACHED_ELEMENTS, _ROOM_ELEMENTS = 2**13, 2**15  # What the first cache holds, and what is worth copying at once.
_TILE = 9  # Sums in flight: enough to hide their latency, and all the taps of the commonest window.


def is_depthwise(call: Convolution) -> bool:
    """Whether `depthwise_jobs` can do this call."""
    x, _, y = call.as_xwy(*call.operands)
    return call.groups == x.shape[1] == y.shape[1] > 1


class _Words(NamedTuple):
    image: Any
    image_size: Any
    sources: Any  # For each padded pixel, its offset in the image, or -1.
    pixels: Any  # For each pixel of the result, its window's offset in the padded image.
    taps: Any
    tap_count: Any
    factor: Any
    result: Any
    pixel_count: Any
    blocks: Any
    channels: Any
    across: Any
    held: Any  # The elements of the padded rows in the room. After them comes the result, if it has a pitch.
    pitch: Any


def depthwise_jobs(call: Convolution, machine: Machine, fused: Fused | None = None) -> Iterator[Job]:
    """The input's gradient is a convolution of the spread-out output's with the reversed window."""
    x, w, y = call.as_xwy(*call.operands)
    (batch, channels), window = x.shape[:2], w.shape[2:]
    spans = [(taps - 1) * gap for taps, gap in zip(window, call.dilation)]
    ones = (1,) * len(window)
    image, result, steps, spread, before = x, y, call.stride, ones, call.padding
    if call.role == "input":
        image, result, steps, spread = y, x, ones, call.stride
        before = tuple(span - margin for span, margin in zip(spans, call.padding))
    sizes = result.shape[2:]
    padded = tuple((size - 1) * step + span + 1 for size, step, span in zip(sizes, steps, spans))
    lanes = min(machine.vector_bytes // x.dtype.itemsize * (2 if machine.vector_bytes == 16 else 1), LANES)
    # A tile's vectors share the look-ups, which needs wide registers and many of them.
    vectors = next((count for count in (3, 2) if channels % (count * lanes) == 0), 0)
    copies = machine.vector_bytes < 64 or not vectors or math.prod(window) > _TILE * math.prod(call.stride)
    if copies:
        reach = sum(span * stride for span, stride in zip(spans, layout.dense_strides(padded))) + 1
        across, vectors = evenly(channels, min(_CHANNELS, _ROOM_ELEMENTS // reach), LANES), 1
    else:
        across = evenly(channels, 2 * _CHANNELS, math.lcm(vectors * lanes, LANES))
    strides = [stride * (across if copies else 1) for stride in layout.dense_strides(padded)]
    pixels = offsets(tuple((size, step * stride) for size, step, stride in zip(sizes, steps, strides)))
    taps = offsets(tuple((size, gap * stride) for size, gap, stride in zip(window, call.dilation, strides)))
    if copies:  # The rows that two tasks both copy must stay a small share.
        down = len(pixels) * max(_ROOM_ELEMENTS, 4 * int(taps[-1])) // (int(pixels[-1]) + across)
    else:  # Tasks that sum each leave a part to be added up.
        sums = call.role == "weight" or (fused and fused.epilogue.reduces)
        down = (_ROOM_ELEMENTS if sums else _CACHED_ELEMENTS) // across
    down = evenly(len(pixels), down, _TILE)
    blocks, starts = pieces(len(pixels), down), np.arange(0, len(pixels), down)
    held = int((pixels[np.minimum(starts + down, len(pixels)) - 1] - pixels[starts]).max() + taps[-1] + across) * copies
    by_taps = w.restride((1, len(taps), channels), (0, 1, len(taps)))
    if call.role == "weight":
        factor, result = y, temporary(w, (batch * blocks, len(taps), channels))
    else:
        factor = temporary(w, by_taps.shape)
        flipped = w.restride(by_taps.shape, (0, -1, len(taps)), len(taps) - 1)
        yield from formula_jobs(identity, flipped if call.role == "input" else by_taps, out=factor)
    epilogue = epilogue_for(fused, down, across, batch * blocks)
    sources = _sources(image.shape[2:], channels, padded, spread, before)
    words = _Words(
        *(image, math.prod(image.shape[1:]), sources, pixels, taps, len(taps), factor, result),
        *(len(pixels), blocks, channels, across, held, epilogue.pitch),
    )
    source = _driver(x.dtype, lanes, vectors, copies, call.role == "weight", channels % lanes > 0)
    room = (held + down * epilogue.pitch) * x.dtype.itemsize
    cycles = down * across * (len(taps) + 8) / lanes + epilogue.cycles
    yield Job(source, [*words, *epilogue.words], (batch, len(pixels), channels), (1, down, across), cycles, room)
    yield from epilogue.closing
    if call.role == "weight":
        yield from formula_jobs(sum_of, result, out=by_taps, axis=(0,))


def _sources(sizes: layout.Shape, channels: int, *axes: layout.Shape) -> np.ndarray[Any, Any]:
    table, inside = np.zeros((), np.int64), np.ones((), bool)
    for size, padded, spread, before in zip(sizes, *axes, strict=True):
        place, between = np.divmod(np.arange(padded) - before, spread)
        table = table[..., None] * size + place
        inside = inside[..., None] & (between == 0) & (place >= 0) & (place < size)
    return np.where(inside, table * channels, -1).ravel()


@functools.cache
def _driver(dtype: DType, lanes: int, vectors: int, copies: bool, for_weight: bool, ragged: bool) -> str:
    task = Task()
    words = task.named_words(_Words)
    sample, pixels, channels = map(task.range, range(3))
    starts, taps, room = words.pixels.pointer(), words.taps.pointer(), task.room.of(dtype)
    first, end = starts[pixels.start], starts[pixels.stop - 1] + taps[words.tap_count - 1]
    padded, image = room + (0 - first - channels.start), words.image.pointer(dtype) + sample.start * words.image_size

    def mask(channel: Any) -> Any:
        return task.first_lanes(channels.stop - channel, lanes) if ragged else None

    if copies:
        with task.loop(first // words.across, end // words.across + 1) as pixel:
            source, target = words.sources.pointer()[pixel], padded + pixel * words.across
            with task.when(source >= 0), task.loop(channels.start, channels.stop, lanes) as channel:
                (image + source + (channel + 8 * words.channels)).prefetch()
                (target + channel).store((image + source + channel).load(lanes, mask(channel)))
            with task.when(source < 0), task.loop(channels.start, channels.stop, lanes) as channel:
                (target + channel).store(task.constant(0, dtype, lanes))

    earlier, part = sample.start * words.pixel_count, sample.start * words.blocks + pixels.number
    rows = Range(earlier + pixels.start, earlier + pixels.stop, part)
    factor, result, pitch = words.factor.pointer(dtype), words.result.pointer(dtype), words.channels
    outputs, terms = (starts, pixels.start, pixels.stop), (taps, task.constant(0), words.tap_count)
    if for_weight:
        outputs, terms = terms, outputs
        factor, target = factor + earlier * pitch, result + part * words.tap_count * pitch
    else:
        unstored = room + (words.held - rows.start * words.pitch - channels.start)
        result = where(words.pitch > 0, unstored.address, result.address).pointer(dtype)
        pitch = where(words.pitch > 0, words.pitch, pitch)
        target = result + earlier * pitch
    steps = range(0, vectors * lanes, lanes)
    with task.loop(*outputs[1:], _TILE) as top:
        tile = [least(top + row, outputs[2] - 1) for row in range(_TILE)]  # The last may be done several times.
        windows = [(padded if copies else words.sources.pointer()) + outputs[0][row] for row in tile]
        with task.loop(channels.start, channels.stop, vectors * lanes) as channel:
            totals = [[Variable(task.constant(0, dtype, lanes)) for _ in steps] for _ in tile]
            with task.loop(*terms[1:]) as term:
                offset, line = terms[0][term], factor + (term * words.channels + channel)
                weights = [(line + step).load(lanes, mask(channel)) for step in steps]
                for sums, window in zip(totals, windows):
                    if copies:
                        place = window + (offset + channel)
                    else:
                        place = (image + channel + window[offset]).or_zeros(window[offset] >= 0)
                    for total, step, weight in zip(sums, steps, weights):
                        total.set(multiply_add((place + step).load(lanes), weight, total.get()))
            for sums, row in zip(totals, tile):
                for total, step in zip(sums, steps):
                    (target + (row * pitch + channel + step)).store(total.get(), mask(channel))
    run_epilogue(task, task.words + len(words), result.address, rows, channels)
    return task.source()
