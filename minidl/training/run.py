"""One call of `fit`: the loop over epochs and batches, and all that happens between them."""

from __future__ import annotations

import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl.autograd.modes import setting
from minidl.backend.core import dtypes
from minidl.backend.core.device import Device
from minidl.backend.core.operators import isfinite
from minidl.backend.core.random import random_state
from minidl.compiler.compiled import deferring_ctrl_c
from minidl.data.parts import WEIGHTS, Parts
from minidl.modules.modes import held_still, in_mode, lock_of, warn_if_moving
from minidl.optim.lr_scheduler import ReduceLROnPlateau
from minidl.tensors.tensor import Tensor
from minidl.training.checkpoints import Checkpoint, Position
from minidl.training.history import record
from minidl.training.inputs import Batches
from minidl.training.objective import Learner, modules_of
from minidl.training.ranks import Ranks
from minidl.training.steps import TrainingSteps

_HOOKS = ("on_fit_start", "on_step_end", "on_epoch_end", "on_fit_end")
_LEAST_SCALE = 2.0**-20  # A gradient that overflows under this loss scale is not finite under any.
_SECONDS_BETWEEN_LOOKS = 0.5
_FIRST_STRIDE = 16


class Callback:
    """Define any of these methods. One that also has `state_dict` and `load_state_dict` is saved in checkpoints."""

    _copies_logs = False  # If so it is called last, since it must see what the others add.
    _writes_path = False  # If so no other part of the run may write the file at its `path`.

    def on_fit_start(self, trainer: Any) -> None:
        """Before the first step, and after a checkpoint is loaded."""

    def on_step_end(self, trainer: Any) -> None:
        """After each update of the weights. The device may still be working on it; reading a tensor waits."""

    def on_epoch_end(self, trainer: Any, logs: dict[str, float]) -> None:
        """After validation and before the checkpoint. `logs` is the history's newest entry, and takes more numbers."""

    def on_fit_end(self, trainer: Any) -> None:
        """Last of all, even if `fit` raises."""


def _hooks(callbacks: Sequence[Any]) -> dict[str, list[Callable[..., None]]]:
    """The methods that do something, by name."""
    for one in callbacks:
        if isinstance(one, type) or not any(hasattr(one, name) for name in _HOOKS):
            raise TypeError(f"A callback is an object with one of the methods {', '.join(_HOOKS)}, but got {one!r}.")
    methods = {name: [getattr(one, name) for one in callbacks if hasattr(one, name)] for name in _HOOKS}
    return {
        name: [one for one in found if getattr(one, "__func__", None) is not getattr(Callback, name)]
        for name, found in methods.items()
    }


def require_own_paths(checkpoint: Any, callbacks: Sequence[Any]) -> None:
    """Raise if two parts of a run would write one file."""
    writers: dict[Path, str] = {}
    writing = [one for one in callbacks if getattr(one, "_writes_path", False)]
    pairs = [(type(one).__name__, getattr(one, "path", None)) for one in writing]
    for name, path in [("The checkpoint", checkpoint), *pairs]:
        if isinstance(path, str | os.PathLike):
            if (place := Path(path).expanduser().resolve()) in writers:
                raise ValueError(f"{writers[place]} and {name} would both write {path}. Give each its own path.")
            writers[place] = name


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


def _form(batches: Batches) -> dict[str, tuple[int, ...]]:
    return {name: column.shape[1:] for name, column in batches.columns.items()}


