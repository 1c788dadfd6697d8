"""The interface that a device implements, and the one function through which all work reaches it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from minidl.backend.core import layout, recording, severed
from minidl.backend.core.call import Call, Work
from minidl.backend.core.dtypes import DType
from minidl.backend.core.kernel import Launch
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import Buffer


@dataclass
class Plan:
    """A compiled step. Each of `dispatches` is one call, or independent kernels that may share a launch.

    Dispatch i may start once those in `after[i]` have finished, and may use `scratch[i]` as it likes. Only generated
    kernels touch `movable` buffers, which stand for others that each replay names, or `late` ones, which hold 8 bytes
    that each replay sets. All other buffers have memory.
    """

    dispatches: list[list[Work]]
    after: list[list[int]]
    scratch: list[Buffer]
    movable: list[Buffer]
    late: list[Buffer]


class Replay(ABC):
    """A plan made ready to run many times."""

    @abstractmethod
    def run(self, movable: Sequence[tuple[Buffer, int]], late: Sequence[float]) -> None:
        """Run once. Each movable buffer starts at a byte, aligned to 16, of a real one; late values are numbers."""

    @abstractmethod
    def time_dispatches(self) -> list[float]:
        """Run once more with the last arguments, a dispatch at a time, and return each dispatch's seconds."""


class Device(ABC):
    """Memory, and a queue that runs work in order."""

    name: str
    fastest_dtype = "float32"  # For products and convolutions.
    array_type: ClassVar[Any]  # These two classes are built on this module: a subclass of `Array`, and `Status`.
    status_type: ClassVar[Any]

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer with memory, aligned to 256 bytes on a GPU. Raises MemoryError."""

    @abstractmethod
    def carve(self, arena: Buffer, start: int, buffer: Buffer) -> None:
        """Give `buffer` the bytes of `arena` from `start` on."""

    @abstractmethod
    def upload(self, buffer: Buffer, start: int, data: np.ndarray[Any, Any]) -> None:
        """Queue a copy of contiguous 1-D uint8 `data` to byte `start`. The caller may change `data` at once."""

    @abstractmethod
    def download(self, buffer: Buffer, start: int, stop: int) -> np.ndarray[Any, Any]:
        """A new uint8 array of these bytes, once all queued work is done."""

    @abstractmethod
    def run(self, works: Sequence[Work]) -> None:
        """Queue one call, or kernels that are independent of each other."""

    @abstractmethod
    def prepare(self, dispatches: Sequence[Sequence[Work]], indirect: Sequence[Buffer]) -> tuple[Any, list[int]]:
        """Compile and tune the dispatches of a plan. Returns what `load` needs, and the scratch bytes of each dispatch.

        `indirect` is the plan's movable buffers followed by its late ones. Planned buffers have no address yet.
        """

    @abstractmethod
    def load(self, plan: Plan, prepared: Any) -> Replay:
        """Make a plan ready to run."""

    @abstractmethod
    def wait(self) -> None:
        """Return once all queued work is done."""

    @abstractmethod
    def memory_stats(self) -> dict[str, int]:
        """Bytes `allocated` now, `reserved` from the system, and the `peak` of allocated."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Hand unused memory back to the system."""

    @property
    def kind(self) -> str:
        """Devices of one kind answer `fuses` alike, so they share the plans on disk."""
        return type(self).__name__

    def restatement(self, call: Call) -> str | None:
        """The name of a lowering that suits this device better than `call` does.

        A recording gets its work in the call's place. In eager mode `run` gets the call, and follows this itself.
        """
        return None

    def fuses(self, call: Any) -> bool:
        """Whether this device may gain from a `Fused` call, over its two parts."""
        return False

    @cached_property
    def status(self) -> Any:
        """The words in which kernels report faults."""
        with recording.paused():
            return self.status_type(self)

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None, weak: bool = False) -> Any:
        """An uninitialised array with dense `strides`. In a recording it gets memory only when the step is planned."""
        nbytes = math.prod(shape) * dtype.itemsize
        buffer = self.allocate(nbytes) if recording.current.recorder is None else Buffer(self, nbytes)
        return self.array_type(
            buffer, dtype, shape, layout.dense_strides(shape) if strides is None else strides, 0, weak
        )

    def __repr__(self) -> str:
        return self.name


def launch(device: Device, *works: Work) -> None:
    """Run, or record, one call or several kernels that are independent of each other."""
    if severed.marks:
        severed.spread(works)
    recorder = recording.current.recorder
    for work in works:
        if isinstance(work, Launch):  # Spelled out, because making the list of outputs takes longer than this.
            for slot in work.kernel.written:
                work.arguments[slot].buffer.version += 1
        elif recorder is not None and (lowering := device.restatement(work)):
            getattr(work, lowering)()
            return
        else:
            for view in work.outputs:
                view.buffer.version += 1
    if recorder is None:
        device.run(works)
    else:
        recorder.add(device, works)


class _Collector:
    """Stands in for a recorder."""

    def __init__(self) -> None:
        self.works: list[Work] = []

    def add(self, device: Device, works: Sequence[Work]) -> None:
        self.works.extend(works)


def lowered(call: Call, lowering: str = "lower") -> tuple[list[Work], list[Buffer]]:
    """What the method `lowering` launches, in order, and the temporaries that the caller must give memory."""
    collector: Any = _Collector()
    versions = {view.buffer: view.buffer.version for view in call.operands}
    with recording.using(collector):
        getattr(call, lowering)()
    for buffer, version in versions.items():
        buffer.version = version
    written = dict.fromkeys(view.buffer for work in collector.works for view in work.outputs)
    return collector.works, [buffer for buffer in written if buffer not in versions and buffer.memory is None]
