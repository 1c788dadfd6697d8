"""The opaque calls, in NumPy."""

from functools import singledispatch

import numpy as np

from minidl.backend.calls import Argsort, Scan
from minidl.backend.core.call import Call
from minidl.backend.core.device import lowered
from minidl.backend.core.kernel import Launch
from minidl.backend.cpu.collectives import communicate
from minidl.backend.cpu.convolution import convolve
from minidl.backend.cpu.interpreter import run_kernel
from minidl.backend.cpu.memory import host
from minidl.backend.cpu.products import multiply


@singledispatch
def run_call(call: Call) -> None:
    """Do the work of `call` now: by the function registered for its kind, or else by its lowering."""
    works, temporaries = lowered(call)
    for buffer in temporaries:
        buffer.memory = np.empty(buffer.nbytes, np.uint8)
    for work in works:
        run_kernel(work) if isinstance(work, Launch) else run_call(work)


@run_call.register
def _argsort(call: Argsort) -> None:
    host(call.outputs[0])[...] = np.argsort(host(call.inputs[0]), kind="stable")


@run_call.register
def _scan(call: Scan) -> None:
    values, *segments = map(host, call.inputs)
    sums = host(call.outputs[0])
    if not segments:
        sums[...] = np.cumsum(values, axis=1, dtype=np.float64 if values.dtype.kind == "f" else None)
        return
    sums[...] = values
    reach = 1
    while (joined := np.flatnonzero(segments[0][reach:] == segments[0][:-reach])).size:
        sums[:, joined + reach] += sums[:, joined]
        reach *= 2


run_call.register(multiply)
run_call.register(convolve)
run_call.register(communicate)
