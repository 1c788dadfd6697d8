"""`torch.nn.functional`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import minidl as md
from minidl import functional
from minidl.tensors import Tensor
from minidl.tensors.tensor import is_tracked
from minidl.torch._functions import FUNCTIONS
from minidl.torch._spelling import adapted, exported, publish
from minidl.torch.nn._losses import LOSS_FUNCTIONS


def in_place(function: Callable[..., Tensor], name: str, layer: bool = False) -> Callable[..., Tensor]:
    """A function with an `inplace` argument, or the `forward` of a `layer` with that attribute, which then obeys it.

    Programs may read the input afterwards, so it gets the result too. A compiled step drops that copy if none does.
    """
    place = -1 if layer else list(inspect.signature(function).parameters).index("inplace")
    reads_input = name.lower() != "relu" and not name.lower().startswith("dropout")

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Tensor:
        if not (args[0].inplace if layer else named.get("inplace", len(args) > place and args[place])):
            return function(*args, **named)
        x = args[layer]
        old = x.clone() if reads_input and is_tracked(x) else x  # The gradient must still find the old values.
        new = function(*args[:layer], old, *args[layer + 1 :], **named)
        if new is not x:
            x.copy_(new)
        return new

    return call


def upsample_nearest(x: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` in nearest mode."""
    return functional.interpolate(x, size, scale_factor)


def upsample_bilinear(x: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` in bilinear mode, with aligned corners."""
    return functional.interpolate(x, size, scale_factor, "bilinear", True)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    return md.cosine_similarity(x1, x2, dim, eps)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """‖x1 − x2 + eps‖ₚ along the last axis."""
    return md.norm(x1 - x2 + eps, p, -1, keepdim)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input1ᵀ · weight[i] · input2 + bias[i] for each output i."""
    product = md.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


def threshold(x: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`value` where x <= threshold, else x."""
    return md.masked_fill(x, x <= threshold, value)


def dropout2d(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels of (N, C, H, W), or of (N, C, L)."""
    return (functional.dropout1d if x.ndim == 3 else functional.dropout2d)(x, p, training)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at `input`. `max_norm` and `scale_grad_by_freq` are refused."""
    lacking = {"max_norm": max_norm, "scale_grad_by_freq": scale_grad_by_freq}
    return adapted(functional.embedding)(input, weight, padding_idx, sparse=sparse, **lacking)


_OWN = ("clip", "cosine_linear", "penalty", "sample_sigmoid")
_NAMES = {name: one for name, one in exported(functional).items() if name not in _OWN}
_NAMES |= {one.__name__: one for one in (threshold, dropout2d, embedding)}
_NAMES |= {name: in_place(one, name) for name, one in _NAMES.items() if "inplace" in inspect.signature(one).parameters}
_NAMES |= {f"{name}_": functools.partial(_NAMES[name], inplace=True) for name in ("relu", "leaky_relu", "elu")}
_NAMES |= {name: FUNCTIONS[name] for name in ("softmax", "log_softmax")} | LOSS_FUNCTIONS
_NAMES |= {"upsample": functional.interpolate}
_NAMES |= {one.__name__: one for one in (upsample_nearest, upsample_bilinear, cosine_similarity, pairwise_distance)}

publish(__name__, **{name: adapted(one) for name, one in _NAMES.items()}, bilinear=bilinear)
