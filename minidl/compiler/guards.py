"""Checks that the Python values on which a recording depends are still what they were."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minidl.compiler.watcher import Line

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, frozenset)
_UNREAD = object()
_END = (object(),)  # Follows each container's items, so that a new length shows as a new item.


def same(first: Any, second: Any) -> bool:
    """Equal if plain, else identical; tuples element by element."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and (all(map(operator.is_, first, second)) or all(map(same, first, second)))
    if isinstance(first, float | np.floating):  # Zeros of two signs are equal, and NaNs are not.
        return repr(first) == repr(second)
    return isinstance(first, (*PLAIN, types.MethodType)) and bool(first == second)


class Identity:
    """Keys an object by which one it is, and keeps it alive meanwhile."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and same(other.value, self.value)


def key_of(value: Any) -> Any:
    """A key that equals another value's if `same` holds for the two."""
    return (type(value), value) if isinstance(value, PLAIN) else Identity(value)


class Guard:
    """Holds while `getter` returns the same value. Messages call it `what`, and point to the `line` that reads it."""

    __slots__ = ("getter", "line", "value", "views", "what")

    def __init__(self, what: str, getter: Callable[[], Any], value: Any = _UNREAD, line: Line | None = None) -> None:
        self.what, self.getter, self.line = what, getter, line
        self.value = getter() if value is _UNREAD else value
        self.views: Sequence[Iterable[Any]] = ()

    @classmethod
    def of_items(cls, what: str, views: Sequence[Iterable[Any]], line: Line | None) -> Guard:
        """A guard for the items of containers, or of a dict's live views."""
        guard = cls(what, lambda: tuple(itertools.chain(*views)), line=line)
        guard.views = views
        return guard


class Guards:
    """Guards that are checked together. Those whose values are still the very same objects take one loop in C."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._getters: list[Callable[[], Any]] = []
        self._views: list[Iterable[Any]] = [_END]
        self._expected: list[Any] = [_UNREAD]  # So the first check is a full one, and sorts the guards.
        self._others: list[Guard] = []

    def broken(self) -> Guard | None:
        """A guard that does not hold, or None."""
        now = itertools.chain(map(operator.call, self._getters), *self._views)
        identical = all(map(operator.is_, now, self._expected))
        for guard in self._others if identical else self._all:
            if not same(guard.getter(), guard.value):
                if not identical and guard is not self._all[0]:  # It is the likeliest to fail next time too.
                    self._all.remove(guard)
                    self._all.insert(0, guard)
                return guard
        if not identical:
            self._sort()
        return None

    def _sort(self) -> None:
        """Expect the recorded values, and not the present ones: another thread may just have changed those."""
        self._getters, self._views, self._others = [], [], []
        values, items = [], []
        for guard in self._all:
            now = guard.getter()
            if guard.views and all(map(operator.is_, now, guard.value)):
                self._views += [*guard.views, _END]
                items += [*guard.value, *_END]
            elif now is guard.value:
                self._getters.append(guard.getter)
                values.append(now)
            else:
                self._others.append(guard)
        self._expected = values + items
