"""Which work must wait for which, and how that changes when two pieces become one."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer
from minidl.compiler.trace import reads, writes

WORTH_A_BATCH = 2**20  # Bytes that must be saved to take a kernel out of a shared launch.
_WINDOW = 4096  # How far back `direct` looks for a dependency that others imply.
_SEARCHED = 48  # Items that a search for a path may find from each end. Past that, there is taken to be a path.


def dependencies(dispatches: Sequence[Sequence[Work]]) -> list[set[int]]:
    """For each dispatch, the earlier ones that write what it touches or read what it writes.

    A buffer's users come in turns. Those of one turn use it in the same way, and wait only for the turn before.
    """
    turns: dict[Any, tuple[Any, list[int], list[int]]] = {}
    result: list[set[int]] = []
    for place, works in enumerate(dispatches):
        result.append(set())
        for buffer, way in _ways(works).items():
            current_way, current, previous = turns.get(buffer) or (None, [], [])
            if way is None or way != current_way:
                current, previous = [], current
                turns[buffer] = way, current, previous
            current.append(place)
            result[place].update(previous)
    return result


def _ways(works: Sequence[Work]) -> dict[Any, Any]:
    """How each buffer is used: read, flagged, or written by a batch, whose parts lie apart. Any other way is None."""
    ways: dict[Any, Any] = {}
    for work in works:
        used: list[tuple[Any, Any]] = [(view.buffer, "read") for view in work.inputs]
        if isinstance(work, Launch):
            stores = work.kernel.stores
            used += [(work.arguments[store.slot].buffer, "flag" if store.flag else work.batch) for store in stores]
        else:
            used += [(buffer, None) for buffer in (*writes(work), *([] if work.pure else ["the outside world"]))]
        for buffer, way in used:
            ways[buffer] = way if ways.get(buffer, way) == way else None
    return ways


def direct(after: Sequence[set[int]]) -> list[list[int]]:
    """The same order without the dependencies that others imply."""
    ancestors: list[int] = []  # Bit k stands for the dispatch k places earlier.
    result, window = [], (1 << _WINDOW) - 1
    for place, earlier in enumerate(after):
        needed, covered = [], 0
        for one in sorted(earlier, reverse=True):
            if not covered >> (place - one) & 1:
                needed.append(one)
                covered |= (ancestors[one] | 1) << min(place - one, _WINDOW) & window
        ancestors.append(covered)
        result.append(needed)
    return result


def _groups(items: Sequence[Work]) -> dict[int, list[int]]:
    """The places of each item alone, or of neighbouring small kernels of one batch that are still independent."""
    groups: dict[int, list[int]] = {}
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    leader, open_batch = 0, None
    for place, item in enumerate(items):
        batch = None
        if isinstance(item, Launch) and item.batch is not None:
            small = all(item.kernel.bytes_of(slot) < WORTH_A_BATCH for slot in range(len(item.arguments)))
            batch = item.batch if small else None
        if batch is None or batch != open_batch or written.intersection(reads(item)) or read.intersection(writes(item)):
            leader, open_batch, read, written = place, batch, set(), set()
        read.update(reads(item))
        written.update(writes(item))
        groups.setdefault(leader, []).append(place)
    return groups


class Order:
    """A dependency graph in which two nodes can be joined. A node is one of `groups`, and goes by its first place.

    No edge leads to a lower rank, so a path between two nodes stays between their ranks.
    """

    def __init__(self, items: Sequence[Work]) -> None:
        self.groups = _groups(items)
        leaders = list(self.groups)
        found = dependencies([[items[place] for place in group] for group in self.groups.values()])
        self.before = {leader: {leaders[one] for one in earlier} for leader, earlier in zip(leaders, found)}
        self._after: dict[int, set[int]] = {leader: set() for leader in leaders}
        self._rank = dict(zip(leaders, leaders))
        for leader, earlier in self.before.items():
            for one in earlier:
                self._after[one].add(leader)

    def precedes(self, first: int, second: int) -> bool:
        """Whether `second` waits directly for `first`."""
        return first in self.before[second]

    def can_join(self, first: int, second: int) -> bool:
        """Whether the two items stand alone, and no third must come between them."""
        alone = all(len(self.groups.get(place, ())) == 1 for place in (first, second))
        return alone and self._meeting(first, second) is not None

    def join_independent(self, kept: int, gone: int) -> bool:
        """Join two nodes unless one must wait for the other. Returns whether that was done."""
        return not self.precedes(kept, gone) and not self.precedes(gone, kept) and self.join(kept, gone)

    def join(self, kept: int, gone: int) -> bool:
        """Make `gone` a part of `kept`, unless a third node must come between them. Returns whether that was done."""
        meeting = self._meeting(kept, gone)
        if meeting is None:
            return False
        self._rank.update(meeting)
        del self.groups[gone]
        for links, opposite in ((self.before, self._after), (self._after, self.before)):
            for neighbour in links.pop(gone):
                opposite[neighbour].discard(gone)
                if neighbour != kept:
                    links[kept].add(neighbour)
                    opposite[neighbour].add(kept)
        return True

    def _meeting(self, first: int, second: int) -> dict[int, int] | None:
        """The new ranks that bring two nodes level, or None if there may be a longer path between them."""
        rank = self._rank
        if rank[first] == rank[second]:
            return None if self._moved(second, first) is None else self._moved(first, second)
        return self._moved(first, second) if rank[first] < rank[second] else self._moved(second, first)

    def _moved(self, low: int, high: int) -> dict[int, int] | None:
        """Search from both ends by turns. The end that runs out first moves, with all that it has reached."""
        rank, least, most = self._rank, self._rank[low], self._rank[high]
        later, earlier = [low], [high]
        forwards = _search(self._after, later, high, lambda node: rank[node] <= most)
        backwards = _search(self.before, earlier, low, lambda node: rank[node] >= least)
        while min(len(later), len(earlier)) <= _SEARCHED:
            for search, reached, level in ((forwards, later, most), (backwards, earlier, least)):
                arrived = next(search, None)
                if arrived is None:
                    return dict.fromkeys(reached, level)
                if arrived:
                    return None
        return None

    def nodes(self) -> Iterator[int]:
        """The nodes, in an order that is valid and otherwise as it was."""
        waiting = {node: len(earlier) for node, earlier in self.before.items()}
        ready = sorted(node for node, count in waiting.items() if not count)
        while ready:
            yield (node := heapq.heappop(ready))
            for later in self._after[node]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, later)

    def __iter__(self) -> Iterator[int]:
        """The places that remain, in the order of their nodes."""
        return (place for node in self.nodes() for place in self.groups[node])


def _search(links: dict[int, set[int]], reached: list[int], goal: int, within: Callable[[int], bool]) -> Iterator[bool]:
    """Add to `reached` all that its first node leads to. At each edge, say whether a third node leads to `goal`."""
    seen = {goal}
    for node in reached:
        for neighbour in links[node]:
            if neighbour not in seen and within(neighbour):
                seen.add(neighbour)
                reached.append(neighbour)
            yield neighbour == goal and node != reached[0]
