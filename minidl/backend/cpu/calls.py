"""Any work in NumPy: kernels by the interpreter, products by the BLAS, and the other calls by their lowerings."""

from collections.abc import Sequence
from functools import singledispatch

import numpy as np

from minidl.backend.calls import Argsort, Convolution, Matmul, Scan
from minidl.backend.core.call import Call, Work
from minidl.backend.core.device import lowered
from minidl.backend.core.kernel import Launch
from minidl.backend.cpu.collectives import communicate
from minidl.backend.cpu.interpreter import run_kernel
from minidl.backend.cpu.memory import Host, host, widened


def interpret(works: Sequence[Work]) -> None:
    """Do `works` now, in order."""
    with np.errstate(all="ignore"):
        for work in works:
            run_kernel(work) if isinstance(work, Launch) else run_call(work)


@singledispatch
def run_call(call: Call) -> None:
    """Do the work of `call` now: by the function registered for its kind, or else by its lowering."""
    works, temporaries = lowered(call)
    for buffer in temporaries:
        buffer.memory = np.empty(buffer.nbytes, np.uint8)
    interpret(works)


@run_call.register
def _multiply(call: Matmul) -> None:
    a, b, *bias = map(widened, call.inputs)
    host(call.outputs[0])[...] = a @ b + bias[0] if bias else a @ b
    if call.sums is not None:
        host(call.sums)[...] = a[0].sum(axis=1, dtype=np.float64)


@run_call.register
def _convolve(call: Convolution) -> None:
    """For each group, a product with a matrix that has a row for each window."""
    first, second = (np.moveaxis(widened(view), 1, -1) for view in call.inputs)
    x, w, y = call.as_xwy(first, second, np.moveaxis(host(call.outputs[0]), 1, -1))
    margins, groups = list(zip(x.shape[1:], call.padding)), call.groups
    padded = np.zeros((len(x), *(size + 2 * pad for size, pad in margins), x.shape[-1]), first.dtype)
    core = padded[:, *(slice(pad, pad + size) for size, pad in margins)]
    batch, *spatial, channel = padded.strides
    strides = [step * factor for factors in (call.stride, call.dilation) for step, factor in zip(spatial, factors)]
    shape = (groups, *y.shape[:-1], *w.shape[1:])
    windows: Host = np.ndarray(shape, padded.dtype, padded, 0, (channel * w.shape[-1], batch, *strides, channel))
    matrix, outputs = w.reshape(groups, len(w) // groups, -1), y.reshape(-1, groups, len(w) // groups).swapaxes(0, 1)
    if call.role == "input":
        patches = (outputs @ matrix).reshape(shape)
        for tap in np.ndindex(w.shape[1:-1]):  # Within one tap nothing overlaps.
            windows[..., *tap, :] += patches[..., *tap, :]
        x[...] = core
        return
    core[...] = x
    patches = windows.reshape(groups, -1, matrix.shape[-1])
    if call.role == "forward":
        outputs[...] = patches @ matrix.mT
    else:
        matrix[...] = outputs.mT @ patches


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
    while (joined := np.nonzero(segments[0][:, reach:] == segments[0][:, :-reach]))[0].size:
        sums[:, reach:][joined] += sums[joined]
        reach *= 2


run_call.register(communicate)
