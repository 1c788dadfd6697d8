"""Joining tensors along an axis, and cutting one into pieces."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Sequence

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, layout
from minidl.backend.core.array import Array
from minidl.backend.core.compute import describe, identity
from minidl.backend.core.device import launch
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor, require_tensor


def _listed(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{name} needs at least one tensor but got none.")
    for part in parts:
        require_tensor(name, part)
        if part.device != parts[0].device:
            raise ValueError(
                f"{name} got tensors on {parts[0].device} and on {part.device}. Move one with .to(device)."
            )
    return parts


def _cuts(axis: int, bounds: Iterable[int | None]) -> list[tuple[slice, ...]]:
    return [(slice(None),) * axis + (slice(start, stop),) for start, stop in itertools.pairwise(bounds)]


@composite
def concatenate(tensors: Iterable[Tensor], axis: int | None = 0) -> Tensor:
    """The tensors joined along an existing `axis`; None flattens them first."""
    parts = _listed("concatenate", tensors)
    if axis is None:
        parts, axis = [part.flatten() for part in parts], 0
    first, axis = parts[0], layout.as_axis(axis, parts[0].ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if (part.ndim, part.shape[:axis], part.shape[axis + 1 :]) != (first.ndim, before, after):
            raise ValueError(
                f"concatenate needs shapes that differ only along axis {axis} but got {first.shape} and {part.shape}."
            )
    return _join(axis, *parts)


@Operation
def _join(axis: int, *parts: Tensor) -> Array:
    first = parts[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    bounds = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    shape, dtype = (*before, bounds[-1], *after), functools.reduce(dtypes.promote, (part.dtype for part in parts))
    # The result is laid out as its largest part, so channels-last images stay so.
    largest = max(parts, key=lambda part: part.size)
    like = layout.broadcast_strides(largest.shape, largest.element_strides, largest.ndim)
    device, cuts = first.data.buffer.device, _cuts(axis, bounds)
    result = device.empty(shape, dtype, layout.dense_strides(shape, like))
    copies = [describe(identity, (part.data,), out=[result[cut]])[1] for part, cut in zip(parts, cuts) if part.size]
    if copies:
        launch(device, *copies)
    return result


@_join.gradient()
def _(taped: Taped, grad: Tensor, axis: int, *parts: Like) -> Gradients:
    cuts = _cuts(axis, itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    pieces = zip(cuts, parts, taped.needed[1:], strict=True)
    return [None, *(grad[cut].astype(part.dtype) if need else None for cut, part, need in pieces)]


@composite
def stack(tensors: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new `axis`."""
    parts = _listed("stack", tensors)
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(f"stack needs tensors of one shape but got {parts[0].shape} and {part.shape}.")
    return concatenate([part.unsqueeze(axis) for part in parts], axis)


@composite
def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Views of `x` along `axis`, as in NumPy: a number of equal pieces, or the pieces between the given indices."""
    require_tensor("split", x)
    axis = layout.as_axis(axis, x.ndim)
    if isinstance(indices_or_sections, int | numbers.Integral):
        count, size = int(indices_or_sections), x.shape[axis]
        if count <= 0 or size % count:
            raise ValueError(
                f"split cannot cut axis {axis} of {x.shape} into {count} equal pieces. List the indices to cut at."
            )
        indices_or_sections = [size // count * number for number in range(1, count)]
    return [x[cut] for cut in _cuts(axis, [0, *indices_or_sections, None])]
