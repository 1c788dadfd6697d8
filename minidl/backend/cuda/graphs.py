"""Capturing queued work as a CUDA graph, and timing work on the GPU's clock."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from cuda.bindings import driver

from minidl.backend.cuda.context import Context, checked

Job: TypeAlias = Callable[[Any], None]  # Queues work on the PyCUDA stream that it is given.

_SET_DEPENDENCIES = _RECORD_EXTERNAL = 1


class Graph:
    """Jobs captured once. Job i waits for the jobs `after[i]` and no others; with no `after`, for the one before."""

    def __init__(self, context: Context, jobs: Sequence[Job], after: Sequence[Sequence[int]] | None = None) -> None:
        self._stream = driver.CUstream(context.stream.handle)
        with context, context.lock, context.capturing:
            graph = _capture(context.capture_stream, jobs, after)
            try:
                self._executable = checked(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)
        context.on_release(self, driver.cuGraphExecDestroy, self._executable)

    def launch(self) -> None:
        """Queue the graph on the device's stream. The context must be current."""
        checked(driver.cuGraphLaunch(self._executable, self._stream))


def _capture(stream: Any, jobs: Sequence[Job], after: Sequence[Sequence[int]] | None, tries: int = 8) -> Any:
    """Another library's thread spoils a capture by waiting for the whole GPU, so it is tried again."""
    # In relaxed mode a library may load a kernel, and the garbage collector release memory, meanwhile.
    checked(driver.cuStreamBeginCapture(stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    failure = None
    try:
        _queue(stream, jobs, after)
    except BaseException as error:
        failure = error
    status, graph = driver.cuStreamEndCapture(stream.handle)
    if status and tries > 1 and isinstance(failure, Exception | None):
        time.sleep(0.01)
        return _capture(stream, jobs, after, tries - 1)
    if failure is None:
        return checked((status, graph))
    if not status:
        driver.cuGraphDestroy(graph)
    raise failure


def _queue(stream: Any, jobs: Sequence[Job], after: Sequence[Sequence[int]] | None) -> None:
    if after is None:
        for job in jobs:
            job(stream)
        return
    tails: list[list[Any]] = []  # For each job, the nodes whose end is its end.
    for job, earlier in zip(jobs, after, strict=True):
        _continue_from(stream, [node for number in earlier for node in tails[number]])
        job(stream)
        tails.append(_last_nodes(stream))
    awaited = {number for earlier in after for number in earlier}
    _continue_from(stream, [node for number, nodes in enumerate(tails) if number not in awaited for node in nodes])


def start_early(context: Context, stream: Any) -> None:
    """Let the next kernel that is captured start while those before it still run. It must wait for them itself."""
    if stream is not context.capture_stream or not context.takes_turns:
        return
    nodes = _last_nodes(stream)
    kinds = {checked(driver.cuGraphNodeGetType(node)) for node in nodes}
    if kinds == {driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL}:
        edge = driver.CUgraphEdgeData()
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edges = [edge] * len(nodes)
        checked(driver.cuStreamUpdateCaptureDependencies(stream.handle, nodes, edges, len(nodes), _SET_DEPENDENCIES))


def _last_nodes(stream: Any) -> list[Any]:
    status, _, _, _, nodes, *_ = driver.cuStreamGetCaptureInfo(stream.handle)
    return checked((status, nodes))


def _continue_from(stream: Any, nodes: list[Any]) -> None:
    distinct = {int(node): node for node in nodes}
    if distinct.keys() != {int(node) for node in _last_nodes(stream)}:
        nodes = list(distinct.values())
        checked(driver.cuStreamUpdateCaptureDependencies(stream.handle, nodes, None, len(nodes), _SET_DEPENDENCIES))


def time_jobs(context: Context, jobs: Sequence[Job]) -> list[float]:
    """Run jobs one after another and return the seconds of each. They run as a graph, so no host time is counted."""
    with context:
        events = [checked(driver.cuEventCreate(0)) for _ in range(len(jobs) + 1)]
        try:
            marked: list[Job] = [partial(_mark, events[0])]
            for job, event in zip(jobs, events[1:]):
                marked += [job, partial(_mark, event)]
            graph = Graph(context, marked)
            graph.launch()
            context.stream.synchronize()
            return [checked(driver.cuEventElapsedTime(start, end)) / 1000 for start, end in zip(events, events[1:])]
        finally:
            for event in events:
                driver.cuEventDestroy(event)


def _mark(event: Any, stream: Any) -> None:
    checked(driver.cuEventRecordWithFlags(event, stream.handle, _RECORD_EXTERNAL))
