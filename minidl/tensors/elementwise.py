"""A formula as one differentiable kernel. Its gradients are formulas again, so they have gradients too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from minidl.autograd.modes import modes
from minidl.backend.codegen import example_source
from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.array import as_operands
from minidl.backend.core.compute import Position, compute, identity, name_of, symbol_for
from minidl.backend.core.derivative import tangent
from minidl.backend.core.dtypes import DType, DTypeLike
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import Formula, dispatch
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, argument, as_scalar
from minidl.backend.core.view import View
from minidl.tensors.tensor import Tensor, edge_of, require_tensor, track


class elementwise:
    """Turn a Python formula on scalars into one differentiable kernel, for every dtype and on both devices.

    The result is called with tensors, which broadcast, and numbers; or with symbols, inside another formula. The
    formula may return a tuple. It runs once per kind of input, on symbols, so it chooses with `md.where` and takes
    whatever may change as an argument. None, bools and strings reach it as they are.
    """

    def __init__(self, formula: Formula) -> None:
        self._formula, self._signature = formula, inspect.signature(formula)
        kinds = {parameter.kind for parameter in self._signature.parameters.values()}
        if kinds & {inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD}:
            raise TypeError(f"The formula {name_of(formula)} has keyword-only arguments. Make them ordinary ones.")
        functools.update_wrapper(self, formula)

    def __call__(self, *operands: Any, **named: Any) -> Any:
        if named or len(operands) != len(self._signature.parameters):
            bound = self._signature.bind(*operands, **named)
            bound.apply_defaults()
            operands = bound.args
        return dispatch(self._formula, operands)

    def __reduce__(self) -> str:
        return self._formula.__qualname__

    def source(self, dtype: DTypeLike = "float32") -> str:
        """The CUDA generated for contiguous tensors of `dtype`, with defaults for the rest. Needs no GPU."""
        return example_source(self._formula, dtype)


def apply(
    formula: Formula, operands: Sequence[Any], axis: Shape = (), shape: Shape = (), like: Shape | None = None
) -> Any:
    """`compute` for tensors, with gradients. The result is summed over `axis`, which it keeps with size 1.

    Operands are what `compute` takes, but no `Table`; the formula itself holds no reduction.
    """
    arrays = as_operands(tuple([operand._data if isinstance(operand, Tensor) else operand for operand in operands]))
    result = compute(_summed(formula) if axis else formula, *arrays, axis=axis, shape=shape, like=like)
    single = type(result) is not tuple
    places = [place for place, one in enumerate(operands) if edge_of(one)] if modes.taping else ()
    if not places:
        return Tensor(result) if single else tuple(map(Tensor, result))

    slopes = _slopes(formula, tuple(map(_kind, arrays)), bool(axis))
    shapes = [one.shape for one in arrays if isinstance(one, (View, Position))]
    whole = layout.broadcast_shapes(shape, *shapes)
    targets = {place: (arrays[place].shape, arrays[place].element_strides) for place in places}
    used, keep_result = slopes.reads(*places)
    kept: list[Any] = [None] * len(arrays)
    for place in used:
        kept[place] = operands[place] if isinstance(operands[place], Tensor) else arrays[place]

    def rule(grads: Any, needed: tuple[bool, ...], results: Any = None) -> list[Tensor | None]:
        if single:
            grads, results = [grads], [results]
        known = [*kept, *grads, *(results or ())]
        present = (True,) if single else tuple([grad is not None for grad in grads])
        found: list[Tensor | None] = [None] * len(needed)
        for place, target in targets.items():
            if needed[place] and (slope := slopes.of(place, present)):
                found[place] = slope.gradient(known, whole, *target)
        return found

    return track(name_of(formula), result, operands, rule, kept, keep_result)


def arranged(x: Tensor, strides: Shape | None = None) -> Tensor:
    """`x` with these dense strides, by default in C order: itself if it already has them, else a copy."""
    strides = layout.dense_strides(x.shape) if strides is None else strides
    return x if layout.same_strides(x.shape, x.element_strides, strides) else apply(identity, (x,), like=strides)


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor that repeats `x` to fill `shape`."""
    require_tensor("broadcast_to", x)
    shape = layout.as_shape(shape)
    if layout.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"The shape {x.shape} does not broadcast to {shape}.")
    return apply(identity, (x,), shape=shape)


