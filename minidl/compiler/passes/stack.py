"""Does many small calls as one, on stacked operands. Later passes fuse the copies with the kernels beside them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minidl.backend.calls import Argsort, Matmul, Scan
from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.call import Call, Work
from minidl.backend.core.compute import describe
from minidl.backend.core.dtypes import DType
from minidl.backend.core.kernel import Access, Launch, rewritten
from minidl.backend.core.nodes import Node
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.view import Buffer, View
from minidl.compiler.ordering import Order
from minidl.compiler.rewriting import copy_of, rebuilt, specialised
from minidl.compiler.trace import Trace, Uses, reads, sole_store

_FEWEST = 3  # With fewer, the copies take as many launches as they spare.
_SMALL = 2**20  # Elements that are copied in less time than a product takes to start.


def stack_sorts(trace: Trace) -> None:
    """Independent sorts, or scans, of rows of one length become one: those of all of a model's embedding tables."""
    order = Order(trace.items)
    leaders: dict[Any, int] = {}
    joined: dict[int, list[Call]] = {}
    for place, call in enumerate(trace.items):
        if isinstance(call, Argsort | Scan) and math.prod(call.outputs[0].shape) <= _SMALL:
            kind = (call.settings, *((view.dtype, view.shape[1:]) for view in call.operands))
            if kind not in leaders or not order.join_independent(leaders[kind], place):
                leaders[kind] = place
            joined.setdefault(leaders[kind], []).append(call)
    items: list[Work] = []
    for place in order:
        calls = joined.get(place, [])
        if len(calls) < _FEWEST:
            items += calls or [trace.items[place]]
            continue
        inputs = tuple(_stacked(views, items, trace.new_batch()) for views in zip(*(call.inputs for call in calls)))
        results = [call.outputs[0] for call in calls]
        whole, parts = _room_for(results)
        items += [replace(calls[0], inputs=inputs, outputs=(whole,)), *map(copy_of, parts, results)]
    trace.items = items


def stack_terms(trace: Trace) -> None:
    """A sum of products is one longer product: the gradient of a weight that a loop shares. So is that of its bias."""
    uses = Uses(trace.items)
    last_terms = {places[-1]: places for places in _sums_of_terms(trace, uses) if len(places) >= _FEWEST}
    absorbed = {place for places in last_terms.values() for place in places[:-1]}
    changed: dict[Buffer | None, View | None] = {}  # The whole sum that takes a term's place, or None for zero.
    stacks: dict[Any, View] = {}
    items: list[Work] = []

    def stack(views: Sequence[View], place: int) -> View:
        key = tuple(
            (one.buffer, uses.version(one.buffer, place), one.offset, one.dtype, one.shape, one.element_strides)
            for one in views
        )
        return stacks.get(key) or stacks.setdefault(key, _stacked(views, items, trace.new_batch()))

    for place, item in enumerate(trace.items):
        if place in last_terms:
            factors = zip(*(_factors(trace.items[one]) for one in last_terms[place]))
            items.append(total := _total(item, [stack(views, place) for views in factors]))
            changed[item.outputs[0].buffer] = total.outputs[0]
        elif place in absorbed or (reads(item) and all(changed.get(one, item) is None for one in reads(item))):
            changed[item.outputs[0].buffer] = None
        elif isinstance(item, Launch) and any(buffer in changed for buffer in reads(item)):
            items.append(_reading(item, changed))
        else:
            items.append(item)
    trace.items = items


def _sums_of_terms(trace: Trace, uses: Uses) -> list[list[int]]:
    """The places of like terms that only additions join, and whose factors last until the last of them."""
    # The last addition of the sum in which a buffer ends up, and nowhere else. Several sums may write one buffer.
    totals: dict[Buffer, int] = {}
    found: dict[Any, list[int]] = defaultdict(list)
    for place, item in reversed(list(enumerate(trace.items))):
        result, factors = item.outputs[0], _factors(item)
        if factors and result.buffer in totals:
            rows, widths = factors[0].shape[0], [factor.shape[1] for factor in factors]
            settings = item.settings if isinstance(item, Call) else None
            places = found[totals[result.buffer], settings, factors[0].dtype, *widths]
            pays = rows * sum(widths) <= max(2 * math.prod(widths), _SMALL)
            if pays and uses.unchanged(reads(item), place, places[0] if places else place):
                places.append(place)
        for addend in _addends(item):
            if trace.is_temporary(addend) and len(uses.writers[addend]) == 1 and uses.readers[addend] == [place]:
                totals[addend] = totals.get(result.buffer, place)
    return [places[::-1] for places in found.values()]


