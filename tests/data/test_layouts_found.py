"""Data sets as people have them give the right values, or an error that names the cause."""

import h5py
import numpy as np
import pytest

import minidl as md
from minidl import costs, data, modules as nn

Image = pytest.importorskip("PIL.Image")


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        for number in range(3):
            Image.new("L", (2, 2), ord(name[-1])).save(root / name / f"{number}.png")
    return root


def labelled(x, y, classes):
    return {(chr(image.flat[0]), classes[label]) for image, label in zip(x, y)}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Pets", None),
        ("archive/Pets", None),
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("set/TrainImages", "set/Val Images"),
        ("train2017", "val2017"),
    ],
)
def test_classes_are_found_inside_wrappers_and_parts(tmp_path, train, test):
    folders(tmp_path, *(f"{part}/{name}" for part in (train, test) if part for name in ("Cat", "Dog")))
    x, y, x_test, y_test = data.load(tmp_path)
    assert data.class_names(tmp_path) == ["Cat", "Dog"]
    assert (len(x), len(x_test)) == ((6, 6) if test else (4, 2))
    assert labelled([*x, *x_test], [*y, *y_test], ["Cat", "Dog"]) == {("t", "Cat"), ("g", "Dog")}
    if test:
        with pytest.raises(ValueError, match="parts and not classes"):
            data.read_images(tmp_path)
    else:
        assert data.read_images(tmp_path).classes == ["Cat", "Dog"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a", "train/b", "val"], "train/ holds a/, b/; val/ holds images"),
        (["train", "test"], "test/ holds images; train/ holds images"),
        (["train/a", "train/b", "val/images"], "images is not one of the classes"),
        (["train/a", "train/b", "val/A", "val/b"], "A is not one of the classes"),
    ],
)
def test_an_unclear_layout_is_shown(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        data.load(folders(tmp_path, *names))


def test_classes_may_have_the_words_of_parts_in_their_names(tmp_path):
    names = ["bullet_train", "car", "ship", "test_tube"]
    assert data.class_names(folders(tmp_path, *names)) == names


def test_an_unlabelled_test_folder_is_named(tmp_path):
    with pytest.warns(UserWarning, match="test has no class folders"):
        assert len(data.load(folders(tmp_path, "train/a", "train/b", "test")).x_test) == 2


@pytest.mark.filterwarnings("error")
def test_held_out_identities_get_labels_of_their_own(tmp_path):
    x, y, x_test, y_test = data.load(folders(tmp_path, "train/b", "train/d", "val/a", "val/c"))
    assert (data.class_names(tmp_path), {*y}, {*y_test}) == (["b", "d", "a", "c"], {0, 1}, {2, 3})
    assert labelled(x_test, y_test, "bdac") == {("a", "a"), ("c", "c")}


@pytest.mark.parametrize(("brightest", "expected"), [(255, [0, 100, 255]), (65535, [0, 0, 255])])
@pytest.mark.parametrize("dtype", ["int32", "uint16"])
def test_deep_images_have_one_scale_for_the_whole_set(tmp_path, dtype, brightest, expected):
    (tmp_path / "a").mkdir()
    for number, value in enumerate([0, 100, brightest]):
        Image.fromarray(np.full((2, 2), value, dtype)).save(tmp_path / "a" / f"{number}.tif")
    assert data.read_images(tmp_path).x[:, 0, 0, 0].tolist() == expected


@pytest.mark.parametrize(
    "names",
    [
        ("x", "y", "x_test", "y_test"),
        ("X", "Y", "X_val", "Y_val"),
        ("train_x", "train_y", "test_x", "test_y"),
        ("trainX", "trainY", "validX", "validY"),
    ],
)
def test_a_stored_test_set_is_the_test_set(tmp_path, names):
    arrays = [np.arange(10), np.arange(10) % 2, np.arange(3) + 20, np.arange(3)]
    np.savez(tmp_path / "a.npz", **dict(zip(names, arrays)))
    assert [one.tolist() for one in data.load(tmp_path / "a.npz")] == [one.tolist() for one in arrays]


def test_half_a_test_set_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(10), y=np.arange(10), x_test=np.arange(3))
    with pytest.warns(UserWarning, match="x_test"):
        assert len(data.load(tmp_path / "a.npz").x_test) == 2


def test_an_object_array_is_named_by_its_key(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(2), names=np.array([[1], None], object))
    with pytest.raises(ValueError, match="pickled Python objects in 'names'"):
        data.load(tmp_path / "a.npz")


@pytest.mark.parametrize("link", ["soft", "hard", "external"])
def test_links_in_hdf5_are_followed(tmp_path, link):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["values"] = np.arange(5)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw/values"], file["raw/circle"] = np.arange(5), h5py.SoftLink("/")
        links = {"soft": h5py.SoftLink("/raw/values"), "external": h5py.ExternalLink("other.h5", "values")}
        file["x"] = file["y"] = links.get(link, file["raw/values"])
    x, y, x_test, _ = data.load(tmp_path / "a.h5")
    assert sorted([*x, *x_test]) == [0, 1, 2, 3, 4] and x.tolist() == y.tolist()


def test_a_broken_link_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"] = h5py.ExternalLink("gone.h5", "values"), np.arange(5)
    with pytest.raises(ValueError, match="'x' is a link to values in gone.h5"):
        data.load(tmp_path / "a.h5")


def test_a_missing_compression_plug_in_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (4, 1), "f", chunks=(4, 1), compression=32015, allow_unknown_filter=True)
        x.id.write_direct_chunk((0, 0), b"compressed")
        file["y"] = np.zeros(4)
    with pytest.raises(ValueError, match="Zstandard.*32015.*hdf5plugin"):
        data.load(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file, pytest.raises(ValueError, match="Zstandard"):
        md.Trainer(nn.Linear(1, 1), costs.MSE()).evaluate(file["x"], file["y"])
