"""Orders for an epoch other than a shuffle. A sampler is any function with the signature of these two's calls."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Sampler: TypeAlias = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def _members(labels: np.ndarray) -> list[np.ndarray]:
    """The numbers of each class's samples."""
    if labels.size != len(labels) or (labels.dtype.kind == "f" and (labels % 1).any()):
        raise ValueError(f"Sampling by class needs one whole label a sample, but y is {labels.dtype} {labels.shape}.")
    order = np.argsort(labels.reshape(-1), kind="stable")
    return np.split(order, np.unique(labels.reshape(-1)[order], return_index=True)[1][1:])


def _dealt(items: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """`count` of the items at random. None comes again until all have come."""
    rounds = np.broadcast_to(items, (-(-count // len(items)), len(items)))
    return generator.permuted(rounds, axis=1).reshape(-1)[:count]


@dataclass(frozen=True)
class ClassBalanced:
    """For `fit(sampler=...)`: an epoch of the usual length, in which every class comes equally often."""

    def __call__(self, labels: np.ndarray, batch_size: int, generator: np.random.Generator) -> np.ndarray:
        """The numbers of the epoch's samples, in order."""
        classes = _members(labels)
        each = -(-len(labels) // len(classes))
        return generator.permutation(np.concatenate([_dealt(one, each, generator) for one in classes]))[: len(labels)]


@dataclass(frozen=True)
class PK:
    """For `fit(sampler=...)`: each batch has `k` samples of each of P = batch_size / k different, random classes.

    A class with fewer than `k` samples repeats some.
    """

    k: int = 4

    def __call__(self, labels: np.ndarray, batch_size: int, generator: np.random.Generator) -> np.ndarray:
        """The numbers of the epoch's samples, in order."""
        classes, k = _members(labels), self.k
        if not isinstance(k, numbers.Integral) or k < 1 or batch_size % k or batch_size // k > len(classes):
            raise ValueError(
                f"PK(k={k!r}) needs a batch_size of k times at most the {len(classes)} classes, but it is {batch_size}."
            )
        chosen = (generator.choice(len(classes), batch_size // k, False) for _ in range(0, len(labels), batch_size))
        return np.concatenate([_dealt(classes[one], k, generator) for batch in chosen for one in batch])[: len(labels)]


def sampled(sampler: Sampler, labels: Any, batch_size: int, key: tuple[int, int]) -> np.ndarray:
    """The sampler's order for the epoch `key`, checked."""
    if labels is None:
        raise ValueError(f"The sampler {sampler!r} needs labels, but there is no y.")
    order = np.asarray(sampler(np.asarray(labels), batch_size, np.random.default_rng(key)))
    if (
        order.shape != (len(labels),)
        or order.dtype.kind not in "iu"
        or not 0 <= order.min() <= order.max() < len(order)
    ):
        raise ValueError(f"A sampler must return {len(labels)} row numbers below that, but gave {order!r:.80}.")
    return order
