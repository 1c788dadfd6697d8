"""Resizing, and the one operation under it: each element of the result is a weighted sum of a few of the input's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import compute
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.functional.inputs import require_floating
from minidl.functional.spatial import AXES, Sizes, per_axis, table
from minidl.tensors.operation import Operation
from minidl.tensors.tensor import Tensor, require_tensor

Host: TypeAlias = np.ndarray[Any, Any]
Taps: TypeAlias = tuple[Host, Host | None]  # Indices and weights, each (new size, taps). No weights means ones.

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


class Resampling(NamedTuple):
    """A linear map along one axis, from `old` to `new` elements, whose taps are `rule(old, new, *settings)`."""

    rule: Callable[..., Taps]
    old: int
    new: int
    settings: tuple[Any, ...] = ()


def _transposed(indices: Host, weights: Host | None, size: int) -> Taps:
    """For each of the `size` sources, the elements that read it, filled up with the index -1."""
    rows, taps = np.nonzero(indices >= 0)
    order = np.argsort(indices[rows, taps], kind="stable")
    rows, taps = rows[order], taps[order]
    sources = indices[rows, taps]
    turns = np.arange(len(sources)) - np.searchsorted(sources, sources)
    readers = np.full((size, turns.max(initial=0) + 1), -1)
    readers[sources, turns] = rows
    if weights is None:
        return readers, None
    shares = np.zeros(readers.shape)
    shares[sources, turns] = weights[rows, taps]
    return readers, shares


@functools.lru_cache(maxsize=256)
def _operands(maps: tuple[Resampling, ...], adjoint: bool, device: Device, dtype: DType) -> list[Array | None]:
    """Each axis's indices and weights, shaped for a kernel whose last axes are (*new sizes, *taps)."""
    operands: list[Array | None] = []
    for axis, (rule, old, new, settings) in enumerate(maps):
        taps = rule(old, new, *settings)
        indices, weights = _transposed(*taps, old) if adjoint else taps
        shape = [1] * 2 * len(maps)
        shape[axis], shape[len(maps) + axis] = indices.shape
        with recording.paused():
            operands.append(from_host(indices.reshape(shape), device, dtypes.index_dtype(max(old, new))))
            operands.append(None if weights is None else from_host(weights.reshape(shape), device, dtype))
    return operands


def _resample(image: TableSymbol, summed: bool, *taps: Any) -> Scalar:
    value = math.prod((weight for weight in taps[1::2] if weight is not None), start=image[taps[::2]])
    return (sum_of(value) if summed else value).astype(image.dtype)


@Operation
def resample(x: Tensor, maps: tuple[Resampling, ...], adjoint: bool = False) -> Array:
    """`maps`, or their adjoints, applied to the last axes of `x`. Both directions gather, so neither needs atomics."""
    rank, ndim = len(maps), x.ndim
    operands = _operands(maps, adjoint, x.data.buffer.device, dtypes.wide(x.dtype))
    summed = any(one is not None and math.prod(one.shape[rank:]) > 1 for one in operands)
    axes = tuple(range(ndim, ndim + rank)) if summed else ()
    result = compute(
        _resample, table(x.data, rank, 2 * rank), summed, *operands, axis=axes, like=x.element_strides + (0,) * rank
    )
    return result.restride(result.shape[:ndim], result.element_strides[:ndim])


resample.gradient()(lambda taped, grad, x, maps, adjoint: [resample(grad, maps, not adjoint)])


def _nearest(old: int, new: int, ratio: float, shift: float = 0.0) -> Taps:
    # In float32, as PyTorch does it, so that a pixel on a border between two sources picks the same one.
    sources = np.floor((np.arange(new, dtype=np.float32) + shift) * np.float32(ratio)).astype(np.int64)
    return np.minimum(sources, old - 1)[:, None], None


def _linear(old: int, new: int, ratio: float, align_corners: bool) -> Taps:
    centres = np.arange(new) * (old - 1) / max(new - 1, 1) if align_corners else (np.arange(new) + 0.5) * ratio - 0.5
    lower, share = np.divmod(np.clip(centres, 0, old - 1), 1)
    indices = np.stack([lower, np.where(share > 0, lower + 1, -1)], axis=1).astype(np.int64)
    return indices, np.stack([1 - share, share], axis=1)


