"""Merges kernels that walk the same data: side by side, onto a reduction's result, or as a further pass over a row."""

import bisect
import heapq
from collections import defaultdict
from dataclasses import replace
from typing import cast

from minidl.backend.core import nodes
from minidl.backend.core.kernel import Axis, Kernel, Launch, footprint, rewritten
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.view import Buffer
from minidl.compiler.ordering import WORTH_A_BATCH, Order
from minidl.compiler.rewriting import is_sound, rebuilt, split_axes, stored_value
from minidl.compiler.trace import Trace, reads, writes

_NEIGHBOURS = 8  # How many of a buffer's nearest users are tried, which keeps the pass linear.


def merge_kernels(trace: Trace) -> None:
    """Largest first: a merge of small kernels could come between two large ones and keep them apart.

    Among equals, a kernel goes first with one that reads its result.
    """
    items, order = dict(enumerate(trace.items)), Order(trace.items)
    users: dict[Buffer, list[int]] = defaultdict(list)  # Sorted.
    queue: list[tuple[list[int], bool, int, int]] = []

    def offer(place: int) -> None:
        work = items[place]
        if not isinstance(work, Launch):
            return
        for buffer in {*reads(work), *writes(work)}:
            listed = users[buffer]
            at = bisect.bisect(listed, place)
            around = listed[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
            listed.insert(at, place)
            if buffer.memory is None or buffer.nbytes > 8:  # Status words are shared by kernels with nothing in common.
                for other in heapq.nsmallest(_NEIGHBOURS, around, key=lambda other: abs(other - place)):
                    sizes = sorted((-work.kernel.size, -cast(Launch, items[other]).kernel.size))
                    first, second = sorted((place, other))
                    heapq.heappush(queue, (sizes, first not in order.before.get(second, ()), first, second))

    for place in items:
        offer(place)
    tried = set()
    while queue:
        _, _, first, second = heapq.heappop(queue)
        if first not in items or second not in items or not order.can_join(first, second):
            continue
        earlier, later = items[first], items[second]
        assert isinstance(earlier, Launch) and isinstance(later, Launch)
        if (earlier, later) in tried:
            continue
        tried.add((earlier, later))
        merged = _merged(later, earlier) if order.precedes(second, first) else _merged(earlier, later)
        if merged is not None:
            for place, work in ((first, earlier), (second, later)):
                for buffer in {*reads(work), *writes(work)}:
                    del users[buffer][bisect.bisect_left(users[buffer], place)]
            order.join(first, second)
            items[first] = merged
            del items[second]
            offer(first)
    trace.items = [items[place] for place in order]


def _merged(first: Launch, second: Launch) -> Launch | None:
    """One launch that does `first` and then `second`, or None."""
    flags = {work.accesses[store.slot] for work in (first, second) for store in work.kernel.stores if store.flag}
    shared = [
        (number, one.slot.strides, other.slot.strides)
        for number, one in enumerate(first.accesses)
        for other in second.accesses
        if one.buffer and (one.buffer, one.offset, one.slot.dtype) == (other.buffer, other.offset, other.slot.dtype)
        if not one.slot.table and not other.slot.table and one not in flags
    ]
    shared.sort(key=lambda pair: (-first.kernel.bytes_of(pair[0]), pair[0] not in first.kernel.written))
    for number, mine, theirs in shared:
        sides = (first.kernel, mine), (second.kernel, theirs)
        spans = any(footprint(kernel.shape, strides) >= max(kernel.size, 1) for kernel, strides in sides)
        if not spans and first.accesses[number].buffer not in writes(first):
            continue
        if (first.batch is not None or second.batch is not None) and first.kernel.bytes_of(number) < WORTH_A_BATCH:
            return None
        aligned = _aligned(first.kernel, mine, second.kernel, theirs)
        if aligned and (merged := _joined(Launch(aligned[0], first.arguments), Launch(aligned[1], second.arguments))):
            return merged
    return None


def _aligned(first: Kernel, one: Shape, second: Kernel, other: Shape) -> tuple[Kernel, Kernel] | None:
    """Both kernels over the same axes, such that the strides `one` and `other` meet the same element at each point."""
    axes = zip(first.shape + second.shape, one + other, strict=True)
    boundaries = [abs(stride) * factor for size, stride in axes for factor in (1, size)]
    (mine, my_rest), (theirs, their_rest) = _by_stride(first, one, boundaries), _by_stride(second, other, boundaries)
    if [key for key, _ in mine] != [key for key, _ in theirs] or len(dict(mine)) < len(mine):
        return None
    # The axes along which the shared element stands still are either paired up, or one kernel's own inner axes.
    if my_rest and their_rest:
        if [axis.size for axis in my_rest] != [axis.size for axis in their_rest]:
            return None
    else:
        owner, guest = (first, second) if my_rest else (second, first)
        rest = my_rest or their_rest
        if rest and ({axis.source for axis in rest} != set(owner.inner) or guest.inner or guest.reduces):
            return None
        absent = [Axis(axis.size, None) for axis in rest]
        my_rest, their_rest = my_rest or absent, their_rest or absent
    first = first.reshaped([*(axis for _, axis in mine), *my_rest])
    second = second.reshaped([*(axis for _, axis in theirs), *their_rest])
    if first.inner != second.inner and all(kernel.inner or kernel.reduces for kernel in (first, second)):
        return None
    inner = first.inner or second.inner
    return replace(first, inner=inner), replace(second, inner=inner)


def _by_stride(kernel: Kernel, strides: Shape, boundaries: list[int]) -> tuple[list[tuple[Shape, Axis]], list[Axis]]:
    """The split axes along which `strides` move, keyed by (stride, size), and those along which they do not."""
    axes = split_axes(kernel.shape, strides, boundaries)
    moving: list[tuple[Shape, Axis]] = [((one.stride(strides), one.size), one) for one in axes if one.stride(strides)]
    return sorted(moving, reverse=True), [axis for axis in axes if not axis.stride(strides)]


def _joined(first: Launch, second: Launch) -> Launch | None:
    """Two launches over the same axes as one, in which values pass in registers."""
    kernel, written, shift = first.kernel, writes(first), len(first.arguments)
    plain = (store for store in kernel.stores if not store.condition and not store.indices)
    forwarded = {first.accesses[store.slot]: stored_value(kernel, store) for store in plain}
    loaded = (second.accesses[load.detail] for load in second.kernel.loads)
    if any(access.buffer in written and access not in forwarded for access in loaded):
        return None
    flags = [first.accesses[store.slot] for store in kernel.stores if store.flag]
    stored = ((second.accesses[store.slot], store.flag) for store in second.kernel.stores)
    if any(access.buffer in written and not (flag and access in flags) for access, flag in stored):
        return None

    def feed(old: Node, indices: tuple[Node, ...]) -> Node | None:
        if not old.is_load:
            return None
        return forwarded.get(second.accesses[old.detail]) or nodes.load(old.detail + shift, old.dtype, indices)

    fed = tuple(store._replace(slot=store.slot + shift) for store in rewritten(second.kernel.stores, feed))
    names = kernel.names + second.kernel.names
    merged = rebuilt(first, kernel.stores + fed, first.accesses + second.accesses, names=names)
    if not all(is_sound(merged, part, writes(part)) for part in (first, second)):
        return None
    if _scatters(merged.kernel) and not any(_scatters(part.kernel) for part in (first, second)):
        return None
    before = max(1, *(len(part.kernel.passes.reductions) for part in (first, second)))
    return merged if len(merged.kernel.passes.reductions) <= before or _can_reread(merged.kernel) else None


def _scatters(kernel: Kernel) -> bool:
    """Whether a large reduction stores each element far from its neighbours, which a map of its own would avoid."""
    stored = (kernel.slots[number].strides for number in kernel.written)
    return kernel.reduces and kernel.size >= 2**20 and any(all(strides) and abs(strides[-1]) > 4 for strides in stored)


def _can_reread(kernel: Kernel) -> bool:
    """Whether a further pass comes from the cache: rows that one block holds, and enough of them to fill the GPU."""
    inner, rows = kernel.inner_size, kernel.inner == tuple(range(len(kernel.shape)))[-len(kernel.inner) :]
    return kernel.size <= 2**14 or inner <= 16 or (rows and (inner <= 2**13 or kernel.outer_size >= 64))
