"""The record of operations, and the walk backwards over it."""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

from minidl.autograd.modes import setting
from minidl.backend.core import recording
from minidl.backend.core.view import View

# Where a gradient goes: (entry, number of its result), or (leaf, None).
Edge: TypeAlias = tuple[Any, int | None]

_clock = itertools.count()


class Entry:
    """One application on the tape: where its inputs' gradients go, and its results' dtypes."""

    __slots__ = ("__weakref__", "dtypes", "hooks", "inputs", "kept", "name", "recorded", "saved", "time", "twice")
    dtypes: list[Any]

    def __init__(self, name: str, inputs: list[Edge | None], twice: bool) -> None:
        self.name, self.inputs, self.twice = name, inputs, twice
        self.saved: Any = []  # The buffers that its gradients read, with their versions; None once they are freed.
        self.kept: tuple[Any, ...] = ()  # The old values of the running statistics that it wrote.
        self.hooks: tuple[tuple[int, Callable[[Any], Any]], ...] = ()  # Each maps the gradient of one result.
        self.time, self.recorded = next(_clock), recording.current.recorder is not None

    def gradients(self, grads: list[Any], needed: tuple[bool, ...]) -> Sequence[Any]:
        """The gradients of the inputs, at least of those that are `needed`, from those of the results."""
        raise NotImplementedError

    def free(self) -> None:
        """Let go of all that the gradients read."""

    def watch(self, view: View) -> None:
        """Refuse the gradients if `view` is changed before they are taken."""
        self.saved.append((view.buffer, view.buffer.version))

    def check(self, create_graph: bool) -> None:
        """Raise unless the gradients can still be taken."""
        if self.saved is None:
            raise RuntimeError(
                f"backward reached {self.name} a second time, after its saved tensors were freed. "
                "Pass retain_graph=True the first time, or detach() what is carried from one step to the next."
            )
        for buffer, version in self.saved:
            if buffer.version != version:
                raise RuntimeError(
                    f"A tensor that the gradient of {self.name} needs was changed in place after it was used. "
                    "Call backward before the change, or change a clone()."
                )
        if create_graph and not self.twice:
            raise NotImplementedError(f"{self.name} has no second derivative, so create_graph=True cannot pass it.")
        if not self.recorded:
            recording.refuse(
                f"Taking the gradient of {self.name}, which ran outside the compiled function,",
                "Move it inside, or detach() its result.",
            )


class Deferred:
    """A gradient that is not worked out until all that is added to it has arrived."""

    def dense(self) -> Any:
        """The gradient."""
        raise NotImplementedError


def backward(
    start: Edge,
    gradient: Any,
    add: Callable[[Any, Any, Any], Any],
    wanted: Collection[Edge] | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
    since: int = -1,
) -> dict[Edge, Any]:
    """The gradients at the `wanted` edges, by default at every leaf. `add(a, b, dtype)` sums two gradients.

    The results of entries from before the time `since` count as leaves.
    """
    useful = None if wanted is None else _leading_to(start, wanted)
    arrived: dict[Edge, Any] = {}
    waiting: dict[int, Entry] = {}
    latest: list[int] = []  # A heap. An entry's users are all later than it, so they have gone before it.

    def send(edge: Edge, value: Any) -> None:
        target, number = edge
        if edge in arrived:
            value = add(arrived[edge], value, target.dtype if number is None else target.dtypes[number])
        arrived[edge] = value
        if number is not None and target.time > since and target.time not in waiting:
            waiting[target.time] = target
            heapq.heappush(latest, -target.time)

    send(start, gradient)
    with setting(taping=create_graph, autocast=None):
        while latest:
            entry = waiting.pop(-heapq.heappop(latest))
            for number, hook in entry.hooks:
                if (entry, number) in arrived:
                    arrived[entry, number] = hook(arrived[entry, number])
            if useful is not None and entry not in useful:
                continue
            gradients, needed = [], []
            for number in range(len(entry.dtypes)):
                result = (entry, number)
                value = arrived.pop(result, None)
                gradients.append(value := value.dense() if isinstance(value, Deferred) else value)
                if wanted and result in wanted and value is not None:
                    arrived[result] = value
            for edge in entry.inputs:
                needed.append(edge is not None and (useful is None or edge[0] in useful or edge in (wanted or ())))
            entry.check(create_graph)
            for edge, need, value in zip(entry.inputs, needed, entry.gradients(gradients, tuple(needed))):
                if edge is not None and need and value is not None:
                    send(edge, value)
            if entry.saved and not retain_graph:
                entry.saved = None
                entry.free()
        return {edge: value.dense() if isinstance(value, Deferred) else value for edge, value in arrived.items()}


def now() -> int:
    """A time that lies between those of the entries so far and those to come."""
    return next(_clock)


def sources(edges: Iterable[Edge | None], since: int) -> list[Edge]:
    """The leaves, and the results from before the time `since`, that the gradients at `edges` reach first."""
    inputs = (edge for entry in entries_behind(edges, since) for edge in entry.inputs if edge is not None)
    return list(dict.fromkeys(edge for edge in inputs if edge[1] is None or edge[0].time < since))


def entries_behind(edges: Iterable[Edge | None], since: int = -1) -> list[Entry]:
    """All the entries after the time `since` that lead to `edges`, the earliest first."""
    seen: set[Entry] = set()
    found = list(edges)
    for edge in found:
        if edge is not None and edge[1] is not None and (target := edge[0]).time > since and target not in seen:
            seen.add(target)
            found += target.inputs
    return sorted(seen, key=operator.attrgetter("time"))


def _leading_to(start: Edge, wanted: Collection[Edge]) -> set[Entry]:
    """The entries between `start` and any of `wanted`."""
    useful: set[Entry] = set()
    for entry in entries_behind([start]):
        if any(edge is not None and (edge in wanted or edge[0] in useful) for edge in entry.inputs):
            useful.add(entry)
    return useful
