"""Elementary functions on vectors. Most are polynomials, and the others call the C library lane by lane.

The coefficients, lowest power first, are minimax fits for float32 and Taylor's for float64.
Clamps are written so that a NaN passes through them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minidl.backend.core.dtypes import DType, float32, float64, int32, int64
from minidl.backend.llvm.ir import Register, Variable, alike, intrinsic, least, most, multiply_add, where


class _Format(NamedTuple):
    """What exp and log need to know of a type of float."""

    integer: DType  # Of the same size.
    fraction: int  # Its bits.
    bias: int
    ln2: tuple[float, float]  # In two parts. Any exponent times the first is exact.
    limits: tuple[float, float]  # Beyond these, exp is 0 or infinite.
    exp: Sequence[float]  # (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.


_EXP32 = (0.5, 0.1666654286, 0.04166628164, 0.008366601735, 0.001394647859)
_EXP64 = [1 / math.factorial(power) for power in range(2, 14)]
_FORMATS = {
    float32: _Format(int32, 23, 127, (0.693359375, math.log(2) - 0.693359375), (-104, 89), _EXP32),
    float64: _Format(int64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), (-746, 710), _EXP64),
}
# (ln(1 + f) - f + f^2 / 2) / f^3 for 1 + f between the roots of 1/2 and 2.
_LOG = (0.3333331673, -0.2500081043, 0.2000228608, -0.1662455314, 0.1418119611, -0.1312876763, 0.128816224, -0.07859546)
# erf(x) / x - 1 in x^2 up to 1, and ln(erfc(1 + t)) up to 3.
_ERF = (0.1283791659, -0.3761262714, 0.1128360018, -0.02685444459, 0.00518953534, -0.0008020841283, 7.889119542e-05)
_ERFC = (-1.849605563, -2.638962837, -0.8431671389, -0.04130412166, 0.009567054439, -0.001602846259, 0.0001331621311)
# sin(r) / r in r^2 for |r| <= pi / 2.
_SIN = (1, -0.1666666663, 0.008333331319, -0.000198408934, 2.752657869e-06, -2.390847813e-08)


def from_library(name: str, *arguments: Register) -> Register:
    """The C library's function of this name."""
    first, *_ = vectors = alike(*arguments)  # type: ignore[arg-type]
    function, dtype, symbol = first.function, first.dtype, f"@{name}{'f' * (first.dtype == float32)}"
    if first.lanes == 1:
        return function.call(symbol, *vectors, returns=dtype)
    places = [function.stack(dtype, first.lanes) for _ in vectors]
    for place, vector in zip(places, vectors):
        place.store(vector)
    with function.loop(0, first.lanes) as lane:
        places[0][lane] = function.call(symbol, *(place[lane] for place in places), returns=dtype)
    return places[0].load(first.lanes)


def _unless(rare: Register, value: Register, name: str, *arguments: Register) -> Register:
    """`value`, but in the `rare` lanes the library's function."""
    result = Variable(value)
    with value.function.when(rare.fold("or")):
        result.set(where(rare, from_library(name, *arguments), value))
    return result.get()


def _for_float32(formula: Callable[[Register], Register]) -> Callable[[Register], Register]:
    return lambda x: formula(x) if x.dtype == float32 else from_library(formula.__name__, x)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(total, x, coefficient)
    return total


def _bits(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype).view(_FORMATS[dtype].integer))


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """The integer n and the float e with exp(x) = 2^n (1 + e)."""
    own = _FORMATS[x.dtype]
    rounder = 1.5 * 2**own.fraction  # Adding it leaves a whole number, in the lowest bits.
    shifted = multiply_add(x, 1 / math.log(2), rounder)
    whole = shifted - rounder
    rest = multiply_add(whole, -own.ln2[1], multiply_add(whole, -own.ln2[0], x))
    excess = multiply_add(rest * rest, _polynomial(rest, own.exp), rest)
    return shifted.bits_as(own.integer) - _bits(rounder, x.dtype), excess


def _two_to(exponent: Register) -> Register:
    dtype = float32 if exponent.dtype == int32 else float64
    return ((exponent + _FORMATS[dtype].bias) << _FORMATS[dtype].fraction).bits_as(dtype)


def exp(x: Register) -> Register:
    """In two steps of scaling, which reach the subnormal numbers and infinity."""
    low, high = _FORMATS[x.dtype].limits
    vanishes = x < low  # Underflowing to 0 would be slow on some processors.
    exponent, excess = _exp_parts(where(vanishes, 0, least(high, x)))
    half = exponent >> 1
    return where(vanishes, 0, (excess + 1) * _two_to(half) * _two_to(exponent - half))


def fast_exp(x: Register) -> Register:
    """0 in place of the subnormal numbers, as on the GPU."""
    if x.dtype != float32:
        return exp(x)
    vanishes = x < -86.5
    exponent, excess = _exp_parts(where(vanishes, 0, least(89, x)))
    return where(vanishes, 0, multiply_add(excess, 2, 2) * _two_to(exponent - 1))


