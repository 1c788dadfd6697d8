"""Normalisations that divide by a mean of squares, and subtract nothing."""

import math

import ml_dtypes

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes
from minidl.backend.core.compute import widened
from minidl.backend.core.operators import rsqrt
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating, require_sizes
from minidl.functional.normalization import trailing_shape
from minidl.functional.spatial import Sizes
from minidl.functional.windows import Slide, windows
from minidl.tensors.elementwise import apply, evaluate
from minidl.tensors.tensor import Tensor


def _rms_norm(x: Scalar, weight: Scalar | None, share: Scalar, eps: Scalar) -> Scalar:
    scaled = x * rsqrt(sum_of(widened(x) ** 2) * share + eps)
    return (scaled if weight is None else scaled * weight).astype(x.dtype)


@composite
def rms_norm(x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight over the last axes. `eps` defaults to the precision of float32 or float64."""
    require_floating("rms_norm", x)
    shape = trailing_shape("rms_norm", normalized_shape)
    if x.shape[-len(shape) :] != shape or (weight is not None and weight.shape != shape):
        raise ValueError(f"rms_norm needs a weight of {shape} and inputs whose shape ends in that but got {x.shape}.")
    eps = float(ml_dtypes.finfo(dtypes.wide(x.dtype)).eps) if eps is None else eps
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    return evaluate(_rms_norm, (x, weight, 1 / math.prod(shape), float(eps)), axes, fused=True)


def _damped(x: Scalar, mean: Scalar, alpha: Scalar, beta: Scalar, k: Scalar) -> Scalar:
    return (x * (k + alpha * mean) ** -beta).astype(x.dtype)


@composite
def local_response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """x / (k + alpha * mean(x²)) ** beta for (N, C, ...), where the mean is over `size` neighbouring channels."""
    require_floating("local_response_norm", x)
    require_sizes("local_response_norm", 1, size=size)
    if x.ndim < 3:
        raise ValueError(f"local_response_norm needs inputs of shape (N, C, L, ...) but got {x.shape}.")
    squares = (apply(widened, (x,)) ** 2).swapaxes(1, -1)
    means = windows(squares, (Slide(x.shape[1], x.shape[1], size, 1, size // 2, 1),)).mean(-1)
    return apply(_damped, (x, means.swapaxes(1, -1), alpha, beta, k))
