"""The dtype in which matrix products and convolutions run, under `autocast` or not."""

from minidl.autograd.modes import allow_tf32, modes
from minidl.backend.core import copies, dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.dtypes import DType
from minidl.tensors.operation import Operation
from minidl.tensors.tensor import Tensor, edge_of


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which a product of `dtype` operands is taken now."""
    lowered = modes.autocast is not None and dtypes.is_float(dtype) and dtype != dtypes.float64
    return modes.autocast if lowered and modes.autocast is not None else dtype


def uses_tf32(dtype: DType) -> bool:
    """Whether a product in `dtype` may round to TF32."""
    return allow_tf32.enabled and dtype == dtypes.float32


def as_factor(x: Tensor, dtype: DType) -> Tensor:
    """`x` in `dtype`. A parameter's 16-bit values come from its buffer's copy, and its gradient stays 16-bit."""
    if x.dtype == dtype:
        return x
    if dtype in dtypes.HALVES and (x if x._base is None else x._base)._keeps_copy:
        if modes.hooks:
            return _autocast(x, dtype)
        copy = Tensor(copies.lowered(x._data, dtype))  # Its gradient goes on unchanged, so it needs no entry.
        if modes.taping and (edge := edge_of(x)):
            copy._edge, copy._requires_grad = edge, True
        return copy
    return x.astype(dtype)


@Operation
def _autocast(x: Tensor, dtype: DType) -> Array:
    return copies.lowered(x.data, dtype)


_autocast.gradient()(lambda taped, grad, x, dtype: [grad])
