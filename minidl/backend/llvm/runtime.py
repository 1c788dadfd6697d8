"""The native side of the pool of threads. A run is a list of jobs, whose tasks the threads claim from counters.

Each thread has its own share of every job, so that it tends to meet the same data again, and then helps with the
others' shares. Threads wait only for tasks to finish, never for each other, so one that is late holds nobody up.
"""

import functools
import sys
from collections.abc import Callable
from enum import IntEnum

from minidl.backend.core.dtypes import int32, int64
from minidl.backend.llvm.ir import Function, Pointer, Register, Variable, least, most
from minidl.backend.llvm.jobs import Machine, pieces

LINE = 16  # Words that keep two threads' counters out of each other's cache lines.
MOST_AXES = 64
_SPINS_PER_YIELD, _IDLE_SPINS = 2**9, 2**14  # A spin is some tens of nanoseconds.

# The fields of three records of 64-bit words. A job's word is a pair: the number of a base, and what to add to that.
# Its first words are the size and the block of each axis.
JobField = IntEnum("JobField", "FUNCTION TASKS SHARERS NEEDS CYCLES FIRST_WORD WORDS AXES", start=0)
RunField = IntEnum("RunField", "JOBS COUNT WORDS PERFORM BASES COUNTERS THREADS ROOMS ROOM STOP", start=0)
# After these, each thread has a line: the pool's address, its number, its lock, and whether it sleeps.
PoolField = IntEnum("PoolField", {"TICKET": 0, "RUN": 1, "SHARE": 2, "VISITORS": LINE, "WORKERS": 2 * LINE})
WorkerField = IntEnum("WorkerField", "POOL NUMBER LOCK ASLEEP ACQUIRE RELEASE", start=0)


def counter_words(jobs: int, threads: int) -> int:
    """Each thread's row of how many tasks were claimed from its shares, and a row of how many tasks are done."""
    return (jobs + LINE) * (threads + 1)


def _read(place: Pointer) -> Register:
    return place.function.emit(f"load atomic i64, {place} seq_cst, align 8", int64)


def _update(how: str, place: Pointer, value: Register | int) -> Register:
    return place.function.emit(f"atomicrmw {how} {place}, {place.function.operand(value)} seq_cst, align 8", int64)


def _wait(function: Function, machine: Machine, over: Callable[[Register], Register]) -> None:
    """Spin until `over(spins)`. Now and then the core is offered to others, one of which may be what is awaited."""
    spins = Variable(function.constant(0))
    with function.repeat() as until:
        until(over(spins.get()))
        if machine.triple.startswith("x86"):
            function.call("@llvm.x86.sse2.pause", returns=None)
        else:
            function.call("@llvm.aarch64.isb", function.constant(15, int32), returns=None)
        spins.set(spins.get() + 1)
        with function.when((spins.get() % _SPINS_PER_YIELD).equals(0)):
            function.call("@SwitchToThread" if sys.platform == "win32" else "@sched_yield", returns=int32)


