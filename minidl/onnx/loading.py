"""`load`: an ONNX file as a module, which runs the graph's nodes as minidl's operations."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from minidl.autograd.modes import setting
from minidl.backend import devices
from minidl.backend.core import dtypes, layout, recording
from minidl.modules.module import Module
from minidl.onnx.probing import BATCH
from minidl.onnx.reading import FIXED, FUNCTIONS, TRAINED, File, Node, parameters_of
from minidl.tensors.creation import tensor
from minidl.tensors.elementwise import arranged
from minidl.tensors.tensor import Parameter, Tensor, require_tensor

_OF_SHAPES = ("Shape", "Size")


def load(path: str | os.PathLike[str]) -> Model:
    """An ONNX file of opset 11 or later as a module in eval mode, on the default device.

    Raises:
        NotImplementedError: With a list of all the operators and types in it that are not supported.
        ValueError: If it is damaged, or refers to weights outside its own folder.
    """
    return Model(File(Path(path).expanduser()))


def _on_host(file: File) -> set[str]:
    """The values that only say what shapes and settings others have. No kernel computes those."""
    known, wanted = {"", *file.arrays}, set[str]()
    for node in file.nodes:
        if node.operator in _OF_SHAPES or (known.issuperset(node.inputs) and "Random" not in node.operator):
            known.update(node.outputs)
    for node in reversed(file.nodes):
        whole = node.operator not in _OF_SHAPES and not wanted.isdisjoint(node.outputs)
        places = range(len(node.inputs)) if whole else parameters_of(node.operator)[0]
        wanted |= known & {name for place, name in enumerate(node.inputs) if place in places and name}
    return wanted


class Model(Module):
    """What `load` returns. Call it with the file's inputs, in order or by name; several outputs come as a tuple.

    The file's weights are its parameters, under their names there. In training mode its batch norms and dropouts train.

    Attributes:
        input_names: As in the file.
        output_names: As in the file.
        classes: The class names that `export` was given, or None.
        columns: The column names that it was given, or None.
    """

    def __init__(self, file: File) -> None:
        super().__init__()
        self.input_names, self.output_names = [*file.inputs], file.outputs
        self.classes, self.columns = (_listed(file.metadata.get(key, "")) for key in ("classes", "columns"))
        self._inputs, self._nodes, self._opset, self._wanted = file.inputs, file.nodes, file.opset, _on_host(file)
        self._takes_indices = any(dtype.kind in "ib" for dtype, _ in file.inputs.values())
        self._host = {name: values for name, values in file.arrays.items() if name in self._wanted}
        trained = {name for name, note in file.notes.items() if note == TRAINED}
        # An exponent that is known gets a kernel of its own, which for a square or a root is far quicker.
        single = {name: one.item() for name, one in file.arrays.items() if not one.ndim and name not in trained}
        self._exponents = {node.inputs[1]: single.get(node.inputs[1]) for node in file.nodes if node.operator == "Pow"}
        self._last_uses = {name: number for number, node in enumerate(file.nodes) for name in node.inputs}
        self._paths: dict[str, list[str]] = {}
        statistics = {name for node in file.nodes if node.operator == "BatchNormalization" for name in node.inputs[3:]}
        filters = {node.inputs[1] for node in file.nodes if node.operator.startswith("Conv")}
        for name, values in file.arrays.items():
            if name not in self._wanted and (name in self._last_uses or name in file.outputs):
                weight = arranged(tensor(values), layout.channels_last(values.shape) if name in filters else None)
                saved = name in file.notes and dtypes.is_float(values.dtype) and (values.ndim > 0 or name in trained)
                learns = saved and name not in statistics and file.notes[name] != FIXED and np.isfinite(values).all()
                self._keep(name if saved else f"constants.{len(self._paths)}", name, weight, bool(learns), saved)
        self.eval()

    def _keep(self, key: str, name: str, weight: Tensor, learns: bool, saved: bool) -> None:
        """Put a tensor where `state_dict` gives it this key, or the nearest that is free."""
        owner: Any = self
        path = [part or "_" for part in key.split(".")]
        for depth in range(len(path)):
            inner = depth + 1 < len(path)
            while hasattr(owner, path[depth]) and not (inner and isinstance(getattr(owner, path[depth]), Module)):
                path[depth] += "_"
            if inner:
                if not hasattr(owner, path[depth]):
                    owner.add_module(path[depth], Module())
                owner = getattr(owner, path[depth])
        if learns:
            owner.register_parameter(path[-1], Parameter(weight))
        else:
            owner.register_buffer(path[-1], weight, persistent=saved)
        self._paths[name] = path

    @property
    def _onnx_settings(self) -> dict[str, Any]:
        """What an export takes over."""
        free = {
            name: {
                axis: size or (f"{name}_{axis}" if axis else BATCH)
                for axis, size in enumerate(shape)
                if isinstance(size, str)
            }
            for name, (_, shape) in self._inputs.items()
            if shape is not None
        }
        names = {"inputs": self.input_names, "outputs": self.output_names}
        return {"free_axes": free, "classes": self.classes, "columns": self.columns, **names}

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        """The file's outputs."""
        given = dict(zip(self.input_names, inputs), **named)
        if given.keys() != self._inputs.keys() or len(inputs) + len(named) != len(given):
            raise TypeError(
                f"This model takes {self.input_names} but got {len(inputs)} inputs and the names {[*named]}."
            )
        values: dict[str, Any] = {**self._host, **{name: self._checked(name, x) for name, x in given.items()}}
        for name, path in self._paths.items():
            values[name] = functools.reduce(getattr, path, self)
        device = next((one.device for one in values.values() if isinstance(one, Tensor)), None) or devices.get_device()
        # A file for one batch size often runs at others, but may have that size in its shapes.
        batches = {(shape[0], len(given[name])) for name, (_, shape) in self._inputs.items() if shape}
        own, size = next(((own, size) for own, size in batches if isinstance(own, int) and own != size), (0, 0))
        advice = f" The file is for batches of {own}, not {size}: export it with a free batch axis." if own else ""
        for number, node in enumerate(self._nodes):
            if all(_as_python(values[name]) in (taken, [taken]) for name, taken in node.guards):
                try:
                    values.update(
                        zip(node.outputs, self._run(node, [values.get(name) for name in node.inputs], device))
                    )
                except Exception as error:
                    error.add_note(f"This came from the {node.operator} node {node.name!r} of the ONNX model.{advice}")
                    raise
            values.pop("", None)
            for name in node.inputs:
                if self._last_uses[name] == number and name not in self.output_names:
                    values.pop(name, None)
        outputs = tuple(_as_tensor(values[name], device) for name in self.output_names)
        if own and outputs[0].shape[:1] == (own,):
            raise ValueError(f"The result has the shape {outputs[0].shape}.{advice}")
        return outputs[0] if len(outputs) == 1 else outputs

    def _checked(self, name: str, x: Tensor) -> Tensor:
        require_tensor(f"The input {name!r}", x)
        dtype, shape = self._inputs[name]
        sizes = zip(x.shape[1:], shape[1:] if shape else ())
        if shape is not None and (
            x.ndim != len(shape) or any(isinstance(own, int) and own != size for size, own in sizes)
        ):
            raise ValueError(f"The input {name!r} needs the shape {tuple(shape)} but got {x.shape}.")
        if not dtypes.is_float(x.dtype) or x.dtype == dtypes.float64:
            return x.astype(dtype) if dtypes.is_float(dtype) or x.dtype != dtypes.float64 else x
        return x  # Floats stay as they are: a model may have been converted, and pixels may have been augmented.

    def _run(self, node: Node, arguments: list[Any], device: str) -> Sequence[Any]:
        if not self._wanted.isdisjoint(node.outputs) and node.operator not in _OF_SHAPES:
            with recording.paused(), setting(hooks=(), autocast=None):
                return [one if type(one) is list else np.asarray(one) for one in self._call(node, arguments, "cpu")]
        return self._call(node, arguments, device)

    def _call(self, node: Node, arguments: list[Any], device: str) -> Sequence[Any]:
        (on_host, asked), dtype = parameters_of(node.operator), getattr(arguments[0], "dtype", None)
        if node.operator not in _OF_SHAPES:
            arguments = [
                _as_python(one) if place in on_host else _as_tensor(one, device) for place, one in enumerate(arguments)
            ]
        if node.operator == "Pow" and self._exponents[node.inputs[1]] is not None:
            arguments[1] = self._exponents[node.inputs[1]]
        count = max((place + 1 for place, name in enumerate(node.outputs) if name), default=0)
        facts = {"outputs": count, "training": self.training, "opset": self._opset, "device": device, "dtype": dtype}
        found = FUNCTIONS[node.operator](*arguments, **node.attributes, **{name: facts[name] for name in asked})
        found = found if isinstance(found, tuple | list) else [found]
        if any(name in self._last_uses or name in self.output_names for name in node.outputs[len(found) : count]):
            raise NotImplementedError(f"md.onnx.load gives only the first {len(found)} outputs of {node.operator}.")
        return found


def _as_python(value: Any) -> Any:
    return None if value is None else value.tolist()


def _as_tensor(value: Any, device: str) -> Any:
    return tensor(value, device=device) if isinstance(value, np.ndarray) else value


def _listed(text: str) -> list[Any] | None:
    with suppress(ValueError):  # Other programs use these keys too.
        return found if isinstance(found := json.loads(text), list) else None
    return None
