"""Watches one call of a model, and gives each of its operations to a rule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minidl.autograd.observing import Application, observe
from minidl.backend.core.view import Buffer
from minidl.data.augmentation import Augment
from minidl.modules.module import Module
from minidl.onnx.graph import Graph, Unexportable, Value
from minidl.onnx.rules import RULES
from minidl.tensors.tensor import Tensor
from minidl.training.inputs import Inputs


class Run:
    """One call of the model, written into `graph`."""

    def __init__(
        self, graph: Graph, model: Module, inputs: Inputs, augment: Augment | None, given: dict[str, Tensor]
    ) -> None:
        self.graph, self.arrays, self._problems, self._versions = graph, given, dict[str, None](), dict[Buffer, int]()
        self.weights = dict([*model.named_buffers(), *model.named_parameters()])
        self.weights = {f"{name}_" if name in given else name: one for name, one in self.weights.items()}
        for name, one in (*self.weights.items(), *given.items()):
            graph.hold(one, Value(name, one.dtype))
        graph.varying.update(given)
        before = {name: one._data.buffer.version for name, one in self.weights.items()}
        with observe(self._add):
            returned = call(model, inputs, augment, given)
        self.keys = [*returned] if isinstance(returned, Mapping) else None
        self.outputs = [*tensors_in(returned)]
        if changed := [name for name, one in self.weights.items() if one._data.buffer.version != before[name]]:
            self._problems[f"a model that changes its own {changed[0]} in eval mode"] = None
        graph.layer = "the model's result"
        self._check_unchanged(self.outputs)
        if self._problems:
            raise Unexportable("; nor ".join(self._problems))
        self.results = [graph.Identity(one).name for one in self.outputs]
        graph.held, self._versions = {}, {}  # They hold every activation.

    def _add(self, application: Application) -> None:
        if application.parent is None:
            self._enter(application)
            writes = application.operation in ("assign", "setitem", "apply")
            target = {_buffer(one) for one in application.inputs[: None if application.operation == "apply" else 1]}
            self._check_unchanged([one for one in application.inputs if not (writes and _buffer(one) in target)])
            self._lower(application)
            for one in (*application.inputs, *application.outputs):
                self._versions[_buffer(one)] = _buffer(one).version

    def _enter(self, application: Application) -> None:
        self.graph.layer = f"{application.path or 'the model'} ({type(application.module).__name__})"

    def _check_unchanged(self, tensors: Sequence[Any]) -> None:
        """Note a problem if something that was not observed has written to one of these since its last use."""
        for buffer in map(_buffer, tensors):
            if self._versions.pop(buffer, buffer.version) != buffer.version:
                self._problems[f"a write to a tensor's .data, before {self.graph.layer}"] = None

    def _lower(self, application: Application) -> None:
        graph, outputs = self.graph, application.outputs
        self._enter(application)
        try:
            rule = RULES.get(application.operation)
            found = rule(graph, outputs, *application.arguments.values()) if rule else None
            if found is None:
                for part in application.parts:
                    self._lower(part)
                self._enter(application)
                made = {_buffer(one) for one in outputs} - {*map(_buffer, application.inputs)} - graph.held.keys()
                if any(buffer.version for buffer in made):
                    raise Unexportable(application.name)
                return
        except Unexportable as error:
            self._problems[f"{error} in {graph.layer}"] = None
            found = [Value("", one.dtype) for one in outputs]
        for output, value in zip(outputs, found if type(found) is list else [found]):
            graph.hold(output, graph.cast(value, output.dtype))


def call(model: Module, inputs: Inputs, augment: Augment | None, given: dict[str, Tensor]) -> Any:
    """What the file is to compute."""
    tensors = [one.astype(inputs.floating) if inputs.converts(one) else one for one in given.values()]
    if augment is not None:
        tensors[0] = augment._normalised(tensors[0].astype(inputs.floating))
    return model(*tensors)


def _buffer(x: Any) -> Buffer:
    return (x._data if isinstance(x, Tensor) else x).buffer


def tensors_in(result: Any) -> Iterator[Tensor]:
    """The tensors in what a model returned."""
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for one in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(one)
    elif result is not None:
        raise Unexportable(f"a result of the type {type(result).__name__}. Return tensors")
