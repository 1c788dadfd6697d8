"""Grids and triangles, and a tensor's elements turned round, repeated or taken apart."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.core import layout
from minidl.backend.core.compute import position
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Axes
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar
from minidl.tensors.creation import arange
from minidl.tensors.elementwise import apply, broadcast_to
from minidl.tensors.joining import concatenate, split
from minidl.tensors.tensor import Tensor, require_tensor


def eye(n: int, m: int | None = None, dtype: DTypeLike = "float32", device: str | None = None) -> Tensor:
    """The (n, m) matrix with ones on its diagonal; square by default."""
    rows, columns = (arange(size, device=device) for size in layout.as_shape((n, n if m is None else m)))
    return (rows.unsqueeze(1) == columns).astype(dtype)


def linspace(start: float, end: float, steps: int, dtype: DTypeLike = "float32", device: str | None = None) -> Tensor:
    """`steps` evenly spaced numbers, from `start` to `end` inclusive."""
    places = arange(layout.as_shape(steps)[0], dtype="float64", device=device)
    last = max(steps - 1, 1)
    return where(places == last, end, start + places * ((end - start) / last)).astype(dtype)


def meshgrid(*vectors: Tensor, indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector repeated along the others' axes. With `indexing="xy"` the first two axes are exchanged."""
    if indexing not in ("ij", "xy") or any(vector.ndim > 1 for vector in vectors):
        shapes = [vector.shape for vector in vectors]
        raise ValueError(f'meshgrid needs vectors and the indexing "ij" or "xy" but got {shapes} and {indexing!r}.')
    shape = [vector.size for vector in vectors]
    grids = [broadcast_to(one.reshape(-1, *[1] * (len(shape) - 1 - axis)), shape) for axis, one in enumerate(vectors)]
    return tuple(grid.swapaxes(0, 1) if indexing == "xy" and grid.ndim > 1 else grid for grid in grids)


def _triangle(x: Scalar, row: Scalar, column: Scalar, diagonal: Scalar, upper: bool) -> Scalar:
    return where(column - row >= diagonal if upper else column - row <= diagonal, x, 0).astype(x.dtype)


def _half(name: str, x: Tensor, diagonal: int) -> Tensor:
    require_tensor(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} needs a matrix, or a batch of them, but got the shape {x.shape}.")
    return apply(_triangle, (x, position(x.shape, -2), position(x.shape, -1), diagonal, name == "triu"))


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """Matrices with zeros above a diagonal: the main one, or one `diagonal` places higher."""
    return _half("tril", x, diagonal)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """Matrices with zeros below a diagonal: the main one, or one `diagonal` places higher."""
    return _half("triu", x, diagonal)


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """A copy of `x`, reversed along `axis`: an axis, a tuple of them, or None for all."""
    require_tensor("flip", x)
    axes = layout.as_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if one in axes else 1) for one in range(x.ndim))].clone()


def roll(x: Tensor, shifts: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x` moved on by `shifts` along each `axis`, wrapping round. None rolls the flattened elements."""
    require_tensor("roll", x)
    if axis is None:
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    amounts, axes = np.atleast_1d(shifts).tolist(), np.atleast_1d(axis).tolist()
    if len(amounts) != len(axes):
        raise ValueError(f"roll needs one shift for each axis but got {shifts} for {axis}.")
    for amount, one in zip(amounts, axes):
        x = concatenate(split(x, [-amount % max(x.shape[layout.as_axis(one, x.ndim)], 1)], one)[::-1], one)
    return x


def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    """Copies of all of `x` side by side, `counts[i]` of them along axis i. Further counts add leading axes."""
    require_tensor("repeat", x)
    if not isinstance(counts, Sequence) or len(counts) < x.ndim:
        raise ValueError(
            f"repeat needs a count for each axis of {x.shape} but got {counts}. "
            "To repeat each element, as NumPy's does, use repeat_interleave."
        )
    pairs = list(zip(layout.as_shape(counts), (1,) * (len(counts) - x.ndim) + x.shape))
    spaced = x.reshape([one for _, size in pairs for one in (1, size)])
    copies = broadcast_to(spaced, [one for pair in pairs for one in pair])
    return copies.reshape([count * size for count, size in pairs])


def repeat_interleave(x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element repeated along `axis`; None flattens first. A tensor of counts is read on the host."""
    require_tensor("repeat_interleave", x)
    x, axis = (x.flatten(), 0) if axis is None else (x, layout.as_axis(axis, x.ndim))
    if not isinstance(repeats, numbers.Integral):
        return x[(slice(None),) * axis + (np.repeat(np.arange(x.shape[axis]), np.asarray(repeats)),)]
    copies = broadcast_to(x.unsqueeze(axis + 1), (*x.shape[: axis + 1], int(repeats), *x.shape[axis + 1 :]))
    return copies.flatten(axis, axis + 1)


def chunk(x: Tensor, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views along `axis`, of equal size but for a smaller last one."""
    require_tensor("chunk", x)
    if chunks < 1:
        raise ValueError(f"chunk needs at least 1 chunk but got {chunks}.")
    size = x.shape[layout.as_axis(axis, x.ndim)]
    step = -(-size // chunks)
    return tuple(split(x, range(step, size, step) if size else chunks, axis))


def unbind(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each index along `axis`, without that axis."""
    require_tensor("unbind", x)
    axis = layout.as_axis(axis, x.ndim)
    return tuple(x[(slice(None),) * axis + (index,)] for index in range(x.shape[axis]))
