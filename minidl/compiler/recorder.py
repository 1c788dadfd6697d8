"""Runs a function once, launching nothing, and notes its work and what it does to modules, optimizers and tensors."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array
from minidl.backend.core.call import Work
from minidl.backend.core.device import Device
from minidl.backend.core.dtypes import DType
from minidl.backend.core.kernel import Launch
from minidl.backend.core.recording import MISSING, Ballot, Watched
from minidl.backend.core.view import Buffer, LateBuffer
from minidl.compiler.guards import Guard
from minidl.compiler.watcher import Line, Watcher


@dataclass
class Touched:
    """The attributes that a recording found in one object, and what those that it set held before."""

    owner: weakref.ref[Any]
    found: dict[str, Any] = field(default_factory=dict)
    replaced: dict[str, Any] = field(default_factory=dict)
    named: set[str] = field(default_factory=set)  # The attributes and methods that were asked for by name.


class Recorder:
    """Implements `recording.Recorder`. Objects are held weakly, so those made for one call leave no trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.functions = [function]  # With the compiled functions that it calls.
        self.watcher = Watcher()
        self.device: Device | None = None
        self.works: list[Work] = []
        self.lines: list[Line | None] = []  # The user's line behind each work.
        self.written: dict[Buffer, int] = {}  # How often.
        self.copies: dict[tuple[Buffer, DType], None] = {}
        self.constants: dict[Buffer, bytes] = {}
        self.guards: list[Guard] = []
        self.counted_guards: list[Guard] = []  # Those that cannot fail unless `Changes.count` moves.
        self.late_values: dict[Any, tuple[Array, Callable[[], float] | None]] = {}
        self.touched: dict[int, Touched] = {}
        self.draws = 0
        self.vote: Ballot | None = None

    def add(self, device: Device, works: Sequence[Work]) -> None:
        if self.device not in (None, device):
            raise RuntimeError(f"A compiled function runs on one device, but this one uses {self.device} and {device}.")
        self.device, batch = device, len(self.works) if len(works) > 1 else None
        for work in works:
            self.works.append(Launch(work.kernel, work.arguments, batch) if isinstance(work, Launch) else work)
            self.lines.append(self.watcher.line)
            for view in work.outputs:
                self.written[view.buffer] = self.written.get(view.buffer, 0) + 1

    def knows(self, buffer: Buffer) -> bool:
        return False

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
            touched.found[name] = value

    def notice(self, owner: Watched, name: str) -> None:
        """Some code is getting an attribute."""
        named = self._touch(owner).named
        if name not in named:
            named.add(name)
            # Methods and properties are not state; what they read is reported in turn.
            member = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
            if name == "__dict__" or isinstance(member, cached_property) or not hasattr(type(member), "__get__"):
                self.read(owner, name)

    def write(self, owner: object, name: str) -> None:
        self._touch(owner).replaced.setdefault(name, own_attribute(owner, name))

    def guard(self, what: str, getter: Callable[[], Any]) -> None:
        # A watched object's method answers from that object's state, every change of which is counted.
        counted = isinstance(getattr(getattr(getter, "func", getter), "__self__", None), Watched)
        (self.counted_guards if counted else self.guards).append(Guard(what, getter, line=self.watcher.line))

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

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of the function in this thread."""
        with _reads_reported(), recording.using(self), self.watcher.watching():
            return self.functions[0](*args, **kwargs)

    def undo(self) -> None:
        """Set the attributes that were written back to what they were: so far no work has run."""
        for owner, touched in self.owners():
            for name, old in touched.replaced.items():
                if own_attribute(owner, name) is not old:
                    recording.write(owner, name, old)
        for buffer, writes in self.written.items():
            buffer.version -= writes
            for copy in (buffer.copies or {}).values():
                copy.version = -1


def attribute(owner: Any, name: str) -> Any:
    """An attribute or MISSING, read without telling any recording."""
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return MISSING


def own_attribute(owner: Any, name: str) -> Any:
    """An attribute or MISSING, leaving aside what a watched object's class provides."""
    return attribute(owner, "__dict__").get(name, MISSING) if isinstance(owner, Watched) else attribute(owner, name)


def _report_read(owner: Watched, name: str) -> Any:
    recorder = recording.current.recorder
    if isinstance(recorder, Recorder):
        recorder.notice(owner, name)
    return object.__getattribute__(owner, name)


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
