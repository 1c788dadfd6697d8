"""Moves a bias, or a bias's gradient, into the matrix product beside them."""

from dataclasses import replace

from minidl.backend.calls import Matmul
from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Access, Launch, Slot
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import View
from minidl.compiler.trace import Trace, Uses, reads, sole_store, writes

_MOST_SUMMED = 2**20  # Summing slows a product down. Past this it is better done by the kernel that makes the factor.
_LONGEST_SUM = 2**11  # A product that sums is not split along its depth, so a long one leaves most of the GPU idle.


def absorb_biases(trace: Trace) -> None:
    """Before other passes fuse their kernels with others."""
    uses, items = Uses(trace.items), trace.items
    gone = set()
    for place, product in enumerate(items):
        if not isinstance(product, Matmul) or product.outputs[0].shape[0] != 1 or product.sums is not None:
            continue
        result = product.outputs[0].buffer
        private = trace.is_temporary(result) and len(uses.writers[result]) == len(uses.readers[result]) == 1
        for later in [*uses.readers[result][:private], *uses.readers[product.inputs[0].buffer]]:
            work = items[later]
            if later <= place or later in gone or not isinstance(work, Launch) or not sole_store(work):
                continue
            (target,) = writes(work)
            if not uses.unchanged(reads(product), place, later + 1) or target in reads(work):
                continue
            if private and (fused := _with_bias(product, work)):
                items[later] = fused
                gone.add(place)
                break
            if trace.is_planned(target) and len(uses.writers[target]) == 1 and (fused := _with_sums(product, work)):
                items[place] = fused
                gone.add(later)
                break
    trace.items = [item for place, item in enumerate(items) if place not in gone]


def _with_bias(product: Matmul, work: Launch) -> Work | None:
    kernel, (result,), (target,) = work.kernel, product.outputs, writes(work)
    value, slot = kernel.stores[0].value, kernel.slots[kernel.stores[0].slot]

    def is_result(node: Node) -> bool:
        return node.is_load and work.accesses[node.detail] == Access(result.buffer, result.offset, slot)

    if product.bias is not None or result.dtype != product.inputs[0].dtype or target.nbytes != result.buffer.nbytes:
        return None
    if value.op == "add" and kernel.shape == result.shape[1:]:
        for first, second in (value.args, value.args[::-1]):
            if is_result(first) and second.is_load and kernel.slots[second.detail] == Slot(True, result.dtype, (0, 1)):
                bias = work.arguments[second.detail].restride(result.shape[2:], (1,))
                if bias.buffer is not result.buffer and slot.strides == result.element_strides[1:]:
                    return replace(product, inputs=(*product.inputs, bias), outputs=(result.moved(target),))
    return None


def _with_sums(product: Matmul, work: Launch) -> Work | None:
    """A weight's gradient is transpose(g) @ x, and its bias's is the sum of that first factor over k."""
    kernel, (sums,), factor = work.kernel, work.outputs, product.inputs[0]
    if product.bias is not None or not sums.dtype == factor.dtype == product.outputs[0].dtype:
        return None
    if [node.op for node in kernel.nodes] != ["load", "reduce", "part"] or kernel.nodes[1].detail != "sum":
        return None
    summed = Access(factor.buffer, factor.offset, Slot(True, factor.dtype, (factor.element_strides[2], 1)))
    if (kernel.shape, kernel.inner, work.accesses[0]) != (factor.shape[:0:-1], (0,), summed):
        return None
    if factor.element_strides[1] != 1 or kernel.size > _MOST_SUMMED or factor.shape[2] > _LONGEST_SUM:
        return None
    return replace(product, outputs=(*product.outputs, View(sums.buffer, factor.dtype, factor.shape[1:2], (1,))))
