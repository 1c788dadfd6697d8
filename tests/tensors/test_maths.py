"""Every primitive's value and derivatives, and the rules by which dtypes combine."""

import math
import operator

import numpy as np
import pytest
import torch
from oracle import assert_close, check, normal

import minidl as md
from minidl.backend.core import dtypes, operators

SIGNED = normal(3, 7)
POSITIVE, SMALL = np.abs(SIGNED) + 0.5, np.tanh(SIGNED) * 0.9
UNARY = {
    **dict.fromkeys(["abs", "sign", "floor", "relu", "negative", "sin", "cos"], SIGNED),
    **dict.fromkeys(["exp", "expm1", "erf", "tanh", "sigmoid", "softplus"], SIGNED),
    **dict.fromkeys(["sqrt", "rsqrt", "log", "log1p"], POSITIVE),
    "acos": SMALL,
    "fast_exp": -POSITIVE,
}
BINARY = ["add", "subtract", "multiply", "divide", "remainder", "power", "maximum", "minimum"]
THEIRS = {"softplus": torch.nn.functional.softplus, "fast_exp": torch.exp, "power": torch.pow}


@pytest.mark.parametrize("name", UNARY)
def test_unary_primitive_matches_pytorch(device, name):
    theirs = THEIRS.get(name) or getattr(torch, name)
    check(getattr(operators, name), theirs, UNARY[name], dtype="float64", second=True)
    check(getattr(operators, name), theirs, UNARY[name])


@pytest.mark.parametrize("name", BINARY)
def test_binary_primitive_matches_pytorch_when_broadcast(device, name):
    theirs = THEIRS.get(name) or getattr(torch, name)
    check(getattr(operators, name), theirs, POSITIVE, normal(7), dtype="float64", second=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_gradients_match_pytorch(device, dtype):
    def formula(library):
        return lambda x, y: library.where(x > 0, library.tanh(x) * y, library.exp(x) / 3)

    check(formula(md), formula(torch), SIGNED, normal(3, 1), dtype=dtype)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 2.5])
def test_powers_match_pytorch(device, exponent):
    check(lambda x: x**exponent, lambda x: x**exponent, POSITIVE)


@pytest.mark.parametrize("name", ["relu", "tanh", "sigmoid", "softplus", "erf"])
def test_activations_are_finite_far_out(device, name):
    x = md.tensor([-1e4, -100.0, 100.0, 1e4], requires_grad=True)
    y = getattr(operators, name)(x)
    assert np.isfinite(y.numpy()).all() and np.isfinite(md.grad(y.sum(), x).numpy()).all()


def test_slopes_at_kinks_are_pytorchs(device):
    x = md.zeros(1, requires_grad=True)
    kinks = (operators.relu(x), abs(x), md.maximum(x, 0), md.clip(x, 0, 1), x**0)
    assert [md.grad(y, x).item() for y in kinks] == [0, 0, 0.5, 1, 0]


def test_nan_passes_through_relu_maximum_and_max(device):
    x = md.tensor([1.0, math.nan, -1.0])
    for y in (operators.relu(x), md.maximum(x, 0), md.maximum(0, x), md.minimum(x, 0), md.clip(x, 0, 1)):
        assert np.isnan(y.numpy()).tolist() == [False, True, False]
    assert math.isnan(x.max().item()) and math.isnan(x.min().item())
    assert x.argmax().item() == x.argmin().item() == 1
    assert md.isfinite(x / md.tensor([1.0, 1.0, 0.0])).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_integer_operators_match_numpy(device, name):
    a, b = np.array([[-128], [-7], [0], [7], [127]], np.int8), np.array([-3, -1, 0, 2, 7], np.int8)
    with np.errstate(all="ignore"):
        expected = getattr(operator, name)(a, b)
    np.testing.assert_array_equal(getattr(operator, name)(md.tensor(a), md.tensor(b)).numpy(), expected, strict=True)


def test_integer_powers_and_inversion_match_numpy(device):
    a = np.arange(-3, 4)
    assert (md.tensor(a) ** md.tensor(a + 3)).tolist() == (a ** (a + 3)).tolist()
    assert (~md.tensor(a)).tolist() == (~a).tolist()
    assert (~md.tensor(a > 0)).tolist() == (a <= 0).tolist()


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float16", 2.5, "float16"),
        ("bfloat16", np.float64(2), "bfloat16"),
        ("uint8", 2, "uint8"),
        ("int64", 2.5, "float32"),
        ("bool", 2, "int64"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("uint8", "int8", "int16"),
        ("bool", "bool", "bool"),
    ],
)
def test_result_dtype(device, first, second, result):
    other = md.ones(2, second) if isinstance(second, str) else second
    assert (md.ones(2, first) * other).dtype == dtypes.as_dtype(result)


def test_integers_divide_to_float32(device):
    quotient = md.tensor([1, 3]) / md.tensor([2, 2])
    assert (quotient.dtype, quotient.tolist()) == (np.float32, [0.5, 1.5])


@pytest.mark.parametrize("number", [256, -1, np.int64(300)])
def test_an_integer_that_does_not_fit_is_refused(device, number):
    x = md.tensor([0, 255], "uint8")
    assert (x + 1).tolist() == [1, 0]
    for action in (operator.add, operator.imul, md.maximum, md.Tensor.copy_, lambda x, n: md.tensor([n], "uint8")):
        with pytest.raises(OverflowError, match=f"{number} does not fit in uint8"):
            action(x, number)
    with pytest.raises(OverflowError, match="uint8"):
        md.elementwise(lambda x: x + number)(x)
    assert (x == number).tolist() == [False, False]
    assert (x < number).tolist() == [number > 0] * 2
    assert_close(x / number, np.array([0, 255]) / number)


def test_a_number_is_compared_in_the_tensors_dtype(device):
    assert (md.tensor([0.1], "float16") == 0.1).item() and (md.tensor([0.1]) == 0.1).item()


def test_in_place_arithmetic_keeps_the_kind_of_dtype(device):
    x = md.tensor([1, 2])
    with pytest.raises(TypeError, match="int64 cannot hold"):
        x /= 2
    with pytest.raises(TypeError, match="bitwise"):
        md.ones(2) & x
    with pytest.raises(ValueError, match=r"\(3,\) and \(2,\)"):
        md.ones(3) + x


def test_numpy_operands_give_tensors(device):
    for y in (np.ones(2, np.float32) + md.ones(2), md.ones(2) + [1.0, 1.0], np.float32(2) * md.ones(2)):
        assert isinstance(y, md.Tensor) and (y.device, y.tolist()) == (device, [2, 2])
