"""Operations whose forward and backward a user writes."""

from __future__ import annotations

from typing import Any

from minidl.autograd.modes import modes, no_grad
from minidl.autograd.observing import composite
from minidl.backend.core import dtypes
from minidl.backend.core.array import filled
from minidl.tensors.operation import Gradients, Taped
from minidl.tensors.tensor import Tensor, edges_of, is_tracked


class Context:
    """What a `Function`'s forward leaves for its backward. It takes any attribute.

    Attributes:
        needs_input_grad: For each input, whether it needs a gradient.
        saved_tensors: What `save_for_backward` was given.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constants: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors as `saved_tensors`. `backward` refuses to run if one of them was changed in place."""
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *results: Tensor) -> None:
        """Let no gradient flow through these results."""
        self._constants = results


class Function:
    """An operation with its own gradient. Subclass it, write both static methods, and call `apply`.

    `forward(ctx, *inputs)` returns a tensor or a tuple of them, and is not taped. `backward(ctx, *grads)` gets a
    gradient for each result, which it must not change, and returns one for each input, or None. There is a second
    derivative if `backward` is made of tensor operations on its gradients and on saved inputs and results.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        """Compute the results."""
        raise NotImplementedError("A Function needs a static method forward(ctx, *inputs).")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Compute the inputs' gradients from the results'."""
        raise NotImplementedError("A Function needs a static method backward(ctx, *grads) to have a gradient.")

    @classmethod
    @composite
    def apply(cls, *inputs: Any) -> Any:
        """Run `forward`, and tape `backward` as its gradient."""
        ctx = Context(tuple(map(is_tracked, inputs)))
        with no_grad():
            if hasattr(cls, "setup_context"):  # PyTorch's newer form, whose forward takes no context.
                cls.setup_context(ctx, inputs, returned := cls.forward(*inputs))
            else:
                returned = cls.forward(ctx, *inputs)
        results = returned if isinstance(returned, tuple) else (returned,)
        if not all(isinstance(result, Tensor) for result in results):
            found = ", ".join(type(result).__name__ for result in results)
            raise TypeError(f"{cls.__name__}.forward must return tensors but gave {found}. Wrap an array in md.Tensor.")
        # A result that shared an input's memory could be changed in place without the input's history knowing.
        given = [one for one in inputs if isinstance(one, Tensor)]
        taken = {one.data.buffer for one in given}
        arrays = tuple(Tensor(one.data).clone().data if one.data.buffer in taken else one.data for one in results)
        saved, known = ctx.saved_tensors, set(map(id, given))
        numbers = {id(result): number for number, result in enumerate(results) if id(result) not in known}
        sources = [numbers.get(id(one)) for one in saved]
        held = [one for one in (*saved, *vars(ctx).values()) if isinstance(one, Tensor) and dtypes.is_float(one.dtype)]
        twice = {id(one) for one in held} <= known | {id(one) for one in saved if id(one) in numbers}
        wanted = [(one.shape, one.dtype, one.device) if isinstance(one, Tensor) else None for one in inputs]
        blanks = [(array.buffer.device, array.shape, 0, array.dtype) for array in arrays]

        def rule(taped: Taped, grads: list[Any], saved: tuple[Any, ...]) -> Gradients:
            own = taped.results
            ctx.saved_tensors = tuple(one if source is None else own[source] for one, source in zip(saved, sources))
            try:
                found = cls.backward(ctx, *map(_incoming, grads, blanks))
            finally:
                ctx.saved_tensors = ()  # Taped results lead back to this rule, which would make a cycle.
            return _checked(cls.__name__, found if isinstance(found, tuple | list) else [found], wanted, taped.needed)

        tracked = tuple(map(Tensor, arrays))
        if any(ctx.needs_input_grad):
            taped = Taped(cls.__name__, rule, [saved], edges_of(inputs), twice)
            tracked = taped.link(arrays, [0], {source for source in sources if source is not None})
            ctx.saved_tensors = ()
        constants = set(map(id, ctx._constants))
        tracked = tuple(new.detach() if id(old) in constants else new for old, new in zip(results, tracked))
        return tracked if isinstance(returned, tuple) else tracked[0]


def _incoming(grad: Tensor | None, blank: tuple[Any, ...]) -> Tensor:
    grad = Tensor(filled(*blank)) if grad is None else grad.astype(blank[-1])
    if modes.taping and not grad.requires_grad and dtypes.is_float(grad.dtype):
        # Every gradient depends on this one, so one that comes back untaped was computed behind the tape's back.
        grad = grad.detach()
        grad._requires_grad = True
    return grad


def _checked(name: str, found: Any, wanted: list[Any], needed: tuple[bool, ...]) -> list[Tensor | None]:
    if len(found) < len(wanted) or any(extra is not None for extra in found[len(wanted) :]):
        raise ValueError(
            f"{name}.backward must return {len(wanted)} gradients, or None for some, but gave {len(found)}."
        )
    gradients: list[Tensor | None] = [None] * len(wanted)
    for number, (gradient, need) in enumerate(zip(found, needed)):
        if gradient is None or not need:
            continue
        shape, dtype, device = wanted[number]
        if not isinstance(gradient, Tensor):
            raise TypeError(f"{name}.backward must return tensors or None but gave {type(gradient).__name__}.")
        if (gradient.shape, gradient.device) != (shape, device):
            raise ValueError(
                f"{name}.backward must give input {number} a gradient of shape {shape} on {device} "
                f"but gave {gradient.shape} on {gradient.device}."
            )
        if modes.taping and not gradient.requires_grad:
            raise NotImplementedError(
                f"{name} has no second derivative: its backward is not made of tensor operations."
            )
        gradients[number] = gradient.astype(dtype)
    return gradients
