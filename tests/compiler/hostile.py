"""Replays a plan on the CPU in the least forgiving way that it allows: steps shuffled, dead memory poisoned."""

import random
from collections import Counter

import numpy as np

from minidl.backend.core.call import Call
from minidl.backend.core.view import View
from minidl.backend.cpu.device import CPUReplay, execute
from minidl.compiler import build

POISON = 0x7B  # Huge in every floating type, and never a valid index.


def buffers_of(work):
    views = (*work.inputs, *work.outputs) if isinstance(work, Call) else work.arguments
    return {view.buffer for view in views if isinstance(view, View)}


def shuffled(after, chance):
    """Half of the time the latest step that may run goes first, which is the furthest from the recorded order."""
    done, contrary = {}, chance.random() < 0.5
    while len(done) < len(after):
        ready = [step for step, earlier in enumerate(after) if step not in done and all(one in done for one in earlier)]
        done[ready[-1] if contrary else chance.choice(ready)] = None
    return list(done)


def install(monkeypatch):
    chance, temporaries, plan_memory = random.Random(0), set(), build.plan_memory

    def noting_temporaries(trace, *arguments):
        arena = plan_memory(trace, *arguments)
        temporaries.update(buffer for buffer in arena.starts if buffer not in trace.kept)
        return arena

    def run(replay, movable, late):
        replay.bind(movable, late)
        used = [set().union(*map(buffers_of, step)) for step in replay.plan.dispatches]
        remaining = Counter(buffer for buffers in used for buffer in buffers & temporaries)
        for buffer in remaining:
            buffer.memory[:] = POISON
        for step in shuffled(replay.plan.after, chance):
            execute(chance.sample(replay.plan.dispatches[step], len(replay.plan.dispatches[step])))
            remaining.subtract(used[step])
            for buffer in used[step] & temporaries:
                overwritten = any(np.shares_memory(buffer.memory, other.memory) for other in used[step] - {buffer})
                if not remaining[buffer] and not overwritten:
                    buffer.memory[:] = POISON

    monkeypatch.setattr(build, "plan_memory", noting_temporaries)
    monkeypatch.setattr(CPUReplay, "run", run)
