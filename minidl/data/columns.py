"""What users hold as samples, checked and read as NumPy arrays: from memory, a memory map or an HDF5 data set."""

from __future__ import annotations

import math
import mmap
import numbers
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.dtypes import DType
from minidl.data.arrays import naming_plug_ins
from minidl.data.parts import WEIGHTS
from minidl.tensors import Tensor

_ENCODE_TEXT = (
    "Turn text labels into class indices with classes, y = np.unique(labels, return_inverse=True), "
    "and drop or encode other text columns."
)


class Column:
    """One array of samples, called `name` in messages. Floats are read as `floating`, and must be finite.

    An array in memory is checked at once, and one that is `on_disk` as it is read.
    """

    def __init__(self, name: str, values: Any, floating: DType) -> None:
        if hasattr(values, "toarray"):
            raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray(), or an iterable of dense batches.")
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise ValueError(f"{name} has masked values. Fill them with {name}.filled(value), or drop such samples.")
        self.name, self.on_disk = name, is_on_disk(values)
        self.fields = tuple(values.columns) if hasattr(values, "columns") and hasattr(values, "to_numpy") else ()
        self.values = values if self.on_disk else self._in_memory(values)
        self.shape: tuple[int, ...] = tuple(self.values.shape)
        if name == WEIGHTS and (len(self.shape) != 1 or (np.asarray(self.values) < 0).any()):
            raise ValueError(f"{name} needs one number for each sample, none negative, but is {self.values!r:.80}.")
        self.dtype = _device_dtype(name, self.values, floating)
        if not self.shape:
            raise ValueError(f"{name} needs its samples along a first axis but is the single value {values!r}.")
        if not self.on_disk:
            self.values = self._checked(self.values, range(self.shape[0]))

    def expect(self, trained: Mapping[str, tuple[Any, ...]]) -> None:
        """Raise if it is a frame with other columns than the one in training. A model sees only their places."""
        wanted = trained.get(self.name, self.fields)
        mine, theirs = ([str(name).strip().casefold() for name in names] for names in (self.fields, wanted))
        if mine != theirs and (all(map(_are_names, (self.fields, wanted))) or {*mine} == {*theirs}):
            raise ValueError(
                f"{self.name} has the columns {list(self.fields)}, but in training their order is {list(wanted)}. "
                "Take those, in that order: frame[training_frame.columns]."
            )

    def read(self, rows: range | np.ndarray) -> np.ndarray:
        """The samples with these ascending numbers."""
        with naming_plug_ins(self.values):
            found = self._stored(rows)
        if not self.on_disk:
            return found
        found = self._checked(found if found.flags.owndata else np.array(found), rows)
        _release_pages(self.values)
        return found

    def _stored(self, rows: range | np.ndarray) -> np.ndarray:
        if isinstance(rows, range):
            return self.values[rows.start : rows.stop]
        if isinstance(self.values, np.ndarray):
            return self.values[rows]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)  # h5py reads slices far faster than lists.
        return np.concatenate([self.values[int(run[0]) : int(run[-1]) + 1] for run in runs])

    def _checked(self, values: np.ndarray, rows: range | np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            converted = values.astype(self.dtype, copy=False)
            # The extremes show NaN and infinity with no array of flags.
            if (
                not (dtypes.is_float(self.dtype) and values.size)
                or np.isfinite([converted.min(), converted.max()]).all()
            ):
                return converted
        place = np.unravel_index(np.argmin(np.isfinite(converted)), values.shape)
        value, where = float(values[place]), self._entry((rows[int(place[0])], *place[1:]))
        what = "NaN" if math.isnan(value) else "infinite" if math.isinf(value) else f"{value:g}, beyond {self.dtype}"
        raise ValueError(f"{where} is {what}, but every value must be finite. Fill or drop such samples.")

    def _in_memory(self, values: Any) -> np.ndarray:
        if isinstance(values, Mapping | str) or not (hasattr(values, "__array__") or isinstance(values, Sequence)):
            raise TypeError(
                f"{self.name} must be an array, a list, a pandas frame or a tuple of those but is a "
                f"{type(values).__name__}. Read files with minidl.data.load. Pass an iterable of (x, y) batches, such "
                "as a PyTorch DataLoader, with no y."
            )
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"The samples in {self.name} differ in shape. Pad or resize them to one shape.") from error
        return self._from_objects(array) if array.dtype.kind == "O" and array.ndim else array

    def _from_objects(self, array: np.ndarray) -> np.ndarray:
        """Numbers from Python objects, as a frame gives whose columns have several types or hold arrays."""
        kinds = set(map(type, array.flat))
        if kinds and kinds <= {list, np.ndarray}:
            return self._in_memory(array.tolist())
        others = {kind for kind in kinds if not issubclass(kind, numbers.Real | Decimal | np.bool_)}
        if not others:
            return array.astype(np.float64)
        number, value = next(pair for pair in enumerate(array.flat) if type(pair[1]) in others)
        where = self._entry(np.unravel_index(number, array.shape))
        if isinstance(value, str | bytes):
            raise ValueError(f"{self.name} holds text: {where} is {value[:40]!r}. {_ENCODE_TEXT}")
        raise ValueError(f"{where} is {value!r}, but a model needs numbers. Fill, convert or drop such values.")

    def _entry(self, place: tuple[Any, ...]) -> str:
        field = f", in the column {self.fields[place[1]]!r}," if self.fields else ""
        return f"{self.name}[{', '.join(map(str, place))}]{field}"


def _are_names(fields: tuple[Any, ...]) -> bool:
    """Whether a frame's columns have names, and not just their numbers."""
    return {*fields} != {*range(len(fields))}


def is_on_disk(values: Any) -> bool:
    """Whether `values` is a memory map, or an array that is read by slicing, such as an HDF5 data set."""
    if isinstance(values, np.ndarray | np.generic | Tensor | Array) or hasattr(values, "to_numpy"):
        return isinstance(values, np.memmap)
    return isinstance(getattr(values, "dtype", None), np.dtype) and hasattr(values, "shape")


def _release_pages(values: Any) -> None:
    """Unmap what was read, or the process would seem to grow to the file's size. Copy-on-write pages must stay."""
    mapping = getattr(values, "_mmap", None)
    if mapping is not None and values.mode != "c":
        mapping.madvise(mmap.MADV_DONTNEED)


def _device_dtype(name: str, values: Any, floating: DType) -> DType:
    dtype = values.dtype.newbyteorder("=") if not values.dtype.isnative else values.dtype
    if dtype.kind in "OSUT":
        raise ValueError(f"{name} holds text, but a model needs numbers. {_ENCODE_TEXT}")
    if dtype.kind == "f" or dtypes.is_float(dtype):
        return dtype if dtype.itemsize < 4 else floating
    if dtype.kind not in "biu":
        raise TypeError(f"{name} has the dtype {dtype}, but a model needs real numbers. Convert it.")
    return dtypes.int64 if dtype.kind == "u" and dtype.itemsize > 1 else dtype
