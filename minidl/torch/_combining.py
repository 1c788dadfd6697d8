"""PyTorch's functions that are no methods: those of several tensors, and `torch.linalg`."""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import minidl as md
from minidl.backend.core import dtypes, layout
from minidl.backend.core.layout import Axes
from minidl.tensors import Tensor
from minidl.torch._functions import FUNCTIONS, broadcast_tensors


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """PyTorch lets an empty vector be joined to anything, though its dtype counts."""
    joined = md.concatenate([one for one in tensors if getattr(one, "shape", None) != (0,)] or tensors, axis)
    return joined.astype(functools.reduce(dtypes.promote, (one.dtype for one in tensors)))


def _where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    return FUNCTIONS["nonzero"](condition, as_tuple=True) if input is None else md.where(condition, input, other)


def _tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    ours, theirs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first, second = list(string.ascii_uppercase[: a.ndim]), list(string.ascii_lowercase[: b.ndim])
    for one, other in zip(ours, theirs, strict=True):
        second[other] = first[one]
    return md.einsum(f"{''.join(first)},{''.join(second)}", a, b)


def _cross(x: Tensor, other: Tensor, axis: int = -1) -> Tensor:
    if not x.shape[axis] == other.shape[axis] == 3:
        raise ValueError(f"cross needs the size 3 along axis {axis} but got {x.shape} and {other.shape}.")
    return md.roll(x * md.roll(other, -1, axis) - md.roll(x, -1, axis) * other, -1, axis)


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., Any]:
    @functools.wraps(spread)
    def both(x: Tensor, axis: Any = None, unbiased: bool = True, keepdims: bool = False, correction: Any = None) -> Any:
        return spread(x, axis, unbiased, keepdims, correction), x.mean(None if type(axis) is bool else axis, keepdims)

    return both


NOT_METHODS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "stack": md.stack,
    "hstack": lambda tensors: _cat(tensors, int(tensors[0].ndim > 1)),
    "vstack": lambda tensors: _cat([one if one.ndim > 1 else one.reshape(1, -1) for one in tensors]),
    "column_stack": lambda tensors: _cat([one if one.ndim > 1 else one.reshape(-1, 1) for one in tensors], 1),
    "where": _where,
    "einsum": lambda equation, *operands: md.einsum(equation, *_unpacked(operands)),
    "meshgrid": lambda *vectors, indexing=None: md.meshgrid(*_unpacked(vectors), indexing=indexing or "ij"),
    "cartesian_prod": lambda *vectors: md.stack(md.meshgrid(*vectors), -1).flatten(0, -2),
    "broadcast_tensors": broadcast_tensors,
    "searchsorted": md.searchsorted,
    "bucketize": lambda x, boundaries, right=False: md.searchsorted(boundaries, x, right),
    "var_mean": _with_mean(FUNCTIONS["var"]),
    "std_mean": _with_mean(FUNCTIONS["std"]),
    "tensordot": _tensordot,
    "cross": lambda x, other, axis=None: _cross(x, other, x.shape.index(3) if axis is None else axis),
    "isin": lambda elements, test_elements: (
        elements.unsqueeze(-1) == md.tensor(test_elements, device=elements.device).flatten()
    ).any(-1),
    "atleast_1d": lambda x: x if x.ndim else x.reshape(1),
    "atleast_2d": lambda x: x if x.ndim > 1 else x.reshape(1, -1),
    "is_tensor": lambda value: isinstance(value, Tensor),
}


def _vector_norm(x: Tensor, ord: Any = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return FUNCTIONS["norm"](x, ord, axis, keepdims)


def _any_norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    if ord not in (None, "fro") and len(layout.as_axes(axis, x.ndim)) > 1:
        raise NotImplementedError(f"minidl has no matrix norm of order {ord}. The nearest is linalg.vector_norm.")
    return _vector_norm(x, ord, axis, keepdims)


LINALG: dict[str, Callable[..., Any]] = {"norm": _any_norm, "vector_norm": _vector_norm, "cross": _cross}
