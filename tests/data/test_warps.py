"""Crops, turns, colours and mixtures, read back from images whose pixels say where they came from."""

import numpy as np
import pytest

import minidl as md
from minidl import data

GRID = np.broadcast_to(np.mgrid[:32, :48].astype("float32"), (200, 2, 32, 48))
COLOURS = np.broadcast_to(np.random.default_rng(0).uniform(size=(3, 4, 4)).astype("float32"), (200, 3, 4, 4))


def changed(images, **settings):
    return data.Augment(**settings)(md.tensor(images)).numpy()


def test_crops_lie_inside_and_have_the_asked_areas_and_shapes(device):
    found = changed(GRID, crop=(0.2, 0.7), size=(8, 12), flip=True)
    tall, wide = (found[:, 0, 5, 0] - found[:, 0, 4, 0]) * 8 / 32, (found[:, 1, 0, 5] - found[:, 1, 0, 4]) * 12 / 48
    area, stretch = abs(tall * wide), abs(wide / tall)
    assert 0.199 < area.min() < 0.23 and 0.67 < area.max() < 0.701 and 60 < (wide < 0).sum() < 140
    assert 0.749 < stretch.min() < 0.8 and 1.25 < stretch.max() < 1.334
    np.testing.assert_allclose(np.diff(found, 2, axis=2), 0, atol=1e-3)
    np.testing.assert_allclose(changed(GRID, crop=(1, 1)), GRID, atol=1e-4)


def test_turns_keep_lengths_and_the_centre(device):
    found = changed(GRID, rotate=30)
    step = found[:, :, 16, 24] - found[:, :, 15, 24]
    angles = np.degrees(np.arctan2(step[:, 1], step[:, 0]))
    assert -30.01 < angles.min() < -27 and 27 < angles.max() < 30.01
    np.testing.assert_allclose(np.hypot(*step.T), 1, atol=1e-3)
    np.testing.assert_allclose(found[:, :, 15:17, 23:25].mean((2, 3)), [[15.5, 23.5]] * 200, atol=1e-3)


def test_a_size_takes_the_centre(device):
    augment, centre = data.Augment(size=(9, 10)), GRID[:, :, 11:20, 19:29]
    np.testing.assert_array_equal(augment(md.tensor(GRID), training=False).numpy(), centre)
    assert set(np.unique(changed(GRID, size=(9, 10), shift=1) - centre)) == {-1, 0, 1}
    assert (changed(GRID + 1, size=9, cutout=3) == 0).sum((1, 2, 3)).max() == 18


@pytest.mark.parametrize("setting", ["brightness", "contrast", "saturation"])
def test_colours_move_from_their_pivot_by_one_factor_an_image(device, setting):
    grey = np.einsum("nchw,c->nhw", COLOURS, [0.299, 0.587, 0.114])[:, None]
    pivot = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[setting]
    factors = ((changed(COLOURS, **{setting: 0.4}) - pivot) / (COLOURS - pivot)).reshape(200, -1)
    assert np.ptp(factors, axis=1).max() < 1e-2 and 0.59 < factors.min() < 0.65 and 1.35 < factors.max() < 1.41


def test_hue_turns_about_grey_and_bytes_saturate(device):
    found = changed(COLOURS, hue=0.5)
    np.testing.assert_allclose([found.mean(1), found.std(1)], [COLOURS.mean(1), COLOURS.std(1)], atol=1e-5)
    assert abs(found - COLOURS).mean() > 0.1
    assert changed(np.full((50, 4, 4), 250, "uint8"), brightness=0.5).max() == 255


@pytest.mark.parametrize("setting", ["mixup", "cutmix"])
def test_shares_say_how_much_of_an_image_is_its_own(device, setting):
    values, augment = np.arange(400, dtype="float32") % 2, data.Augment(**{setting: 1.0})
    images = md.tensor(np.broadcast_to(values.reshape(-1, 1, 1, 1), (400, 3, 10, 12)))
    found, shares = (one.numpy() for one in md.compile(augment.mix)(images))
    np.testing.assert_allclose(found.mean((1, 2, 3)), shares * values + (1 - shares) * values[::-1], atol=1e-5)
    assert 0.6 < shares.mean() < 0.8 and shares.std() > 0.1
    assert (np.unique(found).size == 2) == (setting == "cutmix")
    with pytest.raises(ValueError, match="augment.mix"):
        augment(images)
