"""A `Recurrence` as one kernel that keeps the weights in its registers: the tiling, and recurrence.cuh's source."""

import math
import textwrap
from string import Template
from typing import NamedTuple

from minidl.backend.calls import Recurrence
from minidl.backend.codegen import cuda
from minidl.backend.codegen.loops import Value
from minidl.backend.codegen.program import template
from minidl.backend.codegen.schedule import Schedule
from minidl.backend.codegen.statements import Point, Writer
from minidl.backend.core import dtypes
from minidl.backend.core.view import View

_INSTRUCTIONS = {
    dtypes.float16: "m16n8k16.row.col.f32.f16.f16",
    dtypes.bfloat16: "m16n8k16.row.col.f32.bf16.bf16",
    dtypes.float32: "m16n8k8.row.col.f32.tf32.tf32",
}
THREADS, ROWS = 256, 8  # As in recurrence.cuh.
_WEIGHT_REGISTERS = 160  # Of the 255 that a thread has.
_MOST_TURNS = 4  # With more tiles of rows for each block, a library's product for each step is quicker.
COUNTER_BYTES = 128  # A cache line each.


class Tiling(NamedTuple):
    """How many columns of each gate a block takes, and the grid: blocks across the columns, and down the rows."""

    units: int
    across: int
    down: int


def tile(call: Recurrence, processors: int) -> Tiling | None:
    """The widest blocks whose weights fit, since every block reads the whole signal. Each needs its own processor."""
    weight, (batch, width) = call.inputs[0], call.kernel.shape
    if weight.dtype not in _INSTRUCTIONS:
        return None
    chunks = math.ceil(weight.shape[0] * weight.dtype.itemsize / (THREADS * 2))
    tiles = math.ceil(batch / ROWS)
    for units in (32, 16, 8):
        registers = 8 * chunks * math.ceil(weight.shape[1] // width * units / 16)
        across = math.ceil(width / units)
        down = min(processors // across, tiles)
        if registers <= _WEIGHT_REGISTERS and tiles <= down * _MOST_TURNS:
            return Tiling(units, across, down)
    return None


def source(call: Recurrence, units: int) -> str:
    """The kernel's CUDA. It depends on neither the length nor the batch's size."""
    (weight, signal), width = call.inputs[:2], call.kernel.shape[1]
    down, across = weight.element_strides
    loads, formula = (textwrap.indent(text, " " * 8) for text in _step(call))
    text = Template(template("recurrence.cuh"))
    return template("prelude.cuh") + text.substitute(
        element=cuda.TYPES[weight.dtype],
        instruction=_INSTRUCTIONS[weight.dtype],
        width=width,
        gates=weight.shape[1] // width,
        depth=weight.shape[0],
        units=units,
        slots=len(call.places),
        counter_bytes=COUNTER_BYTES,
        weight_down=down,
        weight_across=across,
        weight_vector=_vector(weight, weight.shape[0], across) if down == 1 else 1,
        signal_down=signal.element_strides[1],
        signal_vector=_vector(signal, *signal.element_strides[:2]),
        loads=loads,
        formula=formula,
    )


def _vector(view: View, *multiples: int) -> int:
    """How many elements one aligned load can take."""
    return math.gcd(16 // view.dtype.itemsize, view.address // view.dtype.itemsize, *multiples)


def _step(call: Recurrence) -> tuple[str, str]:
    """The statements that load an element's operands, and those that go on from its `product`."""

    def variable(name: str, dtype: dtypes.DType) -> Value:
        return Value("variable", (), dtype, name)

    kernel, schedule = call.kernel, Schedule(1, 1, 1)
    writer = Writer(kernel, [False] * len(kernel.slots), {}, static=True)
    point = Point(1, {0: variable("row", dtypes.int32), 1: variable("column", dtypes.int32)}, {}, {})
    for load in kernel.loads:
        number, _, column = call.places[load.detail]
        if number == 0:
            point.values[load] = variable(f"product[{column // kernel.shape[1]}]", dtypes.float32)
    lines = [
        f"    auto* p{number} = arguments.slots[{number}].at<{cuda.TYPES[slot.dtype]}>(time);"
        for number, slot in enumerate(kernel.slots)
        if call.places[number][0]
    ]
    writer.evaluate(point, kernel.loads)
    lines.append(cuda.render(writer.body, schedule))
    writer.body = []
    writer.store(point, kernel.stores, variable("inside", dtypes.bool_))
    return "\n".join(lines), cuda.render(writer.body, schedule)
