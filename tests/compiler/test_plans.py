"""A trace has the same hash in every process, and its optimised plan is kept on disk."""

import os
import subprocess
import sys

import numpy as np
import pytest
from compiler import programs
from oracle import assert_close

import minidl as md
from minidl.compiler import build

PROGRAM = """
import minidl as md
from minidl import modules as nn
from minidl.compiler import build
if {warm}:
    build.optimise = None
md.seed(0)
model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3))
optimizer = md.optim.AdamW(model.parameters())
@md.compile
def step(x, y):
    optimizer.zero_grad()
    loss = md.costs.CrossEntropy()(model(x), y)
    loss.backward()
    optimizer.step()
    return loss
x, y = md.randn((5, 2, 4, 4)), md.randint(0, 3, (5,))
print([step(x, y).item() for _ in range(3)], step.explain())
"""


@pytest.fixture
def plans(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    return lambda: sorted(tmp_path.glob("*.plan"))


def test_another_process_runs_no_pass_and_gets_the_same_bits(plans):
    def run(warm):
        environment = {**os.environ, "PYTHONHASHSEED": str(int(warm)), "MINIDL_DEVICE": "cpu"}
        return subprocess.check_output([sys.executable, "-c", PROGRAM.format(warm=warm)], env=environment)

    assert run(warm=False) == run(warm=True) and plans()


@pytest.mark.parametrize("seed", range(100, 106))
def test_a_plan_from_the_disk_does_what_it_did_when_new(device, plans, monkeypatch, seed):
    expected = programs.run(seed, md.compile)
    monkeypatch.setattr(build, "optimise", None)
    for actual, wanted in zip(programs.run(seed, md.compile), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_traces_that_differ_in_a_number_an_offset_or_a_shared_buffer_get_plans_of_their_own(device, plans):
    x, y = md.arange(8.0), md.ones((8,))
    functions = [lambda: x * 0.0, lambda: x * -0.0, lambda: x[:4] + y[:4], lambda: x[4:] + y[:4], lambda: x[4:] + x[:4]]
    for function in functions:
        assert md.compile(function)().numpy().tobytes() == function().numpy().tobytes()
    assert len(plans()) == len(functions)


def test_a_changed_compiler_meets_no_old_plan(plans, monkeypatch):
    md.compile(md.exp)(md.ones((3,)))
    monkeypatch.setattr(build.cache, "source_digest", lambda: "other source")
    md.compile(md.exp)(md.ones((3,)))
    assert len(plans()) == 2


def test_a_damaged_plan_is_made_again_and_names_stay_text(device, plans):
    def formula(x):
        return x * 3

    formula.__name__ = 'größe "}]\\ */'
    x, triple = md.arange(5.0), md.elementwise(formula)
    md.compile(lambda x: triple(x))(x)
    (path,) = plans()
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    for _ in range(2):
        compiled = md.compile(lambda x: triple(x))
        assert_close(compiled(x), [0, 3, 6, 9, 12])
        assert formula.__name__ in compiled.explain() and path.read_bytes() == whole
