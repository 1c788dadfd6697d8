"""Matrix products and their gradients."""

import functools
import math
from typing import Any

from minidl.autograd.observing import composite
from minidl.backend.calls import Matmul
from minidl.backend.core import dtypes, layout, operators
from minidl.backend.core.array import Array, filled, from_host
from minidl.backend.core.compute import arranged
from minidl.backend.core.device import launch
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.tensors import elementwise
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.precision import as_factor, compute_dtype, uses_tf32
from minidl.tensors.tensor import Tensor


@composite
def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product `a @ b`, by NumPy's rules for vectors and for batches."""
    device = (a if isinstance(a, Tensor) else b).data.buffer.device
    a, b = (one if isinstance(one, Tensor) else Tensor(from_host(one, device)) for one in (a, b))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"`@` needs shapes (..., m, k) and (..., k, n) but got {a.shape} and {b.shape}.")
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    dtype = compute_dtype(dtypes.promote(a.dtype, b.dtype))
    batch = layout.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if not dtypes.is_float(dtype):
        total = elementwise.apply(operators.multiply, (a.unsqueeze(-1), b.unsqueeze(-3)), axis=(len(batch) + 1,))
        return total.squeeze(-2).astype(dtype)
    shape = (*batch, a.shape[-2], b.shape[-1])
    a, b = as_factor(a, dtype), as_factor(b, dtype)
    if b.ndim == 2:
        a = a if a.ndim == 2 else a.flatten(0, -2)
    else:
        a, b = (_batched(one, batch) for one in (a, b))
    # A transposed factor is turned back, so that its gradient comes out in the layout of the tensor behind it.
    flips = [one.element_strides[-2] == 1 and one.element_strides[-1] != 1 for one in (a, b)]
    a, b = (one.swapaxes(-1, -2) if flip else one for one, flip in zip((a, b), flips, strict=True))
    result = product(a, b, flips[0], flips[1])
    return result if result.shape == shape else result.reshape(shape)


def _batched(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """`x` with one batch axis: of size 1, or as long as the whole batch."""
    if math.prod(x.shape[:-2]) not in (1, math.prod(batch)):
        x = elementwise.broadcast_to(x, (*batch, *x.shape[-2:]))
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


@Operation
def product(
    a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, bias: Tensor | None = None, dtype: DType | None = None
) -> Array:
    """a @ b + bias for two matrices, or two batches of them, of one floating dtype; a flipped factor is transposed.

    `dtype` may ask for a float32 result of 16-bit factors that have no bias.
    """
    first = a._data
    result = _multiply(_factor(first, flip_a), _factor(b._data, flip_b), bias, first.dtype if dtype is None else dtype)
    return result if len(first.shape) == 3 else result.restride(result.shape[1:], result.element_strides[1:])


@product.gradient("a", "b")
def _(taped: Taped, grad: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, *rest: Any) -> Gradients:
    grad, needed = grad.astype(a.dtype), taped.needed
    for_a = for_b = None
    if needed[0]:
        for_a = product(b, grad, flip_b, True) if flip_a else product(grad, b, False, not flip_b)
    if needed[1]:
        for_b = product(grad, a, True, flip_a) if flip_b else product(a, grad, not flip_a, False)
    return [_unbatched(for_a, a), _unbatched(for_b, b), None, None, grad.sum(0) if needed[4] else None]


product.name = "matmul"


def _unbatched(grad: Tensor | None, factor: Tensor) -> Tensor | None:
    return grad if grad is None or grad.shape == factor.shape else grad.sum(0, keepdims=True)


def _factor(array: Array, flip: bool) -> Array:
    """`array` as (batch, rows, columns), with strides that BLAS takes."""
    found = _factor_layout(array.shape, array.element_strides, flip)
    return _factor(arranged(array), flip) if found is None else array.restride(*found)


@functools.lru_cache(maxsize=4096)
def _factor_layout(shape: Shape, strides: Shape, flip: bool) -> tuple[Shape, Shape] | None:
    """The shape and strides for `_factor`, or None if it takes a copy."""
    *batch, rows, columns = shape
    *between, row_step, column_step = strides
    by_rows = (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1)
    by_columns = (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1)
    if 0 not in shape and (not (by_rows or by_columns) or (between and between[0] < 0 and batch[0] > 1)):
        return None
    if by_rows:
        row_step, column_step = row_step if rows > 1 else columns, 1
    else:
        row_step, column_step = 1, column_step if columns > 1 else rows
    count, step = (batch[0], between[0]) if batch and batch[0] != 1 else (1, 0)
    if flip:
        return (count, columns, rows), (step, column_step, row_step)
    return (count, rows, columns), (step, row_step, column_step)


def _multiply(a: Array, b: Array, bias: Tensor | None, dtype: DType) -> Array:
    device = a.buffer.device
    inputs = [a, b] if bias is None else [a, b, arranged(bias.data)]
    for other in inputs:
        if other.buffer.device is not device:
            raise ValueError(f"matmul got tensors on {device} and on {other.buffer.device}. Move one with .to(device).")
    count = b.shape[0] if a.shape[0] == 1 else a.shape[0]
    shape = (count, a.shape[1], b.shape[2])
    if 0 in shape or a.shape[2] == 0:
        zeros = filled(device, shape, 0, dtype)
        return zeros if bias is None else zeros + bias.data
    if count > 1:
        inputs = [one.restride((count, *one.shape[1:]), one.element_strides) for one in inputs]
    result = device.empty(shape, dtype)
    launch(device, Matmul(tuple(inputs), (result,), tf32=uses_tf32(a.dtype)))
    return result
