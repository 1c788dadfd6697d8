"""The safetensors format, which holds a model's weights and nothing else."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from minidl.backend.core.dtypes import bfloat16
from minidl.io.arrays import MODEL, Groups, Location, Stored, to_host

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": bfloat16,
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def serialize(groups: Groups) -> bytes:
    """The bytes of a file that holds the model's group."""
    if len(groups) > 1:
        raise ValueError("A safetensors file holds only a model. Save to an .h5 file to keep an optimizer or state.")
    arrays = {name: to_host(value, repr(name)) for name, value in groups[MODEL].items()}
    for name, array in arrays.items():
        if name == "__metadata__" or array.dtype not in _DTYPES.values():
            raise ValueError(f"A safetensors file cannot hold {name!r} of dtype {array.dtype}. Save to an .h5 file.")
    return safetensors.numpy.save(arrays)


class Reader:
    """The open file of each tensor, whose header the library has checked against its length."""

    def __init__(self, path: Path, files: Mapping[str, Any]) -> None:
        self._path = path
        self._files = files

    def arrays(self, location: Location) -> dict[str, Stored] | None:
        """The model's arrays, or None for any other group."""
        return {name: self._declare(name) for name in self._files} if location == MODEL else None

    def _declare(self, name: str) -> Stored:
        view = self._files[name].get_slice(name)
        if view.get_dtype() not in _DTYPES:
            raise ValueError(
                f"Cannot load {self._path}: {name!r} has the dtype {view.get_dtype()}, which minidl lacks. "
                f"Convert it to one of {', '.join(_DTYPES)}."
            )

        def read(rows: Any = ...) -> np.ndarray:
            return self._files[name].get_tensor(name)[rows]

        return Stored(tuple(view.get_shape()), _DTYPES[view.get_dtype()], read)


@contextmanager
def open_file(path: Path) -> Iterator[Reader]:
    """Open a file, or the shards that an index lists, for reading."""
    with ExitStack() as stack:
        if path.suffix.lower() != ".json":
            file = stack.enter_context(_opened(path))
            yield Reader(path, dict.fromkeys(file.keys(), file))
            return
        places = _read_index(path)
        shards = {name: stack.enter_context(_opened(path.with_name(name))) for name in dict.fromkeys(places.values())}
        held = {name: set(file.keys()) for name, file in shards.items()}
        for key, name in places.items():
            if key not in held[name]:
                raise ValueError(f"{name} lacks {key!r}, which {path} places there. Fetch both again.")
        yield Reader(path, {key: shards[name] for key, name in places.items()})


def _read_index(path: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    try:
        places = dict(json.loads(path.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f'{path} is not an index of shards: JSON with a "weight_map". Load another copy.') from error
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise ValueError(f"{path} lists {name!r}, but a shard must be a .safetensors file beside it.")
    return places


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    open(path, "rb").close()  # The library reports a folder or a forbidden file as missing.
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or truncated, or is not a safetensors file ({error}). Load another copy."
        ) from error
