"""The compiled function: its cache of recordings, and the choice of one for each call."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from minidl.autograd.modes import allow_tf32, modes
from minidl.backend import devices
from minidl.backend.core import recording
from minidl.backend.core.device import Device
from minidl.backend.core.view import Buffer
from minidl.compiler.arguments import Arguments
from minidl.compiler.audits import USE_A_TENSOR, Reason
from minidl.compiler.build import report
from minidl.compiler.programs import Programs, collector_paused
from minidl.compiler.recorded import Recording
from minidl.compiler.recorder import Recorder
from minidl.compiler.state import SHARING
from minidl.compiler.watcher import Origin, origin

_FEW = 12  # So many recordings are always kept, and no more for the same arguments.
_MOST_RECORDINGS, _MOST_BYTES = 512, 2**28  # The bytes are those that the latest recording does not need.
_BYTES_PER_WORK = 2048  # About what a recorded launch takes of the host's memory.
_PATIENCE, _PATIENCE_WITH_SHAPES = 4, 64
_FREE_AUDITS, _AUDIT_SHARE = 4, 0.01  # After so many, audits on request take at most this share of the time.
_living: weakref.WeakSet[Any] = weakref.WeakSet()


def _unlock_all() -> None:
    """A thread that was in a call at a fork does not exist in the child, so it would never let go."""
    for function in _living:
        function._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)


@contextmanager
def deferring_ctrl_c(note: Callable[[], Any]) -> Iterator[None]:
    """The first Ctrl-C only calls `note`; a second one raises. A program's own handler is left alone."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: (signal.signal(signal.SIGINT, usual), note()))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


