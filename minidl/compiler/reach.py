"""Follows the names that a recording's Python mentions to any depth, and guards every value on the way.

It may guard a value that was never read, which costs a recording when that changes. It must not miss one that was.
"""

from __future__ import annotations

import builtins
import datetime
import functools
import gc
import importlib
import inspect
import operator
import random
import re
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MappingView
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.random import BitGenerator, SeedSequence

from minidl.backend.core.recording import MISSING, Watched
from minidl.compiler.guards import PLAIN, Guard, same
from minidl.compiler.watcher import Line, Names, Origin, Watcher, origin
from minidl.tensors import Tensor

_MOST_VALUES, _MOST_BYTES = 100_000, 2**20  # What is worth comparing at every call.
_MOST_SEARCHED = 1000  # A longer list inside one of minidl's objects holds data, and no functions.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, BitGenerator, SeedSequence)
# Objects written in C that do no more than hold others.
_WRAPPERS = (
    *(functools.partial, functools._lru_cache_wrapper, property, staticmethod, classmethod),
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, MappingView),
)
_NO_ATTRIBUTES: dict[str, Any] = {}
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# The standard library's ways to the clock, to files and to other processes.
_OUTSIDE = {"time", "posix", "nt", "io", "_io", "_socket", "select", "_queue", "_sqlite3", "sqlite3", "resource"}
_FETCHERS = (input, globals, __import__, importlib.import_module, np.fromfile)  # No name leads to what these give.


class Path(NamedTuple):
    """The way to a value, and the `name` by which the code knows it.

    What minidl's own objects keep to themselves is not `guarded`, but only searched for the user's objects.
    """

    text: str
    line: Line | None = None
    name: Any = None
    guarded: bool = True


