"""ONNX's convolutions, pooling, norms, resizing, attention and recurrent layers, in the form that `operators` has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import minidl as md
from minidl import functional as F
from minidl.autograd.observing import composite
from minidl.functional import resampling
from minidl.functional.recurrent import Weights, recurrent
from minidl.functional.windows import Slide, windows
from minidl.modules.attention import split_heads
from minidl.onnx.operators import OPERATORS, require
from minidl.onnx.rules import GATE_ORDERS
from minidl.tensors.tensor import Tensor

_pad = OPERATORS["Pad"]


def _halves(totals: Any, auto_pad: str) -> list[int]:
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [*before, *(total - one for total, one in zip(totals, before))]


def _windowing(x: Tensor, taps: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str) -> tuple[Any, ...]:
    """The strides, the dilations, and the padding before and after."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], taps, strides, dilations)
        pads = _halves([max((count - 1) * gap - (size - 1) % step, 0) for size, count, step, gap in axes], auto_pad)
    return strides, dilations, pads[:rank], pads[rank:]


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Any = None,
) -> Tensor:
    strides, dilations, before, after = _windowing(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = _pad(x, [0, 0, *before, 0, 0, *after]), 0
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, strides, before, dilations, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = 0,
    output_shape: Any = None,
) -> Tensor:
    rank, convolve = x.ndim - 2, getattr(F, f"conv_transpose{x.ndim - 2}d")
    strides, dilations, before, after = _windowing(x, (), strides, dilations, pads, "NOTSET")
    if before == after and not output_shape and not auto_pad.startswith("SAME"):
        return convolve(x, weight, bias, strides, before, output_padding, group, dilations)
    y, pads = convolve(x, weight, None, strides, 0, output_padding, group, dilations), [*before, *after]
    if output_shape or auto_pad.startswith("SAME"):
        totals = np.subtract(y.shape[2:], output_shape or np.multiply(x.shape[2:], strides))
        pads = np.add(_halves(totals.clip(0), auto_pad), [0] * rank + [*totals.clip(None, 0)]).tolist()
    y = _pad(y, [-one for one in pads], None, [*range(2, x.ndim)])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _pooling(largest: bool) -> Callable[..., Any]:
    def pool(
        x: Tensor,
        *,
        kernel_shape: Any,
        strides: Any = None,
        dilations: Any = None,
        pads: Any = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        storage_order: int = 0,
        outputs: int,
    ) -> Any:
        strides, gaps, before, after = _windowing(x, kernel_shape, strides, dilations, pads, auto_pad)
        rank, plain = x.ndim - 2, before == after and all(2 * one <= taps for one, taps in zip(before, kernel_shape))
        if outputs > 1:
            require(plain and not storage_order, "MaxPool's indices with uneven padding or in column order")
            top, places = getattr(F, f"max_pool{rank}d")(x, kernel_shape, strides, before, gaps, ceil_mode, True)
            planes = md.arange(len(x) * x.shape[1], device=x.device).reshape(len(x), -1, *[1] * rank)
            return top, places + planes * math.prod(x.shape[2:])
        if plain and largest and x.dtype.kind not in "iu":
            return getattr(F, f"max_pool{rank}d")(x, kernel_shape, strides, before, gaps, ceil_mode)
        if plain and not largest and max(gaps) == 1:
            return getattr(F, f"avg_pool{rank}d")(x, kernel_shape, strides, before, ceil_mode, count_include_pad)
        slides = []
        for size, taps, step, gap, start, end in zip(x.shape[2:], kernel_shape, strides, gaps, before, after):
            places = (size + start + end - (taps - 1) * gap - 1 + (step - 1) * ceil_mode) // step + 1
            places -= ceil_mode and (places - 1) * step >= size + start
            slides.append(Slide(size + start + end, places, taps, step, 0, gap))

        def windowed(values: Tensor, margin: float, beyond: float) -> Tensor:
            return windows(_pad(values, [0, 0, *before, 0, 0, *after], margin), tuple(slides), beyond)

        axes = tuple(range(3, 2 + 2 * rank, 2))
        if largest:
            return windowed(x * 1.0, -math.inf, -math.inf).max(axes).astype(x.dtype)
        return windowed(x, 0, 0).sum(axes) / windowed(md.ones_like(x[:1, :1]), count_include_pad, 0).sum(axes)

    return pool


