"""A run's checkpoint: how far the run has come, how it was set up, and the values that changed on the way."""

from __future__ import annotations

import argparse
import dis
import enum
import functools
import inspect
import json
import os
import random
import sys
import types
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl import io, optim
from minidl.backend.core.random import random_state
from minidl.backend.core.recording import Watched
from minidl.compiler.watcher import Origin, origin
from minidl.io.atomic import require_writable
from minidl.io.checkpoint import read_state
from minidl.modules.module import Module
from minidl.optim.groups import parameters_of
from minidl.optim.held import is_plain
from minidl.tensors.creation import tensor
from minidl.tensors.tensor import Parameter, Tensor
from minidl.training.history import History
from minidl.training.modes import lock_of
from minidl.training.objective import Learner, modules_of

# With others of these, the saved state means nothing.
_BINDING = ("the schedule's class", "trainer/schedule_every", "the columns", "the optimizer's parameter ")
_STATEFUL = (Module, optim.Optimizer, optim.EMA, optim.lr_scheduler.LRScheduler)
_HOLDERS = (Module, types.SimpleNamespace, argparse.Namespace)
_MOST_ITEMS, _MOST_BYTES = 1000, 2**20  # A larger container or array holds data, and no settings.
_MODES = ("training", "_mode_after_freeze")  # `fit` sets these itself.

Put = Callable[[Any], Any]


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
            vars(schedule).keys() & _arguments_of(type(schedule).__init__) if hasattr(schedule, "__dict__") else set()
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
        self._facts = {name: mark(one) for name, one in facts.items() if not name.endswith(_MODES) and _is_value(one)}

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


class Survey:
    """The values that a trainer, its modules and its functions hold or name, with a way to set each of them.

    Each has a path such as "model/2/p".

    Attributes:
        values: Plain values, arrays and tensors, and descriptions of other things.
        described: The paths of those others: classes, functions, generators, members of enums and some containers.
        puts: What replaces a value, where anything may.
        stores: What adds an entry to each dict or object.
        stateful: The further modules, optimizers, averages and schedules.
        settings: The paths of minidl's own settings.
        inputs: The paths of the user's values that the steps' code names.
    """

    def __init__(self, learner: Learner, functions: Mapping[str, Any], callbacks: Sequence[Any]) -> None:
        self.values: dict[str, Any] = {}
        self.described: set[str] = set()
        self.puts: dict[str, Put] = {}
        self.stores: dict[str, Callable[[str, Any], Any]] = {}
        self.stateful: dict[str, Any] = {}
        self.settings: set[str] = set()
        self._named: set[str] = set()
        self._learner, self._restores = learner, True
        apart = [one for one in callbacks if hasattr(one, "state_dict")]
        self._seen = {id(one): one for one in (learner.optimizer, learner.scheduler, learner.scaler, *apart)}
        self._saved = {id(one) for module in modules_of(learner).values() for one in module.modules()}
        for name, root in {**modules_of(learner), "trainer": learner, **functions}.items():
            self._visit(name, root)
        self._visit("optimizer", parameters_of(learner.optimizer))
        self.inputs = {name for name in self.puts if name.rpartition("/")[2] in self._named}
        self._generator("random", random.getstate(), functools.partial(_set_random, random))
        self._generator("numpy.random", np.random.get_state(legacy=False), np.random.set_state)
        torch: Any = sys.modules.get("torch")
        if getattr(torch, "__name__", None) == "torch":  # It shuffles a `DataLoader`.
            self._generator("torch", torch.get_rng_state(), lambda state: torch.set_rng_state(torch.ByteTensor(state)))
        self._restores, counts = False, Counter[type]()  # A callback's numbers may be about this process alone.
        for one in callbacks:
            counts[type(one)] += 1
            self._visit(f"{type(one).__name__} {counts[type(one)]}", one)

    def _visit(self, name: str, value: Any, put: Put | None = None) -> None:
        if isinstance(value, list | tuple | dict | deque | set) and len(value) > _MOST_ITEMS:
            return
        if isinstance(value, types.FunctionType):
            self._describe(name, value.__name__)
        if isinstance(value, enum.Enum):
            self._describe(name, value.name, (lambda member: put(type(value)[member])) if put else None)
        elif _is_value(value) and id(value) not in self._seen:
            self._leaf(name, value, put)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._inside(name, value)

    def _leaf(self, name: str, value: Any, put: Put | None) -> None:
        if isinstance(value, Parameter):
            self._seen[id(value)] = value
        elif isinstance(value, Tensor | np.ndarray):
            unreadable = value.data.buffer.memory is None if isinstance(value, Tensor) else value.dtype.kind in "OUSVMm"
            if unreadable or value.size * value.dtype.itemsize > _MOST_BYTES or not self._restores:
                return
        elif isinstance(value, list) and not self._restores:
            return
        self.values[name] = value
        if self._restores or isinstance(value, Parameter):
            self.puts[name] = functools.partial(_overwrite, value, put)

    def _inside(self, name: str, value: Any) -> None:
        if isinstance(value, _STATEFUL) and id(value) not in self._saved:
            self.stateful[name] = value
            self._saved.update(map(id, value.modules() if isinstance(value, Module) else ()))
        if isinstance(value, np.random.Generator):
            self._generator(name, value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state"))
        elif isinstance(value, np.random.RandomState):
            self._generator(name, value.get_state(legacy=False), value.set_state)
        elif type(value) is random.Random:
            self._generator(name, value.getstate(), functools.partial(_set_random, value))
        elif isinstance(value, dict) and value and all(type(key) is str for key in value):
            self._entries(name, value, value.__setitem__)
        elif isinstance(value, dict | deque | set) and self._restores:
            items = tuple(value.items() if isinstance(value, dict) else value)
            if isinstance(value, dict) and not value:  # It may come to hold keys of any kind.
                self.stores[name] = value.__setitem__
            if is_plain(items):
                items = tuple(sorted(items, key=repr)) if isinstance(value, set) else items
                self._describe(name, items, functools.partial(_refill, value))
        elif isinstance(value, list | tuple):
            for number, one in enumerate(value):
                if isinstance(one, (Parameter, dict, *_STATEFUL)) or callable(one):
                    self._visit(f"{name}/{number}", one)
        elif isinstance(value, functools.partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            self._visit(name, value.__self__)
        elif isinstance(value, types.FunctionType):
            self._function(name, value)
        elif isinstance(value, _HOLDERS) or value is self._learner or _is_users(value):
            self._object(name, value)

    def _entries(self, name: str, entries: Mapping[str, Any], store: Callable[[str, Any], Any]) -> None:
        self.stores.update({name: store} if self._restores else {})
        for key, one in entries.items():
            self._visit(f"{name}/{key}", one, functools.partial(store, key))

    def _function(self, name: str, function: types.FunctionType) -> None:
        if _is_users(function):
            named, scope = _names_in(function.__code__), function.__globals__
            self._named.update(named)
            self._entries(name, {key: scope[key] for key in named if named[key] and key in scope}, scope.__setitem__)
            for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if cell != types.CellType() and key != "__class__":
                    self._visit(f"{name}/{key}", cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))

    def _object(self, name: str, value: Any) -> None:
        defaults, methods, named, arguments = _members(value if isinstance(value, type) else type(value))
        slots = {key: getattr(value, key, None) for key in getattr(type(value), "__slots__", ())}
        own = {**defaults, **slots, **getattr(value, "__dict__", {})}
        if isinstance(value, types.ModuleType):
            own = {key: one for key, one in own.items() if key in self._named}
        if isinstance(value, Module):
            children = sum(1 for _ in value.children())
            self._describe(name, type(value).__name__ + f" of {children}" * bool(children))
            self.settings.add(name)
            for key, one in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)):
                self._seen[id(one)] = one
                self._leaf(f"{name}/{key}/requires_grad", one.requires_grad, one.requires_grad_)
                self.settings.add(f"{name}/{key}/requires_grad")
        self.settings.update(f"{name}/{key}" for key in arguments)
        public = {key: one for key, one in own.items() if key[0] != "_" or key in named or key in _MODES}
        store = setattr if isinstance(value, Watched | type) else object.__setattr__
        self._entries(name, public, functools.partial(store, value))
        for key, method in methods.items():
            self._visit(f"{name}/{key}", method)

    def _generator(self, name: str, state: Any, put: Put) -> None:
        alone = self._learner.group.size == 1  # Each rank has its own, and only one writes the file.
        text = json.dumps(state, default=lambda array: array.tolist())
        self._describe(name, text, (lambda text: put(json.loads(text))) if alone else None)

    def _describe(self, name: str, description: Any, put: Put | None = None) -> None:
        self.values[name] = description
        self.described.add(name)
        self.puts.update({name: put} if put else {})


