"""Where the classes of a folder of images are: inside wrappers, and under the training and test parts."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

# HEIC needs a Pillow plug-in. It is listed so that such photos raise an error instead of going missing.
SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev")
HELD_OUT = (*VALIDATION, "test", "testing")
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def is_stray(name: str) -> bool:
    """Whether an operating system or a tool, not the user, left this file or folder."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def composed(name: str) -> str:
    """One spelling of accented names, which macOS decomposes and other systems do not."""
    return unicodedata.normalize("NFC", name)


def words_of(name: str) -> list[str]:
    """The words in a name such as "seg_train", "TrainSet" or "train2017", in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def subfolders_of(folder: Path) -> list[Path]:
    """The user's own folders in `folder`."""
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))


def _has_own_images(folder: Path) -> bool:
    return any(path.suffix.lower() in SUFFIXES and not is_stray(path.name) for path in folder.iterdir())


def unwrapped(folder: Path) -> Path:
    """`folder` without the levels that hold just one folder of folders, as unpacked archives have."""
    while len(inside := subfolders_of(folder)) == 1 and subfolders_of(inside[0]) and not _has_own_images(inside[0]):
        folder = inside[0]
    return folder


def _layout(folder: Path) -> str:
    def listed(parent: Path) -> str:
        names = [f"{path.name}/" for path in subfolders_of(parent)]
        return ", ".join([*names[:3], *["..."] * (len(names) > 3), *["images"] * _has_own_images(parent)])

    return "; ".join(f"{path.name}/ holds {listed(path) or 'no images'}" for path in subfolders_of(folder)[:6])


def _named(folders: Sequence[Path], words: Sequence[str]) -> list[Path]:
    """The folders with one of these words in their names: exact names first, then in the order of the words."""
    exact = [path for word in words for path in folders if path.name.lower() == word]
    return list(dict.fromkeys([*exact, *(path for word in words for path in folders if word in words_of(path.name))]))


def find_parts(folder: Path) -> tuple[Path, Path | None]:
    """The folder of the training classes, and that of the held-out ones if there is one."""
    root = unwrapped(folder)
    inside = subfolders_of(root)
    trains, others = _named(inside, TRAINING), _named(inside, HELD_OUT)
    # A class may be called "train" too, but it has no subfolders.
    train, test = (next(filter(subfolders_of, paths), None) for paths in (trains, others))
    if train is not None and train.name.lower() not in TRAINING and not others and len(inside) > 1:
        train = None
    if train is None and not (trains and others and len({*trains, *others}) > len(inside) / 2):
        return root, None
    flat = [path for path in others if test is None and _has_own_images(path)]
    if train is None or train == test or _named(flat, VALIDATION):
        raise ValueError(
            f"{root} has a training and a held-out part, and each needs a subfolder for each class, but "
            f"{_layout(root)}. Sort the images into such subfolders, or pass only the training folder."
        )
    if flat:
        warnings.warn(f"{flat[0]} has no class folders, so a fifth of {train} is the test set.", stacklevel=4)
    return unwrapped(train), test and unwrapped(test)


def class_folders(folder: Path) -> list[tuple[str, Path]]:
    """Each class's name and subfolder, in the order of the labels."""
    found = sorted((composed(path.name), path) for path in subfolders_of(folder))
    if not found:
        raise ValueError(f"{folder} has no subfolders. Put each class's images in its own: {folder / 'cat' / '1.jpg'}.")
    return found


def only_part(folder: Path) -> Path:
    """The folder of classes in or under `folder`, which must not be split into parts."""
    train, test = find_parts(folder)
    if test is not None:
        raise ValueError(f"{folder} holds parts and not classes: {_layout(train.parent)}. Name one, or use data.load.")
    return train


def all_classes(train: Path, test: Path | None) -> list[str]:
    """The training classes, and after them any that only the held-out part has, such as other people's faces."""
    known = dict.fromkeys(name for name, _ in class_folders(train))
    held_out = dict(class_folders(test)) if test else {}
    new = [name for name in held_out if name not in known]
    spellings = {name.casefold().strip() for name in known}
    for name in new:
        if name.casefold().strip() in spellings or len(held_out) == 1:
            raise ValueError(f"{held_out[name]} is not one of the classes {[*known][:20]}. Rename or remove it.")
    if 0 < len(new) < len(held_out):
        warnings.warn(f"{test} has classes that {train} lacks, which get new labels: {new[:20]}.", stacklevel=4)
    return [*known, *new]
