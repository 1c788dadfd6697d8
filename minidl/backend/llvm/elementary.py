"""Elementary functions on vectors. Those of float32 are polynomials, and the others call the C library lane by lane.

The coefficients are minimax fits, lowest power first. Clamps are written so that a NaN passes through them.
"""

import math
from collections.abc import Callable, Sequence

from minidl.backend.core.dtypes import float32, float64, int32, int64
from minidl.backend.llvm.ir import Register, Variable, alike, intrinsic, least, most, multiply_add, where

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # Any exponent times the first is exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a whole number, in the lowest bits.
# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2.
_EXP = (0.5, 0.1666654286, 0.04166628164, 0.008366601735, 0.001394647859)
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


def _for_float32(formula: Callable[[Register], Register]) -> Callable[[Register], Register]:
    return lambda x: formula(x) if x.dtype == float32 else from_library(formula.__name__, x)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(total, x, coefficient)
    return total


def _exp_parts(x: Register) -> tuple[Register, Register]:
    """The integer n and the float e with exp(x) = 2^n (1 + e)."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, x))
    return shifted.bits_as(int32) - 0x4B400000, multiply_add(rest * rest, _polynomial(rest, _EXP), rest)


def _two_to(exponent: Register) -> Register:
    return ((exponent + 127) << 23).bits_as(float32)


@_for_float32
def exp(x: Register) -> Register:
    """In two steps of scaling, which reach the subnormal numbers and infinity."""
    vanishes = x < -104  # Underflowing to 0 would be slow on some processors.
    exponent, excess = _exp_parts(where(vanishes, 0, least(89, x)))
    half = exponent >> 1
    return where(vanishes, 0, (excess + 1) * _two_to(half) * _two_to(exponent - half))


def fast_exp(x: Register) -> Register:
    """0 in place of the subnormal numbers, as on the GPU."""
    if x.dtype != float32:
        return exp(x)
    vanishes = x < -86.5
    exponent, excess = _exp_parts(where(vanishes, 0, least(89, x)))
    return where(vanishes, 0, multiply_add(excess, 2, 2) * _two_to(exponent - 1))


@_for_float32
def expm1(x: Register) -> Register:
    """With half of the power of two, which cannot overflow."""
    exponent, excess = _exp_parts(most(-20, least(89, x)))
    scale = _two_to(exponent - 1)
    return where(abs(x) < 2**-25, x, multiply_add(scale, excess, scale - 0.5) * 2)


@_for_float32
def tanh(x: Register) -> Register:
    """From expm1(2 |x|), which loses nothing near 0."""
    exponent, excess = _exp_parts(least(10, abs(x)) * 2)
    scale = _two_to(exponent)
    rise = multiply_add(scale, excess, scale - 1)
    return intrinsic("copysign", rise / (rise + 2), x)


@_for_float32
def log(x: Register) -> Register:
    """x = 2^n (1 + f), with 1 + f as near to 1 as it can be."""
    tiny = x < 2.0**-126
    bits = where(tiny, x * 2.0**23, x).bits_as(int32)
    exponent = (bits - 0x3F3504F3) >> 23  # The bits of the root of 1/2.
    f = (bits - (exponent << 23)).bits_as(float32) - 1
    whole = where(tiny, exponent - 23, exponent).to(float32)
    small = multiply_add(f * f, _polynomial(f, (-0.5, *_LOG)), whole * _LN2_LOW)
    result = where(x < math.inf, multiply_add(whole, _LN2_HIGH, f + small), x)
    return where(x < 0, math.nan, where(x.equals(0), -math.inf, result))


@_for_float32
def log1p(x: Register) -> Register:
    """The logarithm of the rounded sum, corrected for that rounding."""
    total = x + 1
    correction = where((total > 0) & (total < 2**24), (x - (total - 1)) / total, 0)
    return where(x.equals(0), x, log(total) + correction)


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
    result = Variable((value.bits_as(int64) ^ sign).bits_as(float64).to(float32))
    huge = abs(x) > 2**24
    with x.function.when(huge.fold("or")):
        result.set(where(huge, from_library(name, x), result.get()))
    return result.get()


@_for_float32
def sin(x: Register) -> Register:
    """Keeps the sign of a zero."""
    return where(x.equals(0), x, _wave("sin", x, 0))


@_for_float32
def cos(x: Register) -> Register:
    """A sine that is a quarter turn ahead."""
    return _wave("cos", x, 0.5)
