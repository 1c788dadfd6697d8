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
    if call.kind == "gather":
        communicator.Allgather(sent.view("uint8"), received.view("uint8"))
    elif call.kind == "scatter":
        communicator.Reduce_scatter_block(sent, received, mpi.SUM)
    elif call.kind == "broadcast":
        received[...] = sent
        for piece in messages(received):
            communicator.Bcast(piece, call.root)
    else:
        communicator.Allreduce(sent, received, mpi.SUM if call.kind == "sum" else mpi.MAX)
