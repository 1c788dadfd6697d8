"""Reading an image between its pixels, at places that have gradients too."""

import itertools
from collections.abc import Sequence
from typing import Any

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes
from minidl.backend.core.compute import widened
from minidl.backend.core.operators import clip, floor, where
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors import creation, maths
from minidl.tensors.arranging import linspace, meshgrid
from minidl.tensors.elementwise import apply
from minidl.tensors.joining import stack
from minidl.tensors.tensor import Tensor


def _neighbours(place: Scalar, size: Scalar, nearest: bool, padding_mode: str, align_corners: bool) -> tuple[Any, ...]:
    """Along one axis, the index and the weight of each pixel that a place in [-1, 1] reads."""
    place = widened(place) + 1
    if padding_mode == "reflection":
        place = where(place % 4 > 2, 4 - place % 4, place % 4)
    pixel = place / 2 * (size - 1) if align_corners else (place * size - 1) / 2
    if padding_mode != "zeros":
        pixel = where(pixel <= 0, 0, where(pixel >= size - 1, size - 1, pixel))
    low = maths.round(pixel) if nearest else floor(pixel)
    found: tuple[Any, ...] = ()
    for index, weight in [(low, 1.0)] if nearest else [(low, 1 - (pixel - low)), (low + 1, pixel - low)]:
        outside = (index < 0) | (index > size - 1)
        found += clip(index.astype(dtypes.int64), 0, size - 1), where(outside, 0, weight).astype(place.dtype)
    return found


@composite
def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """(N, C, H, W) read at the places (x, y) of `grid`, (N, H', W', 2), where ±1 are the edges. Volumes work alike.

    `mode` is "bilinear" or "nearest". Outside lie "zeros", the "border" or a "reflection". With `align_corners`, ±1
    are the centres of the outer pixels.
    """
    require_floating("grid_sample", x)
    require_floating("grid_sample", grid)
    if mode not in ("bilinear", "nearest") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            'grid_sample needs the mode "bilinear" or "nearest" and the padding_mode "zeros", "border" or "reflection" '
            f"but got {mode!r} and {padding_mode!r}."
        )
    rank = x.ndim - 2
    if rank < 1 or (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, len(x), rank):
        raise ValueError(f"grid_sample needs (N, C, H, W) and (N, H', W', 2) but got {x.shape} and {grid.shape}.")
    settings = (mode == "nearest", padding_mode, bool(align_corners))
    axes = [apply(_neighbours, (grid[..., -1 - axis], size, *settings)) for axis, size in enumerate(x.shape[2:])]
    image = x.permute(0, *range(2, x.ndim), 1)
    sample = creation.arange(len(x), device=x.device).reshape(-1, *[1] * rank)
    total: Any = 0
    for corner in itertools.product(*(zip(found[::2], found[1::2]) for found in axes)):
        value = image[(sample, *(index for index, _ in corner))]
        for _, weight in corner:
            value = value * weight.unsqueeze(-1)
        total = total + value
    return total.permute(0, -1, *range(1, rank + 1)).astype(x.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies the affine maps `theta`, (N, 2, 3), for a result of shape `size`."""
    require_floating("affine_grid", theta)
    rank = len(size) - 2
    if theta.shape != (size[0], rank, rank + 1):
        raise ValueError(f"affine_grid of {size} needs the shape {(size[0], rank, rank + 1)} but got {theta.shape}.")
    ends = [float(count > 1) if align_corners else 1 - 1 / count for count in size[2:]]
    places = meshgrid(*(linspace(-end, end, count, theta.dtype, theta.device) for end, count in zip(ends, size[2:])))
    points = stack([*places[::-1], creation.ones_like(places[0])], -1)
    return (points.reshape(-1, rank + 1) @ theta.swapaxes(1, 2)).reshape(size[0], *size[2:], rank)
