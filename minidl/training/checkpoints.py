"""How far a run has come, and its checkpoint file: what goes into it, and when it may be read and replaced."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from minidl import io
from minidl.backend.core.random import random_state
from minidl.io.atomic import require_writable
from minidl.io.checkpoint import read_state
from minidl.training.history import History
from minidl.training.modes import lock_of
from minidl.training.objective import Learner, modules_of
from minidl.training.settings import Settings


@dataclass
class Position:
    """The finished epochs and updates, the finished `batches` of the next epoch, and the seed of every epoch's order.

    `batching` holds the settings without which `batches` means nothing.
    """

    epoch: int = 0
    step: int = 0
    batches: int = 0
    seed: int = 0
    batching: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)

    def state_dict(self) -> dict[str, Any]:
        """All of it."""
        return dict(vars(self))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        vars(self).update({name: saved[name] for name in vars(self)}, history=History(saved["history"]))


def _length_of(scheduler: Any) -> int | None:
    return getattr(scheduler, "total_steps", getattr(scheduler, "T_max", None))


class _Callbacks:
    """The callbacks' state by class and number, so that a resumed run may have other callbacks."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._named, seen = {}, Counter[str]()
        for one in callbacks:
            if hasattr(one, "state_dict") and hasattr(one, "load_state_dict"):
                seen[type(one).__name__] += 1
                self._named[f"{type(one).__name__} {seen[type(one).__name__]}"] = one

    def state_dict(self) -> dict[str, Any]:
        return {name: one.state_dict() for name, one in self._named.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in self._named.keys() & saved.keys():
            self._named[name].load_state_dict(saved[name])


class Checkpoint:
    """An ordinary `md.save` file, whose `state` holds all the rest of a run."""

    def __init__(
        self, path: Any, learner: Learner, position: Position, tally: Any, callbacks: Sequence[Any], settings: Settings
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f'checkpoint must be a path, such as "run.h5", but is {path!r}.')
        self.path, self._learner = Path(path).expanduser(), learner
        if self.path.suffix.lower() == ".safetensors":
            raise ValueError(f"{path} cannot be a checkpoint, since safetensors holds only weights. End it in .h5.")
        require_writable(self.path)
        self._state: dict[str, Any] = {"trainer": position, "tally": tally, "callbacks": _Callbacks(callbacks)}
        self.settings = self._state["changes"] = settings
        others = {"scaler": learner.scaler, "cost": modules_of(learner).get("cost"), "scheduler": learner.scheduler}
        self._state |= {"random": random_state} | {name: one for name, one in others.items() if one is not None}

    def open(self, resume: bool, batching: Mapping[str, Any]) -> bool:
        """Load the run if there is one, and say whether there was."""
        if not self.path.exists():
            return False
        if not resume:
            raise FileExistsError(
                f"{self.path} exists, and may be another run's checkpoint. "
                "Pass resume=True to continue it, or delete it, or choose another path."
            )
        saved = read_state(self.path, "trainer")
        if saved is None:
            raise ValueError(
                f"{self.path} is not a checkpoint of Trainer.fit, so it cannot be resumed. "
                "Load its weights with md.load, and give the checkpoint another path."
            )
        if saved["batches"] and saved["batching"] != batching:
            raise ValueError(
                f"{self.path} stopped inside epoch {saved['epoch'] + 1} with {saved['batching']}, but this run has "
                f"{dict(batching) or 'an iterable'}. Finish that epoch with the same data and settings."
            )
        asked = _length_of(self._learner.scheduler)
        facts = read_state(self.path, "facts")  # The first release saved none.
        if facts is not None:
            self.settings.compare(self.path, facts)
        state = {name: one for name, one in self._state.items() if name != "changes" or facts is not None}
        io.load(self.path, self._learner.model, self._learner.optimizer, state)
        if (kept := _length_of(self._learner.scheduler)) != asked:
            warnings.warn(
                f"The schedule in {self.path} has the length {kept}, which replaces this program's {asked}. For a new "
                "schedule, take the weights with md.load(path, model), and give the checkpoint another path.",
                stacklevel=5,
            )
        return True

    def save(self) -> None:
        """Replace the file, atomically."""
        with lock_of(self._learner.model):  # Another thread may have it in eval mode.
            state = self._state | {"changes": SimpleNamespace(**self.settings.state_dict())}
        state["facts"] = SimpleNamespace(**self.settings.facts())
        io.save(self.path, self._learner.model, self._learner.optimizer, state)