@functools.lru_cache(maxsize=4096)
def _summed(formula: Formula) -> Formula:
    def summed(*symbols: Any) -> Any:
        result = formula(*symbols)
        return tuple(map(sum_of, result)) if isinstance(result, tuple) else sum_of(result)

    summed.__name__ = f"{name_of(formula)}_sum"
    return summed


def _kind(operand: Any) -> tuple[Any, ...]:
    """What a formula's graph depends on: (dtype, weak) for a symbol, else the value that is passed."""
    if isinstance(operand, View):
        return operand.dtype, operand.weak
    if isinstance(operand, Position):
        return operand.dtype, False
    return (dtypes.of_number(operand), True) if type(operand) in (int, float) else (operand,)


class _Slope:
    """The formula for one operand's gradient. It reads `sources`: places among the operands, gradients and results."""

    def __init__(self, name: str, graph: Node, dtype: DType) -> None:
        self.__name__, self._graph, self._dtype = name, graph, dtype
        self.sources = tuple(load.detail for load in nodes.loads([graph]))

    def __call__(self, *symbols: Scalar) -> Scalar:
        given = dict(zip(self.sources, symbols, strict=True))
        graph = nodes.rewrite(
            [self._graph], lambda old, _: nodes.cast(given[old.detail]._node, old.dtype) if old.op == "load" else None
        )
        return Scalar(graph[self._graph], self._dtype)

    def gradient(self, known: list[Any], whole: Shape, shape: Shape, strides: Shape) -> Tensor:
        """The gradient for an operand of `shape` and `strides` that was broadcast to `whole`."""
        operands = [known[source] for source in self.sources]
        if self._graph.op == "load" and operands[0].shape == shape == whole and operands[0].dtype == self._dtype:
            return operands[0]
        axes, like = _unbroadcast(whole, shape, strides)
        result = apply(self, operands, axes, whole, like)
        return result if len(shape) == len(whole) else result.reshape(shape)


@functools.lru_cache(maxsize=4096)
def _unbroadcast(whole: Shape, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The axes of `whole` along which an operand of `shape` was repeated, and its strides over all axes."""
    padded = (1,) * (len(whole) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != whole[axis])
    return axes, layout.broadcast_strides(shape, strides, len(whole))


class _Slopes:
    """The gradients of one formula for one kind of operands, each derived when it is first needed."""

    def __init__(self, formula: Formula, kinds: tuple[tuple[Any, ...], ...], summed: bool) -> None:
        self._symbols = [
            argument(place, *kind) if len(kind) == 2 else symbol_for(place, *kind) for place, kind in enumerate(kinds)
        ]
        returned = formula(*self._symbols)
        self._results = [
            as_scalar(one)._node for one in (returned if isinstance(returned, tuple | list) else [returned])
        ]
        self._name, self._summed = f"{name_of(formula)}_grad", summed
        self.of, self.reads = functools.cache(self._derive), functools.cache(self._find_reads)

    def _find_reads(self, *places: int) -> tuple[Shape, bool]:
        """Which operands the gradients for those at `places` read, and whether they read the results."""
        count, every = len(self._symbols), (True,) * len(self._results)
        sources = {source for place in places if (slope := self.of(place, every)) for source in slope.sources}
        return tuple(one for one in sources if one < count), max(sources, default=0) >= count + len(every)

    def _derive(self, place: int, present: tuple[bool, ...]) -> _Slope | None:
        source, count = self._symbols[place], len(self._symbols)
        terms = [
            tangent(result, source._node, argument(count + number, result.dtype)._node)
            for number, result in enumerate(self._results)
            if present[number] and dtypes.is_float(result.dtype)
        ]
        symbols = [Scalar(term) for term in terms if term is not None]
        if not symbols:
            return None
        graph = nodes.cast(sum(symbols[1:], symbols[0])._node, source._node.dtype)
        if len(self._results) == 1 and not self._summed and source._node in nodes.loads([graph]):
            # Where the result alone gives the slope (ReLU, exp), the input need not be kept.
            result = argument(count + 1, self._results[0].dtype)._node
            shorter = nodes.rewrite([graph], lambda old, _: result if old is self._results[0] else None)[graph]
            graph = graph if source._node in nodes.loads([shorter]) else shorter
        return _Slope(self._name, graph, source.dtype)


_slopes = functools.lru_cache(maxsize=4096)(_Slopes)