def _is_users(value: Any) -> bool:
    """Whether it comes from the user's program, and not from an installed package."""
    source = value if isinstance(value, type | types.FunctionType) else type(value)
    module = value.__name__ if isinstance(value, types.ModuleType) else source.__module__
    return origin(module) is Origin.USER and "-packages" not in str(getattr(sys.modules.get(module), "__file__", ""))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> dict[str, bool]:
    """The names and strings in a function, each with whether it is a global variable."""
    named: dict[str, bool] = {}
    for one in dis.get_instructions(code):
        found = {one.argval: one.opname == "LOAD_GLOBAL"} if isinstance(one.argval, str) else {}
        for key, is_global in (_names_in(one.argval) if inspect.iscode(one.argval) else found).items():
            named[key] = named.get(key) or is_global
    return named


def _members(kind: type) -> tuple[dict[str, Any], dict[str, Any], set[str], list[str]]:
    """A class's plain defaults, its user's methods, the names in those, and the arguments of minidl's constructors."""
    members = {key: one for base in reversed(kind.__mro__[:-1]) for key, one in vars(base).items()}
    functions = {key: one.fget if isinstance(one, property) else one for key, one in members.items()}
    methods = {key: one for key, one in functions.items() if inspect.isfunction(one) and _is_users(one)}
    methods.pop("__init__", None)
    defaults = {key: one for key, one in members.items() if is_plain(one) and key[:2] != "__"}
    ours = [base for base in kind.__mro__ if origin(base.__module__) is Origin.MINIDL]
    named = set[str]().union(*(_names_in(one.__code__) for one in methods.values()))
    return (
        defaults,
        methods,
        named,
        [key for base in ours for key in _arguments_of(vars(base).get("__init__", object.__init__))],
    )


@functools.lru_cache(maxsize=256)
def _arguments_of(constructor: Any) -> list[str]:
    """The names that it takes."""
    return [*inspect.signature(constructor).parameters]


def _set_random(generator: Any, state: list[Any]) -> None:
    generator.setstate((state[0], tuple(state[1]), state[2]))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    add = container.extend if isinstance(container, deque) else container.update
    add(dict(items) if isinstance(container, dict) else items)


def _overwrite(old: Any, put: Put | None, new: Any) -> None:
    """Write into what others may share, where the new value fits; else replace it."""
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
        old.detach().copy_(new)
    elif isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape == new.shape:
        old[...] = new
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = new
    elif put is not None:
        put(getattr(old, "_make", lambda same: same)(new))


def _is_value(value: Any) -> bool:
    """Whether it can be saved as it is."""
    return is_plain(value) or isinstance(value, Tensor | np.ndarray)
