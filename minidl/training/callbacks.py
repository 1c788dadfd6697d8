"""The callbacks that come with minidl: keeping the best weights, stopping early, and writing logs."""

from __future__ import annotations

import copy
import csv
import math
import os
import time
from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from minidl import io
from minidl._optional import require
from minidl.distributed.shards import shard_of
from minidl.functional.inputs import require_number
from minidl.io.atomic import require_writable, write_atomically
from minidl.training.history import numbers_in
from minidl.training.objective import modules_of
from minidl.training.run import Callback
from minidl.training.trainer import Trainer

_RISING = ("acc", "top", "auc", "f1", "precision", "recall", "iou", "tar@", "average_precision")


class KeepBest(Callback):
    """Keeps the weights of the best epoch.

    Args:
        monitor: A key of the history. By default "val_loss", or without validation "loss".
        path: A file to which the model is saved whenever it improves.
        mode: "min" or "max". The default is "min" for a loss or an error, and "max" for an accuracy.
        min_delta: By how much a value must beat the best.
        restore: Whether the model and the cost get the best weights back when `fit` ends.

    Attributes:
        best: The best value so far.
        best_epoch: The number of its epoch, from 1; 0 until there is one.
    """

    _writes_path = True

    def __init__(
        self,
        monitor: str | None = None,
        path: str | os.PathLike[str] | None = None,
        *,
        mode: str | None = None,
        min_delta: float = 0.0,
        restore: bool = True,
    ) -> None:
        name, key = type(self).__name__, (monitor or "loss").lower()
        if mode is None and ("loss" in key or "error" in key):
            mode = "min"
        elif mode is None and key.removeprefix("val_").startswith(_RISING):
            mode = "max"
        if mode not in ("min", "max"):
            raise ValueError(f'{name} needs to know which way {key!r} improves. Pass mode="min" or mode="max".')
        require_number(name, "min_delta", min_delta)
        self.monitor, self.path, self.mode, self.min_delta, self.restore = monitor, path, mode, min_delta, restore
        self._forget()

    def _forget(self) -> None:
        self.best, self.best_epoch = math.inf if self.mode == "min" else -math.inf, 0
        self._weights: dict[str, Any] = {}
        self._key: str | None = None  # What `best` is a value of.

    def on_fit_start(self, trainer: Trainer) -> None:
        """Forget an earlier run, or take over from a checkpoint."""
        if self.path is not None:
            require_writable(self.path)
        if not trainer.epoch:
            self._forget()
        if self._weights:  # A checkpoint holds sharded tensors whole, and this rank keeps only its own rows.
            saved, self._weights = self._weights, _snapshot(trainer)
            for part, tensors in self._weights.items():
                for name, tensor in tensors.items():
                    values, shard = saved[part][name], shard_of(tensor)
                    tensor.copy_(values[shard.rows] if shard and values.shape != tensor.shape else values)

    def on_epoch_end(self, trainer: Trainer, logs: dict[str, float]) -> None:
        """Keep the weights if they are the best so far."""
        key = self.monitor or ("val_loss" if "val_loss" in logs else "loss")
        if key not in logs:
            raise ValueError(
                f"{type(self).__name__} watches {key!r}, but the history has {list(logs)}. "
                "Name one of those, or give Trainer that metric and fit a validation set."
            )
        if self._key not in (None, key):
            raise ValueError(f"{type(self).__name__} has watched {self._key!r}, but now gets {key!r}. Start a new run.")
        self._key = key
        if (self.best - logs[key] if self.mode == "min" else logs[key] - self.best) > self.min_delta:
            self.best, self.best_epoch = float(logs[key]), trainer.epoch
            if self.restore:
                self._weights = _snapshot(trainer)
            if self.path is not None:
                io.save(self.path, trainer.model)

    def on_fit_end(self, trainer: Trainer) -> None:
        """Put the best weights back."""
        for part, weights in self._weights.items():
            modules_of(trainer)[part].load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        """The best value, its epoch and its weights."""
        watches = self.monitor or self._key, self.mode
        return {"best": self.best, "best_epoch": self.best_epoch, "weights": self._weights, "watches": watches}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        key, mode = saved.get("watches", (None, self.mode))
        if mode != self.mode or key not in (None, *([self.monitor] if self.monitor else ["loss", "val_loss"])):
            raise ValueError(
                f"The saved {type(self).__name__} watched {key!r} ({mode}), but this one watches "
                f"{self.monitor or 'the loss'!r} ({self.mode}). Watch the same, or start a new run."
            )
        self.best, self.best_epoch, self._weights, self._key = saved["best"], saved["best_epoch"], saved["weights"], key


