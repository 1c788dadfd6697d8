"""Seeded random programs give the same results compiled as eager. COMPILER_SEEDS=2000 tries more, and larger."""

import os

import numpy as np
import pytest
from compiler import hostile, programs

import minidl as md
from minidl.compiler import ordering

MORE = int(os.environ.get("COMPILER_SEEDS", 0))


@pytest.mark.parametrize("seed", range(MORE or 30))
def test_compiled_equals_eager(device, seed):
    programs.check(seed)


@pytest.mark.parametrize("seed", range(30, 30 + (MORE or 70)))
def test_replay_survives_poisoned_memory_and_any_allowed_order(monkeypatch, seed):
    hostile.install(monkeypatch)
    programs.check(seed)


@pytest.mark.parametrize("seed", [1, 2])
def test_many_parameters_and_unrolled_steps(device, monkeypatch, seed):
    parameters, steps = (5000, 500) if MORE else (150, 60)
    monkeypatch.setattr(programs.Writer, "most_steps", steps)
    programs.check(seed, parameters)


def test_the_hostile_replay_notices_a_missing_dependency(monkeypatch):
    hostile.install(monkeypatch)
    x = md.randn((4, 4))
    chain, expected = md.compile(lambda x: x @ x @ x @ x), (x @ x @ x @ x).numpy()
    monkeypatch.setattr(ordering, "direct", lambda after: [[] for _ in after])
    assert not all(np.allclose(chain(x).numpy(), expected, 1e-4, 1e-4) for _ in range(4))
