"""Finds the values that a run holds besides its model and optimizer, with a way to set each of them."""

from __future__ import annotations

import argparse
import dis
import enum
import functools
import inspect
import json
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minidl import optim
from minidl.backend.core.recording import Watched
from minidl.compiler.watcher import Origin, origin
from minidl.modules.module import Module
from minidl.optim.groups import parameters_of
from minidl.optim.held import is_plain
from minidl.tensors.tensor import Parameter, Tensor
from minidl.training.objective import Learner, modules_of

_STATEFUL = (Module, optim.Optimizer, optim.EMA, optim.lr_scheduler.LRScheduler)
_HOLDERS = (Module, types.SimpleNamespace, argparse.Namespace)
_MOST_ITEMS, _MOST_BYTES = 1000, 2**20  # A larger container or array holds data, and no settings.
MODES = ("training", "_mode_after_freeze")  # `fit` sets these itself.

Put = Callable[[Any], Any]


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
        elif is_value(value) and id(value) not in self._seen:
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
        public = {key: one for key, one in own.items() if key[0] != "_" or key in named or key in MODES}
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
        [key for base in ours for key in arguments_of(vars(base).get("__init__", object.__init__))],
    )


@functools.lru_cache(maxsize=256)
def arguments_of(constructor: Any) -> list[str]:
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


def is_value(value: Any) -> bool:
    """Whether it can be saved as it is."""
    return is_plain(value) or isinstance(value, Tensor | np.ndarray)
