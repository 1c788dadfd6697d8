"""Padding and cropping."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from minidl.autograd.observing import composite
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.functional.resampling import Resampling, Taps, resample
from minidl.functional.spatial import coordinate, table
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor, require_tensor


def read_or_fill(image: TableSymbol, indices: Sequence[Scalar], sizes: Sequence[int], fill: Scalar | None) -> Scalar:
    """Inside a formula: the element at `indices`, or where they are out of range, `fill` or else 0."""
    if fill is None:
        return image[tuple(indices)]
    inside = functools.reduce(operator.and_, ((index >= 0) & (index < size) for index, size in zip(indices, sizes)))
    return where(inside, image[tuple(indices)], fill.astype(image.dtype))


def _pad(image: TableSymbol, fill: Scalar | None, sizes: Shape, before: Shape, *places: Scalar) -> Scalar:
    return read_or_fill(image, [place - shift for place, shift in zip(places, before)], sizes, fill)


@Operation
def pad_constant(x: Tensor, before: Shape, sizes: Shape, fill: float | None = None) -> Array:
    """The last axes of `x` brought to `sizes`, with `before` elements of `fill`, or of 0, in front."""
    rank = len(before)
    old, places = x.shape[-rank:], [coordinate(size, rank - 1 - axis) for axis, size in enumerate(sizes)]
    return compute(_pad, table(x.data, rank, rank), fill, old, before, *places, like=x.element_strides)


@pad_constant.gradient()
def _(taped: Taped, grad: Tensor, x: Like, before: Shape, sizes: Shape, fill: float | None) -> Gradients:
    return [pad_constant(grad, tuple(-shift for shift in before), x.shape[-len(before) :])]


def _reflect(old: int, new: int, before: int) -> Taps:
    return (old - 1 - np.abs(old - 1 - np.abs(np.arange(new) - before)))[:, None], None


def _replicate(old: int, new: int, before: int) -> Taps:
    return np.clip(np.arange(new) - before, 0, old - 1)[:, None], None


def _circular(old: int, new: int, before: int) -> Taps:
    return ((np.arange(new) - before) % old)[:, None], None


EDGE_MODES = {"reflect": _reflect, "replicate": _replicate, "circular": _circular}


@composite
def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad the last axes. `pad` holds (before, after) for the last axis, then for the one before it, and so on.

    A negative amount crops. The new elements are `value` ("constant", by default 0), mirror those next to the edge
    ("reflect"), repeat the edge ("replicate") or wrap around ("circular").
    """
    require_tensor("pad", x)
    if mode != "constant" and mode not in EDGE_MODES:
        raise ValueError(f'pad needs the mode "constant", "reflect", "replicate" or "circular" but got {mode!r}.')
    if value and mode != "constant":
        raise ValueError(f"pad takes a value only in constant mode, but got {value} in {mode} mode.")
    if not isinstance(pad, Sequence) or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad needs a (before, after) pair for each of the last axes of {x.shape} but got {pad}.")
    if not pad:
        return x.clone()
    if not all(hasattr(amount, "__index__") for amount in pad):
        raise TypeError(f"pad needs whole numbers of elements but got {pad}.")
    amounts = tuple(map(operator.index, pad))
    before, after, old = amounts[-2::-2], amounts[::-2], x.shape[-len(pad) // 2 :]
    new = tuple(map(sum, zip(before, old, after)))
    if min(new) < 0:
        raise ValueError(f"pad cannot crop {tuple(pad)} from the shape {x.shape}: that is more than it has.")
    if mode == "constant":
        return pad_constant(x, before, new, np.asarray(value).item() + 0 if value else None)
    if 0 in old or (mode == "reflect" and any(max(ends) >= size for size, *ends in zip(old, before, after))):
        raise ValueError(f"pad in {mode} mode cannot take {tuple(pad)} elements from {x.shape}. Pad by less.")
    maps = (Resampling(EDGE_MODES[mode], size, padded, (shift,)) for size, padded, shift in zip(old, new, before))
    return resample(x, tuple(maps))
