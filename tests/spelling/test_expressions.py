"""Every line of expressions.txt gives PyTorch's values, dtypes and gradients, eagerly and compiled."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from oracle import assert_close, normal

import minidl as md
import minidl.torch

LINES = [line for line in Path(__file__).with_name("expressions.txt").read_text().splitlines() if line[:1] not in "#"]
SHAPES = {"x": (2, 3, 4), "m": (3, 4), "w": (4, 5), "v": (4,), "img": (2, 4, 6, 5), "k": (3, 4, 3, 3)}
FLOATS = {name: normal(*shape) for name, shape in (SHAPES | {"grid": (2, 3, 3, 2)}).items()}
FLOATS["p"] = 0.1 + 0.8 / (1 + np.exp(normal(3, 4, seed=1)))
OTHERS = {
    "i": np.array([[0, 2, 2, 3], [3, 1, 0, 1], [1, 2, 3, 3]]),
    "b": normal(3, 4, seed=2) > 0,
    "odd": np.array([np.nan, np.inf, -np.inf, 0, 1], np.float32),
}

pytestmark = pytest.mark.filterwarnings("ignore")


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple | list) else [value]


def program(library, line, weights=None):
    """A function that gives the line's results and a random projection's gradients; and its layer's weights."""
    names = {"torch": library, "nn": library.nn, "F": library.nn.functional, "np": np}
    inputs = {key: library.tensor(one.astype(np.float32), requires_grad=True) for key, one in FLOATS.items()}
    names |= inputs | {key: library.tensor(one) for key, one in OTHERS.items()}
    *statements, expression = line.removeprefix("eager: ").split("; ")
    layer, _, arguments = expression.partition(" <- ")
    wanted = [one for key, one in inputs.items() if key in re.findall(r"\w+", line)]
    if arguments:
        names["layer"], expression = eval(layer, names), f"layer({arguments})"
        if weights is not None:
            names["layer"].load_state_dict(weights)
        weights = {key: one.clone() for key, one in names["layer"].state_dict().items()}
        wanted += [one for _, one in sorted(names["layer"].named_parameters())]

    def run():
        scope = dict(names)
        exec("\n".join(statements), scope)
        results = leaves(eval(expression, scope))
        tracked = [one for one in results if getattr(one, "requires_grad", False)]
        if not tracked:
            return results, []
        factors = [library.tensor(normal(*one.shape, seed=seed)).to(one) for seed, one in enumerate(tracked, 5)]
        return results, library.autograd.grad(tracked, wanted, factors, materialize_grads=True)

    return run, weights


def assert_same(found, expected):
    for number, (mine, other) in enumerate(zip(leaves(found), leaves(expected), strict=True)):
        if isinstance(other, torch.Tensor):
            assert f"torch.{mine.dtype}" == str(other.dtype), f"result {number}"
            assert_close(mine, other, mine.dtype.name if "float16" in mine.dtype.name else "float32")
        else:
            assert mine == (pytest.approx(other, rel=1e-5) if isinstance(other, float) else other), f"result {number}"


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[:60])
def test_a_line_gives_what_pytorch_does(device, line):
    torch.manual_seed(0)
    theirs, weights = program(torch, line)
    expected = theirs()
    assert_same(program(minidl.torch, line, weights)[0](), expected)
    if not line.startswith("eager: "):
        assert_same(md.compile(program(minidl.torch, line, weights)[0])(), expected)
