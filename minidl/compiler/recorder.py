"""Runs a function once, launching nothing, and notes its work and the Python state that it read and wrote."""

from __future__ import annotations

import functools
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array
from minidl.backend.core.call import Work
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.backend.core.recording import MISSING, Watched
from minidl.backend.core.view import Buffer, LateBuffer
from minidl.compiler import trees
from minidl.compiler.guards import Guard, attribute, contents, named_values, refill, same
from minidl.tensors import Tensor


@dataclass
class Touched:
    """The attributes that a recording found in one object, and what those that it set held before."""

    owner: weakref.ref[Any]
    found: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # The value and its contents.
    replaced: dict[str, Any] = field(default_factory=dict)
    methods: set[str] = field(default_factory=set)  # Those used, which an attribute could come to hide.


class Recorder:
    """Implements `recording.Recorder`. Objects are held weakly, so those made for one call leave no trace."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self.launches: list[Sequence[Work]] = []
        self.written: dict[Buffer, None] = {}
        self.copies: dict[tuple[Buffer, DType], None] = {}
        self.guards: list[Guard] = []
        self.counted_guards: list[Guard] = []  # Those that cannot fail unless `Changes.count` moves.
        self.late_values: dict[Any, tuple[Array, Callable[[], float] | None]] = {}
        self.touched: dict[int, Touched] = {}
        self.draws = 0
        self.vote: Callable[[], bool] | None = None
        self._watched: dict[tuple[int, int], Any] = {}
        self._generators: dict[int, tuple[Any, bytes]] = {}  # Those within reach, and their states at first.

    def add(self, device: Device, works: Sequence[Work]) -> None:
        if self.device not in (None, device):
            raise RuntimeError(f"A compiled function runs on one device, but this one uses {self.device} and {device}.")
        self.device = device
        self.launches.append(works)
        for work in works:
            self.written.update(dict.fromkeys(view.buffer for view in work.outputs))

    def read(self, owner: object, name: str) -> None:
        touched = self._touch(owner)
        if name not in touched.found and name not in touched.replaced:
            value = attribute(owner, name)
            if name == "__dict__":
                for member in (value := frozenset(value)):
                    self.read(owner, member)
                # The names that were there before the recording added or removed any.
                before = [one for one, old in touched.replaced.items() if old is not MISSING]
                value = frozenset([*value.difference(touched.replaced), *before])
            touched.found[name] = value, contents(value)
            self._follow_generator(value)

    def notice(self, owner: Watched, name: str, reader: FrameType) -> None:
        """The code in `reader` is getting an attribute."""
        # Methods and properties are not state; what they read is reported in turn.
        if name != "__dict__" and hasattr(type(_class_member(type(owner), name)), "__get__"):
            if not name.startswith("_"):
                self._touch(owner).methods.add(name)
            return
        self.read(owner, name)
        value = attribute(owner, name)
        if type(value) is list and not reader.f_globals.get("__name__", "").startswith("minidl."):
            # As in `optimizer.param_groups[0]["lr"]`. Keys that it does not spell out must cost no recording.
            keys = [constant for constant in reader.f_code.co_consts if isinstance(constant, str)]
            for number, entry in enumerate(value):
                for key in entry.keys() & keys if isinstance(entry, dict) else ():
                    self.guard(describe(owner, f"{name}[{number}][{key!r}]"), functools.partial(entry.get, key))

    def write(self, owner: object, name: str) -> None:
        self._touch(owner).replaced.setdefault(name, own_attribute(owner, name))

    def guard(self, what: str, getter: Callable[[], Any]) -> None:
        # A watched object's method answers from that object's state, every change of which is counted.
        counted = isinstance(getattr(getattr(getter, "func", getter), "__self__", None), Watched)
        (self.counted_guards if counted else self.guards).append(Guard(what, getter))

    def watch(self, function: Callable[..., Any]) -> None:
        """Guard what a compiled function names."""
        identity = id(getattr(function, "__func__", function)), id(getattr(function, "__self__", None))
        if identity in self._watched:
            return
        self._watched[identity] = function
        for guard in named_values(function):
            self.guards.append(guard)
            for value in (guard.value, *(guard.contents or ())):
                self._follow_generator(value)

    def _follow_generator(self, value: Any) -> None:
        drawable = isinstance(value, (random.Random, np.random.Generator, np.random.RandomState))
        if drawable and id(value) not in self._generators and not isinstance(value, random.SystemRandom):
            self._generators[id(value)] = value, pickle.dumps(value)

    def late(self, device: Device, key: Any, getter: Callable[[], float]) -> Array:
        return self.late_array(device, ("late", key), dtypes.of_number(getter()), getter)

    def late_array(self, device: Device, key: Any, dtype: DType, getter: Callable[[], float] | None = None) -> Array:
        """The weak array for a late value. One with no getter is the float argument whose number is `key`."""
        if key not in self.late_values:
            self.late_values[key] = device.array_type(LateBuffer(device, 8), dtype, (), (), weak=True), getter
        return self.late_values[key][0]

    def needs_copy(self, buffer: Buffer, dtype: DType) -> bool:
        if buffer not in self.written:
            self.copies[buffer, dtype] = None
        return buffer not in self.written

    def _touch(self, owner: object) -> Touched:
        known = self.touched.get(id(owner))
        if known is None or known.owner() is not owner:
            known = self.touched[id(owner)] = Touched(weakref.ref(owner))
        return known

    def owners(self) -> list[tuple[Any, Touched]]:
        """The touched objects that still exist."""
        return [(owner, touched) for touched in self.touched.values() if (owner := touched.owner()) is not None]

    @contextmanager
    def active(self, *constant: Guard) -> Iterator[None]:
        """Record this thread. On leaving, raise if Python state changed in a way that no replay could repeat."""
        before = _global_random_states()
        with _reads_reported(), recording.using(self):
            yield
        drawn = any(pickle.dumps(generator) != state for generator, state in self._generators.values())
        if drawn or before != _global_random_states():
            raise RuntimeError(
                "Drawing from Python's or NumPy's generator cannot be replayed: every call would get the same values. "
                "Use md.rand, md.randn or md.randint, or draw outside and pass the values in. "
                "If it was another thread that drew, give that thread a generator of its own."
            )
        changed = [guard.change() for guard in (*self.guards, *self.counted_guards, *constant) if not guard.holds()]
        for owner, touched in self.owners():
            kept = ((name, found) for name, found in touched.found.items() if found[1] is not None)
            changed += [describe(owner, name) for name, (value, inside) in kept if not same(contents(value), inside)]
        if changed:
            raise RuntimeError(
                f"The compiled function changes {changed[0]}, which cannot be replayed: Python runs only while "
                "recording. Write into an existing tensor with copy_(), or return the value and store it outside."
            )

    def undo(self) -> None:
        """Set Python state back to what it was: so far nothing has run."""
        for owner, touched in self.owners():
            for name, old in touched.replaced.items():
                if own_attribute(owner, name) is not old:
                    recording.write(owner, name, old)
            for value, before in touched.found.values():
                if before is not None and not same(now := contents(value), before) and _holds_unplanned(now):
                    refill(value, before)
        # The function was refused for what follows, but must not leave a tensor with no values in place of a good one.
        for guard in self.guards:
            if guard.holds():
                continue
            if guard.setter and guard.value is not MISSING and _holds_unplanned(guard.getter()):
                guard.setter(guard.value)
            if guard.contents is not None and _holds_unplanned(contents(guard.value)):
                refill(guard.value, guard.contents)
        for buffer in self.written:
            for copy in (buffer.copies or {}).values():
                copy.version = -1


def own_attribute(owner: Any, name: str) -> Any:
    """An attribute or MISSING, leaving aside what a watched object's class provides."""
    return attribute(owner, "__dict__").get(name, MISSING) if isinstance(owner, Watched) else attribute(owner, name)


def describe(owner: Any, name: str) -> str:
    """What messages call an attribute."""
    kind = type(owner).__name__
    return f"which attributes {kind} has" if name == "__dict__" else f"`{kind}.{name.strip('_')}`"


def _holds_unplanned(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf._data.buffer.memory is None for leaf in trees.leaves(tree))


def _global_random_states() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _report_read(owner: Watched, name: str) -> Any:
    recorder = recording.current.recorder
    if isinstance(recorder, Recorder):
        recorder.notice(owner, name, sys._getframe(1))
    return object.__getattribute__(owner, name)


def _class_member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


_lock = threading.Lock()
_recordings: list[None] = []


@contextmanager
def _reads_reported() -> Iterator[None]:
    """`Watched` has a `__getattribute__` only while some thread records, so that eager code pays nothing for it."""
    with _lock:
        _recordings.append(None)
        Watched.__getattribute__ = _report_read  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        with _lock:
            _recordings.pop()
            if not _recordings:
                del Watched.__getattribute__
