"""Max and average pooling over 1 to 3 spatial axes."""

import math
from collections.abc import Callable
from typing import Any

from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, position
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import maximum, minimum, where
from minidl.backend.core.reductions import argmax_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.spatial import Layer, Sizes, coordinate, named, per_axis, require_image
from minidl.functional.windows import Slide, slides_for, starts_of, windows
from minidl.tensors.elementwise import apply
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor, is_tracked


def window_settings(
    name: str, rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1
) -> tuple[Shape, Shape, Shape, Shape]:
    """A pooling layer's settings, checked, with a number for each axis."""
    taps = per_axis(name, "kernel_size", kernel_size, rank)
    margins = per_axis(name, "padding", padding, rank, least=0)
    if any(2 * margin > count for margin, count in zip(margins, taps)):
        raise ValueError(f"{name} needs a padding of at most half the kernel_size {kernel_size} but got {padding}.")
    steps = taps if stride is None else per_axis(name, "stride", stride, rank)
    return taps, steps, margins, per_axis(name, "dilation", dilation, rank)


def check_divisor(name: str, divisor: int | None) -> None:
    """Raise if an average would divide by 0."""
    if divisor == 0:
        raise ValueError(f"{name} cannot divide by a divisor_override of 0. Pass 1 for sums, or None for means.")


def _tap_axes(x: Tensor, rank: int) -> Shape:
    return tuple(range(x.ndim - 2 * rank + 1, x.ndim, 2))


def _max_pool(x: Scalar, tap: Scalar, dtype: DType, padded: tuple[Slide, ...], *starts: Scalar) -> tuple[Scalar, ...]:
    top, winner = argmax_of(x, tap)
    if padded:  # Padding ties with a window that is all -inf, whose first real element must win.
        first: Any = 0
        for slide, start in zip(padded, starts, strict=True):
            first = first * slide.taps + maximum(slide.padding + slide.dilation - 1 - start, 0) // slide.dilation
        winner = where(top == -math.inf, first, winner)
    return top, winner.astype(dtype)


def _max_pool_grad(grad: Scalar, winner: Scalar, tap: Scalar) -> Scalar:
    return where(tap == winner, grad, 0)


def _without_taps(array: Array, rank: int) -> Array:
    shape, strides, split = array.shape, array.element_strides, -2 * rank
    return array.restride(shape[:split] + shape[split::2], strides[:split] + strides[split::2])


@Operation
def _largest(x: Tensor, slides: tuple[Slide, ...]) -> tuple[Array, Array]:
    """The largest element of each window, and the number of its tap: a byte each, and all that the gradient needs."""
    axes = _tap_axes(x, len(slides))
    tap, padded = position(x.shape, *axes), slides if any(slide.padding for slide in slides) else ()
    starts = [coordinate(slide.places, x.ndim - axis, slide.stride) for slide, axis in zip(padded, axes)]
    dtype = dtypes.uint8 if math.prod(tap.shape) <= 256 else tap.dtype
    top, winner = compute(_max_pool, x.data, tap, dtype, padded, *starts, axis=axes)
    return _without_taps(top, len(slides)), winner


@_largest.gradient(1)
def _(taped: Taped, grads: list[Tensor], x: Like, slides: tuple[Slide, ...]) -> Gradients:
    winner = taped.results[1]
    tap = position(x.shape, *_tap_axes(winner, len(slides)))
    return [apply(_max_pool_grad, (grads[0].reshape(winner.shape), winner, tap), like=x.element_strides)]


def _locate(winner: Scalar, slides: tuple[Slide, ...], *starts: Scalar) -> Scalar:
    """A tap's place in the flattened image."""
    index: Any = 0
    tap, step = winner.astype(dtypes.int64), 1
    for slide, start in zip(reversed(slides), reversed(starts)):
        index = (start + tap % slide.taps * slide.dilation - slide.padding) * step + index
        tap, step = tap // slide.taps, step * slide.size
    return index


def _max_pooling(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def max_pool(
        x: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest value in each window, or NaN if it holds one. The first maximum takes the gradient.

        `stride` defaults to `kernel_size`. `ceil_mode` keeps a last window that fits only partly. `return_indices`
        also returns where each maximum lies among its channel's flattened pixels.
        """
        require_image(name, x, rank)
        settings = window_settings(name, rank, kernel_size, stride, padding, dilation)
        slides = slides_for(name, x.shape[-rank:], *settings, bool(ceil_mode))
        values = windows(x, slides, -math.inf)
        if not (return_indices or is_tracked(x)):
            return values.max(_tap_axes(values, rank))
        top, winner = _largest(values, slides)
        if not return_indices:
            return top
        return top, Tensor(compute(_locate, _without_taps(winner.data, rank), slides, *starts_of(slides)))

    return named(max_pool, name)


def _recount(mean: Scalar, slides: tuple[Slide, ...], count_padding: bool, *starts: Scalar) -> Scalar:
    """A mean over whole windows, corrected for the taps that do not count."""
    counted: Any = 1
    for slide, start in zip(slides, starts, strict=True):
        low = 0 if count_padding else slide.padding
        counted *= minimum(start + slide.taps, slide.size + 2 * slide.padding - low) - maximum(start, low)
    counted = counted.astype(dtypes.wide(mean.dtype))
    return (mean * (math.prod(slide.taps for slide in slides) / counted)).astype(mean.dtype)


def _average_pooling(rank: int) -> Layer:
    name = f"avg_pool{rank}d"

    def avg_pool(
        x: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window. Padding counts as zeros if `count_include_pad`, and otherwise not at all.

        `stride` defaults to `kernel_size`. `ceil_mode` keeps a last window that fits only partly. With
        `divisor_override`, each window's sum is divided by that.
        """
        require_image(name, x, rank)
        check_divisor(name, divisor_override)
        settings = window_settings(name, rank, kernel_size, stride, padding)
        slides = slides_for(name, x.shape[-rank:], *settings, bool(ceil_mode))
        values = windows(x, slides)
        mean = values.mean(_tap_axes(values, rank))
        if divisor_override is not None:
            return mean * (math.prod(settings[0]) / divisor_override)
        if all(one.overhang <= one.padding and (count_include_pad or not one.padding) for one in slides):
            return mean
        return apply(_recount, (mean, slides, bool(count_include_pad), *starts_of(slides)))

    return named(avg_pool, name)


max_pool1d, max_pool2d, max_pool3d = map(_max_pooling, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pooling, (1, 2, 3))
