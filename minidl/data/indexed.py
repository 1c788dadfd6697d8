"""Batches from a data set that gives one sample at a time: any object with `__len__` and `__getitem__`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.data.batches import count_batches
from minidl.data.columns import Column
from minidl.data.image_folder import ImageFolder
from minidl.data.iterables import IterableBatches
from minidl.data.parts import Parts, parts_of
from minidl.data.samplers import Sampler, sampled


def is_indexed(x: Any, y: Any) -> bool:
    """Whether `x` is such a data set, and not an array. One that can be iterated too may be a list of batches."""
    if isinstance(x, list | tuple | str | type | Mapping) or hasattr(x, "__array__") or hasattr(x, "dtype"):
        return False
    if not (hasattr(x, "__len__") and hasattr(x, "__getitem__")) or (isinstance(x, Sequence) and y is not None):
        return False
    if not isinstance(x, Iterable) or y is not None:
        return True
    sample = next(iter(x), ())
    members = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else ()
    return any(isinstance(one, int | float) or getattr(one, "shape", None) == () for one in members)


class IndexedBatches(IterableBatches):
    """Its order depends only on the epoch's key, so a run resumes at any batch. `y` and `weights` may be arrays."""

    def __init__(
        self,
        source: Any,
        y: Any,
        weights: Any,
        sampler: Sampler | None,
        batch_size: int,
        drop_last: bool,
        device: Device,
        floating: DType,
    ) -> None:
        super().__init__(source, drop_last, device, floating)
        self._samples, self._size, self._sampler = len(source), batch_size, sampler
        self.count = count_batches(self._samples, batch_size, drop_last)
        if not self.count:
            raise ValueError(f"The data set's {self._samples} samples make no batch of {batch_size}.")
        self.settings = {"samples": self._samples, "batch_size": int(batch_size), "drop_last": bool(drop_last)}
        given = parts_of(None, y, weights)
        self._given = {name: Column(name, one, floating) for name, one in given.items() if name != "x"}
        for name, column in self._given.items():
            if column.shape[0] != self._samples:
                raise ValueError(f"The data set has {self._samples} samples but {name} has {column.shape[0]}.")

    @functools.cached_property
    def _labels(self) -> Any:
        if "y" in self._given:
            return self._given["y"].read(range(self._samples))
        for name in ("labels", "targets"):
            if len(known := getattr(self._source, name, ())) == self._samples:
                return known
        labels = [self._sample(row).get("y") for row in range(self._samples)]
        return None if labels[0] is None else labels

    def shuffled(self, key: Any = None, done: int = 0) -> Iterator[tuple[Parts, bool]]:
        """Each batch of the epoch `key` but the first `done`, and whether it is the last. None is the stored order."""
        if key is not None and self._sampler is not None:
            order = sampled(self._sampler, self._labels, self._size, key)
        else:
            order = np.arange(self._samples) if key is None else np.random.default_rng(key).permutation(self._samples)
        order = order[: self.count * self._size] if self._drop_last else order
        batches = np.split(order, np.arange(1, self.count) * self._size)[done:]
        plain = type(self._source).__getitem__ is ImageFolder.__getitem__
        found = self._source._batches(batches) if plain else map(self._stacked, batches)
        for number, (rows, arrays) in enumerate(zip(batches, found), 1):
            distinct, places = np.unique(rows, return_inverse=True)
            arrays |= {name: column.read(distinct)[places] for name, column in self._given.items()}
            try:
                parts = {name: self._tensor(name, values) for name, values in arrays.items()}
            except ValueError as error:
                error.add_note(f"The rows of this batch are the data set's samples {rows.tolist()}.")
                raise
            yield parts, number == len(batches)

    def _sample(self, row: int) -> dict[str, Any]:
        sample = self._source[row]
        members = sample if isinstance(sample, tuple) else (sample,)
        if len(members) not in (1, 2):
            raise ValueError(f"A sample is x or (x, y) but number {row} has {len(members)} members. Use ((a, b), y).")
        return parts_of(*members, single=True)

    def _stacked(self, rows: np.ndarray) -> dict[str, Any]:
        samples = [self._sample(row) for row in rows.tolist()]
        for row, sample in zip(rows, samples):
            if sample.keys() != samples[0].keys():
                raise ValueError(f"Sample {row} has the parts {[*sample]}, but sample {rows[0]} has {[*samples[0]]}.")
        return {name: [np.asarray(sample[name]) for sample in samples] for name in samples[0]}
