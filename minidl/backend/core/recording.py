"""The hooks through which lower layers report to `md.compile` while it records."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from minidl.backend.core.call import Work
from minidl.backend.core.dtypes import DType
from minidl.backend.core.view import Buffer, View

MISSING: Any = object()


class Ballot(Protocol):
    """Asks the other processes about one recording. All ask at the same point, and get the same answer."""

    def __call__(self) -> bool:
        """Whether all will replay it. It is asked last, and binds."""

    def common(self, offers: list[int]) -> set[int]:
        """The numbers that all offer."""


class Recorder(Protocol):
    """What the lower layers may tell a recording."""

    draws: int  # How many random draws it has recorded.
    vote: Ballot | None
    constants: dict[Buffer, bytes]  # The buffers that were filled from the host for it, and with what.

    def add(self, device: Any, works: Sequence[Work]) -> None:
        """Take work in place of running it."""

    def knows(self, buffer: Buffer) -> bool:
        """Whether the host may read this buffer's values now."""

    def read(self, owner: object, name: str) -> None:
        """The recording depends on this attribute, unless it wrote the attribute first."""

    def write(self, owner: object, name: str) -> None:
        """This attribute is about to be set; each replay must leave it as the recording does."""

    def guard(self, what: str, getter: Callable[[], Any]) -> None:
        """The recording holds only while `getter` returns what it does now."""

    def late(self, device: Any, key: Any, getter: Callable[[], float]) -> View:
        """A weak 0-d array that is set to `getter()` before each replay. Equal keys share one."""

    def needs_copy(self, buffer: Buffer, dtype: DType) -> bool:
        """Have a 16-bit copy refreshed before each replay. False if the recording already wrote the buffer."""


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()


class Changes:
    """Counts writes to watched attributes, so that a replay can skip its guards when there were none."""

    count = 0


@contextmanager
def using(recorder: Recorder | None) -> Iterator[None]:
    """Send this thread's work to `recorder`."""
    previous, current.recorder = current.recorder, recorder
    try:
        yield
    finally:
        current.recorder = previous


def paused() -> Any:
    """A context in which work runs at once, even in a recording: for creating lasting state."""
    return using(None)


def refuse(action: str, fix: str) -> None:
    """Raise if a recording is in progress, because `action` could not be replayed."""
    if current.recorder is not None:
        raise RuntimeError(f"{action} cannot be replayed, so it is not allowed inside md.compile. {fix}")


def guard(what: str, getter: Callable[[], Any]) -> Any:
    """`getter()`, a plain value on which the recorded work depends. It is checked before every replay.

    A method of a `Watched` object is asked again only after some watched attribute has changed.
    """
    if current.recorder is not None:
        current.recorder.guard(what, getter)
    return getter()


def late(device: Any, key: Any, getter: Callable[[], float]) -> Any:
    """An operand for the number `getter()`, which a replay asks for again: a change needs no new recording."""
    return getter() if current.recorder is None else current.recorder.late(device, key, getter)


def read(owner: object, name: str) -> Any:
    """Read an attribute as a guard of the recording in progress, if any."""
    if current.recorder is not None:
        current.recorder.read(owner, name)
    return getattr(owner, name)


def write(owner: object, name: str, value: Any) -> None:
    """Set an attribute (delete it, if `value` is MISSING) as an effect of the recording in progress, if any."""
    if current.recorder is not None:
        current.recorder.write(owner, name)
    Changes.count += 1
    if value is MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


class Watched:
    """An object whose attributes a recording follows: a read before any write is a guard, a write an effect.

    Code that walks `vars(self)` reads "__dict__", which guards all of them. Reads cost nothing outside a recording.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
        else:
            write(self, name, value)

    def __delattr__(self, name: str) -> None:
        write(self, name, MISSING)
