"""Compares values and gradients with PyTorch's, in one line."""

import numpy as np
import torch

import minidl as md

FLOATS = ["float32", "float16", "bfloat16"]
# A few roundings of the dtype, relative to the largest expected value.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Below these, float16 underflows and the reference's own rounding shows.
SMALLEST = {"float16": 1e-4, "bfloat16": 1e-12}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def to_numpy(x):
    x = x.detach().double().cpu() if isinstance(x, torch.Tensor) else x
    return np.asarray(x.numpy() if hasattr(x, "numpy") else x).astype(np.float64)


def assert_close(actual, expected, dtype="float32"):
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[dtype] * max(scale, 1e-2))
    if dtype in SMALLEST:
        # That allows anything in entries far below the largest, so most must also have the right sign and size.
        counted = np.isfinite(expected) & (np.abs(expected) > SMALLEST[dtype] * max(scale, 1))
        lost = np.abs(actual[counted] - expected[counted]) > np.abs(expected[counted]) / 2
        assert lost.sum() <= 2 + lost.size / 4, f"{lost.sum()} of {lost.size} entries are off by more than half."


def check(ours, theirs, *arrays, dtype="float32", second=False):
    """`ours` on tensors of `dtype` against `theirs` in float64: the value, the gradients, and with `second` theirs.

    Floating arrays are rounded to `dtype` and get gradients, under random weights on the result. Others pass as is.
    """
    arrays = [np.asarray(array) for array in arrays]
    mine = [md.tensor(a, dtype, requires_grad=True) if a.dtype.kind == "f" else md.tensor(a) for a in arrays]
    other = [
        torch.tensor(to_numpy(x), requires_grad=True) if x.requires_grad else torch.tensor(x.numpy()) for x in mine
    ]
    result, expected = ours(*mine), theirs(*other)
    assert_close(result, expected, dtype)
    mine, other = [x for x in mine if x.requires_grad], [x for x in other if x.requires_grad]
    for order in range(1 + second):
        if not expected.requires_grad:
            break
        weights = md.tensor(normal(*result.shape, seed=order + 1), result.dtype)
        more = second and order == 0
        found = md.grad(result, mine, more, grad_output=weights)
        wanted = torch.autograd.grad(
            expected, other, torch.tensor(to_numpy(weights)), create_graph=more, materialize_grads=True
        )
        for x, gradient, reference in zip(mine, found, wanted, strict=True):
            assert gradient.dtype == x.dtype
            assert_close(gradient, reference, dtype)
        if more:
            result = sum((gradient * gradient).sum() + x.sum() for x, gradient in zip(mine, found))
            expected = sum((gradient * gradient).sum() + x.sum() for x, gradient in zip(other, wanted))
