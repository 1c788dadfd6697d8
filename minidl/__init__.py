"""minidl: a small deep-learning framework with its own GPU tensor."""

import importlib
from typing import TYPE_CHECKING, Any

from minidl.autograd.anomalies import detect_anomaly
from minidl.autograd.modes import allow_tf32, autocast, no_grad
from minidl.backend.core.operators import (
    abs,
    acos,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isfinite,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from minidl.backend.core.random import random_state, seed
from minidl.backend.core.scalar import Scalar
from minidl.backend.devices import empty_cache, get_device, memory_stats, set_device, synchronize
from minidl.compiler import compile
from minidl.io import load, save
from minidl.tensors import Tensor
from minidl.tensors.arranging import (
    chunk,
    eye,
    flip,
    linspace,
    meshgrid,
    repeat,
    repeat_interleave,
    roll,
    tril,
    triu,
    unbind,
)
from minidl.tensors.checkpointing import checkpoint
from minidl.tensors.creation import (
    arange,
    from_dlpack,
    full,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    tensor,
    zeros,
    zeros_like,
)
from minidl.tensors.distances import cdist, cosine_similarity, norm
from minidl.tensors.einsum import einsum
from minidl.tensors.elementwise import broadcast_to, elementwise
from minidl.tensors.function import Function
from minidl.tensors.gradcheck import gradcheck
from minidl.tensors.gradients import grad
from minidl.tensors.indexing import take_along_axis
from minidl.tensors.joining import concatenate, split, stack
from minidl.tensors.maths import allclose, atan2, ceil, isclose, isinf, isnan, masked_fill, nan_to_num, round, rsqrt
from minidl.tensors.scattering import (
    bernoulli,
    bincount,
    index_add,
    multinomial,
    nonzero,
    scatter,
    scatter_add,
    searchsorted,
    unique,
)
from minidl.tensors.sorting import argsort, cumprod, cumsum, randperm, sort, topk

if TYPE_CHECKING:
    from minidl import costs, data, distributed, functional, models, modules, onnx as onnx, optim, training
    from minidl.training import Trainer

__version__ = "0.2.0"

__all__ = [
    "Function",
    "Scalar",
    "Tensor",
    "Trainer",
    "abs",
    "acos",
    "allclose",
    "allow_tf32",
    "arange",
    "argsort",
    "atan2",
    "autocast",
    "bernoulli",
    "bincount",
    "broadcast_to",
    "cdist",
    "ceil",
    "checkpoint",
    "chunk",
    "clip",
    "compile",
    "concatenate",
    "cos",
    "cosine_similarity",
    "costs",
    "cumprod",
    "cumsum",
    "data",
    "detect_anomaly",
    "distributed",
    "einsum",
    "elementwise",
    "empty_cache",
    "erf",
    "exp",
    "expm1",
    "eye",
    "flip",
    "floor",
    "from_dlpack",
    "full",
    "functional",
    "get_device",
    "grad",
    "gradcheck",
    "index_add",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "linspace",
    "load",
    "log",
    "log1p",
    "masked_fill",
    "maximum",
    "memory_stats",
    "meshgrid",
    "minimum",
    "models",
    "modules",
    "multinomial",
    "nan_to_num",
    "no_grad",
    "nonzero",
    "norm",
    "ones",
    "ones_like",
    "optim",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "random_state",
    "randperm",
    "repeat",
    "repeat_interleave",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scatter",
    "scatter_add",
    "searchsorted",
    "seed",
    "set_device",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "stack",
    "synchronize",
    "take_along_axis",
    "tanh",
    "tensor",
    "topk",
    "training",
    "tril",
    "triu",
    "unbind",
    "unique",
    "where",
    "zeros",
    "zeros_like",
]


def __getattr__(name: str) -> Any:
    """Import the upper layers when they are first named, so that a program pays only for those that it uses."""
    if name not in __all__ and name != "onnx":  # It needs an extra, so `import *` must not bring it.
        raise AttributeError(f"module 'minidl' has no attribute {name!r}")
    if name == "Trainer":
        return importlib.import_module("minidl.training").Trainer
    return importlib.import_module(f"minidl.{name}")


def __dir__() -> list[str]:
    return [*__all__, "onnx", "__version__"]
