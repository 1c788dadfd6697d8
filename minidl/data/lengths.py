"""Batches of sequences of similar length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minidl.backend.core.random import random_state
from minidl.data.batches import count_batches, whole_number


class LengthBatches:
    """Puts sequences of similar length together and pads them at the end. Every epoch has the same few shapes.

    It gives batches of NumPy arrays, `(x, y)` or with no targets `(x,)`, to `Trainer` or to a loop of your own.

    Args:
        x: The sequences, each with time as its first axis.
        y: For each a target, or a sequence of targets. A list of arrays counts as sequences; one array never does.
        batch_size: The sequences in a batch.
        multiple: Lengths are rounded up to a multiple of this. A larger one gives fewer shapes to compile.
        padding: What follows a short sequence of `x`.
        target_padding: The same for `y`. By default -100, which `CrossEntropy` ignores, or 0 for floats.
        with_lengths: Whether a batch's `x` is the pair (padded, lengths).
        shuffle: Whether each epoch has a new order of the batches, and of sequences with the same padded length.
    """

    def __init__(
        self,
        x: Sequence[Any],
        y: Any = None,
        batch_size: int = 32,
        *,
        multiple: int = 8,
        padding: float = 0,
        target_padding: float | None = None,
        with_lengths: bool = False,
        shuffle: bool = True,
    ) -> None:
        multiple = whole_number("multiple", multiple, 1)
        self._x: _Sequences = _Sequences("x", x, padding, multiple)
        if y is not None and len(y) != len(x):
            raise ValueError(f"x has {len(x)} sequences but y has {len(y)} targets. Give one for each.")
        listed = y is not None and getattr(y, "ndim", 1) == 1
        ragged = listed and np.ndim(next(iter(y))) > 0
        self._y: Any = _Sequences("y", y, target_padding, multiple) if ragged else y if y is None else np.asarray(y)
        self._count: int = count_batches(len(x), batch_size)
        self._size: int = batch_size
        self._with_lengths: bool = with_lengths
        self._shuffle: bool = shuffle
        self._epoch: int = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        self._epoch += 1
        return self.epoch((random_state.state_dict()["seed"], self._epoch))

    def rows(self, seed: Any = None) -> list[np.ndarray]:
        """The numbers of each batch's sequences, in the epoch with this seed. None gives the shortest first."""
        generator, sizes = np.random.default_rng(seed), self._x.padded_lengths
        shuffles = self._shuffle and seed is not None
        ties = generator.random(len(sizes)) if shuffles else self._x.lengths
        batches = np.split(np.lexsort((ties, sizes)), np.arange(1, self._count) * self._size)
        return [batches[number] for number in generator.permutation(self._count)] if shuffles else batches

    def epoch(self, seed: Any = None) -> Iterator[tuple[Any, ...]]:
        """The batches that `rows` lists."""
        for rows in self.rows(seed):
            x = (self._x[rows], self._x.lengths[rows]) if self._with_lengths else self._x[rows]
            yield (x,) if self._y is None else (x, self._y[rows])


class _Sequences:
    """Indexing with rows gives them padded, in one array."""

    def __init__(self, name: str, sequences: Sequence[Any], padding: float | None, multiple: int) -> None:
        self._arrays = [np.asarray(one) for one in sequences]
        if not self._arrays:
            raise ValueError(f"{name} is empty, but at least one sequence is needed.")
        for number, one in enumerate(self._arrays):
            if not one.ndim or one.dtype.kind in "OSU":
                raise ValueError(f"{name}[{number}] is {one!r:.60}, but a sequence of numbers is needed. Encode it.")
            if one.shape[1:] != self._arrays[0].shape[1:]:
                raise ValueError(
                    f"{name}[{number}] has the shape {one.shape} and {name}[0] has {self._arrays[0].shape}. "
                    "Sequences may differ only along their first axis."
                )
        dtype = np.result_type(*{one.dtype for one in self._arrays if len(one)} or {np.dtype(np.int64)})
        self._padding = (0 if dtype.kind == "f" else -100) if padding is None else padding
        self._dtype = np.result_type(dtype, np.min_scalar_type(self._padding) if self._padding else dtype)
        self.lengths = np.array([len(one) for one in self._arrays])
        self.padded_lengths = -(-np.maximum(self.lengths, 1) // multiple) * multiple

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        shape = (len(rows), self.padded_lengths[rows].max(), *self._arrays[0].shape[1:])
        batch = np.full(shape, self._padding, self._dtype)
        for place, row in enumerate(rows):
            batch[place, : self.lengths[row]] = self._arrays[row]
        return batch
