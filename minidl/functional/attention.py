"""Scaled dot-product attention."""

import math
from typing import Any

from minidl.autograd.observing import composite
from minidl.backend.calls import Attention, AttentionGradient
from minidl.backend.core import dtypes, layout, random
from minidl.backend.core.array import Array, empty_rows
from minidl.backend.core.compute import compute, identity, position
from minidl.backend.core.device import launch
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating, require_number
from minidl.tensors.elementwise import broadcast_to
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.precision import as_factor, compute_dtype, uses_tf32
from minidl.tensors.tensor import Tensor, require_tensor

_NAME = "scaled_dot_product_attention"
_UNIT = 8  # Fused kernels need every row to start at a multiple of this many elements.


@composite
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """dropout(softmax(scale * query @ key.T + mask)) @ value, in memory that is linear in the lengths.

    Args:
        query: (..., heads, L, D).
        key: (..., heads, S, D).
        value: (..., heads, S, E). The result is (..., heads, L, E).
        attn_mask: Broadcasts to (..., heads, L, S). It is added to the scores; a boolean one is True where attention
            *is* allowed. A query that may see no key gives zeros.
        dropout_p: The share of weights to drop. It applies in eval mode too.
        is_causal: Whether query i sees only the keys up to i.
        scale: By default 1 / √D.
        enable_gqa: Allows fewer heads of keys and values, each of which serves a group of neighbouring query heads.
    """
    outer = _outer_shape(query, key, value, enable_gqa)
    dropout = require_number(_NAME, "dropout_p", dropout_p, 0, 1)
    if isinstance(scale, Tensor):
        query, scale = query * scale, 1.0
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else require_number(_NAME, "scale", scale, -math.inf)
    dtype = compute_dtype(dtypes.promote(query.dtype, dtypes.promote(key.dtype, value.dtype)))
    shape = (*outer, query.shape[-2], value.shape[-1])
    mask = None if attn_mask is None else _as_mask(attn_mask, (*shape[:-1], key.shape[-2]))
    if not (query.size and key.size and value.size):
        return broadcast_to((query.sum() + key.sum() + value.sum()).astype(dtype) * 0, shape)
    groups = (*outer[:-1], max(key.shape[-3:-2] + value.shape[-3:-2], default=1))
    q, k, v = (_in_four_axes(as_factor(x, dtype), own) for x, own in ((query, outer), (key, groups), (value, groups)))
    seeds = None
    if dropout:
        seeds = compute(_seed, *random.draw(q.data.buffer.device, (*q.shape[:2], 1, 2)), device=q.data.buffer.device)
    out = attention(q, k, v, mask, seeds, scale, bool(is_causal), dropout)[0]
    return out if out.shape == shape else out.reshape(shape)


def _outer_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Shape:
    """The result's axes before its last two, after checking the operands."""
    for x in (query, key, value):
        require_floating(_NAME, x)
        if x.device != query.device:
            raise ValueError(f"{_NAME} got tensors on {query.device} and on {x.device}. Move one with .to(device).")
    found = f"{query.shape}, {key.shape} and {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 2 or key.shape[-2:] != (value.shape[-2], query.shape[-1]):
        raise ValueError(f"{_NAME} needs shapes (..., L, D), (..., S, D) and (..., S, E) but got {found}.")
    own, shared = query.shape[:-2], layout.broadcast_shapes(key.shape[:-2], value.shape[:-2])
    if own and shared and 1 not in (own[-1], shared[-1]) and own[-1] != shared[-1]:
        if not grouped or not shared[-1] or own[-1] % shared[-1]:
            raise ValueError(
                f"{_NAME} needs as many key heads as query heads, or with enable_gqa=True a divisor, but got {found}."
            )
        shared = (*shared[:-1], 1)
    return layout.broadcast_shapes(own, shared)


def _in_four_axes(x: Tensor, outer: Shape) -> Tensor:
    """`x`, broadcast to the axes `outer` before its last two, as (batch, heads, length, width)."""
    if x.size != math.prod(shape := (*outer, *x.shape[-2:])):
        x = broadcast_to(x, shape)
    return x if x.ndim == 4 == len(shape) else x.reshape(math.prod(outer[:-1]), math.prod(outer[-1:]), *shape[-2:])


def _as_mask(mask: Tensor, scores: Shape) -> Tensor:
    """A checked mask, with four axes."""
    require_tensor(_NAME, mask)
    if mask.dtype != dtypes.bool_ and not dtypes.is_float(mask.dtype):
        raise TypeError(f"{_NAME} needs a boolean or floating attn_mask but got {mask.dtype}. Compare it: mask != 0.")
    own = (1,) * (len(scores) - mask.ndim) + mask.shape
    if len(own) > len(scores) or any(size not in (1, whole) for size, whole in zip(own, scores)):
        raise ValueError(f"{_NAME} needs an attn_mask that broadcasts to the scores, {scores}, but got {mask.shape}.")
    outer = own[:-2] if math.prod(own[:-3]) == 1 else scores[:-3] + own[-3:-2]
    return _in_four_axes(mask if mask.ndim >= 2 else mask.reshape(own), outer)


