"""Files of named arrays: NumPy's .npy and .npz, and HDF5."""

import os
import sys
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from minidl.data.folders import words_of

_DAMAGE = (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, TokenError)
_TABLES = (".csv", ".parquet", ".tsv", ".xlsx")
# The numbers that the HDF Group has registered for the usual compression plug-ins.
_PLUG_INS = {307: "BZip2", 32001: "Blosc", 32004: "LZ4", 32008: "Bitshuffle", 32015: "Zstandard", 32026: "Blosc2"}


class _Unreadable(ValueError):
    """A sound file that cannot be read, for the reason given."""


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Every array in an `.npz` or HDF5 file by its name, or the one in an `.npy` file under the file's stem.

    A dataset in an HDF5 group is named by its path, such as `"train/x"`. Links are followed. Nothing is unpickled.
    """
    path = Path(path).expanduser()
    is_numpy = path.suffix.lower() in (".npy", ".npz")
    with open(path, "rb") as file:
        try:
            arrays = _read_numpy(file, path.stem) if is_numpy else _read_hdf5(file)
        except BlockingIOError:  # Another program is writing the HDF5 file; h5py's message says so.
            raise
        except _Unreadable as error:
            raise ValueError(f"In {path}, {error}") from None
        except _DAMAGE as error:
            if path.suffix.lower() in _TABLES:
                raise ValueError(
                    f"{path} is a table, not an .npy, .npz or HDF5 file. Read it with pandas; fit takes frames."
                ) from error
            kind = "a NumPy" if is_numpy else "an .npy, .npz or HDF5"
            raise ValueError(f"{path} is truncated or damaged, or is not {kind} file. Fetch it again.") from error
    return {name: x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")) for name, x in arrays.items()}


def _read_numpy(file: BinaryIO, stem: str) -> dict[str, np.ndarray]:
    name = stem
    try:
        contents = np.load(file, allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return {stem: contents}
        with contents:
            members = {(name := key): contents[key] for key in contents}
    except ValueError as error:
        if "Object arrays" not in str(error):
            raise
        raise _Unreadable(
            f"there are pickled Python objects in {name!r}, which could run code. Save arrays of numbers: "
            "give all samples one shape, and convert pandas columns with to_numpy(dtype)."
        ) from error
    # NumPy gives any other member of the archive as bytes.
    return {key: member for key, member in members.items() if isinstance(member, np.ndarray)}


def _read_hdf5(file: BinaryIO) -> dict[str, np.ndarray]:
    import h5py

    arrays: dict[str, np.ndarray] = {}
    read: dict[Any, np.ndarray] = {}  # A dataset may have several names.

    def collect(group: Any, prefix: str, ancestors: list[Any]) -> None:
        for key in group:
            name, node, link = prefix + key, group.get(key), group.get(key, getlink=True)
            if node is None and isinstance(link, h5py.HardLink):
                raise KeyError(name)
            if node is None:
                found = f"{name!r} is a link to {link.path} in {getattr(link, 'filename', 'the same file')}"
                if {"x", "y"} & {*words_of(name)}:
                    raise _Unreadable(f"{found}, which is not there. Put it back, or mend the link.")
                warnings.warn(f"In {file.name}, {found}, which is not there.", stacklevel=1)
            elif isinstance(node, h5py.Group) and node not in ancestors:
                collect(node, f"{name}/", [*ancestors, node])
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                if node not in read:
                    with naming_plug_ins(node):
                        read[node] = node[...]
                arrays[name] = read[node]

    # By name, since a virtual dataset finds its sources beside the file.
    with h5py.File(file.name, "r") as root:
        collect(root, "", [root["/"]])
    return arrays


@contextmanager
def naming_plug_ins(dataset: Any) -> Iterator[None]:
    """If a read of an HDF5 dataset fails for want of a compression plug-in, say which."""
    try:
        yield
    except OSError as error:
        h5py = sys.modules.get("h5py")
        if h5py is None or not isinstance(dataset, h5py.Dataset):
            raise
        settings = dataset.id.get_create_plist()
        for number, *_, name in map(settings.get_filter, range(settings.get_nfilters())):
            if not h5py.h5z.filter_avail(number):
                raise _Unreadable(
                    f"the dataset {dataset.name} needs the compression plug-in "
                    f"{_PLUG_INS.get(number) or name.decode(errors='replace')} (filter {number}). "
                    "Install hdf5plugin, and import it before reading."
                ) from error
        raise
