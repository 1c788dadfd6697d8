"""Restates a kernel's graph in the few operations that NumPy has.

Positions and table indices become arithmetic on coordinates, and every reduction becomes sums and maxima.
Besides primitives, constants and casts, that leaves:

- "coordinate": the place along axis `detail`
- "load": an element of slot `detail`, which has no table; or the slot's number
- "take": element number `args[0]` of the memory that slot `detail` spans; out of range, any of them
- "reduce": the "sum" or "max" of `args[0]`, as the node's dtype
"""

import functools
from collections.abc import Sequence

import numpy as np

from minidl.backend.core import layout, nodes
from minidl.backend.core.dtypes import DType, bool_, float64, int64
from minidl.backend.core.kernel import Kernel, Slot, Store, rewritten
from minidl.backend.core.nodes import Node, cast, constant, node


def simplified(kernel: Kernel) -> list[Store]:
    """The kernel's stores. One that had indices has one, as "take" does, and a condition that keeps it in range."""

    def rule(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old.op == "load":
            return _load(kernel, old, args)
        if old.op == "part":
            return _part(args[0], old.detail, kernel.inner_size)
        if old.op == "relu":
            return _apply("maximum", args[0], 0)
        return args[0] if old.op == "detached" or (old.op == "floor" and old.dtype.kind != "f") else None

    stores = list(rewritten(kernel.stores, rule))
    for number, store in enumerate(stores):
        if store.indices:
            place, inside = _locate(kernel, kernel.slots[store.slot], store.indices)
            stores[number] = store._replace(indices=(place,), condition=nodes.both(store.condition, inside))
    return stores


def span(kernel: Kernel, slot: Slot) -> tuple[int, int]:
    """The range of elements that a slot can reach through its table, relative to its first."""
    sizes, strides = zip(*slot.table)
    own = tuple(size if stride else 1 for size, stride in zip(kernel.shape, slot.strides, strict=True))
    return layout.extent(own + sizes, slot.strides + strides)


def _apply(name: str, first: Node, second: Node | float, dtype: DType | None = None) -> Node:
    other = second if isinstance(second, Node) else constant(second, first.dtype)
    return node(name, (first, other), first.dtype if dtype is None else dtype)


def _offset(start: Node, terms: Sequence[tuple[Node, int]]) -> Node:
    """start + the sum of value * stride."""
    for value, stride in terms:
        if stride:
            value = cast(value, start.dtype)
            start = _apply("add", start, value if stride == 1 else _apply("multiply", value, stride))
    return start


def _coordinates(slot: Slot, dtype: DType) -> list[tuple[Node, int]]:
    return [(node("coordinate", (), dtype, axis), stride) for axis, stride in enumerate(slot.strides) if stride]


def _indexed(slot: Slot, indices: Sequence[Node]) -> list[tuple[Node, int]]:
    return [(index, stride) for index, (_, stride) in zip(indices, slot.table)]


def _locate(kernel: Kernel, slot: Slot, indices: Sequence[Node]) -> tuple[Node, Node]:
    """A table element's number within the slot's span, and whether the indices are in range."""
    tests = []
    for index, (size, _) in zip(indices, slot.table):
        index = index if size < 2**31 else cast(index, int64)
        tests += [node("less_equal", (constant(0, index.dtype), index), bool_), _apply("less", index, size, bool_)]
    within = _offset(constant(-span(kernel, slot)[0], int64), _indexed(slot, indices))
    place = _apply("add", within, _offset(constant(0, int64), _coordinates(slot, int64)))
    return place, functools.reduce(nodes.both, tests)


def _load(kernel: Kernel, load: Node, indices: Sequence[Node]) -> Node | None:
    slot = kernel.slots[load.detail]
    if not slot.memory:
        number = node("load", (), load.dtype, load.detail)
        return _offset(number, _coordinates(slot, load.dtype) + _indexed(slot, indices))
    if not indices:
        return None
    zero = constant(0, load.dtype)
    if span(kernel, slot) == (0, 0):
        return zero
    place, inside = _locate(kernel, slot, indices)
    return node("where", (inside, node("take", (place,), load.dtype, load.detail), zero), load.dtype)


def _reduce(name: str, x: Node, dtype: DType | None = None) -> Node:
    return node("reduce", (x,), x.dtype if dtype is None else dtype, name)


def _part(reduction: Node, number: int, count: int) -> Node:
    name, x = reduction.detail, reduction.args[0]
    if name in ("sum", "max"):
        return _reduce(name, x)
    if name == "argmax":
        top, place = _reduce("max", x), reduction.args[1]
        wins = _apply("or", _apply("equal", x, top, bool_), _apply("not_equal", x, x, bool_))
        lowest = constant(np.iinfo(place.dtype).min, place.dtype)
        reversed_place = node("where", (wins, node("invert", (place,), place.dtype), lowest), place.dtype)
        return (top, node("invert", (_reduce("max", reversed_place),), place.dtype))[number]
    if name == "softmax":
        top = _apply("maximum", _reduce("max", x), float(np.finfo(x.dtype).min))
        return (top, _reduce("sum", node("exp", (_apply("subtract", x, top),), x.dtype)))[number]
    mean = cast(_apply("divide", _reduce("sum", x, float64), count), x.dtype)
    deviation = _apply("subtract", x, mean)
    return (mean, _apply("divide", _reduce("sum", _apply("multiply", deviation, deviation)), count))[number]
