"""Reductions over a kernel's inner axes, for use inside formulas."""

from typing import Any

from minidl.backend.core import nodes
from minidl.backend.core.dtypes import DType, float32, int64, is_float, wide
from minidl.backend.core.scalar import Scalar, as_scalar


def _reduce(name: str, *arguments: Scalar, parts: tuple[DType, ...]) -> list[Scalar]:
    state = nodes.node("reduce", tuple(argument._node for argument in arguments), wide(parts[0]), name)
    return [Scalar(nodes.node("part", (state,), wide(dtype), number), dtype) for number, dtype in enumerate(parts)]


def _floating(x: Scalar) -> Scalar:
    return x if is_float(x.dtype) else x.astype(float32)


def sum_of(x: Any) -> Scalar:
    """The sum, accumulated in float32 or better; bools and integers in int64."""
    x = as_scalar(x)
    x = x if is_float(x.dtype) else x.astype(int64)
    return _reduce("sum", x, parts=(x.dtype,))[0]


def max_of(x: Scalar) -> Scalar:
    """The largest value; NaN if there is one."""
    return _reduce("max", x, parts=(x.dtype,))[0]


def reverse(x: Scalar) -> Scalar:
    """A map that turns the order of values round, and is its own inverse."""
    return -x if is_float(x.dtype) else ~x


def min_of(x: Scalar) -> Scalar:
    """The smallest value; NaN if there is one."""
    return reverse(max_of(reverse(x)))


def argmax_of(x: Scalar, position: Scalar) -> list[Scalar]:
    """The largest value, or NaN, and the lowest `position` at which it stands."""
    return _reduce("argmax", x, position, parts=(x.dtype, position.dtype))


def softmax_of(x: Scalar) -> list[Scalar]:
    """In one pass, `top` = the largest value (at least the lowest finite number) and the sum of exp(x - top).

    The gradient flows through `top` alone, so use the two in such a way that another shift would give the same value.
    """
    x = _floating(x)
    return _reduce("softmax", x, parts=(wide(x.dtype),) * 2)


def moments_of(x: Scalar) -> list[Scalar]:
    """In one pass and without cancellation, the mean and the biased variance."""
    x = _floating(x)
    return _reduce("moments", x, parts=(wide(x.dtype),) * 2)
