"""Python's operators and the maths functions, spelled once for formula symbols, arrays and tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

Formula: TypeAlias = Callable[..., Any]


class Fixed(NamedTuple):
    """A number that a formula sees as a Python value, so that each value gets a kernel of its own."""

    value: float


class Operators:
    """Arithmetic for any class that can say how a formula applies to it."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `ndarray * tensor` call `__rmul__`.
    _priority: ClassVar[int]
    _apply_primitive: ClassVar[Formula]  # Makes a symbol. Set by scalar.py, whose symbols are built on this class.

    @classmethod
    def _apply(cls, formula: Formula, operands: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    # fmt: off
    def __add__(self, other: Any) -> Self: return add(self, other)
    def __radd__(self, other: Any) -> Self: return add(other, self)
    def __sub__(self, other: Any) -> Self: return subtract(self, other)
    def __rsub__(self, other: Any) -> Self: return subtract(other, self)
    def __mul__(self, other: Any) -> Self: return multiply(self, other)
    def __rmul__(self, other: Any) -> Self: return multiply(other, self)
    def __truediv__(self, other: Any) -> Self: return divide(self, other)
    def __rtruediv__(self, other: Any) -> Self: return divide(other, self)
    def __floordiv__(self, other: Any) -> Self: return floor_divide(self, other)
    def __rfloordiv__(self, other: Any) -> Self: return floor_divide(other, self)
    def __mod__(self, other: Any) -> Self: return remainder(self, other)
    def __rmod__(self, other: Any) -> Self: return remainder(other, self)
    def __pow__(self, other: Any) -> Self: return power(self, exponent(other))
    def __rpow__(self, other: Any) -> Self: return power(other, self)
    def __and__(self, other: Any) -> Self: return bitwise_and(self, other)
    def __rand__(self, other: Any) -> Self: return bitwise_and(other, self)
    def __or__(self, other: Any) -> Self: return bitwise_or(self, other)
    def __ror__(self, other: Any) -> Self: return bitwise_or(other, self)
    def __xor__(self, other: Any) -> Self: return bitwise_xor(self, other)
    def __rxor__(self, other: Any) -> Self: return bitwise_xor(other, self)
    def __lt__(self, other: Any) -> Self: return less(self, other)
    def __le__(self, other: Any) -> Self: return less_equal(self, other)
    def __gt__(self, other: Any) -> Self: return less(other, self)
    def __ge__(self, other: Any) -> Self: return less_equal(other, self)
    def __neg__(self) -> Self: return negative(self)
    def __pos__(self) -> Self: return self
    def __abs__(self) -> Self: return abs(self)
    def __invert__(self) -> Self: return invert(self)
    # fmt: on

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else equal(self, other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else not_equal(self, other)

    __hash__ = object.__hash__


def exponent(value: Any) -> Any:
    """`value`, fixed if it is one of the exponents that need no `pow`."""
    return Fixed(value) if type(value) in (int, float) and value in (-2, -1, -0.5, 0.5, 1, 2, 3, 4) else value


def dispatch(formula: Formula, operands: tuple[Any, ...]) -> Any:
    """Apply `formula` as the highest-ranking operand does: tensors before arrays before symbols and numbers."""
    leader, priority = None, 0
    for operand in operands:
        if isinstance(operand, Operators) and operand._priority > priority:
            leader, priority = operand, operand._priority
    return formula(*operands) if leader is None else leader._apply(formula, operands)


def lift(formula: Formula) -> Formula:
    """Make a formula on symbols callable on arrays and tensors too, as one kernel."""

    @functools.wraps(formula)
    def lifted(*operands: Any) -> Any:
        return dispatch(formula, operands)

    return lifted


def _primitive(name: str, doc: str = "") -> Formula:
    def formula(*operands: Any) -> Any:
        return Operators._apply_primitive(name, operands)

    formula.__name__, formula.__qualname__, formula.__doc__ = name, name, doc
    return lift(formula)


add, subtract, multiply, divide = map(_primitive, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, power, negative = map(_primitive, ("floor_divide", "remainder", "power", "negative"))
bitwise_and, bitwise_or, bitwise_xor, invert = map(_primitive, ("and", "or", "xor", "invert"))
less, less_equal, equal, not_equal = map(_primitive, ("less", "less_equal", "equal", "not_equal"))

where = _primitive("where", "where(condition, a, b): a where the condition holds, else b.")
maximum = _primitive("maximum", "maximum(a, b): the larger; NaN if either is. A tie splits the gradient.")
minimum = _primitive("minimum", "minimum(a, b): the smaller; NaN if either is. A tie splits the gradient.")
abs = _primitive("abs", "abs(x): the absolute value, with slope 0 at 0.")
sign = _primitive("sign", "sign(x): -1, 0 or 1.")
floor = _primitive("floor", "floor(x): the largest whole number not above x.")
isfinite = _primitive("isfinite", "isfinite(x): whether x is neither infinite nor NaN.")
sqrt = _primitive("sqrt", "sqrt(x): the square root.")
exp = _primitive("exp", "exp(x): e to the power x.")
expm1 = _primitive("expm1", "expm1(x): exp(x) - 1, accurate near 0.")
log = _primitive("log", "log(x): the natural logarithm.")
log1p = _primitive("log1p", "log1p(x): log(1 + x), accurate near 0.")
sin = _primitive("sin", "sin(x): the sine of x radians.")
cos = _primitive("cos", "cos(x): the cosine of x radians.")
acos = _primitive("acos", "acos(x): the angle in [0, pi] whose cosine is x.")
erf = _primitive("erf", "erf(x): the error function.")
normal_cdf = _primitive("normal_cdf", "The standard normal distribution function, to an absolute error of 3e-7.")
tanh = _primitive("tanh", "tanh(x): the hyperbolic tangent.")
sigmoid = _primitive("sigmoid", "sigmoid(x): 1 / (1 + exp(-x)).")
softplus = _primitive("softplus", "softplus(x): log(1 + exp(x)), without overflow.")

relu = _primitive("relu", "max(x, 0), whose slope is read from its result, so that its input need not be kept.")
rsqrt = _primitive("rsqrt", "1 / sqrt(x).")
fast_exp = _primitive(
    "fast_exp", "exp(x) for x <= 0, where the GPU's fast exponential has a negligible absolute error."
)
detached = _primitive("detached", "x, with derivative 0.")
float_bits = _primitive("float_bits", "The bits of a float64, as an int64.")
philox = _primitive("philox", "philox(seed, draw, position): 64 random bits, as an int64.")


def _clip(x: Any, low: Any, high: Any) -> Any:
    if low is not None:
        x = where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """x limited to [min, max]; either bound may be None. The slope is 1 on the bounds."""
    return dispatch(_clip, (x, min, max))
