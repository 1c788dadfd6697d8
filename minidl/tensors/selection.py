"""Elements chosen by index arrays: gathering them, adding into them and overwriting them, with gradients.

Nothing here reads a value on the host or uses an atomic. Where indices repeat, a stable sort puts them side by side.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minidl.autograd.modes import modes
from minidl.backend.calls import Argsort, Scan
from minidl.backend.core import dtypes, layout, status
from minidl.backend.core.array import Array, filled
from minidl.backend.core.compute import Position, Table, arranged, compute, position
from minidl.backend.core.device import Device, launch
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar, TableSymbol, Write
from minidl.tensors import elementwise, gradients
from minidl.tensors.joining import concatenate
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor

_LONG_ROW = 8  # Elements beside which an index takes little room.


class Selection(NamedTuple):
    """One index for each of a tensor's leading axes, of `sizes`. The indices broadcast to `shape`."""

    sizes: Shape
    indices: tuple[Array | Position, ...]
    shape: Shape
    wraps: bool = True  # Whether a negative index counts from the end.
    unique: bool = False  # Whether it is known that no element is chosen twice.

    def operands(self, trailing: int) -> list[Any]:
        """What `_resolve` takes, for a kernel with `trailing` more axes after `shape`."""
        found: list[Any] = []
        for index, size in zip(self.indices, self.sizes, strict=True):
            shape, strides = index.shape + (1,) * trailing, index.element_strides + (0,) * trailing
            found += [Position(shape, strides) if isinstance(index, Position) else index.restride(shape, strides), size]
        return [self.wraps, *found]

    def table(self, array: Array) -> Table:
        """`array` as an operand whose leading axes a formula indexes."""
        count = len(self.sizes)
        return Table(array.permute(*range(count, array.ndim), *range(count)), count)

    def codes(self) -> tuple[int, ...]:
        """For each axis, the fault that an index out of range raises."""
        return tuple(status.fault_code(IndexError, out_of_range(size, self.wraps)) for size in self.sizes)


def out_of_range(size: int, wraps: bool) -> str:
    """The message for a bad index, which goes in place of "{value}"."""
    if not wraps:
        return f"Index {{value}} is out of range for an Embedding of {size} rows. Keep it in [0, {size}), or add rows."
    return f"Index {{value}} is out of range for an axis of size {size}. Keep it in [{-size}, {size})."


def _resolve(wraps: bool, *pairs: Scalar) -> tuple[Scalar, ...]:
    """Each index counted from the front. `pairs` alternates indices and their axes' sizes."""
    indices = tuple(index.astype(dtypes.int64) for index in pairs[::2])
    return (
        tuple(where(index < 0, index + size, index) for index, size in zip(indices, pairs[1::2])) if wraps else indices
    )


def _check_indices(*operands: Any) -> Write:
    count = len(operands) // 3
    codes, (wraps, *pairs) = operands[:count], operands[count:]
    bad: Any = False
    value: Any = 0
    code = codes[0]
    for place, index, size, own in zip(_resolve(wraps, *pairs), pairs[::2], pairs[1::2], codes, strict=True):
        outside = (place < 0) | (place >= size)
        bad, value, code = outside | bad, where(outside, index.astype(dtypes.int64), value), where(outside, own, code)
    return status.report(bad, value, code)


def _gather(table: TableSymbol, *selection: Any) -> Scalar:
    return table[_resolve(*selection)]


def _scatter(value: Any, wins: Scalar | None, *selection: Any) -> Write:
    return Write(value, at=_resolve(*selection), when=wins)


def _flat_index(wraps: bool, *pairs: Scalar) -> Scalar:
    """The chosen element's number in C order, or -1 if it is out of range."""
    number: Any = 0
    inside: Any = True
    for place, size in zip(_resolve(wraps, *pairs), pairs[1::2], strict=True):
        number, inside = place + number * size, (place >= 0) & (place < size) & inside
    return where(inside, number, -1)


