"""Batch, instance, layer and group normalisation, as functions and as layers."""

import copy

import numpy as np
import pytest
import torch
from oracle import FLOATS, assert_close, check, normal, to_numpy
from spatial import TF, Draw, check_twins, compare_calls, twins

import minidl as md
from minidl import costs, functional as F, modules as nn, optim


def image(draw, channels):
    return normal(draw.number(1, 3), channels, *draw.sizes(3, 4)) * 2 + 1


def with_parameters(call, draw, x, shape):
    names = draw.of(("weight", "bias"), ("weight", "bias"), ("weight",), ("bias",), ())
    parameters = [normal(*shape, seed=seed) for seed in range(len(names))]

    def with_names(library, x, *given):
        named = dict(zip(names, given))
        if library is TF:  # Some of PyTorch's gradients need a weight wherever there is a bias.
            named.setdefault("weight", torch.ones(shape).double())
        return call(library, x, **named)

    compare_calls(with_names, draw, [x, *parameters])


@pytest.mark.parametrize("seed", range(9))
def test_batch_norm_matches_pytorch(device, seed):
    draw, channels = Draw(seed), (1, 3, 8, 16)[seed % 4]
    x = normal(6, channels) if seed in (0, 7) else image(draw, channels)
    with_parameters(lambda f, x, **named: f.batch_norm(x, None, None, training=True, **named), draw, x, (channels,))


@pytest.mark.parametrize("seed", range(9))
def test_instance_norm_matches_pytorch(device, seed):
    draw, channels = Draw(seed), (1, 3, 8, 4)[seed % 4]
    with_parameters(lambda f, x, **named: f.instance_norm(x, **named), draw, image(draw, channels), (channels,))


@pytest.mark.parametrize("seed", range(9))
def test_layer_norm_matches_pytorch(device, seed):
    draw = Draw(seed)
    x = image(draw, draw.number(1, 3))
    shape = x.shape[-draw.number(1, x.ndim) :]
    with_parameters(lambda f, x, **named: f.layer_norm(x, shape, eps=0.01, **named), draw, x, shape)


@pytest.mark.parametrize("seed", range(9))
def test_group_norm_matches_pytorch(device, seed):
    draw, groups = Draw(seed), (2, 1, 8, 4)[seed % 4]
    x = normal(3, 8) if seed == 0 else image(draw, 8)
    with_parameters(lambda f, x, **named: f.group_norm(x, groups, **named), draw, x, (8,))


@pytest.mark.parametrize("dtype", FLOATS)
def test_running_statistics_normalise_and_pass_gradients(device, dtype):
    mean, variance = normal(3), np.exp(normal(3, seed=1))
    check(
        lambda x, *affine: F.batch_norm(x, md.tensor(mean, "float32"), md.tensor(variance, "float32"), *affine),
        lambda x, *affine: TF.batch_norm(x, torch.tensor(mean), torch.tensor(variance), *affine),
        *(normal(2, 3, 4), normal(3, seed=2), normal(3, seed=3)),
        dtype=dtype,
    )


@pytest.mark.parametrize(
    ("name", "shape", "settings", "named"),
    [
        ("BatchNorm1d", (5, 4), (4,), {}),
        ("BatchNorm1d", (2, 4, 3), (4, 0.1, None), {}),
        ("BatchNorm2d", (2, 4, 3, 2), (4, 1e-3, 0.3, False), {}),
        ("BatchNorm2d", (2, 4, 3, 2), (4,), {"track_running_stats": False}),
        ("BatchNorm3d", (1, 4, 3, 2, 2), (4,), {}),
        ("InstanceNorm2d", (4, 3, 2), (4,), {}),
        ("InstanceNorm2d", (3, 4, 3, 2), (4, 1e-5, 0.2, True, True), {}),
        ("InstanceNorm2d", (4, 3, 2), (4,), {"track_running_stats": True}),
        ("LayerNorm", (2, 3, 4), (4,), {}),
        ("LayerNorm", (2, 3, 4), ([3, 4],), {"bias": False}),
        ("LayerNorm", (4,), (4, 0.1, False), {}),
        ("GroupNorm", (2, 6, 3), (2, 6), {}),
        ("GroupNorm", (2, 6, 3), (3, 6, 0.1, False), {}),
    ],
)
def test_layers_match_pytorchs_in_training_and_then_in_eval_mode(device, name, shape, settings, named):
    fresh, reference = (getattr(library, name)(*settings, **named).state_dict() for library in (nn, torch.nn))
    assert {key: x.tolist() for key, x in fresh.items()} == {key: x.tolist() for key, x in reference.items()}
    ours, theirs = twins(name, *settings, **named)
    for seed, training in enumerate([True, True, True, False]):
        # Not the seed of the result's weights: the gradient along the input itself cancels to rounding errors.
        check_twins(ours.train(training), theirs.train(training), normal(*shape, seed=10 + seed) * 2 + seed)
    ours.reset_parameters()
    assert {key: x.tolist() for key, x in ours.state_dict().items()} == {key: x.tolist() for key, x in fresh.items()}


