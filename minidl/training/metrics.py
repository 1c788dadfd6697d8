"""Metrics that add up on the device, inside the step."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import compute
from minidl.backend.core.device import Device
from minidl.backend.core.operators import where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar
from minidl.data.parts import first
from minidl.tensors.tensor import Tensor


def _add(total: Scalar, count: Scalar, value: Scalar, weight: Scalar, is_mean: bool) -> tuple[Scalar, Scalar]:
    value, weight = value.astype(dtypes.float64), weight.astype(dtypes.float64)
    return total + (where(weight == 0, 0, value * weight) if is_mean else value), count + weight


class Totals:
    """A float64 sum and count, on the device that adds to them. They outlive any recording."""

    def __init__(self) -> None:
        self._pair: Any = np.zeros(2)

    def add(self, value: Array, weight: Array | float, is_mean: bool) -> None:
        """Count `weight` more terms, of which `value` is the mean or the sum."""
        pair = self._on(value.buffer.device)
        cells, weight = [pair[0], pair[1]], weight.reshape(()) if isinstance(weight, Array) else float(weight)
        compute(_add, *cells, value.reshape(()), weight, is_mean, out=cells)

    def get(self) -> np.ndarray:
        """The sum and the count. Waits for the device."""
        return np.array(self._pair)

    def set(self, values: Any) -> None:
        """Replace the sum and the count."""
        self._pair[...] = values

    def _on(self, device: Device) -> Array:
        if not isinstance(self._pair, Array) or self._pair.buffer.device is not device:
            with recording.paused():
                self._pair = from_host(self.get(), device)
        return self._pair


def _sums(term: Scalar, weight: Scalar | None) -> list[Scalar]:
    term = term.astype(dtypes.float64 if term.dtype == dtypes.float64 else dtypes.float32)
    if weight is None:
        return [sum_of(term)]
    return [sum_of(where(weight == 0, 0, term * weight)), sum_of(weight.astype(term.dtype))]


class Mean:
    """A metric that is the mean of some terms. `Trainer` adds them up inside its compiled step, with no host read.

    Give the function `terms(prediction, target)`, or define that method in a subclass. It is made of tensor operations.
    """

    def __init__(self, terms: Callable[[Any, Any], Any] | None = None, name: str | None = None) -> None:
        self._function = terms
        self.name = name or _snake_case(getattr(terms, "__name__", type(self).__name__))

    def terms(self, prediction: Any, target: Any) -> Any:
        """A batch's terms; or a pair of the terms and their weights; or one number, which is the batch's mean."""
        if getattr(self, "_function", None) is None:
            raise NotImplementedError(f"{type(self).__name__} has no terms. Define terms(self, prediction, target).")
        return self._function(prediction, target)  # type: ignore[misc]

    def reset(self) -> None:
        """Forget all batches."""
        self._totals.set(0)

    def update(self, prediction: Any, target: Any) -> None:
        """Add a batch."""
        found = self.terms(prediction, target)
        terms, weights = found if isinstance(found, tuple) else (found, None)
        if not isinstance(terms, Tensor):
            raise TypeError(
                f"The metric {name_of(self)} must return a tensor but gave a {type(terms).__name__}. "
                "For a metric on the host, write a class with reset, update and compute."
            )
        _refuse_table(self, terms, first(prediction), first(target))
        if not terms.ndim:
            self._totals.add(terms.data, first(prediction).shape[0] if weights is None else weights.data, is_mean=True)
        elif terms.size:
            operands = (terms.data, None if weights is None else weights.data)
            total, *count = compute(_sums, *operands, axis=tuple(range(terms.ndim)))
            self._totals.add(total, count[0] if count else terms.size, is_mean=False)

    def compute(self) -> float:
        """The mean since `reset`, or NaN if there were no terms. Waits for the device."""
        total, count = self._totals.get().tolist()
        return total / count if count else float("nan")

    @property
    def _totals(self) -> Totals:
        # Made on demand, so that a subclass need not call this constructor.
        return vars(self).get("_kept") or vars(self).setdefault("_kept", Totals())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}  # A copy starts from nothing.


def _refuse_table(metric: Mean, terms: Tensor, prediction: Any, target: Any) -> None:
    """Costs pair a column with a vector, but a metric's own arithmetic broadcasts them."""
    shapes = [getattr(one, "shape", None) for one in (prediction, target)]
    rows = len(terms) if terms.ndim == 2 else 0
    if rows > 1 and terms.shape == (rows, rows) and (rows,) in shapes and (rows, 1) in shapes:
        raise ValueError(
            f"The metric {name_of(metric)} broadcast the prediction {shapes[0]} against the target {shapes[1]}, "
            f"into {terms.shape} terms. Use target.reshape(prediction.shape) in it."
        )


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).strip("_<>").lower()


def name_of(metric: Any) -> str:
    """A metric's `name`, or else one made from its class's."""
    return getattr(metric, "name", None) or _snake_case(type(metric).__name__)
