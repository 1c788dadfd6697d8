"""Gives a product or a convolution the kernel that reads its result, where the device can use it."""

import math

from minidl.backend.calls import Fused
from minidl.backend.core import layout
from minidl.backend.core.call import Call
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import LateBuffer
from minidl.compiler.ordering import Order
from minidl.compiler.rewriting import reshaped, split_axes
from minidl.compiler.trace import Trace, Uses, reads, writes


def fuse_epilogues(trace: Trace) -> None:
    """After the kernels have merged, so that an epilogue is as large as it can be."""
    items, uses, order = list(trace.items), Uses(trace.items), Order(trace.items)
    for place, call in enumerate(trace.items):
        if not isinstance(call, Call) or call.column_axis is None:
            continue
        result = call.outputs[0].buffer
        kept = not trace.is_temporary(result) or len(uses.readers[result]) > 1
        for later in uses.readers[result] if len(uses.writers[result]) == 1 else ():
            work = items[later]
            if later < place or not isinstance(work, Launch) or not order.can_join(place, later):
                continue
            moving = trace.indirect.intersection((*reads(work), *writes(work)))
            if not all(isinstance(buffer, LateBuffer) for buffer in moving):
                continue
            if (fused := _fused(call, call.column_axis, work, kept)) and call.device.fuses(fused):
                order.join(later, place)
                items[later] = fused
                break
    trace.items = [items[place] for place in order]


def _fused(call: Call, column_axis: int, work: Launch, keeps_result: bool) -> Fused | None:
    result, kernel = call.outputs[0], work.kernel
    if any(store.condition or store.indices or store.flag for store in kernel.stores):
        return None
    if {*writes(work)} & {*reads(call), *writes(call)} or {*reads(work)} & {*writes(call)[1:]}:
        return None
    access, *others = (access for access in work.accesses if access.buffer is result.buffer)
    if others or access.slot.table or (access.offset, access.slot.dtype) != (result.offset, result.dtype):
        return None
    matrix = list(zip(result.shape, result.element_strides, strict=True))
    columns, _ = matrix.pop(column_axis)
    pitch = min((stride for size, stride in matrix if size > 1), default=columns)
    strides = access.slot.strides
    axes = sorted(split_axes(kernel.shape, strides, [pitch]), key=lambda axis: -axis.stride(strides))
    row_axes = sum(axis.stride(strides) >= pitch for axis in axes)
    rows, rest = (tuple(axis.size for axis in part) for part in (axes[:row_axes], axes[row_axes:]))
    in_order = [*(pitch * stride for stride in layout.dense_strides(rows)), *layout.dense_strides(rest)]
    if [axis.stride(strides) for axis in axes] != in_order or math.prod(rest) != columns:
        return None
    work = reshaped(work, axes)
    by_columns = work.kernel.inner == tuple(range(row_axes)) and len(work.kernel.passes.reductions) == 1
    if kernel.size != math.prod(result.shape) or ((kernel.inner or kernel.reduces) and not by_columns):
        return None
    return Fused.of(call, work, row_axes, keeps_result)
