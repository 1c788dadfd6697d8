"""Runs any generated kernel with NumPy, a whole array at a time. It needs no compilation, and is the tests' oracle."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.core import nodes
from minidl.backend.core.kernel import Kernel, Launch, roots_of
from minidl.backend.core.nodes import Node
from minidl.backend.core.primitives import PRIMITIVES
from minidl.backend.cpu.memory import Host, host
from minidl.backend.cpu.simplify import simplified, span

_SHORT_SUM = 32  # Longer sums of floats are made in float64.


def run_kernel(work: Launch) -> None:
    """Evaluate the kernel's graph and make its stores."""
    cache = work.kernel.cache
    if _Evaluation not in cache:
        cache[_Evaluation] = _Evaluation(work.kernel.collapsed)
    cache[_Evaluation].run(work.arguments)


class _Evaluation:
    """A kernel, prepared once as a list of NumPy calls. Values go by their node, and operands by their slot."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._stores = kernel, simplified(kernel)
        self._operands = [self._operand(slot) for slot in range(len(kernel.slots))]
        graph, roots = nodes.walk(roots_of(self._stores)), set(roots_of(self._stores))
        last_reader = {argument: node for node in graph for argument in node.args if argument not in roots}
        self._steps = [
            (node, self._function(node, node in roots), (node.detail,) * (node.op in ("load", "take")) + node.args, old)
            for node in graph
            for old in [{argument for argument in node.args if last_reader.get(argument) is node}]
        ]

    def _operand(self, number: int) -> Callable[[Any], Any]:
        """The function from a slot's argument to what NumPy works on."""
        slot = self._kernel.slots[number]
        if not slot.memory:
            return slot.dtype.type
        if slot.table:
            low, high = span(self._kernel, slot)
            return lambda view: host(view.restride((high - low,), (1,), low))
        sizes = tuple(size if stride else 1 for size, stride in zip(self._kernel.shape, slot.strides))
        if not any(slot.strides):
            return functools.partial(host, shape=(), strides=())
        return functools.partial(host, shape=sizes, strides=slot.strides)

    def _function(self, node: Node, stored: bool) -> Callable[..., Any]:
        dtype, shape = node.dtype, self._kernel.shape
        match node.op:
            case "constant":
                number = np.array(node.detail, dtype)
                return lambda: number
            case "load":  # A bare load is a view of memory, which another store may overwrite.
                return functools.partial(np.array if stored and len(self._stores) > 1 else np.asarray, dtype=dtype)
            case "take":
                return lambda memory, places: memory.take(places, mode="clip").astype(dtype, copy=False)
            case "coordinate":
                own = [size if axis == node.detail else 1 for axis, size in enumerate(shape)]
                return lambda: np.arange(shape[node.detail], dtype=dtype).reshape(own)
            case "cast":
                return lambda x: x.astype(node.detail).astype(dtype, copy=False)
            case "reduce":
                return functools.partial(_reduce, node, self._kernel)
            case "float_bits":
                return lambda x: PRIMITIVES[node.op].numpy(x).copy()
        return PRIMITIVES[node.op].numpy

    def run(self, arguments: Sequence[Any]) -> None:
        """Do the kernel's work on these arguments."""
        values: dict[Any, Any] = {number: find(arguments[number]) for number, find in enumerate(self._operands)}
        for node, function, keys, expired in self._steps:
            values[node] = function(*[values[key] for key in keys])
            for old in expired:
                del values[old]
        for store in self._stores:
            write: Any = _scatter if store.indices else _flag if store.flag else _store
            write(values[store.slot], *[values[root] for root in store.roots])


def _reduce(node: Node, kernel: Kernel, x: Any) -> Any:
    spanned = tuple(size if axis in kernel.inner else 1 for axis, size in enumerate(kernel.shape))
    if x.ndim < len(spanned) or math.prod([x.shape[axis] for axis in kernel.inner]) != kernel.inner_size:
        x = np.broadcast_to(x, np.broadcast_shapes(spanned, x.shape))
    kind = x.dtype.kind
    if node.detail == "max":
        lowest = False if kind == "b" else -np.inf if kind == "f" else np.iinfo(x.dtype).min
        return np.maximum.reduce(x, kernel.inner, keepdims=True, initial=lowest)
    dtype = np.float64 if kind == "f" and kernel.inner_size > _SHORT_SUM else node.dtype
    return np.add.reduce(x, kernel.inner, dtype, keepdims=True).astype(node.dtype, copy=False)


def _store(target: Host, value: Any, condition: Any = True) -> None:
    np.copyto(target, value, casting="unsafe", where=condition)


def _flag(target: Host, value: Any, condition: Any = np.True_) -> None:
    """Write the first `value` at which `condition` holds, if any."""
    if condition.any():
        value, condition = np.broadcast_arrays(value, condition)
        target[...] = value[condition][0]


def _scatter(target: Host, value: Any, place: Any, condition: Any) -> None:
    place, value, condition = np.broadcast_arrays(place, value, condition)
    target[place[condition]] = value[condition]
