"""Norms, and the distances and angles between vectors. All sum in float32 or better, and none overflows on the way."""

import math
from typing import Any

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, layout
from minidl.backend.core.compute import widened
from minidl.backend.core.layout import Axes
from minidl.backend.core.operators import Fixed, clip, minimum, where
from minidl.backend.core.reductions import max_of
from minidl.backend.core.scalar import Scalar
from minidl.tensors.elementwise import apply, evaluate
from minidl.tensors.tensor import Tensor, require_tensor, with_headroom


def _shrinkage(x: Scalar, p: float) -> Scalar:
    largest, bits = max_of(abs(widened(x))), 1024 if x.dtype == dtypes.float64 else 128
    return where(largest > 2.0 ** (bits * 3 / 4 / p), 1 / clip(largest, None, 2.0 ** (bits - 8)), 1)


def shrinkage(x: Tensor, p: float, axes: layout.Shape, shape: layout.Shape = ()) -> Any:
    """For each vector, a factor that keeps the sum of its `p`th powers finite. It is 1 for all but huge values."""
    return evaluate(_shrinkage, (x.detach(), Fixed(p)), axes, shape) if p > 1 and x.size else 1


def _power(a: Scalar, b: Scalar | None, p: float, factor: Any) -> Scalar:
    x = (widened(a) if b is None else widened(a) - b) * factor
    if p == 0:
        return (x != 0).astype(x.dtype)
    return x * x if p == 2 else where(x == 0, 0 if p > 0 else math.inf, abs(x) ** p)


def _root(total: Scalar, p: float, factor: Any) -> Scalar:
    return where(total == 0, 0, total ** (1 / p)) / factor if p else total


def _length(name: str, a: Tensor, b: Tensor | None, p: float, axes: layout.Shape, shape: layout.Shape = ()) -> Tensor:
    """The norm of a, or of a - b, which is never stored. It keeps `axes`, and is not rounded to 16 bits."""
    if not dtypes.is_float(a.dtype):
        raise TypeError(f'{name} needs a floating tensor but got {a.dtype}. Convert it with .astype("float32").')
    if abs(p) == math.inf:
        sizes = abs(a if b is None else a - b)
        return sizes.max(axes, keepdims=True) if p > 0 else sizes.min(axes, keepdims=True)
    if b is None:
        factor = shrinkage(a, p, axes, shape)
    else:
        factor = minimum(*(shrinkage(one, p, (one.ndim - 1,)) for one in (a, b))) if p > 1 and a.size * b.size else 1
    return apply(_root, (apply(_power, (a, b, Fixed(p), factor), axes, shape), Fixed(p), factor))


@composite
def norm(x: Tensor, p: float = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """(Σ|x|ᵖ)^(1/p) over `axis`, with the gradient 0 at 0. `p` may be ±inf, or 0 to count what is not zero."""
    require_tensor("norm", x)
    x, axes = with_headroom(x), layout.as_axes(axis, x.ndim)
    result = _length("norm", x, None, p, axes).astype(x.dtype)
    return result if keepdims else result.squeeze(axes)


@composite
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The `p`-norm distances (..., P, R) between the rows of (..., P, M) and of (..., R, M).

    They come from differences, so near rows lose no digits, and equal rows have the distance and gradient 0.
    """
    require_tensor("cdist", x1)
    require_tensor("cdist", x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"cdist needs shapes (..., P, M) and (..., R, M) but got {x1.shape} and {x2.shape}.")
    x1 = with_headroom(x1)
    lengths = _length("cdist", x1.unsqueeze(-2), x2.unsqueeze(-3), p, (max(x1.ndim, x2.ndim),))
    return lengths.squeeze(-1).astype(dtypes.promote(x1.dtype, x2.dtype))


def _unit_product(a: Scalar, b: Scalar, length_a: Scalar, length_b: Scalar, eps: Scalar) -> Scalar:
    return (a / clip(length_a, eps)) * (b / clip(length_b, eps))


@composite
def cosine_similarity(x1: Tensor, x2: Tensor, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """x1 · x2 / (max(‖x1‖, eps) max(‖x2‖, eps)) along `axis` of the broadcast tensors."""
    require_tensor("cosine_similarity", x1)
    require_tensor("cosine_similarity", x2)
    shape = layout.broadcast_shapes(x1.shape, x2.shape)
    axes = layout.as_axes(axis, len(shape))
    along = tuple(size if one in axes else 1 for one, size in enumerate(shape))
    lengths = [_length("cosine_similarity", x, None, 2, axes, along) for x in (x1, x2)]
    return apply(_unit_product, (x1, x2, *lengths, eps), axes).squeeze(axes).astype(dtypes.promote(x1.dtype, x2.dtype))
