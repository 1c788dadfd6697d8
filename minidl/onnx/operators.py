"""ONNX's operators on tensors. A function takes a node's inputs in order, and its attributes by name.

What newer opsets take as an input and older ones as an attribute is thus one parameter. Those named in `ON_HOST` get
Python numbers and lists. Those named in `CONTEXT` get facts about the node and the model.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

import minidl as md
from minidl import functional as F
from minidl.backend.core import dtypes, operators
from minidl.tensors.indexing import add_at
from minidl.tensors.special import FORMULAS
from minidl.tensors.tensor import Tensor

ON_HOST = {
    *("axes", "axis", "constant_value", "delta", "depth", "ends", "k", "limit", "pads", "position", "ratio"),
    *("repeats", "roi", "scales", "shape", "sizes", "split", "start", "starts", "steps", "taken", "training_mode"),
}
CONTEXT = {"outputs", "training", "opset", "device", "dtype"}


def require(supported: Any, what: str) -> None:
    """Raise unless a setting is `supported`."""
    if not supported:
        raise NotImplementedError(f"md.onnx.load does not support {what}.")


def _formula(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operators.dispatch(formula, operands)


def _divide(a: Any, b: Any) -> Any:
    return a / b if dtypes.is_float(a.dtype) else (a - FORMULAS["fmod"](a, b)) // b  # Integers round towards 0.


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result if dtypes.is_float(x.dtype) else result.astype(x.dtype)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduction(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        axes = tuple(axes) if axes else () if noop_with_empty_axes else None
        require(x.size or reduce not in (_REDUCTIONS["Max"], _REDUCTIONS["Min"]), "the extremes of an empty tensor")
        return _like(reduce(x, axes, bool(keepdims)), x)

    return reduction


def _place_of(name: str) -> Callable[..., Tensor]:
    def place(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        found = getattr(md.flip(x, axis) if select_last_index else x, name)(axis, bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return place


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return softmax


def _along(x: Tensor, axis: int, item: Any) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (item,)]


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or itertools.count(), steps or itertools.repeat(1)):
        x = _along(x, axis, slice(0 if step < 0 and start < -x.shape[axis] else start, end, step))
    return x


def _split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Tensor]:
    return md.split(x, [*itertools.accumulate(split or [-(-x.shape[axis] // outputs)] * outputs)][:-1], axis)


def _split_to_sequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> tuple[list[Tensor]]:
    if split is None and not keepdims:
        return ([*md.unbind(x, axis)],)
    sizes = split if isinstance(split, list) else [split or 1] * -(-x.shape[axis] // (split or 1))
    return (_split(x, sizes, axis=axis, outputs=0),)


def _reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    added = np.atleast_1d(axes) % (rank := x.ndim + np.size(axes))
    return x[tuple(None if axis in added else slice(None) for axis in range(rank))]


def _expand(x: Tensor, shape: Any) -> Tensor:
    return md.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


def _elements(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """An index for each axis of `x`: `indices` along `axis`, and along the others the element's own place."""
    own = (md.arange(size, device=x.device)[:, *[None] * (x.ndim - 1 - one)] for one, size in enumerate(indices.shape))
    return tuple(indices if one == axis % x.ndim else place for one, place in enumerate(own))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = (one[..., 0] for one in _elements(indices, indices, -1)[:batch_dims])
    return x[(*batches, *md.unbind(indices, -1))]