def _addends(item: Work) -> list[Buffer]:
    """The buffers that a launch only adds up, each once and element by element."""
    store = sole_store(item)
    if store is None or not isinstance(item, Launch) or len(item.kernel.shape) != 1:
        return []
    kernel = item.kernel
    adds = all(node.op in ("add", "cast", "load") and dtypes.is_float(node.dtype) for node in kernel.nodes)
    is_tree = sum(len(node.args) for node in kernel.nodes) == len(kernel.nodes) - 1
    whole = all(
        buffer and (offset, slot.strides, slot.table, buffer.nbytes) == (0, (1,), (), kernel.size * slot.dtype.itemsize)
        for buffer, offset, slot in item.accesses
    )
    return reads(item) if adds and is_tree and whole else []


def _factors(item: Work) -> list[View]:
    """The two matrices of a plain product or the one of a plain sum, with the summed axis first; else none."""
    if isinstance(item, Matmul) and len(item.operands) == 3 and item.outputs[0].covers_buffer():
        (a, b), (c,) = item.inputs, item.outputs
        turned = a.restride(a.shape[:0:-1], a.element_strides[:0:-1])
        return [turned, b.restride(b.shape[1:], b.element_strides[1:])] if c.shape[0] == 1 else []
    if isinstance(item, Launch) and sole_store(item) and (len(item.kernel.shape), item.kernel.inner) == (2, (0,)):
        found = [(node.op, node.detail) for node in item.kernel.nodes]
        source = item.kernel.slots[0]
        if found == [("load", 0), ("reduce", "sum"), ("part", 0)] and source.memory:
            return [item.arguments[0].restride(item.kernel.shape, source.strides)]
    return []


def _total(term: Work, factors: Sequence[View]) -> Work:
    """The work of `term` on other factors. Its result is not rounded to 16 bits, as the sum of many terms was not."""
    first, widths = factors[0], tuple(factor.shape[1] for factor in factors)
    result = _temporary(first, (1, *widths), dtypes.wide(first.dtype))
    if not isinstance(term, Call):
        return specialised(describe(sum_of, factors, axis=(0,), out=[result])[1])
    rows, (m, n) = first.shape[0], widths
    inputs = first.restride((1, m, rows), (0, 1, m)), factors[1].restride((1, rows, n), (0, n, 1))
    return replace(term, inputs=inputs, outputs=(result,))


def _reading(addition: Launch, changed: dict[Buffer | None, View | None]) -> Launch:
    """An addition without the terms that have gone, and with the whole sum for the last."""
    accesses, zeros = list(addition.accesses), set()
    for number, (buffer, offset, slot) in enumerate(accesses):
        if total := changed.get(buffer):
            accesses[number] = Access(total.buffer, offset, slot._replace(dtype=total.dtype))
        elif buffer in changed:
            zeros.add(number)

    def rule(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old.op == "add" and any(arg.op == "constant" for arg in args):
            return min(args, key=lambda arg: arg.op == "constant")
        return nodes.constant(0, old.dtype) if old.is_load and old.detail in zeros else None

    return rebuilt(addition, rewritten(addition.kernel.stores, rule), accesses)


def _stacked(views: Sequence[View], items: list[Work], batch: int) -> View:
    """The views one after another along their first axis. The copies are added to `items`."""
    whole, parts = _room_for(views)
    items += [replace(copy_of(view, part), batch=batch) for view, part in zip(views, parts, strict=True)]
    return whole


def _room_for(views: Sequence[View]) -> tuple[View, list[View]]:
    """A temporary that can hold the views along its first axis, and the part of it for each."""
    whole = _temporary(views[0], (sum(view.shape[0] for view in views), *views[0].shape[1:]), views[0].dtype)
    starts = itertools.accumulate((math.prod(view.shape) for view in views), initial=0)
    return whole, [whole.restride(view.shape, whole.element_strides, start) for view, start in zip(views, starts)]


def _temporary(beside: View, shape: layout.Shape, dtype: DType) -> View:
    buffer = Buffer(beside.buffer.device, math.prod(shape) * dtype.itemsize)
    return View(buffer, dtype, shape, layout.dense_strides(shape))
