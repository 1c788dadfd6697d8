"""Scaling vectors to unit length."""

import math

from minidl.autograd.modes import modes
from minidl.backend.core import layout
from minidl.backend.core.compute import compute, widened
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Axes, Shape
from minidl.backend.core.operators import Fixed, maximum, sign, where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors.elementwise import apply
from minidl.tensors.tensor import Tensor, track


def normalize(x: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """x / max(‖x‖ₚ, eps) along the axis or axes `dim`. The norm is taken in float32 or better."""
    require_floating("normalize", x)
    if not (p > 0 and eps >= 0):
        raise ValueError(f"normalize needs p > 0 and eps >= 0 but got p={p} and eps={eps}.")
    axes = layout.as_axes(dim, x.ndim)
    if p == math.inf:
        return apply(_over_largest, (x, abs(x).max(axes, keepdims=True), float(eps)))
    return unit_vectors(x, axes, x.dtype, float(p), float(eps))


def unit_vectors(x: Tensor, axes: Shape, dtype: DType, p: float = 2.0, eps: float = 1e-12) -> Tensor:
    """`normalize`, written straight in `dtype`. The gradient has the dtype of `x`, and does not read the result."""
    order = Fixed(p)
    result, kept_inverse = compute(_normalize, x.data, order, eps, dtype, axis=axes)

    def rule(grad: Tensor, needed: tuple[bool, ...]) -> list[Tensor]:
        inverse = Tensor(kept_inverse)
        if modes.taping:  # A second derivative must see how the norm depends on x.
            inverse = apply(_inverse_norm, (apply(_power, (x, order), axes), order, eps))
        dot = apply(_normalize_dot, (grad, x), axes)
        return [apply(_normalize_grad, (grad, x, inverse, dot, order, eps), like=x.element_strides)]

    return track("normalize", result, [x], rule, [x])


def _over_largest(x: Scalar, largest: Scalar, eps: Scalar) -> Scalar:
    return (x / maximum(widened(largest), eps)).astype(x.dtype)


def _power(x: Scalar, p: float) -> Scalar:
    return widened(x) ** 2 if p == 2 else abs(widened(x)) ** p


def _inverse_norm(total: Scalar, p: float, eps: Scalar) -> Scalar:
    return 1 / maximum(total ** (1 / p), eps)


def _normalize(x: Scalar, p: float, eps: Scalar, dtype: DType) -> tuple[Scalar, Scalar]:
    inverse = _inverse_norm(sum_of(_power(x, p)), p, eps)
    return (x * inverse).astype(dtype), inverse


def _normalize_dot(grad: Scalar, x: Scalar) -> Scalar:
    return widened(x) * grad


def _normalize_grad(grad: Scalar, x: Scalar, inverse: Scalar, dot: Scalar, p: float, eps: Scalar) -> Scalar:
    unit = x * inverse
    norm_slope = unit if p == 2 else where(unit == 0, 0, sign(unit) * abs(unit) ** (p - 1))
    # A norm that was raised to eps does not move with x.
    along = where(inverse < 1 / eps.astype(inverse.dtype), dot * inverse, 0)
    return (inverse * (grad - norm_slope * along)).astype(x.dtype)