def _reorder(table: TableSymbol, place: Scalar) -> Scalar:
    return table[place].astype(dtypes.wide(table.dtype))


def _ends_run(keys: TableSymbol, place: Scalar, count: Scalar) -> Scalar:
    return (place == count - 1) | (keys[place] != keys[place + 1])


def _last_key(keys: TableSymbol, place: Scalar, count: Scalar) -> Scalar:
    return where(_ends_run(keys, place, count), keys[place], -1)


def _mark_last(keys: TableSymbol, place: Scalar, count: Scalar, origin: Scalar) -> Write:
    return Write(_ends_run(keys, place, count), at=origin)


def _note_place(place: Scalar, key: Scalar) -> Write:
    return Write(place, at=key)


def _clear_padding(sums: Scalar, key: Scalar) -> Scalar:
    return where(key < 0, 0, sums)


def _keep_winners(grad: Scalar, wins: Scalar) -> Scalar:
    return where(wins, grad, 0)


def stable_order(keys: Array, wanted: int | None = None) -> Array:
    """The indices that sort int64 `keys` along their last axis, with equal keys left in order; or the first few."""
    device = keys.buffer.device
    order = device.empty(keys.shape, dtypes.int64)
    if keys.size:
        rows = (-1, keys.shape[-1])
        launch(device, Argsort((arranged(arranged(keys).reshape(rows)),), (arranged(order.reshape(rows)),), wanted))
    return order if wanted is None else order[..., :wanted]


def running_sums(values: Array, axis: int, *segments: Array) -> Array:
    """The cumulative sums of float32, float64 or int64 `values`; given `segments`, within each of them."""
    device = values.buffer.device
    sums = device.empty(values.shape, values.dtype)
    if values.size:
        shape = (math.prod(values.shape[:axis]), values.shape[axis], -1)
        launch(device, Scan((arranged(arranged(values).reshape(shape)), *segments), (arranged(sums.reshape(shape)),)))
    return sums


def _sorted_keys(chosen: Selection, device: Device) -> tuple[Array, Array]:
    """The chosen elements' numbers in ascending order, and the place among the indices that each came from."""
    strides = layout.dense_strides(chosen.shape)
    keys = compute(_flat_index, *chosen.operands(0), shape=chosen.shape, like=strides, device=device).flatten()
    order = stable_order(keys)
    return compute(_reorder, Table(keys), order), order


def check(chosen: Selection, device: Device) -> None:
    """Have the device raise IndexError if an index is out of range."""
    compute(_check_indices, *chosen.codes(), *chosen.operands(0), out=[device.status.fault])


@Operation
def gather(x: Tensor, chosen: Selection, sparse: bool = False) -> Array:
    """The chosen elements, with the axes of `chosen.shape` first. With `sparse` the gradient is `Rows`."""
    rest = x.shape[len(chosen.sizes) :]
    shape = chosen.shape + rest
    table = chosen.table(x.data)
    return compute(_gather, table, *chosen.operands(len(rest)), shape=shape, like=layout.dense_strides(shape))


@gather.gradient("chosen")
def _(taped: Taped, grad: Tensor, x: Like, chosen: Selection, sparse: bool) -> Gradients:
    return [_as_rows(grad.data, chosen) if sparse and not modes.taping else scatter_add(grad, chosen)]


gather.name = "indexing"


def _as_rows(values: Array, chosen: Selection) -> gradients.Rows:
    """`values` summed into the chosen rows of a tensor. Padding holds zeros."""
    rest = values.shape[len(chosen.shape) :]
    keys, sums = _summed_rows(values, chosen)
    sums = compute(_clear_padding, sums, keys.unsqueeze(1), like=sums.element_strides).reshape(keys.size, *rest)
    return gradients.Rows(Tensor(keys), Tensor(sums), chosen.sizes + rest)


