"""The steps that the class costs share: read the labels, take each row's statistics, and apply a formula per row.

Each step is a kernel of its own, so statistics can be combined between them, and the compiler can merge them. Classes
lie along axis 1, which all that is per row keeps with size 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.backend.core import dtypes, status
from minidl.backend.core.array import Array
from minidl.backend.core.compute import Table, compute, position, widened
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape, dense_strides
from minidl.backend.core.operators import Formula, fast_exp, floor, log, where
from minidl.backend.core.reductions import softmax_of, sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.distributed import collectives
from minidl.distributed.group import Group
from minidl.tensors.elementwise import apply, evaluate
from minidl.tensors.operation import Operation
from minidl.tensors.tensor import Tensor


class Labels(NamedTuple):
    """Each row's class, or -1 if ignored; its weight, if classes have any; and the mean's divisor, if asked for."""

    indices: Array
    weights: Array | None
    divisor: Array | None


def _labels(
    label: Scalar,
    classes: Scalar,
    ignored: Scalar | None,
    code: Scalar,
    weights: TableSymbol | None,
    divisor: str | None,
    index_dtype: DType,
    dtype: DType,
) -> list[Any]:
    floating = dtypes.is_float(label.dtype)
    label = label.astype(dtypes.wide(label.dtype) if floating else dtypes.int64)
    valid = (label >= 0) & (label < classes)
    if floating:
        valid = valid & (floor(label) == label)
    bad = ~valid
    if ignored is not None:
        valid, bad = valid & (label != ignored), bad & (label != ignored)
    index = where(valid, label, -1).astype(index_dtype)
    results: list[Any] = [status.report(bad, label, code), index]
    if weights is not None:
        results.append(weights[index].astype(dtype))
    if divisor is not None:
        results.append(sum_of(results[-1] if divisor == "weights" else valid.astype(dtype)))
    return results


def read_labels(
    name: str,
    shape: Shape,
    target: Tensor,
    ignore_index: int | None = None,
    weights: Array | None = None,
    divisor: str | None = None,
    dtype: DType = dtypes.float32,
) -> Labels:
    """Check the labels for scores of `shape`. `divisor` is None, "count" or "weights": what to sum over the rows."""
    rows = (shape[0], 1, *shape[2:])
    if target.shape not in (rows, (shape[0], *shape[2:])):
        raise ValueError(
            f"{name} needs class indices of shape {(shape[0], *shape[2:])} for scores of shape {shape} "
            f"but got {target.shape}. The classes lie along axis 1. For one-hot targets, pass their argmax."
        )
    ignoring = "" if ignore_index is None else f", or ignore_index={ignore_index}"
    message = (
        f"{name} got the label {{value}}, but with {shape[1]} classes a label is a whole number in [0, {shape[1]})"
    )
    code = status.fault_code(ValueError, f"{message}{ignoring}.")
    table = None if weights is None else Table(weights)
    operands = (
        target.data.reshape(rows),
        shape[1],
        ignore_index,
        code,
        table,
        divisor,
        dtypes.index_dtype(shape[1]),
        dtype,
    )
    axis = () if divisor is None else tuple(range(len(rows)))
    _, indices, *rest = compute(_labels, *operands, axis=axis, out=[target.data.buffer.device.status.fault])
    return Labels(indices, None if weights is None else rest[0], None if divisor is None else rest[-1])


class Statistics(NamedTuple):
    """What a class cost needs of each row of scores x, times the scale s.

    The label's own score is left out of `top` and `rest`. So a cost can replace it, and 1 − q has no cancellation.
    """

    top: Tensor  # The largest s·x of the other classes.
    rest: Tensor  # The sum of exp(s·x − top) over the other classes.
    chosen: Tensor  # The label's x, without the scale.
    total: Tensor | None  # The weighted sum of all x, for label smoothing.


def _row_statistics(
    x: Scalar, place: Scalar, index: Scalar, scale: Scalar | None, summed: bool, weight: Scalar | None
) -> list[Scalar]:
    x = widened(x)
    results = [*softmax_of(where(place == index, -math.inf, x if scale is None else x * scale))]
    results.append(sum_of(where(place == index, x, 0)))
    return [*results, sum_of(x if weight is None else x * weight).astype(x.dtype)] if summed else results


def row_statistics(
    x: Tensor, indices: Array, scale: float | None = None, summed: bool = False, weights: Array | None = None
) -> Statistics:
    """One pass over the scores. `weights` broadcasts to them, and enters only the total."""
    operands = (x, position(x.shape, 1), indices, scale, summed, weights)
    top, rest, chosen, *total = evaluate(_row_statistics, operands, (1,), fused=True)
    return Statistics(top, rest.detach(), chosen, total[0] if summed else None)


def _shifted(own_top: Scalar, top: Scalar, rest: Scalar) -> Scalar:
    return rest * fast_exp(own_top - top)


@Operation
def _all_reduce(rest: Tensor, chosen: Tensor, group: Group) -> tuple[Array, Array]:
    part = position((2, *rest.shape), 0)
    both = compute(where, part, chosen.data, rest.data, like=dense_strides((2, *rest.shape)))
    sums = collectives.run(group._ranks, "sum", both)
    return sums[0], sums[1]


# All ranks go on to compute the same loss, so each already holds the gradients of the sums: none crosses the wire.
_all_reduce.gradient(twice=False)(lambda taped, grads, *arguments: grads)


def over_ranks(group: Group, own_top: Tensor, rest: Tensor, chosen: Tensor) -> Statistics:
    """The statistics of all classes, from those of each rank's slice. `chosen` is 0 where another has the label."""
    top = Tensor(collectives.run(group._ranks, "max", own_top.data))
    whole_rest, whole_chosen = _all_reduce(apply(_shifted, (own_top, top, rest)), chosen, group)
    return Statistics(top, whole_rest, whole_chosen, None)


def log_odds_against(top: Scalar, rest: Scalar, score: Scalar) -> Scalar:
    """ln((1 − q)/q) for the probability q of a label with this scaled score. Its softplus is −ln q."""
    return where(rest == 0, -math.inf, top - score + log(rest))


def reduce_rows(formula: Formula, operands: Sequence[Any], divisor: Array | float | None) -> Tensor:
    """The sum of a formula over the rows, divided by `divisor`; or with None for that, the terms without axis 1."""
    if divisor is None:
        return apply(formula, operands).squeeze(1)
    return evaluate(_divided(formula), (divisor, *operands), tuple(range(operands[0].ndim)), fused=True).reshape(())


@functools.cache
def _divided(formula: Formula) -> Formula:
    @functools.wraps(formula)
    def divided(divisor: Scalar, *operands: Any) -> Scalar:
        return where(divisor == 0, 0, sum_of(formula(*operands)) / divisor)

    return divided
