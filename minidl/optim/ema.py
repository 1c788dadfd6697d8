"""An exponential moving average of a model's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from minidl.backend.core import dtypes, recording
from minidl.backend.core.compute import compute, convert, describe
from minidl.backend.core.device import launch
from minidl.backend.core.operators import isfinite, where
from minidl.backend.core.scalar import Scalar, Write
from minidl.backend.core.status import healthy
from minidl.distributed.shards import marked, shard_of
from minidl.functional.inputs import require_number
from minidl.modules.module import Module
from minidl.optim.groups import checked_values, overwrite


def _moving_average(average: Scalar, value: Scalar, decay: Scalar, fault: Scalar, overflow: Scalar) -> Write:
    if dtypes.is_float(value.dtype):  # Infinities, as in a mask, have no difference.
        value = where(isfinite(average), average + (1 - decay) * (value - average), value)
    return Write(value, when=healthy(fault, overflow))


class EMA:
    """a ← decay·a + (1 − decay)·w for every tensor in a model's `state_dict`, starting from their present values.

    `averages` holds them under the model's keys, in float32 or better. Integer buffers are copied. `decay` may be
    changed between steps, compiled or not.
    """

    def __init__(self, model: Module, decay: float = 0.999) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"EMA needs the model itself but got a {type(model).__name__}. Call EMA(model).")
        recording.refuse("Making an EMA", "Make it before the first call.")
        self.model, self.decay = model, decay
        self.averages = {
            name: marked(compute(convert, value.data, dtypes.wide(value.dtype)), shard_of(value))
            for name, value in model.state_dict().items()
        }

    @property
    def decay(self) -> float:
        """How much of the average each update keeps."""
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        recording.refuse("Setting an EMA's decay", "Set it between calls, which records nothing.")
        self._decay = require_number("EMA", "decay", value, 0, 1)

    def update(self) -> None:
        """Move the averages towards the model's present values, in one launch. Call it after each optimizer step."""
        current, kernels = self.model.state_dict(), defaultdict(list)
        if current.keys() != self.averages.keys():
            raise ValueError(
                f"The model gained or lost {sorted(current.keys() ^ self.averages.keys())}. Make a new EMA."
            )
        for name, average in self.averages.items():
            value = current[name]
            if (value.shape, value.device) != (average.shape, average.device):
                raise ValueError(
                    f"EMA holds {name} with the shape {average.shape} on {average.device} but the model's is "
                    f"{value.shape} on {value.device}. Make the EMA after moving or changing the model."
                )
            if average.size:
                device = average.data.buffer.device
                decay = recording.late(device, (id(self), "decay"), lambda: self._decay)
                operands = (average.data, value.data, decay, *device.status.gate)
                kernels[device].append(describe(_moving_average, operands, out=[average.data])[1])
        for device, batch in kernels.items():
            launch(device, *batch)

    def copy_to(self, model: Module) -> None:
        """Write the averages into `model`, which may be the averaged one or another like it."""
        model.load_state_dict(self.averages)

    @contextmanager
    def applied(self) -> Iterator[Module]:
        """A block in which the model holds the averages, to evaluate or save them. Its own values return afterwards."""
        own = {name: value.clone() for name, value in self.model.state_dict().items()}
        self.copy_to(self.model)
        try:
            yield self.model
        finally:
            self.model.load_state_dict(own)

    def state_dict(self) -> dict[str, Any]:
        """The decay and the live averages."""
        return {"decay": self.decay, "averages": dict(self.averages)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` gave, as tensors or NumPy arrays. If any of it does not fit, nothing changes."""
        if not {"decay", "averages"} <= saved.keys():
            raise ValueError(f'EMA needs a dict of "decay" and "averages" but got the keys {list(saved)}.')
        if different := sorted(saved["averages"].keys() ^ self.averages.keys()):
            raise ValueError(f"Only one of this EMA and the saved one has {different}. Load it for the same model.")
        values = [
            checked_values("EMA", name, saved["averages"][name], one.shape) for name, one in self.averages.items()
        ]
        self.decay = saved["decay"]
        for average, value in zip(self.averages.values(), values, strict=True):
            overwrite(average.data, value)
