"""Which kernels compute a formula and its gradients, and what the first keep for the second.

The formulas here all read from one list: the operands, the results, the results' gradients, the fraction of a row that
one element is, and last the sums over rows that the gradients need.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.compute import name_of, symbol_for
from minidl.backend.core.derivative import gradients, outermost, reduced, varying
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import Formula
from minidl.backend.core.scalar import Scalar, Traced, argument, as_scalar

Kind = tuple[Any, ...]  # An operand that becomes a symbol is (dtype, weak, shape, strides); any other is (itself,).


def _loading(values: Sequence[Scalar], slots: Mapping[Node, int]) -> list[Scalar]:
    """`values` with some nodes loaded from `slots`, and not computed."""
    new = nodes.rewrite(
        [value._node for value in values], lambda old, _: nodes.load(slots[old], old.dtype) if old in slots else None
    )
    return [Scalar(new[value._node], value.dtype, value._weak) for value in values]


class _Graphs:
    """A formula's results and its gradients for the operands at `places`, whatever the sizes.

    After the formula's own `count` results come the values per row that its map or its gradients read.
    """

    def __init__(self, formula: Formula, kinds: tuple[Kind, ...], moving: Shape, places: Shape, fused: bool) -> None:
        self.symbols = [
            argument(place, *kind) if len(kind) > 1 else symbol_for(place, *kind) for place, kind in enumerate(kinds)
        ]
        returned = formula(*self.symbols)
        self.single = not isinstance(returned, tuple | list)
        self.results = [as_scalar(one) for one in ([returned] if self.single else returned)]
        self.count, self.places, self._moving = len(self.results), places, moving
        roots = [result._node for result in self.results]
        self.cuts, self.varying = reduced(roots, moving), varying(roots, moving)
        self.derive = functools.cache(self._derive)
        if self.cuts:
            wanted = [] if fused else outermost([root for root in roots if root in self.varying], self.cuts)
            wanted += self._worth_keeping()
            self.results += [Scalar(node) for node in dict.fromkeys(wanted) if node not in self.stored()]
        seeded = {tuple(number < count for number in range(len(self.results))) for count in (self.count, math.inf)}
        found = [one._node for present in seeded for one in self.derive(present).values()]
        self.reads = sorted(load.detail for load in nodes.loads(found))

    def stored(self) -> dict[Node, int]:
        """Where each value per row lies that a result holds unrounded."""
        return {
            result._node: slot
            for slot, result in enumerate(self.results, len(self.symbols))
            if result._node not in self.varying and not result._node.is_load and result.dtype == result._node.dtype
        }

    def moving(self) -> set[int]:
        """The slots of the operands, results and gradients that vary along a row."""
        own = [slot for slot, result in enumerate(self.results, len(self.symbols)) if result._node in self.varying]
        return {*self._moving, *own, *(slot + len(self.results) for slot in own)}

    def _worth_keeping(self) -> list[Node]:
        """What the gradients would otherwise reduce again, or work out again at every element."""
        found = [one._node for one in self._derive((True,) * self.count, keep=False).values()]
        moving, done = varying(found, self.moving()), {node.args for node in self.cuts if node.op == "part"}
        parts = {node for node in nodes.walk(found) if node.op == "part" and node.args in done}
        known = {
            node
            for node in {arg for user in moving for arg in user.args} & reduced(found, self.moving())
            if all(one in parts for one in nodes.walk([node]) if one.op == "part")
            and all(load.detail < len(self.symbols) for load in nodes.loads([node]))
        }
        return outermost(found, known | parts)

    def _derive(self, present: tuple[bool, ...], keep: bool = True) -> dict[int, Scalar]:
        """The gradient for each place that has one, if the results that are `present` have gradients."""
        first, count = len(self.symbols), len(self.results)
        seeds = [
            (result._node, nodes.load(first + count + number, result.dtype))
            for number, result in enumerate(self.results)
            if present[number] and dtypes.is_float(result.dtype)
        ]
        sources = [self.symbols[place] for place in self.places]
        share = argument(first + 2 * count, dtypes.float64, weak=True)
        graphs = gradients(seeds, [source._node for source in sources], self.moving(), share)
        stored, found = self.stored() if keep and self.cuts else {}, {}
        for place, source, graph in zip(self.places, sources, graphs, strict=True):
            if graph is not None:
                gradient = self._from_result(Scalar(nodes.cast(graph, source._node.dtype), source.dtype), source)
                found[place] = _loading([gradient], stored)[0] if stored else gradient
        return found

    def _from_result(self, gradient: Scalar, source: Scalar) -> Scalar:
        """Where the result alone gives the gradient (ReLU, exp, softmax), the input need not be kept."""
        result = self.results[0]._node
        if self.count > 1 or (self.cuts and result not in self.varying):
            return gradient
        if result.op == "cast" and result.detail == source.dtype and self.cuts:
            result = result.args[0]
        (shorter,) = _loading([gradient], {result: len(self.symbols)})
        reads = [source._node in nodes.loads([one._node]) for one in (gradient, shorter)]
        return shorter if reads == [True, False] else gradient


_graphs = functools.lru_cache(maxsize=4096)(_Graphs)


class Step(NamedTuple):
    """One kernel over `shape`, with a result for each target. It reduces over `axis`, or else sums over `summed`."""

    formula: Traced
    targets: Sequence[Any]
    shape: Shape
    axis: Shape = ()
    summed: Shape = ()
    like: Shape | None = None


class Plan:
    """The kernels for one formula on operands of these kinds, with gradients for those at `places`.

    `forward` is empty if the formula runs as it is. `operands` and `results` are those that the gradients read.
    """

    def __init__(
        self, formula: Formula, kinds: tuple[Kind, ...], axis: Shape, shape: Shape, places: Shape, fused: bool
    ) -> None:
        self.name, self._kinds, self._axis, self._fused = name_of(formula), kinds, axis, fused
        self._whole = whole = layout.broadcast_shapes(shape, *(kind[2] for kind in kinds if len(kind) > 1))
        self._row = tuple(1 if one in axis else size for one, size in enumerate(whole))
        self.share = 1 / max(math.prod(whole[one] for one in axis), 1)
        moving = tuple(
            place
            for place, kind in enumerate(kinds)
            if len(kind) > 1 and any(self._padded(kind[2])[one] != 1 for one in axis)
        )
        self._moving, self.graphs = moving, _graphs(formula, tuple(kind[:2] for kind in kinds), moving, places, fused)
        first, results = len(kinds), self.graphs.results
        self.operands = [slot for slot in self.graphs.reads if slot < first]
        self.results = [slot - first for slot in self.graphs.reads if 0 <= slot - first < len(results)]
        self.backward = functools.cache(self._backward)

        mapped = [] if fused else [number for number, one in enumerate(results) if one._node in self.graphs.varying]
        rest = [number for number in range(len(results)) if number not in mapped]
        self.forward: list[Step] = []
        if rest and (mapped or len(results) > self.graphs.count):
            name = f"{self.name}_statistics" if mapped else self.name
            self.forward.append(Step(Traced(name, [results[number] for number in rest]), rest, whole, axis))
        if rest and mapped:
            values = _loading([results[number] for number in mapped], self.graphs.stored())
            self.forward.append(Step(Traced(self.name, values), mapped, whole))

    def _padded(self, shape: Shape) -> Shape:
        return (1,) * (len(self._whole) - len(shape)) + shape

    def _backward(self, present: tuple[bool, ...], needed: tuple[bool, ...]) -> tuple[Step | None, list[Step]]:
        """The kernel for the sums over rows, if any; and those for the gradients, whose targets are (place, shape)."""
        found = {place: one for place, one in self.graphs.derive(present).items() if needed[place]}
        roots, slots, name = [one._node for one in found.values()], self.graphs.moving(), f"{self.name}_grad"
        sums, first = outermost(roots, reduced(roots, slots)), None
        whole_rows = all(self._kinds[place][2] == self._whole for place in found) and varying(roots, slots) >= {*roots}
        axis = self._axis if sums and self._fused and whole_rows else ()
        if sums and not axis:
            first = Step(Traced(f"{name}_sums", [*map(Scalar, sums)]), (), self._whole, self._axis)
            start = len(self._kinds) + 2 * len(present) + 1
            found = dict(zip(found, _loading([*found.values()], {node: at for at, node in enumerate(sums, start)})))
        groups: dict[tuple[Any, ...], list[int]] = {}
        for place, gradient in found.items():
            shape, strides = self._kinds[place][2:]
            over = self._whole if place in self._moving else self._row
            summed = tuple(one for one, size in enumerate(self._padded(shape)) if size != over[one])
            # Alone, a map can be inlined into its readers; and the gradients of a reduction share most of their work.
            together = self._axis and not gradient._node.is_load
            like = layout.broadcast_strides(shape, strides, len(over))
            groups.setdefault((over, axis, summed, like, None if together else place), []).append(place)
        return first, [
            Step(Traced(name, [found[one] for one in group]), [(one, self._kinds[one][2]) for one in group], *key[:-1])
            for key, group in groups.items()
        ]


plan_for = functools.lru_cache(maxsize=4096)(Plan)
