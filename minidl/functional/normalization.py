"""Batch, instance, layer and group normalisation: one formula over different axes. Statistics are never 16-bit."""

import math

from minidl.autograd import undoing
from minidl.autograd.modes import modes
from minidl.autograd.observing import composite
from minidl.backend.core.compute import compute, widened
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import detached, rsqrt
from minidl.backend.core.reductions import moments_of, sum_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating, require_number, require_same_device, split_channels
from minidl.functional.spatial import Sizes, per_axis
from minidl.tensors.elementwise import apply, broadcast_to, evaluate
from minidl.tensors.tensor import Tensor


@composite
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias for each channel of (N, C, ...).

    In `training` the statistics are the batch's, and the running ones, if given, move towards them by the fraction
    `momentum`, with the unbiased variance. Otherwise the running ones are used.
    """
    return _by_channel("batch_norm", x, running_mean, running_var, weight, bias, training, momentum, eps)


@composite
def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `batch_norm`, with statistics for each channel of each sample. The running ones follow their means."""
    return _by_channel("instance_norm", x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


@composite
def layer_norm(
    x: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last axes, which have `normalized_shape`."""
    require_floating("layer_norm", x)
    shape = trailing_shape("layer_norm", normalized_shape)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"layer_norm needs inputs whose shape ends in {shape} but got {x.shape}. Move those axes last with permute."
        )
    check_settings("layer_norm", eps)
    _check_operands("layer_norm", x, shape, weight=weight, bias=bias)
    return _standardize(x, weight, bias, tuple(range(x.ndim - len(shape), x.ndim)), float(eps))


@composite
def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample of (N, C, ...) within groups of neighbouring channels. `weight` and `bias` are (C,)."""
    _check_channels("group_norm", x, weight=weight, bias=bias)
    check_settings("group_norm", eps)
    groups = split_channels("group_norm", x.shape[1], num_groups)
    if x.size and x.element_strides[1] == 1 and math.prod(x.shape[2:]) > 1:
        return _through_channels(x, groups, weight, bias, float(eps))
    weight, bias = (None if one is None else one.reshape(*groups, *(1,) * (x.ndim - 2)) for one in (weight, bias))
    grouped = x.reshape(len(x), *groups, *x.shape[2:])
    return _standardize(grouped, weight, bias, tuple(range(2, x.ndim + 1)), float(eps)).reshape(x.shape)


def _through_channels(x: Tensor, groups: Shape, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """A group norm from each channel's statistics. With the channels last, a group's few would be slow to walk."""
    wide = apply(widened, (x,))
    means, variances = evaluate(moments_of, (wide,), tuple(range(2, x.ndim)))
    grouped = [None if one is None else one.reshape(-1, *groups) for one in (means, variances, weight, bias)]
    pooled = evaluate(_pooled, (*grouped, 1 / groups[1], eps), (2,), fused=True)
    scale, shift = (broadcast_to(one, (len(x), *groups)).reshape(means.shape) for one in pooled)
    return apply(_normalized, (wide, means, scale, None, shift)).astype(x.dtype)


def _pooled(
    mean: Scalar, variance: Scalar, weight: Scalar | None, bias: Scalar | None, share: Scalar, eps: Scalar
) -> tuple[Scalar, Scalar]:
    """What multiplies the deviations from a channel's mean, and what that mean becomes."""
    whole, spread = moments_of(mean)
    inverse = rsqrt(spread + sum_of(variance) * share + eps)
    return inverse if weight is None else inverse * weight, _normalized(mean, whole, inverse, weight, bias)


def check_settings(name: str, eps: float, momentum: float | Tensor | None = None) -> None:
    """Raise unless `eps` and `momentum` are in range."""
    require_number(name, "eps", eps)
    if not (momentum is None or isinstance(momentum, Tensor)):
        require_number(name, "momentum, the newest batch's share,", momentum, 0, 1)


def trailing_shape(name: str, shape: Sizes) -> Shape:
    """A layer norm's `normalized_shape`, checked."""
    return per_axis(name, "normalized_shape", shape, max(len(shape), 1) if isinstance(shape, tuple | list) else 1)


def _check_operands(name: str, x: Tensor, shape: Shape, **operands: Tensor | None) -> None:
    for role, operand in operands.items():
        if operand is not None:
            require_floating(name, operand)
            require_same_device(name, x, operand)
            if operand.shape != shape:
                raise ValueError(
                    f"{name} of inputs of shape {x.shape} needs a {role} of {shape} but got {operand.shape}."
                )


def _check_channels(name: str, x: Tensor, **operands: Tensor | None) -> None:
    require_floating(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} needs inputs of shape (N, C, ...) but got {x.shape}. Add a batch axis.")
    _check_operands(name, x, x.shape[1:2], **operands)


def _by_channel(
    name: str,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    _check_channels(name, x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    check_settings(name, eps, momentum)
    kept = [one.data for one in (running_mean, running_var) if one is not None]
    if len(kept) == 1 or not (kept or training):
        raise ValueError(f"{name} needs both running_mean and running_var, or in training neither.")
    shape, eps = (1, x.shape[1], *(1,) * (x.ndim - 2)), float(eps)
    weight, bias = (None if one is None else one.reshape(shape) for one in (weight, bias))
    running = [one.reshape(shape) for one in kept]
    if not training:
        return apply(_normalized, (x, *compute(_running_statistics, *running, eps), weight, bias))

    axes = (0, *range(2, x.ndim)) if name == "batch_norm" else tuple(range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ValueError(
            f"{name} needs more than one value for each channel to take statistics but got the shape {x.shape}. "
            "Use larger inputs, or running statistics in eval mode."
        )
    if not running or not x.size or modes.recomputing:
        return _standardize(x, weight, bias, axes, eps)
    old = undoing.Kept(*kept)
    blend = (momentum.data if isinstance(momentum, Tensor) else float(momentum), count / (count - 1), *running)
    if 0 in axes:
        y = evaluate(_batch_norm, (x, weight, bias, eps, *blend), axes, out=[None, *running])[0]
    else:
        compute(_blend_means, *compute(moments_of, x.data, axis=axes), 1 / len(x), *blend, axis=(0,), out=running)
        y = _standardize(x, weight, bias, axes, eps)
    old.hang(y._edge, y.data)
    return y


def _standardize(x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: Shape, eps: float) -> Tensor:
    if not x.size:  # Its statistics would be NaN, and so would the weight's gradient.
        return apply(_normalized, (x, 0.0, 1.0, weight, bias))
    return evaluate(_norm, (x, weight, bias, eps), axes)


def _normalized(x: Scalar, mean: Scalar, inverse: Scalar, weight: Scalar | None, bias: Scalar | None) -> Scalar:
    scaled = (x - mean) * (inverse if weight is None else inverse * weight)
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


def _norm(x: Scalar, weight: Scalar | None, bias: Scalar | None, eps: Scalar) -> Scalar:
    mean, variance = moments_of(x)
    return _normalized(x, mean, rsqrt(variance + eps), weight, bias)


def _batch_norm(x: Scalar, weight: Scalar | None, bias: Scalar | None, eps: Scalar, *blend: Scalar) -> list[Scalar]:
    return [_norm(x, weight, bias, eps), *map(detached, _blend(*moments_of(x), *blend))]


def _running_statistics(mean: Scalar, variance: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
    return widened(mean), rsqrt(widened(variance) + eps)


def _blend(mean: Scalar, variance: Scalar, momentum: Scalar, unbias: Scalar, *old: Scalar) -> list[Scalar]:
    return [(1 - momentum) * widened(kept) + momentum * new for kept, new in zip(old, (mean, variance * unbias))]


def _blend_means(mean: Scalar, variance: Scalar, share: Scalar, *blend: Scalar) -> list[Scalar]:
    return _blend(sum_of(mean) * share, sum_of(variance) * share, *blend)
