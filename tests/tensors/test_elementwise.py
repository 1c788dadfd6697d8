"""Users' own formulas."""

import math

import numpy as np
import pytest
import torch
from oracle import FLOATS, check, normal

import minidl as md


@md.elementwise
def elu(x, alpha=1.0):
    """x where x > 0, else alpha * (exp(x) - 1)."""
    return md.where(x > 0, x, alpha * md.expm1(x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_formula_has_two_derivatives(device, dtype):
    check(
        lambda x: elu(x, alpha=0.5), lambda x: torch.nn.functional.elu(x, 0.5), normal(5, 7), dtype=dtype, second=True
    )


def test_the_branch_not_taken_leaves_no_nan(device):
    x = md.tensor([-1.0, 0.0, 4.0, 100.0], requires_grad=True)
    root = md.elementwise(lambda x: md.where(x > 0, md.sqrt(x), 0))
    assert md.grad(root(x).sum(), x).tolist() == pytest.approx([0, 0, 0.25, 0.05])
    assert (elu(x)[-1].item(), md.grad(elu(x)[-1], x)[-1].item()) == (100, 1)


def test_formulas_nest_and_return_tuples(device):
    several = md.elementwise(lambda x, y: (elu(x, y), x * y, x > y))
    x, y = md.tensor(normal(2, 3)), md.tensor(normal(3))
    assert several(x, y)[2].tolist() == (normal(2, 3) > normal(3)).tolist()
    assert md.gradcheck(several, x, y) and md.gradcheck(lambda x, y: several(x, y)[1], x, y)


def test_a_formula_is_traced_once_for_all_numbers_and_once_for_each_option(device):
    traces = []

    @md.elementwise
    def scaled(x, factor, negate):
        traces.append(negate)
        return -x * factor if negate else x * factor

    x = md.ones(1)
    assert [scaled(x, *options).item() for options in [(2.0, False), (3.0, False), (3.0, True)]] == [2, 3, -3]
    assert traces == [False, True]


def test_a_formula_takes_plain_numbers():
    assert elu(-1.0) == pytest.approx(math.expm1(-1))


def test_source_needs_no_gpu():
    assert "__global__" in elu.source() and "expm1" in elu.source("bfloat16")
    assert (elu.__name__, elu.__doc__[:7]) == ("elu", "x where")


@pytest.mark.parametrize(
    ("formula", "fix"),
    [
        (lambda x: x if x > 0 else 0, "md.where"),
        (lambda x: max(x, 0), "md.maximum"),
        (lambda x: math.exp(x), "md.exp"),
        (lambda x: x * np.ones(2), "as arguments"),
        (lambda x: x * md.ones(2), "from outside it.*as arguments"),
        (lambda x: None, "NoneType"),
        (lambda x: md.maximum(x), "takes 2"),
    ],
)
def test_a_faulty_formula_is_told_the_fix(device, formula, fix):
    with pytest.raises(TypeError, match=fix):
        md.elementwise(formula)(md.ones(2))