class compile:
    """Record a function's work once, optimise it, and replay it at every call: on a GPU, as one CUDA graph.

    A call gives what the plain function would, to rounding, or says so. It finds parameters, gradients, optimizer
    state and the random stream by use. The Python runs again when shapes or any value that it read have changed, and
    now and then as a check. Returned tensors are detached and belong to the caller.

    >>> step = md.compile(lambda x: (2 * x + 1).sum())
    >>> [step(md.ones(3) * scale).item() for scale in (1, 2)], step.recordings
    ([9.0, 15.0], 1)

    Attributes:
        recordings: How many different plans have been made of the function.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"md.compile needs a function or a module but got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", type(function).__name__)
        self._cache: list[Recording] = []  # The most recently used first.
        self._programs = Programs()
        self._pinned: Any = ()  # The buffers of arguments that the function also reaches by itself.
        self._reasons: Counter[str] = Counter()  # Why the Python ran, since the last call in which it did not.
        self._warned = self._unexplained = False
        self._requests, self._next_request = 0, 0.0
        self._lock = threading.RLock()
        self.recordings = 0
        _living.add(self)

    def __get__(self, instance: Any, owner: type | None = None) -> compile:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        method = self._function.__get__(instance, owner)
        if recording.current.recorder is not None:
            return compile(method)
        # Each instance gets its own cache. It is no state of the instance, so no recording is told.
        if not hasattr(instance, "__dict__"):
            raise TypeError(
                f"A compiled method keeps its recordings in the instance, but {type(instance).__name__} has __slots__. "
                'Add "__dict__" to them.'
            )
        methods = vars(instance).get("_compiled_methods")
        if methods is None or methods.owner != id(instance):  # A shallow copy shares its original's.
            methods = vars(instance)["_compiled_methods"] = _Methods(id(instance))
        return methods.bound.get(self) or methods.bound.setdefault(self, compile(method))

    def __reduce__(self) -> str | tuple[Any, ...]:
        if getattr(sys.modules.get(self.__module__), self._name, None) is self:  # It took its function's name.
            return self._name
        return compile, (self._function,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = recording.current.recorder
        if recorder is not None or modes.hooks:  # Hooks are there to see each operation's values.
            if isinstance(recorder, Recorder):
                recorder.functions.append(self._function)
            return self._function(*args, **kwargs)
        with self._lock:
            return self._serve(args, kwargs, Recording.run)

    def audit(self) -> None:
        """Run the Python again at the next calls, as a check for changes that no guard sees. `Trainer` does each epoch.

        Requests that come so often that they would take over 1% of the time are skipped.
        """
        with self._lock:
            if self._requests < _FREE_AUDITS or time.monotonic() > self._next_request:
                self._requests += bool(self._cache)
                for found in self._cache:
                    found.replays *= not found.evidence.watcher.ran

    def explain(self) -> str:
        """The latest call's kernels, what was fused into each, and the planned memory."""
        if not self._cache:
            raise RuntimeError(f"{self._name} has nothing to explain yet. Call it once first.")
        return self._report(self._cache[0], "kernels in order")

    def profile(self, /, *args: Any, **kwargs: Any) -> str:
        """`explain` for a call with these arguments, with each kernel's measured time. Nothing is trained."""
        recording.refuse("Profiling", "Call profile outside.")
        with self._lock:
            seconds = self._serve(args, kwargs, Recording.time_dispatches)
            return self._report(self._cache[0], "each kernel's median time and share", seconds)

    def _report(self, found: Recording, subject: str, seconds: list[float] | None = None) -> str:
        program = found.program
        if program.built is None:
            return f"{self._name} has no kernels."
        heading = f"{self._name} on {program.arena.buffer.device}: {subject}. [n] marks an axis that is reduced."
        return f"{heading}\n{report(program.built, seconds)}"

    def _serve(self, args: Any, kwargs: Any, use: Callable[[Recording, Arguments], Any]) -> Any:
        """`use` the recording that serves this call: one from the cache, or else a new one."""
        arguments = Arguments(args, kwargs, self._pinned)
        settings = (modes.taping, modes.autocast, allow_tf32.enabled, devices.resolve())
        key, reason, due = (arguments.tokens, arguments.aliasing, settings), None, []
        for found in self._cache:
            if found.key != key:
                continue
            broken = found.needs.unmet(arguments.tensors)
            if broken or (found.needs.carried and found.shares_state(arguments)):
                broken = broken or SHARING
                reason = reason or Reason(f"{broken.what} keeps changing", broken.line, USE_A_TENSOR, _PATIENCE)
            elif arguments.tensors and (clashes := found.clashes(arguments)) and self._pin(clashes):
                return self._serve(args, kwargs, use)
            elif found.replays and (found.vote is None or found.vote()):
                found.replays -= 1
                if found is not self._cache[0] or self._reasons:
                    self._cache.remove(found)
                    self._cache.insert(0, found)
                    self._reasons.clear()
                return use(found, arguments)
            else:
                due.append(found)  # For its audit, or because another rank runs its Python.
                if found.vote is None:
                    break
        if not (reason or due) and self._cache:
            reason = self._difference(self._cache[0].key, key, args, kwargs)
        # Tensors that the Python stores get their values only at the call's end.
        stores, pressed = self._cache and self._cache[0].stores, list[None]()
        with deferring_ctrl_c(functools.partial(pressed.append, None)) if stores else nullcontext():
            found = self._record(key, arguments, due, reason)
            again = self._pin(found.clashes(arguments)) or not (found.vote is None or found.vote())
            result = self._serve(args, kwargs, use) if again else use(found, arguments)
        if pressed:
            raise KeyboardInterrupt
        return result

    def _pin(self, clashes: list[Buffer]) -> bool:
        """Whether any of these buffers has only now been pinned."""
        if all(buffer in self._pinned for buffer in clashes):
            return False
        self._pinned = weakref.WeakSet([*self._pinned, *clashes])
        return True

    def _record(self, key: Any, arguments: Arguments, due: list[Recording], reason: Reason | None) -> Recording:
        """Run the Python. If an older recording fits the call too, the new one is its audit, and takes its place."""
        start, states = time.monotonic(), {old: old.evidence.generator_states() for old in due}
        with collector_paused():
            found = Recording(self._function, key, arguments, self._programs)
        if found.error is not None:
            found.run(arguments)
            raise found.error
        # With collectives, the same work here may need another plan for the sake of other ranks. Both are kept.
        if audited := next((old for old in due if found.vote is None or old.program is found.program), None):
            self._cache.remove(audited)
            reason = found.evidence.audit(audited.evidence, states[audited], audited.needs.always.broken())
            self._unexplained |= found.evidence.unexplained
            found.replays = found.evidence.interval
            for other in (found, *self._cache) if self._unexplained else ():
                other.replays = 0
        self._next_request = start + (time.monotonic() - start) / _AUDIT_SHARE
        self._cache.insert(0, found)
        for surplus in [other for other in self._cache if other.key == key][_FEW:] + self._cache[_MOST_RECORDINGS:][:1]:
            self._cache.remove(surplus)
        if self.recordings != self._programs.made:
            self.recordings = self._programs.made
            self._bound_memory()
        if reason:
            self._note(reason)
        return found

    def _bound_memory(self) -> None:
        """Drop the least recently used recordings, once they hold too much that the latest does not need."""
        counted: set[Any] = set()
        total = 0
        for place, found in enumerate(self._cache):
            program = found.program
            sizes: dict[Any, int] = {buffer: buffer.nbytes for buffer in (*found.reached, program.arena.buffer)}
            sizes[program] = program.size * _BYTES_PER_WORK
            total += sum(size for held, size in sizes.items() if held not in counted) if place else 0
            counted.update(sizes)
            if place >= _FEW and total > _MOST_BYTES:
                del self._cache[place:]

    def _difference(self, old: Any, new: Any, args: Any, kwargs: Any) -> Reason:
        try:
            listed = inspect.signature(getattr(self._function, "forward", self._function)).parameters.values()
            names = [one.name for one in listed if one.kind < one.VAR_POSITIONAL][: len(args)]
        except ValueError:
            names = []
        names += [*map(str, range(len(names), len(args))), *kwargs]
        what = "which arguments share memory" if old[1] != new[1] else "the device, no_grad, autocast or TF32"
        for name, before, now in itertools.zip_longest(names, old[0], new[0]):
            if before != now and not _holds_shape(now):
                return Reason(f"the argument `{name}` keeps changing", None, USE_A_TENSOR, _PATIENCE)
            if before != now:
                advice = "Pad it to a few fixed sizes, as data.LengthBatches does."
                return Reason(f"the argument `{name}` keeps changing its shape", None, advice, _PATIENCE_WITH_SHAPES)
        return Reason(f"{what} keeps changing", None, "Keep it fixed.", _PATIENCE)

    def _note(self, reason: Reason) -> None:
        """Warn once, at the user's line, if the same reason has come often enough."""
        self._reasons[reason.text] += 1
        if self._warned or self._reasons[reason.text] < reason.patience:
            return
        self._warned, frame = True, sys._getframe()
        while frame.f_back and origin(frame.f_globals.get("__name__")) is not Origin.USER:
            frame = frame.f_back
        file, line = reason.line or (frame.f_code.co_filename, frame.f_lineno)
        message = (
            f"md.compile keeps recording {self._name} again, because {reason.text} ({file}, line {line}). "
            f"Its Python now runs at every call, which gives the eager result but is slow. {reason.advice}"
        )
        warnings.warn_explicit(message, UserWarning, file, line)


def _holds_shape(token: Any) -> bool:
    """Whether an argument's part of the key describes a tensor."""
    return isinstance(token, tuple) and any(isinstance(part, Device) or _holds_shape(part) for part in token)


class _Methods:
    """An instance's compiled methods. A copy of the instance starts with none."""

    def __init__(self, owner: int | None = None) -> None:
        self.owner = owner
        self.bound: dict[compile, compile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()
