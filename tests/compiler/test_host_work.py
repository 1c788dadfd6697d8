"""How the host's work grows with a step's size. It is counted in Python calls, which a busy machine cannot change."""

import sys

import pytest
from compiler.twice import batch, training

import minidl as md
from benchmarks import growth
from minidl import modules as nn
from minidl.backend.cpu.device import CPUReplay


@pytest.fixture(autouse=True)
def _replays_do_nothing(monkeypatch):
    monkeypatch.setattr(CPUReplay, "run", lambda *arguments: None)


def python_calls(function, *arguments):
    events, previous = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*arguments)
    finally:
        sys.setprofile(previous)
    return events.count("call")


def step_of(depth):
    model = nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.1))])
    return md.compile(training(model, momentum=0.9)[0])


def test_recording_and_compiling_grow_in_proportion_to_the_layers():
    step_of(2)(*batch())  # Traces the formulas, which is done once.
    small, large = (python_calls(step_of(depth), *batch()) for depth in (4, 40))
    assert large <= 11 * small


@pytest.mark.parametrize(("name", "size"), [("chain", 100), ("empty_axes", 40), ("parameters", 30), ("unrolled", 20)])
def test_recording_and_compiling_grow_in_proportion_to_the_program(name, size, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    make = growth.CASES[name][0]
    md.compile(make(2))()
    small, large = (python_calls(md.compile(make(size * factor))) for factor in (1, 5))
    assert large <= 6 * small


def test_a_repeat_call_makes_few_calls_however_deep_the_model():
    counts, arguments = [], batch()
    for step in (step_of(1), step_of(10)):
        for _ in range(3):
            step(*arguments)
        counts.append(python_calls(step, *arguments))
    assert counts[0] == counts[1] < 60
