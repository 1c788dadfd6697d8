"""ONNX for minidl's operations. A rule gets the graph, the results, and the operation's arguments in order.

It returns the results' values; or None, to export the operations that this one is made of, as those with no rule are.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.core import dtypes, layout
from minidl.backend.core.compute import identity
from minidl.functional.convolution import transposed_sizes
from minidl.functional.normalization import trailing_shape
from minidl.functional.pooling import window_settings
from minidl.onnx.formulas import spell
from minidl.onnx.graph import Graph, Unexportable, Value
from minidl.tensors import indexing
from minidl.tensors.tensor import ARRAY_INDICES, Tensor

Results = Sequence[Tensor]
GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}  # ONNX's, by PyTorch's numbers.
_END = 2**63 - 1
_REDUCERS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin", "prod": "ReduceProd"}


def _assign(g: Graph, out: Results, x: Tensor, formula: Any, operands: Sequence[Any]) -> Any:
    if formula is identity and not isinstance(operands[0], Tensor | int | float):
        value = g.Expand(g.cast(np.asarray(operands[0]), x.dtype), [*x.shape])
    else:
        (value,) = spell(g, formula, operands, (), [x])
    g.write(x._data, value)
    return []


def _reduced(g: Graph, out: Results, x: Tensor, name: str, axis: Any, keepdims: bool, ddof: float = 0) -> Any:
    axes, keep = [*layout.as_axes(axis, x.ndim)], {"keepdims": int(keepdims)}
    if name in _REDUCERS and axes and out[0].dtype.itemsize > 1:
        return g.node(_REDUCERS[name], g.cast(x, out[0].dtype), axes, **keep)
    if name in ("argmax", "argmin") and len(axes) == 1 and x.dtype.itemsize > 1:
        return g.node(f"ArgM{name[4:]}", x, axis=axes[0], **keep)._replace(dtype=dtypes.int64)
    if name in ("var", "std") and axes:
        centred = g.Sub(wide := g.cast(x, out[0].dtype), g.ReduceMean(wide, axes))
        count = g.Sub(g.cast(np.int64(math.prod(x.shape[one] for one in axes)), wide.dtype), float(ddof))
        variance = g.Div(g.ReduceSum(g.Mul(centred, centred), axes, **keep), count)
        return variance if name == "var" else g.Sqrt(variance)
    return None


def _items(g: Graph, index: Any, masks: bool = False) -> list[Any]:
    items = [*index] if isinstance(index, tuple) else [index]
    for one in items:
        if isinstance(one, Tensor) and one.dtype == dtypes.bool_ and not masks and g.value(one).name in g.varying:
            raise Unexportable("indexing with a mask that depends on the input (use md.where)")
    return items


def _getitem(g: Graph, out: Results, x: Tensor, index: Any) -> Any:
    items = _items(g, index)
    if any(isinstance(one, ARRAY_INDICES) for one in items):
        return None
    if (place := next((place for place, one in enumerate(items) if one is Ellipsis), None)) is not None:
        items[place : place + 1] = [slice(None)] * (x.ndim + 1 - sum(one is not None for one in items))
    value, indexed = g.value(x), [one for one in items if one is not None]
    for axis, item in reversed([*enumerate(indexed)]):
        if not isinstance(item, slice):
            value = g.Gather(value, np.int64(operator.index(item)), axis=axis)
        elif item != slice(None):
            defaults = (0, _END) if (item.step or 1) > 0 else (-1, -_END)
            ends = [[own if given is None else given] for given, own in zip((item.start, item.stop), defaults)]
            value = g.Slice(value, *ends, [axis], [item.step or 1])
    kept = [one for one in items if one is None or isinstance(one, slice)]
    added = [axis for axis, one in enumerate(kept) if one is None]
    return g.Unsqueeze(value, added) if added else value


def _coordinates(g: Graph, indices: Sequence[Any], shape: layout.Shape) -> Value:
    each = (g.Unsqueeze(g.Expand(g.cast(one, dtypes.int64), [*shape]), [-1]) for one in indices)
    return g.Concat(*each, axis=-1)


def _setitem(g: Graph, out: Results, x: Tensor, index: Any, value: Any) -> Any:
    single = math.prod(np.shape(value)) == 1
    if not any(isinstance(one, ARRAY_INDICES) for one in _items(g, index, masks=single)):
        return None
    view, arrays, place = indexing._parse(x, index)
    if len(arrays) == 1 and arrays[0].dtype == dtypes.bool_ and single:
        return None
    _items(g, index)
    chosen = indexing._select(view, arrays)
    places = g.GatherND(g.places_of(view._data), _coordinates(g, chosen.indices, chosen.shape))
    shape = chosen.shape + view.shape[len(chosen.sizes) :]
    order = indexing._order(len(shape), len(chosen.shape), place)
    values = g.Expand(
        g.cast(value if isinstance(value, Tensor) else np.asarray(value), x.dtype), [shape[one] for one in order]
    )
    g.write(x._data, values, g.permuted(places, order))
    return []


def _gather(g: Graph, out: Results, x: Tensor, chosen: Any, sparse: bool) -> Any:
    if len(chosen.indices) == 1:
        return g.Gather(x, g.cast(chosen.indices[0], dtypes.int64))
    return g.GatherND(x, _coordinates(g, chosen.indices, chosen.shape))


def _select(g: Graph, out: Results, x: Tensor, axes: list[int]) -> Any:
    dropped = [one for one in range(x.ndim) if one not in axes]
    return g.permuted(g.Squeeze(x, dropped) if dropped else x, [sorted(axes).index(one) for one in axes])


def _top(g: Graph, x: Tensor, k: int | None, axis: int | None, largest: bool) -> list[Value]:
    size = k if k is not None else x.size if axis is None else x.shape[axis]
    values = g.cast(g.Reshape(x, [-1]) if axis is None else x, x.dtype if x.dtype.itemsize >= 4 else dtypes.float32)
    values, places = g.TopK(values, [size], axis=axis or 0, largest=int(largest), outputs=2)
    return [g.cast(values, x.dtype), places._replace(dtype=dtypes.int64)]


def _linear(g: Graph, out: Results, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    rows = g.cast(x, weight.dtype)
    if x.ndim == 2:
        return g.Gemm(rows, weight, bias, transB=1)
    product = g.MatMul(rows, g.Transpose(weight))
    return product if bias is None else g.Add(product, bias)


def _product(g: Graph, out: Results, a: Any, b: Any, flip_a: bool = False, flip_b: bool = False, *rest: Any) -> Any:
    a, b = (
        g.Transpose(x, perm=[0, 2, 1] if x.ndim == 3 else [1, 0]) if flip else x
        for x, flip in ((a, flip_a), (b, flip_b))
    )
    product = g.MatMul(*(g.cast(one, out[0].dtype) for one in (a, b)))
    return g.Add(product, rest[0]) if rest and rest[0] is not None else product


def _convolution(g: Graph, out: Results, x: Tensor, weight: Tensor, role: str, shape: Any, how: Any) -> Any:
    settings = {"strides": how.stride, "pads": how.padding * 2, "dilations": how.dilation, "group": how.groups}
    if role == "forward":
        return g.Conv(x, weight, kernel_shape=weight.shape[2:], **settings)
    least = transposed_sizes(x.shape[2:], weight.shape[2:], how.stride, how.padding, how.dilation)
    return g.ConvTranspose(x, weight, output_padding=[*map(operator.sub, shape[2:], least)], **settings)


def _pooling(rank: int, largest: bool) -> Callable[..., Any]:
    def rule(g: Graph, out: Results, x: Tensor, kernel_size: Any, stride: Any, padding: Any, *rest: Any) -> Any:
        taps, steps, margins, gaps = window_settings(
            "pool", rank, kernel_size, stride, padding, rest[0] if largest else 1
        )
        settings = {"kernel_shape": taps, "strides": steps, "pads": margins * 2, "ceil_mode": int(rest[largest])}
        batch = x if x.ndim == rank + 2 else g.Unsqueeze(x, [0])
        if largest and rest[2]:
            top, places = g.MaxPool(batch, dilations=gaps, outputs=2, **settings)
            found = [top, g.Mod(places._replace(dtype=dtypes.int64), math.prod(x.shape[-rank:]))]
        elif largest:
            found = [g.MaxPool(batch, dilations=gaps, **settings)]
        elif rest[2] is not None or (rest[0] and rest[1] and any(margins)):
            return None  # Runtimes disagree on the divisor of a padded window that fits only partly.
        else:
            found = [g.AveragePool(batch, count_include_pad=int(rest[1] and any(margins)), **settings)]
        return found if batch is x else [g.Squeeze(one, [0]) for one in found]

    return rule


def _padded(g: Graph, x: Tensor, before: Any, after: Any, fill: float | None, mode: str = "constant") -> Value:
    """Pads the last axes. Pad's own `axes` is not used, since ONNX Runtime fails on it behind a Transpose."""
    rest = [0] * (x.ndim - len(before))
    return g.Pad(x, [*rest, *before, *rest, *after], g.cast(fill or 0, x.dtype), mode=mode)


