"""minidl's HDF5 format, as docs/files.md specifies it: groups of named, checksummed arrays."""

import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import h5py
import numpy as np

from minidl.backend.core.dtypes import bfloat16
from minidl.io.arrays import Groups, Location, Stored, to_host

FORMAT_VERSION = 1
_CHUNK_BYTES = 4 << 20
# HDF5 reads a slash as a path and ends a name at NUL, and UTF-8 has no surrogates.
_UNSAFE = re.compile("[%/\0\ud800-\udfff]")
_WHOLE_NAMES = {".": "%2E", "": "%"}


def _escape(name: str) -> str:
    return _WHOLE_NAMES.get(name) or _UNSAFE.sub(lambda match: quote(match[0], safe="", errors="surrogatepass"), name)


def _unescape(name: str) -> str:
    return "" if name == _WHOLE_NAMES[""] else unquote(name, errors="surrogatepass")


def serialize(groups: Groups) -> memoryview:
    """The bytes of a file that holds `groups`.

    They are put together in memory because HDF5 cannot close a file cleanly once a write to it has failed.
    """
    contents = io.BytesIO()
    # From this version on HDF5 checksums its own structures, except the heap of variable-length strings.
    with h5py.File(contents, "w", libver="v110") as file:
        file.attrs["format"] = np.bytes_("minidl")
        file.attrs["format_version"] = FORMAT_VERSION
        for location, arrays in groups.items():
            group = file.create_group("/".join(map(_escape, location)), track_order=True)
            for name, value in arrays.items():
                _write_array(group, _escape(name), to_host(value, repr(name)))
    return contents.getbuffer()


def _write_array(group: h5py.Group, name: str, array: np.ndarray) -> None:
    # Only chunks carry a checksum, and neither a scalar nor an empty dataset has any.
    data = np.atleast_1d(array.view(np.uint16) if array.dtype == bfloat16 else array)
    layout = {"chunks": _chunk_shape(data), "fletcher32": True} if data.size else {}
    dataset = group.create_dataset(name, data=data, **layout)
    if array.dtype == bfloat16:
        dataset.attrs["dtype"] = np.bytes_("bfloat16")
    if array.ndim == 0:
        dataset.attrs["scalar"] = np.uint8(1)


def _chunk_shape(array: np.ndarray) -> tuple[int, ...]:
    """Contiguous pieces of about equal size, since a partly filled chunk takes the space of a full one."""
    shape = list(array.shape)
    for axis, length in enumerate(array.shape):
        pieces = math.ceil(math.prod(shape) * array.itemsize / _CHUNK_BYTES)
        shape[axis] = math.ceil(length / pieces)
        if shape[axis] > 1:
            break
    return tuple(shape)


class _Refused(ValueError):
    """A file that HDF5 can read, but minidl will not."""