def expm1(x: Register) -> Register:
    """With half of the power of two, which cannot overflow."""
    own = _FORMATS[x.dtype]
    exponent, excess = _exp_parts(most(-own.fraction, least(own.limits[1], x)))
    scale = _two_to(exponent - 1)
    return where(abs(x) < 2 ** -(own.fraction + 2), x, multiply_add(scale, excess, scale - 0.5) * 2)


def tanh(x: Register) -> Register:
    """From expm1(2 |x|), which loses nothing near 0."""
    exponent, excess = _exp_parts(least(2.5 * x.dtype.itemsize, abs(x)) * 2)  # From there on it rounds to 1.
    scale = _two_to(exponent)
    rise = multiply_add(scale, excess, scale - 1)
    return intrinsic("copysign", rise / (rise + 2), x)


def log(x: Register) -> Register:
    """x = 2^n (1 + f), with 1 + f as near to 1 as it can be."""
    own = _FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - own.bias)
    bits = where(tiny, x * 2.0**own.fraction, x).bits_as(own.integer)
    exponent = (bits - _bits(0.5**0.5, x.dtype)) >> own.fraction
    f = (bits - (exponent << own.fraction)).bits_as(x.dtype) - 1
    whole = where(tiny, exponent - own.fraction, exponent).to(int32).to(x.dtype)
    if x.dtype == float32:
        small = multiply_add(f * f, _polynomial(f, (-0.5, *_LOG)), whole * own.ln2[1])
    else:  # ln(1 + f) = 2 artanh(s), and 2 s = f - f s.
        s = f / (f + 2)
        series = s * s * _polynomial(s * s, [2 / odd for odd in range(3, 23, 2)])
        small = multiply_add(s, series - f, whole * own.ln2[1])
    result = where(x < math.inf, multiply_add(whole, own.ln2[0], f + small), x)
    return where(x < 0, math.nan, where(x.equals(0), -math.inf, result))


def log1p(x: Register) -> Register:
    """The logarithm of the rounded sum, corrected for that rounding."""
    total, whole = x + 1, 2 ** (_FORMATS[x.dtype].fraction + 1)
    correction = where((total > 0) & (total < whole), (x - (total - 1)) / total, 0)
    return where(x.equals(0), x, log(total) + correction)


def power(base: Register, exponent: Register) -> Register:
    """exp(exponent * log(base)) in float64 is exact enough for float32. The library settles signs and odd cases."""
    if base.dtype != float32:
        return from_library("pow", base, exponent)
    base, exponent = alike(base, exponent)
    value = exp(log(base.to(float64)) * exponent.to(float64)).to(float32)
    return _unless(value.differs(value) | (base.bits_as(int32) < 0), value, "pow", base, exponent)


def fmod(a: Register, b: Register) -> Register:
    """In float64, the remainder of two float32 is exact while their quotient is small."""
    if a.dtype != float32:
        return from_library("fmod", a, b)
    a, b = alike(a, b)
    whole = intrinsic("trunc", a.to(float64) / b.to(float64))
    value = intrinsic("copysign", (a.to(float64) - whole * b.to(float64)).to(float32), a)
    return _unless(value.differs(value) | (abs(whole) >= 2**24), value, "fmod", a, b)


@_for_float32
def erf(x: Register) -> Register:
    """A series up to 1, and beyond that from the complement, which is 0 in float32 from 4 on."""
    size = least(4, abs(x))
    exponent, excess = _exp_parts(_polynomial(size - 1, _ERFC))
    far = multiply_add(-1 - excess, _two_to(exponent), 1)
    return intrinsic("copysign", where(size < 1, multiply_add(size, _polynomial(size * size, _ERF), size), far), x)


def _wave(name: str, x: Register, phase: float) -> Register:
    """sin(x + phase * pi), in float64, which keeps the distance to the nearest zero exact enough."""
    wide = x.to(float64)
    turns = intrinsic("rint", multiply_add(wide, 1 / math.pi, phase))
    rest = multiply_add(turns - phase, -1.2246467991473532e-16, multiply_add(turns - phase, -math.pi, wide))
    value = rest * _polynomial(rest * rest, _SIN)
    sign = (turns + 1.5 * 2**52).bits_as(int64) << 63
    return _unless(abs(x) > 2**24, (value.bits_as(int64) ^ sign).bits_as(float64).to(float32), name, x)


@_for_float32
def sin(x: Register) -> Register:
    """Keeps the sign of a zero."""
    return where(x.equals(0), x, _wave("sin", x, 0))


@_for_float32
def cos(x: Register) -> Register:
    """A sine that is a quarter turn ahead."""
    return _wave("cos", x, 0.5)
