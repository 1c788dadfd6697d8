"""`save` and `load`: models, optimizers and other state to one file, and back all or not at all."""

import importlib
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, overload

import numpy as np

from minidl.distributed import replicas
from minidl.io import sharing, trees
from minidl.io.arrays import MODEL, Location, Stored
from minidl.io.atomic import write_atomically
from minidl.modules.loading import missing_from

_MAX_BYTES = 4 * 2**30
_NAMES_LISTED = 20
_OTHER_FORMATS = (".npz", ".npy", ".json", ".pb", ".tflite", ".keras", ".gguf", ".mlmodel", ".engine", ".ort")

FilePath = str | os.PathLike[str]
# An object, and the arguments of its load_state_dict.
_Change = tuple[Any, Any, dict[str, bool]]


def save(path: FilePath, model: Any, optimizer: Any = None, state: Mapping[str, Any] | None = None) -> None:
    """Write a model's weights, and with them an optimizer and other state, to one file.

    The save is atomic: whatever happens, `path` holds the old file or the new one, whole. After `distributed.init`
    every rank must call this. One writes, with sharded tensors joined, and all return once the file is there.

    Args:
        path: An HDF5 file, or a safetensors file (weights only) if it ends in `.safetensors`. Missing folders are made.
        model: A module, or a mapping from names to tensors or arrays.
        optimizer: An optimizer.
        state: Names for anything else that has `state_dict` and `load_state_dict`: a second model or optimizer, a
            schedule, `md.random_state`. Plain values go in a `types.SimpleNamespace`.

    >>> md.save("model.h5", nn.Linear(3, 2))
    >>> md.load("model.h5")["weight"].shape
    (2, 3)
    """
    path = _as_path(path, "save")
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"md.save writes weights, so {path} would not be ONNX. Use md.onnx.export(path, model, x).")
    if path.suffix.lower() in _OTHER_FORMATS:
        warnings.warn(f"md.save writes {path} as HDF5, despite its suffix. Use .h5 or .safetensors.", stacklevel=2)
    if _is_index(path):
        raise ValueError(f"md.save writes one file, and no index of shards such as {path}. End it in .safetensors.")
    weights = model if isinstance(model, Mapping) else _stateful(model, "model").state_dict()
    for name in weights:
        if not isinstance(name, str):
            raise TypeError(f"The names of a model's tensors must be strings, but one is {name!r}.")
    groups: dict[Location, Mapping[str, Any]] = {MODEL: weights}
    for location, owner in _owners(optimizer, state).items():
        groups[location] = trees.flatten(owner.state_dict(), _describe(location))
    sharing.save_once(path, groups, lambda whole: write_atomically(path, _format(path).serialize(whole)))


@overload
def load(
    path: FilePath,
    model: None = None,
    optimizer: Any = None,
    state: Mapping[str, Any] | None = None,
    strict: bool = True,
    *,
    max_bytes: int = _MAX_BYTES,
) -> dict[str, np.ndarray]: ...
@overload
def load(
    path: FilePath, model: object, optimizer: Any = None, state: Mapping[str, Any] | None = None, strict: bool = True
) -> None: ...
def load(
    path: FilePath,
    model: Any = None,
    optimizer: Any = None,
    state: Mapping[str, Any] | None = None,
    strict: bool = True,
    *,
    max_bytes: int = _MAX_BYTES,
) -> dict[str, np.ndarray] | None:
    """Read a file into a model, an optimizer and other state, in place; without a model, return `{name: ndarray}`.

    The load is all or nothing: if it raises, every object is as it was. It runs no code from the file. A sharded
    tensor gets this rank's rows, however many ranks saved it.

    Args:
        path: A file that `save` wrote, any `.safetensors` file, the `index.json` of such shards, or their folder.
        model: The module that receives the weights, in its own dtypes and on its own device.
        optimizer: The optimizer that receives the saved one's state.
        state: The objects that receive the state saved under their names. Other state in the file is not read.
        strict: With False, tensors that only the model or only the file has are skipped. Shapes must still agree.
        max_bytes: The most that is read when there is no model to check sizes against; 4 GiB by default.

    Raises:
        ValueError: If the file is damaged, foreign or too large, or does not fit what it is loaded into.

    >>> trained, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    >>> md.save("model.safetensors", trained)
    >>> _ = md.load("model.safetensors", fresh)
    >>> md.allclose(fresh.weight, trained.weight)
    True
    """
    path = _published(_as_path(path, "load"))
    owners = _owners(optimizer, state)
    expected = None if model is None else _stateful(model, "model").state_dict()
    with _format(path).open_file(path) as file:
        stored = {location: file.arrays(location) for location in (MODEL, *owners)}
        absent = [_describe(location) for location, arrays in stored.items() if arrays is None]
        if absent:
            raise ValueError(f"{path} holds no {' and no '.join(absent)}. Load only what was saved in it.")
        if expected is None:
            _check_size(path, [array for arrays in stored.values() for array in arrays.values()], max_bytes)
        else:
            stored[MODEL] = _match(path, getattr(model, "_adapted", dict)(stored[MODEL]), expected, strict)
        weights = {
            name: sharing.own_part(array, (expected or {}).get(name), f"{name!r} in {path}")
            for name, array in stored[MODEL].items()
        }
        saved = {
            where: trees.unflatten(stored[where], f"{_describe(where)} in {path}", sharing.layout_of(owner))
            for where, owner in owners.items()
        }

    changes: list[_Change] = [(owner, saved[location], {}) for location, owner in owners.items()]
    if model is not None:
        changes.insert(0, (model, weights, {} if strict else {"strict": False}))
    with replicas.keeping_stretch():
        _apply(path, changes)
    return weights if model is None else None


