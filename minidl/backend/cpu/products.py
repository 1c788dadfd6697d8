"""Matrix products, cut into tiles for the threads. The cuts depend only on the shape."""

import functools
import math
from collections.abc import Callable

import numpy as np

from minidl.backend.calls import Matmul
from minidl.backend.core.layout import Shape
from minidl.backend.cpu import threads
from minidl.backend.cpu.blocks import Block, blocks
from minidl.backend.cpu.memory import Host, host, widened

_TILE_COST = 1 << 23  # What one more tile costs, in multiplications: a thread wakes, and packs the factors again.
_ELEMENT_COST = 32  # What reading or writing an element costs.
_DEEP = 8  # Cutting k leaves results to add up, so it must be this many times as long as m and n.


def multiply(call: Matmul) -> None:
    """Do a product, and add its bias while each tile is still in the cache."""
    a, b, *bias = map(widened, call.inputs)
    c, *sums = map(host, call.outputs)

    def finish(part: Host, columns: slice) -> None:
        if bias:
            part += bias[0][columns]

    tiled(a, b, c, finish, *sums)


def tiled(
    a: Host, b: Host, out: Host, finish: Callable[[Host, slice], None] | None = None, sums: Host | None = None
) -> None:
    """out = a @ b for batches of matrices, and sums = a[0] summed over k. `finish` may change each part of a @ b."""
    tiles = _tiles((*out.shape, a.shape[2]), _TILE_COST)
    layers = tiles[-1].numbers[3] + 1
    direct = layers == 1 and out.dtype == a.dtype
    partials = out[None] if direct else np.empty((layers, *out.shape), a.dtype)
    partial_sums = np.empty((layers, out.shape[1]), np.float64)

    def deliver(part: Host, place: tuple[slice, ...]) -> None:
        if finish:
            finish(part, place[2])
        if not direct:
            out[place] = part

    def do_tile(tile: Block) -> None:
        (batch, rows, columns, terms), layer = tile.cuts, tile.numbers[3]
        part = np.matmul(a[batch, rows, terms], b[batch, terms, columns], out=partials[layer, batch, rows, columns])
        if layers == 1:
            deliver(part, tile.cuts[:3])
        if sums is not None and columns.start == 0:
            partial_sums[layer, rows] = a[0, rows, terms].sum(axis=1, dtype=np.float64)

    threads.for_each_product(do_tile, tiles)
    if layers > 1:
        deliver(partials.sum(axis=0), (slice(None),) * 3)
    if sums is not None:
        sums[...] = partial_sums.sum(axis=0)


@functools.lru_cache(256)
def _tiles(shape: Shape, tile_cost: int) -> list[Block]:
    """Halve (batch, m, n, k), the batch first and then the longest side, while a tile's work outweighs their cost."""
    sizes, count = list(shape), 1
    while True:
        batch, m, n, k = sizes
        if batch * max(m * n * k, _ELEMENT_COST * (m * n + m * k + k * n)) <= count * tile_cost:
            return list(blocks(shape, tuple(sizes)))
        axis = 0 if batch > 1 else 3 if k > _DEEP * max(m, n) else 1 if m > n else 2
        sizes[axis], count = math.ceil(sizes[axis] / 2), 2 * count
