"""A table of learned vectors."""

from __future__ import annotations

from typing import Any

from minidl.backend.core.dtypes import DTypeLike
from minidl.functional.bags import embedding_bag
from minidl.functional.inputs import require_sizes
from minidl.functional.lookup import embedding, padding_row
from minidl.modules import init
from minidl.modules.module import Module
from minidl.tensors import Parameter, Tensor, creation


class Embedding(Module):
    """Turns integer indices of shape (...) into rows of `weight`: (..., embedding_dim).

    The row `padding_idx` starts as zeros and gets a zero gradient. With `sparse`, an optimizer step touches only the
    rows that were used.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        require_sizes("Embedding", num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        self.padding_idx, self.sparse = padding_row(padding_idx, self.num_embeddings), bool(sparse)
        self.weight = Parameter(creation.zeros((num_embeddings, embedding_dim), dtype, device))
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None, *, sparse: bool = False
    ) -> Embedding:
        """A layer with a copy of the matrix `embeddings`, which is not trained if `freeze`."""
        table = creation.tensor(embeddings)
        if table.ndim != 2:
            raise ValueError(f"Embedding.from_pretrained needs a matrix but got the shape {table.shape}.")
        layer = cls(len(table), 0, padding_idx=padding_idx, sparse=sparse, device=table.device)
        layer.embedding_dim, layer.weight = table.shape[1], Parameter(table, requires_grad=not freeze)
        return layer

    def reset_parameters(self) -> None:
        """Draw the rows from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, indices: Tensor) -> Tensor:
        return embedding(indices, self.weight, self.padding_idx, sparse=self.sparse)


class EmbeddingBag(Embedding):
    """The "mean", "sum" or "max" of the rows of `weight` in each bag of indices. See `F.embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse, device=device, dtype=dtype)
        self.mode, self.include_last_offset = mode, bool(include_last_offset)

    def forward(self, indices: Tensor, offsets: Tensor | None = None, per_sample_weights: Any = None) -> Tensor:
        settings = {name: getattr(self, name) for name in ("mode", "sparse", "include_last_offset", "padding_idx")}
        return embedding_bag(indices, self.weight, offsets, per_sample_weights=per_sample_weights, **settings)
