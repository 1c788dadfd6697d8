"""How a kernel's elements are cut into blocks that stay in the processor's cache. The cuts depend only on its shape."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.backend.core.kernel import Axis, Kernel
from minidl.backend.core.layout import Shape

BLOCK = 1 << 18  # Elements. With fewer, threads spend their time handing over the interpreter's lock.
_SHORT_AXIS, _SHORT_REDUCTION = 4, 32
_LEAST_RUN = 1024  # A reduction across rows is kept whole only if each block still gets this much of every row.


class Block(NamedTuple):
    """A block's range and size along each axis, and its number among the blocks along that axis."""

    cuts: tuple[slice, ...]
    sizes: Shape
    numbers: Shape


def arrange(kernel: Kernel) -> tuple[Kernel, Shape]:
    """A collapsed kernel with its axes in the order for temporaries, and a block's size along each.

    NumPy pays for each run along the last axis, so short axes, such as a window's taps, go first.
    """
    shape, sizes = kernel.shape, _block_sizes(kernel)
    short = kernel.inner if kernel.inner_size <= _SHORT_REDUCTION else ()
    order = sorted(range(len(shape)), key=lambda axis: shape[axis] > _SHORT_AXIS and axis not in short)
    return kernel.reshaped([Axis(shape[axis], axis) for axis in order]), tuple(sizes[axis] for axis in order)


def _block_sizes(kernel: Kernel) -> list[int]:
    """Cut the axes that are slowest in memory; but if that leaves long enough runs, none that is reduced."""
    shape, inner = kernel.shape, kernel.inner
    run = shape[-1] if shape and len(shape) - 1 not in inner else 1
    spared = inner if kernel.inner_size * min(run, _LEAST_RUN) <= BLOCK else ()
    sizes = list(shape)
    for axis, size in enumerate(shape):
        if math.prod(sizes) > BLOCK and axis not in spared:
            most = max(BLOCK // (math.prod(sizes) // size), 1)
            sizes[axis] = math.ceil(size / math.ceil(size / most))
    return sizes


def blocks(shape: Shape, sizes: Shape) -> Iterator[Block]:
    """The blocks of `sizes` that cover `shape`."""
    pieces = [
        [
            (slice(start, min(start + step, size)), min(step, size - start), start // step)
            for start in range(0, size, step)
        ]
        for size, step in zip(shape, sizes)
    ]
    return (Block(*zip(*piece)) for piece in itertools.product(*pieces))


def slices(count: int, elements: int, most: int) -> list[slice]:
    """Ranges of `count` items that have `elements` each. A range has at most `most` elements, or else one item."""
    step = max(most // elements, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