def _snapshot(trainer: Trainer) -> dict[str, Any]:
    return {part: copy.deepcopy(module.state_dict()) for part, module in modules_of(trainer).items()}


class EarlyStopping(KeepBest):
    """Stops the run after `patience` epochs in a row with no improvement. The other arguments are `KeepBest`'s."""

    def __init__(self, monitor: str | None = None, patience: int = 3, **options: Any) -> None:
        require_number("EarlyStopping", "patience", patience)
        super().__init__(monitor, **options)
        self.patience = patience

    def on_fit_start(self, trainer: Trainer) -> None:
        """A run that had stopped stays stopped when it is resumed."""
        super().on_fit_start(trainer)
        if self.best_epoch:
            self._judge(trainer)

    def on_epoch_end(self, trainer: Trainer, logs: dict[str, float]) -> None:
        """Stop if patience has run out."""
        super().on_epoch_end(trainer, logs)
        self._judge(trainer)

    def _judge(self, trainer: Trainer) -> None:
        if trainer.epoch - self.best_epoch >= max(self.patience, 1):
            trainer.stop()


class CSVLog(Callback):
    """Writes the whole history after each epoch, a row for each, so a resumed run's file equals an unbroken one's."""

    _copies_logs = _writes_path = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def on_fit_start(self, trainer: Trainer) -> None:
        """Check the path."""
        require_writable(self.path)

    def on_epoch_end(self, trainer: Trainer, logs: dict[str, float]) -> None:
        """Replace the file."""
        if trainer.group.rank == 0:
            text, history = StringIO(), trainer.history
            # A spreadsheet would take a name that starts like a formula for one.
            names = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in history]
            csv.writer(text).writerows([["epoch", *names], *zip(range(1, trainer.epoch + 1), *history.values())])
            write_atomically(self.path, text.getvalue().encode())


class TensorBoardLog(Callback):
    """Writes each epoch's measures to an event file in `folder`, through tensorboardX."""

    _copies_logs = True

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self._library = Path(folder).expanduser().absolute(), require("tensorboardX", "tensorboard")
        self._writer: Any = None

    def on_fit_start(self, trainer: Trainer) -> None:
        """Open a file, and have TensorBoard drop the epochs that a killed run logged after its last checkpoint."""
        if trainer.group.rank == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            # SummaryWriter writes from a thread, for which its flush does not wait.
            prefix, suffix = str(self.folder / "events"), f".{time.time_ns()}"
            self._writer = self._library.event_file_writer.EventsWriter(prefix, suffix)
            self._write(trainer.epoch + 1, session_log={"status": "START"})

    def on_epoch_end(self, trainer: Trainer, logs: dict[str, float]) -> None:
        """Add the epoch."""
        for name, value in numbers_in(logs).items() if self._writer is not None else ():
            self._write(trainer.epoch, summary=self._library.summary.scalar(name, value))

    def _write(self, step: int, **contents: Any) -> None:
        self._writer.write_event(self._library.proto.event_pb2.Event(wall_time=time.time(), step=step, **contents))
        self._writer.flush()

    def on_fit_end(self, trainer: Trainer) -> None:
        """Close the file."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None
