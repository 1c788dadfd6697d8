"""The symbols that a formula is called on, and their typing rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.backend.core import dtypes, nodes
from minidl.backend.core.dtypes import DType, DTypeLike, bool_, float32, float64, int64, is_float, wide
from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import Fixed, Operators, rsqrt, sqrt
from minidl.backend.core.primitives import PRIMITIVES


class Scalar(Operators):
    """One element of an array, as a formula sees it: arithmetic on it builds the kernel.

    16-bit floats are computed in float32, and rounded only by `astype` and on the way out. A weak scalar stands for a
    Python number, which never widens what it meets.

    Attributes:
        dtype: The type in which the value would be stored.
    """

    __slots__ = ("_node", "_weak", "dtype")
    _priority = 0

    def __init__(self, node: Node, dtype: DType | None = None, weak: bool = False) -> None:
        self._node, self.dtype, self._weak = node, node.dtype if dtype is None else dtype, weak

    def astype(self, dtype: DTypeLike) -> Scalar:
        """This value converted to `dtype`."""
        dtype = dtypes.as_dtype(dtype)
        exact = self._node.op == "load" and self.dtype == dtype
        return Scalar(self._node if exact else nodes.cast(self._node, dtype), dtype)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A formula runs once, on symbols, so `if`, `and`, `or`, `max` and `min` cannot look at a value. "
            "Use md.where(condition, a, b), `&`, `|`, md.maximum and md.minimum."
        )

    def __float__(self) -> NoReturn:
        raise TypeError("A formula's symbols are not Python numbers. Use md.exp, md.sqrt, ... in place of math's.")

    def __repr__(self) -> str:
        return f"Scalar({self._node.op}, {self.dtype})"


class TableSymbol:
    """An operand that a formula indexes itself: `table[i, j]`. An index out of range reads 0."""

    def __init__(self, slot: int, dtype: DType) -> None:
        self._slot, self.dtype = slot, dtype

    def __getitem__(self, indices: Any) -> Scalar:
        return Scalar(nodes.node("load", index_nodes(indices), wide(self.dtype), self._slot), self.dtype)


class Write(NamedTuple):
    """A formula's result that is stored only `when` a condition holds, or `at` indices of a table.

    An index out of range stores nothing. With `flag`, many elements may store to one place and any one of them wins;
    such stores commute, so kernels that only raise the same flag may run in any order.
    """

    value: Any
    at: Any = ()
    when: Any = None
    flag: bool = False


class Traced:
    """Symbols as a formula again. Its operands are the slots that they load, which `sources` lists."""

    def __init__(self, name: str, results: Sequence[Scalar]) -> None:
        self.__name__, self.results = name, results
        self.sources = tuple(load.detail for load in nodes.loads(result._node for result in results))

    def __call__(self, *symbols: Scalar) -> tuple[Scalar, ...]:
        given = dict(zip(self.sources, symbols, strict=True))
        new = nodes.rewrite(
            [result._node for result in self.results],
            lambda old, _: nodes.cast(given[old.detail]._node, old.dtype) if old.is_load else None,
        )
        return tuple(Scalar(new[result._node], result.dtype, result._weak) for result in self.results)


def index_nodes(indices: Any) -> tuple[Node, ...]:
    """The nodes of one index or a tuple of them."""
    symbols = map(as_scalar, indices if isinstance(indices, tuple) else (indices,))
    return tuple(nodes.cast(index._node, dtypes.int32 if index.dtype == dtypes.int32 else int64) for index in symbols)


def argument(slot: int, dtype: DType, weak: bool = False) -> Scalar:
    """The symbol for operand number `slot`."""
    return Scalar(nodes.node("load", (), wide(dtype), slot), dtype, weak)


def as_scalar(value: Any) -> Scalar:
    """A symbol as it is, or a number as a weak constant."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Fixed):
        value = value.value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Operators):
        raise TypeError("A formula cannot use a tensor from outside it. Give a formula its tensors as arguments.")
    if not isinstance(value, bool | int | float):
        raise TypeError(
            f"Expected a tensor, a number or a formula's symbol but got {dtypes.kind_of(value)}. "
            "Convert arrays with md.tensor, and give a formula its tensors as arguments."
        )
    dtype = dtypes.of_number(value)
    return Scalar(nodes.constant(value, dtype), dtype, weak=dtype != bool_)


