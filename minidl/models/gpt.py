"""GPT-2 (Radford et al., 2019), with Hugging Face's parameter names, and generation on a key-value cache."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl import functional as F, modules as nn
from minidl.autograd.modes import no_grad
from minidl.backend.core.operators import log, where
from minidl.compiler import compile
from minidl.functional.inputs import require_indices, require_number, require_sizes
from minidl.modules.attention import head_width, split_heads
from minidl.modules.modes import in_mode
from minidl.tensors import Tensor, creation
from minidl.tensors.joining import concatenate
from minidl.tensors.sorting import topk


class Projection(nn.Module):
    """`Linear` with a weight of shape (inputs, outputs), as published. In memory it lies as `Linear`'s does."""

    def __init__(self, inputs: int, outputs: int, deviation: float = 0.02) -> None:
        super().__init__()
        self.weight = nn.Parameter((creation.randn((outputs, inputs)) * deviation).T)
        self.bias = nn.Parameter(creation.zeros((outputs,)))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class KeyValueCache:
    """Room for the keys and values of `capacity` tokens. Its shapes never change, so one recording serves every step.

    `length` is a tensor: the number of tokens that it holds.
    """

    def __init__(self, capacity: int, device: str | None = None) -> None:
        self.capacity, self.length = capacity, creation.zeros((), "int64", device)
        self._stores: dict[int, list[Tensor]] = {}

    def attend(self, layer: int, places: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the keys and values of the tokens at `places`, and let each attend to the tokens up to itself."""
        if layer not in self._stores:
            shape = (*k.shape[:2], self.capacity, k.shape[3])
            self._stores[layer] = [creation.zeros(shape, k.dtype, k.device) for _ in range(2)]
        keys, values = self._stores[layer]
        keys[:, :, places], values[:, :, places] = k, v
        seen = creation.arange(self.capacity, device=q.device) <= places.unsqueeze(1)
        return F.scaled_dot_product_attention(q, keys, values, seen)


class Block(nn.Module):
    """Causal self-attention and two dense layers, each after a layer norm and added to its input."""

    def __init__(self, width: int, heads: int, dropout: float, layers: int) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        small = 0.02 / math.sqrt(2 * layers)  # Keeps the sum of all branches as large as one.
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width, small)})
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"c_fc": Projection(width, 4 * width), "c_proj": Projection(4 * width, width, small)})

    def forward(self, x: Tensor, attend: Any = None) -> Tensor:
        joined = split_heads(self.attn["c_attn"](self.ln_1(x)), 3 * self.heads)
        q, k, v = (joined[:, part * self.heads : (part + 1) * self.heads] for part in range(3))
        if attend is None:
            mixed = F.scaled_dot_product_attention(q, k, v, None, self.drop.p if self.training else 0.0, True)
        else:
            mixed = attend(q, k, v)
        x = x + self.drop(self.attn["c_proj"](mixed.swapaxes(1, 2).reshape(x.shape)))
        return x + self.drop(self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), "tanh")))


class GPT2(nn.Module):
    """From tokens, (batch, length), to the scores of each next token, (batch, length, vocabulary)."""

    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, context: int, dropout: float) -> None:
        super().__init__()
        require_sizes("GPT2", 1, layers=layers, width=width, heads=heads, vocabulary=vocabulary, context=context)
        head_width(width, heads)
        self.context = context
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.02)
        self.drop = nn.Dropout(dropout)
        self.h = nn.ModuleList(Block(width, heads, dropout, layers) for _ in range(layers))
        self.ln_f = nn.LayerNorm(width)

    def features(self, tokens: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        """(batch, length, width). With a `cache`, the tokens follow those that it holds, and join them."""
        require_indices("GPT2", tokens)
        if tokens.ndim != 2 or tokens.shape[1] > self.context:
            raise ValueError(f"GPT2 needs (batch, length) with a length up to {self.context} but got {tokens.shape}.")
        if cache is None:
            x = self.drop(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]])
            for block in self.h:
                x = block(x)
            return self.ln_f(x)
        places = cache.length + creation.arange(tokens.shape[1], device=tokens.device)
        x = self.drop(self.wte(tokens) + self.wpe(places))
        for number, block in enumerate(self.h):
            x = block(x, functools.partial(cache.attend, number, places))
        cache.length.copy_(cache.length + tokens.shape[1])
        return self.ln_f(x)

    def forward(self, tokens: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        return F.linear(self.features(tokens, cache), self.wte.weight)

    @no_grad()
    def generate(self, tokens: Tensor, count: int, temperature: float = 1.0, top_k: int | None = None) -> Tensor:
        """`tokens`, (batch, length), and `count` more, drawn without dropout. Temperature 0 takes the likeliest.

        `top_k` draws among only that many. Once the context is full, it goes on from the context's later half.
        """
        require_indices("generate", tokens)
        require_sizes("generate", count=count, top_k=1 if top_k is None else top_k)
        temperature = require_number("generate", "temperature", temperature)
        if tokens.ndim != 2 or not tokens.size or top_k == 0:
            raise ValueError(f"generate needs (batch, length) tokens and top_k > 0 but got {tokens.shape} and {top_k}.")
        # Rounded up, so that texts of similar length share their kernels.
        cache = KeyValueCache(min(math.ceil((tokens.shape[1] + count) / 128) * 128, self.context), tokens.device)

        def draw(latest: Tensor) -> Tensor:
            scores = F.linear(self.features(latest, cache)[:, -1], self.wte.weight)
            return _sample(scores.astype("float32"), temperature, top_k).astype(latest.dtype)

        total, window, replay = tokens.shape[1] + count, self.context, compile(draw)
        with in_mode(False, self):
            while tokens.shape[1] < total:
                cache.length.copy_(0)
                drawn = [draw(start := tokens[:, -window:])]
                for _ in range(min(self.context - start.shape[1], total - tokens.shape[1] - 1)):
                    drawn.append(replay(drawn[-1]))
                tokens, window = concatenate([tokens, *drawn], 1), (self.context + 1) // 2
        return tokens

    def _adapted(self, mapping: Mapping[str, Any]) -> Mapping[str, Any]:
        """Published files may have a prefix, the causal masks, and a copy of `wte` as the output layer."""
        weights = {
            key.removeprefix("transformer."): value
            for key, value in mapping.items()
            if not re.fullmatch(r".*\.attn\.(masked_)?bias", key)
        }
        head = weights.pop("lm_head.weight", None)
        if head is not None and not np.array_equal(weights.setdefault("wte.weight", head), head):
            raise ValueError("GPT2 scores tokens with wte.weight, but these weights have another lm_head.weight.")
        return weights


def _sample(scores: Tensor, temperature: float, top_k: int | None) -> Tensor:
    """One token for each row, (batch, 1). The largest score after Gumbel noise is a draw from the softmax."""
    if temperature:
        if top_k is not None and top_k < scores.shape[1]:
            scores = where(scores >= topk(scores, top_k)[0][:, -1:], scores, -math.inf)
        scores = scores / temperature - log(-log(creation.rand_like(scores)))
    return scores.argmax(1, keepdims=True)


def gpt2(
    layers: int = 12,
    width: int = 768,
    heads: int = 12,
    vocabulary: int = 50257,
    context: int = 1024,
    dropout: float = 0.1,
) -> GPT2:
    """GPT-2: by default the smallest, of 124 million parameters. `layers=6` is DistilGPT2."""
    return GPT2(layers, width, heads, vocabulary, context, dropout)
