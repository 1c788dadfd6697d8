"""The graph that a formula becomes. Equal subtrees are one object, so identity is equality."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from minidl.backend.core.dtypes import DType, bool_, wide


class Node:
    """One value in a formula. `dtype` is the type it is computed in, so it is never a 16-bit float.

    Besides the names of primitives, `op` is one of:

    - "constant": the number `detail`
    - "load": an element of operand `detail`; `args` index the operand's table axes, and out of range gives 0
    - "cast": the argument converted, or rounded, to the dtype `detail`
    - "reduce": the reduction named `detail` over the inner axes; read only through "part"
    - "part": result number `detail` of a reduction
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "is_load", "op")

    def __init__(self, op: str, args: tuple[Node, ...], dtype: DType, detail: Any) -> None:
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail
        self.is_load = op == "load"


Rule: TypeAlias = Callable[[Node, tuple[Node, ...]], Node | None]
_Value = TypeVar("_Value")
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()


def interned(key: tuple[Any, ...], value: _Value) -> _Value:
    """The living object that was first given with this key, or else `value`."""
    with _lock:
        return _interned.setdefault(key, value)


def node(op: str, args: tuple[Node, ...], dtype: DType, detail: Any = None) -> Node:
    """The one node with these fields."""
    # A constant goes by its text, which tells 0.0 from -0.0 and makes NaN equal itself.
    key = (op, tuple(map(id, args)), dtype, repr(detail) if op == "constant" else detail)
    return _interned.get(key) or interned(key, Node(op, args, dtype, detail))


def load(slot: int, dtype: DType, indices: tuple[Node, ...] = ()) -> Node:
    """An element of operand number `slot`."""
    return node("load", indices, wide(dtype), slot)


def constant(value: float, dtype: DType) -> Node:
    """`value` as `dtype` would hold it."""
    with np.errstate(all="ignore"):
        return node("constant", (), wide(dtype), np.array(value).astype(dtype).astype(wide(dtype)).item())


def cast(value: Node, dtype: DType) -> Node:
    """`value` converted to `dtype`. A cast to a 16-bit float rounds, and stays float32 for further arithmetic."""
    if value.dtype == dtype or (value.op == "cast" and value.detail == dtype):
        return value
    if value.op == "constant":
        return constant(value.detail, dtype)
    if value.op == "where" and any(branch.op == "constant" for branch in value.args[1:]):
        condition, chosen, other = value.args
        return node("where", (condition, cast(chosen, dtype), cast(other, dtype)), wide(dtype))
    return node("cast", (value,), wide(dtype), dtype)


def both(first: Node | None, second: Node) -> Node:
    """The conjunction of two conditions, of which the first may be absent."""
    return second if first is None else node("and", (first, second), bool_)


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Every node under `roots`, arguments first. The arguments of a node that `enter` refuses are not visited."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            done[current] = None
        elif current not in done:
            stack.append((current, True))
            if enter(current):
                stack.extend((argument, False) for argument in reversed(current.args))
    return list(done)


def rewrite(roots: Iterable[Node], rule: Rule) -> dict[Node, Node]:
    """Map each node to its replacement: `rule(node, new_arguments)`, or where that is None, the same operation."""
    replaced: dict[Node, Node] = {}
    for old in walk(roots):
        args = tuple(replaced[argument] for argument in old.args)
        new = rule(old, args)
        if new is None:
            new = old
            if args != old.args:
                new = cast(args[0], old.detail) if old.op == "cast" else node(old.op, args, old.dtype, old.detail)
        replaced[old] = new
    return replaced


def loads(roots: Iterable[Node]) -> list[Node]:
    """The loads under `roots`."""
    return [found for found in walk(roots) if found.is_load]
