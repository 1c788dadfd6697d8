"""Scaling vectors to unit length."""

import math

from minidl.autograd.observing import composite
from minidl.backend.core import layout
from minidl.backend.core.compute import widened
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Axes
from minidl.backend.core.operators import Fixed, maximum, where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors.distances import shrinkage
from minidl.tensors.elementwise import apply, evaluate
from minidl.tensors.tensor import Tensor


@composite
def normalize(x: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """x / max(‖x‖ₚ, eps) along the axis or axes `dim`. The norm is taken in float32 or better."""
    require_floating("normalize", x)
    if not (p > 0 and eps >= 0):
        raise ValueError(f"normalize needs p > 0 and eps >= 0 but got p={p} and eps={eps}.")
    axes = layout.as_axes(dim, x.ndim)
    if p == math.inf:
        return apply(_over_largest, (x, abs(x).max(axes, keepdims=True), float(eps)))
    return evaluate(_shrunk, (x, shrinkage(x, p, axes), Fixed(float(p)), float(eps)), axes, fused=True)


def unit_vectors(x: Tensor, dtype: DType) -> Tensor:
    """`normalize(x)`, written straight in `dtype`. The gradient has the dtype of `x`, and does not read the result."""
    return evaluate(_normalize, (x, Fixed(2.0), 1e-12, dtype), (1,), fused=True)


def _shrunk(x: Scalar, factor: Scalar, p: float, eps: Scalar) -> Scalar:
    return _normalize(widened(x) * factor, p, eps * factor, x.dtype)


def _over_largest(x: Scalar, largest: Scalar, eps: Scalar) -> Scalar:
    return (x / maximum(widened(largest), eps)).astype(x.dtype)


def _normalize(x: Scalar, p: float, eps: Scalar, dtype: DType) -> Scalar:
    x = widened(x)
    total = sum_of(x * x if p == 2 else where(x == 0, 0, abs(x) ** p))
    return (x * (1 / maximum(total ** (1 / p), eps))).astype(dtype)
