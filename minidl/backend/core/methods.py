"""NumPy's methods, written once for arrays and tensors on top of views, formulas and reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn, Self

from minidl.backend.core import dtypes, layout, operators
from minidl.backend.core.compute import convert, identity, position
from minidl.backend.core.dtypes import DType, DTypeLike
from minidl.backend.core.layout import Axes, Shape
from minidl.backend.core.operators import Formula, Operators, isfinite, log, where
from minidl.backend.core.reductions import argmax_of, max_of, min_of, moments_of, reverse, softmax_of, sum_of
from minidl.backend.core.scalar import Scalar


def _float_like(value: Scalar, x: Scalar) -> Scalar:
    return value.astype(x.dtype) if dtypes.is_float(x.dtype) else value


def _logsumexp(x: Scalar) -> Scalar:
    top, total = softmax_of(x)
    return _float_like(where(isfinite(top), top + log(total), top), x)


def _std(x: Scalar, correction: Scalar) -> Scalar:
    variance = moments_of(x)[1] * correction
    return _float_like(where(variance == 0, 0, operators.sqrt(variance)), x)  # The slope at 0 is 0.


REDUCTIONS: dict[str, Formula] = {
    "sum": lambda x: sum_of(x),
    "mean": lambda x, count: sum_of(x) / count,
    "var": lambda x, correction: _float_like(moments_of(x)[1] * correction, x),
    "std": _std,
    "max": lambda x: max_of(x),
    "min": lambda x: min_of(x),
    "argmax": lambda x, place: argmax_of(x, place)[1].astype(dtypes.int64),
    "argmin": lambda x, place: argmax_of(reverse(x), place)[1].astype(dtypes.int64),
    "any": lambda x: max_of(x != 0),
    "all": lambda x: ~max_of(x == 0),
    "logsumexp": _logsumexp,
}
for _name, _formula in REDUCTIONS.items():
    _formula.__name__ = _name


def _in_place(formula: Formula) -> Any:
    def update(old: Scalar, other: Any) -> Scalar:
        new = formula(old, other)
        if old.dtype != new.dtype and (
            old.dtype == dtypes.bool_ or dtypes.is_float(new.dtype) > dtypes.is_float(old.dtype)
        ):
            raise TypeError(
                f"An in-place {formula.__name__} gives {new.dtype}, which {old.dtype} cannot hold. Use astype."
            )
        return new

    def method(self: Methods, other: Any) -> Any:
        self._assign(update, (self, operators.exponent(other) if formula is operators.power else other))
        return self

    update.__name__ = formula.__name__
    return method


class Methods(Operators):
    """A subclass says how to take a view, apply a formula, reduce and assign; the rest follows."""

    __slots__ = ()
    shape: Shape
    element_strides: Shape
    dtype: DType

    def _view(self, shape: Shape, strides: Shape, shift: int = 0) -> Self:
        raise NotImplementedError

    def _contiguous(self) -> Self:
        raise NotImplementedError

    def _reduce(self, name: str, axes: Shape, *extras: Any) -> Self:
        raise NotImplementedError

    def _assign(self, formula: Formula, operands: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def item(self) -> Any:
        """The only element, as a Python number."""
        raise NotImplementedError

    __iadd__, __isub__, __imul__ = map(_in_place, (operators.add, operators.subtract, operators.multiply))
    __itruediv__, __ifloordiv__ = map(_in_place, (operators.divide, operators.floor_divide))
    __imod__, __ipow__ = map(_in_place, (operators.remainder, operators.power))
    __iand__, __ior__, __ixor__ = map(_in_place, (operators.bitwise_and, operators.bitwise_or, operators.bitwise_xor))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def astype(self, dtype: DTypeLike) -> Self:
        """The values converted to `dtype`; no copy is made if they already have it."""
        dtype = dtypes.as_dtype(dtype)
        return self if dtype == self.dtype else self._apply(convert, (self, dtype))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d value has no length. Use .item() to read it.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"The truth of the shape {self.shape} is ambiguous. Use .any() or .all().")
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __getitem__(self, index: Any) -> Self:
        return self._view(*layout.sliced(self.shape, self.element_strides, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        Methods.__getitem__(self, index)._assign(identity, (value,))

    def reshape(self, *shape: Any) -> Self:
        """The elements in C order under a new shape, one size of which may be -1. A view where strides allow."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        new = layout.resolve_shape(self.shape, tuple(map(operator.index, sizes)))
        strides = layout.reshaped_strides(self.shape, self.element_strides, new)
        return self._contiguous()._view(new, layout.dense_strides(new)) if strides is None else self._view(new, strides)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Self:
        """The axes from `start_axis` to `end_axis` merged into one."""
        start, end = (layout.as_axis(axis, max(self.ndim, 1)) for axis in (start_axis, end_axis))
        if start > end:
            raise ValueError(f"flatten needs start_axis <= end_axis but got {start_axis} and {end_axis}.")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start : end + 1]), *self.shape[end + 1 :])

    def squeeze(self, axis: Axes = None) -> Self:
        """A view without the given axes of size 1, or without all of them."""
        axes = layout.as_axes(axis, self.ndim)
        if axis is not None and any(self.shape[one] != 1 for one in axes):
            raise ValueError(f"squeeze needs axes of size 1 but got axis {axis} of the shape {self.shape}.")
        return self._select([one for one, size in enumerate(self.shape) if size != 1 or one not in axes])

    def unsqueeze(self, axis: int) -> Self:
        """A view with a new axis of size 1 at `axis`."""
        axis = layout.as_axis(axis, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def permute(self, *axes: Any) -> Self:
        """A view with the axes in the given order."""
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [layout.as_axis(axis, self.ndim) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"permute needs each axis of the shape {self.shape} once but got {tuple(given)}.")
        return self._select(order)

    def swapaxes(self, first: int, second: int) -> Self:
        """A view with two axes exchanged."""
        order = list(range(self.ndim))
        first, second = layout.as_axis(first, self.ndim), layout.as_axis(second, self.ndim)
        order[first], order[second] = second, first
        return self._select(order)

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._select([*reversed(range(self.ndim))])

    def transpose(self, *axes: Any) -> NoReturn:
        """Raises, because NumPy and PyTorch disagree on what it means."""
        raise TypeError("transpose differs between NumPy and PyTorch. Use permute(*axes) or swapaxes(first, second).")

    def _select(self, axes: list[int]) -> Self:
        return self._view(tuple(map(self.shape.__getitem__, axes)), tuple(map(self.element_strides.__getitem__, axes)))

    def _reduced(self, name: str, axis: Axes, keepdims: bool, ddof: float = 0) -> Self:
        shape = self.shape
        axes = layout.as_axes(axis, len(shape))
        count = math.prod(map(shape.__getitem__, axes))
        extras: tuple[Any, ...] = ()
        if count == 0 and name in ("max", "min", "argmax", "argmin"):
            raise ValueError(f"{name} over axes {axes} of the shape {self.shape} has no elements to choose from.")
        if name == "mean":
            extras = (float(count),)
        elif name in ("var", "std"):
            extras = (count / (count - ddof) if count > ddof else math.nan,)
        elif name in ("argmax", "argmin"):
            extras = (position(self.shape, *axes) if axes else position(()),)
        result = self._reduce(name, axes, *extras)
        return result if keepdims else result._select([one for one in range(len(shape)) if one not in axes])

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The sum over `axis`: an axis, a tuple of them, or None for all. Bools and integers give int64."""
        return self._reduced("sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The mean over `axis`. Bools and integers give float32."""
        return self._reduced("mean", axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Self:
        """The variance over `axis`: the summed squared deviations divided by count - ddof."""
        return self._reduced("var", axis, keepdims, ddof)

    def std(self, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Self:
        """The square root of `var`."""
        return self._reduced("std", axis, keepdims, ddof)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The largest value over `axis`, or NaN if there is one. Ties share the gradient equally."""
        return self._reduced("max", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The smallest value over `axis`, or NaN if there is one. Ties share the gradient equally."""
        return self._reduced("min", axis, keepdims)

    def argmax(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The int64 index of the first largest value over `axis`."""
        return self._reduced("argmax", axis, keepdims)

    def argmin(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """The int64 index of the first smallest value over `axis`."""
        return self._reduced("argmin", axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """Whether any value over `axis` is not zero."""
        return self._reduced("any", axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """Whether every value over `axis` is not zero."""
        return self._reduced("all", axis, keepdims)

    def logsumexp(self, axis: Axes = None, keepdims: bool = False) -> Self:
        """log(sum(exp(x))) over `axis`, without overflow."""
        return self._reduced("logsumexp", axis, keepdims)
