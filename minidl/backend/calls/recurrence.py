"""A loop over time, each step of which is a matrix product and a formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minidl.backend.calls.matmul import Matmul
from minidl.backend.core import dtypes, layout
from minidl.backend.core.call import Call
from minidl.backend.core.compute import describe
from minidl.backend.core.device import launch
from minidl.backend.core.kernel import Kernel, Launch
from minidl.backend.core.operators import Formula
from minidl.backend.core.view import Buffer, View

# An operand of the kernel: a number among the call's operands, the first row of time, and the first column.
Place = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Recurrence(Call):
    """(weight, *histories, *sequences) -> (*histories, *results). `of` makes one from a formula.

    Step t multiplies row t of the first history by the weight, (K, N), into an unrounded product. Then `kernel`, a map
    over (B, width), reads the product and row t of the inputs, and writes row t + 1 of the histories and row t of the
    results. Histories are (T + 1, B, n) with row 0 given, and the others (T, B, n), with any strides along time. The
    first history has the weight's dtype, and unit stride along K. No size is 0.

    `places` says what each slot of the kernel stands for. In it, the product has the weight's number, 0.
    """

    kernel: Kernel
    places: tuple[Place, ...]
    tf32: bool = False

    @classmethod
    def of(
        cls,
        formula: Formula,
        width: int,
        weight: View,
        histories: Sequence[View],
        sequences: Sequence[View],
        results: Sequence[View] = (),
        tf32: bool = False,
    ) -> "Recurrence":
        """The loop whose step is `formula`. Each array is cut into parts of `width` columns, or has only one column.

        The formula takes the parts of the product, the histories and the sequences, and returns those of the
        histories and the results.
        """
        device, inputs, outputs = weight.buffer.device, (weight, *histories, *sequences), (*histories, *results)
        product: layout.Shape = (1, histories[0].shape[1], weight.shape[1])
        layouts = [(dtypes.wide(weight.dtype), product, layout.dense_strides(product))]
        layouts += [(view.dtype, view.shape, view.element_strides) for view in (*inputs[1:], *outputs)]
        # Each part gets a buffer of its own, with no memory, by which it is known among the kernel's arguments.
        parts: dict[View, Place] = {}
        for number, (dtype, (_, batch, columns), strides) in enumerate(layouts):
            row = int(0 <= number - len(inputs) < len(histories))
            for column in range(0, columns, width):
                parts[View(Buffer(device, 0), dtype, (batch, min(width, columns)), strides[1:])] = number, row, column
        read = [part for part, place in parts.items() if place[0] < len(inputs)]
        work = describe(formula, read, out=[*parts][len(read) :])[1]
        return cls(inputs, outputs, work.kernel, tuple(parts[part] for part in work.arguments), tf32)

    @property
    def length(self) -> int:
        """The number of steps."""
        return self.outputs[0].shape[0] - 1

    def lower(self) -> None:
        """The same two pieces of work for every step, at moving offsets."""
        weight, signal = self.inputs[:2]
        factor = weight.restride((1, *weight.shape), (0, *weight.element_strides))
        product = self.device.empty((1, signal.shape[1], weight.shape[1]), dtypes.wide(weight.dtype))
        arrays = [product.restride(product.shape, (0, *product.element_strides[1:])), *self.operands[1:]]
        for time in range(self.length):
            launch(self.device, Matmul((_row(signal, time), factor), (product,), tf32=self.tf32))
            arguments = [_row(arrays[number], time + row, column) for number, row, column in self.places]
            launch(self.device, Launch(self.kernel, arguments))


def _row(array: View, time: int, column: int = 0) -> Any:
    between, down, across = array.element_strides
    shape = (1, array.shape[1], array.shape[2] - column)
    return array.restride(shape, (0, down, across), time * between + column * across)