@functools.cache
def perform() -> str:
    """(job, words, bases, task, room): do one task."""
    function = Function(5)
    job, pairs, bases = (one.pointer() for one in function.arguments[:3])
    count, axes, pairs = job[JobField.WORDS], job[JobField.AXES], pairs + 2 * job[JobField.FIRST_WORD]
    ranges = function.stack(int64, 3 * MOST_AXES)
    words = Pointer(function, function.emit(f"alloca i64, {count}", int64).name, int64)
    with function.loop(0, count) as number:
        words[number] = bases[pairs[2 * number]] + pairs[2 * number + 1]
    rest = Variable(function.arguments[3])
    with function.loop(0, axes) as back:
        axis = axes - 1 - back
        size, block = words[2 * axis], words[2 * axis + 1]
        blocks = most(pieces(size, block), 1)
        number = rest.get() % blocks
        rest.set(rest.get() // blocks)
        for field, value in enumerate((number * block, least(number * block + block, size), number)):
            ranges[3 * axis + field] = value
    function.call(job[JobField.FUNCTION], (words + 2 * axes).address, ranges.address, function.arguments[4])
    return function.source()


@functools.cache
def share(machine: Machine) -> str:
    """(run, thread, cycles): work until all is done, and return 1; or until told to stop, or `cycles` are spent."""
    function = Function(3)
    run, thread, budget = function.arguments[0].pointer(), function.arguments[1], Variable(function.arguments[2])
    count, threads, jobs = run[RunField.COUNT], run[RunField.THREADS], run[RunField.JOBS].pointer()
    counters, room = run[RunField.COUNTERS].pointer(), run[RunField.ROOMS] + thread * run[RunField.ROOM]
    done, finished = counters + threads * (count + LINE), Variable(function.constant(0))

    def stopped() -> Register:
        return _read(run + RunField.STOP).differs(0)

    def await_jobs(needs: Register) -> None:
        with function.loop(finished.get(), needs) as earlier:
            tasks = jobs[earlier * len(JobField) + JobField.TASKS]
            _wait(function, machine, lambda _: _read(done + earlier).equals(tasks) | stopped())
        finished.set(most(finished.get(), needs))

    with function.loop(0, count) as number:
        job = jobs + number * len(JobField)
        tasks = job[JobField.TASKS]
        sharers, own = least(job[JobField.SHARERS], threads), Variable(function.constant(0))
        with function.when(thread < sharers):
            await_jobs(job[JobField.NEEDS])
            with function.loop(thread, thread + sharers) as turn:
                owner = turn % sharers
                first, end = pieces(owner * tasks, sharers), pieces((owner + 1) * tasks, sharers)
                claimed = counters + (owner * (count + LINE) + number)
                with function.repeat() as until:
                    until((budget.get() < 0) | stopped())
                    until(first + _read(claimed) >= end)
                    task = first + _update("add", claimed, 1)
                    until(task >= end)
                    function.call(
                        run[RunField.PERFORM], job.address, run[RunField.WORDS], run[RunField.BASES], task, room
                    )
                    own.set(own.get() + 1)
                    budget.set(budget.get() - job[JobField.CYCLES])
                with function.when(own.get() > 0):
                    _update("add", done + number, own.get())
                    own.set(0)
            with function.when((budget.get() < 0) | stopped()):
                function.leave(0)
    with function.when(thread.equals(0)):
        await_jobs(count)
    function.leave(1)
    return function.source()


def _wake(function: Function, pool: Pointer, thread: Register | int, threads: Register) -> None:
    """Each thread wakes two more, so that the caller does not make all the system calls."""
    with function.loop(2 * thread + 1, least(2 * thread + 3, threads)) as other:
        worker = pool + (other * LINE + PoolField.WORKERS)
        asleep = worker + WorkerField.ASLEEP
        with function.when(_read(asleep).differs(0)), function.when(_update("xchg", asleep, 0).differs(0)):
            function.call(worker[WorkerField.RELEASE], worker[WorkerField.LOCK], returns=None)


@functools.cache
def lead(machine: Machine) -> str:
    """(pool, run, cycles): `share` with the pool's help. On return no thread is at work, whether or not all is done."""
    function = Function(3)
    pool, run = (one.pointer() for one in function.arguments[:2])
    run[RunField.STOP] = 0
    _update("xchg", pool + PoolField.RUN, run.address)
    _update("add", pool + PoolField.TICKET, 1)
    _wake(function, pool, 0, run[RunField.THREADS])
    finished = function.call(pool[PoolField.SHARE], run.address, 0, function.arguments[2])
    _update("xchg", pool + PoolField.RUN, 0)
    _update("xchg", run + RunField.STOP, 1)
    _wait(function, machine, lambda _: _read(pool + PoolField.VISITORS).equals(0))
    function.leave(finished)
    return function.source()


@functools.cache
def serve(machine: Machine) -> str:
    """(worker): a thread's whole life. It spins briefly after a run, in case another follows, and then sleeps."""
    function = Function(1)
    worker = function.arguments[0].pointer()
    pool, thread, seen = worker[WorkerField.POOL].pointer(), worker[WorkerField.NUMBER], Variable(function.constant(0))

    def called() -> Register:
        return _read(pool + PoolField.TICKET).differs(seen.get())

    with function.repeat():
        _wait(function, machine, lambda spins: called() | (spins > _IDLE_SPINS))
        with function.when(~called()):
            _update("xchg", worker + WorkerField.ASLEEP, 1)
            sleeps = Variable(function.constant(1))
            with function.when(called()):  # Then it stays awake, unless a release is already on its way.
                sleeps.set(1 - _update("xchg", worker + WorkerField.ASLEEP, 0))
            with function.when(sleeps.get().differs(0)):
                blocking = function.constant(1, int32)
                function.call(worker[WorkerField.ACQUIRE], worker[WorkerField.LOCK], blocking, returns=int32)
        seen.set(_read(pool + PoolField.TICKET))
        _update("add", pool + PoolField.VISITORS, 1)
        run = _read(pool + PoolField.RUN)
        with function.when(run.differs(0)), function.when(thread < run.pointer()[RunField.THREADS]):
            _wake(function, pool, thread, run.pointer()[RunField.THREADS])
            function.call(pool[PoolField.SHARE], run, thread, 2**62)
        _update("sub", pool + PoolField.VISITORS, 1)
    return function.source()
