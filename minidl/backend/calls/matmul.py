"""The matrix product."""

from dataclasses import dataclass

from minidl.backend.core import dtypes
from minidl.backend.core.call import Call
from minidl.backend.core.compute import compute
from minidl.backend.core.device import launch
from minidl.backend.core.operators import add
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.view import View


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
