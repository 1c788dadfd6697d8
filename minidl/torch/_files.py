"""`torch.save` and `torch.load`, on minidl's files. Nothing is pickled."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minidl as md
from minidl.io.checkpoint import read_state
from minidl.torch._types import as_device

_NAME, _ARRAY = "torch.save", "numpy.ndarray"


class _Whole(NamedTuple):
    value: Any

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, saved: Any) -> None:
        """Never called, but `md.save` asks for it."""


def _marked(node: Any) -> Any:
    """Files hold tensors and NumPy's arrays alike, so each of the second goes into a dict of its own."""
    if isinstance(node, Mapping):
        return {key: _marked(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return (list if isinstance(node, list) else tuple)(map(_marked, node))
    return {_ARRAY: node} if isinstance(node, np.ndarray) else node


def save(obj: Any, f: Any) -> None:
    """Write tensors, numbers and strings in dicts, lists and tuples. `md.load(path, model)` opens a state dict too."""
    if isinstance(obj, md.modules.Module):
        raise TypeError("torch.save cannot save a module, since nothing is pickled. Save model.state_dict().")
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            save(obj, path := Path(folder, "saved.pt"))
            f.write(path.read_bytes())
        return
    if isinstance(obj, Mapping) and all(type(key) is str and isinstance(one, md.Tensor) for key, one in obj.items()):
        return md.save(f, obj)
    md.save(f, {}, state={_NAME: _Whole(_marked(obj))})


def load(f: Any, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """What `save` wrote, or the weights in a file of `md.save`, on `map_location` or the default device."""
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "saved.pt")).write_bytes(f.read())
            return load(path, map_location)
    device = as_device(map_location) if isinstance(map_location, str | int) else None

    def restored(node: Any) -> Any:
        if isinstance(node, Mapping):
            return node[_ARRAY] if _ARRAY in node else {key: restored(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(restored, node))
        return md.tensor(node, device=device) if isinstance(node, np.ndarray) else node

    weights = md.load(f)
    tree = None if weights else read_state(f, _NAME)
    return restored(weights if tree is None else tree)
