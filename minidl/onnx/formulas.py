"""A formula as ONNX nodes, by the `onnx` column of the table of primitives."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.array import as_operands
from minidl.backend.core.compute import Position, settle, symbol_for
from minidl.backend.core.operators import Formula
from minidl.backend.core.primitives import PRIMITIVES
from minidl.backend.core.view import View
from minidl.onnx.graph import Graph, Unexportable, Value
from minidl.tensors.tensor import Tensor


def spell(
    graph: Graph, formula: Formula, operands: Sequence[Any], axes: layout.Shape, outputs: Sequence[Any]
) -> list[Value]:
    """The formula's results, with the shapes and dtypes of `outputs`."""
    arrays = as_operands(tuple(one._data if isinstance(one, Tensor) else one for one in operands))
    returned = formula(*(symbol_for(slot, one) for slot, one in enumerate(arrays)))
    roots = [settle(one, arrays)._node for one in (returned if isinstance(returned, tuple | list) else [returned])]
    own = [one.shape if isinstance(one, View | Position) else () for one in arrays]
    whole = layout.broadcast_shapes(*own, *(one.shape for one in outputs))
    found: dict[nodes.Node, Any] = {}  # What depends on no tensor is worked out here, as a NumPy number.
    shapes: dict[nodes.Node, layout.Shape] = {}

    def spread(node: nodes.Node, shape: layout.Shape, dtype: Any) -> Value:
        value = graph.cast(found[node], dtype)
        return value if shapes[node] == shape else graph.Expand(value, [*shape])

    for node in nodes.walk(roots):
        arguments = [found[one] for one in node.args]
        shapes[node] = layout.broadcast_shapes((), *(shapes[one] for one in node.args))
        if node.op == "constant" or (node.is_load and type(arrays[node.detail]) in (int, float)):
            found[node] = node.dtype.type(arrays[node.detail] if node.is_load else node.detail)
        elif node.is_load:
            found[node], shapes[node] = graph.cast(arrays[node.detail], node.dtype), own[node.detail]
        elif node.op == "reduce":
            found[node] = _reduced(graph, node.detail, [*axes], *(spread(one, whole, one.dtype) for one in node.args))
            shapes[node] = tuple(1 if axis in axes else size for axis, size in enumerate(whole))
        elif node.op == "part":
            found[node] = arguments[0][node.detail]
        elif all(isinstance(one, np.generic) for one in arguments):
            with np.errstate(all="ignore"):
                number = (
                    arguments[0].astype(node.detail) if node.op == "cast" else PRIMITIVES[node.op].numpy(*arguments)
                )
            found[node] = node.dtype.type(number)
        elif node.op == "cast":
            found[node] = graph.cast(graph.cast(arguments[0], node.detail), node.dtype)
        else:
            found[node] = graph.cast(_primitive(graph, node.op, arguments), node.dtype)
    return [spread(root, output.shape, output.dtype) for root, output in zip(roots, outputs)]


def _widened(graph: Graph, x: Any) -> Value:
    """Runtimes have little arithmetic for bools and short integers."""
    return graph.cast(x, dtypes.int32 if x.dtype.itemsize < 4 else x.dtype)


def _primitive(graph: Graph, name: str, arguments: list[Any]) -> Value:
    primitive, dtype = PRIMITIVES[name], arguments[-1].dtype
    if not primitive.onnx:
        raise Unexportable(f"the primitive {name}")
    first = primitive.typing == "where" or (len(arguments) if primitive.typing == "bits" and dtype.kind == "b" else 0)
    values = dict(zip("abc", [*arguments[:first], *(_widened(graph, one) for one in arguments[first:])]))

    def built(tree: Any) -> Any:
        if isinstance(tree, ast.Call):
            return graph.node(ast.unparse(tree.func), *map(built, tree.args))
        return values[tree.id] if isinstance(tree, ast.Name) else ast.literal_eval(tree)

    return built(ast.parse(primitive.onnx.split(" | ")[-(dtype.kind in "iu")], mode="eval").body)


def _reduced(graph: Graph, name: str, axes: list[int], x: Value, place: Value | None = None) -> list[Value]:
    def over(operator: str, value: Value) -> Value:
        return graph.cast(graph.node(operator, _widened(graph, value), axes), value.dtype) if axes else value

    if name == "sum":
        return [over("ReduceSum", x)]
    if name == "moments":
        mean = over("ReduceMean", x)
        return [mean, over("ReduceMean", graph.Mul(centred := graph.Sub(x, mean), centred))]
    top = over("ReduceMax", x)
    if name == "softmax":
        top = graph.Max(top, float(np.finfo(x.dtype).min))
        return [top, over("ReduceSum", graph.Exp(graph.Sub(x, top)))]
    return [top] if place is None else [top, over("ReduceMin", graph.Where(graph.Equal(x, top), place, 2**31 - 1))]
