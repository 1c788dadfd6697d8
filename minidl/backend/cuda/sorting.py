"""The launches behind `Argsort` and `Scan`. Their kernels are in sorting.cu."""

import functools
import struct
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from minidl.backend.calls import Argsort
from minidl.backend.core.call import Call
from minidl.backend.core.layout import Shape
from minidl.backend.cuda.operations import Candidate, Operation

SOURCE = resources.files("minidl.backend.cuda").joinpath("sorting.cu").read_text()
_TILE, _MERGED, _CHUNK = 2048, 8, 32  # As in sorting.cu.
_THREADS = 128


class Launch(NamedTuple):
    """One kernel, whose parameters all take 8 bytes."""

    entry: str
    blocks: int
    threads: int
    parameters: tuple[int, ...]


def candidates(context: Any, call: Call, tune: bool) -> Iterator[Candidate]:
    """The one way to run a sort or scan."""
    yield Candidate("sorting", functools.partial(_operation, context, call))


def _operation(context: Any, call: Call) -> Operation:
    kind, shape = "sort" if isinstance(call, Argsort) else call.inputs[0].dtype.name, call.inputs[0].shape
    cubin = context.compile(SOURCE)
    entries = {launch.entry for launch in launches(kind, shape, (0, 0), 0)}
    functions = {entry: context.function(cubin, entry) for entry in entries}

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        for entry, blocks, threads, parameters in launches(kind, shape, addresses, scratch):
            packed = struct.pack(f"{len(parameters)}Q", *parameters)
            functions[entry]._launch_kernel((blocks,), (threads,), packed, 0, stream)

    return Operation(scratch_bytes(kind, shape), run)


def scratch_bytes(kind: str, shape: Shape) -> int:
    """The memory that `launches` needs besides the operands."""
    if kind == "sort":
        return 3 * 8 * shape[0] * shape[1] if shape[1] > _TILE else 0
    outer, n, inner = shape
    chunks = _parts(n, _CHUNK)
    return 8 * outer * chunks * inner + scratch_bytes(kind, (outer, chunks, inner)) if chunks > 1 else 0


def launches(kind: str, shape: Shape, addresses: Sequence[int], scratch: int) -> Iterator[Launch]:
    """The kernels, in order, for a "sort" or for a scan of the dtype named `kind`."""
    if kind == "sort":
        return _sort(shape, addresses[0], addresses[1], scratch)
    segments = addresses[1] if len(addresses) == 3 else 0
    return _scan(kind, shape, addresses[0], addresses[-1], scratch, segments, 1, shape[1])


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _sort(shape: Shape, keys: int, order: int, scratch: int) -> Iterator[Launch]:
    rows, n = shape
    width, size = min(1 << (n - 1).bit_length(), _TILE), 8 * rows * n
    runs = _parts(n, width)
    merges = (runs - 1).bit_length()
    # Each merge goes from one pair of arrays to the other, and the last must end in `order`.
    pairs = [(scratch, order), (scratch + size, scratch + 2 * size)]
    yield Launch(
        "sort_runs", _parts(rows * runs * width, _TILE), _TILE // 2, (keys, *pairs[merges % 2], rows, n, width)
    )
    for left in range(merges, 0, -1):
        parameters = (*pairs[left % 2], *pairs[1 - left % 2], rows, n, width << (merges - left))
        yield Launch("merge_runs", _parts(rows * _parts(n, _MERGED), _THREADS), _THREADS, parameters)


def _scan(
    kind: str, shape: Shape, values: int, sums: int, totals: int, segments: int, span: int, length: int
) -> Iterator[Launch]:
    outer, n, inner = shape
    chunks = _parts(n, _CHUNK)
    count, level = outer * chunks * inner, (segments, *shape, span, length)
    if chunks > 1:
        yield Launch(f"scan_{kind}", _parts(count, _THREADS), _THREADS, (values, 0, totals, *level))
        wide, rest = "int64" if kind == "int64" else "float64", totals + 8 * count
        yield from _scan(wide, (outer, chunks, inner), totals, totals, rest, segments, span * _CHUNK, length)
    yield Launch(f"scan_{kind}", _parts(count, _THREADS), _THREADS, (values, sums, totals, *level))
