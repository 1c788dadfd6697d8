"""Elementwise functions that are formulas of the primitives. They also take symbols, so a formula can call them."""

import math
from typing import Any

import ml_dtypes

from minidl.backend.core import dtypes, operators
from minidl.backend.core.operators import acos, cos, detached, dispatch, floor, isfinite, maximum, sign, sin, where
from minidl.backend.core.scalar import Scalar, as_scalar
from minidl.tensors.elementwise import elementwise
from minidl.tensors.tensor import Tensor, require_tensor


@elementwise
def isnan(x: Scalar) -> Scalar:
    """Whether x is NaN."""
    return x != x


@elementwise
def isinf(x: Scalar) -> Scalar:
    """Whether x is infinite."""
    return ~isfinite(x) & (x == x)


@elementwise
def nan_to_num(x: Scalar, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Scalar:
    """x with numbers in place of NaN and the infinities, which by default become the dtype's extremes."""
    if not dtypes.is_float(x.dtype):
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    bound = where(x > 0, largest if posinf is None else posinf, -largest if neginf is None else neginf)
    return where(isfinite(x), x, where(x != x, nan, bound))


@elementwise
def rsqrt(x: Scalar) -> Scalar:
    """1 / sqrt(x)."""
    return operators.rsqrt(x)


@elementwise
def ceil(x: Scalar) -> Scalar:
    """The smallest whole number not below x."""
    return -floor(-x)


def _round(x: Scalar, scale: Scalar | None) -> Scalar:
    if scale is not None:
        return (_round(x * scale, None) / scale).astype(x.dtype)
    below = floor(x)
    return where((x - below > 0.5) | ((x - below == 0.5) & (below % 2 == 1)), below + 1, below)


def round(x: Any, decimals: int = 0) -> Any:
    """x rounded to `decimals` places. A half goes to the even neighbour."""
    return dispatch(_round, (x, 10.0**decimals if decimals else None))


@elementwise
def atan2(y: Scalar, x: Scalar) -> Scalar:
    """The angle in [-pi, pi] of the point (x, y)."""
    y, x = as_scalar(y), as_scalar(x)
    below = (y < 0) | (1 / y < 0)  # The second test tells -0.0 from 0.0.
    size = detached(maximum(abs(x), abs(y)))
    x = where(size == 0, sign(1 / detached(x)), where(isinf(x), sign(x), x / size))
    y = where(size == 0, 0, where(isinf(y), sign(y), y / size))
    rough = detached(where(below, -1, 1) * acos(operators.clip(x * operators.rsqrt(x * x + y * y), -1, 1)))
    # acos loses half its digits near 0 and pi. The tangent of what is left restores them, and carries the gradient.
    return rough + (y * cos(rough) - x * sin(rough)) / (x * cos(rough) + y * sin(rough))


def _masked_fill(x: Scalar, mask: Scalar, value: Any) -> Scalar:
    return where(mask, as_scalar(value).astype(x.dtype), x)


def masked_fill(x: Tensor, mask: Tensor, value: float | Tensor) -> Tensor:
    """x with `value` wherever the boolean `mask`, which broadcasts, is true."""
    require_tensor("masked_fill", mask)
    if mask.dtype not in (dtypes.bool_, dtypes.uint8):
        raise TypeError(f"masked_fill needs a boolean mask but got {mask.dtype}. Compare first: mask != 0.")
    if isinstance(value, float) and not (dtypes.is_float(x.dtype) or math.isfinite(value)):
        raise ValueError(f"masked_fill cannot put {value} into {x.dtype}. Convert the tensor to a float dtype.")
    return dispatch(_masked_fill, (x, mask, value))


@elementwise
def isclose(a: Scalar, b: Scalar, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Scalar:
    """Whether |a - b| <= atol + rtol * |b|. Equal infinities are close, and with `equal_nan` so are two NaNs."""
    near = (a == b) | (isfinite(a) & isfinite(b) & (abs(a * 1.0 - b) <= atol + rtol * abs(b)))
    return near | ((a != a) & (b != b)) if equal_nan else near


def allclose(a: Tensor, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere. Waits for the device."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())
