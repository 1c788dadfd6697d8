"""The job's processes as MPI sees them: how their hosts talk, and how the job ends."""

from __future__ import annotations

import atexit
import os
import sys
import time
import warnings
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import numpy as np

from minidl._optional import require
from minidl.backend.core.device import Device
from minidl.backend.cpu.collectives import messages

_LAUNCHERS_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LAUNCHERS_RANK = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_ENDING = "the end of its program"


class OtherRankError(ValueError):
    """Raised on the ranks that did not find a fault themselves, in place of the error of the one that did."""


class Ranks:
    """All processes of the job. Making one starts MPI, and ties the processes' fates together."""

    def __init__(self) -> None:
        self.mpi = require("mpi4py.MPI", "distributed")
        self.communicator = self.mpi.COMM_WORLD.Dup()  # The program's own messages cannot meet ours.
        self.rank: int = self.communicator.Get_rank()
        self.size: int = self.communicator.Get_size()
        started = max(int(os.environ.get(name, 1)) for name in _LAUNCHERS_SIZE)
        if self.size == 1 < started:
            raise RuntimeError(
                f"mpiexec started {started} ranks, but MPI sees only one. The mpiexec belongs to another MPI than the "
                f"one that mpi4py loaded, {self.mpi.get_vendor()[0]}. Use that one's."
            )
        if self.size == 1 < (tasks := _slurm_tasks()):
            raise RuntimeError(
                f"srun started {tasks} tasks (SLURM_NTASKS), but MPI sees only one, so each would train alone and all "
                "would write the same files. Use srun --mpi=pmix or --mpi=pmi2, whichever suits your MPI, or mpiexec."
            )
        machine = self.communicator.Split_type(self.mpi.COMM_TYPE_SHARED)
        self.local_rank: int = machine.Get_rank()
        machine.Free()
        self.devices: set[Device] = set()  # Those on which collectives may be queued.
        self._process, self._print_error = os.getpid(), sys.excepthook
        if self.size > 1:
            sys.excepthook = self._fail
            atexit.register(self._leave)

    def exchange(self, doing: str, value: Any = None) -> list[Any]:
        """Every rank's value. Raises if they are not all `doing` the same, where waiting would never end."""
        tasks, values = zip(*self.communicator.allgather((doing, value)))
        if len(set(tasks)) > 1:
            listed = "; ".join(f"rank {tasks.index(task)} is at {task}" for task in dict.fromkeys(tasks))
            raise RuntimeError(f"The ranks are out of step: {listed}. All must make the same calls, in the same order.")
        return list(values)

    def collect(self, part: np.ndarray, counts: Sequence[int], root: int) -> np.ndarray | None:
        """On `root`, the ranks' C-contiguous host arrays joined along axis 0. Rank r has `counts[r]` rows."""
        if self.rank != root:
            for piece in messages(part):
                self.communicator.Send(piece, root)
            return None
        whole = np.empty((sum(counts), *part.shape[1:]), part.dtype)
        for rank, rows in enumerate(np.split(whole, np.cumsum(counts[:-1]))):
            if rank == root:
                rows[...] = part
            else:
                for piece in messages(rows):
                    self.communicator.Recv(piece, rank)
        return whole

    def _fail(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Print an uncaught error and end every rank, since the others may be waiting for this one."""
        if os.getpid() != self._process:
            self._print_error(kind, error, trace)
            return
        try:
            if isinstance(error, OtherRankError):
                time.sleep(5)  # The rank that knows the cause ends the job first.
            print(f"Rank {self.rank} of {self.size} failed, which ends the job.", file=sys.stderr)
            self._print_error(kind, error, trace)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # mpiexec drops the output that it has not yet passed on.
        finally:
            self.mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        """Meet the others at the end. One that leaves early, as by sys.exit, is found at their next exchange."""
        if os.getpid() == self._process and not self.mpi.Is_finalized():
            sys.stdout.flush()
            try:
                self.exchange(_ENDING)
                # A GPU's last collective needs the other ranks' processes until it is done.
                for device in self.devices:
                    device.wait()
                self.communicator.Barrier()
            except RuntimeError as error:
                self._fail(RuntimeError, error.with_traceback(None), None)


def _slurm_tasks() -> int:
    """How many processes srun started, this among them. A batch script has the job's variables but is one process."""
    variables = os.environ
    in_script = "SLURM_JOB_ID" in variables and "SLURM_STEP_ID" not in variables
    if in_script or any(name in variables for name in _LAUNCHERS_SIZE):
        return 1
    return int(variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS") or 1)


def launched() -> bool:
    """Whether an MPI launcher or srun started this process. Warns if a Slurm job has tasks but neither did."""
    if any(name in os.environ for name in _LAUNCHERS_RANK) or _slurm_tasks() > 1:
        return True
    if "SLURM_STEP_ID" not in os.environ and (tasks := int(os.environ.get("SLURM_NTASKS") or 1)) > 1:
        warnings.warn(
            f"SLURM_NTASKS is {tasks}, but this process runs alone. Start it with srun or mpiexec.", stacklevel=3
        )
    return False
