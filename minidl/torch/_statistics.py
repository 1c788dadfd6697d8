"""PyTorch's order statistics, running extremes and reducing scatters, as compositions of minidl's operations."""

import math
from collections.abc import Callable
from typing import Any

import minidl as md
from minidl.backend.core import layout
from minidl.tensors import Tensor
from minidl.torch._functions import FUNCTIONS, Selected, broadcast_tensors, listed


@listed
def _quantile(x: Tensor, q: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    if isinstance(q, Tensor) and q.ndim:
        return md.stack([_quantile(x, one, axis, keepdims) for one in q])
    if axis is None:
        return _quantile(x.flatten(), q, 0).reshape((1,) * x.ndim * keepdims)
    if not isinstance(q, Tensor) and not 0 <= q <= 1:
        raise ValueError(f"quantile needs a q in [0, 1] but got {q}.")
    place = (md.zeros((1,) * x.ndim, "float64", x.device) + q) * (x.shape[axis] - 1)
    ordered, share = md.sort(x, axis), (place - md.floor(place)).astype(x.dtype)
    low, high = (md.take_along_axis(ordered, near(place).astype("int64"), axis) for near in (md.floor, md.ceil))
    result = md.where((x != x).any(axis, True), math.nan, low + share * (high - low))
    return result if keepdims else result.squeeze(axis)


def _running(name: str, better: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Selected]:
    def running(x: Tensor, axis: int) -> Selected:
        rows = x.detach().swapaxes(axis, -1)
        every = md.arange(rows.shape[-1], device=x.device)
        best = md.broadcast_to(every, rows.shape)
        for bit in range((rows.shape[-1] - 1).bit_length()):  # Each round doubles the stretch that `best` covers.
            earlier = best[..., md.clip(every - 2**bit, 0)]
            old, new = md.take_along_axis(rows, earlier), md.take_along_axis(rows, best)
            best = md.where(better(old, new) | ((old != old) & (new == new)), earlier, best)
        return Selected(md.take_along_axis(x, best.swapaxes(axis, -1), axis), best.swapaxes(axis, -1))

    running.__name__ = running.__qualname__ = name
    return running


@listed
def _unique_consecutive(x: Tensor, return_inverse: bool = False, return_counts: bool = False) -> Any:
    flat = x.flatten()
    starts = md.concatenate([md.ones_like(flat[:1], "bool"), flat[1:] != flat[:-1]])
    runs = md.cumsum(starts.astype("int64"), 0) - 1
    extras = [runs.reshape(x.shape)] * return_inverse + ([md.bincount(runs)] if return_counts else [])
    return (flat[starts], *extras) if extras else flat[starts]


@listed
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    low, high = (min, max) if min != max else (x.min().item(), x.max().item())
    low, high = (low, high) if low != high else (low - 1, high + 1)
    x = x.detach().flatten()
    inside = (x >= low) & (x <= high)
    places = md.clip(md.where(inside, (x - low) * bins / (high - low), 0).astype("int64"), 0, bins - 1)
    return md.index_add(md.zeros(bins, "int64", x.device), 0, places, inside.astype("int64")).astype(x.dtype)


@listed
def _scatter_reduce(
    x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise NotImplementedError(f'scatter_reduce has "sum", "mean", "amax" and "amin", but no {reduce!r}.')
    axis, source = layout.as_axis(axis, x.ndim), source[tuple(map(slice, index.shape))]

    def total(values: Tensor) -> Tensor:
        return md.scatter_add(md.zeros_like(x, values.dtype), axis, index, values)

    count = total(md.ones_like(index, "int64"))
    own: Any = (count == 0) | include_self
    if reduce in ("sum", "mean"):
        result = total(source) + md.where(own, x, 0)
        return (
            result if reduce == "sum" else (result // (count + own) if x.dtype.kind == "i" else result / (count + own))
        )
    # The last write wins, so the values are written in order.
    order = FUNCTIONS["argsort"](source.detach(), axis, reduce == "amin")
    best = md.scatter(x, axis, *(md.take_along_axis(one, order, axis) for one in (index, source))).detach()
    best = md.where(own, (md.maximum if reduce == "amax" else md.minimum)(best, x.detach()), best)
    if x.dtype.kind in "iub":
        return best
    # Ties share the gradient. Each term below is zero, and is there only to pass it on.
    ties, own = source == FUNCTIONS["gather"](best, axis, index), own & (x == best)
    passed = [md.where(tied & md.isfinite(one), one - one.detach(), 0) for tied, one in ((ties, source), (own, x))]
    return best + (total(passed[0]) + passed[1]) / md.clip(total(ties.astype(x.dtype)) + own, 1)


@listed
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = broadcast_tensors(x, mask)
    places = md.clip(md.cumsum(mask.flatten().astype("int64"), 0) - 1, 0).reshape(x.shape)
    return md.where(mask, source.flatten()[places], x) if source.size else x.clone()


@listed
def _rot90(x: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    flipped = [[], [dims[1]], dims, [dims[0]]][k % 4]
    x = md.flip(x, tuple(flipped)) if flipped else x.clone()
    return x.swapaxes(*dims) if k % 2 else x


FUNCTIONS["cummax"] = _running("cummax", lambda old, new: old > new)
FUNCTIONS["cummin"] = _running("cummin", lambda old, new: old < new)
