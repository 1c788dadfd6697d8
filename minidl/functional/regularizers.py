"""Dropout, and penalties on activations."""

from minidl.autograd import scaling
from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, layout, random
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import sign, where
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating, require_number
from minidl.functional.spatial import require_image
from minidl.tensors.elementwise import apply
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.tensor import Tensor, is_tracked, require_tensor


@composite
def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p` and divide the rest by 1 - p. `inplace` has no effect."""
    require_tensor("Dropout", x)
    return _drop("Dropout", x, p, training, x.shape)


@composite
def dropout2d(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole planes of an input of shape (N, C, H, W)."""
    require_tensor("Dropout2d", x)
    if x.ndim != 4:
        raise ValueError(f"Dropout2d needs inputs of shape (N, C, H, W) but got {x.shape}. For others use Dropout.")
    return _drop("Dropout2d", x, p, training, (*x.shape[:2], 1, 1))


def dropout1d(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (N, C, L) or (C, L)."""
    require_image("Dropout1d", x, 1)
    return _drop("Dropout1d", x, p, training, (*x.shape[:-1], 1))


def dropout3d(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    require_image("Dropout3d", x, 3)
    return _drop("Dropout3d", x, p, training, (*x.shape[:-3], 1, 1, 1))


def _dropout_mask(p: Scalar, dtype: dtypes.DType, *stream: Scalar) -> Scalar:
    return random.uniform(stream) >= p.astype(dtype)


def _dropout(x: Scalar, p: Scalar, kept: Scalar) -> Scalar:
    return where(kept, x * (1 / (1 - p.astype(dtypes.wide(x.dtype)))), 0).astype(x.dtype)


def _drop(layer: str, x: Tensor, p: float | Tensor, training: bool, mask_shape: Shape) -> Tensor:
    if not isinstance(p, Tensor):  # A compiled function's float argument is a tensor, and cannot be read.
        p = require_number(layer, "a probability p", p, 0, 1)
        training = training and p > 0
    if not training:
        return x
    require_floating(layer, x)
    # The gradient reads the mask, since a byte of memory costs less than drawing again.
    device, like = x.data.buffer.device, layout.broadcast_strides(x.shape, x.element_strides, x.ndim)
    operands = p.data if isinstance(p, Tensor) else p, dtypes.wide(x.dtype), *random.draw(device, mask_shape)
    return apply(_dropout, (x, p, Tensor(compute(_dropout_mask, *operands, like=like, device=device))))


def check_penalty(kind: str, weight: float) -> None:
    """Raise unless these are a penalty's settings."""
    if kind not in ("l1", "l2"):
        raise ValueError(f'Penalty needs kind="l1" or "l2" but got {kind!r}.')
    if not isinstance(weight, Tensor):
        require_number("Penalty", "weight", weight)


def _penalty_grad(grad: Scalar, x: Scalar, kind: str, rate: Scalar, scale: Scalar) -> Scalar:
    return (grad + rate * scale * (sign(x) if kind == "l1" else x)).astype(x.dtype)


def penalty(x: Tensor, kind: str = "l1", weight: float = 0.01, training: bool = True) -> Tensor:
    """x itself, whose gradient gains weight/N * sign(x) for "l1" or weight/N * x for "l2"; N is the batch size.

    That is the gradient of weight/N * sum(|x|) or of weight/N * sum(x²)/2. It follows a `LossScaler`'s scale.
    """
    check_penalty(kind, weight)
    require_floating("Penalty", x)
    if not (training and is_tracked(x)):
        return x
    return _penalty(x, kind, weight / max(x.shape[0] if x.ndim else 1, 1))


@Operation
def _penalty(x: Tensor, kind: str, rate: Tensor | float) -> Array:
    return x.data


@_penalty.gradient("x", "rate")
def _(taped: Taped, grad: Tensor, x: Tensor, kind: str, rate: Tensor | float) -> Gradients:
    scale = scaling.current.scale
    return [apply(_penalty_grad, (grad, x, kind, rate, 1.0 if scale is None else scale.to(x.device)))]