def keys(distance: Host, a: float) -> Host:
    """Keys's cubic kernel, whose slope at the distance 1 is `a`."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _cubic(old: int, new: int, ratio: float, align_corners: bool) -> Taps:
    centres = np.arange(new) * (old - 1) / max(new - 1, 1) if align_corners else (np.arange(new) + 0.5) * ratio - 0.5
    sources = np.floor(centres)[:, None] + np.arange(-1, 3)
    return np.clip(sources, 0, old - 1).astype(np.int64), keys(np.abs(sources - centres[:, None]), -0.75)


def _antialiased(old: int, new: int, ratio: float, cubic: bool) -> Taps:
    """The kernel is widened by the ratio, so that shrinking reads every pixel, as Pillow's does."""
    centres, width = (np.arange(new)[:, None] + 0.5) * ratio - 0.5, max(ratio, 1)
    reach = math.ceil(width * (1 + cubic))
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    distances, inside = np.abs(sources - centres) / width, (sources >= 0) & (sources < old)
    weights = inside * (keys(distances, -0.5) if cubic else np.maximum(1 - distances, 0))
    return np.where(inside, sources, -1), weights / weights.sum(1, keepdims=True)


def bins(old: int, new: int) -> Taps:
    """The elements that each of `new` adaptive windows covers, filled up with -1, and their shares of its mean."""
    starts, stops = np.arange(new)[:, None] * old // new, -(-np.arange(1, new + 1)[:, None] * old // new)
    indices = starts + np.arange((stops - starts).max())
    return np.where(indices < stops, indices, -1), (indices < stops) / (stops - starts)


_PLAIN_RULES = {
    "nearest": _nearest,
    "nearest-exact": functools.partial(_nearest, shift=0.5),
    "area": lambda old, new, ratio: bins(old, new),
}


def check_resizing(name: str, size: Any, scale_factor: Any, mode: str, align_corners: bool | None) -> None:
    """Raise unless these settings of `interpolate` go together."""
    if mode not in (modes := [*_PLAIN_RULES, *_LINEAR_RANKS]):
        raise ValueError(f"{name} needs the mode {', '.join(modes[:-1])} or {modes[-1]} but got {mode!r}.")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{name} needs either size or scale_factor but got {size} and {scale_factor}.")
    if align_corners and mode in _PLAIN_RULES:
        raise ValueError(f"{name} takes align_corners only in the linear and cubic modes. Leave it out for {mode}.")


@composite
def interpolate(
    x: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the spatial axes of (N, C, ...) to `size`, or by `scale_factor`, rounded down.

    `mode` is "nearest", "nearest-exact" or "area"; "linear", "bilinear" and "trilinear" for 1, 2 and 3 spatial axes;
    or "bicubic". With `align_corners` the centres of the corner pixels coincide; otherwise the edges of the images do.
    `recompute_scale_factor` samples as if the rounded size had been given. `antialias` smooths what it shrinks.
    """
    check_resizing("interpolate", size, scale_factor, mode, align_corners)
    if antialias and (align_corners or mode in _PLAIN_RULES):
        raise ValueError("interpolate takes antialias only in the linear and cubic modes, without align_corners.")
    (require_tensor if mode.startswith("nearest") else require_floating)("interpolate", x)
    rank, old = x.ndim - 2, x.shape[2:]
    if rank < 1 or rank != _LINEAR_RANKS.get(mode, rank) or 0 in old:
        axes = AXES[_LINEAR_RANKS[mode]] if mode in _LINEAR_RANKS else "..."
        raise ValueError(f"interpolate in {mode} mode needs pixels in the shape (N, C, {axes}) but got {x.shape}.")
    if scale_factor is None:
        new = per_axis("interpolate", "size", size, rank)
    else:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
        if len(factors) != rank or not all(1 <= length * factor < math.inf for length, factor in zip(old, factors)):
            raise ValueError(
                f"interpolate needs one scale_factor or {rank}, which leave at least one pixel of {old}, "
                f"but got {scale_factor}."
            )
        new = tuple(math.floor(length * factor) for length, factor in zip(old, factors))
        ratios = [1.0 if before == after else 1 / factor for before, after, factor in zip(old, new, factors)]
    if scale_factor is None or recompute_scale_factor:
        ratios = [before / after for before, after in zip(old, new)]
    rule: Any = _antialiased if antialias else _PLAIN_RULES.get(mode, _cubic if mode == "bicubic" else _linear)
    extra = () if mode in _PLAIN_RULES else (mode == "bicubic" if antialias else bool(align_corners),)
    maps = (Resampling(rule, before, after, (ratio, *extra)) for before, after, ratio in zip(old, new, ratios))
    return resample(x, tuple(maps))
