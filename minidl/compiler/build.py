"""From a trace to something that a device replays, and the text that describes it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minidl.backend import cache
from minidl.backend.core.call import Work
from minidl.backend.core.device import Device, Plan
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer
from minidl.compiler import ordering
from minidl.compiler.fingerprint import dumps, fingerprint, loads
from minidl.compiler.passes import optimise
from minidl.compiler.passes.batch import into_dispatches
from minidl.compiler.passes.memory import plan_memory
from minidl.compiler.trace import Trace


class Built(NamedTuple):
    """A plan that is ready to load, a line of text for each dispatch, and where its temporaries start in `nbytes`."""

    plan: Plan
    prepared: Any
    lines: list[str]
    starts: dict[Buffer, int]
    nbytes: int


def build(
    device: Device, trace: Trace, movable: list[Buffer], late: list[Buffer], allocate: Callable[[int], Buffer]
) -> Built:
    """Optimise, compile and plan. `allocate` gives an arena of at least so many bytes."""
    dispatches = _optimised(device, trace)
    prepared, needs = device.prepare(dispatches, [*movable, *late])
    scratch = [Buffer(device, nbytes) for nbytes in needs]
    planned = plan_memory(trace, dispatches, scratch)
    after = [data | memory for data, memory in zip(ordering.dependencies(dispatches), planned.after, strict=True)]
    arena = allocate(planned.nbytes)
    for buffer, start in planned.starts.items():
        device.carve(arena, start, buffer)
    plan = Plan(dispatches, ordering.direct(after), scratch, movable, late)
    return Built(plan, prepared, [_describe(dispatch) for dispatch in dispatches], planned.starts, planned.nbytes)


def _optimised(device: Device, trace: Trace) -> list[list[Work]]:
    """What the passes make of a trace: from the disk, if any process has met the same one before."""
    found = fingerprint(trace.items)
    buffers = [one for one in found.objects if isinstance(one, Buffer)]
    roles = [(one.memory is None, one in trace.indirect, one in trace.kept, one.address % 16) for one in buffers]
    batches = [item.batch for item in trace.items if isinstance(item, Launch)]
    name = cache.entry_name("plan", cache.source_digest(), device.kind, found.digest, found.numbers, roles, batches)
    if stored := cache.read(name):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, ImportError):
            return [list(dispatch) for dispatch in loads(stored, found.objects, device)]
    optimise(trace)
    dispatches = into_dispatches(trace)
    if text := dumps(dispatches, found.objects):
        cache.write(name, text)
    return dispatches


def _describe(dispatch: Sequence[Work]) -> str:
    item = dispatch[0]
    if isinstance(item, Launch):
        names = " + ".join(
            dict.fromkeys(name for work in dispatch if isinstance(work, Launch) for name in work.kernel.names)
        )
        if len(dispatch) > 1:
            return f"batch of {len(dispatch)}: {names}"
        kernel = item.kernel
        axes = " x ".join(f"[{size}]" if axis in kernel.inner else str(size) for axis, size in enumerate(kernel.shape))
        return f"{'reduce' if kernel.reduces else 'map'} {axes or 1}: {names}"
    return f"{item.name}: {', '.join(str(view.shape) for view in item.inputs[:2])}"


def report(built: Built, seconds: Sequence[float] | None = None) -> str:
    """A numbered line for each dispatch, with its time if given, and the planned memory."""
    lines = []
    for number, (line, after) in enumerate(zip(built.lines, built.plan.after, strict=True)):
        time = (
            "" if seconds is None else f"{seconds[number] * 1e6:9.1f} us {seconds[number] / (sum(seconds) or 1):4.0%}  "
        )
        waits = f"  (after {', '.join(map(str, sorted(after))) or 'nothing'})" * (after != [number - 1] and number > 0)
        lines.append(f"{number:3}  {time}{line}{waits}")
    total = "" if seconds is None else f", {sum(seconds) * 1e6:.1f} us one after another"
    unshared = sum(buffer.nbytes for buffer in built.starts)
    memory = f"{built.nbytes / 2**20:.2f} MiB planned for {unshared / 2**20:.2f} MiB of temporaries"
    return "\n".join([*lines, f"{len(lines)} kernels{total}; {memory}"])
