"""A convolution and its gradients as products, whose tables of offsets walk the windows of a padded image."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from minidl.backend.calls import Convolution, Fused
from minidl.backend.core.compute import Table, identity, position
from minidl.backend.core.layout import Shape
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.backend.core.view import View
from minidl.backend.llvm.jobs import Job, Machine, temporary
from minidl.backend.llvm.kernels import formula_jobs
from minidl.backend.llvm.nests import LANES
from minidl.backend.llvm.products import Axes, Operand, product_jobs, run_of, size_of


def convolution_jobs(call: Convolution, machine: Machine, fused: Fused | None = None) -> Iterator[Job]:
    """The groups are the product's batch."""
    x, w, y = call.as_xwy(*call.operands)
    if call.role == "input":
        yield from _input_jobs(call, machine, fused)
        return
    inputs, outputs = w.shape[1], w.shape[0] // call.groups
    x = yield from _padded(x, call.padding, call.padding)
    places, window = _places(x, y.shape[2:], call.stride), (*_places(x, w.shape[2:], call.dilation)[1:], (inputs, 1))
    terms, pixels, channels = size_of(window), ((size_of(places), y.shape[1]),), ((outputs, 1),)
    patches, results = Operand(x, inputs, places, window), Operand(y, outputs, pixels, channels)
    weights = Operand(w, outputs * terms, ((outputs, terms),), ((terms, 1),))
    if call.role == "forward":
        yield from product_jobs(machine, call.groups, patches, _transposed(weights), results, fused=fused)
    elif (run_of(window) % LANES == 0 or run_of(window) == terms) and not terms < min(outputs, 4 * LANES):
        yield from product_jobs(machine, call.groups, _transposed(results), patches, weights)
    else:  # The patches cannot be packed by vectors, or are too short to fill a tile.
        yield from product_jobs(machine, call.groups, _transposed(patches), results, _transposed(weights))


def _input_jobs(call: Convolution, machine: Machine, fused: Fused | None) -> Iterator[Job]:
    """Pixels that are alike modulo the stride meet the same taps, so each such phase is a product of its own."""
    x, w, y = call.as_xwy(*call.operands)
    inputs, outputs = w.shape[1], w.shape[0] // call.groups
    axes = list(zip(x.shape[2:], y.shape[2:], w.shape[2:], call.stride, call.padding, call.dilation, strict=True))
    before = [max(((taps - 1) * gap - margin) // step, 0) for _, _, taps, step, margin, gap in axes]
    after = [max((size - 1 + margin) // step + 1 - places, 0) for size, places, _, step, margin, _ in axes]
    y = yield from _padded(y, before, after)
    for number, phase in enumerate(itertools.product(*(range(min(step, size)) for size, _, _, step, _, _ in axes))):
        sizes = [len(range(start, size, step)) for start, size, step in zip(phase, x.shape[2:], call.stride)]
        pixels = _places(x, sizes, call.stride)
        target = x.restride((), (), sum(start * stride for start, stride in zip(phase, x.element_strides[2:])))
        y_first = w_first = 0
        y_taps, w_taps = [], []
        for axis, (start, (_, _, taps, step, margin, gap)) in enumerate(zip(phase, axes)):
            met = [tap for tap in range(taps) if (start + margin - tap * gap) % step == 0]
            apart, first = step // math.gcd(step, gap), min(met, default=0)
            y_stride, w_stride = y.element_strides[2 + axis], w.element_strides[2 + axis]
            y_first += ((start + margin - first * gap) // step + before[axis]) * y_stride
            w_first += first * w_stride
            y_taps.append((len(met), -(apart * gap // step) * y_stride))
            w_taps.append((len(met), apart * w_stride))
        if not size_of(tuple(y_taps)):
            jobs = formula_jobs(identity, 0.0, out=target.restride(*zip(*pixels, (x.shape[1], 1))))
        else:
            each = w.element_strides[0]
            a = Operand(
                y.restride((), (), y_first), outputs, _places(y, sizes, [1] * len(sizes)), (*y_taps, (outputs, 1))
            )
            b = Operand(w.restride((), (), w_first), outputs * each, (*w_taps, (outputs, each)), ((inputs, 1),))
            jobs = product_jobs(
                machine, call.groups, a, b, Operand(target, inputs, pixels, ((inputs, 1),)), fused=fused
            )
        yield next(jobs)._replace(beside=number > 0)
        yield from jobs


def _transposed(matrices: Operand) -> Operand:
    return matrices._replace(rows=matrices.columns, columns=matrices.rows)


def _places(image: View, sizes: Sequence[int], steps: Sequence[int]) -> Axes:
    """The samples, and in each `sizes` pixels that are `steps` apart."""
    spatial = zip(sizes, steps, image.element_strides[2:], strict=True)
    return (image.shape[0], image.element_strides[0]), *((size, step * stride) for size, step, stride in spatial)


def _padded(image: View, before: Sequence[int], after: Sequence[int]) -> Generator[Job, None, View]:
    """Give the jobs that put zeros around an image, and return the result."""
    if not any((*before, *after)):
        return image
    (batch, channels, *sizes), (between, _, *strides) = image.shape, image.element_strides
    grown = [size + low + high for size, low, high in zip(sizes, before, after, strict=True)]
    result = temporary(image, (batch, *grown, channels))
    target, margins, lanes = result, list(before), channels
    if channels < LANES:  # Then vectors run along whole rows.
        sizes[-1], grown[-1], margins[-1] = (one[-1] * channels for one in (sizes, grown, margins))
        target, strides[-1], lanes = result.reshape(batch, *grown, 1), 1, 1
    rank = len(sizes)
    table = Table(image.restride((batch, *[1] * rank, lanes, *sizes), (between, *[0] * rank, 1, *strides)), rank)
    places: list[Any] = [position(target.shape, axis) for axis in range(1, rank + 1)]
    yield from formula_jobs(_pad, table, tuple(margins), *places, out=target)
    return result.permute(0, rank + 1, *range(1, rank + 1))


def _pad(image: TableSymbol, margins: Shape, *places: Scalar) -> Scalar:
    return image[tuple(place - margin for place, margin in zip(places, margins, strict=True))]
