"""Asking for gradients: `backward`, `grad`, and what a leaf's `.grad` holds."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from minidl.autograd import scaling, tape, undoing
from minidl.autograd.modes import no_grad, setting
from minidl.autograd.observing import outside_level
from minidl.backend.core import dtypes, recording, severed
from minidl.backend.core.array import filled
from minidl.backend.core.compute import Table, compute
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.scalar import Scalar, Write
from minidl.backend.core.view import View
from minidl.tensors import elementwise, selection, views
from minidl.tensors.operation import Taped
from minidl.tensors.tensor import Tensor, edge_of, edges_of


class Rows(NamedTuple):
    """A gradient of `shape` that is zero but for the rows at unique int64 `indices`. An index of -1 is padding."""

    indices: Tensor
    values: Tensor
    shape: Shape

    @property
    def places(self) -> View:
        """The indices, shaped to broadcast against the values."""
        return self.indices.data.reshape(-1, *[1] * (len(self.shape) - 1))

    def dense(self) -> Tensor:
        """The same gradient with its zeros written out."""
        array = filled(self.values.data.buffer.device, self.shape, 0, self.values.dtype)
        compute(_scatter_rows, self.values.data, self.places, out=[row_table(array)])
        return Tensor(array)


def row_table(array: View) -> Table:
    """An operand whose first axis a formula indexes, for a kernel whose first axis runs over `Rows.indices`."""
    return Table(
        array.restride((1, *array.shape[1:], array.shape[0]), (0, *array.element_strides[1:], array.element_strides[0]))
    )


def _scatter_rows(value: Scalar, row: Scalar) -> Write:
    return Write(value, at=row)


def _accumulate(first: Scalar, second: Scalar, dtype: DType) -> Scalar:
    return (first.astype(dtype) + second).astype(dtype)


def dense(gradient: Any) -> Tensor:
    """A gradient of any kind as a tensor."""
    return gradient if isinstance(gradient, Tensor) else gradient.dense()


def _add(first: Any, second: Any, dtype: DType) -> Any:
    """The sum of two gradients, each a tensor, `Rows` or `Slices`."""
    if isinstance(first, Rows) and isinstance(second, Rows):
        return selection.add_rows(first, second)
    if isinstance(first, views.Slices) and isinstance(second, views.Slices) and first.whole == second.whole:
        first.pieces += second.pieces
        first.dtype = dtype
        return first
    for slices, other in ((first, second), (second, first)):
        if isinstance(slices, views.Slices):
            slices.rest = dense(other).astype(dtype) if slices.rest is None else _add(slices.rest, dense(other), dtype)
            return slices
    return elementwise.apply(_accumulate, (dense(first), dense(second), dtype))


def raw_grad(leaf: Tensor) -> Tensor | Rows | None:
    """A leaf's gradient as its producer left it: maybe 16-bit, maybe shared with another leaf. Never write into it."""
    return recording.read(leaf, "_grad")


def set_raw_grad(leaf: Tensor, gradient: Tensor | Rows | None, seen: bool = False) -> None:
    """Replace a leaf's gradient."""
    recording.write(leaf, "_grad", gradient)
    recording.write(leaf, "_grad_seen", seen)


def clear_grads(leaves: Iterable[Tensor], set_to_none: bool) -> None:
    """Drop the leaves' gradients, or else fill those that exist with zeros."""
    for leaf in leaves:
        if set_to_none:
            set_raw_grad(leaf, None)
        elif (gradient := read_grad(leaf)) is not None:
            gradient.data.fill(0)


def read_grad(leaf: Tensor) -> Tensor | None:
    """A leaf's gradient as a tensor of its own, which the user may keep or change."""
    gradient = raw_grad(leaf)
    if gradient is not None and not recording.read(leaf, "_grad_seen"):
        array = dense(gradient).data
        set_raw_grad(leaf, Tensor(array.copy() if array.dtype == leaf.dtype else array.astype(leaf.dtype)), seen=True)
    return leaf._grad


def set_grad(leaf: Tensor, gradient: Tensor | None) -> None:
    """Replace a leaf's gradient with a user's."""
    if gradient is not None:
        check_gradient("grad", leaf, gradient)
        gradient = gradient.detach().astype(leaf.dtype)
    set_raw_grad(leaf, gradient, seen=gradient is not None)


def check_gradient(name: str, tensor: Tensor, gradient: Any) -> None:
    """Raise unless a user's `gradient` has the shape and device of `tensor`."""
    if not isinstance(gradient, Tensor):
        raise TypeError(f"{name} needs a tensor as the gradient but got {dtypes.kind_of(gradient)}. Use md.tensor.")
    if (gradient.shape, gradient.device) != (tensor.shape, tensor.device):
        raise ValueError(
            f"{name} needs a gradient of shape {tensor.shape} on {tensor.device} "
            f"but got {gradient.shape} on {gradient.device}."
        )


