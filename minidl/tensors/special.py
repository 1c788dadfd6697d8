"""Elementwise formulas that are too rare for a name in `md`. `minidl.torch` offers them."""

import math
from typing import Any

from minidl.backend.core import dtypes, operators
from minidl.backend.core.operators import cos, detached, exp, expm1, floor, log, log1p, maximum, sign, sin, sqrt, where
from minidl.backend.core.scalar import Scalar
from minidl.tensors.maths import atan2, ceil


def _erfinv(x: Scalar) -> Scalar:
    wide = x.astype(dtypes.float64)
    # Winitzki's approximation is right to three digits, and each of Newton's steps doubles them.
    rest = log((1 - wide) * (1 + wide))
    middle = 2 / (math.pi * 0.147) + rest / 2
    y = sign(wide) * sqrt(abs(sqrt(middle * middle - rest / 0.147) - middle))
    for _ in range(4):
        y = detached(y)
        y = y + (wide - operators.erf(y)) * exp(y * y) * (math.sqrt(math.pi) / 2)
    return where(abs(x) == 1, wide * math.inf, y).astype(x.dtype)


def _trunc(x: Any) -> Any:
    return where(x < 0, ceil(x), floor(x))


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    return where(a < 0, -(-a % abs(b)), a % abs(b))


def _asinh(x: Scalar) -> Scalar:
    size = where(x < 0, -x, x)
    return where(x < 0, -1, 1) * log1p(size + size * (size / (1 + sqrt(1 + size * size))))


def _logit(x: Scalar, eps: Any = None) -> Scalar:
    x = x if eps is None else operators.clip(x, eps, 1 - eps)
    return log(x / (1 - x))


FORMULAS: dict[str, Any] = {
    "tan": lambda x: sin(x) / cos(x),
    "atan": lambda x: atan2(x, 1.0),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (1 + x))),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "asinh": _asinh,
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "erfinv": _erfinv,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: (log(x.astype(dtypes.float64)) / math.log(2)).astype((x / 1).dtype),
    "log10": lambda x: (log(x.astype(dtypes.float64)) / math.log(10)).astype((x / 1).dtype),
    "logit": _logit,
    "logaddexp": lambda a, b: where(a == b, (a + b) / 2 + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b)))),
    "xlogy": lambda a, b: where((a == 0) & (b == b), 0, a * log(b)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "fmod": _fmod,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "sinc": lambda x: where(x == 0, 1, sin(math.pi * x) / where(x == 0, 1, math.pi * x)),
    "copysign": lambda a, b: where((b < 0) | (1 / b < 0), -abs(a), abs(a)),
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
}
for _name, _formula in FORMULAS.items():
    _formula.__name__ = _formula.__qualname__ = _name
