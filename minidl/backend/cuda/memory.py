"""The pool of device memory.

All work is queued on one stream, so a block can be handed out again while its last kernel has yet to run. Freeing
calls nothing in CUDA, which makes it safe in any thread, in a forked child and at exit; PyCUDA's own pool aborts there.
"""

from __future__ import annotations

import functools
import gc
from collections import defaultdict

from cuda.bindings import driver

from minidl.backend.cuda.context import Context, checked

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    """`nbytes` rounded up to the alignment of a buffer."""
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@functools.lru_cache(maxsize=4096)
def _shelf_size(nbytes: int) -> int:
    """Sixteen sizes to each doubling: similar requests share a shelf, and at most a sixteenth is wasted."""
    return (nbytes - 1 | (1 << nbytes.bit_length() - 5) - 1) + 1 if nbytes > 8192 else (nbytes | 511) + 1


class Block:
    """Memory that returns to its pool when the last reference goes."""

    __slots__ = ("_nbytes", "_pool", "_shelf", "address")

    def __init__(self, pool: Pool, shelf: list[int], address: int, nbytes: int) -> None:
        self._pool, self._shelf, self.address, self._nbytes = pool, shelf, address, nbytes

    def __del__(self) -> None:
        self._pool.allocated -= self._nbytes
        self._shelf.append(self.address)


class Pool:
    """Freed blocks, shelved by size. It takes no lock, since the garbage collector may free a block at any point."""

    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        self._shelves: defaultdict[int, list[int]] = defaultdict(list)
        self.allocated = self.reserved = self.peak = 0

    def take(self, nbytes: int) -> Block:
        """A block of at least `nbytes`. Raises MemoryError."""
        size = _shelf_size(nbytes)
        shelf = self._shelves[size]
        try:
            address = shelf.pop()
        except IndexError:
            address = 0
        if not address:
            address = self.reserve(size)
            self.reserved += size
        self.allocated += nbytes
        if self.allocated > self.peak:
            self.peak = self.allocated
        return Block(self, shelf, address, nbytes)

    def reserve(self, size: int) -> int:
        """The address of new memory from the driver. If there is none, collect garbage, empty the pool and retry."""
        with self._context:
            if size < 2**63:
                for last_try in (False, True):
                    result = driver.cuMemAlloc(size)
                    if result[0] != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                        return int(checked(result))
                    if not last_try:
                        gc.collect()
                        self.trim()
            _, free, total = driver.cuMemGetInfo()
        raise MemoryError(
            f"{self._name} is out of memory: {_readable(size)} were asked for, and {_readable(free)} of "
            f"{_readable(total)} are free. Live arrays hold {_readable(self.allocated)}. "
            "Use a smaller batch or model, or let go of tensors that are no longer needed."
        )

    def trim(self) -> None:
        """Hand every shelved block back to the driver."""
        # The lock keeps this from waiting for the whole GPU while another thread captures a graph.
        with self._context, self._context.capturing:
            unused = []
            for size, shelf in self._shelves.copy().items():
                try:
                    while True:
                        unused.append((shelf.pop(), size))
                except IndexError:
                    pass
            self._context.stream.synchronize()
            for address, size in unused:
                checked(driver.cuMemFree(address))
                self.reserved -= size


def _readable(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
