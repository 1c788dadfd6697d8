"""Convolutions and their transposes, as functions and as layers."""

import copy

import numpy as np
import pytest
import torch
from oracle import assert_close, check, normal, to_numpy
from spatial import TF, Draw, check_twins, compare, twins

import minidl as md
from minidl import functional as F, modules as nn, optim
from minidl.backend.core.layout import channels_last, same_strides

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def is_channels_last(x):
    return same_strides(x.shape, x.element_strides, channels_last(x.shape))


@pytest.mark.parametrize("seed", range(18))
def test_convolution_matches_pytorch(device, seed):
    draw = Draw(seed)
    groups, channels = draw.of((1, 1), (1, 3), (1, 8), (1, 9), (2, 4), (3, 1))
    taps, stride, dilation, padding = draw.sizes(1, 3), draw.sizes(1, 3), draw.sizes(1, 2), draw.sizes(0, 3)
    if seed % 4 == 0:
        stride, padding = 1, draw.of("same", "same", "valid")
    x = normal(draw.number(1, 3), groups * channels, *draw.sizes(5, 8))
    weight = normal(groups * draw.number(1, 4), channels, *taps) / 4
    bias = [normal(len(weight))] * draw.flag()
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    compare(f"conv{draw.rank}d", draw, [x, weight, *bias], **settings)


@pytest.mark.parametrize("seed", range(18))
def test_transposed_convolution_matches_pytorch(device, seed):
    draw = Draw(seed)
    groups, stride, dilation = draw.number(1, 2), draw.sizes(1, 3), draw.sizes(1, 3)
    x = normal(draw.number(1, 2), groups * draw.of(1, 3, 8), *draw.sizes(3, 4))
    weight = normal(x.shape[1], draw.number(1, 3), *draw.sizes(1, 3)) / 4
    bias = [normal(groups * weight.shape[1])] * draw.flag()
    extras = draw.sizes(0, np.maximum(stride, dilation) - 1)
    settings = {"stride": stride, "padding": draw.sizes(0, 1), "output_padding": extras, "dilation": dilation}
    compare(f"conv_transpose{draw.rank}d", draw, [x, weight, *bias], groups=groups, **settings)


@pytest.mark.parametrize("channels", [2, 8])
@pytest.mark.parametrize("batch", [(), (0,)])
def test_one_image_and_an_empty_batch(device, batch, channels):
    arrays = normal(*batch, channels, 5, 4), normal(channels, channels, 3, 2), normal(channels)
    check(F.conv2d, TF.conv2d, *arrays)
    check(F.conv_transpose2d, TF.conv_transpose2d, *arrays)


@pytest.mark.parametrize("channels", [2, 8])
def test_float64_keeps_its_precision(device, channels):
    check(F.conv2d, TF.conv2d, normal(2, channels, 5, 4), normal(3, channels, 3, 2), dtype="float64")


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("Conv1d", (4, 6, 3, 2, 1, 2, 2), {}),
        ("Conv2d", (4, 3, (2, 3)), {"padding": "same", "bias": False}),
        ("Conv2d", (4, 3, (2, 3)), {"padding": "same", "padding_mode": "reflect"}),
        ("Conv2d", (4, 3, 3), {"padding": (1, 2), "padding_mode": "circular"}),
        ("Conv3d", (4, 4, 2), {"padding": (0, 1, 2), "padding_mode": "replicate", "groups": 4}),
        ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2, False, 2), {}),
        ("ConvTranspose2d", (4, 3, 4, 2, 1), {}),
        ("ConvTranspose3d", (4, 2, (1, 2, 3)), {"stride": (2, 1, 1)}),
    ],
)
def test_layers_match_pytorchs(device, name, settings, named):
    check_twins(*twins(name, *settings, **named), normal(2, 4, *(5, 6, 4)[: int(name[-2])]))


@pytest.mark.parametrize("size", [(7, 10), (2, 3, 8, 9)])
def test_output_size_picks_the_output_padding(device, size):
    check_twins(*twins("ConvTranspose2d", 2, 3, 3, stride=2), normal(2, 2, 3, 4), output_size=size)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_initial_weights_have_pytorchs_distribution(device, name):
    ours, theirs = (getattr(library, name)(8, 400, 3, groups=2) for library in (nn, torch.nn))
    torch.manual_seed(0)
    theirs.reset_parameters()
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        for statistic in (np.std, np.min, np.max):
            assert statistic(to_numpy(mine)) == pytest.approx(statistic(to_numpy(other)), rel=0.1)


@pytest.mark.parametrize("channels", [3, 8])
def test_weights_activations_and_gradients_stay_channels_last_and_16_bit(device, channels):
    model = nn.Sequential(
        nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)
    )
    optimizer, values = optim.Adam(model.parameters()), [md.randn((2, channels, 10, 10))]
    with md.autocast("bfloat16"):
        for layer in model:
            values.append(layer(values[-1]))
    loss = (values[-1] ** 2).sum()
    for x in (*values[1:], *md.grad(loss, values[1:], retain_graph=True)):
        assert x.dtype == "bfloat16" and is_channels_last(x)
    loss.backward()
    optimizer.step()
    weight = model[0].weight
    assert weight.grad.dtype == "float32"
    assert all(map(is_channels_last, (weight, weight.grad, copy.deepcopy(model).astype("float16")[0].weight)))


