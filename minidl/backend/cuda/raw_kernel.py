"""Launching a user's own kernel, after checking its arguments against the compiled parameters."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pycuda.driver as cuda
from cuda.bindings import driver

from minidl.backend.calls import RawKernel
from minidl.backend.cuda.context import Context, checked
from minidl.backend.cuda.operations import Candidate, Operation


def candidates(context: Context, call: RawKernel, tune: bool) -> Iterator[Candidate]:
    """The one way to run a launch."""
    yield Candidate("raw", functools.partial(_operation, context, call))


def _operation(context: Context, call: RawKernel) -> Operation:
    with context.capturing:
        function, parameters = _load(context, call.cubin, call.symbol)
    if len(call.arguments) != len(parameters):
        raise TypeError(f"The kernel {call.name} takes {len(parameters)} arguments but got {len(call.arguments)}.")
    template = bytearray(sum(parameters[-1]) if parameters else 0)
    pointers = []
    for number, (argument, (offset, size)) in enumerate(zip(call.arguments, parameters), 1):
        value = argument if isinstance(argument, bytes) else bytes(8)
        if len(value) != size:
            given = f"a scalar of {len(value)}" if isinstance(argument, bytes) else "an array, a pointer of 8"
            raise TypeError(f"Argument {number} of {call.name} takes {size} bytes but got {given}. Match its C type.")
        template[offset : offset + size] = value
        if isinstance(argument, int):
            pointers.append((offset, argument))
    _check_resources(context, call, function)
    grid, block, shared = call.grid, call.block, call.shared

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        for offset, place in pointers:
            template[offset : offset + 8] = addresses[place].to_bytes(8, "little")
        function._launch_kernel(grid, block, template, shared, stream)

    return Operation(0, run)


def _check_resources(context: Context, call: RawKernel, function: Any) -> None:
    attribute = cuda.function_attribute
    threads, limit = math.prod(call.block), function.get_attribute(attribute.MAX_THREADS_PER_BLOCK)
    if threads > limit:
        raise ValueError(f"The kernel {call.name} allows {limit} threads in a block but got {threads}.")
    if call.shared > function.get_attribute(attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES):
        limit = context.card.get_attribute(cuda.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        limit -= function.get_attribute(attribute.SHARED_SIZE_BYTES)
        if call.shared > limit:
            raise ValueError(f"The kernel {call.name} allows {limit} bytes of shared memory but got {call.shared}.")
        function.set_attribute(attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, call.shared)


@functools.cache
def _load(context: Context, cubin: bytes, symbol: str) -> tuple[Any, list[tuple[int, int]]]:
    """The PyCUDA function, and the offset and size of each parameter."""
    # PyCUDA neither reports parameters nor gives out its function's handle, so a second copy is asked.
    module = checked(driver.cuModuleLoadData(cubin))
    try:
        handle = checked(driver.cuModuleGetFunction(module, symbol.encode()))
        parameters: list[tuple[int, int]] = []
        while not (found := driver.cuFuncGetParamInfo(handle, len(parameters)))[0]:
            parameters.append(found[1:])
    finally:
        driver.cuModuleUnload(module)
    return context.function(cubin, symbol), parameters