def add_rows(first: gradients.Rows, second: gradients.Rows) -> gradients.Rows:
    """The sum of two sparse gradients. It stays sparse, so an update still leaves the other rows alone."""
    indices, values = concatenate([first.indices, second.indices]), concatenate([first.values, second.values])
    count = first.shape[0]
    total = _as_rows(values.data, Selection((count,), (indices.data,), indices.shape, wraps=False))
    if indices.size <= count:
        return total
    # The surplus can only be padding, which would otherwise grow with every sum.
    kept = Selection(indices.shape, (stable_order(~total.indices.data)[:count],), (count,))
    return gradients.Rows(gather(total.indices, kept), gather(total.values, kept), total.shape)


def _summed_rows(values: Array, chosen: Selection) -> tuple[Array, Array]:
    """Element numbers, and a matrix whose rows are the sums for them. Rows that are numbered -1 mean nothing."""
    keys, order = _sorted_keys(chosen, values.buffer.device)
    rows = values.reshape(keys.size, math.prod(values.shape[len(chosen.shape) :]))
    ordered = compute(_reorder, Table(rows.T), order.unsqueeze(1), like=layout.dense_strides(rows.shape))
    return compute(_last_key, Table(keys), position(keys.shape), keys.size), running_sums(ordered, 0, keys.unsqueeze(0))


@Operation
def scatter_add(values: Tensor, chosen: Selection) -> Array:
    """Zeros, with `values` added into the chosen elements: the transpose of `gather`."""
    rest = values.shape[len(chosen.shape) :]
    device, shape = values.data.buffer.device, chosen.sizes + rest
    if math.prod(rest) >= _LONG_ROW and values.size and math.prod(shape) and not chosen.unique:
        # Each row looks its sum up, which writes it once, and can be part of the kernel that uses it.
        keys, sums = _summed_rows(values.data, chosen)
        places = filled(device, (math.prod(chosen.sizes),), -1, dtypes.index_dtype(keys.size))
        compute(_note_place, position(keys.shape), keys, out=[Table(places)])
        result = device.empty((places.size, sums.shape[1]), values.dtype)
        return compute(_reorder, Table(sums.T), places.unsqueeze(1), out=[result]).reshape(shape)
    result = filled(device, shape, 0, values.dtype)
    if chosen.unique:
        store(result, chosen, values.data)
    elif values.size and result.size:
        keys, sums = _summed_rows(values.data, chosen)
        rows = result.reshape(-1, sums.shape[1])
        store(rows, Selection(rows.shape[:1], (keys,), keys.shape, wraps=False), sums)
    return result


scatter_add.gradient("chosen")(lambda taped, grad, values, chosen: [gather(grad, chosen)])


def winners(chosen: Selection, device: Device, trailing: int) -> Array:
    """For each place among the indices, whether no later one chooses the same element."""
    keys, order = _sorted_keys(chosen, device)
    wins = filled(device, keys.shape, False, dtypes.bool_)
    compute(_mark_last, Table(keys), position(keys.shape), keys.size, order, out=[Table(wins)])
    return wins.reshape(chosen.shape + (1,) * trailing)


def store(target: Array, chosen: Selection, value: Array | float, wins: Array | None = None) -> None:
    """Overwrite the chosen elements. Values for one element must be equal, or else told apart by `wins`."""
    rest = target.shape[len(chosen.sizes) :]
    compute(_scatter, value, wins, *chosen.operands(len(rest)), out=[chosen.table(target)], shape=chosen.shape + rest)


@Operation
def replaced(x: Tensor, chosen: Selection, value: Tensor | float, wins: Array | None = None) -> Array:
    """A copy of `x` with the chosen elements overwritten. A tensor `value` has the shape that `gather` gives."""
    result = x.data.copy()
    store(result, chosen, value.data if isinstance(value, Tensor) else value, wins)
    return result


@replaced.gradient("chosen")
def _(taped: Taped, grad: Tensor, x: Like, chosen: Selection, value: Any, wins: Array | None) -> Gradients:
    for_value = elementwise.apply(_keep_winners, (gather(grad, chosen), wins)) if taped.needed[2] else None
    return [replaced(grad, chosen, 0) if taped.needed[0] else None, None, for_value]
