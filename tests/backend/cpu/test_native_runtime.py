"""The pool of threads, the cache of object code, and which work gets machine code."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl.backend import devices
from minidl.backend.cpu import choice, compiler, threads
from minidl.backend.llvm.ir import Function

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def compute_something(size=400):
    assert md.ones((size, 5000)).sum().item() == size * 5000
    assert (md.ones((size, size)) @ md.ones((size, size))).min().item() == size


@pytest.fixture
def pooled(host, use_machine, monkeypatch):
    monkeypatch.setattr(choice, "mode", "native")
    use_machine(threads=4)


@linux_only
@pytest.mark.parametrize(
    ("variables", "cores", "quota", "wanted"),
    [
        ({}, 16, "max 100000", 16),
        ({}, 6, "max 100000", 6),
        ({}, 16, "250000 100000", 3),
        ({"OMP_NUM_THREADS": "4,2", "MKL_NUM_THREADS": "8"}, 16, "", 4),
        ({"OMP_NUM_THREADS": "", "MKL_NUM_THREADS": "8"}, 16, "", 8),
        ({"OMP_NUM_THREADS": "64"}, 16, "", 16),
        ({"MPI_LOCALNRANKS": "4"}, 16, "", 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 8, "", 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "32(x2)"}, 16, "", 1),
    ],
)
def test_threads_stay_within_the_limits(variables, cores, quota, wanted, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch.object(Path, "read_text", lambda _: quota):
        assert threads.count.__wrapped__() == wanted


@linux_only
def test_the_pools_threads_sleep_when_there_is_no_work(pooled):
    def states():
        return {task.name: (task / "stat").read_text().rpartition(")")[2].split()[0] for task in tasks.iterdir()}

    tasks = Path("/proc/self/task")
    threads.pool.cache_clear()
    before = states()
    for _ in range(2):  # The second time, they have to be woken.
        compute_something()
        deadline = time.monotonic() + 30
        while [state for name, state in states().items() if name not in before] != ["S"] * 3:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_with_threads_of_its_own(pooled):
    def child():
        compute_something(333)
        assert len(os.listdir("/proc/self/task")) >= 4

    compute_something()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_call_a_step_that_another_thread_was_running_at_the_fork(pooled):
    def child():
        assert step(x).item() == 2 * x.size

    def held_up(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait(60)
        run(*arguments)

    step, x, parent, run = md.compile(lambda x: (2 * x).sum()), md.ones((400, 400)), os.getpid(), threads.Pool.run
    inside, forked = threading.Event(), threading.Event()
    child()
    with mock.patch.object(threads.Pool, "run", held_up), ThreadPoolExecutor(1) as other:
        other.submit(child)
        inside.wait(60)
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        forked.set()
    process.join(20)
    assert process.exitcode == 0


def test_a_program_can_limit_its_threads(pooled, monkeypatch):
    monkeypatch.setattr(threads, "limit", threads.limit)
    threads.pool.cache_clear()
    devices.cpu.limit_threads(1)
    with mock.patch.object(threads.Pool, "_start") as start:
        compute_something()
    assert not start.called
    with pytest.raises(ValueError, match="at least 1 but is 0"):
        devices.cpu.limit_threads(0)


def test_a_shared_read_only_array_is_read_and_never_written(pooled):
    def double(x):
        x *= 2

    (values := np.ones(4096, np.float32)).flags.writeable = False
    shared = md.from_dlpack(values)
    assert shared.sum().item() == 4096
    for change in (double, md.compile(double), md.compile(lambda _: double(shared))):
        with pytest.raises(ValueError, match="read-only"):
            change(shared)
    assert (values == 1).all()


def test_many_callers_compute_at_once(pooled):
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(compute_something, [400, 208, 320] * 8))


def test_a_compiled_step_is_one_native_call(pooled, monkeypatch):
    weight, x = md.randn((64, 64)), md.randn((512, 64))
    step = md.compile(lambda x, gain: md.tanh(md.tanh(x @ weight) @ weight).sum(0) * gain)
    for gain in (1.0, 2.0, 3.0):
        step(x, gain)
    with mock.patch.object(threads.Pool, "run", autospec=True, side_effect=threads.Pool.run) as run:
        found = step(x, 0.5).numpy()
    assert run.call_count == 1
    np.testing.assert_allclose(
        found, np.tanh(np.tanh(x.numpy() @ weight.numpy()) @ weight.numpy()).sum(0) / 2, atol=1e-3
    )


def test_work_that_returns_to_python_after_every_task_gives_the_same(pooled, monkeypatch):
    monkeypatch.setattr(threads, "_SLICE_CYCLES", 0)
    compute_something()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_stops_work_that_would_take_minutes(pooled, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore the signal.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    compute_something()
    endless = md.ones((2**22,)).data.restride((2**22, 2**22), (0, 1))
    (timer := threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        endless.sum(1)
    timer.join()
    compute_something()


def test_object_code_is_cached_by_source_and_processor_and_damage_is_noticed(host, tmp_path, monkeypatch):
    def compilations(number, machine=host):
        (function := Function(0)).leave(number)
        with (
            mock.patch.object(compiler, "_addresses", {}),
            mock.patch.object(compiler, "compile_source", side_effect=compiler.compile_source) as compiling,
        ):
            assert threads._Entry(compiler.load(function.source(), machine))(0, 0, 0) == number
        return compiling.call_count

    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    assert [compilations(41), compilations(41)] == [1, 0]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [compilations(41), compilations(41, host._replace(threads=9))] == [1, 0]
    assert [compilations(42), compilations(41, host._replace(processor="generic"))] == [1, 1]
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(entry / "cannot exist"))
    assert compilations(43) == 1


def test_only_large_eager_work_is_compiled_however_often_small_work_runs(host, monkeypatch):
    monkeypatch.setattr(choice, "mode", "auto")
    small, large = md.ones((100,)), md.ones((choice.LEAST_EAGER,))
    with mock.patch.object(choice.native_code(), "run") as run:
        for _ in range(100):
            small + small
        assert not run.called
        large + large
        assert run.call_count == 1


def test_a_processor_without_machine_code_interprets_everything(monkeypatch):
    monkeypatch.setattr(choice.native_code(), "machine", lambda: None)
    compute_something()
    assert md.compile(lambda x: (x @ x).min())(md.ones((200, 200))).item() == 200


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setattr(choice, "mode", "fast")
    with pytest.raises(ValueError, match="MINIDL_CPU is 'fast'. Set it to one of auto"):
        md.ones((2,))