def _reaches(g: Graph, slide: Any) -> Value:
    """(places, taps): the elements of a padded axis that each window reads."""
    starts = g.Unsqueeze(g.Mul(g.count(slide.places), slide.stride), [1])
    return g.Add(starts, np.arange(slide.taps) * slide.dilation)


def _windows(g: Graph, out: Results, x: Tensor, slides: Sequence[Any], fill: float | None) -> Any:
    axes = range(x.ndim - len(slides), x.ndim)
    value = _padded(g, x, [one.padding for one in slides], [one.padding + one.stride for one in slides], fill)
    for axis, slide in reversed([*zip(axes, slides)]):
        value = g.Gather(value, _reaches(g, slide), axis=axis)
    return value


def _fold(g: Graph, out: Results, values: Tensor, slides: Sequence[Any], like: Any) -> Any:
    value, shape = g.value(values), [*values.shape]
    for axis, slide in enumerate(slides, len(like) - len(slides)):
        before, after, count = shape[:axis], shape[axis + 2 :], slide.places * slide.taps
        places = g.Expand(g.Reshape(_reaches(g, slide), [-1, *[1] * len(after)]), [*before, count, *after])
        blank = g.filled([*before, slide.size + 2 * slide.padding, *after], 0, values.dtype)
        value = g.ScatterElements(blank, places, g.Reshape(value, [*before, count, *after]), axis=axis, reduction="add")
        value, shape = (
            g.Slice(value, [slide.padding], [slide.padding + slide.size], [axis]),
            [*before, slide.size, *after],
        )
    return value


