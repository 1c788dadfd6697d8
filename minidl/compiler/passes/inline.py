"""Substitutes a map into the kernels that read its result, where recomputing it costs less than storing it."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.backend.core import dtypes, nodes
from minidl.backend.core.kernel import Access, Kernel, Launch, Slot, footprint, rewritten
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import cost_of
from minidl.compiler.rewriting import is_sound, rebuilt, reshaped, split_axes, stored_value
from minidl.compiler.trace import Trace, Uses, reads, sole_store, writes

_CHEAP = 32  # Instructions an element that hide behind its memory traffic.
_LOAD = 16  # Instructions that a load from memory is worth.
_LAUNCH = 2**24  # Instructions, over all threads, that take about as long as one more launch.


def inline_maps(trace: Trace) -> None:
    """Going forwards, so that a chain of maps collapses into its last reader. `dead` removes what is left unread."""
    uses, items = Uses(trace.items), trace.items
    for place, producer in enumerate(items):
        if not isinstance(producer, Launch) or producer.kernel.reduces or not sole_store(producer):
            continue
        (buffer,) = writes(producer)
        if buffer.memory is not None or len(uses.writers[buffer]) > 1 or buffer in reads(producer):
            continue
        readers = {later: items[later] for later in uses.readers[buffer] if later > place}
        possible = {
            later: reader
            for later, reader in readers.items()
            if isinstance(reader, Launch) and uses.unchanged(reads(producer), place, later)
        }
        fused = {}
        if trace.is_temporary(buffer) and len(possible) == len(readers) and _pays(producer, [*possible.values()], True):
            fused = {later: _substituted(producer, reader) for later, reader in possible.items()}
        if not fused or None in fused.values():
            fused = {
                later: _substituted(producer, one) for later, one in possible.items() if _pays(producer, [one], False)
            }
        for later, work in fused.items():
            if work is not None:
                for source in set(reads(work)) - set(reads(items[later])):
                    bisect.insort(uses.readers[source], later)
                items[later] = work


def _pays(producer: Launch, readers: Sequence[Launch], spares_the_store: bool) -> bool:
    """Weigh the bytes and instructions of recomputing in `readers` against those of loading."""
    (buffer,), size, cost = writes(producer), producer.kernel.size, cost_of(producer.kernel.nodes)
    saved, added, evaluations, broadcast = (buffer.nbytes + _traffic(producer, ())) * spares_the_store, 0.0, 0, False
    for reader in readers:
        kernel = reader.kernel
        for number in (load.detail for load in kernel.loads if reader.accesses[load.detail].buffer is buffer):
            slot = kernel.slots[number]
            count = kernel.size if slot.table or any(slot.strides[axis] for axis in kernel.inner) else kernel.outer_size
            evaluations += count
            repeats = count * slot.dtype.itemsize / max(buffer.nbytes, 1)
            if repeats > 1 and count * cost > _LAUNCH and _slows(producer, slot, repeats):
                return False
            broadcast |= count > 4 * footprint(kernel.shape, slot.strides) and not slot.table
            saved += kernel.bytes_of(number)
            added += _traffic(producer, reads(reader)) * kernel.bytes_of(number) / buffer.nbytes
    if not spares_the_store:
        return cost == 0 or (added < saved / 2 and cost <= _CHEAP and not broadcast and buffer.nbytes > 2**18)
    if evaluations <= size or cost * evaluations <= _LAUNCH and len(producer.kernel.nodes) * len(readers) <= 128:
        return True
    return cost <= (_CHEAP if size == 1 or not broadcast else 2) and (added <= saved or size == 1)


def _slows(producer: Launch, slot: Slot, repeats: float) -> bool:
    """Whether a reader that meets each element many times would wait for its instructions, and not for memory."""
    kernel = producer.kernel
    large = [kernel.slots[one.detail] for one in kernel.loads if kernel.bytes_of(one.detail) >= kernel.size]
    if not slot.table:  # Neighbouring threads would no longer read neighbours.
        return any(one.strides != kernel.slots[kernel.written[0]].strides for one in large)
    # A thread that takes a square of windows evaluates each element about this often.
    return repeats**0.5 * max(cost_of(kernel.nodes), _LOAD * len(large)) > 3 * _LOAD


def _traffic(producer: Launch, loaded_anyway: Sequence[object]) -> int:
    kernel, accesses = producer.kernel, producer.accesses
    return sum(kernel.bytes_of(one.detail) for one in kernel.loads if accesses[one.detail].buffer not in loaded_anyway)


class _Position(NamedTuple):
    """Where a load lies among a producer's axes: its `start`, and for each of its own axes, (axis there, step)."""

    start: list[int]
    moves: list[tuple[int, int]]


