"""Symbolic differentiation of a formula's graph: forwards through its maps, and backwards over its reductions.

A value is *per row* if it does not vary along the inner axes. Those that come out of a reduction cut the graph into
maps. Each gets a gradient of its own, which is a sum over the row, and hands it on to what it was made from.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from minidl.backend.core import nodes
from minidl.backend.core.dtypes import is_float
from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import fast_exp, where
from minidl.backend.core.primitives import PRIMITIVES
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, as_scalar


def tangent(result: Node, source: Node, change: Node, held: Collection[Node] = ()) -> Node | None:
    """How much `result` moves when `source` moves by `change`, while reductions and `held` stand still; or None.

    Going forwards lets `where` discard the branch not taken: where(x > 0, sqrt(x), 0) has slope 0 at 0, not NaN.
    """

    def follows(node: Node) -> bool:
        return node is not source and node.op != "part" and node not in held and is_float(node.dtype)

    moved = {source: nodes.cast(change, source.dtype)}
    for current in nodes.walk([result], enter=follows):
        if follows(current) and any(arg in moved for arg in current.args):
            step = _step(current, moved)
            if step is not None:
                moved[current] = nodes.cast(step, current.dtype)
    return moved.get(result)


def _step(current: Node, moved: dict[Node, Node]) -> Node | None:
    first, changes = current.args[0], [moved.get(arg) for arg in current.args]
    if current.op == "cast":
        return changes[0]
    if current.op == "where" and changes[1] is not None and changes[2] is not None:
        return nodes.node("where", (first, changes[1], changes[2]), current.dtype)
    if current.op == "multiply" and first.op == "fast_exp" and changes[1] is None and first.args[0] in moved:
        # A multiple of an exponential is its own slope, so a softmax's gradient reads only its result.
        return (Scalar(moved[first.args[0]]) * Scalar(current))._node
    symbols = [Scalar(arg) for arg in current.args]
    return _total(
        as_scalar(rule(Scalar(change), Scalar(current), *symbols))._node
        for rule, change in zip(PRIMITIVES[current.op].tangents, changes, strict=False)
        if rule is not None and change is not None
    )


def _total(terms: Iterable[Node | None]) -> Node | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(_added, present) if present else None


def _added(first: Node, second: Node) -> Node:
    """Terms that are each 0 where the other is not need no addition."""
    if first.op == second.op == "where" and first.args[0] is second.args[0] and first.dtype == second.dtype:
        for one, other in ((first, second), (second, first)):
            if one.args[2] is other.args[1] is nodes.constant(0, one.dtype):
                return nodes.node("where", (*one.args[:2], _unless(one.args[0], other.args[2])), one.dtype)
    return (Scalar(first) + Scalar(second))._node


def _unless(condition: Node, value: Node) -> Node:
    """`value` at the elements where `condition` fails."""

    def settled(old: Node, args: tuple[Node, ...]) -> Node | None:
        return old if old.op == "part" else args[2] if old.op == "where" and old.args[0] is condition else None

    return nodes.rewrite([value], settled)[value]


def varying(roots: Iterable[Node], slots: Collection[int]) -> set[Node]:
    """The nodes that vary along the inner axes, if the operands in `slots` do."""
    return _above(roots, lambda node: node.is_load and node.detail in slots, lambda node: node.op != "part")


def reduced(roots: Sequence[Node], slots: Collection[int]) -> set[Node]:
    """The nodes that are per row, and come out of a reduction."""
    return _above(roots, lambda node: node.op == "part") - varying(roots, slots)


def outermost(roots: Iterable[Node], among: Collection[Node]) -> list[Node]:
    """Those of `among` that the roots reach without passing another."""
    return [node for node in nodes.walk(roots, enter=lambda node: node not in among) if node in among]


def _above(roots: Iterable[Node], test: Callable[[Node], bool], through: Callable[[Node], bool] = bool) -> set[Node]:
    found: set[Node] = set()
    for node in nodes.walk(roots):
        if test(node) or (through(node) and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def gradients(
    seeds: Sequence[tuple[Node, Node]], sources: Sequence[Node], slots: Collection[int], share: Scalar
) -> list[Node | None]:
    """The gradients of `sources`, given `seeds`: pairs of a result and its gradient.

    The operands in `slots` vary along the inner axes, of which one element is the fraction `share`.
    """
    results = [result for result, _ in seeds]
    moving, cuts = varying(results, slots), reduced(results, slots)
    elements: list[tuple[Node, Node]] = []  # Values with a gradient at every element of a row.
    rows: list[tuple[Node, Node]] = []  # Values with one gradient for the row.

    def spread(value: Node, grad: Node) -> None:
        elements.append((value, grad))
        for cut in outermost([value], cuts):
            if is_float(cut.dtype) and (term := tangent(value, cut, grad, cuts)) is not None:
                rows.append((cut, _row_sum(term, slots)._node))

    def gathered(source: Node) -> Node | None:
        inside = None if source in cuts else _total(tangent(value, source, grad, cuts) for value, grad in elements)
        if inside is not None and source not in moving:
            inside = _row_sum(inside, slots)._node
        return _total([inside, *(tangent(value, source, grad) for value, grad in rows)])

    for seed in seeds:
        spread(*seed) if seed[0] in moving else rows.append(seed)
    for state in reversed([node for node in nodes.walk(results) if node.op == "reduce" and is_float(node.dtype)]):
        parts = [nodes.node("part", (state,), state.dtype, number) for number in range(2)]
        found = map(gathered, parts if state.detail == "moments" else parts[:1])
        grads = [None if one is None else Scalar(one) for one in found]
        if (grad := _through(state, [*map(Scalar, parts)], grads, share, moving)) is not None:
            spread(state.args[0], grad)
    return [grad and _with_one_factor(grad, moving, slots) for grad in map(gathered, sources)]


def _with_one_factor(grad: Node, known: Collection[Node], slots: Collection[int]) -> Node:
    """`grad`, with an exponential's factors that are per row multiplied first. The formula computes `known`."""
    moving = varying([grad], slots)

    def regrouped(old: Node, args: tuple[Node, ...]) -> Node | None:
        if old.op != "multiply" or old not in moving or (inner := old.args[0]).op != "multiply" or inner in known:
            return None
        if inner.args[0].op != "fast_exp" or not moving.isdisjoint((inner.args[1], old.args[1])):
            return None
        power, factor = args[0].args
        return (Scalar(power) * (Scalar(factor) * Scalar(args[1])))._node

    return nodes.rewrite([grad], regrouped)[grad]


