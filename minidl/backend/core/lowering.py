"""Library calls restated as simpler work, for the cases in which a library has no engine."""

from collections.abc import Sequence
from typing import Any

from minidl.backend.core import dtypes, recording
from minidl.backend.core.calls import Call, Convolution, Matmul, Work
from minidl.backend.core.compute import Position, Table, compute
from minidl.backend.core.device import Device, launch
from minidl.backend.core.operators import relu, where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.backend.core.view import Buffer, View


class _Collector:
    def __init__(self) -> None:
        self.works: list[Work] = []

    def add(self, device: Device, works: Sequence[Work]) -> None:
        self.works.extend(works)


def lower(call: Call) -> tuple[list[Work], list[Buffer]]:
    """Work with the same result, in order, and the temporaries that the caller must give memory."""
    collector: Any = _Collector()
    versions = [view.buffer.version for view in call.outputs]
    with recording.using(collector):
        temporaries = _matmul(call) if isinstance(call, Matmul) else _convolution(call)
    for view, version in zip(call.outputs, versions, strict=True):
        view.buffer.version = version
    return collector.works, temporaries


def _epilogue(product: Scalar, bias: Scalar | None, rectified: bool) -> Scalar:
    result = product if bias is None else product + bias
    return relu(result) if rectified else result


def _matmul(call: Matmul) -> list[Buffer]:
    (a, b, *bias), (c, *sums) = call.inputs, call.outputs
    device = c.buffer.device
    product = device.empty(c.shape, dtypes.wide(c.dtype))
    launch(device, Matmul((a, b), (product,), tf32=call.tf32))
    compute(_epilogue, product, bias[0] if bias else None, call.relu, out=[c])
    for total in sums:
        compute(sum_of, a, axis=(0, 2), out=[total.restride((1, *total.shape, 1), (0, *total.element_strides, 0))])
    return [product.buffer]


def _correlate(table: TableSymbol, factor: Scalar, *shifts: Any) -> Scalar:
    places, paddings = shifts[: len(shifts) // 2], shifts[len(shifts) // 2 :]
    return sum_of(table[tuple(place - padding for place, padding in zip(places, paddings, strict=True))] * factor)


def _correlate_backwards(table: TableSymbol, factor: Scalar, *shifts: Any) -> Scalar:
    rank = len(shifts) // 3
    reaches = [place + padding for place, padding in zip(shifts[:rank], shifts[rank : 2 * rank], strict=True)]
    indices = [where(reach % step == 0, reach // step, -1) for reach, step in zip(reaches, shifts[2 * rank :])]
    return sum_of(table[tuple(indices)] * factor)


def _convolution(call: Call) -> list[Buffer]:
    """One kernel over the axes (batch, group, output channel, input channel, *places, *taps)."""
    assert isinstance(call, Convolution)
    x, w, y = call.as_xwy(*call.inputs, *call.outputs)
    rank, groups = len(call.stride), call.groups
    ones, zeros = (1,) * rank, (0,) * rank

    def image(view: View, channel_axis: int, table: bool) -> Any:
        width = view.shape[1] // groups
        shape = (view.shape[0], groups, *((width, 1) if channel_axis == 2 else (1, width)))
        strides = (
            view.element_strides[0],
            view.element_strides[1] * width,
            view.element_strides[1],
            view.element_strides[1],
        )
        if table:
            return Table(
                view.restride(shape + ones * 2 + view.shape[2:], strides + zeros * 2 + view.element_strides[2:]), rank
            )
        return view.restride(shape + view.shape[2:] + ones, strides + view.element_strides[2:] + zeros)

    width = w.shape[0] // groups
    weight = w.restride(
        (1, groups, width, w.shape[1], *ones, *w.shape[2:]),
        (0, w.element_strides[0] * width, *w.element_strides[:2], *zeros, *w.element_strides[2:]),
    )
    backwards = call.role == "input"
    sizes = (x if backwards else y).shape[2:] + w.shape[2:]
    reaches = []
    for axis, (stride, dilation) in enumerate(zip(call.stride, call.dilation, strict=True)):
        strides = [0] * 2 * rank
        strides[axis], strides[rank + axis] = (1, -dilation) if backwards else (stride, dilation)
        reaches.append(Position(sizes, tuple(strides)))
    places, taps = tuple(range(4, 4 + rank)), tuple(range(4 + rank, 4 + 2 * rank))
    if backwards:
        operands = (image(y, 2, True), weight, *reaches, *call.padding, *call.stride)
        compute(_correlate_backwards, *operands, axis=(2, *taps), out=[image(x, 3, False)])
    else:
        factor, target, axes = (weight, image(y, 2, False), (3, *taps))
        if call.role == "weight":
            factor, target, axes = target, factor, (0, *places)
        compute(_correlate, image(x, 3, True), factor, *reaches, *call.padding, axis=axes, out=[target])
    return []
