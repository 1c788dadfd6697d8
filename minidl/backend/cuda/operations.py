"""The interface between the device and the code for each type of call."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minidl.backend.core.call import Call
from minidl.backend.core.view import View

if TYPE_CHECKING:
    from minidl.backend.cuda.device import CudaDevice

# For each type of call, the module of this package that runs it. It is imported on first use, and defines
# `prepare(device, call, tune) -> Operation | None`, where None asks for the call to be lowered to simpler work.
# `prepare` may depend on no more than the call's `signature`. It and `Operation.run` are called with the device's
# context current and its lock held.
MODULES = {"Matmul": "matmul", "Convolution": "convolution", "RawKernel": "raw_kernel"}
MODULES |= {"Argsort": "sorting", "Scan": "sorting", "Collective": "collectives"}

VECTOR_BYTES = 16  # No kernel needs more alignment than this.


class Operation(NamedTuple):
    """A call made ready for any addresses.

    `run(addresses, scratch, stream)` queues it on a PyCUDA stream, which may be capturing a graph. It gets the
    addresses of the inputs followed by the outputs, and that of `scratch` bytes to use as it likes.
    """

    scratch: int
    run: Callable[[Sequence[int], int, Any], None]


def prepare(device: CudaDevice, call: Call, tune: bool) -> Operation | None:
    """The operation for a call; if `tune`, the fastest that can be found."""
    kind = type(call).__name__
    if kind not in MODULES:
        raise NotImplementedError(f"{device} cannot run {kind} calls. Move the operands to the CPU.")
    return importlib.import_module(f"{__package__}.{MODULES[kind]}").prepare(device, call, tune)


def signature(call: Call) -> tuple[Any, ...]:
    """All of a call but where its operands are. An unplanned buffer counts as aligned, as it will be."""
    layouts = [(view.dtype, view.shape, view.element_strides, view.address % VECTOR_BYTES) for view in operands(call)]
    return call.settings, len(call.inputs), *layouts


def operands(call: Call) -> tuple[View, ...]:
    """The inputs followed by the outputs."""
    return (*call.inputs, *call.outputs)
