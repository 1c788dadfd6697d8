"""The steps that the class costs share: read the labels, take each row's statistics, and apply a formula per row.

The gradient goes back the same way: slopes per row, then one map over the scores. Each step is a kernel of its own, so
statistics can be combined between them, and the compiler can merge them. Classes lie along axis 1, which all that is
per row keeps with size 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.backend.core import dtypes, status
from minidl.backend.core.array import Array
from minidl.backend.core.compute import Table, compute, position
from minidl.backend.core.derivative import slope
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape, dense_strides
from minidl.backend.core.operators import Formula, fast_exp, floor, log, where
from minidl.backend.core.reductions import softmax_of, sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.distributed import collectives
from minidl.distributed.group import Group
from minidl.tensors.elementwise import apply
from minidl.tensors.tensor import Tensor, track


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

    top: Array  # The largest s·x of the other classes. It is only a shift, so it counts as a constant.
    rest: Tensor  # The sum of exp(s·x − top) over the other classes.
    chosen: Tensor  # The label's x, without the scale.
    total: Tensor | None  # The weighted sum of all x, for label smoothing.


def _times(x: Any, factor: Scalar | None) -> Any:
    return x if factor is None else x * factor


def _row_statistics(
    x: Scalar, row: TableSymbol, place: Scalar, index: Scalar, scale: Scalar | None, summed: bool, weight: Scalar | None
) -> list[Scalar]:
    dtype = dtypes.wide(x.dtype)
    x = x.astype(dtype)
    results = [*softmax_of(where(place == index, -math.inf, _times(x, scale))), row[index].astype(dtype)]
    return [*results, sum_of(_times(x, weight)).astype(dtype)] if summed else results


def scores_map(
    x: Scalar,
    place: Scalar,
    index: Scalar,
    top: Scalar,
    scale: Scalar | None,
    at_label: Scalar,
    elsewhere: Scalar,
    everywhere: Scalar | None,
    weight: Scalar | None,
    dtype: DType,
) -> Scalar:
    """The form of the gradient and of the softmax: one exponential for each score, and coefficients for each row."""
    result = where(place == index, at_label, elsewhere * fast_exp(_times(x.astype(top.dtype), scale) - top))
    return (result if everywhere is None else result + _times(everywhere, weight)).astype(dtype)


def _scores_grad(
    x: Scalar, place: Scalar, index: Scalar, top: Scalar, scale: Any, rest: Scalar, chosen: Scalar, *more: Any
) -> Scalar:
    total, weight = more
    return scores_map(x, place, index, top, scale, chosen, _times(rest, scale), total, weight, x.dtype)


def row_statistics(
    name: str, x: Tensor, indices: Array, scale: float | None = None, summed: bool = False, weights: Array | None = None
) -> Statistics:
    """One pass over the scores. `weights` broadcasts to them, and enters only the total."""
    scores, places = x.data, position(x.shape, 1)
    shape, strides = scores.shape, scores.element_strides
    row = Table(scores.restride((shape[0], 1, *shape[2:], shape[1]), (strides[0], 0, *strides[2:], strides[1])))
    top, *found = compute(_row_statistics, scores, row, places, indices, scale, summed, weights, axis=(1,))

    def rule(grads: list[Tensor | None], needed: tuple[bool, ...]) -> list[Tensor]:
        rest, chosen = (0.0 if grad is None else grad for grad in grads[:2])
        operands = (x, places, indices, top, scale, rest, chosen, grads[2] if summed else None, weights)
        return [apply(_scores_grad, operands)]

    rest, chosen, *total = track(name, tuple(found), [x], rule, [x, weights])
    return Statistics(top, rest, chosen, total[0] if summed else None)


def _shift_statistics(own_top: Scalar, top: Scalar, rest: Scalar, chosen: Scalar, part: Scalar) -> Scalar:
    return where(part == 0, rest * fast_exp(own_top - top), chosen)


def _shift_statistics_grad(grad: Scalar, own_top: Scalar, top: Scalar) -> Scalar:
    return grad * fast_exp(own_top - top)


def over_ranks(group: Group, own_top: Array, rest: Tensor, chosen: Tensor) -> Statistics:
    """The statistics of all classes, from those of each rank's slice. `chosen` is 0 where another rank has the label.

    All ranks go on to compute the same loss, so each already holds the gradients of the sums: none crosses the wire.
    """
    top = collectives.run(group._ranks, "max", own_top)
    part = position((2, *own_top.shape), 0)
    parts = compute(_shift_statistics, own_top, top, rest.data, chosen.data, part, like=dense_strides((2, *top.shape)))
    sums = collectives.run(group._ranks, "sum", parts)

    def rule(grads: list[Any], needed: tuple[bool, ...]) -> list[Tensor | None]:
        return [apply(_shift_statistics_grad, (grads[0], own_top, top)), grads[1]]

    whole_rest, whole_chosen = track("all_reduce", (sums[0], sums[1]), [rest, chosen], rule, twice=False)
    return Statistics(top, whole_rest, whole_chosen, None)


def log_odds_against(top: Scalar, rest: Scalar, score: Scalar) -> Scalar:
    """ln((1 − q)/q) for the probability q of a label with this scaled score. Its softplus is −ln q."""
    return where(rest == 0, -math.inf, top - score + log(rest))


def reduce_rows(
    name: str, formula: Formula, operands: Sequence[Any], divisor: Array | float | None, twice: bool = True
) -> Tensor:
    """The sum of a formula over the rows, divided by `divisor`; or with None for that, the terms without axis 1.

    The first operand has the rows' shape. Those that are tensors get gradients, which do not depend on the sum.
    """
    places = tuple(place for place, one in enumerate(operands) if isinstance(one, Tensor))
    arrays = [one.data if isinstance(one, Tensor) else one for one in operands]
    terms, slopes = _row_formulas(formula, places)
    rows = arrays[0].shape
    if divisor is None:
        result = compute(terms, None, *arrays).squeeze(1)
    else:
        result = compute(terms, divisor, *arrays, axis=tuple(range(len(rows)))).restride((), ())

    def rule(grad: Tensor, needed: tuple[bool, ...]) -> Any:
        return apply(slopes, (grad.reshape(rows) if divisor is None else grad, divisor, *operands), shape=rows)

    return track(name, result, [operands[place] for place in places], rule, operands, twice=twice)


def _divided(value: Scalar, divisor: Scalar | None) -> Scalar:
    return value if divisor is None else where(divisor == 0, 0, value / divisor)


@functools.cache
def _row_formulas(formula: Formula, places: tuple[int, ...]) -> tuple[Formula, Formula]:
    def terms(divisor: Scalar | None, *operands: Any) -> Scalar:
        term = formula(*operands)
        return term if divisor is None else _divided(sum_of(term), divisor)

    def slopes(grad: Scalar, divisor: Scalar | None, *operands: Any) -> tuple[Scalar, ...]:
        term = formula(*operands)
        return tuple(_divided(grad, divisor) * slope(term, operands[place]) for place in places)

    terms.__name__, slopes.__name__ = formula.__name__, f"{formula.__name__}_grad"
    return terms, slopes
