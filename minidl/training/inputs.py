"""Makes the `x` and `y` that a model is given from stored samples: gathered, converted and augmented."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from minidl import modules as nn
from minidl.backend import devices
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.data.augmentation import Augment, gather
from minidl.data.batches import ArrayBatches
from minidl.data.indexed import IndexedBatches, is_indexed
from minidl.data.iterables import IterableBatches, is_batched
from minidl.data.parts import WEIGHTS, regroup
from minidl.training.objective import Weighting

Batches: TypeAlias = ArrayBatches | IterableBatches


@dataclass(frozen=True)
class Inputs:
    """How a model wants its samples. Integer inputs become `floating` unless it `takes_indices`."""

    device: Device
    floating: DType
    takes_indices: bool
    augment: Any

    @classmethod
    def of(cls, model: nn.Module, augment: Any) -> Inputs:
        """What suits `model`."""
        if augment is not None and not callable(augment):
            raise TypeError(f"augment must be a minidl.data.Augment or a function of a batch but is {augment!r}.")
        tensors = [*model.parameters(), *model.buffers()]
        device = tensors[0].data.buffer.device if tensors else devices.resolve()
        floating = dtypes.float64 if any(one.dtype == dtypes.float64 for one in model.parameters()) else dtypes.float32
        indices = any(isinstance(one, nn.Embedding) or getattr(one, "_takes_indices", False) for one in model.modules())
        return cls(device, floating, indices, augment)

    def converts(self, x: Any) -> bool:
        """Whether an input of this dtype and shape becomes floating."""
        pixels = x.dtype == dtypes.uint8 and x.ndim > 2
        return not dtypes.is_float(x.dtype) and (pixels or not self.takes_indices)

    def batches(
        self, x: Any, y: Any, batch_size: int, drop_last: bool = False, weights: Any = None, sampler: Any = None
    ) -> Batches:
        """The batches of whatever `fit`, `evaluate` or `predict` was given."""
        if sampler is not None and (isinstance(sampler, type) or not callable(sampler)):
            raise TypeError(f"sampler must be an object such as data.ClassBalanced() but is {sampler!r}.")
        if is_indexed(x, y):
            return IndexedBatches(x, y, weights, sampler, batch_size, drop_last, self.device, self.floating)
        if y is None and is_batched(x):
            if weights is not None or sampler is not None:
                raise ValueError(
                    "sample_weight and sampler need arrays or an indexed data set, but x gives ready-made batches. "
                    'A batch that is a dict may hold its own "sample_weight".'
                )
            return IterableBatches(x, drop_last, self.device, self.floating)
        return ArrayBatches(x, y, batch_size, drop_last, self.device, self.floating, weights, sampler)

    def validation(self, given: Any, batch_size: int) -> Batches:
        """The batches of `fit`'s argument `validation`."""
        two = isinstance(given, tuple | list) and len(given) == 2
        x, y = given if two and (hasattr(given[1], "shape") or not is_batched(given)) else (given, None)
        try:
            return self.batches(x, y, batch_size)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In validation, which is (x, y) or an iterable of batches: {error}") from error

    def batch(self, arrays: Mapping[str, Any], rows: Array | None, training: bool) -> tuple[Any, Any, Weighting | None]:
        """`x`, `y` and any weights for these rows, or with None for all. Only the first input is augmented."""
        parts, shares = {}, None
        for number, (name, part) in enumerate(arrays.items()):
            array = part if isinstance(part, Array) else part.data
            if number == 0 and isinstance(self.augment, Augment):
                parts[name], shares = self.augment._gather(array, rows, self.floating, training)
                continue
            converts = name[0] == "x" and self.converts(array)
            parts[name] = gather(array, rows, self.floating if converts or name == WEIGHTS else array.dtype)
        x, y = regroup(parts)
        changes = training and self.augment is not None and not isinstance(self.augment, Augment)
        weighting = Weighting(parts.get(WEIGHTS), shares) if WEIGHTS in parts or shares is not None else None
        return self.augment(x) if changes else x, y, weighting
