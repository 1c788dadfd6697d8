"""`export`: runs a model at many sizes, watches its operations, and writes them as an ONNX file."""

from __future__ import annotations

import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

import minidl
from minidl.autograd.modes import autocast, no_grad
from minidl.backend.core import random
from minidl.backend.core.array import Array
from minidl.data.augmentation import Augment
from minidl.data.columns import Column
from minidl.io.atomic import require_writable
from minidl.modules.modes import in_mode, lock_of
from minidl.modules.module import Module
from minidl.onnx.graph import Graph, Unexportable
from minidl.onnx.loading import load
from minidl.onnx.probing import BATCH, REFUSALS, Probes
from minidl.onnx.rehearsal import rehearsing
from minidl.onnx.tracing import Run, call, tensors_in
from minidl.onnx.writing import write
from minidl.tensors.creation import tensor
from minidl.tensors.tensor import Parameter, Tensor
from minidl.training.inputs import Inputs


def export(
    path: str | os.PathLike[str],
    model: Module,
    *example_inputs: Any,
    free_axes: Mapping[str, Mapping[int, str]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    augment: Augment | None = None,
    classes: Sequence[Any] | None = None,
    columns: Sequence[Any] | None = None,
    opset: int = 18,
) -> None:
    """Write the model's eval mode as an ONNX file, atomically.

    Args:
        path: The file. Weights of over 2 GB go into a second one beside it.
        model: Its `forward` takes the inputs, and returns a tensor, or tuples or a dict of them.
        example_inputs: A batch of each input: tensors, arrays or pandas frames. The file takes their dtypes.
        free_axes: By input name, the names of the axes that may have any size: `{"input": {0: "batch", 1: "time"}}`.
            Axes of one name have one size. An input that is not listed has a free first axis, "batch".
        input_names: By default "input", or "input_0", "input_1", ...
        output_names: By default the keys of a dict, or else likewise.
        augment: The file then normalises its first input as this does.
        classes: Names for the outputs' columns, kept as JSON in the file's metadata.
        columns: The same for the input's. By default those of a frame.
        opset: From 18 to 23. At 23 attention is one operator, which needs ONNX Runtime 1.23.

    Raises:
        NotImplementedError: If something has no ONNX form. Each such thing is named, with its layer.

    Warns:
        UserWarning: If the model does something else than the file at some size of a free axis, or if its
            weights are bfloat16 or float64.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> md.onnx.export("model.onnx", model, md.zeros((1, 4)), classes=["no", "yes"])
    >>> md.onnx.load("model.onnx")(md.zeros((5, 4))).shape
    (5, 2)
    """
    if not isinstance(model, Module) or not example_inputs:
        raise TypeError("export needs a path, a Module, and an example of each input: export(path, model, x).")
    if opset not in range(18, 24) or not isinstance(augment, Augment | None):
        raise ValueError(f"export needs an opset from 18 to 23 and a data.Augment but got {opset!r} and {augment!r}.")
    require_writable(path := Path(path).expanduser())
    own = getattr(model, "_onnx_settings", {})  # A model that came from a file keeps that file's.
    names = _names("input", input_names or own.get("inputs", [])[: len(example_inputs)], len(example_inputs))
    if free_axes is None and own and not any(own["free_axes"].values()):  # Its nodes may take any batch all the same.
        with suppress(ValueError, NotImplementedError):
            options: Any = {"output_names": output_names, "augment": augment, "classes": classes, "columns": columns}
            batched = {name: {0: BATCH} for name in names}
            return export(path, model, *example_inputs, free_axes=batched, input_names=names, opset=opset, **options)
    inputs = replace(Inputs.of(model, None), takes_indices=True)
    examples = {
        name: one.numpy() if isinstance(one, Tensor) else np.asarray(Column(name, one, inputs.floating).values)
        for name, one in zip(names, example_inputs)
    }
    free = _free_axes(examples, own.get("free_axes", {}) if input_names is None else {}, free_axes or {})
    fixed = {name for axes in free.values() for name in axes.values()} <= {BATCH}

    def real(sizes: Mapping[str, int]) -> dict[str, Tensor]:
        device = inputs.device.name
        return {name: tensor(_resized(one, free[name], sizes), device=device) for name, one in examples.items()}

    def run(sizes: Mapping[str, int], budget: float) -> Run:
        with rehearsing(model, budget) as rehearsal:
            blanks = {}
            for name, one in examples.items():
                shape = (sizes[free[name][axis]] if axis in free[name] else size for axis, size in enumerate(one.shape))
                blanks[name] = rehearsal.blank(inputs.device, tuple(shape), one.dtype)
            return Run(Graph(opset, fixed), model, inputs, augment, blanks)

    def begin() -> Run:
        try:
            return Run(Graph(opset, fixed), model, inputs, augment, real(given))
        except Unexportable:
            with suppress(*REFUSALS):  # Packing reads lengths on the host only when they have values.
                return run(given, math.inf)
            raise

    given = {label: one.shape[axis] for name, one in examples.items() for axis, label in free[name].items()}
    try:
        with _evaluating(model):
            try:  # Shows the model's own errors as they are, and fills whatever it keeps between calls.
                first = begin()
            except TypeError:  # It may rely on `Trainer` to make floats of its integer inputs.
                inputs = replace(inputs, takes_indices=False)
                first = begin()
            probes = Probes(run, given)
        outputs = _names("output", output_names or first.keys or own.get("outputs"), len(first.outputs))
        if len({*names, *outputs}) < len(names) + len(outputs):
            raise ValueError(f"The inputs and outputs need different names but have {names} and {outputs}.")
        proto, weights = _proto(probes, model, free, outputs)
    except Unexportable as error:
        raise NotImplementedError(f"Cannot export {error}.") from None
    columns = getattr(example_inputs[0], "columns", own.get("columns")) if columns is None else columns
    listed = {"classes": own.get("classes") if classes is None else classes, "columns": columns}
    texts = {key: [*map(_plain, one)] for key, one in listed.items() if one is not None}
    helper.set_model_props(proto, {key: json.dumps(one, ensure_ascii=False) for key, one in texts.items()})
    write(path, proto, weights)
    if rare := {str(one.dtype) for one in weights.values() if isinstance(one, Parameter)} & {"bfloat16", "float64"}:
        advice = 'Export model.astype("float32") to serve it.'
        warnings.warn(f"{path} has {min(rare)} weights, for which runtimes lack many operators. {advice}", stacklevel=2)
    limits = probes.limits
    if probes.unsettled and not any("Random" in node.op_type for node in proto.graph.node):
        with _evaluating(model):
            loaded = load(path).to(inputs.device.name)
            for label in probes.unsettled:
                tensors = real(given | {label: 1})
                if not _agree(functools.partial(call, model, inputs, augment, tensors), loaded, tensors):
                    limits.append(f"at {label}=1, where it gives another result")
    if limits:
        warnings.warn("\n".join(f"{path} differs from the model {limit}." for limit in limits), stacklevel=2)


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    with lock_of(model), in_mode(False, model), no_grad(), autocast(None), random.rewound(random.mark()):
        yield


def _agree(model: Callable[[], Any], loaded: Module, given: dict[str, Tensor]) -> bool:
    """Whether the file gives what the model does, if that gives anything."""
    wanted = None
    try:
        copies = [one.clone() for one in given.values()]  # The model may write to its inputs.
        wanted = [one.numpy().astype(np.float64) for one in tensors_in(model())]
        found = [one.numpy().astype(np.float64) for one in tensors_in(loaded(*copies))]
    except REFUSALS:
        return wanted is None
    return [one.shape for one in found] == [one.shape for one in wanted] and all(
        np.allclose(one, other, 0, 0.02 * abs(other[np.isfinite(other)]).max(initial=1e-3), equal_nan=True)
        for one, other in zip(found, wanted)
    )


def _plain(name: Any) -> Any:
    name = name.item() if isinstance(name, np.generic) else name
    return name if isinstance(name, str | int | float) else str(name)


def _names(kind: str, given: Sequence[str] | None, count: int) -> list[str]:
    if given and (
        isinstance(given, str) or len(given) != count or not all(isinstance(one, str) and one for one in given)
    ):
        raise ValueError(f"{kind}_names must be a list of {count} names but is {given!r}.")
    return [*given] if given else [kind] if count == 1 else [f"{kind}_{number}" for number in range(count)]


def _free_axes(examples: dict[str, np.ndarray], known: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    free, sizes = {}, dict[str, int]()
    if not given.keys() <= examples.keys():
        raise ValueError(f"free_axes needs the inputs' names, {[*examples]}, as keys but has {[*given]}.")
    for name, example in examples.items():
        axes = given.get(name, known.get(name, {0: BATCH} if example.ndim else {}))
        if not isinstance(axes, Mapping) or not all(-example.ndim <= axis < example.ndim for axis in axes):
            raise ValueError(f'free_axes needs axes of {example.shape} for {name!r}, as in {{0: "batch"}}, not {axes}.')
        free[name] = {axis % example.ndim: label for axis, label in axes.items()}
        for axis, label in free[name].items():
            if sizes.setdefault(label, example.shape[axis]) != example.shape[axis] or not example.size:
                raise ValueError(
                    f"The axis {label!r} has the size {sizes[label]}, but {name!r} has the shape {example.shape}. "
                    f"Say which of its axes are free, if any: free_axes={{{name!r}: {{}}}}."
                )
    return free


def _resized(example: np.ndarray, axes: Mapping[int, str], sizes: Mapping[str, int]) -> np.ndarray:
    for axis, label in axes.items():
        example = example.take(np.arange(sizes[label]), axis, mode="wrap")
    return example


def _proto(probes: Probes, model: Module, free: dict[str, Any], outputs: list[str]) -> tuple[Any, dict[str, Tensor]]:
    """The file without its weights, and those."""
    runs, merger, first = probes.runs, probes.merger, probes.runs[0]
    renamed, nodes, weights, constants = dict(zip(first.results, outputs)), [], {}, dict[Any, str]()
    for number, step in enumerate(merger.steps):
        for name in step.inputs:
            if name in first.weights:
                weights[name] = first.weights[name]
            elif name in first.graph.constants and name not in renamed:
                values = one.get() if isinstance(one := first.graph.constants[name], Array) else one
                renamed[name] = constants.setdefault((values.dtype, values.shape, values.tobytes()), name)
                if renamed[name] == name:
                    nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values)))
        sources, results = ([renamed.get(one, one) for one in group] for group in (step.inputs, step.outputs))
        while not sources[-1]:
            sources.pop()
        label = f"{step.layer.partition(' (')[0]}/{step.operator}_{number}"
        nodes.append(helper.make_node(step.operator, sources, results, label, **step.attributes))
    labels = {
        tuple(run.arrays[name].shape[axis] for run in runs): label
        for name in free
        for axis, label in free[name].items()
    }

    def described(name: str, arrays: Sequence[Any]) -> Any:
        axes = enumerate(zip(*(one.shape for one in arrays)))
        shape = [sizes[0] if len({*sizes}) == 1 else labels.get(sizes, f"{name}_{axis}") for axis, sizes in axes]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape)

    taken = [described(name, [run.arrays[name] for run in runs]) for name in first.arrays]
    given = [described(name, [run.outputs[place] for run in runs]) for place, name in enumerate(outputs)]
    graph = helper.make_graph(nodes, type(model).__name__, taken, given)
    version = helper.make_opsetid("", first.graph.opset)
    # The oldest format that holds this opset, since runtimes refuse one that is newer than they are.
    settings = {"producer_name": "minidl", "producer_version": minidl.__version__, "opset_imports": [version]}
    return helper.make_model_gen_version(graph, **settings), weights
