"""Reads and rewrites the gradients of many parameters at once, dense or by rows, without the host waiting."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from minidl.autograd import scaling
from minidl.backend import devices
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array, filled
from minidl.backend.core.compute import compute, describe
from minidl.backend.core.device import launch
from minidl.backend.core.dtypes import DType
from minidl.backend.core.operators import Fixed, Formula, abs, minimum, where
from minidl.backend.core.reductions import max_of, sum_of
from minidl.backend.core.scalar import Scalar
from minidl.distributed.shards import shard_of
from minidl.functional.inputs import require_number
from minidl.optim.groups import unique_tensors
from minidl.tensors.elementwise import apply
from minidl.tensors.gradients import Rows, raw_grad, set_raw_grad
from minidl.tensors.operation import Gradients, Like, Operation, Taped
from minidl.tensors.tensor import Tensor


def _stored(gradient: Any) -> tuple[Array, Any]:
    """A raw gradient's values, and its row numbers if it is not dense."""
    return (gradient.values.data, gradient.places) if isinstance(gradient, Rows) else (gradient.data, None)


def with_gradients(owner: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """The parameters whose gradients have elements, each once. They must be on one device."""
    found = [
        one
        for one in unique_tensors(owner, parameters)
        if (grad := raw_grad(one)) is not None and _stored(grad)[0].size
    ]
    if len(names := sorted({one.device for one in found})) > 1:
        raise ValueError(f"{owner} needs all gradients on one device but got {names}. Call it once for each device.")
    return found


def map_gradients(parameters: Sequence[Tensor], formula: Formula, *operands: Any, flags: Sequence[Array] = ()) -> None:
    """Replace each gradient with `formula(gradient, row, *operands)`, in one launch. Further results go to `flags`."""
    kernels = []
    for parameter in parameters:
        gradient = raw_grad(parameter)
        # A new array, since a raw gradient may be shared, or too narrow for the result.
        device, kernel, (values, *_) = describe(formula, (*_stored(gradient), *operands), out=[None, *flags])
        kernels.append(kernel)
        new = gradient._replace(values=Tensor(values)) if isinstance(gradient, Rows) else Tensor(values)
        set_raw_grad(parameter, new)
    if kernels:
        launch(device, *kernels)


def _times(grad: Scalar, row: Scalar | None, factor: Scalar) -> tuple[Scalar]:
    return (_scaled(grad, factor, dtypes.wide(grad.dtype)),)


def scale_gradients(parameters: Sequence[Tensor], factor: Array) -> None:
    """Multiply the gradients by a 0-d array."""
    map_gradients(parameters, _times, factor)


def _scaled(x: Scalar, scale: Scalar, dtype: DType) -> Scalar:
    return (x * scale).astype(dtype)


@Operation
def scaled_loss(loss: Tensor, factor: Array) -> Array:
    """`loss` times `factor`, in float32 or better. Layers that add a gradient of their own, like Penalty, follow it."""
    return compute(_scaled, loss.data, factor, dtypes.wide(loss.dtype))


@scaled_loss.gradient("factor")
def _(taped: Taped, grad: Tensor, loss: Like, factor: Array) -> Gradients:
    outer = scaling.current.scale
    scaling.current.scale = Tensor(factor) if outer is None else outer * Tensor(factor)
    return [apply(_scaled, (grad, factor, loss.dtype))]


def _norm_part(grad: Scalar, row: Scalar | None, order: float) -> Scalar:
    size = abs(grad if row is None else where(row < 0, 0, grad)).astype(dtypes.float64)  # Its powers outgrow float32.
    return max_of(size) if order == math.inf else sum_of(size**order)


def _norm(part: Scalar, limit: Scalar, order: float, dtype: DType) -> tuple[Scalar, Scalar]:
    norm = max_of(part) if order == math.inf else sum_of(part) ** (1 / order)
    return norm.astype(dtype), minimum(limit / (norm + 1e-6), 1).astype(dtype)


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor, norm_type: float = 2.0) -> Tensor:
    """Multiply all gradients by min(1, max_norm/(n + 1e-6)), where n is their joint norm, and return n as a tensor.

    `norm_type` is the p of the norm, or `math.inf`. The host does not wait, so this works in a compiled step. A sharded
    parameter counts once, with the rows of all ranks.
    """
    if isinstance(max_norm, Tensor):
        if max_norm.size != 1:
            raise ValueError(f"clip_grad_norm needs one number as max_norm but got the shape {max_norm.shape}.")
    elif max_norm != math.inf:
        require_number("clip_grad_norm", "max_norm", max_norm)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm needs a norm_type above 0, such as 2 or math.inf, but got {norm_type}.")
    tensors = unique_tensors("clip_grad_norm", parameters)
    if not tensors:
        raise ValueError(
            "clip_grad_norm got no parameters. Pass a new model.parameters(): an iterator is used up once."
        )
    found, order = with_gradients("clip_grad_norm", tensors), Fixed(float(norm_type))
    device = devices.resolve((found or tensors)[0].device)
    dtype = dtypes.float64 if any(one.dtype == dtypes.float64 for one in tensors) else dtypes.float32
    if not found:
        return Tensor(filled(device, (), 0, dtype))
    parts, kernels = device.empty((len(found),), dtypes.float64), []
    for number, parameter in enumerate(found):
        values, rows = _stored(raw_grad(parameter))
        part = parts.restride((), (), number)
        kernels.append(describe(_norm_part, (values, rows, order), tuple(range(values.ndim)), [part])[1])
    launch(device, *kernels)
    for number, parameter in enumerate(found):
        if (shard := shard_of(parameter)) is not None:
            parts[number] = shard.group.all_reduce(
                Tensor(parts[number]), "max" if norm_type == math.inf else "sum"
            ).data
    limit = max_norm.data.reshape(()) if isinstance(max_norm, Tensor) else float(max_norm)
    norm, factor = compute(_norm, parts, limit, order, dtype, axis=(0,))
    scale_gradients(found, factor.reshape(()))
    return Tensor(norm.reshape(()))
