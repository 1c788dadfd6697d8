"""Attention with several heads, and its projections."""

import functools
import math
import operator
from collections.abc import Mapping

from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.functional.attention import scaled_dot_product_attention
from minidl.functional.dense import linear
from minidl.functional.inputs import require_floating, require_number, require_sizes
from minidl.functional.padding import pad
from minidl.functional.softmaxes import softmax
from minidl.modules import init
from minidl.modules.dense import Linear
from minidl.modules.module import Module
from minidl.tensors import Parameter, Tensor, creation
from minidl.tensors.elementwise import broadcast_to
from minidl.tensors.joining import concatenate
from minidl.tensors.tensor import require_tensor


class MultiheadAttention(Module):
    """Projects queries, keys and values, lets each head attend, and projects the joined heads.

    Inputs are (length, batch, width); with `batch_first`, (batch, length, width); or (length, width) for one sequence.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.kdim, self.vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        require_sizes("MultiheadAttention", 1, embed_dim=embed_dim, num_heads=num_heads, kdim=self.kdim, vdim=self.vdim)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, head_width(embed_dim, num_heads)
        self.dropout = require_number("MultiheadAttention", "dropout", dropout, 0, 1)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def parameter(wanted: bool, *shape: int) -> Parameter | None:
            return Parameter(creation.zeros(shape, dtype, device)) if wanted else None

        joined = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(joined, 3 * embed_dim, embed_dim)
        self.q_proj_weight = parameter(not joined, embed_dim, embed_dim)
        self.k_proj_weight = parameter(not joined, embed_dim, self.kdim)
        self.v_proj_weight = parameter(not joined, embed_dim, self.vdim)
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k, self.bias_v = parameter(add_bias_kv, 1, 1, embed_dim), parameter(add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the input projections by Xavier's rule, and zero the biases."""
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, shaped as `query`, and if `need_weights` the weights before dropout: (batch, [heads,] L, S).

        A mask is added to the scores; a boolean one is True where attention is *not* allowed. `key_padding_mask` is
        (batch, S), and `attn_mask` (L, S) or (batch * heads, L, S). `is_causal` takes the place of `attn_mask`.
        """
        q, k, v = map(self._heads, self._project(query, key, value))
        (batch, _, length, _), keys = q.shape, k.shape[2]
        extended = self.bias_k is not None or self.add_zero_attn
        fused_causal = is_causal and not extended
        if is_causal:
            attn_mask = future(length, keys, q.device) if need_weights or extended else None
        shapes: dict[Shape, Shape] = {
            (length, keys): (1, 1, length),
            (batch * self.num_heads, length, keys): (batch, self.num_heads, length),
        }
        by_pair = _as_bias("attn_mask", attn_mask, shapes)
        shapes = {(batch, keys) if query.ndim == 3 else (keys,): (batch, 1, 1)}
        by_key = _as_bias("key_padding_mask", key_padding_mask, shapes)
        biases = [bias for bias in (by_pair, by_key) if bias is not None]
        bias = functools.reduce(operator.add, biases) if biases else None
        if extended:
            k, v = self._extend(k, self.bias_k), self._extend(v, self.bias_v)
            bias = None if bias is None else pad(bias, (0, k.shape[2] - keys))
        dropout = self.dropout if self.training else 0.0
        mixed = scaled_dot_product_attention(q, k, v, by_key if fused_causal else bias, dropout, fused_causal)
        order = (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)
        result = self.out_proj(mixed.permute(order).reshape(query.shape))
        if not need_weights:
            return result, None
        # Apart from the result, so that a compiled step that ignores the weights does not compute them.
        scores = q * self.head_dim**-0.5 @ k.swapaxes(2, 3)
        weights = softmax(scores if bias is None else scores + bias, -1).astype(q.dtype)
        weights = weights.mean(1) if average_attn_weights else weights
        return result, weights if query.ndim == 3 else weights[0]

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """The three projections. Neighbours that are one tensor share a product."""
        inputs, width = (query, key, value), self.embed_dim
        for x, size in zip(inputs, (width, self.kdim, self.vdim)):
            require_floating("MultiheadAttention", x)
            if x.ndim not in (2, 3) or x.ndim != query.ndim or x.shape[-1] != size:
                axes = "batch, length" if self.batch_first else "length, batch"
                raise ValueError(f"MultiheadAttention needs inputs of shape ({axes}, {size}) but got {x.shape}.")
        axis = 0 if self.batch_first else 1
        if key.shape[:-1] != value.shape[:-1] or (query.ndim == 3 and query.shape[axis] != key.shape[axis]):
            raise ValueError(
                f"MultiheadAttention needs one batch size, on axis {axis}, and as many values as keys, but got "
                f"{query.shape}, {key.shape} and {value.shape}. Check batch_first."
            )
        results: list[Tensor] = []
        while (first := len(results)) < 3:
            count = 1
            while self.in_proj_weight is not None and first + count < 3 and inputs[first + count] is inputs[first]:
                count += 1
            rows = slice(first * width, (first + count) * width)
            weight = (
                getattr(self, f"{'qkv'[first]}_proj_weight")
                if self.in_proj_weight is None
                else self.in_proj_weight[rows]
            )
            joined = linear(inputs[first], weight, None if self.in_proj_bias is None else self.in_proj_bias[rows])
            results += [joined[..., part * width : (part + 1) * width] for part in range(count)]
        return results

    def _heads(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)
        return split_heads(x, self.num_heads)

    def _extend(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """`x` with the learned key or value after it, and then the zero one."""
        if learned is not None:
            extra = split_heads(learned.astype(x.dtype), self.num_heads)
            x = concatenate([x, broadcast_to(extra, (len(x), *extra.shape[1:]))], 2)
        return pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x


def head_width(width: int, heads: int) -> int:
    """The share of `width` that each head gets."""
    if heads < 1 or width % heads:
        raise ValueError(f"Attention cannot split a width of {width} among {heads} heads. Choose a divisor of {width}.")
    return width // heads


def split_heads(x: Tensor, heads: int) -> Tensor:
    """A view of (batch, length, width) as (batch, heads, length, width / heads)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def future(queries: int, keys: int, device: str | None) -> Tensor:
    """The (queries, keys) mask that is True where the key comes after the query."""
    return creation.arange(keys, device=device) > creation.arange(queries, device=device).unsqueeze(1)


def _as_bias(name: str, mask: Tensor | None, shapes: Mapping[Shape, Shape]) -> Tensor | None:
    """A mask as what it adds to the scores. `shapes` gives the first three axes for each shape that it may have."""
    if mask is None:
        return None
    require_tensor("MultiheadAttention", mask)
    if mask.shape not in shapes:
        raise ValueError(
            f"MultiheadAttention needs {name} of shape {' or '.join(map(str, shapes))} but got {mask.shape}."
        )
    if mask.dtype != dtypes.bool_ and not dtypes.is_float(mask.dtype):
        raise TypeError(
            f"MultiheadAttention needs a boolean or floating {name} but got {mask.dtype}. Compare it: == 0."
        )
    bias = where(mask, -math.inf, 0.0) if mask.dtype == dtypes.bool_ else mask
    return bias.reshape(*shapes[mask.shape], mask.shape[-1])
