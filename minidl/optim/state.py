"""The arrays that an optimizer keeps for each parameter, from step to step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.backend.core import dtypes, layout, recording
from minidl.backend.core.array import Array, filled, to_numpy
from minidl.tensors.tensor import Tensor


def checked_values(owner: str, what: str, values: Any, shape: tuple[int, ...]) -> Any:
    """Saved `values` as a tensor or a NumPy array, which must have this shape."""
    values = values if isinstance(values, Tensor) else to_numpy(np.asarray(values))
    if values.shape != shape:
        raise ValueError(
            f"{owner} needs the shape {shape} for {what} but the saved one is {values.shape}. "
            "Load state that was saved for the same model."
        )
    return values


def overwrite(array: Array, values: Any) -> None:
    """Copy a number, or what `checked_values` returned, into `array`."""
    Tensor(array).copy_(values.detach() if isinstance(values, Tensor) else values)


class State:
    """Each parameter's arrays by name. They outlive any recording, so they are made outside it, unwatched."""

    def __init__(self) -> None:
        self._arrays: dict[Tensor, dict[str, Array]] = {}

    def existing(self, parameter: Tensor) -> dict[str, Array]:
        """The arrays made so far."""
        return self._arrays.get(parameter, {})

    def arrays(self, parameter: Tensor, starts: Mapping[str, float]) -> list[Array]:
        """The arrays that `starts` names. New ones are filled from it; old ones follow a parameter that was moved."""
        arrays, weight = self._arrays.setdefault(parameter, {}), parameter.data
        device, wide = weight.buffer.device, dtypes.wide(weight.dtype)
        for name, start in starts.items():
            shape, dtype = ((), dtypes.int64) if name == "step" else (weight.shape, wide)
            old = arrays.get(name)
            if old is not None and old.shape != shape:
                raise ValueError(f"A parameter's shape changed from {old.shape} to {shape}. Make a new optimizer.")
            if old is None or old.buffer.device is not device or old.dtype != dtype:
                with recording.paused():
                    strides = layout.dense_strides(shape, weight.element_strides) if shape else ()
                    arrays[name] = filled(device, shape, start, dtype, strides)
                    if old is not None:
                        overwrite(arrays[name], Tensor(old))
        return [arrays[name] for name in starts]
