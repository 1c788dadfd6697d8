"""Data sets as NumPy arrays, from the files that people have; and their batching and augmentation."""

from minidl.data.arrays import read_arrays
from minidl.data.augmentation import Augment
from minidl.data.batches import count_batches
from minidl.data.datasets import Splits, class_names, digits, load
from minidl.data.idx import read_idx
from minidl.data.image_folder import ImageFolder
from minidl.data.images import Images, read_images
from minidl.data.layouts import as_images
from minidl.data.lengths import LengthBatches
from minidl.data.samplers import PK, ClassBalanced

__all__ = [
    "PK",
    "Augment",
    "ClassBalanced",
    "ImageFolder",
    "Images",
    "LengthBatches",
    "Splits",
    "as_images",
    "class_names",
    "count_batches",
    "digits",
    "load",
    "read_arrays",
    "read_idx",
    "read_images",
]
