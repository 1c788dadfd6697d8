"""Shuffled batches on a device, from arrays of any size."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from minidl.backend.core.array import from_host
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.data.columns import Column
from minidl.data.parts import Parts, common_length, parts_of
from minidl.data.samplers import Sampler, sampled
from minidl.data.window import Window
from minidl.tensors import Tensor

_WINDOW_BYTES = 2**24  # What a GPU's pinned buffers take without waiting for its queued steps.
_BLOCKS = 512  # A streamed window is read from this many places, so that sorted data mixes.
_ALWAYS_FITS = 2**28


def whole_number(name: str, value: Any, least: int) -> int:
    """`value`, which must be a whole number from `least` up."""
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def count_batches(samples: int, batch_size: int, drop_last: bool = False) -> int:
    """The batches in an epoch of `Trainer.fit`. A leftover of one sample joins the batch before it."""
    whole, left = divmod(samples, whole_number("batch_size", batch_size, 1))
    return whole + (not drop_last and left > min(whole, 1))


class ArrayBatches:
    """Arrays in batches. Those that fit the device are uploaded once, and others pass through it a window at a time."""

    once = False

    def __init__(
        self,
        x: Any,
        y: Any,
        batch_size: int,
        drop_last: bool,
        device: Device,
        floating: DType,
        weights: Any = None,
        sampler: Sampler | None = None,
    ) -> None:
        self._sampler = sampler
        self.columns = {name: Column(name, values, floating) for name, values in parts_of(x, y, weights).items()}
        self.fields = {name: column.fields for name, column in self.columns.items() if column.fields}
        self.samples, self._device = common_length(self.columns), device
        self.count = count_batches(self.samples, batch_size, drop_last)
        if not self.count:
            raise ValueError(
                f"drop_last leaves no batch of {batch_size} from {self.samples} samples. Lower batch_size."
            )
        self._size = size = int(batch_size)
        self.settings = {"samples": self.samples, "batch_size": size, "drop_last": bool(drop_last)}
        self._last_size = size if drop_last else self.samples - (self.count - 1) * size
        row_bytes = max(sum(math.prod(one.shape[1:]) * one.dtype.itemsize for one in self.columns.values()), 1)
        stays = not any(one.on_disk for one in self.columns.values()) and _fits(device, self.samples * row_bytes)
        self._per_window = self.count if stays else max(_WINDOW_BYTES // (size * row_bytes), 1)
        self._whole = self._per_window >= self.count
        self._kept: Parts | None = None
        self._blocks_key: tuple[int, int] | None = None
        self._ready: tuple[tuple[int, int], int] | None = None  # What the window is already shuffled for.

    def expect(self, fields: Mapping[str, tuple[Any, ...]]) -> None:
        """Raise unless its frames have these columns."""
        for column in self.columns.values():
            column.expect(fields)

    def open_window(self, spare: Window | None) -> Window:
        """The window that `shuffled` fills: `spare` if it fits, so that steps recorded for that one still serve."""
        rows = self.samples if self._whole else (self._per_window + 1) * self._size
        wanted = self._device, self.columns, rows
        self._window = spare if spare is not None and spare.fits(*wanted) else Window(*wanted)
        if self._whole:
            self._window.fill(self.columns, range(self.samples))
        return self._window

    def shuffled(self, key: tuple[int, int], done: int) -> Iterator[tuple[int, bool]]:
        """Ready the window for each batch of the epoch `key` but the first `done`; yield (size, is last)."""
        ready, self._ready = self._ready, None
        order = None
        if self._sampler is not None:
            labels = self.columns["y"].read(range(self.samples)) if "y" in self.columns else None
            order = sampled(self._sampler, labels, self._size, key)
        for batches, rows in self._windows():
            if done >= batches.stop:
                continue
            first = max(done, batches.start)
            skipped = (first - batches.start) * self._size
            if order is not None:
                places = order[rows.start : rows.stop]
                if not self._whole:
                    distinct, places = np.unique(places, return_inverse=True)
                    self._window.fill(self.columns, distinct)
                self._window.arrange(places, skipped)
            elif ready != (key, done):
                if not self._whole:
                    self._window.fill(self.columns, self._scattered(rows, key))
                self._window.shuffle(len(rows), key, rows.start, skipped)
            yield from itertools.repeat((self._size, False), min(batches.stop, self.count - 1) - first)
            if batches.stop == self.count:
                yield self._last_size, True
        # Now, while the device is still busy, and not once the host has waited for the epoch's end.
        if self._whole and order is None:
            self._ready = (key[0], key[1] + 1), 0
            self._window.shuffle(self.samples, self._ready[0], 0, 0)

    def __iter__(self) -> Iterator[Parts]:
        """The batches in their stored order."""
        for batches, rows in self._windows():
            parts = self._kept or {
                name: Tensor(from_host(column.read(rows), self._device)) for name, column in self.columns.items()
            }
            self._kept = parts if self._whole else None
            for number in batches:
                start = number * self._size - rows.start
                stop = start + (self._last_size if number == self.count - 1 else self._size)
                yield {name: part[start:stop] for name, part in parts.items()}

    def _windows(self) -> Iterator[tuple[range, range]]:
        """The numbers of each window's batches and samples."""
        for first in range(0, self.count, self._per_window):
            stop = min(first + self._per_window, self.count)
            yield (
                range(first, stop),
                range(first * self._size, self.samples if stop == self.count else stop * self._size),
            )

    def _scattered(self, places: range, key: tuple[int, int]) -> np.ndarray:
        """The samples at these places of an epoch in which blocks of neighbours are shuffled, in stored order."""
        rows = self._per_window * self._size
        # A compressed chunk is unpacked whole, however little of it is read.
        chunk = max((getattr(one.values, "chunks", None) or (1,))[0] for one in self.columns.values())
        block = max(rows // _BLOCKS, min(chunk, rows // 32), 1)
        if self._blocks_key != key:
            generator, whole = np.random.default_rng(key), self.samples // block
            self._blocks = np.append(generator.permutation(whole), whole)
            self._blocks_key, self._turn = key, generator.integers(whole) * block  # So no sample is always last.
        numbers, within = np.divmod(np.arange(places.start, places.stop), block)
        return np.sort((self._blocks[numbers] * block + within + self._turn) % self.samples)


def _fits(device: Device, nbytes: int) -> bool:
    """Whether this much data leaves the device at least as much again for training."""
    if nbytes > _ALWAYS_FITS:
        try:
            device.allocate(2 * nbytes)
        except MemoryError:
            return False
        device.empty_cache()
    return True
