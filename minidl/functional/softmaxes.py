"""Softmax and its logarithm: one row kernel forwards, and one backwards."""

from minidl.autograd.observing import composite
from minidl.backend.core import layout
from minidl.backend.core.operators import fast_exp, log
from minidl.backend.core.reductions import softmax_of
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors.creation import rand, zeros_like
from minidl.tensors.elementwise import evaluate
from minidl.tensors.scattering import scatter
from minidl.tensors.tensor import Tensor


@composite
def softmax(x: Tensor, dim: int | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along the axis `dim`. For a vector or matrix it defaults to the last."""
    return _along("Softmax", x, dim, logarithm=False)


@composite
def log_softmax(x: Tensor, dim: int | None = None) -> Tensor:
    """x - log(sum(exp(x))) along the axis `dim`. For a vector or matrix it defaults to the last."""
    return _along("LogSoftmax", x, dim, logarithm=True)


def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, *, dim: int = -1) -> Tensor:
    """softmax((logits + Gumbel noise) / tau). With `hard`, the one-hot of its largest, with the softmax's gradient."""
    require_floating("gumbel_softmax", logits)
    uniform = rand(logits.shape, device=logits.device) + 1e-20
    soft = softmax((logits - log(-log(uniform))) / tau, dim).astype(logits.dtype)
    return scatter(zeros_like(soft), dim, soft.argmax(dim, True), 1) + (soft - soft.detach()) if hard else soft


def _softmax(x: Scalar) -> Scalar:
    top, total = softmax_of(x)
    return (fast_exp(x - top) * (1 / total)).astype(x.dtype)


def _log_softmax(x: Scalar) -> Scalar:
    top, total = softmax_of(x)
    return (x - top - log(total)).astype(x.dtype)


def _along(layer: str, x: Tensor, dim: int | None, logarithm: bool) -> Tensor:
    require_floating(layer, x)
    if x.ndim == 0:
        return _along(layer, x.reshape(1), dim, logarithm).reshape(())
    if dim is None and x.ndim > 2:
        raise ValueError(f"{layer} needs to know its axis in the shape {x.shape}. Pass dim=1 for channels, or dim=-1.")
    axis = layout.as_axis(-1 if dim is None else dim, x.ndim)
    return evaluate(_log_softmax if logarithm else _softmax, (x,), (axis,), fused=True)
