"""Views, moves and writes in place. One pair of operations, `_take` and `_put`, gives the gradients of them all."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from minidl.autograd.modes import modes
from minidl.autograd.observing import composite
from minidl.autograd.tape import Deferred
from minidl.backend.core import layout
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import convert, describe, identity
from minidl.backend.core.device import Device, launch
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import Formula, add
from minidl.tensors import elementwise
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor, is_tracked


class _Place(NamedTuple):
    """Where elements lie, relative to the first element of the tensor that they are a view of."""

    shape: Shape
    element_strides: Shape
    shift: int = 0


@Operation
def to(x: Tensor, device: Device) -> Array:
    """A copy on another device, laid out alike."""
    order = layout.stride_order(x.element_strides)
    return from_host(x._data.permute(order).get(), device).permute([order.index(axis) for axis in range(x.ndim)])


@to.gradient()
def _(taped: Taped, grad: Tensor, x: Like, device: Device) -> Gradients:
    return [grad.to(x.device)]


@Operation
def _view(x: Tensor, shape: Shape, strides: Shape, shift: int) -> Array:
    return x._data.restride(shape, strides, shift)


@_view.gradient()
def _(taped: Taped, grad: Tensor, x: Like, *part: Any) -> Gradients:
    whole, place = _Place(x.shape, x.element_strides), _Place(*part)
    waits = not modes.taping and math.prod(place.shape) < math.prod(whole.shape)
    return [Slices(whole, place, grad) if waits else _put(grad, whole, place)]


class Slices(Deferred):
    """The gradients of slices of one tensor, which all go into one array. `rest` is a gradient of the whole tensor."""

    def __init__(self, whole: _Place, part: _Place, grad: Tensor) -> None:
        self.whole, self.pieces, self.dtype = whole, [(part, grad._data)], grad.dtype
        self.rest: Tensor | None = None

    def dense(self) -> Tensor:
        gradient = Tensor(self._joined())
        return gradient if self.rest is None else elementwise.apply(add, (self.rest, gradient))

    def _joined(self) -> Array:
        whole, pieces = self.whole, sorted(self.pieces, key=lambda piece: piece[0].shift)
        (first, grad), step = pieces[0], pieces[:2][-1][0].shift - pieces[0][0].shift
        even = all(part == first._replace(shift=first.shift + n * step) for n, (part, _) in enumerate(pieces))
        apart = even and not layout.may_repeat((len(pieces), *first.shape), (step, *first.element_strides))
        filled = apart and len(pieces) * grad.size == math.prod(whole.shape)
        array = grad.restride(whole.shape, whole.element_strides, -first.shift)
        if filled and all(array.restride(*part).coincides(one) for part, one in pieces):
            return array
        alike = apart and all(one.dtype == grad.dtype for _, one in pieces)
        array = _blank(grad, whole, grad.dtype if alike else self.dtype)
        if not filled:
            array.fill(0)
        targets = [(array.restride(*part), one) for part, one in pieces if one.size]
        if apart and targets:
            launch(array.buffer.device, *(describe(identity, (one,), out=[target])[1] for target, one in targets))
        for target, one in () if apart else targets:
            target._assign(add, (target, one))
        return array


def view(x: Tensor, shape: Shape, strides: Shape, shift: int) -> Tensor:
    """Some of the elements of `x`, each at most once, under another shape."""
    result = _view(x, shape, strides, shift)
    base = x if x._base is None else x._base
    result._base, result._base_edge = base, base._edge
    return result


def retrace(x: Tensor) -> None:
    """Bring a view's history up to date after a taped write to its base."""
    assert x._base is not None
    fresh = view(x._base, *_place_in(x._base, x)) if modes.taping else x
    x._edge, x._requires_grad, x._base_edge = fresh._edge, fresh._requires_grad, fresh._base_edge


@composite
def assign(x: Tensor, formula: Formula, operands: tuple[Any, ...]) -> Tensor:
    """Overwrite `x` with a formula of `operands`, which may include `x`."""
    if not is_tracked(x, x._base, *operands):
        x._data._assign(formula, tuple(one._data if isinstance(one, Tensor) else one for one in operands))
        return x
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
    written = _assignment(base, _evaluated(x, formula, operands), _place_in(base, x))
    base._edge, base._requires_grad = written._edge, written._requires_grad
    return x


@Operation
def _assignment(base: Tensor, new: Tensor, part: _Place) -> Array:
    base._data.restride(*part)._assign(identity, (new._data,))
    return base._data


@_assignment.gradient()
def _(taped: Taped, grad: Tensor, base: Like, new: Like, part: _Place) -> Gradients:
    whole, needed = _Place(base.shape, base.element_strides), taped.needed
    return [_erase(grad, whole, part) if needed[0] else None, _take(grad, whole, part) if needed[1] else None]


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


def _blank(like: Array, whole: _Place, dtype: DType) -> Array:
    """Uninitialised memory laid out as `whole`."""
    low, high = layout.extent(whole.shape, whole.element_strides)
    return like.buffer.device.empty((high - low,), dtype).restride(whole.shape, whole.element_strides, -low)


def _put(grad: Tensor, whole: _Place, part: _Place) -> Tensor:
    """`grad` in the place `part`, among zeros."""
    complete = math.prod(part.shape) == math.prod(whole.shape)
    if complete and layout.same_strides(part.shape, grad.element_strides, part.element_strides):
        return view(grad, whole.shape, whole.element_strides, -part.shift)
    return _embed(grad, whole, part)


@Operation
def _embed(grad: Tensor, whole: _Place, part: _Place) -> Array:
    array = _blank(grad._data, whole, grad.dtype)
    if math.prod(part.shape) < math.prod(whole.shape):
        array.fill(0)
    array.restride(*part)._assign(identity, (grad._data,))
    return array


@_embed.gradient()
def _(taped: Taped, outer: Tensor, grad: Like, whole: _Place, part: _Place) -> Gradients:
    return [_take(outer, whole, part)]


def _take(grad: Tensor, whole: _Place, part: _Place) -> Tensor:
    """The elements of `grad` that lie in the place `part`."""
    return view(_put(grad, whole, whole), *part)


@Operation
def _erase(grad: Tensor, whole: _Place, part: _Place) -> Array:
    """`grad` with zeros in the place `part`."""
    array = _blank(grad._data, whole, grad.dtype)
    if math.prod(part.shape) < math.prod(whole.shape):
        array._assign(identity, (grad._data,))
    array.restride(*part).fill(0)
    return array


@_erase.gradient()
def _(taped: Taped, outer: Tensor, grad: Like, whole: _Place, part: _Place) -> Gradients:
    return [_erase(outer, whole, part)]