def _locate(producer: Kernel, axes: Sequence[tuple[int, int]], offset: int) -> _Position | None:
    """None unless every coordinate stays within its axis, which makes this the only way to reach those addresses."""
    radix = producer.slots[producer.written[0]].strides
    if not radix:
        return _Position([], [(0, 0)] * len(axes))
    start = [offset // step % size for size, step in zip(producer.shape, radix, strict=True)]
    lowest, highest, moves = list(start), list(start), []
    for size, stride in axes:
        if not stride or size == 1:
            moves.append((0, 0))
            continue
        axis = max((axis for axis, step in enumerate(radix) if step <= abs(stride)), key=radix.__getitem__)
        step, remainder = divmod(stride, radix[axis])
        if remainder:
            return None
        (highest if step > 0 else lowest)[axis] += step * (size - 1)
        moves.append((axis, step))
    inside = min(lowest) >= 0 and all(top < size for top, size in zip(highest, producer.shape, strict=True))
    return _Position(start, moves) if inside else None


def _substituted(producer: Launch, reader: Launch) -> Launch | None:
    """`reader` computing for itself what it loaded from `producer`; None if it cannot."""
    buffer, _, target = producer.accesses[producer.kernel.written[0]]
    numbers = [number for number, access in enumerate(reader.accesses) if access.buffer is buffer]
    fastest = math.prod(reader.kernel.shape[-1:])
    for number in numbers:
        reader = reshaped(reader, split_axes(reader.kernel.shape, reader.kernel.slots[number].strides, target.strides))
    positions = {}
    for number in numbers:
        _, offset, slot = reader.accesses[number]
        position = _locate(producer.kernel, [*zip(reader.kernel.shape, slot.strides, strict=True), *slot.table], offset)
        if position is None or slot.dtype != target.dtype:
            return None
        positions[number] = position
    accesses = list(reader.accesses)

    def substitute(old: Node, indices: tuple[Node, ...]) -> Node | None:
        if not old.is_load or old.detail not in positions:
            return None
        return _value_at(producer, positions[old.detail], reader.kernel.slots[old.detail], indices, accesses)

    stores = rewritten(reader.kernel.stores, substitute)
    fused = rebuilt(reader, stores, accesses, names=producer.kernel.names + reader.kernel.names)
    # A small map is not worth cutting a large kernel's fastest axis into pieces too short for whole vectors.
    large = reader.kernel.size >= max(_LAUNCH // 16, 16 * producer.kernel.size)
    if large and fused.kernel.shape and math.gcd(fused.kernel.shape[-1], 8) < math.gcd(fastest, 8):
        return None
    return fused if is_sound(fused, reader, reads(producer)) else None


def _value_at(
    producer: Launch, position: _Position, load: Slot, indices: tuple[Node, ...], accesses: list[Access]
) -> Node:
    """A producer's value at the element that `load` reads. What that loads is added to `accesses`."""

    def follow(old: Node, own_indices: tuple[Node, ...]) -> Node | None:
        if not old.is_load:
            return None
        buffer, offset, slot = producer.accesses[old.detail]
        strides = [slot.strides[axis] * step if step else 0 for axis, step in position.moves]
        offset += sum(at * stride for at, stride in zip(position.start, slot.strides, strict=True))
        indexed = zip(indices, load.table, strides[len(load.strides) :], strict=True)
        moving = [(index, (size, stride)) for index, (size, _), stride in indexed if stride]
        table = (*(axis for _, axis in moving), *slot.table)
        accesses.append(Access(buffer, offset, slot._replace(strides=tuple(strides[: len(load.strides)]), table=table)))
        return nodes.load(len(accesses) - 1, old.dtype, (*(index for index, _ in moving), *own_indices))

    value, inside = stored_value(producer.kernel, producer.kernel.stores[0]), None
    value = nodes.rewrite([value], follow)[value]
    for index, (size, _) in zip(indices, load.table, strict=True):
        wide = nodes.cast(index, dtypes.promote(index.dtype, dtypes.index_dtype(size)))
        inside = nodes.both(inside, nodes.node("less_equal", (nodes.constant(0, wide.dtype), wide), dtypes.bool_))
        inside = nodes.both(inside, nodes.node("less", (wide, nodes.constant(size, wide.dtype)), dtypes.bool_))
    return (
        value if inside is None else nodes.node("where", (inside, value, nodes.constant(0, value.dtype)), value.dtype)
    )
