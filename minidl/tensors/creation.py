"""New tensors: from host values, filled, counted or random."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minidl.autograd.observing import composite
from minidl.backend import cuda, devices
from minidl.backend.core import dtypes, layout, random, recording
from minidl.backend.core.array import Array, filled, from_host, to_numpy
from minidl.backend.core.compute import compute, convert, position
from minidl.backend.core.dtypes import DType, DTypeLike
from minidl.backend.core.operators import Formula
from minidl.backend.core.scalar import Scalar
from minidl.tensors.tensor import Tensor, require_tensor

ShapeLike: TypeAlias = int | Sequence[int]


def _leaf(array: Array, requires_grad: bool) -> Tensor:
    result = Tensor(array)
    result.requires_grad = requires_grad
    return result


@composite
def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False) -> Tensor:
    """A copy of a number, nested lists, an array or a tensor. A NumPy dtype is kept; Python floats become float32.

    >>> x = md.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 4.0]
    """
    if isinstance(data, Tensor | Array):
        source = Tensor(data) if isinstance(data, Array) else data.detach()
        array = source.to(device or source.device).data
        return _leaf(compute(convert, array, dtypes.as_dtype(array.dtype if dtype is None else dtype)), requires_grad)
    return _leaf(from_host(data, devices.resolve(device), dtype), requires_grad)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, on the CPU or a GPU.

    An array that shows one element in several places, as a broadcast one does, is copied.
    """
    recording.refuse("Sharing memory with another library", "Call from_dlpack outside, and pass the result in.")
    if isinstance(source, Tensor | Array):
        return source.detach() if isinstance(source, Tensor) else Tensor(source)
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"from_dlpack needs an array with __dlpack__ but got {type(source).__name__}. Use md.tensor.")
    on_host = source.__dlpack_device__()[0] in (1, 3)  # DLPack's codes for ordinary and for pinned host memory.
    array = devices.cpu.adopt(np.from_dlpack(source)) if on_host else cuda.from_dlpack(source)
    return Tensor(array.copy() if layout.may_repeat(array.shape, array.element_strides) else array)


@composite
def full(
    shape: ShapeLike,
    value: float,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor filled with `value`, whose type it has by default."""
    if isinstance(value, Tensor):
        found = dtypes.float32 if value.data.weak else value.dtype
        return _leaf(zeros(shape, found if dtype is None else dtype, device).copy_(value.detach()).data, requires_grad)
    chosen = to_numpy(value, dtype).dtype
    return _leaf(filled(devices.resolve(device), layout.as_shape(shape), value, chosen), requires_grad)


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(shape, 0.0, dtype, device, requires_grad)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(shape, 1.0, dtype, device, requires_grad)


@composite
def _full_like(x: Tensor, value: float, dtype: DTypeLike | None, device: str | None, requires_grad: bool) -> Tensor:
    require_tensor("ones_like" if value else "zeros_like", x)
    chosen, strides = (
        dtypes.as_dtype(x.dtype if dtype is None else dtype),
        layout.dense_strides(x.shape, x.element_strides),
    )
    return _leaf(filled(devices.resolve(device or x.device), x.shape, value, chosen, strides), requires_grad)


def zeros_like(
    x: Tensor, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return _full_like(x, 0, dtype, device, requires_grad)


def ones_like(
    x: Tensor, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return _full_like(x, 1, dtype, device, requires_grad)


def _count(place: Scalar, start: Scalar, step: Scalar, dtype: DType) -> Scalar:
    return (place.astype(dtypes.promote(start.dtype, step.dtype)) * step + start).astype(dtype)


@composite
def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    """The numbers from `start` up to but not including `stop`; with one argument, from 0. int64 or float32."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = map(int if all(isinstance(one, numbers.Integral) for one in bounds) else float, bounds)
    if step == 0:
        raise ValueError("arange needs a step other than 0.")
    chosen = dtypes.as_dtype(type(step) if dtype is None else dtype)
    places = position((max(math.ceil((stop - start) / step), 0),))
    return Tensor(compute(_count, places, start, step, chosen, device=devices.resolve(device)))


def _rand(dtype: DType, *stream: Scalar) -> Scalar:
    return random.uniform(stream, dtype).astype(dtype)


def _randn(dtype: DType, *stream: Scalar) -> Scalar:
    return random.normal(stream, dtype).astype(dtype)


def _randint(dtype: DType, low: Scalar, count: Scalar, *stream: Scalar) -> Scalar:
    return ((random.random_bits(stream) & (2**63 - 1)) % count + low).astype(dtype)


def _drawn(formula: Formula, shape: ShapeLike, dtype: DType, device: str | None, *settings: int) -> Array:
    if dtypes.is_float(dtype) == (formula is _randint):
        raise TypeError(f"{formula.__name__[1:]} cannot make {dtype} values. Convert its result with astype.")
    found = devices.resolve(device)
    return compute(formula, dtype, *settings, *random.draw(found, layout.as_shape(shape)), device=found)


@composite
def rand(
    shape: ShapeLike, dtype: DTypeLike = "float32", device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Uniform random values in [0, 1)."""
    return _leaf(_drawn(_rand, shape, dtypes.as_dtype(dtype), device), requires_grad)


@composite
def randn(
    shape: ShapeLike, dtype: DTypeLike = "float32", device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Standard normal random values."""
    return _leaf(_drawn(_randn, shape, dtypes.as_dtype(dtype), device), requires_grad)


def rand_like(
    x: Tensor, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """`rand` with the shape, dtype and device of `x`."""
    require_tensor("rand_like", x)
    return rand(x.shape, x.dtype if dtype is None else dtype, device or x.device, requires_grad)


def randn_like(
    x: Tensor, dtype: DTypeLike | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """`randn` with the shape, dtype and device of `x`."""
    require_tensor("randn_like", x)
    return randn(x.shape, x.dtype if dtype is None else dtype, device or x.device, requires_grad)


@composite
def randint(low: int, high: int, shape: ShapeLike, dtype: DTypeLike = "int64", device: str | None = None) -> Tensor:
    """Uniform random integers in [low, high)."""
    if not 0 < high - low < 2**63:
        raise ValueError(f"randint needs low < high, less than 2**63 apart, but got {low} and {high}.")
    dtype = dtypes.as_dtype(dtype)
    for extreme in (low, high - 1):
        dtypes.check_fits(extreme, dtype)
    return Tensor(_drawn(_randint, shape, dtype, device, int(low), int(high - low)))