@dataclass
class Run:
    """`stopping` ends it at the next step boundary, with a checkpoint. `interrupted` then raises KeyboardInterrupt."""

    learner: Learner
    position: Position
    ranks: Ranks
    steps: TrainingSteps
    batches: Batches
    validation: Batches | None
    evaluate: Callable[[Iterable[Parts]], dict[str, float]]
    checkpoint: Checkpoint | None
    thread: int = field(default_factory=threading.get_ident)
    stopping = interrupted = False

    def fit(self, epochs: int, resume: bool, callbacks: Sequence[Any], progress: bool) -> None:
        """Train until `epochs` are finished, or until something stops the run."""
        callbacks = sorted(callbacks, key=lambda one: getattr(one, "_copies_logs", False))
        position, self._hooks, self._modules = self.position, _hooks(callbacks), modules_of(self.learner).values()
        self._health = Health(self.learner, position, self.ranks, self.steps.inputs.device)
        self._begin(epochs, resume)
        still = held_still(self.learner.model)
        with (
            deferring_ctrl_c(self._interrupt),
            in_mode(True, *self._modules),
            setting(taping=True),
            ExitStack() as stack,
        ):
            ends: list[Callable[..., None]] = []  # Of those that have started, in case a later one cannot.
            stack.callback(self._call, ends)
            for own in (_hooks([one]) for one in callbacks):
                self._call(own["on_fit_start"])
                ends += own["on_fit_end"]
            if self.checkpoint is not None:
                with lock_of(self.learner.model):
                    self.checkpoint.settings.start()
            warn_if_moving(still)
            self._progress = Progress(progress and not self.ranks.rank, position.step, self._last_step(epochs), epochs)
            stack.callback(self._progress.close)
            while position.epoch < epochs and not self.ranks.any(self.stopping) and self._train_epoch():
                self._end_epoch(last=position.epoch + 1 == epochs)
        if self.ranks.any(self.interrupted):
            path = self.checkpoint and self.checkpoint.path
            advice = f" Continue from {path} with resume=True." if path and path.exists() else ""
            raise KeyboardInterrupt(f"Training stopped after step {position.step}.{advice}")

    def _begin(self, epochs: int, resume: bool) -> None:
        batches, validation, position = self.batches, self.validation, self.position
        batching = batches.settings and {**batches.settings, "accumulate": self.learner.accumulate}
        self.ranks.require_equal("data and settings", (batching, epochs, validation and validation.settings))
        # If its arrays are unlike the training set's, see whether the model takes them now, not an epoch later.
        if validation and validation.columns and _form(validation) != _form(batches):
            try:
                self.evaluate(itertools.islice(validation, 1))
            except Exception as error:
                error.add_note("This came from the first batch of validation, before any training.")
                raise
        if self.checkpoint is not None:
            settings = {**batches.settings, "sample_weight": WEIGHTS in batches.columns}
            settings |= {"the columns": repr(batches.fields)} if batches.fields else {}
            settings |= {
                f"the start of {name}": np.asarray(one.values[:8], float) for name, one in batches.columns.items()
            }
            self.checkpoint.settings.describe(settings)
        resumed = self.checkpoint is not None and self.checkpoint.open(resume, batching)
        self.ranks.start(self._modules)
        if not resumed:
            entropy = [random_state.state_dict()["seed"], random_state._advance(1)]
            seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) >> 1
            position.seed = self.ranks.group.broadcast_object(seed)
        position.batching = batching
        for name, source in (("x", batches), ("validation", validation)):
            if source and source.once and epochs - position.epoch > 1:
                raise ValueError(
                    f"{name} is an iterator, which is used up after one of the {epochs} epochs. "
                    "Pass a list, an iterable that starts anew, or the function that makes the generator."
                )

    def _last_step(self, epochs: int) -> int | None:
        count, position, accumulate = self.batches.count, self.position, self.learner.accumulate
        if count is None:
            return None
        remaining = max(epochs - position.epoch, 0) * -(-count // accumulate)
        return position.step + remaining - position.batches // accumulate

    def _train_epoch(self) -> bool:
        """Whether the epoch got to its end. A step may take a GPU only microseconds, so this loop does little."""
        learner, position, progress, run = self.learner, self.position, self._progress, self.steps.run
        schedule = learner.scheduler if learner.schedule_every == "step" else None
        accumulate, watched, together = learner.accumulate, self._hooks["on_step_end"], self.ranks.size > 1
        with (lock := lock_of(learner.model)):
            for module in self._modules:
                if not module.training:  # A callback left eval mode on.
                    module.train()
        if not position.batches:
            self.steps.tally.reset()
        self.steps.audit()
        gathered = 0
        for batch, last in self.batches.shuffled((position.seed, position.epoch), position.batches):
            gathered += 1
            update = last or gathered == accumulate
            with lock:
                run(batch, gathered == 1, update)
            if not update:
                continue
            position.step, position.batches, gathered = position.step + 1, position.batches + gathered, 0
            if schedule is not None:
                schedule.step()
            if watched:
                self._call(self._hooks["on_step_end"])
            pause = self.stopping or position.step >= progress.due
            if not last and (self.ranks.any(pause) if together else pause) and self._pause():
                return False
        return True

    def _pause(self) -> bool:
        """Look at the run inside an epoch, and say whether it ends here."""
        loss = self.steps.tally.loss()
        self._health.check_steps(loss)
        self._progress.look(self.position.epoch + 1, self.position.step, {"loss": loss})
        if not self.ranks.any(self.stopping):
            return False
        self._health.check_weights()
        self.ranks.share_buffers(self._modules)
        # An iterable cannot be wound forward, so its checkpoint stays at the last finished epoch.
        if self.checkpoint is not None and self.batches.settings:
            self.checkpoint.save()
        return True

    def _end_epoch(self, last: bool) -> None:
        learner, position = self.learner, self.position
        logs = self.steps.tally.results()
        self._health.check_steps(logs["loss"])
        if last or self.checkpoint is not None or self._hooks["on_epoch_end"]:
            self._health.check_weights()
        self.ranks.share_buffers(self._modules)
        if self.validation is not None:
            logs.update({f"val_{name}": value for name, value in self.evaluate(self.validation).items()})
        position.epoch, position.batches = position.epoch + 1, 0
        record(position.history, position.epoch, logs)
        self._progress.look(position.epoch, position.step, logs)
        plateau = isinstance(learner.scheduler, ReduceLROnPlateau)
        watched = learner.schedule_monitor or ("val_loss" if "val_loss" in logs else "loss")
        awaited = plateau and watched not in logs  # A callback may log it.
        if learner.scheduler is not None and learner.schedule_every == "epoch" and not awaited:
            learner.scheduler.step(*([logs[watched]] if plateau else []))
        self._call(self._hooks["on_epoch_end"], logs)
        if awaited:
            if watched not in logs:
                raise ValueError(f"schedule_monitor is {watched!r}, but the history has {list(logs)}. Name one.")
            learner.scheduler.step(logs[watched])
        if self.checkpoint is not None:
            self.checkpoint.save()

    def _call(self, methods: Sequence[Callable[..., None]], *logs: Any) -> None:
        for method in methods:
            try:
                method(self.learner, *logs)
            except KeyboardInterrupt:
                if self.interrupted:
                    raise
                self._interrupt()
            if logs:
                record(self.position.history, self.position.epoch, *logs)

    def _interrupt(self) -> None:
        self.stopping = self.interrupted = True
