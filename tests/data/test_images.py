"""Folders of images, as cameras, scanners and operating systems leave them."""

import sys

import numpy as np
import pytest

from minidl import data

Image = pytest.importorskip("PIL.Image")

GREY = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 3], axis=-1)


def write(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def read_one(folder, name, image, **options):
    write(folder / "class" / name, image, **options)
    (array,) = data.read_images(folder).x
    assert array.dtype == np.uint8
    return array.transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("rgb.PNG", COLOUR, COLOUR),
        ("rgb.Bmp", COLOUR, COLOUR),
        ("palette.png", Image.fromarray(COLOUR).quantize(6), COLOUR),
        ("palette.gif", Image.fromarray(COLOUR).quantize(6), COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("grey.png", GREY, GREY),
        ("one bit.png", GREY > 127, (GREY > 127) * 255),
        ("sixteen bits.png", GREY.astype(np.uint16) * 257, GREY),
        ("sixteen bits.pgm", GREY.astype(np.uint16) * 257, GREY),
        ("big-endian.tiff", (GREY.astype(np.uint16) * 257 + (GREY < 255)).astype(">u2"), GREY),
        ("float.tiff", GREY / np.float32(255), GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_pixel_format_gives_its_eight_bit_values(tmp_path, name, image, expected):
    np.testing.assert_array_equal(read_one(tmp_path, name, image), np.atleast_3d(expected))


def test_transparent_pixels_become_white(tmp_path):
    black = np.zeros_like(GREY)
    np.testing.assert_array_equal(read_one(tmp_path, "a.png", np.dstack([black, GREY]))[..., 0], 255 - GREY)
    np.testing.assert_array_equal(read_one(tmp_path, "a.png", np.dstack([black] * 3 + [GREY]))[..., 1], 255 - GREY)
    palette = Image.fromarray(COLOUR).quantize(6)
    found = read_one(tmp_path, "a.png", palette, transparency=palette.getpixel((0, 0)))
    assert found[0].tolist() == [[255, 255, 255], *COLOUR[0, 1:].tolist()]
    assert read_one(tmp_path, "a.png", GREY.astype(np.uint16) * 257, transparency=0)[0, :, 0].tolist() == [255, 51, 102]


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tiff", ".webp"])
@pytest.mark.parametrize(("orientation", "store"), [(2, np.fliplr), (3, np.flip), (5, np.transpose), (6, np.rot90)])
def test_exif_orientation_is_undone(tmp_path, suffix, orientation, store):
    upright = np.kron(GREY, np.ones((8, 8), np.uint8))  # JPEG keeps flat 8 by 8 blocks exactly.
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {".JPG": {"quality": 100}, ".webp": {"lossless": True}}.get(suffix, {})
    found = read_one(tmp_path, f"a{suffix}", store(upright), exif=exif, **options)
    np.testing.assert_array_equal(found[..., 0], upright)


def test_mixed_sizes_and_formats_meet_at_the_median_in_colour(tmp_path):
    write(tmp_path / "a" / "1.png", np.full((4, 4), 10, np.uint8))
    write(tmp_path / "a" / "2.png", np.full((6, 8, 3), (255, 0, 0), np.uint8))
    write(tmp_path / "a" / "3.png", np.full((90, 70), 30 * 257, np.uint16))
    x = data.read_images(tmp_path).x
    assert x.shape == (3, 3, 6, 8)
    assert x.mean(axis=(2, 3)).tolist() == [[10, 10, 10], [255, 0, 0], [30, 30, 30]]
    assert data.read_images(tmp_path, size=(1, 2), channels=1).x.tolist() == [[[[value] * 2]] for value in (10, 76, 30)]


def test_another_aspect_ratio_is_cropped_not_squeezed(tmp_path):
    write(tmp_path / "a" / "1.png", np.tile(np.arange(8, dtype=np.uint8), (2, 1)))
    assert data.read_images(tmp_path, size=2).x.tolist() == [[[[3, 4], [3, 4]]]]


def test_classes_are_sorted_and_strays_passed_over(tmp_path):
    for value, name in enumerate(["zebra/deep/1.png", "e\u0301te\u0301/à.png", "猫/1.png", "猫/2.png"]):
        write(tmp_path / name, np.full((2, 2), value, np.uint8))
    for name in [".DS_Store", "cover.png", "猫/._1.png", "猫/Thumbs.db", "猫/a.txt", "__MACOSX/1.png", ".cache/1.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"not an image")
    x, y, classes = data.read_images(tmp_path)
    assert (x[:, 0, 0, 0].tolist(), y.tolist(), classes) == ([0, 1, 2, 3], [0, 1, 2, 2], ["zebra", "été", "猫"])


def test_a_test_folder_takes_the_training_folders_labels_and_shape(tmp_path):
    for name in ("Train/cat/1.png", "Train/dog/1.png"):
        write(tmp_path / name, COLOUR)
    write(tmp_path / "val/dog/1.png", np.zeros((9, 9), np.uint8))
    write(tmp_path / "test/unlabelled.png", GREY)
    splits = data.load(tmp_path)
    assert (splits.y_train.tolist(), splits.y_test.tolist(), splits.x_test.shape) == ([0, 1], [1], (1, 3, 2, 3))
    write(tmp_path / "val/fox/1.png", GREY)
    with pytest.warns(UserWarning, match=r"new labels: \['fox'\]"):
        assert data.load(tmp_path).y_test.tolist() == [1, 2]


def test_a_class_may_be_called_train(tmp_path):
    for index in range(10):
        write(tmp_path / ("train" if index % 2 else "bus") / f"{index}.png", np.full((2, 2), index, np.uint8))
    x_train, y_train, x_test, _ = data.load(tmp_path, size=4)
    assert x_test.shape == (2, 1, 4, 4)
    np.testing.assert_array_equal(y_train, x_train[:, 0, 0, 0] % 2)


def test_an_unreadable_image_is_named(tmp_path):
    path = tmp_path / "a" / "photo.jpg"
    write(path, np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    for contents in (path.read_bytes()[:-500], b"<html>", b""):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="Cannot read the image.*photo.jpg"):
            data.read_images(tmp_path)
    with pytest.raises(ValueError, match="depth.tiff.*255"):
        read_one(tmp_path / "b", "depth.tiff", GREY.astype(np.float32))


def test_a_folder_without_classes_or_images_is_explained(tmp_path):
    write(tmp_path / "1.png", GREY)
    with pytest.raises(ValueError, match="no subfolders"):
        data.read_images(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty holds no images"):
        data.read_images(tmp_path)


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 2.5}, {"size": (3, 8, 8)}, {"channels": 4}])
def test_impossible_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        data.read_images(tmp_path, **options)


def test_without_pillow_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"\[images\]"):
        data.read_images(tmp_path)


@pytest.mark.parametrize("parts", [[""], ["Train", "val"]])
def test_class_names_are_in_the_order_of_the_labels(tmp_path, parts):
    shades = {"train": 10, "été": 20, "Zebra": 30}
    for part in parts:
        (tmp_path / part / ".thumbnails").mkdir(parents=True)
        for name, shade in shades.items():
            write(tmp_path / part / name / "1.png", np.full((2, 2), shade, np.uint8))
    names, (x, y, _, _) = data.class_names(tmp_path), data.load(tmp_path)
    assert sorted(names) == sorted(shades)
    assert [shades[names[label]] for label in y] == x[:, 0, 0, 0].tolist()
