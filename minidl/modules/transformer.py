"""The Transformer of Vaswani et al. (2017): layers, stacks and the whole. Masks are `MultiheadAttention`'s."""

import copy
import math
from collections.abc import Callable
from typing import Any

from minidl.backend.core.dtypes import DTypeLike
from minidl.backend.core.operators import where
from minidl.functional.activations import gelu, relu
from minidl.functional.inputs import require_sizes
from minidl.modules import init
from minidl.modules.attention import MultiheadAttention, future
from minidl.modules.containers import ModuleList
from minidl.modules.dense import Linear
from minidl.modules.module import Module
from minidl.modules.normalization import LayerNorm
from minidl.modules.regularizers import Dropout
from minidl.tensors import Tensor

Function = Callable[[Tensor], Tensor]


class _Layer(Module):
    """Residual branches: the attentions that a subclass names, and then two dense layers."""

    _attentions: tuple[str, ...]
    self_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ValueError(f'{type(self).__name__} needs "relu", "gelu" or a function but got {activation!r}.')
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **options))
        self.linear1 = Linear(d_model, dim_feedforward, **options)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **options)
        for number in range(1, len(self._attentions) + 2):
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, **options))
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation: Function = activation if callable(activation) else gelu if activation == "gelu" else relu

    def _run(self, x: Tensor, *attentions: Function) -> Tensor:
        for number, branch in enumerate((*attentions, self._feed_forward), 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))
        return x

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    layer: Module, memory: Tensor | None, mask: Tensor | None, padding: Tensor | None, causal: bool
) -> Function:
    """Attention to `memory`, or with none to the input itself."""

    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return layer(x, source, source, key_padding_mask=padding, need_weights=False, attn_mask=mask, is_causal=causal)[
            0
        ]

    return attend


class TransformerEncoderLayer(_Layer):
    """Self-attention, then two dense layers. Each is added to its input, with a layer norm after or else before."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._run(src, _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal))


class TransformerDecoderLayer(_Layer):
    """An encoder's layer with attention to `memory` in its middle."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._run(
            tgt,
            _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )


class TransformerDecoder(Module):
    """`num_layers` copies of a layer, and then `norm` if there is one. It takes the layer's arguments."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers, self.num_layers, self.norm = _copies(decoder_layer, num_layers), num_layers, norm

    def forward(self, tgt: Tensor, memory: Tensor, *masks: Any, **named_masks: Any) -> Tensor:
        for layer in self.layers:
            tgt = layer(tgt, memory, *masks, **named_masks)
        return tgt if self.norm is None else self.norm(tgt)


class TransformerEncoder(Module):
    """`num_layers` copies of a layer, and then `norm` if there is one. The last two settings have no effect."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__()
        self.layers, self.num_layers, self.norm = _copies(encoder_layer, num_layers), num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


def _copies(layer: Module, count: int) -> ModuleList:
    require_sizes("A stack of Transformer layers", num_layers=count)
    return ModuleList(copy.deepcopy(layer) for _ in range(count))


class Transformer(Module):
    """An `encoder` of the source, and a `decoder` of the target that attends to its result."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()

        def stack(kind: Callable[..., Module], layer: type[_Layer], count: int) -> Module:
            settings = dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first
            norm = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            return kind(layer(d_model, nhead, *settings, bias, device, dtype), count, norm)

        self.encoder = custom_encoder or stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = custom_decoder or stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: str | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """The (sz, sz) mask that is -inf above the diagonal and 0 elsewhere."""
        return where(future(sz, sz, device), -math.inf, 0.0).astype("float32" if dtype is None else dtype)
