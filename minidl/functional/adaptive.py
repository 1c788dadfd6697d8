"""Pooling to a given size, whatever the input's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.backend.core.layout import Shape
from minidl.functional import pooling
from minidl.functional.resampling import Resampling, Taps, bins, resample
from minidl.functional.spatial import Layer, named, per_axis, require_image
from minidl.tensors.creation import arange
from minidl.tensors.tensor import Tensor


def adaptive_sizes(name: str, output_size: int | Sequence[int | None], old: Shape) -> Shape:
    """`output_size`, checked, with the old size in place of None."""
    if isinstance(output_size, Sequence) and len(output_size) == len(old):
        output_size = [size if wanted is None else wanted for size, wanted in zip(old, output_size)]
    return per_axis(name, "output_size", output_size, len(old))


def _averaging(rank: int) -> Layer:
    name, pool = f"adaptive_avg_pool{rank}d", getattr(pooling, f"avg_pool{rank}d")

    def adaptive_avg_pool(x: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        """Average the spatial axes down to `output_size`, in which None keeps an axis as it is.

        Of n results along an axis of size H, number i is the mean from floor(i H / n) up to ceil((i + 1) H / n).
        """
        require_image(name, x, rank)
        old = x.shape[-rank:]
        new = adaptive_sizes(name, output_size, old)
        if set(new) == {1}:
            return x.mean(tuple(range(-rank, 0)), keepdims=True)
        if not any(size % count for size, count in zip(old, new)):
            return pool(x, [size // count for size, count in zip(old, new)])
        return resample(x, tuple(Resampling(bins, size, count) for size, count in zip(old, new)))

    return named(adaptive_avg_pool, name)


def _evened(old: int, new: int, count: int) -> Taps:
    """`count` windows end to end, each as long as the longest. A shorter one repeats its last element."""
    return np.maximum.accumulate(bins(old, count)[0], axis=1).reshape(-1, 1), None


def _maximizing(rank: int) -> Callable[..., Any]:
    name, pool = f"adaptive_max_pool{rank}d", getattr(pooling, f"max_pool{rank}d")

    def adaptive_max_pool(x: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        """The largest value in each of the windows that adaptive average pooling takes, and on request its index."""
        require_image(name, x, rank)
        old = x.shape[-rank:]
        new = adaptive_sizes(name, output_size, old)
        taps = [bins(size, count)[0].shape[1] for size, count in zip(old, new)]
        if not any(size % count for size, count in zip(old, new)):
            return pool(x, taps, return_indices=return_indices)
        maps = tuple(Resampling(_evened, size, count * width, (count,)) for size, count, width in zip(old, new, taps))
        found = pool(resample(x, maps), taps, return_indices=return_indices)
        if not return_indices:
            return found
        origins = resample(arange(int(np.prod(old)), device=x.device).reshape(old), maps).flatten()
        return found[0], origins[found[1]]

    return named(adaptive_max_pool, name)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_averaging, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_maximizing, (1, 2, 3))
