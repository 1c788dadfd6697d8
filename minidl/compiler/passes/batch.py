"""Groups the trace into steps, in each of which independent kernels share one launch."""

from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.compiler.ordering import Order
from minidl.compiler.trace import Trace

_SMALL = 2**18  # Elements that take less time than a launch.


def into_steps(trace: Trace) -> list[list[Work]]:
    """One step for each call, lone kernel or batch, in a valid order.

    Kernels that were launched together stay together, and so do the small ones that can run before any other work.
    """
    order = Order(trace.items)
    steps = {node: [trace.items[place] for place in group] for node, group in order.groups.items()}
    leaders: dict[Any, int] = {}
    for node, company in _companies(order, steps).items():
        if company in leaders and order.join_independent(leaders[company], node):
            steps[leaders[company]] += steps.pop(node)
        else:
            leaders[company] = node
    return [steps[node] for node in order.nodes()]


def _companies(order: Order, steps: dict[int, list[Work]]) -> dict[int, Any]:
    """The batch of each node of kernels; or if it waits only for small kernels, the longest chain before it."""
    rounds: dict[int, int] = {}
    companies: dict[int, Any] = {}
    for node, works in steps.items():
        if not isinstance(first := works[0], Launch):
            continue
        small = all(work.kernel.size <= _SMALL for work in works if isinstance(work, Launch))
        if small and all(map(rounds.__contains__, order.before[node])):
            rounds[node] = max((rounds[one] + 1 for one in order.before[node]), default=0)
            companies[node] = "round", rounds[node]
        elif first.batch is not None:
            companies[node] = first.batch
    return companies
