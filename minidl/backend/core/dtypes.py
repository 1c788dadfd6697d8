"""The element types, and how they combine."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type | DType

bool_: DType = np.dtype(np.bool_)
uint8: DType = np.dtype(np.uint8)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
ALL = {dtype.name: dtype for dtype in (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)}
_RANGES = {one: range(np.iinfo(one).min, np.iinfo(one).max + 1) for one in ALL.values() if one.kind in "iu"}
_CANONICAL: dict[Any, DType] = {**ALL, **{dtype: dtype for dtype in ALL.values()}, float: float32}


def as_dtype(dtype: DTypeLike) -> DType:
    """The supported dtype that a name, a Python type or a NumPy type stands for."""
    if dtype in _CANONICAL:
        return _CANONICAL[dtype]
    try:
        return ALL[np.dtype(dtype).name]
    except (TypeError, KeyError):
        fix = "A shape is one tuple: zeros((2, 3))" if isinstance(dtype, int) else f"Convert to one of {', '.join(ALL)}"
        raise TypeError(f"minidl has no dtype {dtype!s}. {fix}.") from None


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is one of the four floating types."""
    return dtype in FLOATS


def wide(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done: float32 for the 16-bit floats, else `dtype` itself."""
    return float32 if dtype in HALVES else dtype


def promote(first: DType, second: DType) -> DType:
    """The result type of two arrays. Unlike in NumPy, an integer never widens a float."""
    if first == second:
        return first
    if is_float(first) != is_float(second):
        return first if is_float(first) else second
    if is_float(first):
        return float64 if float64 in (first, second) else float32
    return as_dtype(np.promote_types(first, second))


def result_type(operands: Iterable[tuple[DType, bool]]) -> tuple[DType, bool]:
    """The (dtype, weak) of a result, from those of its operands. A weak operand is a Python number: it adapts."""
    found: dict[bool, DType] = {}
    for dtype, weak in operands:
        found[weak] = promote(found.get(weak, dtype), dtype)
    if len(found) == 1:
        ((weak, dtype),) = found.items()
        return dtype, weak
    firm, number = found[False], found[True]
    if is_float(number) and not is_float(firm):
        return float32, False
    return (number if firm == bool_ else firm), False


def of_number(number: object) -> DType:
    """The dtype that holds a Python number exactly."""
    return bool_ if isinstance(number, bool) else int64 if isinstance(number, int) else float64


def counts_to(dtype: DType) -> int:
    """The largest whole number up to which `dtype` holds every one."""
    if is_float(dtype):
        return 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
    return 1 if dtype == bool_ else _RANGES[dtype][-1]


def check_fits(number: int, dtype: DType) -> None:
    """Raise, as NumPy does, if a Python integer would wrap round in the integer type `dtype`."""
    if dtype in _RANGES and int(number) not in _RANGES[dtype]:
        raise OverflowError(f"The integer {number} does not fit in {dtype}. Convert to a wider dtype with astype.")


def index_dtype(count: int) -> DType:
    """The narrower of int32 and int64 that can count to `count`."""
    return int32 if count < 2**31 else int64


def kind_of(value: object) -> str:
    """What messages call a value's type. Another library's tensor is told from minidl's."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    foreign = package != "minidl" and kind.__name__ in ("Tensor", "Parameter", "Array")
    return f"a {package}.{kind.__name__}" if foreign else kind.__name__