def _seed(*stream: Scalar) -> Scalar:
    return random.random_bits(stream) & (2**62 - 4)


@Operation
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seeds: Array | None,
    scale: float,
    causal: bool,
    dropout: float,
) -> tuple[Array, Array]:
    """The call `Attention`. Its result lies as `q` does, so joining the heads again takes no copy."""
    inputs, device = _inputs(q, k, v, mask, seeds), q.data.buffer.device
    out = _empty_like(inputs[0], (*q.shape[:3], v.shape[3]))
    logsumexp = device.empty((*q.shape[:3], 1), dtypes.wide(q.dtype))
    launch(device, Attention(inputs, (out, logsumexp), scale, causal, mask is not None, dropout, uses_tf32(q.dtype)))
    return out, logsumexp


@attention.gradient("q", "k", "v", "mask", 0, 1, twice=False)
def _(
    taped: Taped,
    grads: list[Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    seeds: Any,
    scale: float,
    causal: bool,
    dropout: float,
) -> Gradients:
    (out, logsumexp), device = (result.data for result in taped.results), q.data.buffer.device
    scores, learned = (*q.shape[:3], k.shape[2]), taped.needed[3]
    inputs = _inputs(q, k, v, mask, seeds, scores if learned else None)
    dout = _aligned(grads[0].astype(q.dtype).data)
    outputs = (*_gradients_like(*inputs[:3]), *([empty_rows(device, scores, q.dtype)] if learned else []))
    settings = scale, causal, mask is not None, dropout, uses_tf32(q.dtype)
    launch(device, AttentionGradient((*inputs, out, logsumexp, dout), outputs, *settings))
    found = list(outputs)
    if learned:
        seen = compute(_seen, found[3], causal, position(scores, 2), position(scores, 3), mask.dtype)
        found[3] = seen.sum(tuple(axis for axis, size in enumerate(mask.shape) if size == 1), keepdims=True)
    return [Tensor(array) for array in found]


def _seen(slope: Scalar, causal: bool, query: Scalar, key: Scalar, dtype: DType) -> Scalar:
    return (where(key > query, 0, slope) if causal else slope).astype(dtype)


def _bias(mask: Scalar) -> Scalar:
    return where(mask, 0.0, -math.inf) if mask.dtype == dtypes.bool_ else mask


def _inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seeds: Array | None, whole: Shape | None = None
) -> tuple[Array, ...]:
    """The call's inputs. The bias has the shape `whole` if there is one."""
    inputs = [_aligned(x.data) for x in (q, k, v)]
    if mask is not None:
        shape = (*mask.shape[:3], k.shape[2])
        inputs.append(compute(_bias, mask.data, out=[empty_rows(q.data.buffer.device, whole or shape, q.dtype)]))
    return tuple(inputs if seeds is None else [*inputs, seeds])


def _aligned(x: Array) -> Array:
    """`x`, or a copy of it if its rows are not separate, dense, and as aligned as their size allows."""
    unit = _UNIT if x.shape[3] % _UNIT == 0 else 1
    steps = [stride for size, stride in zip(x.shape[:3], x.element_strides) if size > 1]
    starts_well = x.element_strides[3] == 1 and x.address % (unit * x.dtype.itemsize) == 0
    if starts_well and all(step >= x.shape[3] and step % unit == 0 for step in steps):
        return x
    return compute(identity, x, out=[x.buffer.device.empty(x.shape, x.dtype)])


def _empty_like(x: Array, shape: Shape) -> Array:
    """An uninitialised array with dense rows, and the other axes in the order that they have in `x`."""
    order = (*(abs(stride) + 2 for stride in x.element_strides[:3]), 1)
    return x.buffer.device.empty(shape, x.dtype, layout.dense_strides(shape, order))


def _gradients_like(q: Array, k: Array, v: Array) -> list[Array]:
    """Arrays for their gradients. If the three fill one product, these lie likewise and make up its gradient."""
    shape, strides = (3, *q.shape), (k.offset - q.offset, *q.element_strides)
    joined = q.restride(shape, strides)
    if layout.is_dense(shape, strides) and k.coincides(joined[1]) and v.coincides(joined[2]):
        return list(q.buffer.device.empty(shape, q.dtype, strides))
    return [_empty_like(x, x.shape) for x in (q, k, v)]
