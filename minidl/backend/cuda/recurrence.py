"""Launches the generated kernel that runs a whole `Recurrence`."""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from minidl.backend.calls import Recurrence
from minidl.backend.codegen.recurrence import COUNTER_BYTES, ROWS, THREADS, Tiling, source, tile
from minidl.backend.cuda.context import Context, checked
from minidl.backend.cuda.operations import Candidate, Operation


def candidates(context: Context, call: Recurrence, tune: bool) -> Iterator[Candidate]:
    """One, if the card has the tensor cores and the room."""
    if context.card.compute_capability() >= (8, 0) and (tiling := tile(call, context.processors)):
        yield Candidate("persistent", functools.partial(_build, context, call, tiling))


def _build(context: Context, call: Recurrence, tiling: Tiling) -> Operation:
    function = context.handle(source(call, tiling.units), "recurrence")
    length, batch = call.length, call.kernel.shape[0]
    counters = math.ceil(batch / ROWS) * COUNTER_BYTES
    series = []  # For each: its operand, the bytes from that to its start, and the bytes from one step to the next.
    for number, row, column in ((0, 0, 0), (1, 0, 0), *call.places):
        size, strides = call.operands[number].dtype.itemsize, call.operands[number].element_strides
        series.append((number, (row * strides[0] + column * strides[-1]) * size, strides[0] * size))

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        words = [length, batch, scratch]
        for number, start, step in series:
            words += addresses[number] + start, step
        arguments = (ctypes.c_int64 * len(words))(*words)
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        checked(driver.cuMemsetD32Async(scratch, 0, counters // 4, stream.handle))
        # Blocks wait for each other, so all must be resident together, which only a cooperative launch promises.
        sizes = tiling.across, tiling.down, 1, THREADS, 1, 1
        checked(driver.cuLaunchCooperativeKernel(function, *sizes, 0, stream.handle, ctypes.addressof(pointer)))

    return Operation(counters, run)
