"""Gives minidl's one Tensor PyTorch's methods, when `minidl.torch` is imported.

A released method keeps its meaning. Where PyTorch's differs, the imports of the calling file decide, as a `__future__`
import would; if they do not, and no keyword tells which is meant, the call raises.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import minidl as md
from minidl.backend.core import dtypes, layout, recording
from minidl.backend.core.array import Array
from minidl.modules import init
from minidl.tensors import Tensor, special
from minidl.tensors.elementwise import arranged
from minidl.tensors.tensor import is_tracked
from minidl.torch import _types
from minidl.torch._creation import CREATORS, TensorType, legacy, like, randint, tensor_types
from minidl.torch._functions import FUNCTIONS, sizes_of
from minidl.torch._indexing import indexing, view, writing_through
from minidl.torch._spelling import adapted, called_by_minidl, caller_spelling, extend, unsupported

SHARED = [
    "sum",
    "mean",
    "prod",
    "any",
    "all",
    "argmax",
    "argmin",
    "logsumexp",
    "reshape",
    "flatten",
    "unsqueeze",
    "permute",
    "swapaxes",
    "clone",
    "detach",
]
RELEASED = {name: getattr(Tensor, name) for name in dir(Tensor)}
_TRANSPOSE = adapted(FUNCTIONS["transpose"])
_TYPES = {f"torch.{name}": kind for name, kind in tensor_types(None).items()}
_TYPES |= {f"torch.cuda.{name}": kind for name, kind in tensor_types("cuda").items()}


def _clashing(name: str) -> Callable[..., Any]:
    released, pytorch = RELEASED[name], adapted(FUNCTIONS[name])

    @functools.wraps(released)
    def method(x: Tensor, *args: Any, **named: Any) -> Any:
        if named.keys() & {"dim", "keepdim", "unbiased", "correction", "other"}:
            return pytorch(x, *args, **named)
        if name in ("max", "min") and not (args or "axis" in named):
            return released(x, **named)
        spelling = caller_spelling()
        if spelling == "pytorch" and "ddof" not in named:
            return pytorch(x, *args, **named)
        if named or spelling == "minidl":
            return released(x, *args, **named)
        if args and isinstance(args[0], Tensor | bool):
            return pytorch(x, *args)
        axis = args[0] if args else None
        gives = ("divides by n - 1", "by n") if name in ("var", "std") else ("gives values and indices", "the values")
        raise TypeError(
            f"x.{name}({'' if axis is None else axis}) differs between PyTorch and minidl, and this file imports both "
            f"or neither. x.{name}(dim={axis}) {gives[0]}, as PyTorch does, and x.{name}(axis={axis}) {gives[1]}."
        )

    return method


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, *args: Any, **named: Any) -> Tensor:
        old = x.clone() if is_tracked(x, *args, *named.values()) else x  # A gradient may read the old values.
        new = function(old, *(old if one is x else one for one in args), **named)
        if dtypes.is_float(new.dtype) > dtypes.is_float(x.dtype):
            raise TypeError(f"An in-place operation gives {new.dtype}, which {x.dtype} cannot hold. Convert it first.")
        return x.copy_(new)

    return method


def _restriding(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(x: Tensor, *args: Any, **named: Any) -> Tensor:
        if is_tracked(x):
            name = function.__name__
            raise NotImplementedError(f"{name}_ cannot change a tensor that has a gradient. Write x = x.{name}(...).")
        x.data = function(x, *args, **named).data
        return x

    return method


def _repeating(multiply: Callable[..., Tensor]) -> Callable[..., Any]:
    def method(x: Tensor, other: Any) -> Any:
        """To PyTorch, `[0] * length` repeats the list."""
        repeats = type(other) in (list, tuple) and x.size == 1 and x.dtype.kind == "i" and caller_spelling() != "minidl"
        return other * x.item() if repeats else multiply(x, other)

    return method


def conversion(*args: Any, device: Any = None, dtype: Any = None, other: Tensor | None = None) -> tuple[Any, Any]:
    """The device and the dtype, or None, that the arguments of `to` ask for."""
    for one in (*args, other):
        if isinstance(one, Tensor):
            device, dtype = one.device, one.dtype
        elif isinstance(one, np.dtype | type):
            dtype = _types.as_dtype(one)
        elif one is not None and not isinstance(one, bool):  # A bool is non_blocking.
            device = _types.as_device(one)
    return device, dtype


def _to(x: Tensor, *args: Any, device: Any = None, dtype: Any = None, copy: bool = False) -> Tensor:
    device, dtype = conversion(*args, device=device, dtype=dtype)
    if device == "cpu" and recording.current.recorder is not None and x.dtype.kind == "i" and x.ndim == 1:
        device = None  # PyTorch wants `lengths.cpu()`, but a recording has one device and reads nothing on the host.
    result = x if device is None else RELEASED["to"](x, device)
    result = result if dtype is None else result.astype(dtype)
    return x.clone() if copy and result is x else result


def _type(x: Tensor, dtype: Any = None) -> Any:
    if dtype is None:
        prefix = "torch." if x.device == "cpu" else "torch.cuda."
        return next(name for name, kind in _TYPES.items() if kind.dtype == x.dtype and name == prefix + kind.__name__)
    kind = _TYPES.get(dtype, dtype)
    return _to(x, kind.device, kind.dtype) if isinstance(kind, TensorType) else x.astype(_types.as_dtype(kind))


def _strides(x: Tensor, memory_format: str) -> layout.Shape:
    return (layout.channels_last if memory_format.startswith("channels_last") else layout.dense_strides)(x.shape)


@functools.wraps(RELEASED["__init__"])
def _init(x: Tensor, data: Any = (), *sizes: int, **named: Any) -> None:
    if not isinstance(data, Array) and caller_spelling() != "minidl":
        data = legacy(data, *sizes, **named).data
    RELEASED["__init__"](x, data)


def _squeeze(x: Tensor, axis: Any = None, *more: int, dim: Any = None) -> Tensor:
    if dim is None and not more:
        try:
            return RELEASED["squeeze"](x, axis)
        except ValueError:  # PyTorch leaves an axis alone whose size is not 1.
            if caller_spelling() == "minidl":
                raise
    return FUNCTIONS["squeeze"](x, (axis, *more) if more else axis if dim is None else dim)


def _transpose(x: Tensor, *axes: int, **named: int) -> Tensor:
    if not named and caller_spelling() == "minidl":
        RELEASED["transpose"](x, *axes)  # Raises, since such a file may mean NumPy's.
    return _TRANSPOSE(x, *axes, **named)


def _set_data(x: Tensor, value: Any) -> None:
    array = value.data if isinstance(value, Tensor) else value
    if recording.current.recorder is None or (array.shape, array.dtype) != (x.shape, x.dtype):
        RELEASED["data"].fset(x, array)
    else:
        x.data.set(array)  # A replay cannot give a tensor another array.


def _detach_(x: Tensor) -> Tensor:
    x._edge, x._base, x._requires_grad = None, None, False
    return x


def _random_(x: Tensor, *bounds: int) -> Tensor:
    return x.copy_(randint(*bounds or (dtypes.counts_to(x.dtype),), x.shape, device=x.device))


_OPERATORS = {"add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "power": "rpow"}
_OPERATORS |= {"floor_divide": "rfloordiv", "remainder": "rmod", "matmul": "rmatmul", "equal": "eq", "not_equal": "ne"}
_OPERATORS |= {"less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le"}
_OPERATORS |= {"bitwise_and": "rand", "bitwise_or": "ror", "bitwise_xor": "rxor"}


def _ufunc(x: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **named: Any) -> Any:
    """`np.exp(x)` computes on the host. `array * x` arrives here too, and stays the tensor's own operation."""
    if method == "__call__" and not named and ufunc.__name__ in _OPERATORS and inputs[1] is x:
        return getattr(x, f"__{_OPERATORS[ufunc.__name__]}__")(inputs[0])
    if is_tracked(*inputs) or method == "at" or any(isinstance(one, Tensor) for one in named.get("out", ())):
        raise TypeError(f"np.{ufunc.__name__} cannot pass a gradient or write to a tensor. Give it x.detach().numpy().")
    result = getattr(ufunc, method)(*(one.numpy() if isinstance(one, Tensor) else one for one in inputs), **named)
    return result if "out" in named else md.tensor(result, device=x.device)


