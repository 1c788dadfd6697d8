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
from minidl.tensors.tensor import Tensor, track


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


def summed(ranks: Ranks, x: Tensor) -> Tensor:
    """The sum over the ranks."""
    return track("all_reduce", run(ranks, "sum", x.data), [x], lambda grad, _: [summed(ranks, grad)])


def largest(ranks: Ranks, x: Tensor) -> Tensor:
    """The largest over the ranks, or NaN if any has one. Ties share the gradient equally."""
    if not dtypes.is_float(x.dtype):
        return Tensor(run(ranks, "max", x.data))
    # Neither MPI nor NCCL says what becomes of a NaN, so it travels as a flag.
    missing = x.data != x.data
    both = run(ranks, "max", _stacked([where(missing, -math.inf, x.data), missing.astype(x.dtype)]))
    top = where(both[1] > 0, math.nan, both[0])

    def rule(grad: Tensor, needed: tuple[bool, ...]) -> list[Tensor]:
        mine = x.detach() == Tensor(top)
        return [where(mine, summed(ranks, grad) / summed(ranks, mine.astype(x.dtype)), 0)]

    return track("all_reduce", top, [x], rule, [x, top])


def broadcast(ranks: Ranks, x: Tensor, root: int) -> Tensor:
    """The values of rank `root`."""

    def rule(grad: Tensor, needed: tuple[bool, ...]) -> list[Tensor]:
        total = summed(ranks, grad)
        return [where(Tensor(filled(grad.data.buffer.device, (), ranks.rank == root, dtypes.bool_)), total, 0)]

    return track("broadcast", run(ranks, "broadcast", x.data, root), [x], rule)


def gathered(ranks: Ranks, x: Tensor, counts: Sequence[int]) -> Tensor:
    """The ranks' rows, joined. Rank r has `counts[r]` of them; on the wire all have as many as the longest."""
    blocks = run(ranks, "gather", _padded(x.data, max(counts)))
    if len(set(counts)) == 1:
        joined = blocks.reshape(sum(counts), *x.shape[1:])
    else:
        joined = concatenate([Tensor(blocks[rank, :count]) for rank, count in enumerate(counts)]).data
    return track("all_gather", joined, [x], lambda grad, _: [scattered(ranks, grad, counts)])


def scattered(ranks: Ranks, x: Tensor, counts: Sequence[int]) -> Tensor:
    """This rank's rows of the sum over the ranks. Rank r gets `counts[r]` of them."""
    if len(set(counts)) == 1:
        blocks = x.data.reshape(ranks.size, counts[0], *x.shape[1:])
    else:
        parts = [x.data[sum(counts[:rank]) :][:count] for rank, count in enumerate(counts)]
        blocks = _stacked([_padded(part, max(counts)) for part in parts])
    own = run(ranks, "scatter", blocks)[: counts[ranks.rank]]
    return track("reduce_scatter", own, [x], lambda grad, _: [gathered(ranks, grad, counts)])


def _padded(x: Array, rows: int) -> Array:
    if len(x) == rows:
        return x
    padded = filled(x.buffer.device, (rows, *x.shape[1:]), 0, x.dtype)
    padded[: len(x)] = x
    return padded


def _stacked(parts: Sequence[Array]) -> Array:
    return concatenate([Tensor(part.unsqueeze(0)) for part in parts]).data
