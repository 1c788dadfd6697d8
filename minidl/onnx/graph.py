"""The ONNX graph of one run of a model, and which of its values each tensor holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from minidl.backend.core import dtypes, layout
from minidl.backend.core.array import Array
from minidl.backend.core.compute import Position
from minidl.backend.core.view import Buffer
from minidl.tensors.tensor import Tensor

_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "IsNaN", "IsInf")


class Unexportable(Exception):
    """Its text names something that has no ONNX form."""


class Value(NamedTuple):
    """An edge of the graph."""

    name: str
    dtype: Any


class Step(NamedTuple):
    """A node of the graph, and the layer that it came from."""

    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    layer: str


class Graph:
    """`graph.Add(a, b)` adds that node. An input is a `Value`, a tensor, a NumPy array or None; a list of integers,
    which is int64; or a number, which takes the dtype of the others.

    Attributes:
        constants: Host values, and arrays that no observed operation made, by name.
        shapes: The shapes in this run of the values that tensors held.
        varying: The names of the values that depend on the inputs' contents.
    """

    def __init__(self, opset: int, fixed: bool) -> None:
        self.opset, self.fixed, self.layer = opset, fixed, ""
        self.steps: list[Step] = []
        self.constants: dict[str, Any] = {}
        self.layers: dict[str, str] = {}
        self.shapes: dict[str, layout.Shape] = {}
        self.varying: set[str] = set()
        # For each buffer, the arrays in it whose values are known. The first is the one that it was made for.
        self.held: dict[Buffer, dict[int, tuple[Array, Value]]] = {}

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return functools.partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """The result of a new node, or a list of them."""
        given = [one if one is None or type(one) in (int, float) else self.value(one) for one in inputs]
        typed = [one.dtype for one in given[operator == "Where" :] if isinstance(one, Value)]
        values = [self.value(np.array(one, typed[0])) if type(one) in (int, float) else one for one in given]
        sources = tuple("" if one is None else one.name for one in values)
        names = tuple(f"/{len(self.steps)}.{number}" for number in range(outputs))
        self.steps.append(Step(operator, sources, names, attributes, self.layer))
        if not self.varying.isdisjoint(sources):
            self.varying.update(names)
        results = [Value(name, dtypes.bool_ if operator in _TESTS else typed[0]) for name in names]
        return results[0] if outputs == 1 else results

    def cast(self, x: Any, dtype: Any) -> Value:
        """`x` in `dtype`."""
        if isinstance(x, np.ndarray | np.generic | int | float):
            return self.value(np.asarray(x).astype(dtype))
        if (x := self.value(x)).dtype == dtype:
            return x
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))._replace(dtype=np.dtype(dtype))

    def filled(self, shape: Sequence[int], value: Any, dtype: Any) -> Value:
        """One number in every place."""
        return self.Expand(self.cast(value, dtype), [*shape])

    def count(self, size: int) -> Value:
        """The int64 numbers below `size`."""
        return self.Range(np.int64(0), np.int64(size), np.int64(1))

    def places(self, shape: layout.Shape, strides: layout.Shape, start: int = 0) -> Value:
        """start + Σ coordinate · stride, in this shape."""
        total = self.filled([1] * len(shape), start, dtypes.int64)
        for axis, (size, stride) in enumerate(zip(shape, strides)):
            if size != 1:
                total = self.Add(
                    total, self.Reshape(self.Mul(self.count(size), stride), [-1, *[1] * (len(shape) - 1 - axis)])
                )
        return total

    def value(self, x: Any) -> Value:
        """The value of anything that `node` takes."""
        if isinstance(x, Value):
            return x
        if isinstance(x, Position):
            return self.cast(self.places(*x), x.dtype)
        x = x._data if isinstance(x, Tensor) else x
        if isinstance(x, Array) and x.buffer in self.held:
            if id(x) not in self.held[x.buffer]:
                self.hold(x, self.Gather(self._memory(x.buffer), self.places_of(x)))
            return self.held[x.buffer][id(x)][1]
        name = f"/constant{len(self.constants)}"
        x = np.array(x, np.int64) if isinstance(x, list | tuple) else x if isinstance(x, Array) else np.asarray(x)
        self.constants[name], self.layers[name] = x, self.layer
        return Value(name, x.dtype)

    def hold(self, x: Tensor | Array, value: Value) -> None:
        """Note that `x` holds `value`."""
        array = x._data if isinstance(x, Tensor) else x
        self.held.setdefault(array.buffer, {})[id(array)] = array, value
        self.shapes.setdefault(value.name, array.shape)

    def places_of(self, x: Array) -> Value:
        """Where the elements of a view lie in its buffer."""
        return self.places(x.shape, x.element_strides, x.offset)

    def write(self, x: Array, value: Value, places: Value | None = None) -> None:
        """Overwrite `x`, or these places of its buffer. Every other view of the buffer is then found anew."""
        if x.buffer not in self.held:
            self.hold(x, self.value(x))
        base, _ = next(iter(self.held[x.buffer].values()))
        if places is None and x.covers_buffer() and (x is base or x.shape == base.shape and x.coincides(base)):
            self.held[x.buffer] = {id(base): (base, value), id(x): (x, value)}
            return
        order = layout.stride_order(base.element_strides)
        flat = [self.Reshape(one, [-1]) for one in (places or self.places_of(x), value)]
        memory = self.Reshape(self.ScatterElements(self._memory(x.buffer), *flat), [base.shape[one] for one in order])
        self.held[x.buffer] = {id(base): (base, self.permuted(memory, np.argsort(order).tolist()))}

    def permuted(self, x: Any, order: Sequence[int]) -> Value:
        """`x` with its axes in this order."""
        return self.value(x) if [*order] == sorted(order) else self.Transpose(x, perm=[*order])

    def _memory(self, buffer: Buffer) -> Value:
        """A buffer's elements in the order in which they lie."""
        base, value = next(iter(self.held[buffer].values()))
        if not base.covers_buffer() or min(base.element_strides, default=0) < 0:
            raise Unexportable("a strided view of part of a tensor")
        return self.Reshape(self.permuted(value, layout.stride_order(base.element_strides)), [-1])
