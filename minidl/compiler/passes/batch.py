"""Groups the trace into steps, in each of which independent kernels share one launch."""

from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.compiler.ordering import Order, dependencies
from minidl.compiler.trace import Trace

_SMALL = 2**18  # Elements that take less time than a launch.


def into_steps(trace: Trace) -> list[list[Work]]:
    """One step for each call, lone kernel or batch, in a valid order.

    Kernels that were launched together stay together, and so do the small ones that can run before any other work.
    """
    order, rounds = Order(trace.items), _opening_rounds(trace.items)
    steps = {place: [item] for place, item in enumerate(trace.items)}
    leaders: dict[Any, int] = {}
    for place, item in enumerate(trace.items):
        if isinstance(item, Launch) and (place in rounds or item.batch is not None):
            leader = leaders.setdefault(("round", rounds[place]) if place in rounds else item.batch, place)
            if leader != place and not order.precedes(leader, place) and not order.precedes(place, leader):
                order.join(leader, place)
                steps[leader] += steps.pop(place)
    return [steps[place] for place in order]


def _opening_rounds(items: list[Work]) -> dict[int, int]:
    """For each small kernel that waits for nothing but its like, the length of the longest chain before it."""
    rounds: dict[int, int] = {}
    for place, (item, earlier) in enumerate(zip(items, dependencies([[item] for item in items]), strict=True)):
        if isinstance(item, Launch) and item.kernel.size <= _SMALL and earlier <= rounds.keys():
            rounds[place] = max((rounds[one] + 1 for one in earlier), default=0)
    return rounds
