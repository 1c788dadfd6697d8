"""The product of a tensor's elements. Its other reductions are formulas, in `backend/core/methods.py`."""

import functools
import operator

from minidl.backend.core import dtypes
from minidl.backend.core.layout import Shape
from minidl.tensors.tensor import Tensor


def product(x: Tensor, axes: Shape) -> Tensor:
    """The product over `axes`, which the result keeps with size 1.

    Halves are multiplied until one element is left. No gradient then divides, so all are right beside a zero.
    """
    dtype = x.dtype if dtypes.is_float(x.dtype) else dtypes.int64
    if not x.size:
        return x.sum(axes, keepdims=True) + 1
    result = x.astype(dtypes.wide(dtype))
    for axis in axes:
        rows, left_over = result.swapaxes(0, axis), []
        while len(rows) > 1:
            half, odd = divmod(len(rows), 2)
            left_over += [rows[-1:]] if odd else []
            rows = rows[:half] * rows[half : 2 * half]
        result = functools.reduce(operator.mul, left_over, rows).swapaxes(0, axis)
    return (result.clone() if result.size == x.size else result).astype(dtype)
