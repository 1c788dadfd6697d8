"""Views and writes in place. One pair of rules, `_take` and `_put`, gives the gradients of them all."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minidl.autograd.modes import modes
from minidl.backend.core import layout
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import convert, identity
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import Formula
from minidl.tensors import elementwise
from minidl.tensors.tensor import Tensor, is_tracked, track


class _Place(NamedTuple):
    """Where elements lie, relative to the first element of the tensor that they are a view of."""

    shape: Shape
    element_strides: Shape
    shift: int = 0


def view(x: Tensor, shape: Shape, strides: Shape, shift: int) -> Tensor:
    """Some of the elements of `x`, each at most once, under another shape."""
    source = x._data
    array = source.restride(shape, strides, shift)
    if modes.taping:
        whole = _Place(source.shape, source.element_strides)
        result = track("view", array, [x], lambda grad, _: [_put(grad, whole, _Place(shape, strides, shift))])
    else:
        result = Tensor(array)
    base = x if x._base is None else x._base
    result._base, result._base_edge = base, base._edge
    return result


def retrace(x: Tensor) -> None:
    """Bring a view's history up to date after a taped write to its base."""
    assert x._base is not None
    fresh = view(x._base, *_place_in(x._base, x)) if modes.taping else x
    x._edge, x._requires_grad, x._base_edge = fresh._edge, fresh._requires_grad, fresh._base_edge


def assign(x: Tensor, formula: Formula, operands: tuple[Any, ...]) -> None:
    """Overwrite `x` with a formula of `operands`, which may include `x`."""
    if not is_tracked(x, x._base, *operands):
        x._data._assign(formula, tuple(one._data if isinstance(one, Tensor) else one for one in operands))
        return
    base = x if x._base is None else x._base
    if base._edge is None and base._requires_grad:
        raise RuntimeError(
            "A tensor that requires a gradient cannot be changed in place while gradients are taped. "
            "Do it under `with md.no_grad():`."
        )
    if base._requires_grad and not x.requires_grad:
        raise RuntimeError(
            "This view was taken under md.no_grad(), so a write to it cannot be taped. "
            "Take the view outside the block, or write to it inside."
        )
    new = _evaluated(x, formula, operands)
    x._data._assign(identity, (new._data,))
    whole, part = _Place(base.shape, base.element_strides), _place_in(base, x)

    def rule(grad: Tensor, needed: tuple[bool, ...]) -> list[Tensor | None]:
        return [_erase(grad, whole, part) if needed[0] else None, _take(grad, whole, part) if needed[1] else None]

    written = track("assignment", base._data, [base, new], rule)
    base._edge, base._requires_grad = written._edge, written._requires_grad


def _evaluated(x: Tensor, formula: Formula, operands: tuple[Any, ...]) -> Tensor:
    """The formula's value with the shape and dtype of `x`, from copies of whatever the write will overwrite."""
    buffer = x._data.buffer
    if formula is identity and not isinstance(operands[0], Tensor):
        operands = (Tensor(from_host(operands[0], buffer.device, x.dtype)),)
    safe = [one.clone() if isinstance(one, Tensor) and one._data.buffer is buffer else one for one in operands]
    new = safe[0] if formula is identity else elementwise.apply(formula, safe)
    while new.ndim > x.ndim and new.shape[0] == 1:
        new = new[0]
    if layout.broadcast_shapes(new.shape, x.shape) != x.shape:
        raise ValueError(f"Cannot write a result of shape {new.shape} into a tensor of shape {x.shape}.")
    return (
        new if (new.shape, new.dtype) == (x.shape, x.dtype) else elementwise.apply(convert, (new, x.dtype), (), x.shape)
    )


def _place_in(base: Tensor, x: Tensor) -> _Place:
    return _Place(x.shape, x.element_strides, x._data.offset - base._data.offset)


def _blank(like: Tensor, whole: _Place) -> Array:
    """Uninitialised memory laid out as `whole`."""
    low, high = layout.extent(whole.shape, whole.element_strides)
    return like._data.buffer.device.empty((high - low,), like.dtype).restride(whole.shape, whole.element_strides, -low)


def _put(grad: Tensor, whole: _Place, part: _Place) -> Tensor:
    """`grad` in the place `part`, among zeros."""
    complete = math.prod(part.shape) == math.prod(whole.shape)
    if complete and layout.same_strides(part.shape, grad.element_strides, part.element_strides):
        return view(grad, whole.shape, whole.element_strides, -part.shift)
    array = _blank(grad, whole)
    if not complete:
        array.fill(0)
    array.restride(*part)._assign(identity, (grad._data,))
    return track("view", array, [grad], lambda outer, _: [_take(outer, whole, part)])


def _take(grad: Tensor, whole: _Place, part: _Place) -> Tensor:
    """The elements of `grad` that lie in the place `part`."""
    return view(_put(grad, whole, whole), *part)


def _erase(grad: Tensor, whole: _Place, part: _Place) -> Tensor:
    """`grad` with zeros in the place `part`."""
    array = _blank(grad, whole)
    if math.prod(part.shape) < math.prod(whole.shape):
        array._assign(identity, (grad._data,))
    array.restride(*part).fill(0)
    return track("assignment", array, [grad], lambda outer, _: [_erase(outer, whole, part)])