def test_batch_norm_may_scale_without_shifting(device):
    layer, x = nn.BatchNorm1d(4, bias=False), normal(5, 4)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    assert_close(layer(md.tensor(x, "float32")), (x - x.mean(0)) / (x.var(0) + 1e-5) ** 0.5)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_compiled_step_updates_the_statistics_once_for_each_use(device, momentum):
    ours, theirs = twins("BatchNorm2d", 3, momentum=momentum)
    twice = md.compile(lambda x: ours(ours(x) * x))
    for seed, training in enumerate([True, True, True, False, True]):
        x = torch.tensor(normal(2, 3, 4, 4, seed=seed))
        ours.train(training), theirs.train(training)
        assert_close(twice(md.tensor(x.numpy(), "float32")), theirs(theirs(x) * x))
    for key, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], value)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layer", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_step_with_a_bad_label_leaves_the_statistics_alone(device, layer, compiled):
    model = nn.Sequential(layer(3, affine=True, track_running_stats=True), nn.Flatten())
    optimizer, cost, x = optim.SGD(model.parameters(), lr=0.1), costs.CrossEntropy(), md.randn((2, 3, 2, 2))

    def step(labels):
        optimizer.zero_grad()
        (loss := cost(model(x), labels)).backward()
        optimizer.step()
        return loss

    step = md.compile(step) if compiled else step
    step(md.tensor([0, 1]))
    before = {key: value.tolist() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match="12"):
        step(md.tensor([0, 12])).item()
    assert {key: value.tolist() for key, value in model.state_dict().items()} == before


