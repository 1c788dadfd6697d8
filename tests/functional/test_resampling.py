"""Resizing and padding."""

import numpy as np
import pytest
import torch
from oracle import assert_close, check, normal
from spatial import TF, Draw, check_twins, compare, twins

import minidl as md
from minidl import functional as F, modules as nn

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@pytest.mark.parametrize("seed", range(18))
def test_interpolation_matches_pytorch(device, seed):
    draw = Draw(seed)
    settings = {"mode": LINEAR[draw.rank], "align_corners": draw.flag()} if seed % 2 else {}
    if draw.flag():
        settings["size"] = draw.sizes(1, 9)
    else:
        settings |= {"scale_factor": draw.of(2, 0.5, 1.7, 3), "recompute_scale_factor": draw.flag()}
    compare("interpolate", draw, [normal(2, draw.of(1, 3, 8), *draw.sizes(2, 5))], **settings)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("factors", [(1.1, 2.1), (2.1, 0.9)])
def test_a_factor_that_is_rounded_still_sets_the_sampling(device, mode, factors):
    x = normal(1, 2, 130, 7).astype(np.float32)  # PyTorch rounds the factor of a small image if it is near 2.
    found = F.interpolate(md.tensor(x), scale_factor=factors, mode=mode)
    assert_close(found, TF.interpolate(torch.tensor(x), scale_factor=factors, mode=mode))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_an_image_that_keeps_its_size_is_unchanged(device, mode):
    x = normal(1, 2, 4, 7)
    assert F.interpolate(md.tensor(x), scale_factor=1.1, mode=mode).tolist() == x.tolist()


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("seed", [0, 1, 2, 4, 8])
def test_padding_matches_pytorch(device, seed, mode):
    draw = Draw(seed)
    amounts = [draw.number(0 if mode == "circular" else -1, 3) for _ in range(2 * draw.rank)]
    value = draw.of(None, 2.5) if mode == "constant" else None
    compare("pad", draw, [normal(2, 3, *draw.sizes(4, 5))], amounts, mode, value)


def test_any_axis_and_dtype_can_be_padded(device):
    x = np.arange(6).reshape(2, 3) + 2**40
    for mode, theirs in [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]:
        assert F.pad(md.tensor(x), (2, 1, 0, 1), mode).tolist() == np.pad(x, ((0, 1), (2, 1)), theirs).tolist()
    assert F.pad(md.tensor(x), (1, 0), value=-7).tolist() == np.pad(x, ((0, 0), (1, 0)), constant_values=-7).tolist()
    assert F.pad(md.tensor([False]), (1, 0), value=True).tolist() == [True, False]
    assert F.pad(md.zeros((0,)), (1, 1), value=3).tolist() == [3, 3]
    labels = F.interpolate(md.tensor([[[1, 200]]], "uint8"), scale_factor=2)
    assert (labels.dtype, labels.tolist()) == ("uint8", [[[1, 1, 200, 200]]])


def test_an_empty_batch_is_resized(device):
    ours, theirs = (lambda x, f=library: f.interpolate(x, 5, mode="bilinear") for library in (F, TF))
    check(ours, theirs, normal(0, 2, 3, 3))


@pytest.mark.parametrize("settings", [(None, 2), ((7, 3), None, "bilinear", True)])
def test_upsample_matches_pytorchs(device, settings):
    check_twins(*twins("Upsample", *settings), normal(2, 3, 4, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Upsample(), ValueError, "Upsample needs either size or scale_factor"),
        (lambda: nn.Upsample(4, 2), ValueError, "either size or scale_factor"),
        (lambda: nn.Upsample(4, mode="lanczos"), ValueError, "'lanczos'"),
        (lambda: nn.Upsample(4, align_corners=True), ValueError, "only in the linear and cubic modes"),
        (lambda: F.interpolate(md.ones((1, 1, 4)), 2, mode="bilinear"), ValueError, r"\(N, C, H, W\)"),
        (lambda: F.interpolate(md.ones((1, 1, 4)), scale_factor=0.1), ValueError, "at least one pixel"),
        (lambda: F.interpolate(md.ones((1, 1, 4), "int32"), 2, mode="linear"), TypeError, "floating"),
        (lambda: F.pad(md.ones((2, 3)), (1, 1, 1)), ValueError, "pair"),
        (lambda: F.pad(md.ones((2, 3)), (1.5, 1)), TypeError, "pad needs whole numbers"),
        (lambda: F.pad(md.ones((2, 3)), (1, 1), "edge"), ValueError, "'edge'"),
        (lambda: F.pad(md.ones((2, 3)), (3, 0), "reflect"), ValueError, "Pad by less"),
        (lambda: F.pad(md.ones((2, 3)), (1, 0), "reflect", 1), ValueError, "only in constant mode"),
        (lambda: F.pad(md.ones((2, 3)), (-2, -2)), ValueError, "cannot crop"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
