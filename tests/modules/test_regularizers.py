"""Dropout and Penalty."""

import numpy as np
import pytest
from oracle import FLOATS, assert_close, normal, to_numpy

import minidl as md
from minidl import functional as F, modules as nn
from minidl.autograd import scaling
from minidl.tensors.operation import with_gradient


@pytest.mark.parametrize("dtype", FLOATS)
def test_dropout_drops_its_share_and_its_gradient_uses_the_same_mask(device, dtype):
    x = md.ones((100, 100), dtype, requires_grad=True)
    first, second = nn.Dropout(0.75)(x), nn.Dropout(0.75)(x)
    first.backward(md.ones_like(first))
    values = to_numpy(first)
    assert first.dtype == x.dtype
    assert set(values.flat) == {0, 4}
    assert (values == 0).mean() == pytest.approx(0.75, abs=0.02)
    assert (values != to_numpy(second)).mean() == pytest.approx(2 * 0.75 * 0.25, abs=0.02)
    np.testing.assert_array_equal(to_numpy(x.grad), values)


def test_a_mask_depends_on_the_seed_but_not_on_layout_or_device(device):
    masks = []
    for x in md.ones((6, 9)), md.ones((9, 6)).T, md.ones((6, 9), device="cpu"):
        md.seed(3)
        masks.append(F.dropout(x).tolist())
    assert masks[0] == masks[1] == masks[2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_dropout2d_drops_whole_planes(device, dtype):
    x = md.ones((8, 16, 3, 5), dtype, requires_grad=True)
    result = nn.Dropout2d(0.5)(x)
    result.backward(md.ones_like(result))
    planes = to_numpy(result).reshape(8, 16, -1)
    assert {tuple(plane) for plane in planes.reshape(128, -1)} == {(0,) * 15, (2,) * 15}
    assert len({tuple(sample) for sample in planes[:, :, 0]}) == 8
    np.testing.assert_array_equal(to_numpy(x.grad), to_numpy(result))


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d])
def test_dropout_at_the_ends_of_its_range_and_in_eval_mode(device, layer):
    x = md.ones((2, 3, 4, 4), requires_grad=True)
    assert layer(0)(x) is x
    assert layer(0.5).eval()(x) is x
    result = layer(1)(x)
    result.sum().backward()
    assert not result.numpy().any()
    assert not x.grad.numpy().any()


def test_dropout_has_a_second_derivative(device):
    x = md.ones(50, requires_grad=True)
    y = F.dropout(x)
    slope = md.grad((y * y).sum(), x, create_graph=True)
    assert_close(md.grad(slope.sum(), x), 2 * y.numpy() ** 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kind", "slope"), [("l1", np.sign), ("l2", lambda x: x)])
def test_penalty_adds_to_the_gradient_in_training_only(device, kind, slope, dtype):
    x, layer = md.tensor(normal(4, 3) * [0, 1, 1], dtype, requires_grad=True), nn.Penalty(kind, weight=2)
    np.testing.assert_array_equal(to_numpy(layer(x)), to_numpy(x))
    assert_close(md.grad(layer(x).sum(), x), 1 + 2 / 4 * slope(to_numpy(x)), dtype)
    assert_close(md.grad(layer.eval()(x).sum(), x), np.ones((4, 3)))


def test_penalty_follows_the_loss_scale_of_its_own_backward_only(device):
    x = md.tensor([[1.0], [-1.0]], requires_grad=True)

    def scaled(loss):
        def rule(grad):
            scaling.current.scale = md.tensor(8.0)
            return grad * 8

        return with_gradient("scale", loss, rule, loss.data * 8)

    scaled(F.penalty(x, weight=1).sum()).backward()
    assert x.grad.tolist() == [[12], [4]]
    assert md.grad(F.penalty(x, weight=1).sum(), x).tolist() == [[1.5], [0.5]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Dropout(1.5), "Dropout.*1.5"),
        (lambda: F.dropout(md.ones(3), float("nan")), "Dropout.*nan"),
        (lambda: nn.Dropout2d()(md.ones((2, 3, 4))), r"Dropout2d.*\(2, 3, 4\)"),
        (lambda: nn.Penalty("l3"), "Penalty.*l3"),
        (lambda: nn.Penalty(weight=-1), "Penalty.*-1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
