"""Indexing with integer arrays and boolean masks, by NumPy's rules."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, layout
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import position
from minidl.backend.core.device import Device
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar, as_scalar
from minidl.tensors import elementwise, selection
from minidl.tensors.tensor import ARRAY_INDICES, Tensor, is_tracked, require_tensor


class _Parsed(NamedTuple):
    """An index taken apart. `arrays` index the leading axes of `view`, and their axes go to `place` in the result."""

    view: Tensor
    arrays: list[Any]
    place: int


def _as_index(item: Any, device: Device, masks: bool = True) -> Any:
    """An integer or boolean array: on `device` if it already is, else a NumPy one."""
    array = item.data if isinstance(item, Tensor) else item
    if not isinstance(array, Array) or array.buffer.device is not device:
        array = np.asarray(array)
        if array.size == 0 and not hasattr(item, "dtype"):
            array = array.astype(np.int64)
    if array.dtype.kind not in ("iub" if masks else "iu"):
        raise IndexError(f"Indices must be integers but these are {array.dtype}. Convert them with astype('int64').")
    return array


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype == dtypes.bool_


def _parse(x: Tensor, index: Any) -> _Parsed:
    given = index if isinstance(index, tuple) else (index,)
    items = [_as_index(item, x.data.buffer.device) if isinstance(item, ARRAY_INDICES) else item for item in given]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items)
    if used > x.ndim:
        raise IndexError(f"An index into {used} axes has too many entries for the shape {x.shape}.")
    basic: list[Any] = []
    arrays: list[Any] = []
    axes: list[int] = []  # Those of the sliced tensor that `arrays` index.
    together: dict[int, int] = {}  # NumPy counts plain integers among the arrays when it places their axes.
    axis = 0
    for number, item in enumerate(items):
        if not (item is None or item is Ellipsis or isinstance(item, slice)):
            together[number] = axis
        if isinstance(item, Array | np.ndarray):
            count = item.ndim if _is_mask(item) else 1
            arrays.append(item if count else item.reshape(1))
            added: list[Any] = [slice(None)] * count or [None]
            basic += added
            axes += range(axis, axis + len(added))
            axis += len(added)
        else:
            basic.append(item)
            axis += x.ndim - used if item is Ellipsis else number not in together
    view = x[tuple(basic)]
    view = view.permute(*axes, *(one for one in range(view.ndim) if one not in axes))
    first = 0
    for array in arrays:
        if _is_mask(array) and array.shape != (found := view.shape[first : first + array.ndim]):
            raise IndexError(f"A mask of shape {array.shape} does not match the axes {found} that it indexes.")
        first += array.ndim if _is_mask(array) else 1
    adjacent = max(together) - min(together) < len(together)
    return _Parsed(view, arrays, together[min(together)] if adjacent else 0)


def _select(x: Tensor, arrays: list[Any], wraps: bool = True) -> selection.Selection:
    """The selection that `arrays` make along the leading axes of `x`. Indices out of range raise."""
    device = x.data.buffer.device
    indices: list[Any] = []
    for array in arrays:
        indices += np.asarray(array).nonzero() if _is_mask(array) else [array]
    try:
        shape = layout.broadcast_shapes(*(index.shape for index in indices))
    except ValueError as error:
        raise IndexError(f"Index arrays must broadcast together. {error}") from None
    unchecked = any(isinstance(index, Array) for index in indices)
    for axis, (index, size) in enumerate(zip(indices, x.shape)):
        if isinstance(index, np.ndarray):
            for extreme in (int(index.min()), int(index.max())) if 0 not in shape else ():
                if not (-size if wraps else 0) <= extreme < size:
                    raise IndexError(selection.out_of_range(size, wraps).format(value=extreme))
            indices[axis] = from_host(index, device, dtypes.int64)
    unique = len(arrays) == 1 and _is_mask(arrays[0])
    chosen = selection.Selection(x.shape[: len(indices)], tuple(indices), shape, wraps, unique)
    if unchecked:
        selection.check(chosen, device)
    return chosen


def _order(ndim: int, count: int, place: int) -> list[int]:
    """The permutation that moves `count` leading axes to `place`."""
    return [*range(count, count + place), *range(count), *range(count + place, ndim)]


def read(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, as a new tensor, for an index that holds an array."""
    view, arrays, place = _parse(x, index)
    chosen = _select(view, arrays)
    result = selection.gather(view, chosen)
    return result.permute(_order(result.ndim, len(chosen.shape), place)) if place else result


