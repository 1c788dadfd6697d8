"""Users' own kernels on arrays, made from formulas. For tensors with gradients, use `md.elementwise`."""

from typing import Any

from minidl.backend.codegen import example_source
from minidl.backend.core import layout
from minidl.backend.core.array import Array, as_operands
from minidl.backend.core.compute import compute, describe, name_of
from minidl.backend.core.device import launch
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Axes
from minidl.backend.core.operators import Formula, Operators
from minidl.backend.core.reductions import max_of, min_of, sum_of
from minidl.backend.core.scalar import as_scalar


def _operands(formula: Formula, operands: tuple[Any, ...]) -> list[Any]:
    kinds = {isinstance(operand, Array) for operand in operands if isinstance(operand, Operators)}
    if kinds != {True}:
        raise TypeError(f"{name_of(formula)} needs an array, and takes no tensor. Use to_gpu(values) or tensor.data.")
    return as_operands(operands)


class ElementwiseKernel:
    """A formula applied to every element of broadcast arrays: `ElementwiseKernel(lambda a, x, y: a * x + y)`."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula

    def __call__(self, *operands: Any, out: Array | tuple[Array, ...] | None = None) -> Any:
        """The formula's result, or tuple of results, for arrays and numbers; written to `out` if given."""
        targets = () if out is None else out if isinstance(out, tuple | list) else (out,)
        if not all(isinstance(target, Array) for target in targets):
            raise TypeError("out must be an array or a tuple of them. Use to_gpu(values) or tensor.data.")
        device, work, results = describe(self._formula, _operands(self._formula, operands), out=targets)
        if work.kernel.outer_size:
            if len(targets) > (count := len(work.outputs)):
                raise ValueError(f"{work.name} got {len(targets)} outputs for {count} results. Pass one for each.")
            launch(device, work)
        return results

    def source(self, dtype: DTypeLike = "float32") -> str:
        """The CUDA generated for contiguous arrays of `dtype`. Needs no GPU."""
        return example_source(self._formula, dtype)


class ReductionKernel:
    """The "sum", "max" or "min" of a formula over axes, in one pass: `ReductionKernel(lambda x, y: x * y)`."""

    def __init__(self, formula: Formula, reduce: str = "sum") -> None:
        reducers = {"sum": sum_of, "max": max_of, "min": min_of}
        if reduce not in reducers:
            raise ValueError(f'ReductionKernel needs reduce="sum", "max" or "min" but got {reduce!r}.')
        self._formula, self._reduce = formula, reduce
        self._reduced: Formula = lambda *symbols: reducers[reduce](as_scalar(formula(*symbols)))
        self._reduced.__name__ = f"{reduce}_of_{name_of(formula)}"

    def __call__(self, *operands: Any, axis: Axes = None, keepdims: bool = False) -> Array:
        """The reduction over `axis` of the broadcast operands; None means all axes."""
        converted = _operands(self._formula, operands)
        shape = layout.broadcast_shapes(*(one.shape for one in converted if isinstance(one, Array)))
        axes = layout.as_axes(axis, len(shape))
        if self._reduce != "sum" and any(shape[one] == 0 for one in axes):
            raise ValueError(f"{self._reduce} over axes {axes} of the shape {shape} has no elements to choose from.")
        result = compute(self._reduced, *converted, axis=axes)
        return result if keepdims else result.squeeze(axes)

    def source(self, dtype: DTypeLike = "float32") -> str:
        """The CUDA generated for the rows of contiguous matrices of `dtype`. Needs no GPU."""
        return example_source(self._reduced, dtype, axis=(1,), signature_of=self._formula)
