"""The matrix product."""

import math
from dataclasses import dataclass

from minidl.backend.core import dtypes
from minidl.backend.core.call import Call
from minidl.backend.core.compute import Table, compute
from minidl.backend.core.device import launch
from minidl.backend.core.operators import add
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.backend.core.view import View

UNIT = 8  # The 16-bit elements that tensor cores fetch together.


@dataclass(frozen=True, eq=False)
class Matmul(Call):
    """(a, b[, bias]) -> (c[, sums]): c = a @ b + bias, and sums = a summed over k.

    a is (batch, m, k), b is (batch, k, n), bias (n,), c (batch, m, n) with unit stride along n, and sums (m,). All
    have one floating dtype, except that c may be float32 for 16-bit factors with no bias or sums. Each factor has unit
    stride along one of its last two axes and rows that do not overlap; its batch stride may be 0. No size is 0. A bias
    and sums need a batch of 1, and never come together. Products accumulate in float32 or better, in TF32 only if
    `tf32`.
    """

    tf32: bool = False
    column_axis = 2

    @property
    def bias(self) -> View | None:
        """What is added to each row before it is rounded."""
        return next(iter(self.inputs[2:]), None)

    @property
    def sums(self) -> View | None:
        """The second result, which beside a weight's gradient is its bias's."""
        return next(iter(self.outputs[1:]), None)

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return "matmul" + " + bias" * (self.bias is not None) + " + sums" * (self.sums is not None)

    @property
    def awkward_axis(self) -> int | None:
        """For a large 16-bit product with aligned rows: which of m, k and n ends a row within 16 bytes, if any."""
        (a, b), c = self.inputs[:2], self.outputs[0]
        sizes = (*a.shape[1:], c.shape[2])
        if a.dtype not in dtypes.HALVES or c.shape[0] > 1 or self.sums is not None or math.prod(sizes) < 2**28:
            return None
        if any(max(view.element_strides[1:]) % UNIT for view in (a, b, c)):
            return None
        along_rows = {int(a.element_strides[2] == 1), 1 + (b.element_strides[2] == 1), 2}
        return max((axis for axis in along_rows if sizes[axis] % UNIT and sizes[axis] > UNIT), default=None)

    def peel(self) -> None:
        """Another lowering: the last few along the awkward axis go apart, and leave sizes that suit tensor cores."""
        (a, b), c, bias, axis = self.inputs[:2], self.outputs[0], self.bias, self.awkward_axis
        if axis == 1:
            (a, a_rest), (b, b_rest) = _cut(a, 2), _cut(b, 1)
            launch(self.device, Matmul((a, b), (most := self.device.empty(c.shape, dtypes.float32),)))
            compute(
                _completed, most, bias, Table(_lifted(a_rest, 2)), Table(_lifted(b_rest, 1)), a_rest.shape[2:], out=[c]
            )
            return
        biases = (bias, bias) if bias is None or axis == 0 else _cut(bias, 0)
        parts = (_cut(a, 1), (b, b), _cut(c, 1)) if axis == 0 else ((a, a), _cut(b, 2), _cut(c, 2))
        for first, second, result, shift in zip(*parts, biases):
            launch(self.device, Matmul((first, second) if shift is None else (first, second, shift), (result,)))

    def lower(self) -> None:
        """The bare product, and a kernel for the rest."""
        (a, b), c, sums = self.inputs[:2], self.outputs[0], self.sums
        if self.bias is None and sums is None:
            layouts = ", ".join(f"{view.dtype}{view.shape}" for view in self.operands)
            raise RuntimeError(f"{self.device} has no algorithm for the matmul of {layouts}. Split it up.")
        product = c if self.bias is None else self.device.empty(c.shape, dtypes.wide(c.dtype))
        launch(self.device, Matmul((a, b), (product,), self.tf32))
        if sums is None:
            compute(add, product, self.bias, out=[c])
        else:
            compute(sum_of, a, axis=(0, 2), out=[sums.restride((1, *sums.shape, 1), (0, *sums.element_strides, 0))])


def _cut(view: View, axis: int) -> tuple[View, View]:
    """The most whole units along an axis, and the rest."""
    before, size, after, strides = view.shape[:axis], view.shape[axis], view.shape[axis + 1 :], view.element_strides
    most = size - size % UNIT
    rest = view.restride((*before, size - most, *after), strides, most * strides[axis])
    return view.restride((*before, most, *after), strides), rest


def _lifted(view: View, axis: int) -> View:
    """A view whose `axis` has moved to the end, and left one of size 1 in its place."""
    shape = tuple(1 if number == axis else size for number, size in enumerate(view.shape))
    return view.restride((*shape, view.shape[axis]), (*view.element_strides, view.element_strides[axis]))


def _completed(most: Scalar, bias: Scalar | None, a: TableSymbol, b: TableSymbol, depth: tuple[int]) -> Scalar:
    return sum((a[k] * b[k] for k in range(*depth)), most if bias is None else most + bias)
