"""Each primitive as instructions, and the 16-bit floats and bools as they lie in memory."""

import math
import operator
from collections.abc import Callable

import numpy as np

from minidl.backend.codegen.loops import UINT32, UINT64
from minidl.backend.core.dtypes import DType, bfloat16, bool_, float16, float32, int64, uint8
from minidl.backend.llvm import elementary
from minidl.backend.llvm.elementary import exp, from_library, log1p
from minidl.backend.llvm.ir import Register, Variable, alike, intrinsic, least, most, where

_UINT16 = np.dtype("uint16")


def stored_as(dtype: DType) -> DType:
    """The type that loads and stores move."""
    return {bool_: uint8, float16: _UINT16, bfloat16: _UINT16}.get(dtype, dtype)


def unpacked(stored: Register, dtype: DType) -> Register:
    """What was loaded from an array of `dtype`, in the type of its arithmetic."""
    if dtype == bfloat16:
        return (stored.to(UINT32) << 16).bits_as(float32)
    return stored.bits_as(float16).to(float32) if dtype == float16 else stored.to(dtype)


def packed(value: Register, dtype: DType) -> Register:
    """What to store in an array of `dtype`. Rounding is to the nearest, and to even."""
    if dtype == bfloat16:
        bits = value.to(float32).bits_as(UINT32)
        return where(value.differs(value), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(_UINT16)
    if dtype == float16:
        return value.to(float32).to(float16).bits_as(_UINT16)
    return value.to(dtype).to(stored_as(dtype))


def cast(value: Register, dtype: DType) -> Register:
    """`value` converted to `dtype`, or only rounded if that is a 16-bit float."""
    return unpacked(packed(value, dtype), dtype) if dtype in (float16, bfloat16) else value.to(dtype)


def maximum(first: Register, second: Register) -> Register:
    """NaN if either is."""
    if second.number is not None and second.number == second.number:
        return most(second, first)  # One instruction.
    return where((first > second) | first.differs(first), first, second)


def _minimum(first: Register, second: Register) -> Register:
    if second.number is not None and second.number == second.number:
        return least(second, first)
    return where((first < second) | first.differs(first), first, second)


def _divide(a: Register, b: Register) -> tuple[Register, Register]:
    """The quotient and the remainder, with Python's signs. An integer divided by 0 gives 0 for both."""
    if a.dtype.kind == "f":
        rest = elementary.fmod(a, b)
        quotient = where(b.equals(0), a / b, intrinsic("rint", (a - rest) / b))
    elif b.number is not None and b.number > 0 and b.number & (b.number - 1) == 0:
        return a >> (b.number.bit_length() - 1), a & (b.number - 1)
    else:
        traps = b.equals(0) | (b.equals(-1) if a.dtype.kind == "i" else 0)
        divisor = where(traps, 1, b)
        quotient, rest = where(traps, a * b, a // divisor), a % divisor
    under = rest.differs(0) & ((rest < 0) ^ (b < 0))
    return where(under, quotient - 1, quotient), where(under, rest + b, rest)


def _power(base: Register, exponent: Register) -> Register:
    if base.dtype.kind == "f":
        return elementary.power(base, exponent) if exponent.number != 2 else base * base
    base, exponent = alike(base, exponent)
    one = base.function.constant(1, base.dtype, base.lanes)
    result, square, left = Variable(one), Variable(base), Variable(abs(exponent.to(int64)).to(UINT64))
    with base.function.repeat() as until:
        until(~left.get().differs(0).fold("or"))
        result.set(result.get() * where((left.get() & 1).differs(0), square.get(), 1))
        square.set(square.get() * square.get())
        left.set(left.get() >> 1)
    return where((exponent < 0) & abs(base).differs(1), 0, result.get())


def _philox(*words: Register) -> Register:
    """Each 32-bit word lies in a 64-bit lane, where one instruction gives its whole product."""
    low = 0xFFFFFFFF
    key, draw, position = (word.to(UINT64) for word in words)
    key0, key1, a, b, c, d = key, key >> 32, position, position >> 32, draw, draw >> 32
    for _ in range(10):
        first, second = (a & low) * 0xD2511F53, (c & low) * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ key0, second, (first >> 32) ^ d ^ key1, first
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return (a & low | b << 32).to(int64)


# No product is fused with a sum, so a value has the same bits in every kernel that computes it, and in NumPy.
OPERATIONS: dict[str, Callable[..., Register]] = {
    "add": lambda a, b: a | b if a.dtype == bool_ else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "rounded_multiply": operator.mul,
    "divide": operator.truediv,
    "quick_divide": operator.truediv,
    "quotient": operator.floordiv,
    "modulo": operator.mod,
    "floor_divide": lambda a, b: _divide(a, b)[0],
    "remainder": lambda a, b: _divide(a, b)[1],
    "power": _power,
    "negative": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Register.equals,
    "not_equal": Register.differs,
    "isfinite": lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x.equals(x),
    "where": where,
    "maximum": maximum,
    "minimum": _minimum,
    "relu": lambda x: most(0, x),
    "abs": abs,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "floor": lambda x: intrinsic("floor", x) if x.dtype.kind == "f" else x,
    "detached": lambda x: x,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "quick_sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "normal_cdf": lambda x: 0.5 + 0.5 * elementary.erf(x * 0.5**0.5),
    **{name: getattr(elementary, name) for name in "exp fast_exp expm1 log log1p sin cos erf tanh".split()},  # noqa: SIM905
    "acos": lambda x: from_library("acos", x),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": lambda x: most(0, x) + log1p(exp(-abs(x))),
    "float_bits": lambda x: x.bits_as(int64),
    "philox": _philox,
}
