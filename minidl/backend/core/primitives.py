"""The table of primitives. A row gives a NumPy function, C and ONNX spellings, a typing rule and derivatives."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import Formula, cos, exp, fast_exp, log, rsqrt, sigmoid, sign, sin, where


class Primitive(NamedTuple):
    """`tangents[i](d, y, *arguments)` is how much the result `y` moves when argument i moves by `d`."""

    numpy: Callable[..., Any]
    c: str
    onnx: str  # Of a, b and c. After a "|" stands the spelling for integers.
    typing: Literal["same", "number", "float", "bits", "compare", "test", "where", "int64"]
    tangents: tuple[Formula | None, ...] = ()
    cost: int = 1  # Roughly, in GPU instructions.


def _erf(x: Any) -> Any:
    from scipy.special import erf

    return erf(x)


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    # NumPy refuses negative integer exponents, which a kernel cannot. They truncate towards zero.
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, np.power(base, np.abs(exponent)))


def _philox(seed: Any, draw: Any, position: Any) -> Any:
    """The first two words of Philox4x32-10 (Salmon et al., 2011) for the counter (position, draw)."""
    low, shift = np.uint64(0xFFFFFFFF), np.uint64(32)
    key, draw, position = (np.asarray(word).astype(np.uint64) for word in (seed, draw, position))
    key0, key1 = key & low, key >> shift
    a, b, c, d = position & low, position >> shift, draw & low, draw >> shift
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> shift) ^ b ^ key0, second & low, (first >> shift) ^ d ^ key1, first & low
        key0, key1 = (key0 + np.uint64(0x9E3779B9)) & low, (key1 + np.uint64(0xBB67AE85)) & low
    return (a | (b << shift)).astype(np.int64)


def _if_larger(d: Any, mine: Any, other: Any) -> Any:
    return where(mine < other, 0, where(mine == other, d * 0.5, d))


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(np.add, "{0} + {1}", "Add(a, b)", "same", (lambda d, y, a, b: d, lambda d, y, a, b: d)),
    "subtract": Primitive(
        np.subtract, "{0} - {1}", "Sub(a, b)", "number", (lambda d, y, a, b: d, lambda d, y, a, b: -d)
    ),
    "multiply": Primitive(
        np.multiply, "{0} * {1}", "Mul(a, b)", "same", (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a)
    ),
    "divide": Primitive(
        np.divide, "{0} / {1}", "Div(a, b)", "float", (lambda d, y, a, b: d / b, lambda d, y, a, b: -d * (y / b)), 8
    ),
    "floor_divide": Primitive(
        np.floor_divide, "floor_divide({0}, {1})", "Floor(Div(a, b)) | Div(Sub(a, Mod(a, b)), b)", "number", (), 8
    ),
    "remainder": Primitive(
        np.remainder,
        "floor_remainder({0}, {1})",
        "Sub(a, Mul(Floor(Div(a, b)), b)) | Mod(a, b)",
        "number",
        (lambda d, y, a, b: d, lambda d, y, a, b: -d * (a // b)),
        8,
    ),
    "power": Primitive(
        _power,
        "power({0}, {1})",
        "Pow(a, b)",
        "number",
        (
            lambda d, y, a, b: where(b == 0, 0, d * b * a ** (b - 1)),
            lambda d, y, a, b: where((a == 0) & (b >= 0), 0, d * y * log(a)),
        ),
        60,
    ),
    "negative": Primitive(np.negative, "-{0}", "Neg(a)", "number", (lambda d, y, x: -d,)),
    "and": Primitive(np.bitwise_and, "{0} & {1}", "And(a, b) | BitwiseAnd(a, b)", "bits"),
    "or": Primitive(np.bitwise_or, "{0} | {1}", "Or(a, b) | BitwiseOr(a, b)", "bits"),
    "xor": Primitive(np.bitwise_xor, "{0} ^ {1}", "Xor(a, b) | BitwiseXor(a, b)", "bits"),
    "invert": Primitive(np.invert, "invert({0})", "Not(a) | BitwiseNot(a)", "bits"),
    "less": Primitive(np.less, "{0} < {1}", "Less(a, b)", "compare"),
    "less_equal": Primitive(np.less_equal, "{0} <= {1}", "LessOrEqual(a, b)", "compare"),
    "equal": Primitive(np.equal, "{0} == {1}", "Equal(a, b)", "compare"),
    "not_equal": Primitive(np.not_equal, "{0} != {1}", "Not(Equal(a, b))", "compare"),
    "isfinite": Primitive(np.isfinite, "is_finite({0})", "Equal(Sub(a, a), 0)", "test"),
    "where": Primitive(
        np.where,
        "{0} ? {1} : {2}",
        "Where(a, b, c)",
        "where",
        (None, lambda d, y, c, a, b: where(c, d, 0), lambda d, y, c, a, b: where(c, 0, d)),
    ),
    "maximum": Primitive(
        np.maximum,
        "maximum({0}, {1})",
        "Max(a, b)",
        "same",
        (lambda d, y, a, b: _if_larger(d, a, b), lambda d, y, a, b: _if_larger(d, b, a)),
    ),
    "minimum": Primitive(
        np.minimum,
        "minimum({0}, {1})",
        "Min(a, b)",
        "same",
        (lambda d, y, a, b: _if_larger(d, b, a), lambda d, y, a, b: _if_larger(d, a, b)),
    ),
    "relu": Primitive(
        lambda x: np.maximum(x, 0), "relu({0})", "Relu(a) | Max(a, 0)", "number", (lambda d, y, x: where(y <= 0, 0, d),)
    ),
    "abs": Primitive(np.abs, "absolute({0})", "Abs(a)", "same", (lambda d, y, x: d * sign(x),)),
    "sign": Primitive(np.sign, "sign({0})", "Sign(a)", "number", (), 3),
    "floor": Primitive(np.floor, "round_down({0})", "Floor(a) | a", "number"),
    "detached": Primitive(lambda x: x, "{0}", "a", "same", (), 0),
    "sqrt": Primitive(np.sqrt, "sqrt({0})", "Sqrt(a)", "float", (lambda d, y, x: d / (2 * y),), 8),
    "rsqrt": Primitive(
        lambda x: 1 / np.sqrt(x),
        "rsqrt({0})",
        "Reciprocal(Sqrt(a))",
        "float",
        (lambda d, y, x: -0.5 * d * y * y * y,),
        6,
    ),
    "exp": Primitive(np.exp, "exp({0})", "Exp(a)", "float", (lambda d, y, x: d * y,), 10),
    "fast_exp": Primitive(np.exp, "fast_exp({0})", "Exp(a)", "float", (lambda d, y, x: d * y,), 6),
    "expm1": Primitive(
        np.expm1, "expm1({0})", "Mul(Tanh(Mul(a, 0.5)), Add(Exp(a), 1))", "float", (lambda d, y, x: d * exp(x),), 20
    ),
    "log": Primitive(np.log, "log({0})", "Log(a)", "float", (lambda d, y, x: d / x,), 20),
    "log1p": Primitive(
        np.log1p,
        "log1p({0})",
        # Near 0, the second term takes back what rounding 1 + a added.
        "Sub(Log(Add(a, 1)), Where(Less(Abs(a), 0.5), Div(Sub(Sub(Add(a, 1), 1), a), Add(a, 1)), 0))",
        "float",
        (lambda d, y, x: d / (1 + x),),
        25,
    ),
    "sin": Primitive(np.sin, "sin({0})", "Sin(a)", "float", (lambda d, y, x: d * cos(x),), 30),
    "cos": Primitive(np.cos, "cos({0})", "Cos(a)", "float", (lambda d, y, x: -d * sin(x),), 30),
    "acos": Primitive(np.arccos, "acos({0})", "Acos(a)", "float", (lambda d, y, x: -d * rsqrt((1 - x) * (1 + x)),), 25),
    "erf": Primitive(
        _erf, "erf({0})", "Erf(a)", "float", (lambda d, y, x: d * (2 / math.sqrt(math.pi)) * exp(-x * x),), 25
    ),
    "normal_cdf": Primitive(
        lambda x: 0.5 + 0.5 * _erf(x * math.sqrt(0.5)),
        "normal_cdf({0})",
        "Mul(Add(Erf(Div(a, 1.4142135623730951)), 1), 0.5)",
        "float",
        (lambda d, y, x: d * (2 * math.pi) ** -0.5 * fast_exp(-0.5 * x * x),),
        14,
    ),
    "tanh": Primitive(np.tanh, "tanh({0})", "Tanh(a)", "float", (lambda d, y, x: d * (1 - y * y),), 20),
    "sigmoid": Primitive(
        lambda x: 1 / (1 + np.exp(-x)), "sigmoid({0})", "Sigmoid(a)", "float", (lambda d, y, x: d * y * (1 - y),), 8
    ),
    "softplus": Primitive(
        lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        "softplus({0})",
        "Softplus(a)",
        "float",
        (lambda d, y, x: d * sigmoid(x),),
        35,
    ),
    # Within two units in the last place. The GPU's exact ones take many times longer for zeros and subnormal numbers.
    "quick_divide": Primitive(np.divide, "quick_divide({0}, {1})", "Div(a, b)", "float", (), 4),
    "quick_sqrt": Primitive(np.sqrt, "quick_sqrt({0})", "Sqrt(a)", "float", (), 4),
    # Never fused with a following addition, so it gives the same bits in every kernel.
    "rounded_multiply": Primitive(np.multiply, "rounded_multiply({0}, {1})", "Mul(a, b)", "float"),
    "float_bits": Primitive(lambda x: np.asarray(x).view(np.int64), "__double_as_longlong({0})", "", "int64"),
    "philox": Primitive(_philox, "philox({0}, {1}, {2})", "", "int64", (), 45),
}


def cost_of(found: Iterable[Node]) -> int:
    """About how many instructions these nodes take."""
    return sum(PRIMITIVES[node.op].cost if node.op in PRIMITIVES else node.op != "constant" for node in found)
