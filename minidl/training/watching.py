"""How the host looks at a run: at what pace, with a progress bar, and for numbers that are no longer finite."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

from minidl.backend.core import dtypes
from minidl.backend.core.device import Device
from minidl.backend.core.operators import isfinite
from minidl.tensors.tensor import Tensor
from minidl.training.checkpoints import Position
from minidl.training.objective import Learner, modules_of
from minidl.training.ranks import Ranks

_LEAST_SCALE = 2.0**-20  # A gradient that overflows under this loss scale is not finite under any.
_SECONDS_BETWEEN_LOOKS = 0.5
_FIRST_STRIDE = 16


class Progress:
    """One bar for the whole run, shown only on a terminal.

    A look waits for the device, so looks are spaced out in time. They are counted in steps, because the host runs far
    ahead of a GPU, and its clock says little about the steps in between. The next one is `due` at that step.
    """

    def __init__(self, shown: bool, step: int, total: int | None, epochs: int) -> None:
        self._bar: Any = None
        if shown and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=total, initial=step, unit="step", dynamic_ncols=True, miniters=1)
        self._epochs, self._stride, self._logs = epochs, _FIRST_STRIDE, dict[str, float]()
        self._step, self._time, self.due = step, time.monotonic(), step + _FIRST_STRIDE

    def look(self, epoch: int, step: int, logs: Mapping[str, float]) -> None:
        """Show the run at `step`, up to which the device has finished, and plan the next look."""
        now, steps = time.monotonic(), step - self._step
        if steps:
            pace = steps / max(now - self._time, 1e-9)
            self._stride = max(min(int(pace * _SECONDS_BETWEEN_LOOKS), 8 * self._stride), 1)
        self._step, self._time, self.due = step, now, step + self._stride
        if self._bar is not None:
            self._logs.update(logs)
            self._bar.set_description(f"epoch {epoch}/{self._epochs}", refresh=False)
            self._bar.set_postfix_str(" ".join(f"{name}={x:.4g}" for name, x in self._logs.items()), refresh=False)
            self._bar.update(steps)

    def close(self) -> None:
        """Leave the bar in its final state."""
        if self._bar is not None:
            self._bar.close()


def _not_finite(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    flags = {name: isfinite(one.detach()).all() for name, one in tensors if dtypes.is_float(one.dtype)}
    return [name for name, flag in flags.items() if not flag.item()]


class Health:
    """Each check waits for the device, and raises `FloatingPointError` on all ranks or on none."""

    def __init__(self, learner: Learner, position: Position, ranks: Ranks, device: Device) -> None:
        self._learner, self._position, self._ranks, self._alarm = learner, position, ranks, device.status.nonfinite
        self._modules = list(modules_of(learner).values())
        self._masks = set(_not_finite(pair for module in self._modules for pair in module.named_buffers()))
        self._alarm.fill(False)

    def check_steps(self, loss: float) -> None:
        """Check the loss and the gradients of the steps so far."""
        if not math.isfinite(loss):
            self._stop(f"The loss became {'NaN' if math.isnan(loss) else 'infinite'}")
        if self._ranks.any(self._alarm.item() or self._learner.scaler.get_scale() < _LEAST_SCALE):
            self._stop("A gradient became NaN or infinite")

    def check_weights(self) -> None:
        """Check parameters and buffers, except buffers that were not finite from the start."""
        tensors = (pair for one in self._modules for pair in (*one.named_parameters(), *one.named_buffers()))
        names = [name for name in _not_finite(tensors) if name not in self._masks]
        if self._ranks.any(bool(names)):
            self._stop(f"The weights {', '.join(names[:3]) or 'of another rank'} became NaN or infinite")

    def _stop(self, what: str) -> None:
        wider = ', or use precision="bfloat16"' if self._learner.precision == "float16" else ""
        raise FloatingPointError(
            f"{what} in epoch {self._position.epoch + 1}, by step {self._position.step}, so training stopped and saved "
            f"nothing more. Lower the learning rate, set max_grad_norm, or scale the inputs{wider}. "
            "To see which layer made a NaN, run fit inside `with md.detect_anomaly():`."
        )