def read_state(path: FilePath, name: str) -> Any:
    """The tree saved as `state[name]`, or None if the file has none. No other array is read."""
    path = _as_path(path, "load")
    location = ("state", name)
    with _format(path).open_file(path) as file:
        stored = file.arrays(location)
        if stored is None:
            return None
        _check_size(path, list(stored.values()), _MAX_BYTES)
        return trees.unflatten(stored, f"{_describe(location)} in {path}")


def _as_path(path: Any, function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f'{function}() takes the path first, as in {function}("model.h5", model), not a {type(path)}.')
    return Path(path).expanduser()


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith("index.json")


def _published(path: Path) -> Path:
    """The file that stands for a model's folder, or the index of the shards that stand for a missing file."""
    file = path / "model.safetensors" if path.is_dir() else path
    return next(filter(Path.is_file, (file, file.with_name(f"{file.name}.index.json"))), path)


def _format(path: Path) -> ModuleType:
    """The module for the file's format, imported only now to keep `import minidl` quick."""
    name = "safetensors_format" if path.suffix.lower() == ".safetensors" or _is_index(path) else "hdf5_format"
    return importlib.import_module(f"minidl.io.{name}")


def _stateful(owner: Any, description: str) -> Any:
    if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
        raise TypeError(
            f"{description} needs the methods state_dict() and load_state_dict(), but is a {type(owner).__name__}. "
            "Pass the object itself, not its state. In state=, put plain values in a types.SimpleNamespace."
        )
    return owner


class _Attributes:
    """The state of a `SimpleNamespace`. A dict would not do: it could be another object's `state_dict()` by mistake."""

    def __init__(self, owner: SimpleNamespace) -> None:
        self._owner = owner

    def state_dict(self) -> dict[str, Any]:
        return vars(self._owner)

    def load_state_dict(self, saved: Any) -> None:
        if not isinstance(saved, dict):
            raise ValueError(f"A SimpleNamespace cannot take a saved {type(saved).__name__}. Pass what was saved.")
        vars(self._owner).clear()
        vars(self._owner).update(saved)


def _owners(optimizer: Any, state: Mapping[str, Any] | None) -> dict[Location, Any]:
    """Everything but the model, by its place in the file."""
    if state is not None and not (isinstance(state, Mapping) and all(isinstance(name, str) for name in state)):
        raise TypeError(f'state must map names to objects, as in state={{"schedule": schedule}}, but is {state!r}.')
    owners: dict[Location, Any] = {} if optimizer is None else {("optimizer",): optimizer}
    for name, owner in (state or {}).items():
        owners["state", name] = _Attributes(owner) if type(owner) is SimpleNamespace else owner
    return {location: _stateful(owner, _describe(location)) for location, owner in owners.items()}


def _describe(location: Location) -> str:
    return location[0] + "".join(f"[{name!r}]" for name in location[1:])


def _check_size(path: Path, arrays: list[Stored], max_bytes: int) -> None:
    total = sum(array.nbytes for array in arrays)
    if total > max_bytes:
        raise ValueError(
            f"{path} declares {total:,} bytes of arrays, over the limit of {max_bytes:,}. "
            f"Load it into a model or, if you trust the file, pass max_bytes={total}."
        )


def _match(path: Path, stored: dict[str, Stored], expected: Mapping[str, Any], strict: bool) -> dict[str, Stored]:
    """The stored arrays that the model takes; raises with every difference at once."""
    shared = {name: array for name, array in stored.items() if name in expected}
    faults = {
        "of another shape": [
            f"{name!r} is {array.shape} in the file and {sharing.whole_shape(expected[name])} in the model"
            for name, array in shared.items()
            if array.shape != sharing.whole_shape(expected[name])
        ]
    }
    # With no name in common even a lenient load is a mistake, such as a prefix on every name.
    if strict or not shared:
        faults["missing from the file"] = [*map(repr, missing_from(stored, expected))]
        faults["extra in the file"] = [repr(name) for name in stored if name not in expected]
    lines = [
        f"  {len(names)} {kind}: {', '.join(names[:_NAMES_LISTED])}{', ...' if len(names) > _NAMES_LISTED else ''}\n"
        for kind, names in faults.items()
        if names
    ]
    if lines:
        raise ValueError(
            f"The tensors in {path} do not fit the model, so nothing was loaded.\n{''.join(lines)}"
            "Build the model as it was saved. strict=False skips missing and extra tensors if others fit; to rename "
            "or drop some, edit the dict that load(path) returns and pass it to model.load_state_dict()."
        )
    return shared


def _apply(path: Path, changes: list[_Change]) -> None:
    """Give each object its tree; if one refuses, or Ctrl-C arrives, give them all their former state."""
    former = [trees.snapshot(owner.state_dict()) for owner, _, _ in changes]
    loaded = 0
    try:
        for owner, tree, options in changes:
            owner.load_state_dict(tree, **options)
            loaded += 1
    except BaseException as error:
        for index, (owner, _, _) in enumerate(changes[: loaded + 1]):
            # The one that refused may have changed half way, and may refuse its own state too.
            with suppress(Exception) if index == loaded else nullcontext():
                owner.load_state_dict(former[index])
        error.add_note(f"Nothing was loaded from {path}.")
        raise