def _masked(old: Scalar, mask: Scalar, value: Any) -> Scalar:
    return where(mask, as_scalar(value).astype(old.dtype), old)


def write(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value` for an index that holds an array. Of several values for one element, the last is kept."""
    view, arrays, place = _parse(x, index)
    device = x.data.buffer.device
    if not isinstance(value, Tensor | bool | int | float):
        value = Tensor(value if isinstance(value, Array) else from_host(value, device, x.dtype))
    single = not isinstance(value, Tensor) or value.size == 1
    if single and len(arrays) == 1 and _is_mask(mask := arrays[0]):
        mask = mask.reshape(mask.shape + (1,) * (view.ndim - mask.ndim))
        view._assign(_masked, (view, mask, value.reshape(()) if isinstance(value, Tensor) else value))
        return
    chosen = _select(view, arrays)
    rest = view.shape[len(chosen.sizes) :]
    if isinstance(value, Tensor):
        value = _aligned(value, chosen.shape + rest, _order(len(chosen.shape + rest), len(chosen.shape), place))
    if not is_tracked(view, value):
        varies = isinstance(value, Tensor) and not chosen.unique and set(value.shape[: len(chosen.shape)]) - {1}
        wins = selection.winners(chosen, device, len(rest)) if varies else None
        selection.store(view.data, chosen, value.data if isinstance(value, Tensor) else value, wins)
    elif isinstance(value, Tensor):
        value = elementwise.broadcast_to(value, chosen.shape + rest).astype(x.dtype)
        view.copy_(selection.replaced(view, chosen, value, selection.winners(chosen, device, len(rest))))
    else:
        view.copy_(selection.replaced(view, chosen, value))


@composite
def add_at(x: Tensor, indices: tuple[Any, ...], values: Tensor) -> Tensor:
    """A copy of `x` with `values` added at `indices`, an array for each leading axis. Repeated indices add up."""
    chosen = _select(x, [_as_index(index, x.data.buffer.device) for index in indices])
    shape, dtype = chosen.shape + x.shape[len(chosen.sizes) :], x.dtype if dtypes.is_float(x.dtype) else dtypes.int64
    values = values if values.shape == shape else elementwise.broadcast_to(values, shape)
    return (x + selection.scatter_add(values.astype(dtype), chosen)).astype(x.dtype)


def _aligned(value: Tensor, shape: layout.Shape, order: list[int]) -> Tensor:
    """`value`, which is meant for `shape` permuted by `order`, with its axes as in `shape`."""
    wanted, padded = tuple(shape[axis] for axis in order), (1,) * len(shape) + value.shape
    own = padded[value.ndim :]
    if set(padded[: value.ndim]) - {1} or any(size not in (1, full) for size, full in zip(own, wanted)):
        raise ValueError(f"Cannot write a value of shape {value.shape} into indexed elements of shape {wanted}.")
    return value.reshape(own).permute([order.index(axis) for axis in range(len(order))])


@composite
def take_rows(weight: Tensor, indices: Any, sparse: bool = False) -> Tensor:
    """`weight[indices]` for integers in [0, len(weight)). With `sparse` the gradient lists only the rows used."""
    if not weight.ndim:
        raise ValueError("A 0-d tensor has no rows to take. Reshape it first.")
    arrays = [_as_index(indices, weight.data.buffer.device, masks=False)]
    return selection.gather(weight, _select(weight, arrays, wraps=False), sparse)


@composite
def take_along_axis(x: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    """The elements of `x` at integer `indices` along `axis`; the other axes broadcast. None flattens `x` first."""
    require_tensor("take_along_axis", x)
    x, axis = (x.flatten(), 0) if axis is None else (x, layout.as_axis(axis, x.ndim))
    indices = _as_index(indices, x.data.buffer.device, masks=False)
    sizes = [pair for one, pair in enumerate(zip(x.shape, indices.shape)) if one != axis]
    if indices.ndim != x.ndim or any(1 not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"take_along_axis needs indices that match the shape {x.shape} in all but axis {axis}, "
            f"but got {indices.shape}."
        )
    return along_axis(x, _select(x.swapaxes(0, axis), [indices]).indices[0], axis)


def along_axis(x: Tensor, indices: Any, axis: int, unique: bool = False) -> Tensor:
    """`take_along_axis` for an array of indices that needs no check."""
    every = tuple(indices if one == axis else position(x.shape, one) for one in range(x.ndim))
    shape = layout.broadcast_shapes(*(index.shape for index in every))
    return selection.gather(x, selection.Selection(x.shape, every, shape, unique=unique))