def _batch_norm(
    x: Tensor, *parts: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, training: bool
) -> Tensor:
    weight, bias, mean, variance = (*parts[:2], None, None) if training_mode and not training else parts
    return F.batch_norm(x, mean, variance, weight, bias, training or bool(training_mode), 1 - momentum, epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    shape, axes = x.shape[axis:], tuple(range(axis % x.ndim, x.ndim))
    y = F.layer_norm(x, shape, _spread(scale, shape), _spread(bias, shape), epsilon)
    return y if outputs == 1 else (y, x.mean(axes, True), md.rsqrt(x.var(axes, True) + epsilon))


def _spread(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x is None or x.shape == shape else md.broadcast_to(x, shape)


def _group_norm(x: Tensor, *affine: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    weight, bias = (md.repeat_interleave(one, x.shape[1] // len(one)) for one in affine)  # Opset 18's are by group.
    return F.group_norm(x, num_groups, weight, bias, epsilon)


def _taps(old: int, new: int, scale: float, mode: str, grid: str, rounding: str, slope: float) -> resampling.Taps:
    steps = np.arange(new)
    centres = {
        "asymmetric": (steps.astype(np.float32) / np.float32(scale)).astype(float),  # It rounds as ONNX Runtime does.
        "align_corners": steps * (old - 1) / max(new - 1, 1),
        "pytorch_half_pixel": ((steps + 0.5) / scale - 0.5) * (new > 1),
    }.get(grid, (steps + 0.5) / scale - 0.5)[:, None]
    if mode == "nearest":
        centres = centres.round(9) + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        sources = (np.floor if rounding in ("floor", "round_prefer_ceil") else np.ceil)(centres)
        return sources.clip(0, old - 1).astype(np.int64), None
    sources = np.floor(centres) + (np.arange(-1, 3) if mode == "cubic" else np.arange(2))
    weights = resampling.keys(abs(sources - centres), slope) if mode == "cubic" else 1 - abs(sources - centres)
    return sources.clip(0, old - 1).astype(np.int64), weights


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    axes: Any = None,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    grid, given = coordinate_transformation_mode, dict(zip(np.array(axes or range(x.ndim)) % x.ndim, sizes or scales))
    require(grid in ("asymmetric", "align_corners", "half_pixel", "pytorch_half_pixel"), f"Resize on the grid {grid}")
    require(not (antialias or exclude_outside), "Resize with antialias or exclude_outside")
    require(keep_aspect_ratio_policy == "stretch", "Resize that keeps the aspect ratio")
    each = [given.get(axis, old if sizes else 1) for axis, old in enumerate(x.shape)]
    return _resize_as_given(x, each, bool(sizes), (mode, grid, nearest_mode, cubic_coeff_a))


@composite  # So that an export has Resize again, for any size.
def _resize_as_given(x: Tensor, given: list[Any], are_sizes: bool, how: tuple[str, str, str, float]) -> Tensor:
    factors = [new / old for new, old in zip(given, x.shape)] if are_sizes else given
    new = tuple(math.floor(round(old * factor, 4)) for old, factor in zip(x.shape, factors))
    if new == x.shape:  # As in ONNX Runtime and PyTorch, whatever the scales.
        return x.clone()
    first, settings = next(axis for axis, one in enumerate(factors) if one != 1), [(one, *how) for one in factors]
    return resampling.resample(x, tuple(map(resampling.Resampling, [_taps] * x.ndim, x.shape, new, settings))[first:])


def _attention(
    q: Tensor,
    key: Tensor,
    v: Tensor,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    require(not softcap and outputs < 4, "Attention with softcap, or its scores as an output")
    if joined := q.ndim == 3:
        q, key, v = split_heads(q, q_num_heads), split_heads(key, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key is not None:
        require(not is_causal, "causal Attention with past keys")
        key, v = md.concatenate([past_key, key], 2), md.concatenate([past_value, v], 2)
    y = F.scaled_dot_product_attention(q, key, v, mask, 0.0, bool(is_causal), scale, enable_gqa=True)
    return y.swapaxes(1, 2).flatten(2) if joined else y, key, v


def _late_reset(x: Tensor, h: Tensor, weights: Weights, reverse: bool) -> tuple[Tensor, ...]:
    """ONNX's default GRU, which resets the state before the product and so has no fused loop."""
    steps, split = [], 2 * h.shape[1]
    bias = 0 if weights.bias_hh is None else weights.bias_hh
    for gates in md.unbind(F.linear(x, weights.weight_ih, weights.bias_ih) + bias)[:: -1 if reverse else 1]:
        reset, update = md.split(md.sigmoid(gates[:, :split] + F.linear(h, weights.weight_hh[:split])), 2, 1)
        candidate = md.tanh(gates[:, split:] + F.linear(reset * h, weights.weight_hh[split:]))
        steps.append(h := candidate + update * (h - candidate))
    return md.stack(steps[:: -1 if reverse else 1]), h


def _recurrence(kind: str, usual: list[str]) -> Callable[..., Any]:
    def layer(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Any = None,
        lengths: Any = None,
        h: Any = None,
        c: Any = None,
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        activations: Any = None,
        layout: int = 0,
        linear_before_reset: int = 0,
        input_forget: int = 0,
    ) -> list[Tensor]:
        named = [one.lower() for one in activations or usual * len(w)]
        cell = "relu" if kind == "tanh" and {*named} == {"relu"} else kind
        require(
            not input_forget and (cell == "relu" or named[: len(usual) * len(w)] == usual * len(w)), f"gates of {named}"
        )
        late = kind == "gru" and not linear_before_reset
        require(not late or lengths is None, "a GRU with sequence_lens but not linear_before_reset")
        x, h, c = (one.swapaxes(0, 1) if layout and one is not None else one for one in (x, h, c))
        blank, order, found = md.zeros((x.shape[1], r.shape[2]), x.dtype, x.device), np.argsort(GATE_ORDERS[cell]), []
        for side in range(len(w)):
            parts = (w[side], r[side], *((None, None) if b is None else md.split(b[side], 2)))
            weights = Weights(*(_reordered(one, order) for one in parts))
            states = [blank if one is None else one[side] for one in ((h, c) if kind == "lstm" else (h,))]
            reverse = direction == "reverse" or side == 1
            found.append(
                _late_reset(x, states[0], weights, reverse)
                if late
                else recurrent(cell, x, states, weights, lengths, reverse)
            )
        steps, *lasts = zip(*found)
        y = md.stack(steps, 1)
        return [y.permute(2, 0, 1, 3) if layout else y, *(md.stack(one, layout) for one in lasts)]

    return layer


def _reordered(gates: Tensor | None, order: Any) -> Any:
    if gates is None:
        return None
    pieces = md.split(gates, len(order))
    return md.concatenate([pieces[one] for one in order])


LAYERS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pooling(largest=True),
    "AveragePool": _pooling(largest=False),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), True),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: F.instance_norm(
        x, None, None, scale, bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "RMSNormalization": lambda x, scale, *, axis=-1, epsilon=1e-5, stash_type=1: F.rms_norm(
        x, x.shape[axis:], _spread(scale, x.shape[axis:]), epsilon
    ),
    "LpNormalization": lambda x, *, axis=-1, p=2: F.normalize(x, p, axis),
    "GridSample": lambda x, grid, *, mode="linear", padding_mode="zeros", align_corners=0: (
        require("cubic" not in mode, "cubic GridSample")  # type: ignore[func-returns-value]
        or F.grid_sample(x, grid, "nearest" if mode == "nearest" else "bilinear", padding_mode, align_corners)
    ),
    "AffineGrid": lambda theta, shape, *, align_corners=0: F.affine_grid(theta, shape, bool(align_corners)),
    "LRN": lambda x, *, size, alpha=1e-4, beta=0.75, bias=1.0: md.flip(  # An even window leans the other way in ONNX.
        F.local_response_norm(md.flip(x, 1), size, alpha, beta, bias), 1
    ),
    "Resize": _resize,
    "Attention": _attention,
    "LSTM": _recurrence("lstm", ["sigmoid", "tanh", "tanh"]),
    "GRU": _recurrence("gru", ["sigmoid", "tanh"]),
    "RNN": _recurrence("tanh", ["tanh"]),
}
