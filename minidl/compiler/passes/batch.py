"""Groups the trace into dispatches, in each of which independent kernels share one launch."""

from collections import Counter
from typing import Any

from minidl.backend.calls import Argsort, Collective
from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.compiler.ordering import Order
from minidl.compiler.trace import Trace, reads, writes

_SMALL = 2**18  # Elements that take less time than a launch.
_MODEST = 2**20  # Elements beside which a launch still counts.
_FEWEST_ALIKE = 4  # Fewer run side by side just as well, and keep their sizes as constants.


def into_dispatches(trace: Trace) -> list[list[Work]]:
    """One dispatch for each call, lone kernel or batch, in a valid order. What waits only for small work goes first."""
    order = Order(trace.items)
    dispatches = {node: [trace.items[place] for place in group] for node, group in order.groups.items()}
    companies, opening = _companies(order, dispatches)
    leaders: dict[Any, int] = {}
    for node, company in companies.items():
        if company in leaders and order.join_independent(leaders[company], node):
            dispatches[leaders[company]] += dispatches.pop(node)
        else:
            leaders[company] = node
    return [dispatches[node] for node in sorted(order.nodes(), key=lambda node: node not in opening)]


def _companies(order: Order, dispatches: dict[int, list[Work]]) -> tuple[dict[int, Any], set[int]]:
    """Which kernels belong together, and the small work that waits for nothing but its like.

    Those equally deep in the graph are independent. They join if they are such small work, or several of a kind.
    Kernels that were launched together stay together.
    """
    depths: dict[int, int] = {}
    companies: dict[int, Any] = {}
    opening: set[int] = set()
    sent = {buffer for work, *_ in dispatches.values() if isinstance(work, Collective) for buffer in reads(work)}
    for node, works in dispatches.items():
        depths[node] = depth = max((depths[one] + 1 for one in order.before[node]), default=0)
        first, early = works[0], order.before[node] <= opening
        if isinstance(first, Argsort) and early and first.outputs[0].buffer.nbytes <= 8 * _SMALL:
            opening.add(node)
        if not isinstance(first, Launch):
            continue
        size = max(work.kernel.size for work in works if isinstance(work, Launch))
        if size <= _SMALL and early:
            opening.add(node)
            companies[node] = depth, "opening"
        elif first.batch is not None:
            companies[node] = first.batch, "batch"
        elif size <= _MODEST and sent.isdisjoint(writes(first)):  # One bucket must not wait for the next.
            companies[node] = depth, first.kernel.names
    counts = Counter(companies.values())
    joining = {node: one for node, one in companies.items() if type(one[1]) is str or counts[one] >= _FEWEST_ALIKE}
    return joining, opening