def _pad(g: Graph, out: Results, x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Any:
    if mode == "circular" or not pad or (mode != "constant" and min(pad) < 0):
        return None
    return _padded(g, x, pad[-2::-2], pad[::-2], value, mode.replace("replicate", "edge"))


def _pad_constant(g: Graph, out: Results, x: Tensor, before: Any, sizes: Any, fill: float | None) -> Any:
    after = [new - old - shift for new, old, shift in zip(sizes, x.shape[-len(sizes) :], before)]
    return _padded(g, x, before, after, fill)


def _resample(g: Graph, out: Results, x: Tensor, maps: Sequence[Any], adjoint: bool) -> Any:
    value = g.value(x)
    for axis, (rule, old, new, settings) in enumerate(maps, x.ndim - len(maps)):
        indices, weights = rule(old, new, *settings)
        value = g.Gather(value, np.maximum(indices[:, 0] if weights is None else indices, 0), axis=axis)
        if weights is not None:
            weights = (weights * (indices >= 0)).reshape(*indices.shape, *[1] * (x.ndim - 1 - axis))
            value = g.ReduceSum(g.Mul(value, g.cast(weights, x.dtype)), [axis + 1], keepdims=0)
    return value


def _interpolate(
    g: Graph, out: Results, x: Tensor, size: Any, factor: Any, mode: str, corners: Any, recompute: Any, smooth: bool
) -> Any:
    # A pixel on the border between two sources may pick the other one in a runtime, so exact tables are preferred.
    uneven = any(new % old for new, old in zip(out[0].shape[2:], x.shape[2:]))
    if smooth or mode in ("area", "nearest-exact") or (mode == "nearest" and uneven and g.fixed):
        return None
    kind = "nearest" if mode == "nearest" else "cubic" if mode == "bicubic" else "linear"
    grid = "asymmetric" if mode == "nearest" else "align_corners" if corners else "half_pixel"
    how = kind, grid, "floor", -0.75
    if factor is None or recompute or corners:
        return _resize_as_given(g, out, x, [*out[0].shape], True, how)
    axes = zip(x.shape[2:], out[0].shape[2:], np.broadcast_to(factor, x.ndim - 2))
    factors = [1 if g.fixed and old == new else one for old, new, one in axes]  # An axis that keeps its size is copied.
    return _resize_as_given(g, out, x, [1, 1, *factors], False, how)


def _resize_as_given(g: Graph, out: Results, x: Tensor, given: list[Any], are_sizes: bool, how: Sequence[Any]) -> Any:
    settings = dict(zip(("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a"), how))
    return g.Resize(x, None, *((None, given) if are_sizes else (np.array(given, np.float32),)), **settings)


def _affine(g: Graph, x: Tensor, shape: layout.Shape, weight: Any, bias: Any) -> list[Value]:
    return [g.cast(np.full(shape, fill) if one is None else one, x.dtype) for one, fill in ((weight, 1), (bias, 0))]


def _channel_norm(operator: str | None) -> Callable[..., Any]:
    def rule(g: Graph, out: Results, x: Tensor, mean: Any, variance: Any, *rest: Any) -> Any:
        affine, own, eps = _affine(g, x, x.shape[1:2], *rest[:2]), rest[2], float(rest[4])
        if not own:
            return g.BatchNormalization(x, *affine, g.cast(mean, x.dtype), g.cast(variance, x.dtype), epsilon=eps)
        if mean is not None:
            raise Unexportable("a norm that updates its running statistics")
        return operator and g.node(operator, x, *affine, epsilon=eps)

    return rule


def _layer_norm(g: Graph, out: Results, x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float) -> Any:
    shape = trailing_shape("layer_norm", sizes)
    return g.LayerNormalization(x, *_affine(g, x, shape, weight, bias), axis=-len(shape), epsilon=float(eps))


def _prelu(g: Graph, out: Results, x: Tensor, weight: Tensor) -> Any:
    return g.PRelu(x, g.Reshape(g.cast(weight, x.dtype), [-1, *[1] * (x.ndim - 2)])) if x.ndim else None


def _attention(
    g: Graph, out: Results, q: Tensor, k: Any, v: Any, mask: Any, seeds: Any, scale: float, causal: bool, dropout: float
) -> Any:
    if dropout:
        raise Unexportable("attention with dropout in eval mode")
    rows, columns, groups = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    if mask is not None:
        bias = g.Where(mask, g.cast(0, q.dtype), -math.inf) if mask.dtype == dtypes.bool_ else g.cast(mask, q.dtype)
        mask = g.Expand(bias, [1, 1, rows, columns])
    if g.opset >= 23:
        return g.Attention(q, k, v, mask, scale=float(scale), is_causal=int(causal))
    if groups > 1:
        k, v = (g.Gather(one, np.arange(q.shape[1]) // groups, axis=1) for one in (k, v))
    scores = g.MatMul(g.Mul(q, float(scale)), g.Transpose(k, perm=[0, 1, 3, 2]))
    if causal:
        scores = g.Where(g.Less(g.Unsqueeze(g.count(rows), [1]), g.count(columns)), -math.inf, scores)
    if mask is None:
        return g.MatMul(g.Softmax(scores, axis=-1), v)
    blind = g.Equal(g.ReduceMax(scores := g.Add(scores, mask), [-1]), -math.inf)  # A query that sees no key gives 0.
    return g.Where(blind, 0, g.MatMul(g.Softmax(g.Where(blind, 0, scores), axis=-1), v))


def _recurrent(
    g: Graph, out: Results, cell: str, x: Tensor, states: Any, weights: Any, lengths: Any, reverse: bool
) -> Any:
    width, dtype = weights.weight_hh.shape[1], weights.weight_hh.dtype
    order = (np.array(GATE_ORDERS[cell])[:, None] * width + np.arange(width)).reshape(1, -1)
    w, r, *biases = (g.filled(order.shape, 0, dtype) if one is None else g.Gather(one, order) for one in weights)
    settings: dict[str, Any] = {"lstm": {}, "gru": {"linear_before_reset": 1}}.get(
        cell, {"activations": [cell.title()]}
    )
    settings |= {"hidden_size": width, "direction": "reverse" if reverse else "forward", "outputs": 1 + len(states)}
    firsts = [g.Unsqueeze(g.cast(one, dtype), [0]) for one in states]
    inputs = (
        g.cast(x, dtype),
        w,
        r,
        g.Concat(*biases, axis=1),
        None if lengths is None else g.cast(lengths, dtypes.int32),
    )
    steps, *lasts = g.node(cell.upper() if cell in ("lstm", "gru") else "RNN", *inputs, *firsts, **settings)
    if lengths is not None:  # ONNX leaves open what an empty sequence ends in.
        lasts = [g.Where(g.Unsqueeze(g.Equal(inputs[4], 0), [1]), *pair) for pair in zip(firsts, lasts)]
    return [g.Squeeze(steps, [1]), *(g.Squeeze(one, [0]) for one in lasts)]


def _arange(g: Graph, out: Results, start: float, stop: float | None, step: float, *rest: Any) -> Any:
    start, dtype = 0 if stop is None else start, out[0].dtype if dtypes.is_float(out[0].dtype) else dtypes.int64
    places = g.cast(g.count(len(out[0])), dtype)
    return g.Add(places if step == 1 else g.Mul(places, g.cast(step, dtype)), g.cast(start, dtype))


def _read_on_host(g: Graph, out: Results, x: Tensor, *rest: Any) -> Any:
    if g.value(x).name in g.varying:
        raise Unexportable("reading on the host a value that depends on the input (item(), numpy(), `if tensor:`)")
    return []


def _padded_again(g: Graph, out: Results, sequence: Any, value: float, total_length: int | None) -> None:
    if total_length is None:
        raise Unexportable("pad_packed_sequence without total_length")


def _drawn(operator: str) -> Callable[..., Any]:
    return lambda g, out, *_: g.node(operator, g.filled(out[0].shape, 0, out[0].dtype))


def _along(operator: str) -> Callable[..., Any]:
    return lambda g, out, x, dim: g.node(operator, x, axis=-1 if dim is None else dim) if x.ndim else None


RULES: dict[str, Callable[..., Any]] = {
    "formula": lambda g, out, formula, operands, axis, *_: spell(g, formula, operands, axis, out),
    "view": lambda *_: [],  # `Graph.value` finds it in its buffer, if it is used.
    "reshape": lambda g, out, x, shape: g.Reshape(x, [*out[0].shape]),
    "prod": lambda g, out, x, axis, keepdims: _reduced(g, out, x, "prod", axis, keepdims),
    "join": lambda g, out, axis, parts: g.Concat(*(g.cast(one, out[0].dtype) for one in parts), axis=axis),
    "scan": lambda g, out, x, axis: g.CumSum(g.cast(x, out[0].dtype), np.int64(axis)),
    "topk": lambda g, out, x, k, axis, largest: _top(g, x, k, axis, largest),
    "sort": lambda g, out, x, axis, descending: _top(g, x, None, axis, descending)[0],
    "argsort": lambda g, out, x, axis, descending: _top(g, x, None, axis, descending)[1],
    "einsum": lambda g, out, text, operands: g.Einsum(*(g.cast(one, out[0].dtype) for one in operands), equation=text),
    "scatter_add": lambda g, out, values, chosen: g.ScatterND(
        g.filled(out[0].shape, 0, values.dtype), _coordinates(g, chosen.indices, chosen.shape), values, reduction="add"
    ),
    "one_hot": lambda g, out, labels, classes: (
        None if classes < 0 else g.Equal(g.Unsqueeze(g.cast(labels, dtypes.int64), [-1]), g.count(classes))
    ),
    "tensor": lambda g, out, data, *_: g.value(data if isinstance(data, Tensor) else out[0].numpy()),
    "full": lambda g, out, shape, value, *_: g.filled(out[0].shape, value, out[0].dtype),
    "full_like": lambda g, out, x, value, *_: g.filled(x.shape, value, out[0].dtype),
    "with_gradient": lambda g, out, name, x, gradient, value: g.value(x if value is None else value),
    "rand": _drawn("RandomUniformLike"),
    "randn": _drawn("RandomNormalLike"),
    "softmax": _along("Softmax"),
    "log_softmax": _along("LogSoftmax"),
    "batch_norm": _channel_norm(None),
    "instance_norm": _channel_norm("InstanceNormalization"),
    "indexing": _gather,
    "matmul": _product,
    "copied_windows": _windows,
    **dict.fromkeys(("to", "fresh", "padded_rows", "penalty", "autocast"), lambda g, out, x, *_: g.value(x)),
    **dict.fromkeys(("item", "numpy", "array"), _read_on_host),
    **{f"{kind}_pool{rank}d": _pooling(rank, kind == "max") for kind in ("max", "avg") for rank in (1, 2, 3)},
    **{
        rule.__name__[1:]: rule
        for group in (
            (_arange, _assign, _getitem, _reduced, _select, _setitem),
            (_attention, _convolution, _layer_norm, _linear, _padded_again, _prelu, _recurrent),
            (_fold, _interpolate, _pad, _pad_constant, _resample, _resize_as_given),
        )
        for rule in group
    },
}
