"""Moves a bias, a ReLU and a bias's gradient into the matrix product beside them."""

from dataclasses import replace

from minidl.backend.core.calls import Matmul
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import View
from minidl.compiler.loops import Loop
from minidl.compiler.trace import Item, Trace, Uses, reads, same_place, sole_store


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
            store = sole_store(loop)
            if later <= place or later in gone or not isinstance(loop, Loop) or store is None:
                continue
            if not uses.unchanged(reads(product), place, later + 1) or store.slot.buffer in reads(loop):
                continue
            if private and (fused := _followed_by(product, loop)):
                items[later] = fused
                gone.add(place)
                break
            planned = store.slot.buffer.memory is None and store.slot.buffer not in trace.indirect
            if planned and len(uses.writers[store.slot.buffer]) == 1 and (fused := _with_sums(product, loop)):
                items[place] = fused
                gone.add(later)
                break
    trace.items = [item for place, item in enumerate(items) if place not in gone]


def _followed_by(product: Matmul, loop: Loop) -> Item | None:
    (store,), (result,) = loop.stores, product.outputs

    def is_result(node: Node) -> bool:
        return node.op == "load" and node.detail.buffer is result.buffer and same_place(node.detail, store.slot)

    if product.relu or result.dtype != product.inputs[0].dtype or store.slot.buffer.nbytes != result.buffer.nbytes:
        return None
    value, outputs = store.value, (result.moved(store.slot.buffer),)
    if value.op == "relu" and is_result(value.args[0]):
        return replace(product, outputs=outputs, relu=True)
    if value.op == "add" and len(product.inputs) == 2 and loop.shape == result.shape[1:]:
        for first, second in (value.args, value.args[::-1]):
            bias = second.detail if second.op == "load" else None
            if is_result(first) and bias and bias.buffer and (bias.dtype, *bias[3:]) == (result.dtype, (0, 1), ()):
                vector = View(bias.buffer, bias.dtype, result.shape[2:], (1,), bias.offset)
                if bias.buffer is not result.buffer and store.slot.strides == result.element_strides[1:]:
                    return replace(product, inputs=(*product.inputs, vector), outputs=outputs)
    return None


def _with_sums(product: Matmul, loop: Loop) -> Item | None:
    """A weight's gradient is transpose(g) @ x, and its bias's is the sum of that first factor over k."""
    (store,), factor = loop.stores, product.inputs[0]
    if len(product.inputs) > 2 or product.relu or not store.slot.dtype == factor.dtype == product.outputs[0].dtype:
        return None
    if [node.op for node in loop.nodes] != ["load", "reduce", "part"] or loop.nodes[1].detail != "sum":
        return None
    summed = (factor.buffer, factor.dtype, factor.offset, factor.element_strides[:0:-1], ())
    if (loop.shape, loop.inner, loop.nodes[0].detail) != (factor.shape[:0:-1], (0,), summed) or factor.element_strides[
        1
    ] != 1:
        return None
    return replace(product, outputs=(*product.outputs, View(store.slot.buffer, factor.dtype, factor.shape[1:2], (1,))))
