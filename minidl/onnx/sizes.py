"""One graph for all sizes, from the graphs of runs at several.

Python sees sizes as plain numbers, so they reach a graph as constants. Where a constant differs between the runs, it
is replaced by the simplest expression of the tensors' sizes that gives its value in every one of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.onnx.graph import Graph, Step, Unexportable, Value

_ADVICE = "Compute it with tensor operations, or fix the axis with free_axes"


def needed(steps: Sequence[Step], outputs: Sequence[str]) -> list[Step]:
    """The steps that lead to these outputs."""
    wanted, kept = {*outputs}, []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


class Merger:
    """Rewrites the first of the runs' graphs, whose steps and constants become those for all sizes."""

    def __init__(self, runs: Sequence[Graph], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._runs, self.graph = runs, runs[0]
        # Each free size, as it was in the runs: a value and an axis that has it.
        self._sizes: dict[tuple[int, ...], tuple[str, int]] = {}
        self._inputs, self._made = inputs, dict[Any, Value]()
        steps = [needed(run.steps, outputs) for run in runs]
        self._note(inputs)
        self.steps: list[Step] = []
        for step, *others in itertools.zip_longest(*steps):
            if any(other != step for other in others):
                step, *others = map(_as_global, runs, (step, *others))
            if step is None or any(other != step for other in others):
                layer = next(one for one in (step, *others) if one is not None).layer
                raise Unexportable(f"{layer}, which runs other operations at other sizes. {_ADVICE}")
            first = len(self.graph.steps)
            self.graph.layer = step.layer
            sources = tuple(self._general(name, step.operator == "Reshape") for name in step.inputs)
            self.steps += [*self.graph.steps[first:], step._replace(inputs=sources)]
            self._note(step.outputs)

    def _note(self, names: Sequence[str]) -> None:
        for name in names:
            if all(name in run.shapes for run in self._runs):
                for axis, sizes in enumerate(zip(*(run.shapes[name] for run in self._runs))):
                    if len({*sizes}) > 1 and self._sizes.get(sizes, ("",))[0] not in self._inputs:
                        self._sizes[sizes] = name, axis  # The latest, as a program would most likely have read.

    def _general(self, name: str, reshapes: bool) -> str:
        """The name of what takes the place of a step's input."""
        graph = self.graph
        if name not in self._runs[-1].constants:
            return name
        found, layer = [run.constants[name] for run in self._runs], graph.layers[name]
        if isinstance(found[0], Array):
            if all(one.coincides(found[0]) for one in found):
                return name
            if any(one.buffer.version for one in found if one.buffer is not found[0].buffer):
                raise Unexportable(f"a tensor in {layer} that a kernel made outside minidl's operations")
            found = [one.get() for one in found]
        if all(one.shape == found[0].shape and one.tobytes() == found[0].tobytes() for one in found):
            return name
        if any(one.shape != found[0].shape for one in found) or found[0].size > 16:
            raise Unexportable(f"an array in {layer} that is made on the host and differs between calls. {_ADVICE}")
        columns = np.stack(found).reshape(len(found), -1).T
        if reshapes and (varies := (columns != columns[:, :1]).any(1)).sum() == 1 and columns.min() > 0:
            return graph.value(np.where(varies, -1, columns[:, 0])).name
        numbers = [graph.cast(self._number(column, layer), found[0].dtype) for column in columns]
        joined = graph.Concat(*numbers, axis=0) if len(numbers) > 1 else numbers[0]
        return (joined if found[0].ndim == 1 else graph.Reshape(joined, [*found[0].shape])).name

    def _number(self, wanted: np.ndarray, layer: str) -> Any:
        """A vector of one element, which is `wanted` in the runs."""
        graph = self.graph
        if (wanted == wanted[0]).all():
            return wanted[:1]
        if (wanted % 1 == 0).all() and (value := self._whole(wanted.astype(np.int64))):
            return value
        for factors in self._products(1, 2, 3) if wanted.dtype.kind == "f" else ():
            sizes = np.prod(factors, axis=0)
            for power in (1, -1, 0.5, -0.5):
                if np.allclose(ratios := wanted / sizes ** float(power), ratios[0], rtol=1e-6, atol=0):
                    return graph.Mul(
                        graph.Pow(graph.cast(self._product(factors), dtypes.float32), power), float(ratios[0])
                    )
        raise Unexportable(f"a number in {layer} that follows from the sizes in no simple way. {_ADVICE}")

    def _whole(self, wanted: np.ndarray) -> Value | None:
        """From one size; from the sum or difference of two, as in a centred pad or crop; or from a product."""
        graph, low, high = self.graph, int(wanted.min()), int(wanted.max())
        for factors in self._products(1):
            if line := _line(np.array(factors[0]), wanted):
                return self._on_line(self._product(factors), line)
        for (free,) in self._products(1):
            if (np.clip(free, low, high) == wanted).all():
                value = graph.Max(self._product([free]), low) if min(free) < low else self._product([free])
                return graph.Min(value, high) if max(free) > high else value
        for factors in self._products(2):
            if line := _line(np.prod(factors, axis=0), wanted):
                return self._on_line(self._product(factors), line)
        for (a, b), sign in itertools.product(itertools.permutations(self._sizes, 2), (-1, 1)):
            if (sizes := np.add(a, np.multiply(b, sign))).min() >= 0 and (line := _line(sizes, wanted, 2)):
                return self._on_line(
                    graph.node("Add" if sign > 0 else "Sub", self._product([a]), self._product([b])), line
                )
        for factors in self._products(3):
            if line := _line(np.prod(factors, axis=0), wanted):
                return self._on_line(self._product(factors), line)
        return None

    def _on_line(self, value: Value, line: tuple[int, int, int]) -> Value:
        for operator, number, neutral in zip(("Mul", "Add", "Div"), line, (1, 0, 1)):
            value = value if number == neutral else self.graph.node(operator, value, number)
        return value

    def _products(self, *counts: int) -> Iterator[tuple[tuple[int, ...], ...]]:
        for count in counts:
            yield from itertools.combinations_with_replacement(self._sizes, count)

    def _product(self, factors: Sequence[tuple[int, ...]]) -> Value:
        name, axis = key = self._sizes[factors[0]]
        if key not in self._made:
            self._made[key] = self.graph.Shape(Value(name, dtypes.int64), start=axis, end=axis + 1)
        return self.graph.Mul(self._made[key], self._product(factors[1:])) if factors[1:] else self._made[key]


def _as_global(run: Graph, step: Any) -> Any:
    """Pooling whose window is the whole input, in the form that does not name its size."""
    if (
        step is None
        or step.operator not in ("MaxPool", "AveragePool")
        or step.outputs[1:]
        or any(step.attributes["pads"])
    ):
        return step
    whole = run.shapes.get(step.inputs[0], ())[2:] == tuple(step.attributes["kernel_shape"])
    return step._replace(operator=f"Global{step.operator}", attributes={}) if whole else step


def _line(sizes: np.ndarray, wanted: np.ndarray, most: int = 256) -> tuple[int, int, int] | None:
    """Whole (a, b, c) with wanted = (a · size + b) // c: a line, or a quotient that is rounded down or up."""
    low, high = sizes.argmin(), sizes.argmax()
    if sizes[low] == sizes[high]:
        return None
    slope = int((wanted[high] - wanted[low]) // (sizes[high] - sizes[low]))
    if (wanted - slope * sizes == (offset := int(wanted[0] - slope * sizes[0]))).all():
        return slope, offset, 1
    divisors = np.arange(2, most + 1)[:, None]
    for offsets in (0 * divisors, divisors - 1):
        for place in np.flatnonzero(((sizes + offsets) // divisors == wanted).all(1)):
            return 1, offsets[place].item(), divisors[place].item()
    return None
