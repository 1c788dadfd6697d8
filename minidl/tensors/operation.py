"""Operations as values: a name, a function that computes the results, and beside it one for the gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from minidl.autograd.modes import modes, setting
from minidl.autograd.observing import Application, bind, values_in
from minidl.autograd.tape import Edge, Entry
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.tensors.tensor import Tensor, edges_of

Gradients: TypeAlias = Sequence[Any]  # For each argument in turn a gradient, or None. It may stop early.
Rule: TypeAlias = Callable[..., Gradients]


class Operation:
    """Decorates a function from tensors and attributes to an array, or a tuple of arrays. Callers get tensors.

    They are constants unless the operation is given a `gradient`. If its first argument is a string, messages call
    the operation by that.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.name, self.forward = forward.__name__.strip("_"), forward
        self._parameters = list(inspect.signature(forward).parameters)
        self._rule: Rule | None = None
        functools.update_wrapper(self, forward)

    def gradient(self, *reads: str | int, twice: bool = True) -> Callable[[Rule], Rule]:
        """Decorates `rule(taped, grad, *arguments)`. For a tuple of results `grad` is a list, with None if unused.

        Args:
            reads: The arguments, by name, and the results, by number, whose values the rule reads. No other is kept
                alive: in place of any other tensor the rule gets a `Like`.
            twice: Whether the rule is made of differentiable operations, so that there is a second derivative.
        """

        def register(rule: Rule) -> Rule:
            self._rule, self._twice = rule, twice
            self._read_arguments = [self._parameters.index(one) for one in reads if isinstance(one, str)]
            self._read_results = [one for one in reads if isinstance(one, int)]
            return rule

        return register

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named:
            arguments = bind(self.forward, arguments, named).args
        elif (missing := len(self._parameters) - len(arguments)) > 0:
            arguments += (self.forward.__defaults__ or ())[-missing:]
        if modes.hooks:
            return Application(self.name, bind(self.forward, arguments, {}).arguments).run(self._apply, arguments)
        return self._apply(arguments)

    def _apply(self, arguments: tuple[Any, ...]) -> Any:
        result = self.forward(*arguments)
        if self._rule is None or not (modes.taping and any(edges := edges_of(arguments))):
            return constants(result)
        kept, read = list(arguments), self._read_arguments
        for place, one in enumerate(arguments):
            if isinstance(one, Tensor) and place not in read:
                kept[place] = Like(one._data)
        name = arguments[0] if type(arguments[0]) is str else self.name
        return Taped(name, self._rule, kept, edges, self._twice).link(result, read, self._read_results)


class Like:
    """What a gradient rule knows of a tensor whose values it does not read."""

    __slots__ = ("device", "dtype", "element_strides", "shape")

    def __init__(self, array: Array) -> None:
        self.shape, self.element_strides = array.shape, array.element_strides
        self.dtype, self.device = array.dtype, array.buffer.device.name


class Taped(Entry):
    """An application that waits on the tape. Its gradient rule gets it as the first argument.

    Attributes:
        needed: For each argument, whether its gradient is wanted.
    """

    __slots__ = ("_arguments", "_layer", "_results", "_rule", "_single", "needed")

    def __init__(self, name: str, rule: Rule, arguments: list[Any], edges: list[Edge | None], twice: bool) -> None:
        Entry.__init__(self, name, edges, twice)
        self._rule, self._arguments, self._layer = rule, arguments, modes.layer

    def link(self, result: Any, arguments: Iterable[int], results: Iterable[int]) -> Any:
        """Tensors for the operation's array or tuple, which lead here. The rule reads these arguments and results."""
        single = self._single = type(result) is not tuple
        arrays = (result,) if single else result
        self.dtypes = [result.dtype] if single else [array.dtype for array in arrays]
        # Arrays, since a tensor that led here and was held here would make a cycle.
        self._results: list[Array | None] = [None] * len(arrays)
        for number in results:
            if number < len(arrays):
                self._results[number] = arrays[number]
                self.watch(arrays[number])
        for place in arguments:
            given = self._arguments[place]
            for one in (given,) if isinstance(given, Tensor) else values_in(given):
                self.watch(one._data if isinstance(one, Tensor) else one)
        return self._tensor(0, result) if single else tuple(map(self._tensor, range(len(arrays)), arrays))

    @property
    def results(self) -> list[Any]:
        """The results that the rule reads, and None for the others."""
        return [None if array is None else self._tensor(number, array) for number, array in enumerate(self._results)]

    def gradients(self, grads: list[Any], needed: tuple[bool, ...]) -> Gradients:
        """Run the rule. A sparse gradient is made dense for it."""
        self.needed = needed
        for number, grad in enumerate(grads):
            if not (grad is None or isinstance(grad, Tensor)):
                grads[number] = grad.dense()
        arguments = (self, grads[0] if self._single else grads, *self._arguments)
        if not modes.hooks:
            return self._rule(*arguments)
        with setting(layer=self._layer):
            return Application(self.name, {"grads": grads}, backward=True).run(self._rule, *arguments)

    def free(self) -> None:
        """Let go of all that the rule reads."""
        self._arguments, self._results = [], []

    def _tensor(self, number: int, array: Array) -> Tensor:
        tensor = Tensor(array)
        if array.dtype in dtypes.FLOATS:
            tensor._edge, tensor._requires_grad = (self, number), True
        return tensor


def constants(result: Any) -> Any:
    """Tensors with no history for an array, or a tuple of arrays."""
    return tuple(map(Tensor, result)) if type(result) is tuple else Tensor(result)


@Operation
def with_gradient(name: str, x: Tensor, gradient: Callable[[Tensor], Tensor], value: Array | None = None) -> Array:
    """The elements of `x`, or `value` in their place. Backwards, `x` gets `gradient(grad)`."""
    return x.data if value is None else value


@with_gradient.gradient()
def _(taped: Taped, grad: Tensor, name: str, x: Like, gradient: Callable[[Tensor], Tensor], value: Any) -> Gradients:
    return [None, gradient(grad)]
