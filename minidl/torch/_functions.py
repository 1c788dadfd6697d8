"""PyTorch's functions of a tensor, which are its methods too: other names, argument orders and results for minidl's."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import minidl as md
from minidl import functional
from minidl.backend.core import dtypes, layout, operators
from minidl.backend.core.layout import Axes
from minidl.functional.windows import slides_for, windows
from minidl.tensors import Tensor, special
from minidl.tensors.indexing import add_at

FUNCTIONS: dict[str, Callable[..., Any]] = {}


def listed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add a function to `FUNCTIONS`, by its name without the underscore."""
    function.__name__ = function.__qualname__ = function.__name__[1:]
    FUNCTIONS[function.__name__] = function
    return function


def sizes_of(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Whole numbers that were given one by one, or as one sequence."""
    return tuple(map(operator.index, sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes))


def _at(x: Tensor, axis: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * layout.as_axis(axis, x.ndim) + (index,)


class Selected(NamedTuple):
    """Values, and where along an axis they were found."""

    values: Tensor
    indices: Tensor


def _selected(x: Tensor, indices: Tensor, axis: int, keepdims: bool = True) -> Selected:
    found = md.take_along_axis(x, indices, axis), indices
    return Selected(*(one if keepdims else one.squeeze(axis) for one in found))


def _extreme(name: str, x: Tensor, axis: Any, keepdims: bool) -> Any:
    if isinstance(axis, Tensor):
        return (md.maximum if name == "max" else md.minimum)(x, axis)
    if axis is None:
        return getattr(x, name)(axis=None, keepdims=keepdims)
    return _selected(x, getattr(x, f"arg{name}")(axis, True), axis, keepdims)


@listed
def _sort(x: Tensor, axis: int = -1, descending: bool = False) -> Selected:
    if descending:
        return Selected(*md.topk(x, x.shape[axis], axis))
    return _selected(x, md.argsort(x, axis), axis)


@listed
def _kthvalue(x: Tensor, k: int, axis: int = -1, keepdims: bool = False) -> Selected:
    return _selected(x, md.topk(x, k, axis, largest=False)[1][_at(x, axis, [k - 1])], axis, keepdims)


@listed
def _median(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Any:
    if axis is None:
        return _median(x.flatten(), 0).values
    middle, nan = _kthvalue(x, (x.shape[axis] + 1) // 2, axis, True).indices, x != x
    return _selected(x, md.where(nan.any(axis, True), nan.argmax(axis, True), middle), axis, keepdims)


def _spread(name: str) -> Callable[..., Tensor]:
    def spread(
        x: Tensor, axis: Any = None, unbiased: bool = True, keepdims: bool = False, correction: Any = None
    ) -> Tensor:
        axis, unbiased = (None, axis) if isinstance(axis, bool) else (axis, unbiased)
        return getattr(x, name)(axis=axis, keepdims=keepdims, ddof=int(unbiased) if correction is None else correction)

    return spread


@listed
def _norm(x: Tensor, p: Any = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    if p == "nuc":
        raise NotImplementedError('minidl has no nuclear norm. The nearest is p="fro".')
    return md.norm(x, 2 if p in ("fro", None) else float(p), axis, keepdims)


@listed
def _nanmean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return FUNCTIONS["nansum"](x, axis, keepdims) / (x == x).sum(axis, keepdims)


@listed
def _div(x: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in (None, "floor", "trunc"):
        raise ValueError(f'div needs the rounding_mode None, "floor" or "trunc" but got {rounding_mode!r}.')
    if rounding_mode == "trunc":
        return md.where((x < 0) ^ (other < 0), -(-x // other), x // other)
    return x // other if rounding_mode else x / other


@listed
def _squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    return x.squeeze([one for one in layout.as_axes(axis if x.ndim else None, x.ndim) if x.shape[one] == 1])


@listed
def _movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    stand_in = np.empty([*range(x.ndim)])  # Each axis has its own number as its size.
    return x.permute(np.moveaxis(stand_in, source, destination).shape)


@listed
def _unflatten(x: Tensor, axis: int, sizes: Sequence[int]) -> Tensor:
    axis = layout.as_axis(axis, x.ndim)
    return x.reshape(*x.shape[:axis], *layout.resolve_shape((x.shape[axis],), tuple(sizes)), *x.shape[axis + 1 :])


@listed
def _expand(x: Tensor, *sizes: Any) -> Tensor:
    wanted = sizes_of(sizes)
    shape = tuple(x.shape[axis] if size == -1 else size for axis, size in enumerate(wanted, -len(wanted)))
    return x if shape == x.shape else md.broadcast_to(x, shape)


@listed
def _narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    first = start + x.shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[axis]:
        raise IndexError(f"narrow cannot take {length} from {start} on along axis {axis} of {x.shape}.")
    return x[_at(x, axis, slice(first, first + length))]


@listed
def _split(x: Tensor, split_size_or_sections: Any = None, axis: int = 0, split_size: Any = None) -> tuple[Tensor, ...]:
    sizes, whole = split_size if split_size_or_sections is None else split_size_or_sections, x.shape[axis]
    if not isinstance(sizes, Sequence):
        return tuple(md.split(x, range(sizes, whole, sizes), axis))
    if sum(sizes) != whole:
        raise ValueError(f"split needs sizes that add up to {whole}, axis {axis} of {x.shape}, but got {sizes}.")
    return tuple(md.split(x, [*itertools.accumulate(sizes)][:-1], axis))


@listed
def _tensor_split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> tuple[Tensor, ...]:
    pieces = np.array_split(np.arange(x.shape[axis]), np.asarray(indices_or_sections))
    return _split(x, [len(piece) for piece in pieces], axis)


@listed
def _gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    axis = layout.as_axis(axis, x.ndim)
    part = tuple(slice(None if one == axis else size) for one, size in enumerate(index.shape))
    return md.take_along_axis(x if x[part].shape == x.shape else x[part], index, axis)


@listed
def _scatter(x: Tensor, axis: int, index: Tensor, source: Any = None, value: Any = None) -> Tensor:
    return md.scatter(x, axis, index, value if source is None else source)


@listed
def _index_put(x: Tensor, indices: Any, values: Any, accumulate: bool = False) -> Tensor:
    if accumulate:
        return add_at(x, tuple(indices), values)
    result = x.clone()
    result[tuple(indices)] = values
    return result


@listed
def _nonzero(x: Tensor, as_tuple: bool = False) -> Any:
    return md.unbind(md.nonzero(x), 1) if as_tuple else md.nonzero(x)


@listed
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    block = _movedim(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    size = min(block.shape[-2:])
    return md.einsum("...ii->...i", block[..., :size, :size])


@listed
def _diag_embed(x: Tensor) -> Tensor:
    return md.where(md.eye(x.shape[-1], dtype="bool", device=x.device), x.unsqueeze(-1), 0).astype(x.dtype)


@listed
def _diag(x: Tensor, diagonal: int = 0) -> Tensor:
    if x.ndim != 1:
        return _diagonal(x, diagonal).clone()
    right, down = max(diagonal, 0), max(-diagonal, 0)
    return functional.pad(_diag_embed(x), (right, down, down, right))


@listed
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = layout.as_axis(dimension, x.ndim)
    slides = slides_for("unfold", (x.shape[axis],), (size,), (step,), (0,), (1,))
    return _movedim(windows(_movedim(x, axis, -1), slides), -2, axis)


def _along_classes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def along(x: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: Any = None) -> Tensor:
        dtype = _stacklevel if isinstance(_stacklevel, np.dtype) else dtype  # The method has its dtype there.
        axis = int(x.ndim not in (0, 1, 3)) if dim is None else dim  # The one that PyTorch picks if none is given.
        return function(x if dtype is None else x.astype(dtype), axis)

    return along


def _product(name: str, *ranks: int) -> Callable[..., Tensor]:
    def product(x: Tensor, other: Tensor) -> Tensor:
        if (x.ndim, other.ndim) != ranks:
            raise ValueError(f"{name} needs {ranks} axes but got the shapes {x.shape} and {other.shape}. Use matmul.")
        return x @ other

    return product


def _add_product(x: Tensor, *operands: Any, beta: float = 1, alpha: float = 1, mat1: Any = None) -> Tensor:
    *factors, first, second = operands if mat1 is None else (mat1, *operands)
    beta, alpha = (*factors, alpha)[:2] if factors else (beta, alpha)  # Older programs give them first.
    return alpha * (first @ second) + beta * x if beta else alpha * (first @ second)


def _add_term(name: str) -> Callable[..., Tensor]:
    formula = md.elementwise(special.FORMULAS[name])

    def add_term(x: Tensor, tensor1: Any, tensor2: Any, last: Any = None, *, value: Any = 1) -> Tensor:
        # Older programs give the value first.
        return formula(x, tensor1, tensor2, value) if last is None else formula(x, tensor2, last, tensor1)

    return add_term


_SAME = """abs acos allclose atan2 bernoulli bincount broadcast_to cdist ceil chunk clip cos cosine_similarity cumprod
cumsum erf exp expm1 flip floor index_add isclose isfinite isinf isnan log log1p masked_fill maximum minimum multinomial
nan_to_num repeat_interleave roll round rsqrt scatter_add sigmoid sign sin sqrt tanh tril triu unbind"""
_OPERATORS = "eq ne lt le gt ge mul neg pow matmul"
_SPELLED: dict[str, Callable[..., Any]] = {
    "add": lambda x, other, alpha=1: x + (other if type(alpha) is int and alpha == 1 else alpha * other),
    "sub": lambda x, other, alpha=1: x - (other if type(alpha) is int and alpha == 1 else alpha * other),
    "clamp_min": lambda x, min: md.clip(x, min),
    "clamp_max": lambda x, max: md.clip(x, None, max),
    "max": lambda x, axis=None, keepdims=False: _extreme("max", x, axis, keepdims),
    "min": lambda x, axis=None, keepdims=False: _extreme("min", x, axis, keepdims),
    "amax": lambda x, axis=None, keepdims=False: x.max(axis=axis, keepdims=keepdims),
    "amin": lambda x, axis=None, keepdims=False: x.min(axis=axis, keepdims=keepdims),
    "nansum": lambda x, axis=None, keepdims=False: md.where(x != x, 0, x).sum(axis, keepdims),
    "count_nonzero": lambda x, axis=None: (x != 0).sum(axis),
    **{name: _spread(name) for name in ("var", "std")},
    **{name: _along_classes(getattr(functional, name)) for name in ("softmax", "log_softmax")},
    "topk": lambda x, k, axis=-1, largest=True, sorted=True: Selected(*md.topk(x, k, axis, largest)),
    "argsort": lambda x, axis=-1, descending=False: _sort(x, axis, descending).indices,
    "unique": lambda x, sorted=True, return_inverse=False, return_counts=False, axis=None: md.unique(
        x, return_inverse, return_counts, axis
    ),
    "dist": lambda x, other, p=2: md.norm(x - other, p),
    "diff": lambda x, *, axis=-1: x[_at(x, axis, slice(1, None))] - x[_at(x, axis, slice(-1))],
    "equal": lambda x, other: x.shape == other.shape and bool((x == other).all()),
    "transpose": lambda x, first, second: x.swapaxes(first, second),
    "t": lambda x: x.permute(1, 0) if x.ndim > 1 else x,
    "ravel": lambda x: x.flatten(),
    "select": lambda x, axis, index: x[_at(x, axis, index)],
    "index_select": lambda x, axis, index: x[_at(x, axis, index.flatten())],
    "index_copy": lambda x, axis, index, source: _index_put(x, _at(x, axis, index), source),
    "index_fill": lambda x, axis, index, value: _index_put(x, _at(x, axis, index), value),
    "masked_select": lambda x, mask: operator.getitem(*broadcast_tensors(x, mask)),
    "take": lambda x, index: x.flatten()[index],
    "take_along_dim": lambda x, indices, axis=None: md.take_along_axis(x, indices, axis),
    "tile": lambda x, *counts: md.repeat(x, (1,) * (x.ndim - len(sizes_of(counts))) + sizes_of(counts)),
    "flipud": lambda x: md.flip(x, 0),
    "fliplr": lambda x: md.flip(x, 1),
    "trace": lambda x: _diagonal(x).sum(),
    "outer": lambda x, vec2: md.einsum("i,j->ij", x, vec2),
    "inner": lambda x, other: md.einsum("...i,ji->...j", x, other.reshape(-1, x.shape[-1])).reshape(
        x.shape[:-1] + other.shape[:-1]
    ),
    "numel": lambda x: math.prod(x.shape),
    "is_floating_point": lambda x: dtypes.is_float(x.dtype),
    "is_complex": lambda x: False,
    "conj": lambda x: x,
}
_ALIASES = {"clamp": "clip", "absolute": "abs", "negative": "neg", "multiply": "mul", "divide": "div", "ger": "outer"}
_ALIASES |= {"true_divide": "div", "subtract": "sub", "moveaxis": "movedim", "arccos": "acos", "arcsin": "asin"}
_ALIASES |= {"arctan": "atan", "arctan2": "atan2", "greater": "gt", "less": "lt", "argwhere": "nonzero"}
_ALIASES |= {"sgn": "sign", "swapdims": "transpose", "not_equal": "ne", "greater_equal": "ge", "less_equal": "le"}
_ALIASES |= {"spmm": "mm"}

for _name, _function in _SPELLED.items():
    _function.__name__ = _function.__qualname__ = _name
FUNCTIONS |= _SPELLED | {name: getattr(md, name) for name in _SAME.split()}
FUNCTIONS |= {name: getattr(operator, name) for name in _OPERATORS.split()}
FUNCTIONS |= {name: md.elementwise(formula) for name, formula in special.FORMULAS.items()}
FUNCTIONS |= {name: getattr(operators, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide")}
FUNCTIONS |= {"bitwise_not": operators.invert, "remainder": operators.remainder, "relu": operators.relu}
FUNCTIONS |= {"mm": _product("mm", 2, 2), "bmm": _product("bmm", 3, 3), "mv": _product("mv", 2, 1)}
FUNCTIONS |= {"dot": _product("dot", 1, 1), "addmm": _add_product, "baddbmm": _add_product}
FUNCTIONS |= {name: _add_term(name) for name in ("addcmul", "addcdiv")}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}


def broadcast_tensors(*tensors: Tensor) -> list[Tensor]:
    """The tensors, each in the shape of all."""
    shape = layout.broadcast_shapes(*(one.shape for one in tensors))
    return [_expand(one, shape) for one in tensors]
