"""Runs any generated kernel with NumPy.

What is small is computed once, whole. The rest is computed block by block, in a sweep. A reduction that spans blocks
leaves a partial result in each, so whatever needs it waits for a later sweep.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.core import nodes
from minidl.backend.core.kernel import Kernel, Launch, Store, roots_of
from minidl.backend.core.nodes import Node
from minidl.backend.cpu import blocks, functions, threads
from minidl.backend.cpu.blocks import Block
from minidl.backend.cpu.memory import host
from minidl.backend.cpu.simplify import simplified, span

# Values go by their node, operands by the number of their slot, and the block by this key.
_BLOCK = "block"
_ALL = slice(None)
Values = dict[Any, Any]


class _Step(NamedTuple):
    """values[result] = function(*values[arguments]), after which the values of `expired` are let go."""

    result: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    expired: tuple[Node, ...] = ()


class _Stage(NamedTuple):
    """Steps on whole values, and then a sweep: steps on each block of the values `given`, which leave `partial`s."""

    whole: list[_Step]
    given: list[tuple[Any, frozenset[int]]]
    sweep: list[_Step]
    partial: list[Node]


def run_kernel(work: Launch) -> None:
    """Evaluate the kernel's graph and make its stores."""
    cache = work.kernel.cache
    if _Evaluation not in cache:
        cache[_Evaluation] = _Evaluation(work.kernel.collapsed)
    with np.errstate(all="ignore"):
        cache[_Evaluation].run(work.arguments)


def _follow(steps: Iterable[_Step], values: Values) -> None:
    for result, function, arguments, expired in steps:
        values[result] = function(*[values[argument] for argument in arguments])
        for old in expired:
            del values[old]


