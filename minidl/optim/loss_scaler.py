"""Keeps float16 gradients in range by scaling the loss, and skips the steps in which they overflow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.autograd.undoing import Journal
from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import compute, identity
from minidl.backend.core.device import Device
from minidl.backend.core.operators import isfinite, maximum, where
from minidl.backend.core.scalar import Scalar, Write
from minidl.distributed.shards import sharing_group
from minidl.functional.inputs import require_number
from minidl.optim.gradients import map_gradients, scaled_loss, with_gradients
from minidl.optim.groups import checked_values, parameters_of
from minidl.optim.optimizer import Optimizer
from minidl.tensors.tensor import Tensor, edge_of

_LEAST_SCALE = 2.0**-24  # A run of NaN losses must not take the scale to 0, from which it could never grow.


def _unscaled(grad: Scalar, row: Scalar | None, scale: Scalar) -> tuple[Scalar, Write]:
    value = grad * (1 / scale)
    return value, Write(True, when=~isfinite(value) if row is None else ~isfinite(value) & (row >= 0), flag=True)


def _adjust_scale(
    scale: Scalar, streak: Scalar, skipped: Scalar, overflow: Scalar, fault: Scalar, *settings: Scalar
) -> list[Any]:
    growth, backoff, interval = settings
    due = streak + 1 >= interval
    grown = where(due & isfinite(scale * growth), scale * growth, scale)
    values = (
        where(overflow, maximum(scale * backoff, _LEAST_SCALE), grown),
        where(overflow | due, 0, streak + 1),
        skipped + overflow,
    )
    return [*(Write(value, when=fault == 0) for value in values), False]


class _Words:
    """The scaler's numbers: on the host until a loss shows which device they belong on. They outlive any recording."""

    def __init__(self, scale: float) -> None:
        self.device: Device | None = None
        self.values: dict[str, Any] = {"scale": np.float32(scale), "streak": np.int64(0), "skipped": np.int64(0)}
        self.overflow: Any = None

    def on(self, device: Device) -> Array:
        """The scale, once all the numbers are on `device`."""
        if device is not self.device:
            with recording.paused():
                self.values = {name: from_host(np.asarray(value), device) for name, value in self.values.items()}
                self.device, self.overflow = device, from_host(np.False_, device)
        return self.values["scale"]


class LossScaler(recording.Watched):
    """Scales the loss up, so that small float16 gradients do not round to 0, and the gradients down again.

    A step is `scale(loss).backward()`, `step(optimizer)`, `update()`; to clip, call `unscale(optimizer)` first. A step
    whose gradients are not finite changes no weight, optimizer state or running statistic. None of these calls waits
    for the device, so they work in a compiled step.

    Args:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps in a row with no overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`.
        enabled: With False, nothing is scaled or skipped.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._configure(init_scale, growth_factor, backoff_factor, growth_interval)
        self.enabled, self._words = enabled, _Words(init_scale)
        self._journal = Journal()
        self._unscaled: tuple[int, ...] = ()  # The ids of the optimizers that got this far since the last update.
        self._stepped: tuple[int, ...] = ()

    def _configure(self, scale: float, growth: float, backoff: float, interval: int) -> None:
        require_number("LossScaler", "the scale", scale, _LEAST_SCALE, below=float(np.finfo(np.float32).max))
        require_number("LossScaler", "growth_factor", growth, 1)
        require_number("LossScaler", "backoff_factor", backoff, _LEAST_SCALE, below=1)
        require_number("LossScaler", "growth_interval", interval, 1)
        self.growth_factor, self.backoff_factor, self.growth_interval = float(growth), float(backoff), int(interval)

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the current scale, in float32 or better."""
        if not isinstance(loss, Tensor) or not dtypes.is_float(loss.dtype):
            raise TypeError(
                f"LossScaler.scale needs a floating tensor but got {loss!r}. Pass the loss, not its item()."
            )
        if not self.enabled:
            return loss
        self._journal.add(edge_of(loss), loss.data)
        return scaled_loss(loss, self._words.on(loss.data.buffer.device))

    def unscale(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, and note whether any is not finite. At most once a step."""
        if not self.enabled:
            return
        words = self._words
        if words.device is None:
            raise RuntimeError("LossScaler.unscale found no scaled loss. Call scaler.scale(loss).backward() first.")
        if id(optimizer) in self._unscaled:
            raise RuntimeError("LossScaler already unscaled these gradients. Call update() at the end of each step.")
        listed = parameters_of(optimizer)
        map_gradients(with_gradients("LossScaler", listed), _unscaled, words.values["scale"], flags=[words.overflow])
        if (ranks := sharing_group(listed)) is not None:  # Only one rank sees a shard's gradient.
            words.overflow[...] = ranks.all_reduce(Tensor(words.overflow), "max").data
        self._unscaled = (*self._unscaled, id(optimizer))

    def step(self, optimizer: Optimizer) -> None:
        """Unscale the gradients if that is still to do, and step unless any since the last `update` overflowed."""
        if not self.enabled:
            optimizer.step()
            return
        if id(optimizer) in self._stepped:
            raise RuntimeError("LossScaler already stepped this optimizer. Call update() at the end of each step.")
        if id(optimizer) not in self._unscaled:
            self.unscale(optimizer)
        found = self._words.overflow
        overflow = compute(identity, found, out=[found.buffer.device.status.overflow])
        try:
            optimizer.step()
            self._journal.close()
        finally:
            overflow.fill(False)
        self._stepped = (*self._stepped, id(optimizer))

    def update(self) -> None:
        """End the step: lower the scale after an overflow, or raise it after enough steps with none."""
        if not self.enabled:
            return
        if not self._unscaled:
            raise RuntimeError("LossScaler.update has no step to judge. Call scaler.step(optimizer) first.")
        words = self._words
        arrays = [*words.values.values(), words.overflow]
        settings = (float(self.growth_factor), float(self.backoff_factor), int(self.growth_interval))
        compute(_adjust_scale, *arrays, words.overflow.buffer.device.status.fault, *settings, out=arrays)
        self._unscaled = self._stepped = self._journal.pairs = ()

    def get_scale(self) -> float:
        """The current scale. Waits for the device."""
        return self._words.values["scale"].item() if self.enabled else 1.0

    @property
    def skipped_steps(self) -> int:
        """How many steps overflowed. Waits for the device."""
        return self._words.values["skipped"].item()

    def state_dict(self) -> dict[str, Any]:
        """The scale, the counts and the settings, as numbers. Waits for the device."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {**{name: value.item() for name, value in self._words.values.items()}, **settings}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave. If any of it does not fit, nothing changes."""
        recording.refuse("Loading a LossScaler's state", "Load it between calls.")
        values = self._words.values
        if missing := sorted({*values, *_SETTINGS} - saved.keys()):
            raise ValueError(
                f"The saved state lacks {missing}, so it is not a LossScaler's. Check its name in the file."
            )
        numbers = {name: checked_values("LossScaler", name, saved[name], ()).item() for name in values}
        self._configure(numbers["scale"], *(saved[name] for name in _SETTINGS))
        for name, number in numbers.items():
            values[name] = values[name].fill(number) if self._words.device else values[name].dtype.type(number)
        if self._words.device:
            self._words.overflow.fill(False)
        self._unscaled = self._stepped = ()


_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
