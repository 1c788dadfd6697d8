"""Batches on a device, from an iterable that brings them ready-made."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from minidl.backend.core import dtypes
from minidl.backend.core.array import from_host
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.data.columns import Column
from minidl.data.lengths import LengthBatches
from minidl.data.parts import Parts, common_length, parts_of
from minidl.tensors import Tensor
from minidl.tensors.joining import concatenate


class IterableBatches:
    """The (x, y) batches of an iterable, or of a function that returns one, uploaded ahead of their use."""

    def __init__(self, source: Any, drop_last: bool, device: Device, floating: DType) -> None:
        self._source, self._drop_last, self._device, self._floating = source, drop_last, device, floating
        self.once = isinstance(source, Iterator)
        self.count: Any = None
        self.settings, self.columns = dict[str, Any](), dict[str, Column]()
        self.fields: dict[str, tuple[Any, ...]] = {}  # The columns of the first frames that it gives.
        self._expected: Mapping[str, tuple[Any, ...]] = self.fields

    def expect(self, fields: Mapping[str, tuple[Any, ...]]) -> None:
        """Have it raise at a frame that has not these columns."""
        self._expected = fields

    def open_window(self, spare: Any) -> Any:
        """There is none: steps get the batches as arguments."""

    def shuffled(self, key: Any = None, done: int = 0) -> Iterator[tuple[Parts, bool]]:
        """Each batch, in the iterable's own order, and whether it is the last."""
        source = self._source if isinstance(self._source, Iterable) else self._source()
        held: list[Parts] = []
        for batch in source.epoch(key) if isinstance(source, LengthBatches) else source:
            held.append(self._uploaded(batch))
            if len(held) > 2:
                yield held.pop(0), False
        if not held:
            raise ValueError(
                "The iterable gave no batches. If it can be read only once, pass a function that makes a new one."
            )
        before, last = common_length(held[0]), common_length(held[-1])
        if self._drop_last and last < before:
            held.pop()
        elif last == 1 < before and all(one.shape[1:] == held[1][name].shape[1:] for name, one in held[0].items()):
            held = [{name: concatenate([one, held[1][name]]) for name, one in held[0].items()}]
        for number, parts in enumerate(held, 1):
            yield parts, number == len(held)

    def __iter__(self) -> Iterator[Parts]:
        return (parts for parts, _ in self.shuffled())

    def _uploaded(self, batch: Any) -> Parts:
        members = list(batch) if isinstance(batch, tuple | list) else [batch]
        if len(members) not in (1, 2):
            raise ValueError(
                f"A batch is x or (x, y) but this one has {len(members)} members. Group them: ((a, b), y)."
            )
        inside = batch.values() if isinstance(batch, Mapping) else members
        if any(isinstance(one, numbers.Number) or getattr(one, "shape", None) == () for one in inside):
            raise ValueError(
                "An iterable must give whole batches, but this one gives single samples. "
                "Stack them into batches, or pass all inputs as x and all targets as y."
            )
        parts = {name: self._tensor(name, values) for name, values in parts_of(*members).items()}
        common_length(parts)
        return parts

    def _tensor(self, name: str, values: Any) -> Tensor:
        # Always a copy, since the source may write its next batch into the same memory.
        if isinstance(values, Tensor):
            moved = values.detach().to(self._device.name)
            return (moved.astype(self._floating) if moved.dtype == dtypes.float64 else moved).clone()
        column = Column(name, values, self._floating)
        column.expect(self._expected)
        if column.fields:
            self.fields.setdefault(name, column.fields)
        return Tensor(from_host(column.read(range(column.shape[0])), self._device))


def _holds_arrays(value: Any) -> bool:
    value = [*value.values()] if isinstance(value, Mapping) else value
    return isinstance(value, tuple | list) and bool(value) and bool(getattr(value[0], "shape", ()))


def is_batched(x: Any) -> bool:
    """Whether `x` gives batches, and is not an array or a list of samples."""
    if isinstance(x, list):
        first = x[0] if x else None
        return _holds_arrays(first) or (isinstance(first, tuple) and bool(first) and _holds_arrays(first[0]))
    whole = isinstance(x, tuple | str | Mapping) or hasattr(x, "shape")
    return not whole and (isinstance(x, Iterable) or callable(x))
