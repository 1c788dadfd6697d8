"""Einstein sums, norms, rearrangements, scattering and sampling, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from oracle import assert_close, check, normal

import minidl as md

X, M, V = normal(2, 3, 4), normal(3, 4), normal(4)
INDEX = np.array([[0, 2, 2, 1], [0, 1, 2, 1]])
CASES = {
    "tril": (lambda x: md.tril(x, 1), lambda x: x.tril(1), X),
    "triu": (lambda x: md.triu(x, -1), lambda x: x.triu(-1), X),
    "flip": (lambda x: md.flip(x, (0, 2)), lambda x: x.flip(0, 2), X),
    "roll": (lambda x: md.roll(x, (1, -5), (0, 2)), lambda x: x.roll((1, -5), (0, 2)), X),
    "repeat": (lambda x: md.repeat(x, (2, 1, 3)), lambda x: x.repeat(2, 1, 3), M),
    "repeat_interleave": (lambda x: md.repeat_interleave(x, 2, 1), lambda x: x.repeat_interleave(2, 1), X),
    "chunk": (lambda x: md.chunk(x, 2, 1)[1], lambda x: x.chunk(2, 1)[1], X),
    "unbind": (lambda x: md.unbind(x, -1)[2], lambda x: x.unbind(-1)[2], X),
    "meshgrid": (lambda a, b: md.meshgrid(a, b)[0], lambda a, b: torch.meshgrid(a, b, indexing="ij")[0], V, V[:3]),
    "masked_fill": (lambda x, m: md.masked_fill(x, m, -2.0), lambda x, m: x.masked_fill(m, -2.0), X, M > 0),
    "scatter_add": (
        lambda x, i, s: md.scatter_add(x, 0, i, s),
        lambda x, i, s: x.scatter_add(0, i, s),
        M,
        INDEX,
        X[0, :2],
    ),
    "scatter": (lambda x, i, s: md.scatter(x, 0, i, s), lambda x, i, s: x.scatter(0, i, s), M, INDEX[:1], X[0, :1]),
    "index_add": (lambda x, i, s: md.index_add(x, 1, i, s), lambda x, i, s: x.index_add(1, i, s), M, INDEX[0], X[0]),
    "cumprod": (lambda x: md.cumprod(x, 1), lambda x: x.cumprod(1), normal(2, 7) * (np.arange(7) != 3)),
    "norm": (lambda x: md.norm(x, 2, (0, 2)), lambda x: x.norm(2, (0, 2)), X),
    "norm 1.5": (lambda x: md.norm(x, 1.5, 1, True), lambda x: x.norm(1.5, 1, True), X),
    "norm inf": (lambda x: md.norm(x, math.inf), lambda x: x.norm(math.inf), X),
    "norm of 0": (md.norm, torch.norm, M * 0),
    "cdist": (md.cdist, torch.cdist, X, X[0]),
    "cosine": (lambda a, b: md.cosine_similarity(a, b, -1), lambda a, b: torch.cosine_similarity(a, b, -1), X, V),
    "atan2": (md.atan2, torch.atan2, X, M),
    "rsqrt": (md.rsqrt, torch.rsqrt, abs(X)),
    "round": (md.round, torch.round, np.array([-2.5, -1.5, -0.4, 0.5, 1.5, 2.5, 2.51])),
    "nan_to_num": (lambda x: md.nan_to_num(x, 1, 2, 3), lambda x: x.nan_to_num(1, 2, 3), [np.nan, np.inf, -np.inf, 4]),
    "nonzero": (md.nonzero, torch.nonzero, X > 0),
    "unique": (lambda x: md.unique(x, True, True)[1], lambda x: x.unique(True, True)[1], INDEX * 3),
    "bincount": (md.bincount, torch.bincount, INDEX[0]),
    "searchsorted": (md.searchsorted, torch.searchsorted, np.array([0, 1, 1, 5]), INDEX),
    "eye": (lambda: md.eye(2, 3), lambda: torch.eye(2, 3)),
    "linspace": (lambda: md.linspace(-1, 2, 7), lambda: torch.linspace(-1, 2, 7)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    check(*CASES[name])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bik,bkj->bij", [(2, 3, 4), (2, 4, 5)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 2)]),
        ("iij->ji", [(3, 3, 2)]),
        ("ii", [(3, 3)]),
        ("i, j -> j i", [(3,), (2,)]),
        ("bhqd,bkd->bhk", [(2, 3, 4, 1), (1, 5, 6)]),
        ("ij,j->i", [(3, 0), (0,)]),
    ],
)
def test_einsum(device, equation, shapes):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check(lambda *x: md.einsum(equation, *x), lambda *x: torch.einsum(equation, *x), *arrays, second=True)


def test_atan2_on_the_axes_and_at_infinity(device):
    edges = np.array([-np.inf, -1, -1e-30, -0.0, 0.0, 1e-30, 1, np.inf, np.nan], np.float32)
    assert_close(md.atan2(md.tensor(edges[:, None]), md.tensor(edges)), np.arctan2(edges[:, None], edges))


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_in_proportion_and_afresh_when_compiled(device, replacement):
    weights = md.broadcast_to(md.tensor([1.0, 0.0, 3.0, 4.0]), (4000, 4))
    draw = md.compile(lambda weights: md.multinomial(weights, 2, replacement))
    first, second = draw(weights).numpy(), draw(weights).numpy()
    np.testing.assert_allclose(np.bincount(first[:, 0]) / 4000, [1 / 8, 0, 3 / 8, 1 / 2], atol=0.03)
    assert (first != 1).all() and (first != second).any() and (first[:, 0] == first[:, 1]).any() == replacement


def test_bernoulli_follows_its_probabilities(device):
    means = md.bernoulli(md.broadcast_to(md.tensor([0.0, 0.3, 1.0]), (4000, 3))).mean(0).tolist()
    assert means == [0, pytest.approx(0.3, abs=0.03), 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: md.einsum("ij,ij", x, x.T), "sizes 3 and 4"),
        (lambda x: md.einsum("i->i", x), "a letter for each axis"),
        (lambda x: md.repeat(x, 2), "repeat_interleave"),
        (lambda x: md.masked_fill(x, x, 0), "boolean mask"),
        (lambda x: md.scatter(x, 0, md.zeros((1, 5), "int64"), 1.0), "index that fits"),
        (lambda x: md.scatter_add(x, 0, md.full((1, 4), 3), x).numpy(), "out of range"),
        (lambda x: md.multinomial(x, 1).numpy(), "weights >= 0"),
        (lambda x: md.multinomial(x * 0, 1).numpy(), "positive weights"),
        (lambda x: md.bernoulli(x).numpy(), "probabilities"),
        (lambda x: md.compile(md.nonzero)(x), "on the host"),
    ],
)
def test_bad_input_is_named(device, call, message):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        call(md.tensor(M, "float32"))
