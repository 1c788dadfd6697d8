"""Sums that keep one element of a row become look-ups, with eager mode's results."""

import numpy as np
import pytest
from compiler.twice import as_eager

import minidl as md
from minidl import costs
from minidl.backend.core.compute import position
from minidl.backend.core.reductions import max_of, sum_of
from minidl.compiler.passes import picks
from minidl.tensors.elementwise import evaluate

CLASSES = 83


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(picks, "LEAST_ELEMENTS", 0)


def explained(function, *arguments, dtype="float32"):
    """The compiled function's kernels, once it is known to give the eager results."""
    made = []

    def scenario(compile):
        made.append(compile(function))
        yield made[-1](*arguments)

    as_eager(scenario, dtype)
    return made[-1].explain()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "make", [lambda: costs.CrossEntropy(label_smoothing=0.1), costs.Focal, costs.MarginCrossEntropy, costs.NLL]
)
def test_a_class_cost_looks_up_its_labels_scores(make, dtype, device):
    x = (md.rand((6, CLASSES)) - 0.5).astype(dtype).requires_grad_()
    cost, labels = make(), md.tensor([0, CLASSES - 1, -100, 5, 5, 40])

    def step(x, labels):
        loss = cost(x * 0.5, labels)
        return loss, md.grad(loss, x)

    assert ": pick" in explained(step, x, labels, dtype=dtype)


def kept(x, place, index, other):
    return sum_of(md.where(index == place, x * other + place + 1, 0)), sum_of(md.where(place == index + 1, x, 0))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_any_axis_and_any_value_serve_and_an_index_outside_gives_zero(axis, device):
    shape = tuple(np.roll([CLASSES, 2, 3], axis).tolist())
    rows = tuple(1 if size == CLASSES else size for size in shape)
    index = md.tensor([-1, 0, 7, CLASSES - 1, CLASSES, 2**32 + 3]).reshape(rows)

    def step(x, index, other):
        return evaluate(kept, (x, position(shape, axis), index, other), (axis,), fused=True)

    kernels = explained(step, md.randn(shape), index, md.randn(rows))
    assert ": pick" in kernels and f"[{CLASSES}]" not in kernels


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, place, index: sum_of(md.where(place == index, x, 1)),
        lambda x, place, index: sum_of(md.where(place <= index, x, 0)),
        lambda x, place, index: sum_of(md.where(place == index + place % 2, x, 0)),
        lambda x, place, index: sum_of(md.where(place // 2 == index, x, 0)),
        lambda x, place, index: sum_of(md.where(place == index, x - max_of(x), 0)),
    ],
)
def test_other_sums_stay(formula, device):
    def step(x, index):
        return evaluate(formula, (x, position(x.shape, 1), index), (1,), fused=True)

    assert ": pick" not in explained(step, md.randn((3, CLASSES)), md.tensor([[1], [2], [30]]))
