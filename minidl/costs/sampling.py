"""Chooses the classes of one step, and reads their centres. No work here grows with the number of all classes."""

from __future__ import annotations

from typing import Any

from minidl.backend.core import dtypes, layout, random
from minidl.backend.core.array import Array
from minidl.backend.core.compute import Table, compute, position
from minidl.backend.core.dtypes import DType
from minidl.backend.core.operators import Fixed, maximum, sqrt, where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol, Write
from minidl.tensors.gradients import Rows, row_table
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.selection import running_sums, stable_order
from minidl.tensors.tensor import Tensor

_LEAST_NORM = 1e-12  # As in F.normalize.
_POSITIVE = 2**62 - 1


def _class_key(label: Scalar, classes: Scalar) -> Scalar:
    label = label.astype(dtypes.int64)
    return where((label >= 0) & (label < classes), label, classes)


def _starts_class(keys: TableSymbol, order: TableSymbol, place: Scalar, classes: Scalar) -> tuple[Scalar, Scalar]:
    key = keys[order[place]]
    return key, ((key < classes) & ((place == 0) | (key != keys[order[place - 1]]))).astype(dtypes.int64)


def _list_classes(key: Scalar, starts: Scalar, seen: Scalar, origin: Scalar, classes: Scalar) -> tuple[Write, Write]:
    return Write(key, at=seen - 1, when=starts > 0), Write(where(key < classes, seen - 1, -1), at=origin)


def _sample_classes(
    present: TableSymbol, found: Scalar, classes: Scalar, count: Scalar, bits: int, *stream: Scalar
) -> Scalar:
    """Place i holds the batch's i-th class; past those, one of the others from each of as many equal stretches."""
    slot = stream[-1].astype(dtypes.int64)
    others, wanted, number = maximum(classes - found, 1), maximum(count - found, 1), slot - found
    start, stop = number * others // wanted, (number + 1) * others // wanted
    within = (random.random_bits(stream) & _POSITIVE) % maximum(stop - start, 1)
    # Turning all stretches by one random amount makes each class equally likely, though their lengths differ by one.
    turn = (random.random_bits((*stream[:-1], count)) & _POSITIVE) % others
    other = (start + within + turn) % others
    # present[j] - j others lie below the batch's j-th class, so a binary search finds how many of those to step over.
    below: Any = 0
    for bit in reversed(range(bits)):
        trial = below + 2**bit
        below = where((trial <= found) & (present[trial - 1] - (trial - 1) <= other), trial, below)
    return where(number < 0, present[slot], other + below)


def sample_classes(labels: Array, classes: int, count: int) -> tuple[Array, Array]:
    """`count` different classes in [0, classes), with all that `labels` name; and each label's place among them.

    There are at most `count` labels. One that is out of range gets the place -1.
    """
    device, size = labels.buffer.device, max(labels.size, 1)
    keys = compute(_class_key, labels.flatten() if labels.size else -1, classes, shape=(size,), device=device)
    order = stable_order(keys)
    ordered, starts = compute(_starts_class, Table(keys), Table(order), position((size,)), classes)
    seen = running_sums(starts, 0)
    present, places = device.empty((size,), dtypes.int64), device.empty((size,), dtypes.index_dtype(count))
    compute(_list_classes, ordered, starts, seen, order, classes, out=[Table(present), Table(places)])
    operands = (Table(present), seen[-1], classes, count, Fixed(size.bit_length()), *random.draw(device, (count,)))
    return compute(_sample_classes, *operands, shape=(count,)), places[: labels.size].reshape(labels.shape)


def _centre(table: TableSymbol, row: Scalar) -> tuple[Scalar, Scalar]:
    """An element of a row, widened, and the inverse of the row's length."""
    value = table[row].astype(dtypes.wide(table.dtype))
    return value, 1 / maximum(sqrt(sum_of(value * value)), _LEAST_NORM)


def _unit_rows(table: TableSymbol, row: Scalar, dtype: DType) -> tuple[Scalar, Scalar]:
    value, inverse = _centre(table, row)
    return (value * inverse).astype(dtype), inverse


def _unit_rows_grad(grad: Scalar, table: TableSymbol, row: Scalar, inverse: Scalar) -> Scalar:
    unit = table[row].astype(inverse.dtype) * inverse
    return (inverse * (grad - unit * sum_of(unit * grad))).astype(grad.dtype)


@Operation
def unit_rows(weight: Tensor, rows: Array, dtype: DType) -> tuple[Array, Array]:
    """Different `rows` of a matrix, scaled to unit length, in `dtype`; and their scales. The gradient is sparse."""
    strides = layout.dense_strides((len(rows), weight.shape[1]))
    return compute(_unit_rows, row_table(weight.data), rows.unsqueeze(1), dtype, axis=(1,), like=strides)


@unit_rows.gradient("weight", 1, twice=False)
def _(taped: Taped, grads: list[Tensor], weight: Tensor, rows: Array, dtype: DType) -> Gradients:
    operands = (grads[0].data, row_table(weight.data), rows.unsqueeze(1), taped.results[1].data)
    values = compute(_unit_rows_grad, *operands, axis=(1,), like=layout.dense_strides(grads[0].shape))
    return [Rows(Tensor(rows), Tensor(values), weight.shape)]


def _label_cosine(unit: Scalar, table: TableSymbol, row: Scalar) -> Scalar:
    value, inverse = _centre(table, row)
    return (sum_of(unit * value) * inverse).astype(unit.dtype)


def label_cosines(units: Array, weight: Array, labels: Array) -> Array:
    """The cosine between each unit vector and the row of `weight` that its label names; 0 if it names none."""
    return compute(_label_cosine, units, row_table(weight), labels, axis=(1,))
