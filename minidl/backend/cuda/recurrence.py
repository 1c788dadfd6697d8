"""A `Recurrence` as one cooperative launch of recurrence.cu, where its weights fit in the GPU's registers."""

import ctypes
import functools
import math
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from cuda.bindings import driver

from minidl.backend.calls import Recurrence
from minidl.backend.codegen import cuda
from minidl.backend.codegen.loops import Value
from minidl.backend.codegen.schedule import Schedule
from minidl.backend.codegen.statements import Point, Writer
from minidl.backend.core import dtypes
from minidl.backend.core.view import View
from minidl.backend.cuda.context import Context, checked
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Operation

_INSTRUCTIONS = {
    dtypes.float16: "m16n8k16.row.col.f32.f16.f16",
    dtypes.bfloat16: "m16n8k16.row.col.f32.bf16.bf16",
    dtypes.float32: "m16n8k8.row.col.f32.tf32.tf32",
}
_THREADS, _ROWS = 256, 8  # As in recurrence.cu.
_WEIGHT_REGISTERS = 160  # Of the 255 that a thread has.
_MOST_TURNS = 4  # With more tiles of rows for each block, a library's product for each step is quicker.
_COUNTER_BYTES = 128  # A cache line each.


class Tiling(NamedTuple):
    """How many columns of each gate a block takes, and the grid: blocks across the columns, and down the rows."""

    units: int
    across: int
    down: int


def candidates(context: Context, call: Recurrence, tune: bool) -> Iterator[Candidate]:
    """One, if the card has the tensor cores and the room."""
    if call.inputs[0].dtype not in _INSTRUCTIONS or context.card.compute_capability() < (8, 0):
        return
    if tiling := tile(call, context.processors):
        yield Candidate("persistent", functools.partial(_build, context, call, tiling))


def tile(call: Recurrence, processors: int) -> Tiling | None:
    """The widest blocks whose weights fit, since every block reads the whole signal. Each needs its own processor."""
    weight, (batch, width) = call.inputs[0], call.kernel.shape
    chunks = math.ceil(weight.shape[0] * weight.dtype.itemsize / (_THREADS * 2))
    tiles = math.ceil(batch / _ROWS)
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
    template = Template(resources.files(__package__).joinpath("recurrence.cu").read_text())
    return resources.files("minidl.backend.codegen").joinpath("prelude.cuh").read_text() + template.substitute(
        element=cuda.TYPES[weight.dtype],
        instruction=_INSTRUCTIONS[weight.dtype],
        width=width,
        gates=weight.shape[1] // width,
        depth=weight.shape[0],
        units=units,
        slots=len(call.places),
        counter_bytes=_COUNTER_BYTES,
        weight_down=down,
        weight_across=across,
        weight_vector=_vector(weight, weight.shape[0], across) if down == 1 else 1,
        signal_down=signal.element_strides[1],
        signal_vector=_vector(signal, weight.shape[0], *signal.element_strides[:2]),
        loads=loads,
        formula=formula,
    )


def _vector(view: View, *multiples: int) -> int:
    """How many elements one aligned load can take."""
    return math.gcd(VECTOR_BYTES // view.dtype.itemsize, view.address // view.dtype.itemsize, *multiples)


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


@functools.cache
def _function(context: Context, text: str) -> Any:
    """PyCUDA has no cooperative launch, and does not give out its functions' handles."""
    module = checked(driver.cuModuleLoadData(context.compile(text)))
    return checked(driver.cuModuleGetFunction(module, b"recurrence"))


def _build(context: Context, call: Recurrence, tiling: Tiling) -> Operation:
    function = _function(context, source(call, tiling.units))
    length, batch = call.length, call.kernel.shape[0]
    counters = math.ceil(batch / _ROWS) * _COUNTER_BYTES
    series = []  # For each: its operand, the bytes from that to its start, and the bytes from one step to the next.
    for number, row, column in ((0, 0, 0), (1, 0, 0), *call.places):
        size, strides = call.operands[number].dtype.itemsize, call.operands[number].element_strides
        series.append((number, (row * strides[0] + column * strides[-1]) * size, strides[0] * size))

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        words = [length, batch, scratch]
        for number, start, step in series:
            words += addresses[number] + start, step
        arguments = (ctypes.c_int64 * len(words))(*words)
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        checked(driver.cuMemsetD32Async(scratch, 0, counters // 4, stream.handle))
        # Blocks wait for each other, so all must be resident together, which only a cooperative launch promises.
        sizes = tiling.across, tiling.down, 1, _THREADS, 1, 1
        checked(driver.cuLaunchCooperativeKernel(function, *sizes, 0, stream.handle, ctypes.addressof(pointer)))

    return Operation(counters, run)
