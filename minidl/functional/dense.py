"""Dense layers: products with a weight matrix."""

import math

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DTypeLike
from minidl.functional.inputs import require_floating
from minidl.functional.unit_norm import unit_vectors
from minidl.tensors import Tensor
from minidl.tensors.matmul import product
from minidl.tensors.precision import as_factor, compute_dtype


@composite
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for x of shape (..., in) and weight (out, in), in the weight's dtype or `autocast`'s."""
    rows = _as_rows("Linear", x, weight)
    dtype = compute_dtype(weight.dtype)
    if bias is not None:
        require_floating("Linear", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"{_label('Linear', weight)} needs a bias of shape {weight.shape[:1]} but got {bias.shape}."
            )
        bias = as_factor(bias, dtype)
    result = product(as_factor(rows, dtype), as_factor(weight, dtype), False, True, bias)
    return result if rows is x else result.reshape(*x.shape[:-1], weight.shape[0])


@composite
def cosine_linear(x: Tensor, weight: Tensor, out_dtype: DTypeLike | None = None) -> Tensor:
    """The cosine between each vector of x, (..., in), and each row of weight, (classes, in).

    The product runs in the weight's dtype or `autocast`'s. `out_dtype="float32"` keeps its unrounded sums.
    """
    rows = _as_rows("CosineLinear", x, weight)
    dtype = compute_dtype(weight.dtype)
    wanted = dtype if out_dtype is None else cosine_dtype(out_dtype)
    direct = dtype if wanted == dtype else dtypes.wide(dtype)
    result = product(unit_vectors(rows, dtype), unit_vectors(weight, dtype), False, True, None, direct)
    return (result if rows is x else result.reshape(*x.shape[:-1], weight.shape[0])).astype(wanted)


def cosine_dtype(out_dtype: DTypeLike) -> dtypes.DType:
    """`out_dtype`, checked to be one that can hold a cosine."""
    dtype = dtypes.as_dtype(out_dtype)
    if not dtypes.is_float(dtype):
        raise TypeError(f'CosineLinear needs a floating out_dtype but got {dtype}. Use None or "float32".')
    return dtype


def _label(layer: str, weight: Tensor) -> str:
    return f"{layer}({weight.shape[1]}, {weight.shape[0]})"


def _as_rows(layer: str, x: Tensor, weight: Tensor) -> Tensor:
    """`x` as a matrix whose rows fit `weight`."""
    require_floating(layer, x)
    require_floating(layer, weight)
    shape, sizes = x.shape, weight.shape
    if len(sizes) != 2:
        raise ValueError(f"{layer} needs a weight of shape (outputs, inputs) but got {sizes}.")
    if shape[-1:] != sizes[1:]:
        if len(shape) > 2 and math.prod(shape[1:]) == sizes[1]:
            fix = "Put Flatten() before it."
        elif len(shape) > 3:
            fix = f"Put Flatten() before it, and use in_features={math.prod(shape[1:])}."
        else:
            fix = f"Use in_features={shape[-1]}." if shape else "Give the input an axis."
        raise ValueError(f"{_label(layer, weight)} needs inputs of shape (..., {sizes[1]}) but got {shape}. {fix}")
    return x if len(shape) == 2 else x.reshape(math.prod(shape[:-1]), shape[-1])
