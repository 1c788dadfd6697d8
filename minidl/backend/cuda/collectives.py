"""Collectives on the GPU, through NCCL. MPI only introduces the ranks to each other.

A communicator lasts as long as the process. NCCL would wait for ever to destroy one that a CUDA graph still holds, or
whose other ranks have died, and the end of the process frees it all the same.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from minidl._optional import require
from minidl.backend.calls import Collective
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.operations import Candidate, Operation

# The values of ncclDataType_t and ncclRedOp_t.
_TYPES = {"uint8": 1, "int32": 2, "int64": 4, "float32": 7, "float64": 8}
_OPERATORS = {"sum": 0, "scatter": 0, "max": 2}

_DEFAULTS = {
    "NCCL_RUNTIME_CONNECT": "0",  # Connect the ranks at the start, and not in the middle of a graph's capture.
    "NCCL_GRAPH_REGISTER": "0",  # Registered buffers need equal offsets on all ranks, whose plans may differ.
}


@functools.cache
def _connect(context: Context, ranks: Any) -> tuple[Any, Any]:
    """NCCL's bindings, and a communicator between the ranks' current GPUs. All ranks get here together."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    nccl = require("nccl.bindings.nccl", "nccl")
    name = ranks.communicator.bcast(bytes(nccl.get_unique_id()) if ranks.rank == 0 else None)
    try:
        return nccl, nccl.comm_init_rank(ranks.size, nccl.UniqueId.from_buffer(bytearray(name)), ranks.rank)
    except nccl.NCCLError as error:
        raise RuntimeError(
            f"NCCL could not connect rank {ranks.rank} to the others ({error}). Each rank needs a GPU of "
            "its own, so start no more on a machine than it has. NCCL_DEBUG=WARN shows NCCL's reasons."
        ) from error


def candidates(context: Context, call: Collective, tune: bool) -> Iterator[Candidate]:
    """The one way to run a collective."""
    yield Candidate("NCCL", functools.partial(_operation, context, call))


def _operation(context: Context, call: Collective) -> Operation:
    with context.lock:
        nccl, communicator = _connect(context, call.ranks)
    (sent,), (received,) = call.inputs, call.outputs
    count = min(sent.shape[0], received.shape[0])  # NCCL counts one rank's piece.
    settings: tuple[int, ...]
    if call.kind == "broadcast":
        function, settings = nccl.broadcast, (count * sent.dtype.itemsize, _TYPES["uint8"], call.root)
    elif call.kind == "gather":
        function, settings = nccl.all_gather, (count * sent.dtype.itemsize, _TYPES["uint8"])
    else:
        function = nccl.reduce_scatter if call.kind == "scatter" else nccl.all_reduce
        settings = (count, _TYPES[sent.dtype.name], _OPERATORS[call.kind])

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        function(*addresses, *settings, communicator, stream.handle)

    return Operation(0, run)
