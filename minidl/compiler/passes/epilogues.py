"""Moves a bias, a ReLU and a bias's gradient into the matrix product beside them."""

from dataclasses import replace

from minidl.backend.core.calls import Matmul, Work
from minidl.backend.core.kernel import Access, Launch, Slot
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import View
from minidl.compiler.trace import Trace, Uses, reads, sole_store, writes


def fuse_epilogues(trace: Trace) -> None:
    """The fused product takes the place of the loop that it absorbs, so that a further one can follow."""
    uses, items = Uses(trace.items), trace.items
    gone = set()
    for place, product in enumerate(items):
        if not isinstance(product, Matmul) or product.outputs[0].shape[0] != 1 or len(product.outputs) > 1:
            continue
        result = product.outputs[0].buffer
        private = trace.is_temporary(result) and len(uses.writers[result]) == len(uses.readers[result]) == 1
        for later in [*uses.readers[result][:private], *uses.readers[product.inputs[0].buffer]]:
            loop = items[later]
            if later <= place or later in gone or not isinstance(loop, Launch) or not sole_store(loop):
                continue
            (target,) = writes(loop)
            if not uses.unchanged(reads(product), place, later + 1) or target in reads(loop):
                continue
            if private and (fused := _followed_by(product, loop)):
                items[later] = fused
                gone.add(place)
                break
            if trace.is_planned(target) and len(uses.writers[target]) == 1 and (fused := _with_sums(product, loop)):
                items[place] = fused
                gone.add(later)
                break
    trace.items = [item for place, item in enumerate(items) if place not in gone]


def _followed_by(product: Matmul, loop: Launch) -> Work | None:
    kernel, (result,), (target,) = loop.kernel, product.outputs, writes(loop)
    value, slot = kernel.stores[0].value, kernel.slots[kernel.stores[0].slot]

    def is_result(node: Node) -> bool:
        return node.is_load and loop.accesses[node.detail] == Access(result.buffer, result.offset, slot)

    if product.relu or result.dtype != product.inputs[0].dtype or target.nbytes != result.buffer.nbytes:
        return None
    outputs = (result.moved(target),)
    if value.op == "relu" and is_result(value.args[0]):
        return replace(product, outputs=outputs, relu=True)
    if value.op == "add" and len(product.inputs) == 2 and kernel.shape == result.shape[1:]:
        for first, second in (value.args, value.args[::-1]):
            if is_result(first) and second.is_load and kernel.slots[second.detail] == Slot(True, result.dtype, (0, 1)):
                bias = loop.arguments[second.detail].restride(result.shape[2:], (1,))
                if bias.buffer is not result.buffer and slot.strides == result.element_strides[1:]:
                    return replace(product, inputs=(*product.inputs, bias), outputs=outputs)
    return None


def _with_sums(product: Matmul, loop: Launch) -> Work | None:
    """A weight's gradient is transpose(g) @ x, and its bias's is the sum of that first factor over k."""
    kernel, (sums,), factor = loop.kernel, loop.outputs, product.inputs[0]
    if len(product.inputs) > 2 or product.relu or not sums.dtype == factor.dtype == product.outputs[0].dtype:
        return None
    if [node.op for node in kernel.nodes] != ["load", "reduce", "part"] or kernel.nodes[1].detail != "sum":
        return None
    summed = Access(factor.buffer, factor.offset, Slot(True, factor.dtype, (factor.element_strides[2], 1)))
    if (kernel.shape, kernel.inner, loop.accesses[0]) != (factor.shape[:0:-1], (0,), summed):
        return None
    if factor.element_strides[1] != 1:
        return None
    return replace(product, outputs=(*product.outputs, View(sums.buffer, factor.dtype, factor.shape[1:2], (1,))))
