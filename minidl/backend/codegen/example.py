"""The source of a formula's kernel for people to read, made without any device."""

import inspect
import math
from typing import Any

from minidl.backend.codegen.program import generate
from minidl.backend.core import dtypes, layout
from minidl.backend.core.compute import describe
from minidl.backend.core.dtypes import DType, DTypeLike
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import Formula
from minidl.backend.core.view import Buffer, View


class _Nowhere:
    """Stands in for a device: its arrays have a layout and no memory."""

    def empty(self: Any, shape: Shape, dtype: DType, strides: Shape | None = None, weak: bool = False) -> View:
        return View(
            Buffer(self, math.prod(shape) * dtype.itemsize), dtype, shape, strides or layout.dense_strides(shape)
        )


def example_source(formula: Formula, dtype: DTypeLike, axis: Shape = (), signature_of: Formula | None = None) -> str:
    """The CUDA for contiguous matrices of `dtype` in place of every argument that has no default."""
    device = _Nowhere()
    operands = [
        device.empty((1024, 1024), dtypes.as_dtype(dtype))
        if parameter.default is parameter.empty
        else parameter.default
        for parameter in inspect.signature(signature_of or formula).parameters.values()
    ]
    (program,) = generate([describe(formula, operands, axis)[1]], processors=128)
    return program.source
