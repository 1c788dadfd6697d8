"""Combines the ranks' gradients, in buckets, and lets all ranks know of a bad label on one."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minidl.backend.core import dtypes, layout, status
from minidl.backend.core.array import Array, filled
from minidl.backend.core.compute import compute
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar, Write
from minidl.distributed import collectives
from minidl.distributed.group import Group, checked_group
from minidl.distributed.ranks import OtherRankError
from minidl.distributed.shards import shard_of
from minidl.tensors import selection
from minidl.tensors.gradients import Rows, raw_grad, set_raw_grad
from minidl.tensors.tensor import Tensor

# The first bucket is small, so that the wire is busy early; later ones are large, so that few pay its latency.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 2**20, 25 * 2**20
_ALIGNED = 4  # Elements. Each gradient starts where a 16-byte access can.
_OTHER_RANK = (
    "Another rank found a label or an index out of range, so no rank took the step. Its error names the value."
)


def average_gradients(parameters: Tensor | Iterable[Tensor], group: Group | None, weight: Any = None) -> None:
    """Replace each gradient with its mean over the ranks. Call it after `backward`, before unscaling and clipping.

    A gradient that only some ranks have counts as zero on the others. Those of sharded parameters stay as they are. An
    overflow, a bad label or a bad index on one rank stops the optimizer's step on all. In a compiled step the
    gradients travel while the backward pass goes on.

    Args:
        parameters: The same ones on every rank, in the order in which the model uses them.
        group: The ranks.
        weight: What this rank's loss was divided by, as a number or a one-element tensor: its rows, or its labels
            that are not ignored. With it, uneven shards give the gradient of the mean over the whole batch.
    """
    if isinstance(weight, Tensor):
        if weight.size != 1:
            raise ValueError(f"average_gradients needs one number as weight but got the shape {weight.shape}.")
        weight = weight.data.reshape(())
    elif weight is None or (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
        weight = 1.0 if weight is None else float(weight)
    else:
        raise ValueError(f"average_gradients needs a weight of 0 or more, such as len(x), but got {weight!r}.")
    _combine("average_gradients", parameters, group, weight)


def sum_gradients(parameters: Tensor | Iterable[Tensor], group: Group | None) -> None:
    """As `average_gradients`, but gives the sum: for a loss that is a sum, or that is divided by the whole batch."""
    _combine("sum_gradients", parameters, group, None)


def _pack_gradient(grad: Scalar, share: Scalar, dtype: DType) -> Scalar:
    # An empty shard's gradient may be NaN, as the mean of nothing is.
    return where(share == 0, 0, grad.astype(dtype) * share).astype(dtype)


def _share_of(weight: Scalar, total: Scalar) -> Scalar:
    return where(total == 0, 0, weight / total)


def _has_fault(fault: Scalar) -> Scalar:
    return fault != 0


def _share_fault(count: Scalar, fault: Scalar, code: Scalar) -> Write:
    return Write(code, when=(count > 0) & (fault == 0))


def _combine(name: str, parameters: Tensor | Iterable[Tensor], group: Group | None, weight: Any) -> None:
    group = checked_group(name, group)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed or not all(isinstance(one, Tensor) for one in listed):
        raise ValueError(f"{name} got no parameters, or something else. Pass a new model.parameters() each time.")
    if group.size == 1:
        return
    if len(names := sorted({one.device for one in listed})) > 1:
        raise ValueError(f"{name} needs all parameters on one device but got {names}. Call it once for each device.")
    # The last layer's gradients are ready first.
    shared = [one for one in reversed({id(one): one for one in listed}.values()) if shard_of(one) is None]
    device, forms = listed[0].data.buffer.device, [_form(raw_grad(one)) for one in shared]
    by_rank = group._agree(f"{name} of {len(shared)} parameters", forms)
    share = _share(group, listed[0], weight)
    _sum_dense(group, device, [one for one, found in zip(shared, zip(*by_rank)) if "dense" in found], share)
    for parameter, found in zip(shared, zip(*by_rank)):
        if "dense" not in found and any(count is not None for count in found):
            _sum_rows(group, parameter, [count or 0 for count in found], share)


def _share(group: Group, beside: Tensor, weight: Array | float | None) -> Array | float:
    """The factor of this rank's gradients. Applied before the sum, it needs no pass over them of its own."""
    if weight is None:
        return 1.0
    weights = group._agree("the gradients' weights", None if isinstance(weight, Array) else weight)
    if None not in weights:
        return weights[group.rank] / (sum(weights) or 1.0)
    own = beside.data.buffer.device.empty((), dtypes.float64)
    own[...] = weight
    return compute(_share_of, own, collectives.run(group._ranks, "sum", own)).astype(dtypes.wide(beside.dtype))


