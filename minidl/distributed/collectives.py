"""The collectives on arrays, and on tensors with their gradients.

Gradients are those of the sum of all ranks' results, so each collective's gradient is its transpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minidl.backend.calls import Collective
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array, filled
from minidl.backend.core.compute import arranged
from minidl.backend.core.device import launch
from minidl.backend.core.operators import where
from minidl.distributed.lockstep import agree
from minidl.distributed.ranks import Ranks
from minidl.tensors.joining import concatenate
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor


def run(ranks: Ranks, kind: Any, x: Array, root: int = 0) -> Array:
    """One `Collective`. "gather" adds a first axis over the ranks, and "scatter" takes one away."""
    device = x.buffer.device
    # A mismatch would hang or corrupt memory. Only the hosts meet here: none waits for its device.
    origin = f" from rank {root}" * (kind == "broadcast")
    agree(ranks, f"a collective {kind} of {x.dtype} {x.shape} on {device.name.split(':')[0]}{origin}")
    shape = {"gather": (ranks.size, *x.shape), "scatter": x.shape[1:]}.get(kind, x.shape)
    dtype = x.dtype
    if kind not in ("gather", "broadcast") and dtype.itemsize < 4:
        dtype = dtypes.float32 if dtypes.is_float(dtype) else dtypes.int32
    result = device.empty((math.prod(shape),), dtype)
    if x.size:
        ranks.devices.add(device)
        sent = arranged(x.astype(dtype)).restride((x.size,), (1,))
        launch(device, Collective((sent,), (result,), kind, ranks, root))
    counted = kind != "max" and dtype != x.dtype and not dtypes.is_float(dtype)
    return result.reshape(shape).astype(dtypes.int64 if counted else x.dtype)


@Operation
def summed(ranks: Ranks, x: Tensor) -> Array:
    """The sum over the ranks."""
    return run(ranks, "sum", x.data)


@Operation
def largest(ranks: Ranks, x: Tensor) -> Array:
    """The largest over the ranks, or NaN if any has one. Ties share the gradient equally."""
    if not dtypes.is_float(x.dtype):
        return run(ranks, "max", x.data)
    # Neither MPI nor NCCL says what becomes of a NaN, so it travels as a flag.
    missing = x.data != x.data
    both = run(ranks, "max", _stacked([where(missing, -math.inf, x.data), missing.astype(x.dtype)]))
    return where(both[1] > 0, math.nan, both[0])


@largest.gradient("x", 0)
def _(taped: Taped, grad: Tensor, ranks: Ranks, x: Tensor) -> Gradients:
    mine = x == taped.results[0]
    return [None, where(mine, summed(ranks, grad) / summed(ranks, mine.astype(x.dtype)), 0)]


@Operation
def broadcast(ranks: Ranks, x: Tensor, root: int) -> Array:
    """The values of rank `root`."""
    return run(ranks, "broadcast", x.data, root)


@broadcast.gradient()
def _(taped: Taped, grad: Tensor, ranks: Ranks, x: Like, root: int) -> Gradients:
    is_root = Tensor(filled(grad.data.buffer.device, (), ranks.rank == root, dtypes.bool_))
    return [None, where(is_root, summed(ranks, grad), 0)]


@Operation
def gathered(ranks: Ranks, x: Tensor, counts: Sequence[int]) -> Array:
    """The ranks' rows, joined. Rank r has `counts[r]` of them; on the wire all have as many as the longest."""
    blocks = run(ranks, "gather", _padded(x.data, max(counts)))
    if len(set(counts)) == 1:
        return blocks.reshape(sum(counts), *x.shape[1:])
    return concatenate([Tensor(blocks[rank, :count]) for rank, count in enumerate(counts)]).data


@Operation
def scattered(ranks: Ranks, x: Tensor, counts: Sequence[int]) -> Array:
    """This rank's rows of the sum over the ranks. Rank r gets `counts[r]` of them."""
    if len(set(counts)) == 1:
        blocks = x.data.reshape(ranks.size, counts[0], *x.shape[1:])
    else:
        parts = [x.data[sum(counts[:rank]) :][:count] for rank, count in enumerate(counts)]
        blocks = _stacked([_padded(part, max(counts)) for part in parts])
    return run(ranks, "scatter", blocks)[: counts[ranks.rank]]


summed.gradient()(lambda taped, grad, ranks, x: [None, summed(ranks, grad)])
gathered.gradient()(lambda taped, grad, ranks, x, counts: [None, scattered(ranks, grad, counts)])
scattered.gradient()(lambda taped, grad, ranks, x, counts: [None, gathered(ranks, grad, counts)])


def _padded(x: Array, rows: int) -> Array:
    if len(x) == rows:
        return x
    padded = filled(x.buffer.device, (rows, *x.shape[1:]), 0, x.dtype)
    padded[: len(x)] = x
    return padded


def _stacked(parts: Sequence[Array]) -> Array:
    return concatenate([Tensor(part.unsqueeze(0)) for part in parts]).data