class _Evaluation:
    """A kernel, prepared once as lists of NumPy calls."""

    def __init__(self, collapsed: Kernel) -> None:
        kernel, sizes = blocks.arrange(collapsed)
        shape = kernel.shape
        self._kernel, self._sizes = kernel, sizes
        self._cut = frozenset(axis for axis, size in enumerate(shape) if sizes[axis] < size)
        self._split = not self._cut.isdisjoint(kernel.inner)
        self._blocks = list(blocks.blocks(shape, sizes)) if self._cut else []
        self._operands = [self._operand(slot) for slot in range(len(kernel.slots))]
        stores = simplified(kernel)
        graph = nodes.walk(roots_of(stores))
        self._start: Values = {node: np.array(node.detail, node.dtype) for node in graph if node.op == "constant"}
        self._start[_BLOCK] = Block(tuple(slice(0, size) for size in shape), shape, ())
        # Where several elements may store to one place, the order of the blocks decides which of them wins.
        self._ordered = any(store.indices or (store.flag and store.value.op != "constant") for store in stores)

        self._axes: dict[Any, frozenset[int]] = {  # Those along which each value varies.
            number: frozenset(axis for axis, step in enumerate(slot.strides) if step and slot.memory and not slot.table)
            for number, slot in enumerate(kernel.slots)
        }
        self._ready: dict[Node, int] = {}  # The first stage in which each node can be computed.
        self._whole: set[Node] = set()
        for node in graph:
            self._classify(node)
        self._stages = self._staged([node for node in graph if node.op != "constant"], stores)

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

    def _classify(self, node: Node) -> None:
        axes = frozenset[int]().union(*(self._axes[argument] for argument in node.args))
        ready = max((self._ready[argument] for argument in node.args), default=0)
        if node.op == "reduce":
            axes, ready = axes.difference(self._kernel.inner), ready + self._split
            whole = self._split or not self._cut
        else:
            axes = self._axes[node.detail] if node.op == "load" else axes
            axes = frozenset([node.detail]) if node.op == "coordinate" else axes
            whole = self._whole.issuperset(node.args) and self._is_small(axes)
        self._axes[node], self._ready[node] = axes, ready
        if whole:
            self._whole.add(node)

    def _is_small(self, axes: frozenset[int]) -> bool:
        if self._cut.isdisjoint(axes) or (self._split and axes.isdisjoint(self._kernel.inner)):
            return True
        return math.prod(self._kernel.shape[axis] for axis in axes) <= blocks.BLOCK

    def _staged(self, graph: list[Node], stores: list[Store]) -> list[_Stage]:
        merged = [node for node in graph if node.op == "reduce" and self._split]
        last = max((self._ready[node] for node in merged), default=0)
        final = [one for one in stores if self._whole.issuperset(one.roots) and self._is_small(self._axes[one.slot])]
        swept = [store for store in stores if store not in final]
        # A store may overwrite what an earlier sweep reads, so all wait for the last one.
        storing = max([last - 1, 0, *(self._ready[root] for root in roots_of(swept))])
        # A bare load is a view of memory, which another store may overwrite.
        self._copied = {root for root in roots_of(stores) if root.op == "load" and len(stores) > 1}
        stages = [_Stage([_storing(store) for store in final], [], [], [])]
        needed = set(roots_of(final))  # By later stages.
        for stage in reversed(range(last + 1)):
            partial = [node for node in merged if self._ready[node] == stage + 1]
            sweep = self._sweep(partial, swept if stage == storing else [])
            used = dict.fromkeys(key for step in sweep for key in step.arguments)
            given = [(key, self._axes[key]) for key in used if key in self._whole or type(key) is int]
            whole = [node for node in graph if node in self._whole and self._ready[node] == stage]
            stages.insert(0, _Stage(self._steps(whole, needed.union(used)), given, sweep, partial))
            needed.update(used, *(node.args for node in whole))
        return stages

    def _sweep(self, partial: list[Node], stores: list[Store]) -> list[_Step]:
        roots = [*(node.args[0] for node in partial), *roots_of(stores)]
        graph = nodes.walk(roots, enter=lambda node: node not in self._whole)
        steps = self._steps([node for node in graph if node not in self._whole], self._whole.union(roots))
        for node in partial:
            function = functools.partial(_leave_partial, node, self._kernel.inner, self._axes[node])
            steps.append(_Step(None, function, (node.args[0], _BLOCK, node)))
        return steps + [_storing(store) for store in stores]

    def _steps(self, graph: list[Node], kept: set[Node]) -> list[_Step]:
        """Steps that compute `graph`, and let go of its values that are not `kept`."""
        steps = [self._step(node) for node in graph]
        last_reader = {argument: step.result for step in steps for argument in step.arguments}
        passing = set(graph) - kept
        for number, (node, function, arguments, _) in enumerate(steps):
            expired = [one for one in dict.fromkeys(node.args) if one in passing and last_reader.get(one) is node]
            # A result takes the place of an argument that nothing else needs, which is already in the cache.
            spare = [one for one in expired if functions.takes_out(node) and self._can_hold(one, node)]
            steps[number] = _Step(node, function, (*arguments, *spare[:1]), tuple(expired))
        return steps

    def _can_hold(self, old: Node, new: Node) -> bool:
        return old.op != "load" and old.dtype == new.dtype and self._axes[old] == self._axes[new] != frozenset()

    def _step(self, node: Node) -> _Step:
        dtype, inner = node.dtype, self._kernel.inner
        if node.op == "load":
            convert = np.array if node in self._copied else np.asarray
            return _Step(node, functools.partial(convert, dtype=dtype, order="C"), (node.detail,))
        if node.op == "take":
            return _Step(node, functools.partial(_take, dtype), (node.detail, *node.args))
        if node.op == "coordinate":
            return _Step(node, functools.partial(_coordinate, node), (_BLOCK,))
        if node.op == "reduce" and self._split:
            return _Step(node, lambda parts: _reduce(node, inner, parts, parts.shape), (node,))
        if node.op == "reduce":
            return _Step(node, lambda x, block: _reduce(node, inner, x, block.sizes), (*node.args, _BLOCK))
        return _Step(node, functions.function_for(node), node.args)

    def run(self, arguments: Sequence[Any]) -> None:
        """Do the kernel's work on these arguments."""
        values = self._start.copy()
        for number, operand in enumerate(self._operands):
            values[number] = operand(arguments[number])
        for stage in self._stages:
            _follow(stage.whole, values)
            if stage.sweep:
                values.update({node: self._partials(node) for node in stage.partial})
                sweep = functools.partial(self._run_block, stage, values)
                threads.for_each(sweep, self._blocks, ordered=self._ordered)

    def _partials(self, node: Node) -> Any:
        """Room for a reduction's result in each block."""
        shape = [size if axis in self._axes[node] else 1 for axis, size in enumerate(self._kernel.shape)]
        for axis in self._kernel.inner:
            shape[axis] = math.ceil(self._kernel.shape[axis] / self._sizes[axis])
        return np.empty(shape, np.float64 if node.detail == "sum" and node.dtype.kind == "f" else node.dtype)

    def _run_block(self, stage: _Stage, whole: Values, block: Block) -> None:
        values: Values = {_BLOCK: block}
        for key, axes in stage.given:
            values[key] = whole[key]
            if key not in stage.partial and not self._cut.isdisjoint(axes):
                values[key] = whole[key][*[cut if axis in axes else _ALL for axis, cut in enumerate(block.cuts)]]
        _follow(stage.sweep, values)


def _storing(store: Store) -> _Step:
    function: Any = functions.scatter if store.indices else functions.flag if store.flag else functions.store
    return _Step(None, function, (store.slot, *store.roots))


def _take(dtype: Any, memory: Any, places: Any) -> Any:
    return memory.take(places, mode="clip").astype(dtype, copy=False)


def _coordinate(node: Node, block: Block) -> Any:
    cut = block.cuts[node.detail]
    shape = [-1 if axis == node.detail else 1 for axis in range(len(block.cuts))]
    return np.arange(cut.start, cut.stop, dtype=node.dtype).reshape(shape)


def _reduce(node: Node, inner: Any, x: Any, sizes: Any) -> Any:
    return functions.reduce(node.detail, inner, x, sizes, node.dtype).astype(node.dtype, copy=False)


def _leave_partial(node: Node, inner: Any, axes: frozenset[int], x: Any, block: Block, partials: Any) -> None:
    place = [cut if axis in axes else _ALL for axis, cut in enumerate(block.cuts)]
    for axis in inner:
        place[axis] = slice(block.numbers[axis], block.numbers[axis] + 1)
    partials[*place] = functions.reduce(node.detail, inner, x, block.sizes, node.dtype)