def _form(gradient: Tensor | Rows | None) -> Any:
    """None, "dense", or how many rows a sparse gradient lists."""
    return None if gradient is None else gradient.indices.size if isinstance(gradient, Rows) else "dense"


def _sum_dense(group: Group, device: Device, parameters: list[Tensor], share: Array | float) -> None:
    """One all-reduce for each bucket. The last has one more element, which counts the ranks that found a fault."""
    buckets, fault = list(_buckets(parameters)), device.status.fault
    for bucket in buckets:
        dtype = dtypes.wide(bucket[0].dtype) if bucket else dtypes.float32
        starts = [0]
        for parameter in bucket:
            starts.append(starts[-1] + -(-parameter.size // _ALIGNED) * _ALIGNED)
        flat = device.empty((starts[-1] + (bucket is buckets[-1]),), dtype)
        for parameter, start in zip(bucket, starts):
            gradient = raw_grad(parameter)
            gradient = gradient.dense() if isinstance(gradient, Rows) else gradient
            values = 0.0 if gradient is None else gradient.data
            compute(_pack_gradient, values, share, dtype, out=[_place(flat, parameter, start)])
        if bucket is buckets[-1]:
            compute(_has_fault, fault, out=[flat[-1]])
        flat = collectives.run(group._ranks, "sum", flat)
        for parameter, start in zip(bucket, starts):
            set_raw_grad(parameter, Tensor(_place(flat, parameter, start)))
    compute(_share_fault, flat[-1], fault, status.fault_code(OtherRankError, _OTHER_RANK), out=[fault])


def _buckets(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of parameters whose gradients travel in one dtype. There is always at least one."""
    bucket: list[Tensor] = []
    room = _FIRST_BUCKET_BYTES
    for parameter in parameters:
        dtype = dtypes.wide(parameter.dtype)
        if bucket and (room <= 0 or dtype != dtypes.wide(bucket[0].dtype)):
            yield bucket
            bucket, room = [], _BUCKET_BYTES
        bucket.append(parameter)
        room -= parameter.size * dtype.itemsize
    yield bucket


def _place(flat: Array, parameter: Tensor, start: int) -> Array:
    """A parameter's part of a bucket, laid out as the parameter is."""
    return flat.restride(parameter.shape, layout.dense_strides(parameter.shape, parameter.element_strides), start)


def _sum_rows(group: Group, parameter: Tensor, counts: list[int], share: Array | float) -> None:
    """Sparse gradients stay sparse, so that an update still leaves the other rows alone."""
    gradient, device, dtype = raw_grad(parameter), parameter.data.buffer.device, dtypes.wide(parameter.dtype)
    if isinstance(gradient, Rows):
        indices, values = gradient.indices.data, compute(_pack_gradient, gradient.values.data, share, dtype)
    else:
        indices, values = filled(device, (0,), 0, dtypes.int64), filled(device, (0, *parameter.shape[1:]), 0, dtype)
    indices, values = (collectives.gathered(group._ranks, Tensor(one), counts).data for one in (indices, values))
    chosen = selection.Selection(parameter.shape[:1], (indices,), indices.shape, wraps=False)
    set_raw_grad(parameter, selection._as_rows(values, chosen))
