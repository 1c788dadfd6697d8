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
    """Residual branches: the attentions that a subclass names, and then two dense layers.

    Each branch is a method with PyTorch's name, since programs override and call those.
    """

    _attentions: tuple[str, ...]
    self_attn: MultiheadAttention
    dropout1: Dropout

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
        for number, branch in enumerate((*attentions, self._ff_block), 1):
            norm = getattr(self, f"norm{number}")
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x

    def _sa_block(self, x: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool = False) -> Tensor:
        return self.dropout1(_attended(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Tensor:
        last = getattr(self, f"dropout{len(self._attentions) + 1}")
        return last(self.linear2(self.dropout(self.activation(self.linear1(x)))))


def _attended(layer: Module, x: Tensor, source: Tensor, mask: Any, padding: Any, causal: bool) -> Tensor:
    return layer(x, source, source, key_padding_mask=padding, need_weights=False, attn_mask=mask, is_causal=causal)[0]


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
        return self._run(src, lambda x: self._sa_block(x, src_mask, src_key_padding_mask, is_causal=is_causal))


class TransformerDecoderLayer(_Layer):
    """An encoder's layer with attention to `memory` in its middle."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention
    dropout2: Dropout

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
            lambda x: self._sa_block(x, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            lambda x: self._mha_block(x, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )

    def _mha_block(
        self, x: Tensor, mem: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool = False
    ) -> Tensor:
        return self.dropout2(_attended(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal))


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
        src = self._encoded(src, mask, src_key_padding_mask)
        return src if self.norm is None else self.norm(src)

    def _encoded(self, x: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
        """The last layer's result as the norm gets it."""
        return x


def _copies(layer: Module, count: int) -> ModuleList:
    require_sizes("A stack of Transformer layers", num_layers=count)
    return ModuleList(copy.deepcopy(layer) for _ in range(count))


class Transformer(Module):
    """An `encoder` of the source, and a `decoder` of the target that attends to its result."""

    _encoder_kind = TransformerEncoder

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

        self.encoder = custom_encoder or stack(self._encoder_kind, TransformerEncoderLayer, num_encoder_layers)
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
