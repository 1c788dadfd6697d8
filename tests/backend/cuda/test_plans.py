"""Plans as CUDA graphs."""

import threading

import numpy as np
import pytest

from minidl.backend.core import dtypes
from minidl.backend.core.compute import describe
from minidl.backend.core.device import Plan
from minidl.backend.core.view import Buffer, LateBuffer
from minidl.backend.cuda import GPUArray, to_gpu


def add(a, b):
    return a + b


def adding(a, b, out):
    return [describe(add, (a, b), out=[out])[1]]


def load(gpu, steps, after, movable=(), late=()):
    movable, late = [array.buffer for array in movable], [array.buffer for array in late]
    prepared, sizes = gpu.prepare(steps, movable + late)
    return gpu.load(Plan(steps, after, [gpu.allocate(size) for size in sizes], movable, late), prepared)


def placeholder(gpu, size):
    return GPUArray(Buffer(gpu, 4 * size), dtypes.float32, (size,), (1,))


def number(gpu, dtype):
    return GPUArray(LateBuffer(gpu, 8), dtype, (), (), weak=True)


def test_a_graph_has_exactly_the_plans_dependencies(gpu, monkeypatch):
    from cuda.bindings import driver

    instantiate, found = driver.cuGraphInstantiate, []

    def inspect(graph, flags):
        found.extend(query(graph)[-1] for query in (driver.cuGraphGetRootNodes, driver.cuGraphGetEdges))
        return instantiate(graph, flags)

    monkeypatch.setattr(driver, "cuGraphInstantiate", inspect)
    x, a, b, c, d, e = (to_gpu(np.ones(2**18, np.float32)) for _ in range(6))
    steps = [adding(x, x, a), adding(x, x, b), adding(a, x, c), adding(a, b, d), adding(c, d, e)]
    load(gpu, steps, [[], [], [0], [0, 1], [2, 3]]).run([], [])
    assert found == [2, 5]
    np.testing.assert_array_equal(e.get(), 7)


def test_queued_runs_each_get_their_own_arguments(gpu):
    x, y, middle = placeholder(gpu, 8), placeholder(gpu, 8), to_gpu(np.zeros(8, np.float32))
    shift, count = number(gpu, dtypes.float64), number(gpu, dtypes.int64)
    replay = load(gpu, [adding(x, shift, middle), adding(middle, count, y)], [[], [0]], (x, y), (shift, count))
    values = np.arange(400, dtype=np.float32).reshape(50, 8)
    inputs, results = to_gpu(values), to_gpu(np.zeros_like(values))
    for row in range(50):
        replay.run([(inputs.buffer, 32 * row), (results.buffer, 32 * row)], [row / 2, -3 * row])
    np.testing.assert_array_equal(results.get(), values - 2.5 * np.arange(50)[:, None])


def test_a_mailbox_may_be_longer_than_one_launch_carries(gpu):
    total, numbers = to_gpu(np.zeros(4, np.float32)), [number(gpu, dtypes.int64) for _ in range(130)]
    steps = [adding(total, numbers[place], total) for place in (0, 62, 63, 129)]
    replay = load(gpu, steps, [[], [0], [1], [2]], late=numbers)
    for _ in range(2):
        replay.run([], range(1, 131))
    np.testing.assert_array_equal(total.get(), 2 * (1 + 63 + 64 + 130))


def test_timing_runs_each_step_once_more(gpu):
    x, total = placeholder(gpu, 8), to_gpu(np.zeros(8, np.float32))
    replay, ones = load(gpu, [adding(total, x, total)] * 2, [[], [0]], [x]), to_gpu(np.ones(8, np.float32))
    replay.run([(ones.buffer, 0)], [])
    assert [seconds > 0 for seconds in replay.time_dispatches()] == [True, True]
    np.testing.assert_array_equal(total.get(), 4)
    del ones
    with pytest.raises(RuntimeError, match="keep its arguments"):
        replay.time_dispatches()


def test_a_capture_that_another_thread_spoils_is_made_again(gpu):
    from cuda.bindings import driver

    from minidl.backend.cuda.graphs import Graph

    def wait_for_the_gpu():
        with gpu.context:
            driver.cuCtxSynchronize()

    x, waiting = to_gpu(np.ones(4, np.float32)), [threading.Thread(target=wait_for_the_gpu)]
    (operation,), _ = gpu.prepare([adding(x, x, x)], [])

    def job(stream):
        for thread in waiting:
            thread.start()
            thread.join()
        waiting.clear()
        operation.run([x.address] * 3, 0, stream)

    with gpu.context:
        Graph(gpu.context, [job]).launch()
    np.testing.assert_array_equal(x.get(), 2)


def test_an_empty_plan_runs(gpu):
    replay = load(gpu, [], [])
    replay.run([], [])
    assert replay.time_dispatches() == []


@pytest.mark.parametrize("job", [lambda stream: 1 / 0, lambda stream: stream.synchronize()])
def test_a_failed_capture_leaves_the_device_usable(gpu, job):
    from minidl.backend.cuda.graphs import Graph

    with pytest.raises(Exception, match="division|captur"):
        Graph(gpu.context, [job])
    x = to_gpu(np.ones(4, np.float32))
    load(gpu, [adding(x, x, x)], [[]]).run([], [])
    np.testing.assert_array_equal((x + 1).get(), 3)