def _start(name: str, output: Tensor, gradient: Tensor | None) -> tuple[tape.Edge, Tensor]:
    edge = edge_of(output)
    if edge is None:
        raise RuntimeError(
            f"{name} needs a tensor computed from one with requires_grad=True. This one was not, or it was computed "
            "under md.no_grad() or returned by a compiled function."
        )
    if compiled := severed.take(output.data.buffer):
        warnings.warn(
            f"{compiled[0]} gets no gradient from {name}, because the results of md.compile are detached. Compile the "
            "whole step, backward included. If it is not meant to learn, call it under md.no_grad().",
            stacklevel=outside_level(),
        )
    if gradient is not None:
        check_gradient(name, output, gradient)
        return edge, gradient.astype(output.dtype)
    if output.size != 1:
        raise ValueError(f"{name} needs one number but got the shape {output.shape}. Use .sum(), or pass a gradient.")
    return edge, Tensor(filled(output.data.buffer.device, output.shape, 1, output.dtype))


def backward(output: Tensor, gradient: Tensor | None, retain_graph: bool) -> None:
    """Add the gradient of `output` to every leaf's."""
    # A copy, since the caller's tensor could end up as a leaf's gradient and then be changed.
    own = gradient.detach().clone() if isinstance(gradient, Tensor) else gradient
    kept = undoing.behind([edge_of(output)])
    undoing.undo_if_faulty(kept)
    undoing.waiting.difference_update(kept)
    with scaling.walk():
        found = tape.backward(*_start("backward", output, own), _add, retain_graph=retain_graph)
    with no_grad():
        for (leaf, _), value in found.items():
            collect(leaf, _after_hooks(leaf, value))


def collect(tensor: Tensor, gradient: Tensor | Rows) -> None:
    """Add to a tensor's gradient."""
    if (earlier := raw_grad(tensor)) is not None:
        gradient = _add(earlier, gradient, tensor.dtype)
    set_raw_grad(tensor, gradient if isinstance(gradient, Rows) else gradient.detach())


def _after_hooks(leaf: Tensor, gradient: Tensor | Rows) -> Tensor | Rows:
    for _, hook in recording.read(leaf, "_hooks"):
        gradient = hook(gradient)
    return gradient


def backward_since(time: int, outputs: list[Tensor], grads: list[Any], create_graph: bool) -> dict[tape.Edge, Any]:
    """The gradients at the leaves and at the results from before `time`, given those of several outputs."""
    root = Taped("backward", lambda taped, grad: grads, [], edges_of(outputs), True)
    start = root.link(outputs[0].data, [], [])
    return tape.backward(start._edge, start, _add, None, create_graph, create_graph, time)


def grad(
    output: Tensor,
    inputs: Tensor | Sequence[Tensor],
    create_graph: bool = False,
    *,
    grad_output: Tensor | None = None,
    retain_graph: bool | None = None,
) -> Any:
    """The gradient of `output` for one tensor, or a tuple of them for a sequence. `.grad` is left alone.

    With `create_graph` the gradients can be differentiated again. `grad_output` weights the elements of an output that
    is not one number. An input on which the output does not depend gets zeros. The tape is freed unless
    `retain_graph`, which defaults to `create_graph`.
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"md.grad needs one tensor as the output but got {dtypes.kind_of(output)}. Add several up.")
    if isinstance(create_graph, Tensor | list | tuple):
        raise TypeError("The third argument of md.grad is create_graph. Pass the output's weights as grad_output=.")
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    edges = [edge for edge in map(edge_of, tensors) if edge is not None]
    if len(edges) < len(tensors):
        raise ValueError("md.grad needs inputs with requires_grad=True, set before the output is computed.")
    retain = create_graph if retain_graph is None else retain_graph
    with scaling.walk():
        found = tape.backward(*_start("md.grad", output, grad_output), _add, set(edges), retain, create_graph)
    with setting(taping=create_graph):
        leaves = dict.fromkeys(edge for edge in edges if edge[1] is None)
        found |= {edge: _after_hooks(edge[0], found[edge]) for edge in leaves if edge in found}
    results = [
        dense(found[edge]).astype(tensor.dtype)
        if edge in found
        else Tensor(filled(tensor.data.buffer.device, tensor.shape, 0, tensor.dtype))
        for tensor, edge in zip(tensors, edges, strict=True)
    ]
    return results[0] if isinstance(inputs, Tensor) else tuple(results)
