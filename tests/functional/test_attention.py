"""Scaled dot-product attention beside PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from oracle import FLOATS, assert_close, check, normal

import minidl as md
from minidl import functional as F
from minidl.backend.calls import attention

attend = F.scaled_dot_product_attention
SHAPES = {
    "square": ((2, 3, 24, 16),) * 3,
    "odd": ((3, 2, 37, 64), (3, 2, 53, 64), (3, 2, 53, 64)),
    "narrow": ((2, 2, 5, 3), (2, 2, 7, 3), (2, 2, 7, 6)),
    "one query": ((2, 4, 1, 32), (2, 4, 19, 32), (2, 4, 19, 32)),
    "one key": ((2, 2, 6, 8), (2, 2, 1, 8), (2, 2, 1, 8)),
    "matrices": ((9, 8), (11, 8), (11, 16)),
    "five axes": ((2, 3, 2, 9, 8), (2, 1, 2, 9, 8), (2, 1, 2, 9, 8)),
}


def both(**options):
    return (lambda *x: attend(*x, **options)), (lambda *x: TF.scaled_dot_product_attention(*x, **options))


def operands(*shapes):
    return [normal(*shape, seed=number) for number, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", [name for name in SHAPES if name != "one key"])
def test_values_and_gradients(device, name, causal, dtype):
    if name != "one query" or not causal:
        check(*both(is_causal=causal), *operands(*SHAPES[name]), dtype=dtype)


def test_one_key_gives_its_value(device):
    q, k, v = (md.tensor(one, "bfloat16") for one in operands(*SHAPES["one key"]))
    np.testing.assert_array_equal(attend(q, k, v).numpy(), np.broadcast_to(v.numpy(), q.shape))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("shape", [(37, 53), (3, 1, 1, 53), (1, 2, 37, 53), (3, 2, 37, 53)])
@pytest.mark.parametrize("learned", [False, True])
def test_masks(device, shape, learned, dtype):
    mask = normal(*shape) if learned else normal(*shape) > -0.5
    check(*both(scale=0.2), *operands(*SHAPES["odd"]), mask, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_query_that_sees_no_key_gives_zeros(device, dtype):
    mask = np.tril(np.ones((24, 24), bool), -1)
    check(*both(), *operands(*SHAPES["square"]), mask, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grouped_heads(device, dtype):
    check(*both(enable_gqa=True, is_causal=True), *operands((2, 6, 20, 16), *[(2, 2, 20, 16)] * 2), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("compiled", [False, True])
def test_views_of_one_product(device, dtype, compiled):
    def run(x, attend):
        q, k, v = x.reshape(2, 21, 3, 4, 16).permute(2, 0, 3, 1, 4)
        return attend(q, k, v, is_causal=True).swapaxes(1, 2).reshape(2, 21, 64)

    def gradient(x):
        return md.grad((run(x, attend).astype("float32") ** 2).sum(), x)

    x = md.tensor(normal(2, 21, 192), dtype, requires_grad=True)
    other = torch.tensor(x.numpy().astype(np.float64), requires_grad=True)
    (run(other, TF.scaled_dot_product_attention) ** 2).sum().backward()
    assert_close((md.compile(gradient) if compiled else gradient)(x), other.grad, dtype)


def test_queries_taken_in_blocks(device, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 1)
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 8)
    shapes = (1, 4, 29, 6), (1, 2, 31, 6), (1, 2, 31, 6)
    check(*both(is_causal=True, enable_gqa=True), *operands(*shapes))
    check(*both(enable_gqa=True), *operands(*shapes), normal(29, 31))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_drops_the_same_weights_backwards(device, dtype):
    q, k = (md.zeros((2, 3, 32, 32), dtype) for _ in range(2))
    v = md.tensor(np.broadcast_to(np.eye(32), q.shape), dtype, requires_grad=True)
    md.seed(1)
    weights = attend(q, k, v, dropout_p=0.25)
    kept = weights.numpy().astype(float) * 32 * 0.75
    np.testing.assert_allclose(kept, kept.round(), atol=0.01)
    assert kept.round().max() == 1 and abs(kept.mean() - 0.75) < 0.03
    assert_close(md.grad(weights.sum(), v)[..., 0], weights.numpy().astype(float).sum(2), dtype)
    assert not np.array_equal(attend(q, k, v, dropout_p=0.25).numpy(), weights.numpy())
    md.seed(1)
    np.testing.assert_array_equal(attend(q, k, v, dropout_p=0.25).numpy(), weights.numpy())


def test_gradients_have_the_same_bits_every_time(device):
    size = 64 if device == "cpu" else 1024
    inputs = [md.tensor(one, "bfloat16", requires_grad=True) for one in operands(*[(2, 4, size, 64)] * 3)]
    first, second = (md.grad((attend(*inputs, is_causal=True) ** 2).sum(), inputs) for _ in range(2))
    for one, other in zip(first, second):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def test_empty_operands(device):
    assert attend(md.zeros((0, 2, 3, 4)), md.zeros((0, 2, 5, 4)), md.zeros((0, 2, 5, 6))).shape == (0, 2, 3, 6)
    assert not attend(md.ones((3, 4)), md.ones((0, 4)), md.ones((0, 6))).numpy().any()


def test_bad_input_is_refused():
    x = md.ones((2, 4, 3, 8))
    with pytest.raises(ValueError, match=r"needs shapes \(..., L, D\)"):
        attend(x, x[..., :4], x)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        attend(x, x[:, :2], x[:, :2])
    with pytest.raises(ValueError, match="broadcasts to the scores"):
        attend(x, x, x, md.ones((3, 4)))
    with pytest.raises(TypeError, match="boolean or floating"):
        attend(x, x, x, md.ones((3, 3), "int64"))


def test_what_lies_beside_a_masks_rows_is_never_used(device):
    for size in (3 * 37 * 56, 37 * 56):  # The blocks that the masks will get.
        md.full((size,), np.nan, "bfloat16")
    for shape in ((3, 1, 1, 53), (37, 53)):
        check(*both(), *operands(*SHAPES["odd"]), normal(*shape) > -0.5, dtype="bfloat16")


@pytest.mark.parametrize("length", [64, 200])
@pytest.mark.parametrize("causal", [False, True])
def test_padding_that_all_queries_share(device, length, causal):
    real = np.arange(length) < np.array([length, 9, length - 13]).reshape(3, 1, 1, 1)
    visible = torch.ones(length, length, dtype=torch.bool).tril(0 if causal else length)
    check(
        lambda *x: attend(*x, is_causal=causal),
        lambda q, k, v, mask: TF.scaled_dot_product_attention(q, k, v, mask & visible),
        *operands(*[(3, 2, length, 64)] * 3),
        real,
        dtype="bfloat16",
    )


def test_dropout_under_padding_drops_the_same_weights_backwards(device):
    q, k = (md.zeros((2, 3, 32, 32), "bfloat16") for _ in range(2))
    v = md.tensor(np.broadcast_to(np.eye(32), q.shape), "bfloat16", requires_grad=True)
    weights = attend(q, k, v, md.tensor(np.arange(32) < np.array([32, 16]).reshape(2, 1, 1, 1)), dropout_p=0.25)
    found = weights.numpy().astype(float)
    assert found[1, ..., :16].any() and not found[1, ..., 16:].any()
    assert_close(md.grad(weights.sum(), v)[..., 0], found.sum(2), "bfloat16")
