"""What the operations on images share: checked settings for each axis, and operands that a formula indexes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from minidl.autograd.observing import composite
from minidl.backend.core.compute import Position, Table
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import View
from minidl.functional.inputs import require_floating
from minidl.tensors.tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]
Layer: TypeAlias = Callable[..., Tensor]
Result = TypeVar("Result")

AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


def per_axis(name: str, setting: str, value: Any, rank: int, least: int = 1) -> Shape:
    """A whole number for each of `rank` axes, from one for all or from a sequence."""
    if type(value) is int and value >= least:
        return (value,) * rank
    try:
        sizes = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    except TypeError:
        raise TypeError(f"{name} needs whole numbers as {setting} but got {value!r}.") from None
    if len(sizes) not in (1, rank) or min(sizes) < least:
        count = "one number" if rank == 1 else f"one number, or one for each of {rank} axes"
        raise ValueError(f"{name} needs {setting} >= {least}, as {count}, but got {value!r}.")
    return sizes * (rank // len(sizes))


def require_image(name: str, x: Any, rank: int) -> None:
    """Raise unless `x` is a floating image with `rank` spatial axes, or a batch of them."""
    require_floating(name, x)
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank:]:
        raise ValueError(
            f"{name} needs inputs of shape (N, C, {AXES[rank]}) or (C, {AXES[rank]}), with at least one pixel, "
            f"but got {x.shape}. Add or remove axes with reshape."
        )


def named(function: Callable[..., Result], name: str) -> Callable[..., Result]:
    """A function that was made for one rank, as an operation under its public name."""
    function.__name__ = function.__qualname__ = name
    return composite(function)


def table(array: View, indexed: int, spare: int) -> Table:
    """`array` with its last `indexed` axes left to the formula, in a kernel that has `spare` axes in their place."""
    shape, strides = array.shape, array.element_strides
    shape, strides = (
        shape[:-indexed] + (1,) * spare + shape[-indexed:],
        strides[:-indexed] + (0,) * spare + strides[-indexed:],
    )
    return Table(array.restride(shape, strides), indexed)


def coordinate(size: int, after: int, step: int = 1) -> Position:
    """`step` times the coordinate along an axis of `size` that has `after` axes behind it."""
    return Position((size,) + (1,) * after, (step,) + (0,) * after)
