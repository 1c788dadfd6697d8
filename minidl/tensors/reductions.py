"""A tensor's reductions, with their gradients."""

import functools
import math
import operator
from typing import Any

from minidl.backend.core import dtypes
from minidl.backend.core.compute import compute
from minidl.backend.core.layout import Shape
from minidl.backend.core.methods import REDUCTIONS
from minidl.backend.core.operators import detached, fast_exp, where
from minidl.backend.core.scalar import Scalar
from minidl.tensors.elementwise import apply
from minidl.tensors.tensor import Tensor, track


def _spread(grad: Scalar, count: Scalar, dtype: Any) -> Scalar:
    return (grad * (1 / count)).astype(dtype)


def _is_chosen(x: Scalar, result: Scalar) -> Scalar:
    return (x == result) | (x != x)


def _share(grad: Scalar, x: Scalar, result: Scalar, ties: Scalar) -> Scalar:
    return where(_is_chosen(x, result), grad / ties, 0).astype(x.dtype)


def _deviation(grad: Scalar, x: Scalar, mean: Scalar, scale: Scalar, result: Scalar | None) -> Scalar:
    slope = 2 * scale if result is None else where(result == 0, 0, scale / result)
    return (grad * slope * (x - mean)).astype(x.dtype)


def _weight(x: Scalar, shift: Scalar) -> Scalar:
    return fast_exp(x.astype(shift.dtype) - detached(shift))


def _softmax_grad(grad: Scalar, x: Scalar, shift: Scalar, total: Scalar) -> Scalar:
    return (grad / total * _weight(x, shift)).astype(x.dtype)


def reduce(x: Tensor, name: str, axes: Shape, extras: tuple[Any, ...]) -> Tensor:
    """The reduction called `name` over `axes`, which the result keeps with size 1."""
    result = compute(REDUCTIONS[name], x.data, *extras, axis=axes)
    shape, strides, dtype = x.shape, x.element_strides, x.dtype
    if name in ("sum", "mean"):
        count = extras[0] if name == "mean" else 1.0
        return track(name, result, [x], lambda grad, _: [apply(_spread, (grad, count, dtype), (), shape, strides)])

    def rule(grad: Tensor, needed: tuple[bool, ...], y: Tensor | None = None) -> list[Tensor]:
        if name in ("max", "min"):
            return [apply(_share, (grad, x, y, apply(_is_chosen, (x, y), axes)))]
        # A 16-bit result is too coarse to subtract from x, so the statistics are taken again in float32.
        exact = x.astype("float32") if dtype.itemsize == 2 else x
        if name == "logsumexp":
            shift = exact.detach().max(axes, keepdims=True) if x.size else 0.0
            return [apply(_softmax_grad, (grad, x, shift, apply(_weight, (x, shift), axes)))]
        scale = extras[0] / max(math.prod(shape[axis] for axis in axes), 1)
        return [apply(_deviation, (grad, x, exact.mean(axes, keepdims=True), scale, y))]

    return track(name, result, [x], rule, [x], keep_result=name in ("max", "min", "std"))


def product(x: Tensor, axes: Shape) -> Tensor:
    """The product over `axes`, which the result keeps with size 1.

    Halves are multiplied until one element is left. No gradient then divides, so all are right beside a zero.
    """
    dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.int64
    if not x.size:
        return x.sum(axes, keepdims=True) + 1
    result = x.astype(dtypes.wide(dtype))
    for axis in axes:
        rows, left_over = result.swapaxes(0, axis), []
        while len(rows) > 1:
            half, odd = divmod(len(rows), 2)
            left_over += [rows[-1:]] if odd else []
            rows = rows[:half] * rows[half : 2 * half]
        result = functools.reduce(operator.mul, left_over, rows).swapaxes(0, axis)
    return (result.clone() if result.size == x.size else result).astype(dtype)
