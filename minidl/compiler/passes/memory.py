"""Places a step's temporaries in one arena, where those that are never alive together share bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.backend.core import nodes
from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Access, Launch, footprint
from minidl.backend.core.view import Buffer
from minidl.compiler.trace import Trace, reads, writes

_ALIGNMENT = 256
_SLACK_DISPATCHES, _SLACK_BYTES = 8, 2**24
_LONG_ROW = 2**17


class Arena(NamedTuple):
    """Its size, where each buffer starts, and for each dispatch the earlier ones whose memory it takes over."""

    nbytes: int
    starts: dict[Buffer, int]
    after: list[set[int]]


class _Tenant(NamedTuple):
    """Buffers that hold one block in turn, each overwriting the last in place, and the dispatches that use them."""

    buffers: list[Buffer]
    users: list[int]


def plan_memory(trace: Trace, dispatches: Sequence[Sequence[Work]], scratch: Sequence[Buffer]) -> Arena:
    """Plan every buffer that has no memory and is not indirect."""
    users: dict[Buffer, list[int]] = {}
    for place, dispatch in enumerate(dispatches):
        for buffer in dict.fromkeys([*(b for item in dispatch for b in (*reads(item), *writes(item))), scratch[place]]):
            if trace.is_planned(buffer):
                users.setdefault(buffer, []).append(place)
    for buffer in trace.kept:
        users.setdefault(buffer, []).append(len(dispatches))
    # On a GPU, a second pass over very long rows takes a tenth longer in place. So that must save memory.
    rereading = {place for place, (item, *_) in enumerate(dispatches) if _rereads_long_rows(item)}
    tight = _arena(_tenants(dispatches, users, set()), users, len(dispatches))
    apart = _arena(_tenants(dispatches, users, rereading), users, len(dispatches)) if rereading else tight
    return apart if apart.nbytes <= tight.nbytes + _SLACK_BYTES else tight


def _rereads_long_rows(item: Work) -> bool:
    return isinstance(item, Launch) and item.kernel.inner_size >= _LONG_ROW and len(item.kernel.passes.reductions) > 1


def _arena(tenants: list[_Tenant], users: dict[Buffer, list[int]], count: int) -> Arena:
    sizes = np.array([-(-one.buffers[0].nbytes // _ALIGNMENT) * _ALIGNMENT for one in tenants], np.int64)
    births, deaths = (np.array([one.users[end] for one in tenants], np.int64) for end in (0, -1))
    starts = _pack(sizes, births, deaths)
    # Taking over memory makes a dispatch wait for its last users. Where it costs little, let them run alongside.
    relaxed = _pack(sizes, births, deaths + _SLACK_DISPATCHES)
    tight = (starts + sizes).max(initial=0)
    if (relaxed + sizes).max(initial=0) <= tight + max(_SLACK_BYTES, tight // 16):
        starts = relaxed
    after: list[set[int]] = [set() for _ in range(count + 1)]
    for start, size, birth in zip(starts, sizes, births, strict=True):
        for earlier in np.flatnonzero((deaths < birth) & (starts < start + size) & (start < starts + sizes)):
            after[birth].update(tenants[earlier].users)
    for tenant in tenants:
        for source, successor in zip(tenant.buffers, tenant.buffers[1:]):
            after[users[successor][0]].update(users[source][:-1])
    placed = {buffer: int(start) for tenant, start in zip(tenants, starts, strict=True) for buffer in tenant.buffers}
    return Arena(int((starts + sizes).max(initial=0)), placed, after[:-1])


def _tenants(dispatches: Sequence[Sequence[Work]], users: dict[Buffer, list[int]], apart: set[int]) -> list[_Tenant]:
    homes: dict[Buffer, _Tenant] = {}
    tenants = []
    for buffer, places in users.items():
        dispatch = dispatches[places[0]] if places[0] < len(dispatches) else ()
        sources = _overwritable(dispatch[0], buffer) if len(dispatch) == 1 and places[0] not in apart else []
        dying = [
            one for one in sources if one in homes and users[one][-1] == places[0] and homes[one].buffers[-1] is one
        ]
        # Other readers of the source would have to finish first, which only a large saving is worth.
        dying = [one for one in dying if len(users[one]) == 2] or [one for one in dying if one.nbytes > _SLACK_BYTES]
        if not dying:
            tenants.append(_Tenant([], []))
        home = homes[buffer] = homes[dying[0]] if dying else tenants[-1]
        home.buffers.append(buffer)
        home.users.extend(places)
    return tenants


def _overwritable(item: Work, buffer: Buffer) -> list[Buffer]:
    """The inputs that a kernel may overwrite with `buffer`: each element is last read where its own place is stored."""
    if not isinstance(item, Launch) or buffer not in writes(item):
        return []
    kernel = item.kernel
    store, *others = (store for store in kernel.stores if item.accesses[store.slot].buffer is buffer)
    if store.indices or store.flag or footprint(kernel.shape, kernel.slots[store.slot].strides) != kernel.size:
        return []

    def walk(access: Access) -> tuple[object, ...]:
        return access.offset, access.slot.strides, access.slot.table, access.slot.dtype.itemsize

    loaded = (item.accesses[load.detail].buffer for load in nodes.loads([store.value]) if not others)
    barred = {*writes(item), *(one.buffer for one in item.accesses if walk(one) != walk(item.accesses[store.slot]))}
    return [source for source in loaded if source and source.nbytes == buffer.nbytes and source not in barred]


def _pack(sizes: np.ndarray, births: np.ndarray, deaths: np.ndarray) -> np.ndarray:
    """Largest first. Among equals, either the earliest or the latest first may leave the fewer gaps."""
    tries = [_first_fit(np.lexsort((ties, -sizes)), sizes, births, deaths) for ties in (births, -births)]
    return min(tries, key=lambda starts: (starts + sizes).max(initial=0))


def _first_fit(order: np.ndarray, sizes: np.ndarray, births: np.ndarray, deaths: np.ndarray) -> np.ndarray:
    """Each in turn at the lowest start that is free for its whole life."""
    starts = np.full(len(sizes), -1, np.int64)
    for number in order:
        rivals = np.flatnonzero((starts >= 0) & (births <= deaths[number]) & (births[number] <= deaths))
        rivals = rivals[np.argsort(starts[rivals], kind="stable")]
        free = np.maximum.accumulate(np.append(0, starts[rivals] + sizes[rivals]))
        fits = np.append(free[:-1] + sizes[number] <= starts[rivals], True)
        starts[number] = free[fits.argmax()]
    return starts