def _through(
    state: Node, parts: list[Scalar], grads: Sequence[Scalar | None], share: Scalar, known: Collection[Node]
) -> Node | None:
    """The gradient of an element of a reduction's argument, from those of its parts. The formula computes `known`."""
    x, grad = Scalar(state.args[0]), grads[0]
    if state.detail == "moments":
        of_variance = None if grads[1] is None else (grads[1] * (2 * share) * (x - parts[0]))._node
        return _total([None if grad is None else (grad * share)._node, of_variance])
    if grad is None:
        return None
    if state.detail == "max":
        chosen = (x == parts[0]) | (x != x)
        return where(chosen, grad / sum_of(chosen), 0)._node
    if state.detail == "softmax":
        # Any shift will do as `top`. Let it move as the logarithm of the sum does, and `total` stands still.
        power = fast_exp(x - parts[0])
        if (probability := power * (1 / parts[1]))._node in known:  # Then the gradient may read it from the result.
            return where(grad == 0, 0, grad * probability)._node
        return (power * where(grad == 0, 0, grad / parts[1]))._node
    if state.detail != "sum":
        raise NotImplementedError(f"The reduction {state.detail} has no derivative. Detach its result.")
    if grad._node.op == "divide" and grad._node.args[1].op == "cast":  # A mean: divide once, and not at each element.
        return (Scalar(grad._node.args[0]) * (1 / Scalar(grad._node.args[1])))._node
    return grad._node


def _row_sum(term: Node, slots: Collection[int]) -> Scalar:
    """The sum of `term`. Its sign and a last factor that is per row stay outside, so that equal sums are found."""
    if term.op == "negative":
        return -_row_sum(term.args[0], slots)
    if term.op == "multiply" and term.args[1] not in varying([term], slots):
        return _row_sum(term.args[0], slots) * Scalar(term.args[1])
    return sum_of(Scalar(term))
