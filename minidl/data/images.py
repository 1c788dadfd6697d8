"""Folders of images with one subfolder for each class, read through Pillow."""

import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl._optional import require
from minidl.data.folders import SUFFIXES, class_folders, composed, is_stray, only_part

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION_TAG = 0x0112
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # For each orientation, the `Image.Transpose` that undoes it.


class Images(NamedTuple):
    """Images `x`, uint8 of shape (N, channels, height, width), and labels `y`, int64 indices into `classes`."""

    x: np.ndarray
    y: np.ndarray
    classes: list[str]


def read_images(
    folder: str | os.PathLike[str],
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
) -> Images:
    """Read `folder/<class>/<image>`, in order of class and file name.

    Images are turned upright by their EXIF tag, transparent parts become white, and 16-bit values are scaled to 8 bits
    unless none in the folder is over 255. Hidden files and files that are not images are passed over.

    Args:
        folder: Holds one subfolder for each class, with its images at any depth. It may be inside a wrapper.
        size: A side, or (height, width). Each image is scaled to cover it, then cropped about its centre. The default
            is the images' median height and width.
        channels: 1 for grey or 3 for RGB. The default is 1 if every file is in a grey format.
        classes: The class names in label order, such as the training set's for a test set. The default is the
            subfolders' names, sorted.
    """
    check_format(size, channels)
    folder = Path(folder).expanduser()
    listing, classes = list_images(only_part(folder) if classes is None else folder, classes)
    paths, labels = zip(*listing)
    if size is None or channels is None:
        heights, widths, depths = zip(*map(measure, paths))
        size = (statistics.median_low(heights), statistics.median_low(widths)) if size is None else size
        channels = channels or max(depths)
    height, width = np.broadcast_to(size, 2).tolist()
    x = np.empty((len(paths), channels, height, width), np.uint8)
    white = white_of(paths)
    for index, path in enumerate(paths):
        x[index], _ = decode(path, channels, height, width, white)
    return Images(x, np.array(labels, np.int64), classes)


def check_format(size: Any, channels: int | None) -> None:
    """Raise unless images can be read in this size and with these channels."""
    require("PIL.Image", "images")
    if channels not in (None, 1, 3):
        raise ValueError(f"channels must be 1 (grey) or 3 (RGB), but is {channels!r}.")
    if size is not None and (
        np.shape(size) not in ((), (2,)) or np.asarray(size).dtype.kind != "i" or np.min(size) < 1
    ):
        raise ValueError(f"size must be a positive number of pixels or a pair (height, width), but is {size!r}.")


def list_images(folder: Path, classes: Sequence[str] | None) -> tuple[Iterator[tuple[Path, int]], list[str]]:
    """Each image's path and label, found a class at a time; and the class names."""
    subfolders = class_folders(folder)
    names = list(dict.fromkeys(name for name, _ in subfolders) if classes is None else map(composed, classes))
    numbers = {name: number for number, name in reversed(list(enumerate(names)))}

    def listing() -> Iterator[tuple[Path, int]]:
        count = 0
        for name, subfolder in subfolders:
            if name not in numbers:
                raise ValueError(f"{subfolder} is not one of the classes {names}. Rename or remove it.")
            files = sorted(_image_files(subfolder), key=lambda path: composed(path.as_posix()))
            if not files and classes is None:
                raise ValueError(f"{subfolder} holds no images, so it cannot be a class. Add some, or remove it.")
            count += len(files)
            yield from ((path, numbers[name]) for path in files)
        if not count:
            raise ValueError(f"The subfolders of {folder} hold no images.")

    return listing(), names


def _image_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if is_stray(path.name):
            continue
        if path.is_dir():
            yield from _image_files(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path


@contextmanager
def _open(path: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and then scrambles one that lies on its side.
        with open(path, "rb") as file, Image.open(file) as image:
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"Cannot read the image {path} ({error}). Replace, convert or remove it.") from error


def _orientation(image: "Image") -> Any:
    """Pillow turns a TIFF by itself. Its `exif_transpose` also rewrites the other tags, and fails on a mistyped one."""
    return None if image.format == "TIFF" else image.getexif().get(_ORIENTATION_TAG)


def measure(path: Path) -> tuple[int, int, int]:
    """The upright height and width of an image and its channels, from its header."""
    with _open(path) as image:
        width, height = image.size
        if _orientation(image) in (5, 6, 7, 8):
            width, height = height, width
        return height, width, 1 if image.mode.split(";")[0] in ("1", "L", "LA", "I", "F") else 3


def decode(path: Path, channels: int, height: int, width: int, white: int) -> tuple[np.ndarray, int]:
    """The pixels, and the largest stored value if the file has integers of over 8 bits."""
    from PIL import Image, ImageOps

    with _open(path) as image:
        if (orientation := _orientation(image)) in _UPRIGHT:
            image = image.transpose(Image.Transpose(_UPRIGHT[orientation]))
        largest = int(np.asarray(image).max()) if image.mode.startswith("I") else 0
        if image.mode.split(";")[0] in ("I", "F"):
            image = _to_eight_bits(image, 1 if image.mode == "F" else white)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), largest


def attempt(arguments: tuple[Any, ...]) -> np.ndarray | None:
    """The pixels that `decode` gives for these arguments. None if it cannot read the file, or if they lack `white`
    and the image needs it."""
    path, channels, height, width, white = arguments
    with suppress(ValueError):
        pixels, largest = decode(path, channels, height, width, white or 65535)
        return pixels if white or not 0 < largest <= 255 else None
    return None


def white_of(paths: Iterable[Path]) -> int:
    """What stands for white in the deep images among these. Programs often save 8-bit values in a wider type."""
    for path in paths:
        with suppress(ValueError), _open(path) as image:
            if image.mode.startswith("I") and np.asarray(image).max() > 255:
                return 65535
    return 255


def _to_eight_bits(image: "Image", white: int) -> "Image":
    """Scale deep grey values, which Pillow's own conversion would clip at 255."""
    from PIL import Image

    values = np.asarray(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, beyond 0 to {white}")
    scaled = np.rint(values * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled)
