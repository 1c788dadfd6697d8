"""Strided views, and writes in place, with and without gradients."""

import numpy as np
import pytest
import torch
from oracle import check, normal

import minidl as md
from minidl.backend.core import dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL.values(), ids=str)
def test_arithmetic_on_awkward_views_matches_numpy(device, dtype):
    values = np.random.default_rng(0).integers(0, 4, (37, 41)).astype(dtype)
    x = md.tensor(values)
    for combine in (
        lambda a: a.reshape(-1)[1:] * a.reshape(-1)[:-1],
        lambda a: a[::-1, ::-2] + a[:, :1] * a[3, :21],
        lambda a: a[:, 3:40].T + a[:, :37],
    ):
        found = combine(x).numpy()
        assert found.dtype == dtype
        np.testing.assert_array_equal(found.astype(float), combine(values).astype(float))


def test_random_chains_of_views_match_numpy():
    rng = np.random.default_rng(0)
    for _ in range(150):
        values = np.arange(120.0).reshape(4, 5, 6)
        leaf = x = md.tensor(values, requires_grad=True)
        for _ in range(3):
            order = rng.permutation(values.ndim).tolist()
            index = tuple(slice(rng.choice([None, 1, -1]), None, rng.choice([1, 1, -1, 2])) for _ in order)
            values, x = values.transpose(order)[index], x.permute(order)[index]
            shape = [values.shape, (values.size,), (1, *values.shape[::-1])][rng.integers(3)]
            values, x = values.reshape(shape), x.reshape(shape)
        np.testing.assert_array_equal(x.numpy(), values, strict=True)
        expected = np.where(np.isin(np.arange(120), values), np.arange(120), 0)
        assert md.grad(x, leaf, grad_output=md.tensor(values)).flatten().tolist() == expected.tolist()


def overlapping(x):
    x[1:] += x[:-1]
    x[:] = x[::-1]
    x *= x.T
    x -= x[0]
    return x


def test_overlapping_writes_match_numpy(device):
    values = np.random.default_rng(0).integers(0, 9, (67, 67))
    np.testing.assert_array_equal(overlapping(md.tensor(values)).numpy(), overlapping(values))


def test_overlapping_writes_have_gradients(device):
    assert md.gradcheck(lambda x: overlapping(x.clone()), md.tensor(normal(3, 3)))


def through_a_view(x, y):
    z = x * 2
    earlier, row = z[:, 1:], z[1]
    row += y
    z[0, ::2] = 5
    return earlier * earlier + z[:, :-1]


def into_a_constant(x, y):
    z = x.detach() * 0
    column = z.T[2]
    z[1:] = y * y
    z[0] = x[2]
    return z * column[:, None]


@pytest.mark.parametrize("program", [through_a_view, into_a_constant])
def test_writes_under_autograd_match_pytorch(device, program):
    check(program, program, normal(3, 4), normal(4), dtype="float64", second=True)


def test_a_taped_write_drops_leading_axes_of_size_one(device):
    def program(x, y):
        z = x * 1
        z[0] = y
        return z

    check(program, program, normal(3, 4), normal(1, 1, 4))


def test_shape_methods_match_pytorch(device):
    def program(x):
        return x.permute(2, 0, 1).flatten(1).unsqueeze(-1).swapaxes(0, 1).squeeze()[None, ..., 1::2].reshape(-1, 4).T

    check(program, program, normal(2, 3, 4), second=True)
    check(lambda x: md.broadcast_to(x, (2, 3, 4)), lambda x: torch.broadcast_to(x, (2, 3, 4)), normal(3, 1))


def test_views_share_memory_and_copies_do_not(device):
    x = md.zeros((2, 3))
    shared, own = [x.T, x.reshape(6), x.detach(), x[::-1]], [x.clone(), x.T.reshape(6), md.tensor(x), x[[0, 1]]]
    x += 1
    assert [one.sum().item() for one in shared + own] == [6] * 4 + [0] * 4


def test_a_leaf_changes_in_place_only_without_gradients(device):
    x = md.ones(3, requires_grad=True)
    for index in (slice(None), 0, [0], np.ones(3, bool)):
        with pytest.raises(RuntimeError, match="no_grad"):
            x[index] = 2
    with md.no_grad():
        x[1:] += 1
    assert x.tolist() == [1, 2, 2] and x.requires_grad


def test_a_view_taken_without_gradients_cannot_change_a_taped_tensor_unseen(device):
    x = md.ones(3, requires_grad=True)
    y, constant = x * 2, md.zeros(3)
    with md.no_grad():
        untaped, part = y[1:], constant[1:]
    assert not untaped.requires_grad
    with pytest.raises(RuntimeError, match="taken under md.no_grad"):
        untaped *= 3
    part += y[1:]
    assert md.grad(constant.sum(), x).tolist() == [0, 2, 2]


def test_bad_shapes_are_refused(device):
    x = md.ones((2, 3))
    for action in (lambda: x.reshape(4, -1), lambda: x.squeeze(0), lambda: x.permute(0, 0), lambda: x[0].copy_(x)):
        with pytest.raises(ValueError, match=r"\(2, 3\)"):
            action()
    with pytest.raises(IndexError, match="Index 2"):
        x[2]
    with pytest.raises(TypeError, match="permute.*swapaxes"):
        x.transpose(0, 1)


@pytest.mark.parametrize(
    "cuts",
    [
        [np.s_[:, 0], np.s_[:, 2], np.s_[:, 1], np.s_[:, 3]],
        [np.s_[..., ::2], np.s_[..., 1::2]],
        [np.s_[:, :3], np.s_[:, 1:]],
        [np.s_[0], np.s_[0], np.s_[...], np.s_[:, 1], np.s_[...], np.s_[:0]],
        [np.s_[..., :1], np.s_[..., 1:4], np.s_[..., 5:]],
        [np.s_[0], np.s_[2]],
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradients_of_slices_add_up(device, cuts, dtype):
    def function(x):
        return sum((x[cut] * x[cut] * (number + 1)).sum() for number, cut in enumerate(cuts))

    check(function, function, normal(3, 4, 6), dtype=dtype, second=dtype == "float32")