class Reader:
    """An open file, trusted in nothing that it declares."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self._path = path
        self._size = os.fstat(file.fileno()).st_size
        self._declared = 0
        with self._reporting_damage():
            self._root = h5py.File(file, "r")

    def close(self) -> None:
        self._root.close()

    def check_format(self) -> None:
        """Refuse another program's file, and a version of the format that this code does not know."""
        with self._reporting_damage():
            name, version = _attribute(self._root, "format"), _attribute(self._root, "format_version")
        if name != "minidl" or not isinstance(version, int) or version < 1:
            raise ValueError(
                f"{self._path} is an HDF5 file, but not one of minidl's: its root needs the attributes "
                f"format='minidl' and format_version={FORMAT_VERSION}, and has {name!r} and {version!r}. "
                "Read it with h5py, and pass its arrays to model.load_state_dict()."
            )
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self._path} has format version {version}, newer than the version {FORMAT_VERSION} that this minidl "
                "reads. Upgrade minidl."
            )

    def arrays(self, location: Location) -> dict[str, Stored] | None:
        """The arrays of a group in the order they were saved, or None if there is no such group."""
        with self._reporting_damage():
            group = self._root
            for name in map(_escape, location):
                if name not in self._members(group):
                    return None
                group = group[name]
            return {_unescape(name): self._declare(group[name]) for name in self._members(group)}

    def _members(self, group: Any) -> list[str]:
        """The names in a group, found without following any link."""
        if not isinstance(group, h5py.Group):
            raise self._refusal(group.name, "should be a group, but is not")
        links: list[tuple[int, str, int]] = []
        group.id.links.iterate(
            lambda name, link: links.append((link.corder if link.corder_valid else 0, name.decode(), link.type)),
            info=True,
        )
        for _, name, kind in links:
            # A soft link can lead to an external one.
            if kind != h5py.h5l.TYPE_HARD:
                raise self._refusal(f"{group.name.rstrip('/')}/{name}", "is a soft or external link")
        return [name for _, name, _ in sorted(links)]

    def _declare(self, dataset: Any) -> Stored:
        self._check_plain(dataset)
        storage, shape = dataset.dtype.newbyteorder("="), dataset.shape
        dtype, named = storage, _attribute(dataset, "dtype")
        if named == "bfloat16" and storage == np.uint16:
            dtype = bfloat16
        elif named is not None:
            raise self._refusal(dataset.name, f"claims the dtype {named!r} for {storage} values")
        if shape == (1,) and _attribute(dataset, "scalar"):
            shape = ()

        def read(rows: slice = slice(None)) -> np.ndarray:
            with self._reporting_damage(f" in {dataset.name}"):
                values = dataset[rows if shape else ...].astype(storage, copy=False).view(dtype)
                return values if shape else values.reshape(())

        return Stored(shape, dtype, read)

    def _check_plain(self, dataset: Any) -> None:
        """Refuse a dataset unless its numbers lie in this file, all of them and uncompressed."""
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None or dataset.dtype.kind not in "biufc":
            raise self._refusal(dataset.name, "is not an array of numbers")
        settings = dataset.id.get_create_plist()
        if settings.get_external_count() or settings.get_layout() == h5py.h5d.VIRTUAL:
            raise self._refusal(dataset.name, "keeps its values in external or virtual storage")
        # Another filter could expand without bound, or make HDF5 load a plug-in.
        if any(settings.get_filter(index)[0] != h5py.h5z.FILTER_FLETCHER32 for index in range(settings.get_nfilters())):
            raise self._refusal(dataset.name, "is compressed or filtered")
        nbytes = math.prod(dataset.shape) * dataset.dtype.itemsize
        self._declared += nbytes
        chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize if nbytes else 0
        held = dataset.id.get_storage_size()
        # HDF5 would fill what is missing with zeros.
        if held < nbytes or max(self._declared, chunk_bytes, held) > self._size:
            raise self._refusal(
                dataset.name, f"declares the shape {dataset.shape}, of {nbytes:,} bytes, which the file does not hold"
            )

    def _refusal(self, name: str, fault: str) -> _Refused:
        return _Refused(f"Cannot load {self._path}: {name} {fault}. minidl reads only plain arrays, as it saves them.")

    @contextmanager
    def _reporting_damage(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except _Refused as refusal:
            raise ValueError(*refusal.args) from None
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise ValueError(
                f"{self._path} is damaged or truncated{where}, or is not an HDF5 file ({error}). "
                "Load another copy. A safetensors file needs the suffix .safetensors, and a file from torch.save "
                "must be converted to one."
            ) from error


def _attribute(node: Any, name: str) -> Any:
    """A single string or number as a Python value; None for anything else."""
    if name not in node.attrs or node.attrs.get_id(name).shape != ():
        return None
    value = node.attrs[name]
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode() if isinstance(value, bytes) else value


@contextmanager
def open_file(path: Path) -> Iterator[Reader]:
    """Open a file for reading. Through a Python file, HDF5 takes no lock and knows no path to look beside."""
    with open(path, "rb") as file, closing(Reader(path, file)) as reader:
        reader.check_format()
        yield reader
