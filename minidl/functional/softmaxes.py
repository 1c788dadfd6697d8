"""Softmax and its logarithm: one row kernel forwards, and one backwards."""

from minidl.backend.core import dtypes, layout
from minidl.backend.core.compute import compute
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import fast_exp, log
from minidl.backend.core.reductions import softmax_of, sum_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors.elementwise import apply
from minidl.tensors.tensor import Tensor, is_tracked, track


def softmax(x: Tensor, dim: int | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along the axis `dim`. For a vector or matrix it defaults to the last."""
    return _along("Softmax", x, dim, logarithm=False)


def log_softmax(x: Tensor, dim: int | None = None) -> Tensor:
    """x - log(sum(exp(x))) along the axis `dim`. For a vector or matrix it defaults to the last."""
    return _along("LogSoftmax", x, dim, logarithm=True)


def _softmax(x: Scalar, logarithm: bool) -> Scalar:
    top, total = softmax_of(x)
    return (x - top - log(total) if logarithm else fast_exp(x - top) * (1 / total)).astype(x.dtype)


def _term(grad: Scalar, y: Scalar, logarithm: bool) -> Scalar:
    wide = grad.astype(dtypes.wide(y.dtype))
    return wide if logarithm else wide * y


def _slope(total: Scalar, grad: Scalar, y: Scalar, logarithm: bool) -> Scalar:
    return (grad - fast_exp(y) * total if logarithm else y * (grad - total)).astype(y.dtype)


def _softmax_grad(grad: Scalar, y: Scalar, logarithm: bool) -> Scalar:
    return _slope(sum_of(_term(grad, y, logarithm)), grad, y, logarithm)


def _along(layer: str, x: Tensor, dim: int | None, logarithm: bool) -> Tensor:
    require_floating(layer, x)
    if x.ndim == 0:
        return _along(layer, x.reshape(1), dim, logarithm).reshape(())
    if dim is None and x.ndim > 2:
        raise ValueError(f"{layer} needs to know its axis in the shape {x.shape}. Pass dim=1 for channels, or dim=-1.")
    axes: Shape = (layout.as_axis(-1 if dim is None else dim, x.ndim),)

    def rule(grad: Tensor, needed: tuple[bool, ...], y: Tensor) -> list[Tensor]:
        if is_tracked(grad, y):  # A second derivative is wanted, so the sum and the map are taped apart.
            return [apply(_slope, (apply(_term, (grad, y, logarithm), axes), grad, y, logarithm))]
        return [Tensor(compute(_softmax_grad, grad.data, y.data, logarithm, axis=axes, like=y.element_strides))]

    return track(layer, compute(_softmax, x.data, logarithm, axis=axes), [x], rule, keep_result=True)