def apply_primitive(name: str, operands: Sequence[Any]) -> Any:
    """The symbol for a primitive's result; or, if every operand is a number, that number."""
    arguments = [as_scalar(operand) for operand in operands]
    primitive = PRIMITIVES[name]
    if len(arguments) != (count := len({digit for digit in "012" if "{" + digit + "}" in primitive.c})):
        raise TypeError(f"{name} takes {count} arguments but got {len(arguments)}.")
    leading: tuple[Node, ...] = ()
    if primitive.typing == "where":
        leading = (nodes.cast(arguments.pop(0)._node, bool_),)
    dtype, weak = _common_type(name, primitive.typing, arguments)
    if name == "power" and (product := _small_power(arguments[0], arguments[1], dtype, weak)) is not None:
        return product
    for number in arguments:
        if number._weak and number._node.op == "constant" and not is_float(number.dtype):
            dtypes.check_fits(number._node.detail, dtype)
    # NumPy compares in the array's own type, so that a float16 0.1 equals the number 0.1.
    rounded = primitive.typing == "compare"
    args = leading + tuple(nodes.cast(x._node, dtype if rounded and x._weak else wide(dtype)) for x in arguments)
    if primitive.typing in ("compare", "test", "int64"):
        dtype, weak = (int64 if primitive.typing == "int64" else bool_), False
    if any(arg.op != "constant" for arg in args):
        return Scalar(_simplified(name, args) or nodes.node(name, args, wide(dtype)), dtype, weak)
    with np.errstate(all="ignore"):
        number = primitive.numpy(*(arg.dtype.type(arg.detail) for arg in args)).item()
    if any(isinstance(operand, Scalar) for operand in operands):
        return Scalar(nodes.constant(number, wide(dtype)), dtype, weak)
    return number


Operators._apply_primitive = staticmethod(apply_primitive)


def _common_type(name: str, typing: str, arguments: Sequence[Scalar]) -> tuple[DType, bool]:
    dtype, weak = dtypes.result_type((x.dtype, x._weak) for x in arguments)
    if is_float(dtype):
        if typing == "bits":
            raise TypeError(f"The bitwise `{name}` needs bools or integers but got {dtype}. Compare first: (x > 0).")
        return dtype, weak
    if typing == "float":
        return (float64 if weak else float32), weak
    if typing == "compare" and any(x._weak and not _fits(x._node, dtype) for x in arguments):
        return int64, weak  # Otherwise a uint8 156 would equal -100.
    return (dtypes.int8 if typing == "number" and dtype == bool_ else dtype), weak


def _fits(value: Node, dtype: DType) -> bool:
    return value.op == "constant" and nodes.constant(value.detail, dtype).detail == value.detail


def _small_power(base: Scalar, exponent: Scalar, dtype: DType, weak: bool) -> Scalar | None:
    """base ** exponent by products and roots, where the exponent is a constant that allows it."""
    if exponent._node.op != "constant" or base._node.op == "constant":
        return None
    x, value = Scalar(nodes.cast(base._node, wide(dtype)), dtype, weak), exponent._node.detail
    if value in (1, 2, 3, 4):
        return {1: x, 2: x * x, 3: x * x * x, 4: (x * x) * (x * x)}[value]
    if is_float(dtype) and value in (-2, -1, -0.5, 0.5):
        return {-2: 1 / (x * x), -1: 1 / x, -0.5: rsqrt(x), 0.5: sqrt(x)}[value]
    return None


def _simplified(name: str, args: tuple[Node, ...]) -> Node | None:
    if name == "where" and args[0].op == "constant":
        return args[1] if args[0].detail else args[2]
    if name in ("multiply", "divide") and args[1].op == "constant" and args[1].detail == 1:
        return args[0]
    if name == "multiply" and args[0].op == "constant" and args[0].detail == 1:
        return args[1]
    return None
