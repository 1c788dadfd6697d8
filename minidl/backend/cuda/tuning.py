"""Choosing among a library's algorithms by timing them, once for each card, library version and call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pycuda.driver as cuda

from minidl.backend import cache
from minidl.backend.core.call import Call
from minidl.backend.core.view import View
from minidl.backend.cuda.graphs import time_jobs
from minidl.backend.cuda.memory import Block
from minidl.backend.cuda.operations import VECTOR_BYTES, Operation, operands, signature
from minidl.backend.cuda.uploads import INLINE_BYTES

if TYPE_CHECKING:
    from minidl.backend.cuda.device import CudaDevice

CANDIDATES = 8
_ROUNDS, _REPEATS = 2, 3
_NEAR = 1.03  # Within this factor of the fastest, the smaller workspace wins, and then the library's own order.


def choose(
    device: CudaDevice, call: Call, tune: bool, library: Any, count: int, build: Callable[[int], Operation | None]
) -> Operation | None:
    """One of `count` algorithms, in the order that `library` (a version) ranks them: the first, or the fastest.

    `build(rank)` is None for one that cannot be used.
    """
    usable = ((rank, operation) for rank in range(count) if (operation := build(rank)))
    if not tune:
        return next((operation for _, operation in usable), None)
    name = cache.entry_name("choice", device.context.card.name(), device.processors, library, signature(call))
    stored = cache.read(name)
    if stored is not None and int(stored) < count and (operation := build(int(stored))):
        return operation
    candidates = dict(islice(usable, CANDIDATES))
    if len(candidates) < 2:
        return next(iter(candidates.values()), None)
    try:
        seconds = _measure(device, call, candidates)
    except MemoryError:
        return min(candidates.values(), key=lambda operation: operation.scratch)
    near = [rank for rank in seconds if seconds[rank] <= _NEAR * min(seconds.values())]
    best = min(near, key=lambda rank: candidates[rank].scratch)
    cache.write(name, str(best).encode())
    return candidates[best]


def _measure(device: CudaDevice, call: Call, candidates: dict[int, Operation]) -> dict[int, float]:
    stand_ins = [_stand_in(device, view) for view in operands(call)]
    addresses = [address for _, address in stand_ins]
    scratch = device.pool.take(max(operation.scratch for operation in candidates.values()))

    def repeat(operation: Operation, stream: Any) -> None:
        for _ in range(_REPEATS):
            operation.run(addresses, scratch.address, stream)

    working = {}
    for rank, operation in candidates.items():
        try:
            operation.run(addresses, scratch.address, device.context.stream)  # The first run loads the kernels.
            working[rank] = partial(repeat, operation)
        except Exception:  # A library may refuse at launch what its heuristic offered.
            if not working and rank == max(candidates):
                raise
    seconds = time_jobs(device.context, [*working.values()] * _ROUNDS)
    device.tuned += 1
    return {rank: min(seconds[place :: len(working)]) for place, rank in enumerate(working)}


def _stand_in(device: CudaDevice, view: View) -> tuple[Block, int]:
    """Memory aligned like `view`, and its first element's address. Random values draw real power; zeros run faster."""
    low, high = view.span()
    low -= (view.buffer.address + low) % VECTOR_BYTES
    nbytes, stream = high - low, device.context.stream
    block = device.pool.take(nbytes)
    filled = min(nbytes, INLINE_BYTES)
    values = np.random.default_rng(0).uniform(-1, 1, filled // view.dtype.itemsize).astype(view.dtype)
    cuda.memcpy_htod_async(block.address, values.view(np.uint8), stream)
    while filled < nbytes:
        cuda.memcpy_dtod_async(block.address + filled, block.address, min(filled, nbytes - filled), stream)
        filled *= 2
    return block, block.address + view.offset * view.dtype.itemsize - low
