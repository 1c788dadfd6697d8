"""Writing and adding at indices, counting, and drawing at random. Repeated indices are summed in a fixed order."""

from typing import Any

import numpy as np

from minidl.backend.core import dtypes, layout, status
from minidl.backend.core.compute import compute, widened
from minidl.backend.core.operators import clip, isfinite, log, where
from minidl.backend.core.scalar import Scalar, Write
from minidl.tensors.creation import arange, ones_like, rand, tensor, zeros
from minidl.tensors.elementwise import apply
from minidl.tensors.indexing import add_at, take_along_axis
from minidl.tensors.sorting import cumsum, topk
from minidl.tensors.tensor import Tensor, require_tensor


def _along(name: str, x: Tensor, axis: int, index: Tensor, source: Any) -> tuple[tuple[Tensor, ...], Any]:
    """An index for each axis of `x`, and the part of `source` that goes there."""
    require_tensor(name, x)
    require_tensor(name, index)
    axis = layout.as_axis(axis, x.ndim)
    room = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    supply = source.shape if isinstance(source, Tensor) and source.ndim else index.shape
    if not index.ndim == x.ndim == len(supply) or any(one > min(most) for one, *most in zip(index.shape, room, supply)):
        raise ValueError(
            f"{name} needs an index that fits in the source {supply}, and but for axis {axis} in {x.shape}, "
            f"but got {index.shape}."
        )
    places = [arange(size, device=x.device) for size in index.shape]
    places = [place[(..., *[None] * (x.ndim - 1 - one))] for one, place in enumerate(places)]
    places[axis] = index
    return tuple(places), source if supply == index.shape else source[tuple(map(slice, index.shape))]


def scatter(x: Tensor, axis: int, index: Tensor, source: Tensor | float) -> Tensor:
    """A copy of `x` with `source` written at `index` along `axis`; for axis 0, result[index[i, j], j] = source[i, j].

    Of several values for one element, the last is kept.
    """
    places, values = _along("scatter", x, axis, index, source)
    result = x.clone()
    result[places] = values
    return result


def scatter_add(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    """As `scatter`, but every value is added to its element."""
    require_tensor("scatter_add", source)
    return add_at(x, *_along("scatter_add", x, axis, index, source))


def index_add(x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """A copy of `x` with `alpha` times slice i of `source` added to its slice `index[i]` along `axis`."""
    for one in (x, index, source):
        require_tensor("index_add", one)
    axis = layout.as_axis(axis, x.ndim)
    wanted = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    if index.ndim > 1 or source.shape != wanted:
        raise ValueError(f"index_add needs a vector and a source {wanted} but got {index.shape} and {source.shape}.")
    return add_at(x.swapaxes(0, axis), (index.flatten(),), source.swapaxes(0, axis) * alpha).swapaxes(0, axis)


def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs in a vector of integers, or the sum of its `weights`. Reads the host."""
    require_tensor("bincount", x)
    if x.ndim != 1 or x.dtype.kind not in "iu" or (x.size and x.min() < 0):
        raise ValueError(f"bincount needs a vector of integers, none negative, but got {x.dtype} of shape {x.shape}.")
    weights = ones_like(x, "int64") if weights is None else weights
    return index_add(zeros(max(int(x.max()) + 1 if x.size else 0, minlength), weights.dtype, x.device), 0, x, weights)


def nonzero(x: Tensor) -> Tensor:
    """The indices of the elements that are not zero, one element a row. Their number is read on the host."""
    require_tensor("nonzero", x)
    return tensor(np.argwhere((x != 0).numpy()), "int64", x.device)


def unique(x: Tensor, return_inverse: bool = False, return_counts: bool = False, axis: int | None = None) -> Any:
    """The distinct values, or slices along `axis`, in order. They are found on the host, and have no gradient.

    On request a tuple also holds each element's place among them, and how often each occurs.
    """
    require_tensor("unique", x)
    host = x.numpy().astype(dtypes.wide(x.dtype))
    values, inverse, counts = np.unique(host, False, True, True, axis, equal_nan=False)
    extras = [inverse.reshape(x.shape if axis is None else -1)] * return_inverse + [counts] * return_counts
    distinct = tensor(values, x.dtype, x.device)
    return (distinct, *(tensor(one, "int64", x.device) for one in extras)) if extras else distinct


def searchsorted(ordered: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """Where `values` go in a sorted vector, or in their row of `ordered`: before equal ones, or with `right` after."""
    require_tensor("searchsorted", ordered)
    require_tensor("searchsorted", values)
    if not ordered.ndim or (ordered.ndim > 1 and ordered.shape[:-1] != values.shape[:-1]):
        raise ValueError(f"searchsorted needs a vector, or a row for each of {values.shape}, but got {ordered.shape}.")
    size = ordered.shape[-1]
    count = zeros(values.shape, "int64", values.device)
    for bit in reversed(range(size.bit_length())):
        tried = clip(count + 2**bit, None, size)
        found = ordered[tried - 1] if ordered.ndim == 1 else take_along_axis(ordered, tried - 1)
        count = where(found > values if right else found >= values, count, tried)
    return count


def _report(bad: Scalar, value: Scalar, code: Scalar) -> Write:
    return status.report(bad, value, code)


def refuse_where(bad: Tensor, values: Tensor, message: str) -> None:
    """Have the device raise ValueError if `bad` holds anywhere. One of those `values` takes the place of "{value}"."""
    code = status.fault_code(ValueError, message)
    compute(_report, bad.data, values.data, code, out=[bad.data.buffer.device.status.fault])


def bernoulli(p: Tensor) -> Tensor:
    """1 with the probability `p`, and else 0, in the dtype of `p`."""
    require_tensor("bernoulli", p)
    refuse_where(~((p >= 0) & (p <= 1)), p, "bernoulli needs probabilities in [0, 1] but got {value}.")
    return (rand(p.shape, device=p.device) < p).astype(p.dtype)


def multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """`num_samples` int64 indices for each row of `weights`, drawn with probabilities in proportion to them."""
    require_tensor("multinomial", weights)
    if weights.ndim not in (1, 2) or num_samples < 1 or (num_samples > weights.shape[-1] and not replacement):
        raise ValueError(f"multinomial cannot draw {num_samples} samples from weights of shape {weights.shape}.")
    weights = apply(widened, (weights.detach(),))
    refuse_where(~isfinite(weights) | (weights < 0), weights, "multinomial needs finite weights >= 0 but got {value}.")
    count, least = (weights > 0).sum(-1), 1 if replacement else num_samples
    refuse_where(count < least, count, f"multinomial needs {least} positive weights in a row but got {{value}}.")
    if not replacement:
        # Each index waits an exponential time, at its weight as the rate, and the first to arrive are drawn.
        speeds = where(weights > 0, weights / -log(rand(weights.shape, device=weights.device)), -1)
        return topk(speeds, num_samples)[1] if num_samples > 1 else speeds.argmax(-1, True)
    totals = cumsum(weights.astype("float64"), -1)
    fractions = rand((*weights.shape[:-1], num_samples), "float64", weights.device)
    return searchsorted(totals, totals[..., -1:] * fractions, right=True)
