"""A formula as a differentiable operation. Its gradients are formulas again, so they have gradients too."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

from minidl.autograd.modes import modes
from minidl.autograd.observing import composite
from minidl.backend.codegen import example_source
from minidl.backend.core import dtypes, layout
from minidl.backend.core.array import as_operands
from minidl.backend.core.compute import Position, compute, identity, name_of
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import Formula, dispatch
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.view import View
from minidl.tensors.operation import Gradients, Taped, constants
from minidl.tensors.plans import Plan, Step, plan_for
from minidl.tensors.tensor import Tensor, edges_of, require_tensor


class elementwise:
    """Turn a Python formula on scalars into one differentiable kernel, for every dtype and on both devices.

    The result is called with tensors, which broadcast, and numbers; or with symbols, inside another formula. The
    formula may return a tuple. It runs once per kind of input, on symbols, so it chooses with `md.where` and takes
    whatever may change as an argument. None, bools and strings reach it as they are.

    >>> @md.elementwise
    ... def swish(x, beta=1.0):
    ...     return x * md.sigmoid(beta * x)
    >>> swish(md.tensor([0.0, 50.0])).tolist()
    [0.0, 50.0]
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
    """`evaluate` for a formula with no reduction. The result is summed over `axis`, which it keeps with size 1."""
    run = evaluate if modes.hooks else _formula
    return run(_summed(formula) if axis else formula, operands, axis, shape, like, (), True)


def _formula(
    formula: Formula,
    operands: Sequence[Any],
    axis: Shape = (),
    shape: Shape = (),
    like: Shape | None = None,
    out: Sequence[View | None] = (),
    fused: bool = False,
) -> Any:
    """`compute` for tensors, with gradients, which pass through the formula's reductions too. It takes no `Table`.

    A formula that reduces and then maps takes a kernel for each, and so do its gradients. With `fused` one kernel does
    both, which suits rows that are short and many.
    """
    arrays = as_operands([operand._data if isinstance(operand, Tensor) else operand for operand in operands])
    edges = edges_of(operands) if modes.taping else []
    places = tuple(itertools.compress(itertools.count(), edges))
    if not places and (fused or not axis):
        return constants(compute(formula, *arrays, axis=axis, out=out, shape=shape, like=like))
    plan = plan_for(formula, tuple(map(_kind, arrays)), axis, shape, places, fused)
    if plan.forward:
        result = _run(plan, arrays, like, out)
    else:
        result = compute(formula, *arrays, axis=axis, out=out, shape=shape, like=like)
    if places:
        kept: list[Any] = [None] * len(arrays)
        for place in plan.operands:
            kept[place] = operands[place] if isinstance(operands[place], Tensor) else arrays[place]
        tensors = Taped(plan.name, _gradients, [*kept, plan], edges, True).link(result, plan.operands, plan.results)
    else:
        tensors = constants(result)
    if not plan.forward:
        return tensors
    return tensors[0] if plan.graphs.single else tensors[: plan.graphs.count]


evaluate = composite(_formula)


def _run(plan: Plan, arrays: list[Any], like: Shape | None, out: Sequence[View | None]) -> tuple[Any, ...]:
    known = [*arrays, *out, *[None] * (len(plan.graphs.results) - len(out))]
    for step in plan.forward:
        operands = [known[source] for source in step.formula.sources]
        targets = [known[len(arrays) + number] for number in step.targets] if out else ()
        found = compute(step.formula, *operands, axis=step.axis, out=targets, shape=step.shape, like=like)
        for number, array in zip(step.targets, found, strict=True):
            known[len(arrays) + number] = array
    return tuple(known[len(arrays) :])


def _gradients(taped: Taped, grads: Any, *arguments: Any) -> Gradients:
    *operands, plan = arguments
    grads = grads if type(grads) is list else [grads]
    known = [*operands, *taped.results, *grads, plan.share]
    sums, steps = plan.backward(tuple([grad is not None for grad in grads]), taped.needed)
    if sums is not None:
        known += _step(sums, known)
    found: list[Tensor | None] = [None] * len(operands)
    for step in steps:
        for (place, shape), gradient in zip(step.targets, _step(step, known), strict=True):
            found[place] = gradient if len(shape) == len(step.shape) else gradient.reshape(shape)
    return found


def _step(step: Step, known: list[Any]) -> Sequence[Tensor]:
    formula, result = step.formula, step.formula.results[0]
    operands = [known[source] for source in formula.sources]
    if (
        result._node.is_load
        and not step.summed
        and (operands[0].shape, operands[0].dtype) == (step.shape, result.dtype)
    ):
        return operands
    reduces = _summed(formula) if step.summed else formula
    axis = step.summed or step.axis
    if modes.taping or modes.hooks:
        return evaluate(reduces, operands, axis, step.shape, step.like, (), True)
    arrays = [operand._data if isinstance(operand, Tensor) else operand for operand in operands]
    return constants(compute(reduces, *arrays, axis=axis, shape=step.shape, like=step.like))


def arranged(x: Tensor, strides: Shape | None = None) -> Tensor:
    """`x` with these dense strides, by default in C order: itself if it already has them, else a copy."""
    strides = layout.dense_strides(x.shape) if strides is None else strides
    return x if layout.same_strides(x.shape, x.element_strides, strides) else apply(identity, (x,), like=strides)


@composite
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
    """What a plan depends on: for a symbol its dtype, weakness, shape and strides; else the value that is passed."""
    if isinstance(operand, View):
        return operand.dtype, operand.weak, operand.shape, operand.element_strides
    if isinstance(operand, Position):
        return operand.dtype, False, operand.shape, operand.element_strides
    return (dtypes.of_number(operand), True, (), ()) if type(operand) in (int, float) else (operand,)
