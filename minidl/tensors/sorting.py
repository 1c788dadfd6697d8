"""Sorting, the largest elements, running sums and products, and random permutations."""

import operator

from minidl.autograd.observing import composite
from minidl.backend import devices
from minidl.backend.core import dtypes, layout, random
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, convert
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.operators import float_bits, where
from minidl.backend.core.scalar import Scalar
from minidl.tensors.indexing import along_axis
from minidl.tensors.joining import concatenate
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.selection import running_sums, stable_order
from minidl.tensors.tensor import Tensor, require_tensor, with_headroom

_LAST = 2**63 - 1


def _sort_key(x: Scalar, descending: bool, nan_first: bool) -> Scalar:
    """An int64 that sorts as `x` should."""
    if not dtypes.is_float(x.dtype):
        return ~x.astype(dtypes.int64) if descending else x.astype(dtypes.int64)
    bits = float_bits(x.astype(dtypes.float64))
    key = where(bits < 0, -(bits & _LAST), bits)  # From sign and magnitude to two's complement, so -0.0 equals 0.0.
    return where(x != x, -_LAST if nan_first else _LAST, -key if descending else key)


def _along(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    require_tensor(name, x)
    return (x.flatten(), 0) if axis is None else (x, layout.as_axis(axis, x.ndim))


def _order(x: Tensor, axis: int, descending: bool, nan_first: bool = False, wanted: int | None = None) -> Array:
    rows = x.data.swapaxes(axis, -1)
    keys = compute(_sort_key, rows, bool(descending), nan_first, like=layout.dense_strides(rows.shape))
    return stable_order(keys, wanted).swapaxes(axis, -1)


@composite
def argsort(x: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The int64 indices that sort `x` along `axis`; None flattens first. Ties keep their order, and NaN comes last."""
    return Tensor(_order(*_along("argsort", x, axis), descending))


@composite
def sort(x: Tensor, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The values of `x` in order along `axis`; None flattens first. NaN comes last."""
    x, axis = _along("sort", x, axis)
    return along_axis(x, _order(x, axis, descending), axis, unique=True)


@composite
def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest, or smallest, values along `axis` and their int64 indices, best first.

    Among equal values the first wins. NaN counts as larger than any number.
    """
    x, axis = _along("topk", x, axis)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk needs k from 0 to {x.shape[axis]} along axis {axis} of {x.shape} but got {k}.")
    indices = _order(x, axis, largest, nan_first=bool(largest), wanted=operator.index(k)).copy()
    return along_axis(x, indices, axis, unique=True), Tensor(indices)


@composite
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """The running sums along `axis`; None flattens first. Bools and integers give int64."""
    return _scan(*_along("cumsum", with_headroom(x), axis))


@composite
def cumprod(x: Tensor, axis: int | None = None) -> Tensor:
    """The running products along `axis`; None flattens first. Bools and integers give int64."""
    x, axis = _along("cumprod", x, axis)
    dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.int64
    rows = x.swapaxes(0, axis).astype(dtypes.wide(dtype)).clone()
    # Each round doubles how far back the products reach. No gradient then divides, so all are right beside a zero.
    for power in range(max(len(rows) - 1, 0).bit_length()):
        rows = concatenate([rows[: 2**power], rows[2**power :] * rows[: -(2**power)]])
    return rows.swapaxes(0, axis).astype(dtype)


@Operation
def _scan(x: Tensor, axis: int) -> Array:
    values, dtype = x.data, x.dtype if dtypes.is_float(x.dtype) else dtypes.int64
    if values.dtype != dtypes.wide(dtype):
        values = compute(convert, values, dtypes.wide(dtype), like=layout.dense_strides(x.shape))
    return running_sums(values, axis).astype(dtype)


@_scan.gradient()
def _(taped: Taped, grad: Tensor, x: Like, axis: int) -> Gradients:
    backwards = (slice(None),) * axis + (slice(None, None, -1),)
    return [_scan(grad[backwards], axis)[backwards]]


def _random_key(*stream: Scalar) -> Scalar:
    return random.random_bits(stream)


@composite
def randperm(n: int, dtype: DTypeLike = "int64", device: str | None = None) -> Tensor:
    """The integers from 0 to n - 1 in a random order."""
    found, shape, dtype = devices.resolve(device), layout.as_shape((n,)), dtypes.as_dtype(dtype)
    if n > dtypes.counts_to(dtype) + 1:
        raise ValueError(f"randperm({n}) has values that {dtype} cannot hold. Use int64.")
    return Tensor(stable_order(compute(_random_key, *random.draw(found, shape), device=found)).astype(dtype))
