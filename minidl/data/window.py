"""The samples that are on the device, from which each step gathers its batch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from minidl.backend.core import dtypes, random
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import Table, compute, position
from minidl.backend.core.device import Device
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.data.columns import Column
from minidl.tensors.selection import stable_order


def _shuffle_key(first: Scalar, seed: Scalar, draw: Scalar, offset: Scalar, place: Scalar) -> Scalar:
    return random.random_bits((seed, draw, offset, place.astype(dtypes.int64) + first))


def _next_rows(order: TableSymbol, cursor: Scalar, first: Scalar, place: Scalar) -> Scalar:
    return order[cursor + first + place]


class Window:
    """Samples on the device, an order for them, and a cursor: all that a step needs to gather its own batch."""

    def __init__(self, device: Device, columns: Mapping[str, Column], rows: int) -> None:
        self.arrays = {name: device.empty((rows, *one.shape[1:]), one.dtype) for name, one in columns.items()}
        self._order, self._cursor = device.empty((rows,), dtypes.int64), device.empty((), dtypes.int64)

    def fits(self, device: Device, columns: Mapping[str, Column], rows: int) -> bool:
        """Whether a window made with these arguments would be like this one."""
        wanted = {name: ((rows, *one.shape[1:]), one.dtype) for name, one in columns.items()}
        own = {name: (array.shape, array.dtype) for name, array in self.arrays.items()}
        return device is self._cursor.buffer.device and wanted == own

    def fill(self, columns: Mapping[str, Column], rows: range | np.ndarray) -> None:
        """Upload these samples, behind the steps that still read the present ones."""
        for name, column in columns.items():
            buffer, values = self.arrays[name].buffer, np.ascontiguousarray(column.read(rows))
            if values.size:
                buffer.device.upload(buffer, 0, values.reshape(-1).view(np.uint8))
                buffer.version += 1

    def shuffle(self, count: int, key: tuple[int, int], first: int, skipped: int) -> None:
        """Order `count` samples by the random draw `key`, from its value number `first` on, and pass over some."""
        keys = compute(_shuffle_key, first, *key, 0, position((count,)), device=self._cursor.buffer.device)
        self._order[:count] = stable_order(keys)
        self._cursor.fill(skipped)

    def arrange(self, order: np.ndarray, skipped: int) -> None:
        """Take the samples in this order, and pass over some."""
        self._order[: len(order)] = from_host(order, self._cursor.buffer.device, dtypes.int64)
        self._cursor.fill(skipped)

    def next_rows(self, places: range) -> Array:
        """The rows at these places of the next batch."""
        return compute(_next_rows, Table(self._order), self._cursor, places.start, position((len(places),)))

    def advance(self, size: int) -> None:
        """Move past a batch."""
        self._cursor += size