class Reach:
    """All that can be reached from the global variables that ran, and from the values given to `follow`.

    Attributes:
        tensors: Each tensor found, with its path, by its id.
        generators: The random generators of Python and NumPy. They are not guarded, since others may draw from them.
        unguarded: The values that may change unseen.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.names, self._ran = Names(watcher), watcher.ran
        self.guards: list[Guard] = []
        self.tensors: dict[int, tuple[Tensor, Path]] = {}
        self.generators: list[tuple[Any, Path]] = []
        self.unguarded = [] if watcher.complete else [Path("something while a debugger has taken over")]
        self._seen: dict[tuple[Any, ...], Any] = {}  # It holds the values, so that their ids stay theirs.
        self._waiting: list[tuple[Any, Path]] = []
        self._found_code: set[int] = set()
        self._objects: list[tuple[Any, Path]] = []  # Those with attributes, of which more may turn out to be read.
        for scope, name, line in self.names.scopes:
            self._entry(scope, name, Path(name, line, name))
            if name not in scope:
                self._entry(vars(builtins), name, Path(name, line))
        self.follow(None, Path(""))

    def follow(self, value: Any, path: Path) -> None:
        """Guard what is inside `value`."""
        self._waiting.append((value, path))
        while self._waiting:
            value, path = self._waiting.pop()
            if len(self._seen) > _MOST_VALUES:
                self.unguarded.append(path)
                self._waiting.clear()
            elif type(value) not in PLAIN:
                self._visit(value, path)

    def follow_class(self, kind: type, names: Iterable[str]) -> None:
        """Guard these members of a class, and those that the user's code mentions."""
        self._class(kind, Path(kind.__name__), {*names})
        self.follow(None, Path(""))

    def lost_closures(self) -> list[Path]:
        """The functions that ran with variables of their own, and were neither found nor made on the way."""
        made = {id(constant) for ran in self._ran.values() for constant in ran.code.co_consts}
        lost = (ran for key, ran in self._ran.items() if key not in made and key not in self._found_code)
        return [
            Path(f"the closure of {code.co_name}", caller or (code.co_filename, code.co_firstlineno))
            for code, scope, _, caller in lost
            if origin(scope.get("__name__")) is Origin.USER and set(code.co_freevars) - {"__class__"}
        ]

    def _is_new(self, value: Any, *way: Any) -> bool:
        key = id(value), *way
        new = key not in self._seen
        self._seen[key] = value
        return new

    def _guard(self, getter: Callable[[], Any], path: Path) -> None:
        guard = Guard(f"`{path.text}`", getter, line=path.line)
        self.guards += [guard] if path.guarded else []
        self._waiting.append((guard.value, path))

    def _entry(self, table: Any, key: Any, path: Path) -> None:
        if self._is_new(table, "entry", key, path.guarded):
            getter = dict.get if isinstance(table, dict) else type(table).get
            self._guard(functools.partial(getter, table, key, MISSING), path)

    def _member(self, path: Path, name: str, guarded: bool) -> Path:
        line = self.names.lines.get(name)
        return Path(f"{path.text}.{name}", line or path.line, name if line else None, guarded)

    def _mentioned(self, own: dict[str, Any], path: Path) -> None:
        """Guard those of an object's attributes that the code names."""
        for name in (own.keys() & self.names.lines | self.names.optional) if own is not _NO_ATTRIBUTES else ():
            self._entry(own, name, self._member(path, name, path.guarded))

    def _visit(self, value: Any, path: Path) -> None:
        kind, keys = type(value), self.names.keys(path.name)
        if keys and kind in (dict, OrderedDict, defaultdict):
            for key in keys:
                self._entry(value, key, Path(f"{path.text}[{key!r}]", self.names.lines[key], key, path.guarded))
            return
        if kind is np.ndarray and keys == []:  # Only its layout is read.
            return
        if issubclass(kind, Watched) or not self._is_new(value, path.guarded):
            return  # The recorder is told what is read of a watched object.
        module, inside = str(kind.__module__), path._replace(name=None)
        if issubclass(kind, Tensor):
            self.tensors.update({id(value): (value, path)} if path.guarded else {})
            self._mentioned(_own_attributes(value), path._replace(guarded=True))  # Such as a parameter's `lr_scale`.
        elif issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom):
            self.generators.append((value, path))
        elif _is_unwatchable(value):
            self.unguarded += [path] if path.guarded else []
        elif issubclass(kind, type):
            for one in (value, kind):
                self._class(one, path._replace(text=value.__name__), set())
        elif kind is types.FunctionType:
            self._function(value, path)
        elif kind is types.BuiltinFunctionType:
            self._built_in(value, inside)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._mention(re.findall(r"\w+", repr(value)), path.line)
        elif issubclass(kind, _WRAPPERS):
            self._waiting += [(part, inside) for part in gc.get_referents(value)]
        elif issubclass(kind, weakref.ref | ContextVar):
            self._guard(functools.partial(_value_of, value) if kind is ContextVar else value, inside)
        elif not module.startswith(("minidl.backend", "minidl.compiler")):
            self._contents(value, inside)
            self._attributes(value, path)
            self._objects.append((value, path))

    def _mention(self, names: Iterable[str], line: Line | None) -> None:
        """Take these names as read, also in the objects that were visited already."""
        if new := [name for name in names if name not in self.names.lines]:
            self.names.lines.update(dict.fromkeys(new, line or ("", 0)))
            for value, path in self._objects:
                self._attributes(value, path)

    def _contents(self, value: Any, path: Path) -> None:
        """Guard the items of a container, or the bytes of an array."""
        if isinstance(value, dict) and origin(type(value).__module__) is Origin.MINIDL:
            for key in value.keys() & self.names.lines.keys():  # An optimizer's rate matters only if it is read.
                self._entry(value, key, Path(f"{path.text}[{key!r}]", self.names.lines[key], key, path.guarded))
            self.guards += [Guard(f"`{path.text}`", value.__len__, line=path.line)] if path.line else []
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            base = OrderedDict if isinstance(value, OrderedDict) else dict
            views: list[Any] = [base.keys(value), base.values(value)] if isinstance(value, dict) else [value]
            if len(value) > (_MOST_VALUES if path.guarded else _MOST_SEARCHED):
                self.unguarded += [path] if path.guarded else []
                return
            guard = Guard.of_items(f"`{path.text}`", views, path.line)
            self.guards += [guard] if path.guarded and not isinstance(value, tuple | frozenset) else []
            item = path._replace(text=f"{path.text}[...]")
            self._waiting += [(one, item) for one in guard.value if type(one) not in PLAIN]
        elif path.guarded and (numbers := _as_array(value)) is not None:
            if numbers.nbytes <= _MOST_BYTES:
                self._guard(lambda: (np.shape(value), np.asarray(value).tobytes()), path)
                self._waiting += [(one, path) for one in numbers.flat] if numbers.dtype == object else []
            elif numbers.flags.writeable or (isinstance(numbers.base, np.ndarray) and numbers.base.flags.writeable):
                self.unguarded.append(path)

    def _attributes(self, value: Any, path: Path) -> None:
        kind, mentioned = type(value), self.names.lines
        is_module = isinstance(value, types.ModuleType)
        source = origin(value.__name__ if is_module else kind.__module__)
        members = self._class(kind, Path(kind.__name__, path.line), set())
        own = _own_attributes(value)
        fields = [name for name, member in members.items() if isinstance(member, _FIELDS) and name[:2] != "__"]
        if is_module and source is not Origin.USER:
            self._mentioned(own, path)
            return
        # A method of minidl's may read any of its object's settings.
        in_use = callable(value) or any(callable(members[name]) for name in members.keys() & mentioned)
        for name in [*own, *fields]:
            if source is Origin.MINIDL:
                guarded = (path.guarded or callable(value)) and (name in mentioned or (in_use and name[0] != "_"))
            elif name in mentioned or (self.names.reflective and str(name)[:2] != "__"):
                guarded = path.guarded or source is Origin.USER
            elif path.guarded or name not in own:
                continue
            else:
                guarded = False
            getter = functools.partial(getattr, value, name, MISSING)
            if name in own:
                self._entry(own, name, self._member(path, name, guarded))
            elif (name in mentioned or isinstance(members[name], _FIELDS[0])) and same(getter(), getter()):
                self._guard(getter, self._member(path, name, guarded))
        watched = source is Origin.USER or (source is Origin.LIBRARY and path.guarded)
        if own is not _NO_ATTRIBUTES and watched and self._is_new(value, "size"):
            getters: list[Any] = [functools.partial(vars, value), own.__len__]
            getters += [functools.partial(type, value)] if source is Origin.USER and not is_module else []
            getters += [functools.partial(own.__contains__, name) for name in self.names.optional]
            self.guards += [Guard(f"which attributes `{path.text}` has", one, line=path.line) for one in getters]

    def _class(self, kind: type, path: Path, read: set[str]) -> dict[str, Any]:
        """Guard the members that are `read` or mentioned, and the special methods that ran. Returns all members.

        Of a library's methods only a module's `forward` and `__call__` are guarded, which programs patch.
        """
        members: dict[str, Any] = {}
        patched = [getattr(kind, name, MISSING) for name in ("forward", "__call__") if "forward" in read]
        for base in reversed(kind.__mro__[:-1]):
            table, source = self._seen.setdefault((id(base), "members"), vars(base)), origin(base.__module__)
            members.update(table)
            if not self._is_new(base, "class", frozenset(read)):
                continue
            if base is datetime.date and not self.names.lines.keys().isdisjoint(("now", "today", "utcnow")):
                self.unguarded.append(path)
            if source is Origin.USER and self._is_new(base, "size"):
                self.guards.append(Guard(f"which attributes {base.__name__} has", table.__len__, line=path.line))
            for name, member in table.items():
                wanted = name in self.names.lines or name in read or (self.names.reflective and name[:2] != "__")
                users = source is Origin.USER or (
                    inspect.isfunction(member) and origin(member.__module__) is Origin.USER
                )
                ran = users and id(getattr(member, "__code__", None)) in self._ran
                datum = name in self.names.lines and path.guarded and not hasattr(type(member), "__get__")
                if source is Origin.MINIDL and isinstance(member, property) and name in self.names.lines:
                    fields = getattr(getattr(member.fget, "__code__", None), "co_names", ())
                    self._mention(fields, self.names.lines[name])
                elif (users and (wanted or ran)) or (datum and name[0] != "_"):
                    self._entry(table, name, self._member(path, name, True))
                elif any(member is one for one in patched) and self._is_new(base, "patched", name):
                    self._guard(functools.partial(getattr, base, name), self._member(path, name, True))
                elif (wanted or name[:2] == "__") and isinstance(member, (types.FunctionType, *_WRAPPERS)):
                    self._waiting.append((member, self._member(path, name, False)))
        return members

    def _function(self, function: types.FunctionType, path: Path) -> None:
        """Guard the variables of a function that ran. Any other may be a decorator, and is searched."""
        code, mentioned = function.__code__, self.names.lines
        ran = id(code) in self._ran
        self._mentioned(vars(function), path)
        if not ran and origin(function.__globals__.get("__name__")) is Origin.USER:
            return
        self._found_code.add(id(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if (name in mentioned or not ran) and self._is_new(cell, ran):
                getter = functools.partial(getattr, cell, "cell_contents") if gc.get_referents(cell) else None
                self._guard(getter or (lambda: MISSING), Path(name, mentioned.get(name, path.line), name, ran))
        for name in ("__code__", "__defaults__", "__kwdefaults__") if ran and self._is_new(function, "own") else ():
            if getattr(function, name) is not None:
                self._guard(functools.partial(getattr, function, name), Path(f"{code.co_name}.{name}", path.line))

    def _built_in(self, function: types.BuiltinFunctionType, path: Path) -> None:
        owner, module = function.__self__, function.__module__
        if owner is not None and not isinstance(owner, types.ModuleType):
            self._waiting.append((owner, path))
        elif path.guarded and (module in _OUTSIDE or origin(module) is Origin.USER):
            self.unguarded.append(path)


def _is_unwatchable(value: Any) -> bool:
    """Whether it keeps or fetches state where no guard can look, as does an object that another package wrote in C."""
    kind = type(value)
    if issubclass(kind, Iterator) or any(value is one for one in _FETCHERS):
        return True
    in_c = [base for base in kind.__mro__ if getattr(vars(base).get("__new__"), "__self__", None) is base]
    foreign = not callable(value) and any(origin(str(base.__module__)) is Origin.USER for base in in_c)
    return (foreign or str(kind.__module__) in _OUTSIDE) and not issubclass(kind, tuple)


def _value_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _own_attributes(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, found without its `__getattr__`."""
    try:
        lookup: Any = type(value).__getattribute__
        return lookup(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    """The memory of a NumPy array or of any other object that offers it."""
    try:
        return value if isinstance(value, np.ndarray) else np.asarray(memoryview(value))
    except (TypeError, ValueError):
        return None