def _scatter(x: Tensor, places: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    require(reduction in ("none", "add"), f"scattering with the reduction {reduction!r}")
    if reduction == "add":
        return add_at(x, places, updates)
    result = x.clone()
    result[places] = updates
    return result


def _cumsum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = np.asarray(axis).item()
    x = md.flip(x, axis) if reverse else x
    if exclusive:
        x = md.concatenate([md.zeros_like(_along(x, axis, slice(1))), _along(x, axis, slice(-1))], axis)
    sums = _like(md.cumsum(x, axis), x)
    return md.flip(sums, axis) if reverse else sums


def _pad(x: Tensor, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    pairs = dict(zip(np.array(axes or range(x.ndim)) % x.ndim, zip(pads, pads[len(pads) // 2 :])))
    amounts = [one for axis in reversed(range(x.ndim)) for one in pairs.get(axis, (0, 0))]
    while mode != "constant" and amounts[-2:] == [0, 0]:  # A constant one stays, as it may pad at other sizes.
        del amounts[-2:]
    if mode != "constant" and min(amounts, default=0) < 0:  # What is cropped away is not mirrored.
        x, amounts = F.pad(x, [min(one, 0) for one in amounts]), [max(one, 0) for one in amounts]
    value = np.asarray(constant_value or 0).item() if mode == "constant" else None
    return F.pad(x, amounts, {"edge": "replicate", "wrap": "circular"}.get(mode, mode), value)


def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count, labels = int(np.asarray(depth).item()), indices.astype(dtypes.int64).unsqueeze(axis)
    places = md.arange(count, device=labels.device)[:, *[None] * (indices.ndim - axis % labels.ndim)]
    return md.where(md.where(labels < 0, labels + count, labels) == places, values[1], values[0])


def _range(start: Any, limit: Any, delta: Any, *, device: str, dtype: Any) -> Tensor:
    return md.arange(np.asarray(start).item(), np.asarray(limit).item(), np.asarray(delta).item(), dtype, device)


def _constant_of_shape(shape: Any, *, value: Any = None, device: str) -> Tensor:
    return md.zeros(shape, device=device) if value is None else md.full(shape, value.item(), value.dtype, device)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    require(a.ndim == b.ndim == 2, "Gemm of other tensors than matrices")
    a = a.T if transA else a
    if transB and alpha == beta == 1 and (c is None or c.shape == b.shape[:1]):
        return F.linear(a, b, c)
    product = a @ (b.T if transB else b) * alpha
    return product if c is None else product + c * beta


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    grouped = x if mode == "CRD" else x.reshape(len(x), blocksize**2, -1, *x.shape[2:]).swapaxes(1, 2).flatten(1, 2)
    return F.pixel_shuffle(grouped, blocksize)


def _dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = None, *, seed: int = 0, training: bool) -> Any:
    return F.dropout(x, 0.5 if ratio is None else ratio, training or bool(training_mode)), md.ones_like(x, "bool")


def _drawn(draw: Callable[..., Tensor], x: Tensor, attributes: dict[str, Any]) -> Tensor:
    return draw(x.shape, tensor_dtype_to_np_dtype(attributes["dtype"]) if "dtype" in attributes else x.dtype, x.device)


def _namesakes(source: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name.lower()) for name in names}


_LOGIC: dict[str, Any] = {"And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Not": operator.invert}
_RARE = ("Asin", "Asinh", "Atan", "Atanh", "Cosh", "Reciprocal", "Sinh", "Tan")
_REDUCTIONS = _namesakes(Tensor, "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")

OPERATORS: dict[str, Callable[..., Any]] = {
    **_namesakes(md, "Abs", "Acos", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Log", "Round", "Sigmoid", "Sign"),
    **_namesakes(md, "Sin", "Softplus", "Sqrt", "Tanh", "Where"),
    **_namesakes(F, "HardSwish", "Mish", "Relu", "Softsign"),
    **_namesakes(operator, "Add", "MatMul", "Mul", "Neg", "Sub"),
    **{name: _formula(FORMULAS[name.lower()]) for name in _RARE},
    **{prefix + name: function for name, function in _LOGIC.items() for prefix in ("", "Bitwise")},
    **{f"Reduce{name}": _reduction(method) for name, method in _REDUCTIONS.items()},
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "ReduceL1": _reduction(lambda x, *how: abs(x).sum(*how)),
    "ReduceL2": _reduction(lambda x, *how: md.norm(x * 1.0, 2, *how)),
    "ReduceLogSum": _reduction(lambda x, *how: md.log(x.sum(*how))),
    "ReduceSumSquare": _reduction(lambda x, *how: (x * x).sum(*how)),
    "ArgMax": _place_of("argmax"),
    "ArgMin": _place_of("argmin"),
    "Div": _formula(_divide),
    "Pow": lambda x, y: (x**y).astype(x.dtype),
    "Mod": lambda a, b, *, fmod=0: operators.dispatch(FORMULAS["fmod"], (a, b)) if fmod else a % b,
    "Max": lambda *x: functools.reduce(md.maximum, x),
    "Min": lambda *x: functools.reduce(md.minimum, x),
    "Sum": lambda *x: functools.reduce(operator.add, x),
    "Mean": lambda *x: functools.reduce(operator.add, x) / len(x),
    "IsInf": lambda x, *, detect_negative=1, detect_positive=1: (
        md.isinf(x) & md.where(x > 0, bool(detect_positive), bool(detect_negative))
    ),
    "Clip": lambda x, min=None, max=None: md.clip(x, min, max),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * F.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate),
    "Swish": lambda x, *, alpha=1.0: x * md.sigmoid(alpha * x),
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: F.leaky_relu(x, slope).astype(x.dtype),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: md.clip(alpha * x + beta, 0, 1),
    "Softmax": _softmax(F.softmax),
    "LogSoftmax": _softmax(F.log_softmax),
    "Identity": lambda x: x,
    "If": lambda taken, *branches, outputs: branches[:outputs] if np.asarray(taken).item() else branches[outputs:],
    "Cast": lambda x, *, to, saturate=1, round_mode="up": x.astype(tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": x.astype(like.dtype),
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(math.prod(x.shape), np.int64),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(np.atleast_1d(axes).tolist())),
    "Transpose": lambda x, *, perm=None: x.T if perm is None else x.permute(perm),
    "Concat": lambda *x, axis: md.concatenate(x, axis),
    "SequenceAt": lambda parts, position: parts[np.asarray(position).item()],
    "Tile": lambda x, repeats: md.repeat(x, repeats),
    "Trilu": lambda x, k=0, *, upper=1: (md.triu if upper else md.tril)(x, np.asarray(k or 0).item()),
    "Gather": lambda x, indices, *, axis=0: _along(x, axis, indices),
    "GatherElements": lambda x, indices, *, axis=0: x[_elements(x, indices, axis)],
    "ScatterElements": lambda x, indices, updates, *, axis=0, reduction="none": _scatter(
        x, _elements(x, indices, axis), updates, reduction
    ),
    "ScatterND": lambda x, indices, updates, *, reduction="none": _scatter(
        x, md.unbind(indices, -1), updates, reduction
    ),
    "NonZero": lambda x: md.nonzero(x).T,
    "TopK": lambda x, k, *, axis=-1, largest=1, sorted=1: md.topk(x, k[0], axis, bool(largest)),
    "Einsum": lambda *x, equation: md.einsum(equation, *x),
    "SpaceToDepth": lambda x, *, blocksize: (
        F.pixel_unshuffle(x, blocksize).reshape(len(x), x.shape[1], blocksize**2, -1).swapaxes(1, 2)
    ).reshape(len(x), -1, x.shape[2] // blocksize, x.shape[3] // blocksize),
    "RandomUniformLike": lambda x, *, low=0.0, high=1.0, **rest: _drawn(md.rand, x, rest) * (high - low) + low,
    "RandomNormalLike": lambda x, *, mean=0.0, scale=1.0, **rest: _drawn(md.randn, x, rest) * scale + mean,
    "CumSum": _cumsum,
    "GatherND": _gather_nd,
    **{
        function.__name__.title().replace("_", ""): function
        for group in (
            (_constant_of_shape, _depth_to_space, _dropout, _expand, _gemm, _one_hot, _pad),
            (_range, _reshape, _slice, _split, _split_to_sequence, _unsqueeze),
        )
        for function in group
    },
}
