"""Calls of a model on inputs that have shapes but no values, so that large sizes cost no more than small ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minidl.backend.core import recording
from minidl.backend.core.call import Work
from minidl.backend.core.device import Device
from minidl.backend.core.view import Buffer
from minidl.compiler.recorder import Recorder
from minidl.tensors.tensor import Tensor

_MOST_ELEMENTS = 2**31 - 1


class Rehearsal(Recorder):
    """Drops the work that depends on the inputs. The rest runs, since the model may read its results or keep them.

    It raises `MemoryError` at a tensor too large to index, or to compute within `budget` bytes.
    """

    def __init__(self, model: Callable[..., Any], budget: float) -> None:
        super().__init__(model)
        self._budget, self._blank = budget, set[Buffer]()

    def blank(self, device: Device, shape: tuple[int, ...], dtype: Any) -> Tensor:
        """An input with no values."""
        array = device.empty(shape, dtype)
        self._blank.add(array.buffer)
        return Tensor(array)

    def knows(self, buffer: Buffer) -> bool:
        return buffer.memory is not None and buffer not in self._blank

    def late(self, device: Device, key: Any, getter: Callable[[], float]) -> Any:
        return getter()

    def needs_copy(self, buffer: Buffer, dtype: Any) -> bool:
        return False

    def add(self, device: Device, works: Sequence[Work]) -> None:
        for work in works:
            views = [*work.inputs, *work.outputs]
            if any(math.prod(view.shape) > _MOST_ELEMENTS for view in views):
                raise MemoryError
            buffers, made = {view.buffer for view in views}, {view.buffer for view in work.outputs}
            if not self._blank.isdisjoint(buffers):
                self._blank |= made - {flag.buffer for flag in device.status.gate}
                continue
            with recording.paused():
                for buffer in (one for one in buffers if one.memory is None):
                    if buffer.nbytes > self._budget:
                        raise MemoryError
                    device.carve(device.allocate(buffer.nbytes), 0, buffer)
                device.run([work])
                device.status.raise_fault()
            if not buffers.isdisjoint(self.constants):  # The copy that a recording makes of host values is no write.
                for buffer in made:
                    buffer.version = 0


@contextmanager
def rehearsing(model: Callable[..., Any], budget: float) -> Iterator[Rehearsal]:
    """A block after which the modules' attributes are as they were."""
    rehearsal = Rehearsal(model, budget)
    try:
        with recording.using(rehearsal):
            yield rehearsal
    finally:
        rehearsal.undo()
