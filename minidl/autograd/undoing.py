"""Setting running statistics back when the step that wrote them has a bad label or overflows.

Their old values hang on the tape, at the operation that changed them. So a loss leads to its own and to no others, a
pass that is dropped takes them with it, and `no_grad` keeps none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from minidl.autograd.modes import modes
from minidl.autograd.tape import Edge, entries_behind
from minidl.backend.core import dtypes, recording, severed
from minidl.backend.core.array import Array
from minidl.backend.core.compute import describe, identity
from minidl.backend.core.device import launch
from minidl.backend.core.scalar import Scalar, Write
from minidl.backend.core.status import healthy
from minidl.backend.core.view import Buffer

Pair = tuple[Array, Array]  # A statistic, and its old values.


class Kept:
    """Copies of statistics that are about to be written. `hang` them on the result of the operation that does it."""

    def __init__(self, *statistics: Array) -> None:
        self.pairs: list[Pair] = []
        self.claimed = False
        self.judged = -1  # The version of the fault word by which they were last set back or left.
        if modes.taping and (statistics := tuple(one for one in statistics if one.size)):
            copies = [describe(identity, (one,)) for one in statistics]
            launch(copies[0][0], *(kernel for _, kernel, _ in copies))
            self.pairs = [(one, copy) for one, (_, _, copy) in zip(statistics, copies, strict=True)]

    def hang(self, edge: Edge | None, result: Array) -> None:
        """Leave them with the entry that `edge` leads to. With none, they wait for a loss to claim them."""
        if not self.pairs:
            return
        if edge is not None:
            edge[0].kept += (self,)
            waiting.add(self)
            self.claimed = True
        elif (loose := _loose.get(None)) is not None:
            loose.append(self)
        elif _journals and modes.autocast is not None and modes.autocast == dtypes.float16:
            severed.mark(result.buffer, self)  # Marks slow eager code, so they are used only where overflows are usual.


waiting: WeakSet[Kept] = WeakSet()  # Those that no backward pass has reached yet.
_journals: WeakSet[Journal] = WeakSet()
_loose: ContextVar[list[Kept]] = ContextVar("loose")


@contextmanager
def gathering() -> Iterator[list[Kept]]:
    """Collects what layers off the tape keep, for code that knows the loss to which they belong."""
    token = _loose.set([])
    try:
        yield _loose.get()
    finally:
        _loose.reset(token)


def behind(edges: Iterable[Edge | None]) -> list[Kept]:
    """What the passes that lead to `edges` have kept, the earliest first."""
    return [one for entry in entries_behind(edges) for one in entry.kept if one in waiting] if waiting else []


def _earliest(kept: Sequence[Kept], known: Sequence[Pair] = ()) -> list[Pair]:
    """The oldest values of each statistic that is not `known`."""
    pairs = {(pair[0].buffer, pair[0].offset): pair for one in reversed(kept) for pair in one.pairs}
    for statistic, _ in known:
        pairs.pop((statistic.buffer, statistic.offset), None)
    return list(pairs.values())


def _restore(old: Scalar, fault: Scalar, overflow: Scalar) -> Write:
    return Write(old, when=~healthy(fault, overflow))


def _restore_unless_healthy(pairs: Sequence[Pair]) -> None:
    for device in dict.fromkeys(old.buffer.device for _, old in pairs):
        own = (pair for pair in pairs if pair[1].buffer.device is device)
        launch(device, *(describe(_restore, (old, *device.status.gate), out=[one])[1] for one, old in own))


def undo_if_faulty(kept: Sequence[Kept]) -> None:
    """Have the device set the statistics back if a kernel has reported a fault. The host does not wait."""
    due = []
    for one in kept:
        status = one.pairs[0][0].buffer.device.status
        if status.may_have_fault() and one.judged != status.fault.buffer.version:
            one.judged = status.fault.buffer.version
            due.append(one)
    _restore_unless_healthy(_earliest(kept if due else ()))


def undo(kept: Sequence[Kept]) -> None:
    """Set the statistics back."""
    for statistic, old in _earliest(kept):
        statistic[...] = old
    waiting.difference_update(kept)


def forget(statistics: Iterable[Array]) -> None:
    """Never set these back: they were overwritten on purpose."""
    buffers = {one.buffer for one in statistics}
    for one in list(waiting):
        one.pairs = [pair for pair in one.pairs if pair[0].buffer not in buffers]
        if not one.pairs:
            waiting.discard(one)
    for journal in list(_journals):
        if any(statistic.buffer in buffers for statistic, _ in journal.pairs):
            journal.pairs = tuple(pair for pair in journal.pairs if pair[0].buffer not in buffers)


class Journal(recording.Watched):
    """The old statistics behind all losses of one update, in memory that outlasts a compiled call."""

    def __init__(self) -> None:
        self.pairs: tuple[Pair, ...] = ()
        self._spares: WeakKeyDictionary[Buffer, dict[Any, Array]] = WeakKeyDictionary()
        _journals.add(self)

    def add(self, edge: Edge | None, loss: Array) -> None:
        """Take over those behind a loss."""
        for kept in severed.take(loss.buffer, Kept):
            if not kept.claimed:
                kept.hang(edge, loss)
        if new := _earliest(behind([edge]), self.pairs):
            spares = [(statistic, self._spare_for(statistic)) for statistic, _ in new]
            copies = [describe(identity, (old,), out=[spare]) for (_, old), (_, spare) in zip(new, spares, strict=True)]
            for device in dict.fromkeys(device for device, *_ in copies):
                launch(device, *(kernel for own, kernel, _ in copies if own is device))
            self.pairs = (*self.pairs, *spares)

    def close(self) -> None:
        """End the update: if it overflowed or is faulty, set the statistics back."""
        _restore_unless_healthy(self.pairs)
        self.pairs = ()

    def _spare_for(self, statistic: Array) -> Array:
        spares, key = self._spares.setdefault(statistic.buffer, {}), (statistic.offset, statistic.shape)
        if key not in spares:
            with recording.paused():
                spares[key] = statistic.buffer.device.empty(statistic.shape, statistic.dtype)
        return spares[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Journal, ()
