"""Attention and its gradient. The lowering takes the queries in blocks, so its memory is linear in the length."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minidl.backend.calls.matmul import Matmul
from minidl.backend.core import dtypes, random
from minidl.backend.core.call import Call
from minidl.backend.core.compute import compute, identity, position
from minidl.backend.core.device import launch
from minidl.backend.core.operators import add, fast_exp, log, multiply, where
from minidl.backend.core.reductions import softmax_of, sum_of
from minidl.backend.core.scalar import Scalar

# A block has this many scores, or this many queries of each head if that is more: fewer would starve the products.
_BLOCK_SCORES, _BLOCK_QUERIES = 2**24, 128


@dataclass(frozen=True, eq=False)
class Attention(Call):
    """(q, k, v[, bias][, seeds]) -> (out, logsumexp): out = dropout(softmax(scale * q @ k.T + bias)) @ v.

    q is (B, H, L, D), k (B, G, S, D), v (B, G, S, E) and out (B, H, L, E), where G divides H. If `biased`, the bias
    broadcasts to (B, H, L, S). All have one floating dtype and unit stride along their last axis, and no size is 0.
    `logsumexp` is dense, (B, H, L, 1), and float32 or better. With `dropout`, seeds are dense int64, (B, H, 1, 2).
    If `causal`, query i sees the keys up to i. A query that sees no key gives zeros.
    """

    scale: float
    causal: bool
    biased: bool
    dropout: float
    tf32: bool = False

    def lower(self) -> None:
        q, k, v = self.inputs[:3]
        out, logsumexp = self.outputs
        blocks = _Blocks(self)
        keys, values = blocks.matrices(k), blocks.matrices(v)
        for operands in blocks:
            scores = blocks.product("scores", blocks.take("queries", q), keys.swapaxes(1, 2))
            weights = blocks.spare("weights", scores.shape, q.dtype)
            targets = [blocks.grouped(weights), blocks.part(logsumexp)]
            compute(softmax_weights, blocks.grouped(scores), *operands, axis=(4,), out=targets)
            compute(identity, blocks.grouped(blocks.product("out", weights, values)), out=[blocks.part(out)])


@dataclass(frozen=True, eq=False)
class AttentionGradient(Attention):
    """(the inputs and outputs of `Attention`, dout) -> (dq, dk, dv[, dbias]). The scores are computed again.

    For dbias the bias must be whole, (B, H, L, S). Where a causal query does not see the key, dbias may hold anything.
    """

    def lower(self) -> None:
        (q, k, v), dout = self.inputs[:3], self.inputs[-1]
        dq, dk, dv, *dbias = self.outputs
        blocks, wide = _Blocks(self), dtypes.wide(q.dtype)
        keys, values = blocks.matrices(k), blocks.matrices(v)
        for_keys, for_values = (self.device.empty(one.shape, wide).fill(0) for one in (dk, dv))
        for operands in blocks:
            queries, grads = blocks.take("queries", q), blocks.take("grads", dout)
            scores = blocks.product("scores", queries, keys.swapaxes(1, 2))
            pulls = blocks.product("pulls", grads, values.swapaxes(1, 2))
            weights, slopes = (blocks.spare(name, scores.shape, q.dtype) for name in ("weights", "slopes"))
            sources, targets = map(blocks.grouped, (pulls, scores)), [blocks.grouped(weights), blocks.grouped(slopes)]
            compute(weights_and_slopes, *sources, *operands, axis=(4,), out=targets)
            compute(multiply, blocks.grouped(blocks.product("dq", slopes, keys)), self.scale, out=[blocks.part(dq)])
            for total, left, right in ((for_keys, slopes, queries), (for_values, weights, grads)):
                term = blocks.product("term", left.swapaxes(1, 2), right)
                compute(add, total, term.reshape(total.shape), out=[total])
            if dbias:
                compute(identity, blocks.grouped(slopes), out=[blocks.part(*dbias)])
        compute(multiply, for_keys, self.scale, out=[dk])
        compute(identity, for_values, out=[dv])


class _Blocks:
    """Walks the queries in blocks. The heads that share keys are stacked, as the rows of one matrix."""

    def __init__(self, call: Attention) -> None:
        self._call = call
        self._batch, self._heads, self._length, _ = call.inputs[0].shape
        _, self._groups, self._keys, _ = call.inputs[1].shape
        self._rows = slice(None)
        self.spare = functools.cache(lambda name, shape, dtype: call.device.empty(shape, dtype))

    def __iter__(self) -> Iterator[list[Any]]:
        """Move to each block in turn, and give the operands that `_softmax` takes after its scores."""
        call = self._call
        # In memory, so that one kernel serves every block.
        numbers = compute(identity, position((self._length, 1)), device=call.device)
        count = max(_BLOCK_SCORES // (self._batch * self._heads * self._keys), _BLOCK_QUERIES)
        for start in range(0, self._length, count):
            self._rows = slice(start, start + count)
            bias = self.part(call.inputs[3]) if call.biased else None
            operands = [call.scale, bias, call.causal, numbers[self._rows], position((self._keys,))]
            if call.dropout:
                seeds = self.part(call.inputs[3 + call.biased])
                operands += [call.dropout, seeds[..., :1], seeds[..., 1:]]
            yield operands

    def part(self, array: Any) -> Any:
        """This block of (B, H, L, n), any of which may be 1, as (B, G, heads in a group, queries, n)."""
        batch, heads, length, width = array.shape
        groups = min(heads, self._groups)
        array = array.reshape(batch, groups, heads // groups, length, width)
        return array if length == 1 else array[:, :, :, self._rows]

    def take(self, name: str, array: Any) -> Any:
        """A copy of this block of `array`, as matrices."""
        part = self.part(array)
        copy = compute(identity, part, out=[self.spare(name, part.shape, part.dtype)])
        return self.matrices(copy)

    def matrices(self, array: Any) -> Any:
        """`array` with a matrix for each sample and group."""
        return array.reshape(self._batch * self._groups, -1, array.shape[-1])

    def grouped(self, matrices: Any) -> Any:
        """A view of matrices with the axes that `part` gives."""
        return matrices.reshape(self._batch, self._groups, self._heads // self._groups, -1, matrices.shape[-1])

    def product(self, name: str, a: Any, b: Any) -> Any:
        """a @ b, unrounded. The next block overwrites it."""
        result = self.spare(name, (*a.shape[:2], b.shape[2]), dtypes.wide(a.dtype))
        launch(self._call.device, Matmul((a, b), (result,), tf32=self._call.tf32))
        return result


def _softmax(
    score: Scalar, scale: Scalar, bias: Scalar | None, causal: bool, query: Scalar, key: Scalar, *dropout: Scalar
) -> tuple[Scalar, Any, Scalar]:
    """A key's probability, the factor by which dropout multiplies it, and the row's logsumexp."""
    score = score * scale if bias is None else score * scale + bias
    score = where(key > query, -math.inf, score) if causal else score
    top, total = softmax_of(score)
    total, kept = where(total == 0, 1, total), 1
    if dropout:
        share, seed, draw = dropout[0].astype(score.dtype), *dropout[1:]
        kept = where(random.uniform((seed, draw, query, key)) >= share, 1 / (1 - share), 0)
    return fast_exp(score - top) * (1 / total), kept, top + log(total)


def softmax_weights(*operands: Any) -> tuple[Scalar, Scalar]:
    """The weight of a key's value, and the row's logsumexp."""
    probability, kept, logsumexp = _softmax(*operands)
    return probability * kept, logsumexp


def weights_and_slopes(pull: Scalar, *operands: Any) -> tuple[Scalar, Scalar]:
    """`pull` is the gradient of a weight, and the slope is that of its biased score."""
    probability, kept, _ = _softmax(*operands)
    return probability * kept, probability * (pull * kept - sum_of(probability * (pull * kept)))
