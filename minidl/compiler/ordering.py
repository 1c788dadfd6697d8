"""Which work must wait for which, and how that changes when two pieces become one."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.compiler.trace import reads, writes


def dependencies(steps: Sequence[Sequence[Work]]) -> list[set[int]]:
    """For each step, the earlier ones that write what it touches or read what it writes. Flags commute."""
    writer: dict[Any, list[int]] = defaultdict(list)
    flaggers: dict[Any, list[int]] = defaultdict(list)
    readers: dict[Any, list[int]] = defaultdict(list)
    result = []
    for place, step in enumerate(steps):
        after: set[int] = set()
        for item in step:
            written: list[Any] = writes(item)
            flagged = []
            if isinstance(item, Launch):
                flagged = [item.arguments[store.slot].buffer for store in item.kernel.stores if store.flag]
            elif not item.pure:
                written.append("the outside world")
            for buffer in reads(item):
                after.update(writer[buffer], flaggers[buffer])
                readers[buffer].append(place)
            for buffer in written:
                after.update(writer[buffer], readers[buffer])
                if buffer in flagged:
                    flaggers[buffer].append(place)
                else:
                    after.update(flaggers.pop(buffer, ()), readers.pop(buffer, ()))
                    writer[buffer] = [place]
        result.append(after - {place})
    return result


def direct(after: Sequence[set[int]]) -> list[list[int]]:
    """The same order with no dependency that others imply."""
    ancestors: list[int] = []
    result = []
    for earlier in after:
        needed, covered = [], 0
        for place in sorted(earlier, reverse=True):
            if not covered >> place & 1:
                needed.append(place)
                covered |= ancestors[place] | 1 << place
        ancestors.append(covered)
        result.append(needed)
    return result


class Order:
    """A dependency graph over the places of items, in which two can be joined. Sets of ancestors are bit masks."""

    def __init__(self, items: Sequence[Work]) -> None:
        self._before = dict(enumerate(dependencies([[item] for item in items])))
        self._after: dict[int, set[int]] = {place: set() for place in self._before}
        self._ancestors: dict[int, int] = {}
        for place, earlier in self._before.items():
            self._ancestors[place] = 0
            for one in earlier:
                self._after[one].add(place)
                self._ancestors[place] |= self._ancestors[one] | 1 << one

    def precedes(self, first: int, second: int) -> bool:
        """Whether `second` must wait for `first`."""
        return bool(self._ancestors[second] >> first & 1)

    def can_join(self, first: int, second: int) -> bool:
        """Whether no third item must come between the two."""
        return not any(
            self.precedes(one, between)
            for one, other in ((first, second), (second, first))
            for between in self._before[other]
        )

    def join(self, kept: int, gone: int) -> None:
        """Make `gone` a part of `kept`."""
        for links, opposite in ((self._before, self._after), (self._after, self._before)):
            for neighbour in links.pop(gone):
                opposite.get(neighbour, set()).discard(gone)
                if neighbour != kept:
                    links[kept].add(neighbour)
                    opposite[neighbour].add(kept)
            links[kept].discard(gone)
        pair = 1 << kept | 1 << gone
        self._ancestors[kept] = (self._ancestors[kept] | self._ancestors.pop(gone)) & ~pair
        joint, waiting = self._ancestors[kept] | 1 << kept, list(self._after[kept])
        while waiting:
            place = waiting.pop()
            if joint & ~self._ancestors[place]:  # Otherwise all that comes after it has these ancestors too.
                self._ancestors[place] |= joint
                waiting += self._after[place]

    def __iter__(self) -> Iterator[int]:
        """The remaining places, in an order that is valid and otherwise as it was."""
        waiting = {place: len(earlier) for place, earlier in self._before.items()}
        ready = sorted(place for place, count in waiting.items() if not count)
        while ready:
            yield (place := heapq.heappop(ready))
            for later in self._after[place]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, later)
