"""Work that is not generated from a formula: opaque calls that declare what they read and write."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from minidl.backend.core.kernel import Launch
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import View


@dataclass(frozen=True, eq=False)
class Call:
    """Reads `inputs` and overwrites every element of `outputs`; a view that is updated in place is in both.

    No output is empty. Subclasses add hashable settings.
    """

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    pure: ClassVar[bool] = True  # Whether it may be dropped, shared or reordered as its views allow.

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return type(self).__name__.lower()

    @property
    def settings(self) -> tuple[Any, ...]:
        """The type of call and its fields other than views."""
        return (type(self), *[*vars(self).values()][2:])


@dataclass(frozen=True, eq=False)
class Matmul(Call):
    """(a, b[, bias]) -> (c[, sums]): c = a @ b + bias, then ReLU if `relu`; sums = a summed over k.

    a is (batch, m, k), b is (batch, k, n), bias (n,), c (batch, m, n) with unit stride along n, and sums (m,). All
    have one floating dtype, except that c may be float32 for 16-bit factors with no bias or sums. Each factor has unit
    stride along one of its last two axes and rows that do not overlap; its batch stride may be 0. No size is 0. With
    a bias, `relu` or sums the batch is 1, and sums come with neither of the other two. Products accumulate in float32
    or better, in TF32 only if `tf32`.
    """

    relu: bool = False
    tf32: bool = False


@dataclass(frozen=True, eq=False)
class Convolution(Call):
    """A cross-correlation y = x * w over 1 to 3 spatial axes, or one of its two gradients.

    "forward" is (x, w) -> y, "input" is (dy, w) -> dx, and "weight" is (dy, x) -> dw. Shapes are PyTorch's: x is
    (N, C, ...) and w (K, C / groups, ...). All three have one floating dtype, are dense and channels-last, and are not
    empty. Padding is zeros, the same on both sides.
    """

    role: Literal["forward", "input", "weight"]
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    tf32: bool = False

    def as_xwy(self, first: Any, second: Any, result: Any) -> tuple[Any, Any, Any]:
        """What stands for the two inputs and the output, in the order x, w, y. A gradient takes its value's place."""
        if self.role == "forward":
            return first, second, result
        return (result, second, first) if self.role == "input" else (second, result, first)


@dataclass(frozen=True, eq=False)
class Argsort(Call):
    """(keys,) -> (order,): the stable ascending order of each row of C-contiguous (rows, n) int64 keys, as int64."""


@dataclass(frozen=True, eq=False)
class Scan(Call):
    """(values[, segments]) -> (sums,): running sums along axis 1 of C-contiguous (a, n, b) values.

    Values and sums are both float32, float64 or int64. With `segments`, contiguous sorted int64 of shape (n,), the sum
    starts again wherever the segment changes.
    """


@dataclass(frozen=True, eq=False)
class Collective(Call):
    """(sent,) -> (received,): work that all `ranks` do together, each with its own flat, contiguous arrays.

    "sum" and "max" combine the ranks' elements, "broadcast" copies those of `root`, "gather" joins them in rank order,
    and "scatter" leaves each rank one equal piece of their sum. What is combined is int32, int64, float32 or float64.
    """

    kind: Literal["sum", "max", "broadcast", "gather", "scatter"]
    ranks: Any  # Has `rank`, `size`, and mpi4py's module `mpi` and a `communicator` of it.
    root: int = 0
    pure: ClassVar[bool] = False  # Every rank must run the same ones, in the same order.

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return f"collective {self.kind}"


Work: TypeAlias = Launch | Call
