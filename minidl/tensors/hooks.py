"""Looking at gradients on their way back, and changing them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from minidl.autograd import tape
from minidl.autograd.hooks import Handle
from minidl.autograd.modes import no_grad
from minidl.tensors import gradients
from minidl.tensors.operation import Gradients, Taped
from minidl.tensors.tensor import Tensor, edge_of, edges_of, is_tracked


def _hooked_edge(name: str, tensor: Tensor) -> tape.Edge:
    if (edge := edge_of(tensor)) is None:
        raise RuntimeError(f"{name} needs a tensor with requires_grad=True, since no other gets a gradient.")
    return edge


def add_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Handle:
    """Pass a tensor's gradient through `hook`, which gets a copy of its own. Hooks run in the order of adding."""
    (owner, number), dtype = _hooked_edge("register_hook", tensor), tensor.dtype

    def run(gradient: Any) -> Tensor:
        shown = gradients.dense(gradient).astype(dtype).clone()
        if (new := hook(shown)) is not None:
            gradients.check_gradient("A tensor's hook", shown, new)
        return shown if new is None else new.astype(dtype)

    if number is None:
        return Handle(owner, "_hooks", (None, run))
    handle = Handle(owner, "hooks", (number, run))
    owner.hooks = tuple(sorted(owner.hooks, key=lambda pair: isinstance(pair[1], _Retainer)))
    return handle


class _Retainer(weakref.ref[Tensor]):
    """The hook of `retain_grad`. It runs last, and holds its tensor weakly, since that one leads to it."""

    def __call__(self, gradient: Any) -> Any:  # type: ignore[override]
        if (tensor := super().__call__()) is not None:
            with no_grad():
                gradients.collect(tensor, gradient)
        return gradient


def retain(tensor: Tensor) -> None:
    """Have a computed tensor collect its gradient, as a leaf does."""
    entry, number = _hooked_edge("retain_grad", tensor)
    if number is not None and not any(one == number and isinstance(hook, _Retainer) for one, hook in entry.hooks):
        entry.hooks += ((number, _Retainer(tensor)),)


def watch_together(values: tuple[Any, ...], hook: Callable[[tuple[Any, ...]], Gradients]) -> tuple[Any, ...]:
    """`values` with copies of the tracked tensors, whose gradients pass through one `hook`. Others' are None."""
    places = [place for place, one in enumerate(values) if is_tracked(one)]

    def rule(taped: Taped, grads: list[Any]) -> Gradients:
        return hook(tuple(map(dict(zip(places, grads)).get, range(count))))

    if not places:
        return values
    count, taped = len(values), Taped("a backward hook", rule, [], edges_of(values), True)
    copies = dict(zip(places, taped.link(tuple(values[place].data.copy() for place in places), [], [])))
    return tuple(copies.get(place, one) for place, one in enumerate(values))
