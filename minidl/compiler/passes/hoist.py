"""Moves collectives up to where their inputs are ready, so that gradients travel while the backward pass goes on."""

from minidl.backend.calls import Collective
from minidl.backend.core.kernel import Launch
from minidl.compiler.ordering import dependencies
from minidl.compiler.trace import Trace, reads, writes


def hoist_collectives(trace: Trace) -> None:
    """Left at the end, a bucket would take over memory from the whole backward pass, and so wait for all of it."""
    items = trace.items
    wanted = {buffer for item in items if isinstance(item, Collective) for buffer in reads(item)}
    if not wanted:
        return
    times: list[int] = []
    for place, (item, earlier) in enumerate(zip(items, dependencies([[item] for item in items]), strict=True)):
        feeds = isinstance(item, Launch) and (item.kernel.size == 1 or not wanted.isdisjoint(writes(item)))
        times.append(
            max((times[one] for one in earlier), default=0) if feeds or isinstance(item, Collective) else place
        )
    trace.items = [items[place] for place in sorted(range(len(items)), key=times.__getitem__)]
