"""`export`: runs a model at a few sizes, watches its operations, and writes them as an ONNX file."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import minidl
from minidl.autograd.modes import autocast, no_grad
from minidl.backend.core import random
from minidl.backend.core.array import Array
from minidl.data.augmentation import Augment
from minidl.data.columns import Column
from minidl.io.atomic import require_writable, write_atomically
from minidl.modules.module import Module
from minidl.onnx.graph import Graph, Unexportable
from minidl.onnx.sizes import Merger
from minidl.onnx.tracing import Run
from minidl.tensors.tensor import Parameter, Tensor
from minidl.training.inputs import Inputs
from minidl.training.modes import in_mode, lock_of

BATCH, FIXED = "batch", "not trained"
_BATCHES = (2, 3, 7, 4, 5)  # Never 1, which broadcasts. Any expression of sizes must hold at all five.
_MOST_INLINE = 2**31 - 2**26  # Protocol buffers end at 2 GiB.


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
    opset: int | None = None,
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
        opset: From 18 to 23. By default 18, or 23 if the model has attention, which is one operator there.

    Raises:
        NotImplementedError: If something has no ONNX form. Each such thing is named, with its layer.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> md.onnx.export("model.onnx", model, md.zeros((1, 4)), classes=["no", "yes"])
    >>> md.onnx.load("model.onnx")(md.zeros((5, 4))).shape
    (5, 2)
    """
    if not isinstance(model, Module) or not example_inputs:
        raise TypeError("export needs a path, a Module, and an example of each input: export(path, model, x).")
    if opset not in (None, *range(18, 24)) or not isinstance(augment, Augment | None):
        raise ValueError(f"export needs an opset from 18 to 23 and a data.Augment but got {opset!r} and {augment!r}.")
    require_writable(path := Path(path).expanduser())
    own = getattr(model, "_onnx_settings", {})  # A model that came from a file keeps that file's.
    names = _names("input", input_names or own.get("inputs", [])[: len(example_inputs)], len(example_inputs))
    inputs = replace(Inputs.of(model, None), takes_indices=True)
    examples = [
        one.numpy() if isinstance(one, Tensor) else np.asarray(Column(name, one, inputs.floating).values)
        for name, one in zip(names, example_inputs)
    ]
    free = _free_axes(
        dict(zip(names, examples)), own.get("free_axes", {}) if input_names is None else {}, free_axes or {}
    )
    fixed = {name for axes in free.values() for name in axes.values()} <= {BATCH}

    def run(sizes: Mapping[str, int]) -> Run:
        arrays = [_resized(one, free[name], sizes) for name, one in zip(names, examples)]
        return Run(Graph(opset or 23, fixed), model, inputs, augment, dict(zip(names, arrays)))

    given = {label: one.shape[axis] for name, one in zip(names, examples) for axis, label in free[name].items()}
    try:
        with lock_of(model), in_mode(False, model), no_grad(), autocast(None), random.rewound(random.mark()):
            try:
                run(given)  # Shows the model's own errors as they are, and fills whatever it keeps between calls.
            except TypeError:  # It may rely on `Trainer` to make floats of its integer inputs.
                inputs = replace(inputs, takes_indices=False)
                run(given)
            runs = _runs(run, given)
        outputs = _names("output", output_names or runs[0].keys or own.get("outputs"), len(runs[0].outputs))
        if len({*names, *outputs}) < len(names) + len(outputs):
            raise ValueError(f"The inputs and outputs need different names but have {names} and {outputs}.")
        proto = _proto(runs, model, free, outputs, opset)
    except Unexportable as error:
        raise NotImplementedError(f"Cannot export {error}.") from None
    columns = getattr(example_inputs[0], "columns", own.get("columns")) if columns is None else columns
    listed = {"classes": own.get("classes") if classes is None else classes, "columns": columns}
    texts = {key: [*map(_plain, one)] for key, one in listed.items() if one is not None}
    helper.set_model_props(proto, {key: json.dumps(one, ensure_ascii=False) for key, one in texts.items()})
    _write(path, proto)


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


def _runs(run: Callable[[Mapping[str, int]], Run], given: Mapping[str, int]) -> list[Run]:
    """Runs at sizes near and far from the example's. A model may refuse some, such as those beyond its context."""

    def candidates(size: int, turn: int) -> list[int]:
        near = [size // 2 + 1, size + 1, size - 1, size + size // 2 + 2, size - 2, size + 3, size // 2, size + 6]
        even = [size, size * 2, size + 32, size - 32, size + 64, size - 64, size + 96, size * 3, size - 3, size - 4]
        return [one for one in (*near[turn:], *near[:turn], *even[turn:], *even[:turn]) if one > 1]

    others = {label: itertools.cycle(candidates(size, turn % 8)) for turn, (label, size) in enumerate(given.items())}
    runs: list[Run] = []
    seen: list[dict[str, int]] = []
    failure = ""
    for _ in range(36):
        sizes = {label: _BATCHES[len(runs)] if label == BATCH else next(others[label]) for label in given}
        if given and any(sizes | {BATCH: 0} == one | {BATCH: 0} for one in seen) and {*given} != {BATCH}:
            continue
        seen.append(sizes)
        try:
            runs.append(run(sizes))
        except (ValueError, IndexError, RuntimeError, AssertionError) as error:
            failure = f"at {sizes} it raises {error!r}"
            if {*given} <= {BATCH}:
                break
        if len(runs) == (len(_BATCHES) if given else 2):
            return runs
    raise ValueError(f"The model must run at other sizes of its free axes, but {failure}. Fix them with free_axes.")


def _proto(runs: list[Run], model: Module, free: dict[str, Any], outputs: list[str], opset: int | None) -> Any:
    first = runs[0]
    merger = Merger([run.graph for run in runs], [*first.arrays], first.results)
    renamed, nodes, initializers, constants = dict(zip(first.results, outputs)), [], {}, dict[Any, str]()
    for number, step in enumerate(merger.steps):
        for name in step.inputs:
            if name in first.weights and name not in initializers:
                initializers[name] = numpy_helper.from_array((weight := first.weights[name]).numpy(), name)
                initializers[name].doc_string = "" if isinstance(weight, Parameter) else FIXED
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
    graph = helper.make_graph(nodes, type(model).__name__, taken, given, [*initializers.values()])
    version = helper.make_opsetid("", opset or (23 if any(node.op_type == "Attention" for node in nodes) else 18))
    # The oldest format that holds this opset, since runtimes refuse one that is newer than they are.
    settings = {"producer_name": "minidl", "producer_version": minidl.__version__, "opset_imports": [version]}
    return helper.make_model_gen_version(graph, **settings)


def _write(path: Path, proto: Any) -> None:
    weights = proto.graph.initializer
    if sum(len(one.raw_data) for one in weights) > _MOST_INLINE:
        contents, places = bytearray(), []
        for one in weights:
            places.append((len(contents), len(one.raw_data)))
            contents += one.raw_data + bytes(-len(one.raw_data) % 4096)
        # Named by its contents, so that the old file stays whole until the new one replaces it.
        location = f"{path.name}.{hashlib.sha256(contents).hexdigest()[:12]}.data"
        write_atomically(path.with_name(location), memoryview(contents))
        for one, place in zip(weights, places):
            onnx.external_data_helper.set_external_data(one, location, *place)
            one.ClearField("raw_data")
    write_atomically(path, proto.SerializeToString())