def test_frozen_or_untracked_statistics_hold_still(device):
    frozen, untracked, x = nn.BatchNorm1d(2).freeze().train(), nn.BatchNorm1d(2), normal(4, 2)
    untracked.track_running_stats = False
    assert_close(frozen(md.tensor(x)), x)
    assert_close(untracked(md.tensor(x)), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
    for layer in (frozen, untracked):
        assert [buffer.tolist() for buffer in layer.buffers()] == [[0, 0], [1, 1], 0]


def test_an_eval_pass_keeps_its_statistics_while_training_moves_them(device):
    layer, x = nn.BatchNorm1d(2), md.tensor(normal(4, 2) * 9, "float32", requires_grad=True)
    result = layer.eval()(x)
    layer.train()(x)
    assert_close(md.grad(result.sum(), x), np.ones((4, 2)))


NORMS = {
    "batch": lambda x: nn.BatchNorm1d(1)(x.reshape(-1, 1)),
    "layer": lambda x: nn.LayerNorm(x.size)(x),
    "group": lambda x: nn.GroupNorm(1, 2)(x.reshape(1, 2, -1)),
    "instance": lambda x: nn.InstanceNorm2d(1)(x.reshape(1, 2, -1)),
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_large_mean_does_not_spoil_the_variance(device, kind):
    result = NORMS[kind](md.tensor([10000.0, 10001, 10002, 10003])).flatten()
    np.testing.assert_allclose(result.numpy(), [-1.34163542, -0.44721181, 0.44721181, 1.34163542], rtol=1e-6)


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_input_has_float32_statistics_and_a_16_bit_result(device, kind, dtype):
    result = NORMS[kind](md.tensor([32000.0, -32000] * 35000, dtype)).flatten()
    assert result.dtype == dtype
    np.testing.assert_array_equal(to_numpy(result), [1, -1] * 35000)


def test_a_16_bit_layer_keeps_running_statistics(device):
    ours, theirs = twins("BatchNorm1d", 3)
    half, x = copy.deepcopy(ours).astype("bfloat16"), normal(8, 3) * 3
    assert_close(half(md.tensor(x, "bfloat16")), theirs(torch.tensor(x)), "bfloat16")
    assert_close(half.running_var, theirs.running_var, "bfloat16")
    assert_close(half.eval()(md.tensor(x, "bfloat16")), theirs.eval()(torch.tensor(x)), "bfloat16")


@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(2), lambda: nn.LayerNorm(2), lambda: nn.GroupNorm(1, 2)])
def test_an_empty_batch_gives_zero_gradients_and_no_nan(device, layer):
    layer = layer()
    result = layer(md.zeros((0, 2), requires_grad=True))
    result.sum().backward()
    assert result.shape == (0, 2) and layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0, 0]
    assert all(np.isfinite(buffer.numpy()).all() for buffer in layer.buffers())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.BatchNorm2d(-1), ValueError, "BatchNorm2d.*num_features"),
        (lambda: nn.BatchNorm2d(3, eps=-1), ValueError, r"eps in \[0, inf\)"),
        (lambda: nn.BatchNorm2d(3, momentum=1.5), ValueError, r"momentum.* in \[0, 1\]"),
        (lambda: nn.BatchNorm2d(3)(md.ones((2, 4, 4, 3))), ValueError, r"\(N, 3, H, W\) but got \(2, 4, 4, 3\)"),
        (lambda: nn.BatchNorm1d(3)(md.ones((2, 3, 4, 4))), ValueError, r"\(N, 3\) or \(N, 3, L\)"),
        (lambda: nn.BatchNorm1d(3)(md.ones((1, 3))), ValueError, "more than one value"),
        (lambda: nn.BatchNorm1d(3)(md.ones((2, 3), "int64")), TypeError, "BatchNorm1d needs floating"),
        (lambda: nn.InstanceNorm2d(3)(md.ones((2, 3, 1, 1))), ValueError, "more than one value"),
        (lambda: nn.InstanceNorm2d(3)(md.ones((2, 3))), ValueError, r"\(3, H, W\)"),
        (lambda: nn.GroupNorm(4, 6), ValueError, "GroupNorm cannot split 6 channels into 4 groups"),
        (lambda: nn.GroupNorm(2, 6)(md.ones((2, 4))), ValueError, r"GroupNorm\(2, 6\).*\(2, 4\)"),
        (lambda: nn.LayerNorm(()), ValueError, "normalized_shape"),
        (lambda: nn.LayerNorm(4)(md.ones((4, 3))), ValueError, r"ends in \(4,\) but got \(4, 3\)"),
        (lambda: F.layer_norm(md.ones((4, 3)), 3, md.ones((1,))), ValueError, r"weight of \(3,\) but got \(1,\)"),
        (lambda: F.batch_norm(md.ones((4, 3)), None, None), ValueError, "running_mean and running_var"),
        (lambda: F.group_norm(md.ones((4,)), 2), ValueError, "batch axis"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(("groups", "affine"), [(2, True), (6, True), (1, False)])
def test_group_norm_with_the_channels_last(device, groups, affine, dtype):
    def norm(functions):
        return lambda x, *parameters: functions.group_norm(x.permute(0, 3, 1, 2), groups, *parameters)

    parameters = [normal(6), normal(6, seed=1)] * affine
    check(norm(F), norm(TF), normal(3, 4, 5, 6) + normal(6), *parameters, dtype=dtype, second=dtype == "float64")
    x = md.tensor(10_000 + np.arange(4).reshape(1, 1, 2, 2), "float32").permute(0, 3, 1, 2)
    assert_close(F.group_norm(x, 1).permute(0, 2, 3, 1).flatten(), [-1.34163542, -0.44721181, 0.44721181, 1.34163542])
