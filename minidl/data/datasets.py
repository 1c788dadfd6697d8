"""Whole data sets: finding the training and test parts in a file or a folder."""

import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.data.arrays import read_arrays
from minidl.data.folders import HELD_OUT, TRAINING, all_classes, find_parts, is_stray, subfolders_of, words_of
from minidl.data.idx import read_idx
from minidl.data.images import read_images

# MNIST's names, also with EMNIST's prefixes and with the dot that some archivers put before "idx".
_IDX_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)(?:[-_.]idx\d?)?(?:[-_.]\w*byte)?(?:\.gz)?")


class Splits(NamedTuple):
    """A data set's training and test parts, with samples along the first axis."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def digits(seed: int = 0) -> Splits:
    """UCI's 1,797 handwritten digits, shuffled by `seed` and split 80/20. They ship with minidl.

    The images are uint8 of shape (N, 8, 8) with values from 0 to 16, and the labels int64. The data is by E. Alpaydin
    and C. Kaynak (1998), https://doi.org/10.24432/C50P49, under CC BY 4.0.
    """
    return load(Path(__file__).with_name("digits.npz"), seed=seed)


def load(
    path: str | os.PathLike[str] | None = None, *, seed: int = 0, size: int | tuple[int, int] | None = None
) -> Splits:
    """Read a data set into memory. Inputs keep their stored shape, dtype and scale; integer labels become int64.

    Args:
        path: None for `digits()`, or one of
            a folder of MNIST-style IDX files, plain or gzip;
            an `.npz` or HDF5 file, or a folder of `.npy` files, with arrays named `x_train`, `y_train`, `x_test` and
            `y_test` (or the like, such as `x`, `y`, `val_x` and `val_y`), or just `x` and `y`;
            a folder of images for `read_images`, or one with two of those named `train` and `val` (or `test`).
        seed: Shuffles a data set that has no test part, before it is split 80/20.
        size: The size of images from an image folder, as in `read_images`.
    """
    if path is None:
        return digits(seed)
    path = Path(path).expanduser()
    arrays = _read_folder(path, size) if path.is_dir() else read_arrays(path)
    train, test = _find_pair(arrays, (*TRAINING, "")), _find_pair(arrays, ("test", *HELD_OUT))
    if train and test:
        splits = Splits(*_pair(path, arrays, *train), *_pair(path, arrays, *test))
    elif whole := _find_pair(arrays, ("",)):
        splits = _split(path, *_pair(path, arrays, *whole), seed)
        if unused := [name for name in arrays if {*words_of(name)} & {*HELD_OUT}]:
            warnings.warn(f"{path} has {unused} but no test pair, so a fifth of x is the test set.", stacklevel=2)
    else:
        raise ValueError(
            f"{path} should hold arrays named x_train, y_train, x_test and y_test, or x and y, but has {list(arrays)}. "
            "Add or rename them, or read other layouts with minidl.data.read_arrays() or read_idx()."
        )
    if splits.x_train.shape[1:] != splits.x_test.shape[1:]:
        raise ValueError(
            f"In {path}, training samples have the shape {splits.x_train.shape[1:]} and test samples "
            f"{splits.x_test.shape[1:]}. They must agree."
        )
    return splits


def class_names(path: str | os.PathLike[str]) -> list[str]:
    """The names for which the labels of `load(path)` stand, if `path` is a folder of images. No image is read."""
    return all_classes(*find_parts(Path(path).expanduser()))


def _read_folder(folder: Path, size: int | tuple[int, int] | None) -> dict[str, np.ndarray]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not is_stray(path.name))
    if idx_files := _find_idx_files(files):
        return {name: read_idx(path) for name, path in idx_files.items()}
    if npy_files := [path for path in files if path.suffix.lower() == ".npy"]:
        return {name: array for path in npy_files for name, array in read_arrays(path).items()}

    if not subfolders_of(folder):
        raise ValueError(
            f"{folder} holds no data set: it should have MNIST-style IDX files, .npy files, or a subfolder of images "
            f"for each class, but has {[path.name for path in files[:10]]}. For an .npz or HDF5 file, name the file."
        )
    train, test = find_parts(folder)
    classes = all_classes(train, test)
    x, y, _ = read_images(train, size)
    if test is None:
        return {"x": x, "y": y}
    x_test, y_test, _ = read_images(test, (x.shape[2], x.shape[3]), x.shape[1], classes)
    return {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}


def _find_pair(arrays: dict[str, np.ndarray], parts: tuple[str, ...]) -> tuple[str, str] | None:
    """The names of the first x and y that have one of these words, such as "test_x" or "X_val"; "" stands for none."""
    names = {frozenset(words_of(name)): name for name in arrays if not re.search(r"\d", name)}
    for part in parts:
        x, y = (names.get(frozenset({role, part} - {""})) for role in "xy")
        if x and y:
            return x, y
    return None


def _find_idx_files(files: list[Path]) -> dict[str, Path]:
    """The IDX files among `files`, by the field of `Splits` that each fills."""
    found: dict[str, Path] = {}
    data_sets = set()
    for path in files:
        if match := _IDX_NAME.fullmatch(path.name.lower()):
            data_sets.add(path.name[: match.start(1)])
            found.setdefault(f"{'x' if match[2] == 'images' else 'y'}_{match[1].replace('t10k', 'test')}", path)
    if len(data_sets) > 1:
        raise ValueError(f"{files[0].parent} mixes the IDX files of {sorted(data_sets)}. Give each its own folder.")
    if found and len(found) < len(Splits._fields):
        raise ValueError(
            f"{files[0].parent} lacks the IDX files for {[name for name in Splits._fields if name not in found]}. "
            "It needs train-images-idx3-ubyte, train-labels-idx1-ubyte and the same two with t10k, plain or .gz."
        )
    return found


def _pair(path: Path, arrays: dict[str, np.ndarray], x_name: str, y_name: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = arrays[x_name], arrays[y_name]
    for name, array in ((x_name, x), (y_name, y)):
        if array.dtype.kind not in "biuf":
            raise ValueError(
                f"In {path}, {name} should be numbers but has dtype {array.dtype}. "
                "Turn text labels into class indices with np.unique(labels, return_inverse=True)."
            )
    if x.ndim == 0 or x.shape[:1] != y.shape[:1]:
        raise ValueError(
            f"In {path}, {x_name} has the shape {x.shape} and {y_name} {y.shape}. Their lengths must agree."
        )
    return x, y.astype(np.int64, copy=False) if y.dtype.kind in "iu" else y


def _split(path: Path, x: np.ndarray, y: np.ndarray, seed: int) -> Splits:
    if len(x) < 2:
        raise ValueError(f"{path} has {len(x)} samples, too few to split into a training and a test part.")
    # RandomState's stream is frozen, so every version of NumPy gives this split.
    train, test = np.split(np.random.RandomState(seed).permutation(len(x)), [len(x) * 4 // 5])
    return Splits(x[train], y[train], x[test], y[test])
