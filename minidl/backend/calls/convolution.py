"""The convolution and its two gradients: as one kernel, or as a matrix product with the image's patches."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from minidl.backend.calls.matmul import UNIT, Matmul
from minidl.backend.core import dtypes, layout
from minidl.backend.core.call import Call
from minidl.backend.core.compute import Position, Table, compute, identity, position, widened
from minidl.backend.core.device import launch
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.backend.core.view import View


@dataclass(frozen=True, eq=False)
class Convolution(Call):
    """A cross-correlation y = x * w over 1 to 3 spatial axes, or one of its two gradients.

    "forward" is (x, w) -> y, "input" is (dy, w) -> dx, and "weight" is (dy, x) -> dw. Shapes are PyTorch's: x is
    (N, C, ...) and w (K, C / groups, ...). All three have one floating dtype, are dense and channels-last, and are not
    empty. Padding is zeros, the same on both sides.
    """

    role: Literal["forward", "input", "weight"]
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    tf32: bool = False
    column_axis = 1

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return f"convolution {self.role}"

    @property
    def terms(self) -> int:
        """About how many products each element of the result sums."""
        _, w, y = self.as_xwy(*self.operands)
        return math.prod(y.shape) * math.prod(w.shape[1:]) // math.prod(self.outputs[0].shape)

    def as_xwy(self, first: Any, second: Any, result: Any) -> tuple[Any, Any, Any]:
        """What stands for the two inputs and the output, in the order x, w, y. A gradient takes its value's place."""
        if self.role == "forward":
            return first, second, result
        return (result, second, first) if self.role == "input" else (second, result, first)

    def lower(self) -> None:
        """One kernel over the axes (batch, group, output channel, input channel, *places, *taps)."""
        x, w, y = self.as_xwy(*self.operands)
        rank, groups = len(self.stride), self.groups
        ones, zeros = (1,) * rank, (0,) * rank

        def image(view: View, channel_axis: int, table: bool) -> Any:
            (batch, channels, *sizes), (between, channel, *spatial) = view.shape, view.element_strides
            width = channels // groups
            shape = (batch, groups, *((width, 1) if channel_axis == 2 else (1, width)))
            strides = (between, channel * width, channel, channel)
            if table:
                return Table(view.restride((*shape, *ones, *ones, *sizes), (*strides, *zeros, *zeros, *spatial)), rank)
            return view.restride((*shape, *sizes, *ones), (*strides, *spatial, *zeros))

        if self.role != "weight":  # Threads side by side take neighbouring channels, so their weights must be too.
            channels = (1, 2) if self.role == "forward" or w.shape[1] == 1 else (2, 1)
            w = compute(widened, w, like=(*channels, *range(rank + 2, 2, -1)))
        width, strides = w.shape[0] // groups, w.element_strides
        shape = (1, groups, width, w.shape[1], *ones, *w.shape[2:])
        weight = w.restride(shape, (0, strides[0] * width, *strides[:2], *zeros, *strides[2:]))
        places, taps = tuple(range(4, 4 + rank)), tuple(range(4 + rank, 4 + 2 * rank))
        if self.role == "input":
            table, factor, target, axes = image(y, 2, True), weight, image(x, 3, False), (2, *taps)
        elif self.role == "forward":
            table, factor, target, axes = image(x, 3, True), weight, image(y, 2, False), (3, *taps)
        else:
            table, factor, target, axes = image(x, 3, True), image(y, 2, False), weight, (0, *places)
        compute(_correlate, table, factor, *self._reaches(), axis=axes, out=[target])

    def _reaches(self) -> list[Any]:
        """The operands with which `_correlate` finds the element that each place and tap meets."""
        x, w, y = self.as_xwy(*self.operands)
        rank, backwards = len(self.stride), self.role == "input"
        reaches = []
        for axis, (stride, dilation) in enumerate(zip(self.stride, self.dilation, strict=True)):
            strides = [0] * 2 * rank
            strides[axis], strides[rank + axis] = (1, -dilation) if backwards else (stride, dilation)
            reaches.append(Position((x if backwards else y).shape[2:] + w.shape[2:], tuple(strides)))
        return [self.padding, self.stride if backwards else None, *reaches]

    def multiply_patches(self) -> None:
        """Another lowering, for one group: a product with a matrix that has a row for each sample and place.

        A row is its window, tap by tap with the channels fastest, and then zeros up to a multiple of `UNIT`.
        """
        x, w, y = self.as_xwy(*self.operands)
        device, rank, taps = self.device, len(self.stride), w.shape[2:]
        count, columns = math.prod(y.shape) // w.shape[0], math.prod(w.shape[1:])
        pointwise = set(taps + self.stride) == {1} and not any(self.padding)  # Then the image is its own patches.
        width = columns if pointwise else -(-columns // UNIT) * UNIT
        outputs, weight = _matrix(y, count, w.shape[0]), _matrix(w, w.shape[0], columns)
        padded = weight if width == columns else device.empty((1, w.shape[0], width), w.dtype)
        if padded is not weight and self.role != "weight":
            rows = w.restride((w.shape[0], 1, columns), (columns, 0, 1))
            compute(_look_up, Table(rows), position((width,)), out=[padded])
        if pointwise:
            patches = _matrix(x, count, width)
        else:
            patches = device.empty((1, count, width), dtypes.wide(x.dtype) if self.role == "input" else x.dtype)
            if self.role != "input":
                self._gather(x, taps, patches.reshape(y.shape[0], *y.shape[2:], width))
        a, b, c = {
            "forward": (patches, _transposed(padded), outputs),
            "weight": (_transposed(outputs), patches, padded),
            "input": (outputs, padded, patches),
        }[self.role]
        launch(device, Matmul((a, b), (c,), tf32=self.tf32))
        if padded is not weight and self.role == "weight":
            compute(identity, padded.restride(weight.shape, padded.element_strides), out=[weight])
        if self.role == "input" and not pointwise:
            # Over the axes (batch, channel, *the image's places, *taps).
            between, *places, _ = layout.dense_strides((y.shape[0], *y.shape[2:], width))
            shape = (*x.shape[:2], *(1,) * rank, *taps, *y.shape[2:])
            strides = (between, 1, *(0,) * rank, *layout.channels_last(w.shape)[2:], *places)
            target = x.restride(x.shape + (1,) * rank, x.element_strides + (0,) * rank)
            axes = tuple(range(2 + rank, 2 + 2 * rank))
            compute(
                _correlate,
                Table(patches.restride(shape, strides), rank),
                None,
                *self._reaches(),
                axis=axes,
                out=[target],
            )

    def _gather(self, x: View, taps: Shape, patches: View) -> None:
        """Fill (batch, *places, width) patches."""
        (batch, *rest), (between, *strides), spare = x.shape, x.element_strides, len(taps) + 1
        image = Table(x.restride((batch, *[1] * spare, *rest), (between, *[0] * spare, *strides)), spare)
        *places, column = (position(patches.shape, axis) for axis in range(1, spare + 1))
        windows = tuple(zip(taps, self.stride, self.padding, self.dilation, strict=True))
        compute(_patch, image, column, x.shape[1:2], windows, *places, out=[patches])


def _matrix(view: View, rows: int, columns: int) -> View:
    return view.restride((1, rows, columns), (0, columns, 1))


def _transposed(matrix: View) -> View:
    (_, rows, columns), (_, row, column) = matrix.shape, matrix.element_strides
    return matrix.restride((1, columns, rows), (0, column, row))


def _look_up(table: TableSymbol, index: Scalar) -> Scalar:
    return table[index]


def _patch(image: TableSymbol, column: Scalar, channels: Shape, windows: tuple[Shape, ...], *places: Scalar) -> Scalar:
    period, indices = channels[0], []
    for (taps, stride, padding, dilation), place in zip(reversed(windows), reversed(places)):
        indices.append(place * stride + column // period % taps * dilation - padding)
        period *= taps
    return image[(where(column < period, column % channels[0], -1), *reversed(indices))]


def _correlate(
    table: TableSymbol, factor: Scalar | None, padding: Shape, stride: Shape | None, *reaches: Scalar
) -> Scalar:
    """With a `stride` it goes backwards, from an image's element to the places whose windows hold it."""
    if stride is None:
        indices, met = [reach - margin for reach, margin in zip(reaches, padding, strict=True)], []
    else:
        shifted = [(reach + margin, step) for reach, margin, step in zip(reaches, padding, stride, strict=True)]
        indices = [reach // step if step > 1 else reach for reach, step in shifted]
        met = [reach % step == 0 for reach, step in shifted if step > 1]
    term = table[tuple(indices)] if factor is None else table[tuple(indices)] * factor
    for condition in met:
        term = where(condition, term, 0)
    return sum_of(term)
