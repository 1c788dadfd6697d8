"""A run's checkpoint: how far the run has come, how it was set up, and the values that changed on the way."""

from __future__ import annotations

import functools
import json
import os
import types
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl import io
from minidl.backend.core.random import random_state
from minidl.io.atomic import require_writable
from minidl.io.checkpoint import read_state
from minidl.modules.modes import lock_of
from minidl.optim.groups import parameters_of
from minidl.tensors.creation import tensor
from minidl.tensors.tensor import Tensor
from minidl.training.history import History
from minidl.training.objective import Learner, modules_of
from minidl.training.survey import MODES, Survey, arguments_of, is_value

# With others of these, the saved state means nothing.
_BINDING = ("the schedule's class", "trainer/schedule_every", "the columns", "the optimizer's parameter ")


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
        self,
        path: Any,
        learner: Learner,
        position: Position,
        tally: Any,
        callbacks: Sequence[Any],
        functions: Mapping[str, Any],
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f'checkpoint must be a path, such as "run.h5", but is {path!r}.')
        self.path, self._learner = Path(path).expanduser(), learner
        if self.path.suffix.lower() == ".safetensors":
            raise ValueError(f"{path} cannot be a checkpoint, since safetensors holds only weights. End it in .h5.")
        require_writable(self.path)
        self._state: dict[str, Any] = {"trainer": position, "tally": tally, "callbacks": _Callbacks(callbacks)}
        self.settings = self._state["changes"] = Settings(learner, functions, callbacks)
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
            state = self._state | {"changes": types.SimpleNamespace(**self.settings.state_dict())}
        state["facts"] = types.SimpleNamespace(**self.settings.facts())
        io.save(self.path, self._learner.model, self._learner.optimizer, state)


def mark(value: Any) -> str:
    """What a value is compared by, and called in messages."""
    if isinstance(value, Tensor | np.ndarray):
        return f"an array with the checksum {zlib.crc32(np.array(value).tobytes()):08x}"
    return value if isinstance(value, str) else repr(value)


class Settings:
    """What a checkpoint knows of a run besides its model and optimizer.

    `facts` are compared on resuming. What changed during the run is saved, and is changed again. A run is refused if
    the saved state would mean nothing to it. Any other difference gets a warning, since programs train in stages, with
    other batches or other frozen parts.
    """

    def __init__(self, learner: Learner, functions: Mapping[str, Any], callbacks: Sequence[Any]) -> None:
        self._learner = learner
        self._survey = functools.partial(Survey, learner, functions, callbacks)
        self._functions = functions
        self._facts: dict[str, str] = {}
        self._first: dict[str, str] = {}
        self._path: Any = None
        self._loaded: Mapping[str, Any] = {"values": {}, "stateful": {}}
        self._changed: set[str] = set()

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Note how this run is set up: by these, and by the trainer."""
        learner, survey = self._learner, self._survey()
        optimizer, schedule = learner.optimizer, learner.scheduler
        names = {id(one): name for root in modules_of(learner).values() for name, one in root.named_parameters()}
        order = [names.get(id(one), "") for one in parameters_of(optimizer)]
        given = (
            vars(schedule).keys() & arguments_of(type(schedule).__init__) if hasattr(schedule, "__dict__") else set()
        )
        given -= {"last_epoch", "total_steps", "T_max"}  # A new length gets advice of its own.
        facts = {
            "the schedule's class": _called(schedule),
            "the cost": _called(learner.cost),
            **{name: _called(one) for name, one in self._functions.items() if name != "x"},
            **settings,
            **{name: one for name, one in survey.values.items() if name in survey.settings},
            **{f"the optimizer's parameter {number}": name for number, name in enumerate(order)},
            **{name: survey.values[name] for name in sorted(survey.inputs - survey.settings)},
            **{f"the optimizer's {key} (the saved one holds)": one for key, one in optimizer.defaults.items()},
            **{f"the schedule's {key} (the saved one holds)": vars(schedule)[key] for key in sorted(given)},
        }
        self._facts = {name: mark(one) for name, one in facts.items() if not name.endswith(MODES) and is_value(one)}

    def facts(self) -> dict[str, str]:
        """What `compare` takes. It leaves out what has changed since `describe`, and so says nothing of the set-up."""
        kept = {name: one for name, one in self._facts.items() if name not in self._changed}
        return {"text": json.dumps({name: one for name, one in kept.items() if self._first.get(name, one) == one})}

    def compare(self, path: Any, facts: Mapping[str, str]) -> None:
        """Raise or warn if the saved run was set up in another way."""
        ours, self._path = self._facts, path
        self._report({name: (old, ours[name]) for name, old in json.loads(facts["text"]).items() if name in ours}, 7)

    def _report(self, pairs: Mapping[str, tuple[str, str]], stacklevel: int) -> None:
        names = [name for name, (old, new) in pairs.items() if old != new]
        listed = "; ".join(f"{name} was {pairs[name][0]:.120} and is now {pairs[name][1]:.120}" for name in names[:8])
        if any(name.startswith(_BINDING) for name in names):
            raise ValueError(
                f"{self._path} holds settings that do not fit this run: {listed}. Set it up as the saved one. "
                "For a new run, take the weights with md.load(path, model), and give the checkpoint another path."
            )
        if names:
            warnings.warn(f"The run in {self._path} goes on with other values: {listed}.", stacklevel=stacklevel)

    def start(self) -> None:
        """Call once the run is set up. It repeats the changes of the run that was loaded, if any."""
        survey = self._survey()
        values, stateful = self._loaded["values"], self._loaded["stateful"]
        self._first = {name: mark(one) for name, one in survey.values.items()}
        self._changed = {*values}
        left = dict.fromkeys(stateful.keys() - survey.stateful.keys(), ("saved", "absent"))
        for name in stateful.keys() & survey.stateful.keys():
            survey.stateful[name].load_state_dict(stateful[name])
        for name, (kind, one) in values.items():
            owner, _, key = name.rpartition("/")
            put = survey.puts.get(name)
            if name not in survey.values and owner in survey.stores:
                put = functools.partial(survey.stores[owner], key)
            if put and (kind == "described") == (name in survey.described):
                put(tensor(one) if kind == "tensor" else one)
            elif name in survey.values or (put and one):
                left[name] = mark(one), self._first.get(name, "absent")
        self._report(left, 5)

    def state_dict(self) -> dict[str, Any]:
        """The present value of all that has changed, and the state of the further modules and the like."""
        survey = self._survey()
        now = survey.values if self._first else {}
        self._changed.update(name for name, one in now.items() if mark(one) != self._first.get(name))
        values = {
            name: ("described" if name in survey.described else "tensor" if isinstance(one, Tensor) else "plain", one)
            for name, one in now.items()
            if name in self._changed
        }
        return {"values": values, "stateful": {name: one.state_dict() for name, one in survey.stateful.items()}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Keep the changes for `start`."""
        self._loaded = saved


def _called(value: Any) -> str | None:
    """A function's or class's name, or all of one of minidl's objects that can show its settings."""
    if type(value).__module__.startswith("minidl.data"):
        return repr(value).partition(" object at ")[0]
    return None if value is None else getattr(value, "__name__", type(value).__name__)
