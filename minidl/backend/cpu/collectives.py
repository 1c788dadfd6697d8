"""Collectives on the CPU, through the MPI communicator that the call carries."""

import numpy as np

from minidl.backend.calls import Collective
from minidl.backend.cpu.memory import Host, host

_MESSAGE_BYTES = 2**30  # Before version 4, MPI counts in 32 bits.


def messages(array: Host) -> list[Host]:
    """Views of a C-contiguous array's bytes, each short enough for one message."""
    data = array.reshape(-1).view(np.uint8)
    return [data[start : start + _MESSAGE_BYTES] for start in range(0, len(data), _MESSAGE_BYTES)]


def communicate(call: Collective) -> None:
    """Do this rank's part of a collective."""
    sent, received = host(call.inputs[0]), host(call.outputs[0])
    mpi, communicator = call.ranks.mpi, call.ranks.communicator
    own, result, size = sent.reshape(-1), received.reshape(-1), communicator.Get_size()
    if call.kind == "broadcast":
        result[...] = own
        for piece in messages(result):
            communicator.Bcast(piece, call.root)
    elif call.kind == "gather":
        rows = result.reshape(size, len(own))
        for part in _parts(len(own), size * own.itemsize):
            whole = rows[:, part] if rows[:, part].flags.c_contiguous else np.empty_like(rows[:, part], order="C")
            communicator.Allgather(own[part].view(np.uint8), whole.view(np.uint8))
            rows[:, part] = whole
    elif call.kind == "scatter":
        rows = own.reshape(size, len(result))
        for part in _parts(len(result), size * own.itemsize):
            communicator.Reduce_scatter_block(np.ascontiguousarray(rows[:, part]), result[part], mpi.SUM)
    else:
        for part in _parts(len(own), own.itemsize):
            communicator.Allreduce(own[part], result[part], mpi.SUM if call.kind == "sum" else mpi.MAX)


def _parts(count: int, bytes_each: int) -> list[slice]:
    """Stretches of `count` items, each short enough for one message."""
    step = max(_MESSAGE_BYTES // bytes_each, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