_METHODS: dict[str, Callable[..., Any]] = {
    "view": view,
    "view_as": lambda x, other: view(x, other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: FUNCTIONS["expand"](x, other.shape),
    "repeat": lambda x, *counts: md.repeat(x, sizes_of(counts)),
    "flip": lambda x, *axes: md.flip(x, sizes_of(axes)),
    "where": lambda x, condition, other: md.where(condition, x, other),
    "contiguous": lambda x, memory_format="": arranged(x, _strides(x, memory_format)),
    "is_contiguous": lambda x, memory_format="": layout.same_strides(x.shape, x.steps, _strides(x, memory_format)),
    "dim": lambda x: x.ndim,
    "ndimension": lambda x: x.ndim,
    "nelement": FUNCTIONS["numel"],
    "stride": lambda x, dim=None: x.steps if dim is None else x.steps[dim],
    "element_size": lambda x: x.dtype.itemsize,
    "data_ptr": lambda x: x.data.address,
    "get_device": lambda x: -1 if x.device == "cpu" else _types.device(x.device).index,
    "type": _type,
    "type_as": lambda x, other: _to(x, other),
    "cpu": lambda x: _to(x, "cpu"),
    "cuda": lambda x, device=None: x if device is None and x.device != "cpu" else _to(x, "cuda", device),
    "numpy": lambda x, force=False: x.data.get(),
    "__contains__": lambda x, value: bool((x == value).any()),
    "__lshift__": lambda x, places: x * 2**places,
    "__rshift__": lambda x, places: x // 2**places,
    "pin_memory": lambda x: x,
    "new": like(legacy, False),
    **{f"new_{name}": like(CREATORS[name], False) for name in ("zeros", "ones", "empty", "full", "tensor")},
    **{name: functools.partial(_type, dtype=dtype) for name, dtype in _types.CONVERSIONS.items()},
    "zero_": lambda x: x.copy_(0),
    "fill_": lambda x, value: x.copy_(value),
    "fill_diagonal_": lambda x, value: x.masked_fill_(md.eye(len(x), x.shape[1], dtype="bool", device=x.device), value),
    "normal_": lambda x, mean=0.0, std=1.0: x.copy_(init.normal_(md.zeros_like(x), mean, std)),
    "uniform_": lambda x, a=0.0, b=1.0: x.copy_(init.uniform_(md.zeros_like(x), a, b)),
    "bernoulli_": lambda x, p=0.5: x.copy_(md.bernoulli(md.zeros(x.shape, device=x.device) + p)),
    "exponential_": lambda x, lambd=1.0: x.copy_(-md.log1p(-md.rand(x.shape, device=x.device)) / lambd),
    "random_": _random_,
    "detach_": _detach_,
}
_PROPERTIES: dict[str, Callable[[Tensor], Any]] = {
    "is_cuda": lambda x: x.device != "cpu",
    "is_cpu": lambda x: x.device == "cpu",
    "is_leaf": lambda x: not x.requires_grad or x._edge is None,
    "grad_fn": lambda x: None if x.is_leaf else SimpleNamespace(name=x._edge[0].name),  # type: ignore
    "nbytes": lambda x: x.size * x.dtype.itemsize,
    "mT": lambda x: x.swapaxes(-1, -2),
    "layout": lambda x: "strided",
    **dict.fromkeys(("is_sparse", "is_meta", "is_nested"), lambda x: False),
}
_IN_PLACE = """abs acos add addmm arccos arcsin arctan atan2 baddbmm bitwise_and bitwise_not bitwise_or bitwise_xor ceil
clamp clamp_max clamp_min clip cos cumprod cumsum div divide eq erf exp expm1 floor floor_divide ge gt index_add
index_copy index_fill index_put le log log1p lt masked_fill masked_scatter mul multiply nan_to_num ne neg pow relu
remainder round rsqrt scatter scatter_add scatter_reduce sigmoid sign sin sqrt sub subtract tanh tril triu
true_divide"""
_UNSUPPORTED = "as_strided resize_ resize_as_ set_ storage to_sparse real imag inverse det svd cholesky mode renorm"


def _refusal(name: str) -> property:
    def refuse(x: Tensor) -> None:
        raise unsupported("A tensor", name, [*FUNCTIONS, *_METHODS])

    return property(refuse)


def install() -> None:
    """Add the methods."""
    members: dict[str, Any] = {name: adapted(one) for name, one in (FUNCTIONS | _METHODS).items()}
    members |= {f"{name}_": _in_place(members[name]) for name in (*_IN_PLACE.split(), *special.FORMULAS)}
    members |= {name: _repeating(RELEASED[name]) for name in ("__mul__", "__rmul__")}
    members |= {name: adapted(RELEASED[name]) for name in (*SHARED, "copy_", "backward")}
    members |= {name: _clashing(name) for name in ("max", "min", "var", "std")}
    members |= {"squeeze": _squeeze, "to": adapted(_to), "__init__": _init, "__array_ufunc__": _ufunc}
    members |= {f"{name}_": _restriding(members[name]) for name in ("squeeze", "unsqueeze", "transpose", "t")}
    members |= {name: writing_through(RELEASED[name]) for name in ("_assign", "__setitem__")}
    members |= {name: indexing(members.get(name, RELEASED[name])) for name in ("__getitem__", "__setitem__")}
    members |= {name: property(getter) for name, getter in _PROPERTIES.items()}
    members |= {name: _refusal(name) for name in _UNSUPPORTED.split()}
    members["size"] = property(lambda x: math.prod(x._data.shape) if called_by_minidl() else _types.count(x.shape))
    members["shape"] = property(lambda x: x._data.shape if called_by_minidl() else _types.Size(x._data.shape))
    members["data"] = property(lambda x: x._data if caller_spelling() == "minidl" else x.detach(), _set_data)
    name_of = RELEASED["device"].fget
    members["device"] = property(lambda x: name_of(x) if called_by_minidl() else _types.device(name_of(x)))
    extend(Tensor, members | {"transpose": _transpose})
