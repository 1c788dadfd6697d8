"""Any work as jobs: by a generator of its own, or else by the lowering that serves every device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from minidl.backend.calls import Argsort, Attention, Convolution, Fused, Matmul, Recurrence, Scan
from minidl.backend.core import dtypes, layout
from minidl.backend.core.call import Call, Work
from minidl.backend.core.compute import identity
from minidl.backend.core.device import lowered
from minidl.backend.core.kernel import Launch, rewritten
from minidl.backend.core.nodes import cast, load
from minidl.backend.core.view import View
from minidl.backend.llvm.attention import attention_jobs
from minidl.backend.llvm.convolution import convolution_jobs
from minidl.backend.llvm.depthwise import depthwise_jobs, is_depthwise
from minidl.backend.llvm.epilogues import as_matrix
from minidl.backend.llvm.jobs import Job, Machine, temporary
from minidl.backend.llvm.kernels import formula_jobs, kernel_jobs
from minidl.backend.llvm.products import Kept, matmul_jobs
from minidl.backend.llvm.sorting import argsort_jobs, scan_jobs


def jobs_for(work: Work, machine: Machine, kept: Kept | None = None) -> Iterator[Job]:
    """The jobs in order. Buffers in their words that are not the work's own are temporaries."""
    if isinstance(work, Launch):
        yield from kernel_jobs(work)
        return
    fused = work if isinstance(work, Fused) and can_fuse(work) else None
    call: Any = fused.call if fused else work
    if isinstance(call, Matmul | Convolution) and call.inputs[0].dtype in dtypes.HALVES:
        yield from _in_float32(call, machine, fused, kept)
    elif isinstance(call, Matmul):
        yield from matmul_jobs(call, machine, fused, kept)
    elif isinstance(call, Convolution):
        yield from (depthwise_jobs if is_depthwise(call) else convolution_jobs)(call, machine, fused)
    elif isinstance(call, Attention):
        yield from attention_jobs(
            call, lambda one, alone: jobs_for(one, machine._replace(threads=1) if alone else machine)
        )
    elif isinstance(call, Argsort):
        yield from argsort_jobs(call)
    elif isinstance(call, Scan):
        yield from scan_jobs(call)
    else:
        kept = Kept(call.inputs[0]) if isinstance(call, Recurrence) and call.length > 1 else None
        for simpler in lowered(call)[0]:
            shares = kept and isinstance(simpler, Matmul) and simpler.inputs[1].buffer is kept.b.buffer
            yield from jobs_for(simpler, machine, kept if shares else None)


def can_fuse(fused: Fused) -> bool:
    """Whether each task of the call makes one block of the epilogue's rows and columns."""
    call = fused.call
    if isinstance(call, Convolution):
        whole = call.groups == 1 and (call.role == "forward" or max(call.stride) == 1)
        fits = call.role != "weight" and (whole or is_depthwise(call))
    else:
        fits = isinstance(call, Matmul) and call.outputs[0].shape[0] == 1
    rounds_apart = call.inputs[0].dtype in dtypes.HALVES and fused.keeps_result
    return fits and not rounds_apart and as_matrix(fused) is not None


def _in_float32(call: Call, machine: Machine, fused: Fused | None, kept: Kept | None) -> Iterator[Job]:
    """The call on wide copies. An epilogue reads the wide result, and rounds it itself."""

    def wide(view: View) -> View:
        strides = view.element_strides  # An epilogue's kernel relies on those of the result.
        strides = strides if fused and view is call.outputs[0] else layout.dense_strides(view.shape, strides)
        return temporary(view, (layout.extent(view.shape, strides)[1],), dtypes.float32).restride(view.shape, strides)

    inputs, outputs = [*map(wide, call.inputs)], tuple(map(wide, call.outputs))
    for number, view in enumerate(call.inputs):
        if number == 1 and kept and kept.wide is not None:
            inputs[1] = kept.wide
        else:
            yield from formula_jobs(identity, view, out=inputs[number])
    if kept:
        kept.wide = inputs[1]
    work: Call = replace(call, inputs=tuple(inputs), outputs=outputs)
    if fused:
        kernel, number, dtype = fused.epilogue, fused.result_slot, call.outputs[0].dtype
        slots, arguments = list(kernel.slots), list(fused.work.arguments)
        slots[number], arguments[number] = slots[number]._replace(dtype=dtypes.float32), outputs[0]
        stores = rewritten(kernel.stores, lambda old, _: cast(old, dtype) if old is load(number, dtype) else None)
        epilogue = Launch(replace(kernel, slots=tuple(slots), stores=stores), arguments)
        work = Fused.of(work, epilogue, fused.row_axes, keeps_result=False)
    yield from jobs_for(work, machine, kept)
    for view, copy in list(zip(call.outputs, outputs))[bool(fused) :]:
        yield from formula_jobs(identity, copy, out=view)