@pytest.mark.parametrize("channels", [3, 8])
def test_input_is_cast_to_the_weights_dtype(device, channels):
    ours, theirs = twins("Conv2d", channels, 2, 3)
    x = md.tensor(normal(1, channels, 4, 4), "float64", requires_grad=True)
    result = ours(x)
    assert (result.dtype, md.grad(result.sum(), x).dtype) == ("float32", "float64")
    assert_close(result, theirs(torch.tensor(x.numpy())))


def test_a_pixel_that_is_not_finite_spoils_only_its_windows(device):
    x = normal(1, 1, 6, 6)
    x[0, 0, 3, 1] = np.inf
    result = F.conv2d(md.tensor(x, "float32"), md.ones((1, 1, 3, 3)))
    assert_close(result, TF.conv2d(torch.tensor(x), torch.ones(1, 1, 3, 3).double()))


def test_repr_shows_the_settings_that_were_chosen():
    assert repr(nn.Conv2d(3, 8, 3, padding=1, bias=False)) == "Conv2d(3, 8, (3, 3), padding=(1, 1), bias=False)"
    assert repr(nn.ConvTranspose1d(4, 2, 3, stride=2, groups=2)) == "ConvTranspose1d(4, 2, (3,), stride=(2,), groups=2)"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Conv2d(4, 6, 3, groups=4), ValueError, "Conv2d cannot split 6 channels into 4 groups"),
        (lambda: nn.Conv2d(4, 6, 3, groups=0), ValueError, "Conv2d.*groups >= 1"),
        (lambda: nn.Conv2d(0, 6, 3), ValueError, "in_channels"),
        (lambda: nn.Conv2d(4, 6, (3, 3, 3)), ValueError, "kernel_size.*each of 2 axes"),
        (lambda: nn.Conv2d(4, 6, 1.5), TypeError, "whole numbers as kernel_size"),
        (lambda: nn.Conv1d(4, 6, 3, stride=0), ValueError, "Conv1d.*stride"),
        (lambda: nn.Conv2d(4, 6, 3, padding=-1), ValueError, "padding >= 0"),
        (lambda: nn.Conv2d(4, 6, 3, padding="full"), ValueError, '"same" or "valid"'),
        (lambda: nn.Conv2d(4, 6, 3, 2, "same"), ValueError, "only with stride 1"),
        (lambda: nn.Conv2d(4, 6, 3, padding_mode="edge"), ValueError, "padding_mode.*'edge'"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, padding_mode="reflect"), ValueError, "only the padding_mode"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, output_padding=2), ValueError, "output_padding below"),
        (lambda: nn.ConvTranspose1d(1, 1, 3, 2)(md.ones((1, 3)), (9,)), ValueError, r"from \(7,\) to \(8,\)"),
        (lambda: nn.ConvTranspose1d(1, 1, 1, padding=2)(md.ones((1, 3))), ValueError, "less padding"),
        (lambda: nn.Conv2d(3, 6, 3)(md.ones((2, 8, 8, 3))), ValueError, r"\(N, 3, H, W\) but got \(2, 8, 8, 3\)"),
        (
            lambda: nn.Conv2d(3, 6, 3, padding=1, padding_mode="reflect")(md.ones((2, 8, 8, 3))),
            ValueError,
            r"got \(2, 8, 8, 3\). Channels come second",
        ),
        (lambda: nn.Conv2d(3, 6, 3)(md.ones((2, 192))), ValueError, r"\(N, C, H, W\).*\(2, 192\)"),
        (lambda: nn.Conv2d(3, 6, 3)(md.ones((2, 3, 2, 8))), ValueError, "cannot fit a kernel"),
        (lambda: nn.Conv2d(3, 6, 3)(md.ones((2, 3, 8, 8), "uint8")), TypeError, "floating input but got uint8"),
        (lambda: nn.Conv2d(3, 6, 3)(np.ones((2, 3, 8, 8))), TypeError, "md.tensor"),
        (lambda: F.conv1d(md.ones((2, 3)), md.ones((2, 2))), ValueError, "weight with 3 axes"),
        (lambda: F.conv1d(md.ones((2, 3)), md.ones((2, 2, 1)), md.ones((3,))), ValueError, r"bias of shape \(2,\)"),
        (lambda: F.conv1d(md.ones((2, 3)), md.ones((3, 1, 1)), groups=2), ValueError, "groups that divide"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("layer", [lambda: nn.Conv2d(3, 6, 3), lambda: nn.BatchNorm2d(3)])
def test_input_on_another_device_is_refused(gpu, layer):
    with pytest.raises(ValueError, match="inputs on cpu but weights on cuda"):
        layer()(md.ones((2, 3, 8, 8), device="cpu"))
