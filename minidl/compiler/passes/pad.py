"""Pads the rows of a matrix product's 16-bit operands to 16 bytes, which the fast tensor-core kernels need."""

import math
from dataclasses import replace

from minidl.backend.calls import Matmul
from minidl.backend.core import dtypes
from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, View
from minidl.compiler.rewriting import copy_of, rebuilt
from minidl.compiler.trace import Trace, Uses

_UNIT = 8  # Elements.
# The products that each element must enter, if its copy is a kernel of its own. Rows of even length gain less.
_WORTH_A_COPY = (512, 128)
_WORTH_A_LAUNCH = 2**26  # And the products in all.


def pad_rows(trace: Trace) -> None:
    """An awkward operand passes through a padded temporary. Later passes fuse the copy with a kernel beside it."""
    uses = Uses(trace.items)
    copies: dict[tuple[object, ...], View] = {}
    items: list[Work] = []

    def pays(view: View, work: int, neighbours: list[int]) -> bool:
        fuses = trace.is_temporary(view.buffer) and all(isinstance(trace.items[one], Launch) for one in neighbours)
        odd = (max(view.element_strides[1:]) | view.offset) % 2
        return fuses or work >= max(_WORTH_A_LAUNCH, _WORTH_A_COPY[odd] * math.prod(view.shape))

    for place, item in enumerate(trace.items):
        if not isinstance(item, Matmul) or item.inputs[0].dtype not in dtypes.HALVES:
            items.append(item)
            continue
        inputs, result = list(item.inputs), item.outputs[0]
        work = math.prod(result.shape) * inputs[0].shape[2]
        for number, factor in enumerate(inputs[:2]):
            padded = _padded(factor)
            if padded is not None and pays(factor, work, uses.writers[factor.buffer]):
                # A factor and its transpose share one copy.
                axes = frozenset(zip(factor.shape, factor.element_strides, padded.element_strides))
                key = (factor.buffer, factor.offset, axes, uses.version(factor.buffer, place))
                if copies.setdefault(key, padded) is padded:
                    items.append(_copy(factor, padded))
                inputs[number] = padded.moved(copies[key].buffer)
        padded = _padded(result)
        if padded is not None and pays(result, work, uses.readers[result.buffer]):
            items += [replace(item, inputs=tuple(inputs), outputs=(padded, *item.outputs[1:])), _copy(padded, result)]
        else:
            items.append(replace(item, inputs=tuple(inputs)))
    trace.items = items


def _padded(view: View) -> View | None:
    """A temporary for the same matrices with each row aligned; None if they already are, or are only vectors."""
    (count, *sizes), (between, *strides) = view.shape, view.element_strides
    fast = 1 if strides[1] == 1 else 0
    if 1 in sizes or (count > 1 and not between) or not any(one % _UNIT for one in (strides[1 - fast], view.offset)):
        return None
    row = -(-sizes[fast] // _UNIT) * _UNIT
    matrix = row * sizes[1 - fast]
    buffer = Buffer(view.buffer.device, count * matrix * view.dtype.itemsize)
    return View(buffer, view.dtype, view.shape, (matrix if count > 1 else 0, *((row, 1) if fast else (1, row))))


def _copy(source: View, target: View) -> Launch:
    work = copy_of(source, target)
    return rebuilt(work, work.kernel.stores, names=["pad"])
