"""Convolutions and their gradients as BLAS products with the patch matrix, a few samples at a time."""

import math

import numpy as np

from minidl.backend.calls import Convolution
from minidl.backend.core.layout import Shape
from minidl.backend.cpu import threads
from minidl.backend.cpu.blocks import slices
from minidl.backend.cpu.memory import Host, host, widened
from minidl.backend.cpu.products import tiled

_PATCH_ELEMENTS = 1 << 20  # How much of the patch matrix a thread holds at a time.
_HELD_ELEMENTS = 1 << 24  # How much all shares may hold, in patches and in their own sums of the weights' gradient.
_LEAST_SHARES, _MOST_SHARES = 4, 16  # With fewer, the threads share each product instead.


def convolve(call: Convolution) -> None:
    """Do any of the three roles of a convolution. The samples are dealt into shares, each for one thread."""
    first, second = (np.moveaxis(widened(view), 1, -1) for view in call.inputs)
    x, w, y = call.as_xwy(first, second, np.moveaxis(host(call.outputs[0]), 1, -1))
    groups, taps, places = call.groups, w.shape[1:-1], y.shape[1:-1]
    matrix = w.reshape(groups, len(w) // groups, -1)
    sample = math.prod(places) * matrix.shape[-1] * groups
    batches = slices(len(x), sample, _PATCH_ELEMENTS)
    shape = (groups, len(x[batches[0]]), *places, *taps, w.shape[-1])
    held = math.prod(shape) + (w.size if call.role == "weight" else 0)
    shares = min(len(batches), _MOST_SHARES, _HELD_ELEMENTS // held)
    shares = shares if shares >= _LEAST_SHARES else 1
    multiply = np.matmul if shares > 1 else tiled
    totals = np.zeros((shares, *matrix.shape), first.dtype) if call.role == "weight" else None

    def do_share(share: int) -> None:
        room = np.empty(shape, first.dtype)
        for batch in batches[share::shares]:
            images, outputs = x[batch], _by_group(y[batch], groups)
            patches = room[:, : len(images)]
            rows = patches.reshape(groups, -1, matrix.shape[-1])
            if call.role == "input":
                multiply(outputs, matrix, rows)
                _spread(call, patches, images)
                continue
            _gather(call, patches, images)
            if totals is None:
                multiply(rows, matrix.mT, outputs)
            else:
                multiply(outputs.mT, rows, part := np.empty_like(totals[share]))
                totals[share] += part

    threads.for_each_product(do_share, range(shares))
    if totals is not None:
        w[...] = totals.sum(axis=0).reshape(w.shape)


def _by_group(image: Host, groups: int) -> Host:
    return image.reshape(-1, groups, image.shape[-1] // groups).swapaxes(0, 1)


def _gather(call: Convolution, patches: Host, images: Host) -> None:
    """Copy each window of some images into its patch."""
    core, windows = _padded(call, patches, images.shape[1:])
    core[...] = images
    patches[...] = windows


def _spread(call: Convolution, patches: Host, images: Host) -> None:
    """Make some images the sums of their overlapping patches. Within one tap nothing overlaps."""
    core, windows = _padded(call, patches, images.shape[1:])
    for tap in np.ndindex(patches.shape[2 + len(call.stride) : -1]):
        windows[..., *tap, :] += patches[..., *tap, :]
    images[...] = core


def _padded(call: Convolution, patches: Host, image: Shape) -> tuple[Host, Host]:
    """Two views of new, padded images of zeros: without the padding, and as windows in the shape of `patches`."""
    margins = list(zip(image, call.padding))
    padded = np.zeros((patches.shape[1], *(size + 2 * pad for size, pad in margins), image[-1]), patches.dtype)
    batch, *spatial, channel = padded.strides
    strides = [step * factor for factors in (call.stride, call.dilation) for step, factor in zip(spatial, factors)]
    windows = np.ndarray(
        patches.shape, padded.dtype, padded, 0, (channel * patches.shape[-1], batch, *strides, channel)
    )
    return padded[:, *(slice(pad, pad + size) for size, pad in margins)], windows
