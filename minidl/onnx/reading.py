"""An ONNX file, checked, as a flat list of nodes and a dict of arrays."""

from __future__ import annotations

import collections
import functools
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper

from minidl.backend.core import dtypes
from minidl.onnx.layers import LAYERS
from minidl.onnx.operators import CONTEXT, ON_HOST, OPERATORS

FUNCTIONS = OPERATORS | LAYERS
TRAINED, FIXED = "trained", "not trained"  # The doc strings of an initializer that is a parameter, and that is none.
_OLDEST = 11
_STANDARD = ("", "ai.onnx")


class Node(NamedTuple):
    """One use of an operator. It runs only if each named value in `guards` is as given, since it may be in a branch."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    guards: tuple[tuple[str, bool], ...]


@functools.cache
def parameters_of(operator: str) -> tuple[frozenset[int], frozenset[str]]:
    """The places of the inputs that an operator reads on the host, and the facts that it asks for."""
    listed = inspect.signature(FUNCTIONS[operator]).parameters.values()
    places = (place for place, one in enumerate(listed) if one.name in ON_HOST and one.kind != one.KEYWORD_ONLY)
    return frozenset(places), frozenset(one.name for one in listed if one.name in CONTEXT)


class File:
    """What a file holds.

    Attributes:
        inputs: By name, the dtype, and the shape in numbers and axes' names, or None.
        arrays: The constants and initializers. `notes` has TRAINED, FIXED or another text for each initializer.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.arrays, self.notes = path, dict[str, np.ndarray](), dict[str, str]()
        self._unsupported: set[str] = set()
        try:
            self._read(onnx.load_model_from_string(path.read_bytes()))
        except (DecodeError, _Damaged, UnicodeError, onnx.checker.ValidationError) as error:
            raise ValueError(
                f"{path} is truncated or damaged, or is not an ONNX file ({error}). Fetch it again."
            ) from None
        if self._unsupported:
            raise NotImplementedError(f"{path} uses what md.onnx.load lacks: {', '.join(sorted(self._unsupported))}.")

    def _read(self, proto: Any) -> None:
        _check_text(proto)
        self.opset = next((one.version for one in proto.opset_import if one.domain in _STANDARD), None)
        if not (proto.opset_import and proto.graph.output):
            raise _Damaged("it has no outputs or no opset")
        if self.opset is not None and self.opset < _OLDEST:
            self._unsupported.add(f"opset {self.opset} (raise it to {_OLDEST} or later with onnx.version_converter)")
        graph = (inliner.inline_local_functions(proto) if proto.functions else proto).graph
        self.nodes = [*self._flattened(graph, {}, "", ())]
        self.metadata = _properties(proto)
        self.inputs = {one.name: self._described(one) for one in graph.input if one.name not in self.arrays}
        self.outputs = [one.name for one in graph.output]
        if any(one.type.HasField("sequence_type") for one in graph.output):
            self._unsupported.add("outputs that are sequences")
        known = {"", *self.inputs, *self.arrays}
        for needs, gives in (*((node.inputs, node.outputs) for node in self.nodes), (self.outputs, ())):
            if not known.issuperset(needs):
                raise _Damaged(f"nothing makes {min({*needs} - known)!r}")
            known.update(gives)
        signature = _properties(graph).get("pkg.torch.export.ExportedProgram.graph_signature", "")
        self._separate_equals(newer=bool(signature))
        self._note_origins(graph, signature)

    def _separate_equals(self, newer: bool) -> None:
        """PyTorch stores weights that happen to be equal only once, which would tie them in training.

        Its older exporter gives the others as an Identity. The newer leaves no trace, but a weight with one number in
        every place has not been trained, and is taken to be each layer's own.
        """
        nodes, uses = [], collections.Counter[str]()

        def unmarked(name: str) -> bool:
            return self.notes.get(name, FIXED) not in (TRAINED, FIXED) and self.arrays[name].dtype.kind not in "iub"

        def copied(name: str, new: str) -> str:
            self.arrays[new], self.notes[new] = self.arrays[name], ""
            return new

        def own(name: str) -> str:
            uses[name] += 1
            if uses[name] > 1 and unmarked(name) and (one := self.arrays[name]).size > 1 and one.min() == one.max():
                return copied(name, f"{name}#{uses[name]}")
            return name

        for node in self.nodes:
            if node.operator == "Identity" and node.inputs and unmarked(node.inputs[0]):
                copied(node.inputs[0], node.outputs[0])
            else:
                nodes.append(node._replace(inputs=tuple(map(own, node.inputs))) if newer else node)
        self.nodes = nodes

    def _note_origins(self, graph: Any, signature: str) -> None:
        """PyTorch's newer exporter stores masks and tables as it does weights, but says what each was made from."""
        kinds = {name: kind for kind, name in re.findall(r": (\w+) target='(.*?)'", signature)}
        parameters = [name for name, kind in kinds.items() if kind == "PARAMETER"]
        folded = {one.name: _properties(one).get("pkg.onnxscript.optimizer.folded_from") for one in graph.value_info}
        for key in self.notes if parameters else ():
            if (name := key.partition("#")[0]) in kinds:
                self.notes[key] = TRAINED if kinds[name] == "PARAMETER" else FIXED
            elif sources := folded.get(name):
                self.notes[key] = TRAINED if any(f"'{one}" in sources for one in parameters) else FIXED

    def _dtype(self, number: int) -> Any:
        if number not in helper.get_all_tensor_dtypes():
            self._unsupported.add("values that are not tensors of a known type")
            return None
        try:
            return dtypes.as_dtype(helper.tensor_dtype_to_np_dtype(number))
        except (TypeError, ValueError):
            self._unsupported.add(f"the type {onnx.TensorProto.DataType.Name(number)}")

    def _described(self, value: Any) -> tuple[Any, Any]:
        kind = value.type.tensor_type
        shape = [one.dim_value if one.dim_value > 0 else one.dim_param for one in kind.shape.dim]
        return self._dtype(kind.elem_type), shape if kind.HasField("shape") else None

    def _array(self, tensor: Any) -> np.ndarray:
        folder = self._path.parent
        if external_data_helper.uses_external_data(tensor):
            location = {one.key: one.value for one in tensor.external_data}.get("location", "")
            if not Path(os.path.realpath(folder / location)).is_relative_to(folder.resolve()):
                raise ValueError(
                    f"{self._path} takes weights from {location!r}, outside its folder. Move them into it."
                )
            if not (folder / location).is_file():
                raise FileNotFoundError(f"{self._path} takes weights from {location!r}, which is not beside it.")
        try:
            return numpy_helper.to_array(tensor, str(folder)) if self._dtype(tensor.data_type) else np.zeros(())
        except (ValueError, TypeError) as error:
            raise _Damaged(f"{tensor.name}: {error}") from None

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._attribute, value)]
        return (
            value.decode()
            if isinstance(value, bytes)
            else self._array(value)
            if isinstance(value, onnx.TensorProto)
            else value
        )

    def _flattened(self, graph: Any, outer: Mapping[str, str], prefix: str, guards: tuple[Any, ...]) -> Iterator[Node]:
        """A graph's nodes. Those of a branch get its `prefix` before the names of what they make."""
        made = [
            *(one.name for one in graph.initializer),
            *(name for node in graph.node for name in node.output if name),
        ]
        names = {**outer, **{name: prefix + name for name in made}}
        for one in graph.initializer:
            self.arrays[names[one.name]], self.notes[names[one.name]] = self._array(one), one.doc_string
        for number, node in enumerate(graph.node):
            operator = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
            attributes = {one.name: self._attribute(helper.get_attribute_value(one)) for one in node.attribute}
            inputs, outputs = ([names.get(name, name) for name in group] for group in (node.input, node.output))
            if operator == "Constant" and len(attributes) == 1 and not {"value_string", "sparse_value"} & {*attributes}:
                ((kind, value),) = attributes.items()
                self.arrays[outputs[0]] = np.asarray(value, np.float32 if "float" in kind else None)
                if self.arrays[outputs[0]].dtype.kind in "OU":
                    self._unsupported.add("constants that are not numbers")
                continue
            for taken, key in ((True, "then_branch"), (False, "else_branch")) if operator == "If" else ():
                branch, inner = attributes.pop(key), f"{prefix}{number}/{key}/"
                yield from self._flattened(branch, names, inner, (*guards, (inputs[0], taken)))
                inputs += [inner + one.name for one in branch.output]
            while inputs and not inputs[-1]:
                inputs.pop()
            self._check(operator, len(inputs), attributes)
            yield Node(operator, node.name, tuple(inputs), tuple(outputs), attributes, guards)

    def _check(self, operator: str, inputs: int, attributes: dict[str, Any]) -> None:
        if operator not in FUNCTIONS:
            self._unsupported.add(operator)
            return
        if operator == "Cast":
            self._dtype(attributes.get("to", 0))
        try:
            facts = dict.fromkeys(parameters_of(operator)[1])
            inspect.signature(FUNCTIONS[operator]).bind(*range(inputs), **attributes, **facts)
        except TypeError as error:
            self._unsupported.add(f"{operator} ({error})")


def _properties(message: Any) -> dict[str, str]:
    return {one.key: one.value for one in message.metadata_props}


def _check_text(message: Any) -> None:
    """Protocol buffers give a string that is not UTF-8 as bytes, and raise nothing."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            found = getattr(message, field.name)
            if hasattr(found, "DESCRIPTOR") and not message.HasField(field.name):
                continue
            for one in found if hasattr(found, "extend") else [found]:
                if isinstance(one, bytes):
                    raise _Damaged(f"{one[:40]!r} is not text")
                if field.type == field.TYPE_MESSAGE:
                    _check_text(one)


class _Damaged(Exception):
    """What is wrong with the file."""
