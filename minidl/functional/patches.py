"""Moving pixels between an image's plane and its channels, and back to where pooling found them."""

import math
from collections.abc import Sequence

from minidl.backend.core import layout
from minidl.functional import windows
from minidl.functional.inputs import require_floating, require_sizes
from minidl.functional.pooling import window_settings
from minidl.functional.spatial import Sizes, per_axis, require_image
from minidl.tensors import creation
from minidl.tensors.scattering import scatter
from minidl.tensors.tensor import Tensor, require_tensor


def _reordered(x: Tensor, *last: int) -> Tensor:
    """`x` with its last axes permuted; they are numbered from 0."""
    first = x.ndim - len(last)
    return x.permute(*range(first), *(first + axis for axis in last))


def _slides(name: str, size: layout.Shape, *settings: Sizes) -> tuple[windows.Slide, ...]:
    roles = ("kernel_size", "stride", "padding", "dilation")
    checked = (per_axis(name, role, value, 2, int(role != "padding")) for role, value in zip(roles, settings))
    return windows.slides_for(name, size, *checked)


def unfold(x: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Each window of (N, C, H, W) as a column: (N, C * pixels in a window, windows)."""
    require_image("unfold", x, 2)
    patches = windows.windows(x, _slides("unfold", x.shape[-2:], kernel_size, stride, padding, dilation))
    return _reordered(patches, 1, 3, 0, 2).flatten(-2).flatten(-4, -2)


def fold(
    x: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The adjoint of `unfold`: an image of `output_size`, in which the windows that cover a pixel are added up."""
    require_floating("fold", x)
    size = per_axis("fold", "output_size", output_size, 2)
    slides = _slides("fold", size, kernel_size, stride, padding, dilation)
    taps, places = [one.taps for one in slides], [one.places for one in slides]
    if x.ndim not in (2, 3) or x.shape[-2] % math.prod(taps) or x.shape[-1] != math.prod(places):
        raise ValueError(f"fold needs the shape (N, C * {math.prod(taps)}, {math.prod(places)}) but got {x.shape}.")
    patches = _reordered(x.reshape(*x.shape[:-2], -1, *taps, *places), 2, 0, 3, 1)
    return windows.fold(patches, slides, layout.dense_strides((*patches.shape[:-4], *size)))


def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    """(..., C r², H, W) as (..., C, H r, W r), where r is `upscale_factor`."""
    require_tensor("pixel_shuffle", x)
    require_sizes("pixel_shuffle", 1, upscale_factor=upscale_factor)
    if x.ndim < 3 or x.shape[-3] % upscale_factor**2:
        raise ValueError(f"pixel_shuffle needs the shape (..., C * {upscale_factor**2}, H, W) but got {x.shape}.")
    blocks = x.reshape(*x.shape[:-3], x.shape[-3] // upscale_factor**2, upscale_factor, upscale_factor, *x.shape[-2:])
    return _reordered(blocks, 2, 0, 3, 1).flatten(-2).flatten(-3, -2)


def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    require_tensor("pixel_unshuffle", x)
    require_sizes("pixel_unshuffle", 1, downscale_factor=downscale_factor)
    if x.ndim < 3 or any(size % downscale_factor for size in x.shape[-2:]):
        raise ValueError(f"pixel_unshuffle needs (..., C, H, W) in multiples of {downscale_factor} but got {x.shape}.")
    plane = [one for size in x.shape[-2:] for one in (size // downscale_factor, downscale_factor)]
    return _reordered(x.reshape(*x.shape[:-2], *plane), 1, 3, 0, 2).flatten(-5, -3)


def max_unpool2d(
    x: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each value of `x` where `max_pool2d` found it. `output_size` picks among the possible sizes."""
    require_image("max_unpool2d", x, 2)
    if indices.shape != x.shape:
        raise ValueError(f"max_unpool2d needs indices of its input's shape {x.shape} but got {indices.shape}.")
    settings = zip(x.shape[-2:], *window_settings("max_unpool2d", 2, kernel_size, stride, padding)[:3])
    plane = (output_size or [(size - 1) * step + taps - 2 * margin for size, taps, step, margin in settings])[-2:]
    blank = creation.zeros((*x.shape[:-2], math.prod(plane)), x.dtype, x.device)
    return scatter(blank, -1, indices.flatten(-2), x.flatten(-2)).reshape(*x.shape[:-2], *plane)
