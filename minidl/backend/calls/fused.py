"""A product or a convolution that carries an epilogue: an ordinary kernel that reads its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minidl.backend.core.call import Call
from minidl.backend.core.device import launch
from minidl.backend.core.kernel import Kernel, Launch


@dataclass(frozen=True, eq=False)
class Fused(Call):
    """A call and then a kernel. The inputs and the outputs each start with the call's own.

    The epilogue visits each element of the call's result once, in the order of memory: its first `row_axes` axes
    count the rows, and the others the columns. Its stores are plain, and it may reduce over all rows, in one pass.
    Unless it `keeps_result`, nothing else reads that result, so a device that fuses the two need not store it.
    """

    head: tuple[Any, ...]  # The call's settings.
    counts: tuple[int, int]  # How many inputs and outputs it has.
    epilogue: Kernel
    arguments: tuple[Any, ...]  # For each slot, a place among the operands, or a number.
    row_axes: int
    keeps_result: bool

    @classmethod
    def of(cls, call: Call, work: Launch, row_axes: int, keeps_result: bool) -> Fused:
        """`call` followed by `work`."""
        kernel, result = work.kernel, call.outputs[0]
        loaded = list(dict.fromkeys(load.detail for load in kernel.loads))
        loaded = [slot for slot in loaded if work.arguments[slot].buffer is not result.buffer]
        inputs = (*call.inputs, *map(work.view_of, loaded))
        outputs = (*call.outputs, *map(work.view_of, kernel.written))
        places = {slot: place for place, slot in enumerate(loaded, len(call.inputs))}
        places |= {slot: place for place, slot in enumerate(kernel.written, len(inputs) + len(call.outputs))}
        arguments = tuple(
            places.get(number, len(inputs)) if slot.memory else work.arguments[number]
            for number, slot in enumerate(kernel.slots)
        )
        counts = len(call.inputs), len(call.outputs)
        return cls(inputs, outputs, call.settings, counts, kernel, arguments, row_axes, keeps_result)

    @property
    def call(self) -> Any:
        """The call alone."""
        kind, *settings = self.head
        return kind(self.inputs[: self.counts[0]], self.outputs[: self.counts[1]], *settings)

    @property
    def work(self) -> Launch:
        """The epilogue alone."""
        slots = zip(self.epilogue.slots, self.arguments, strict=True)
        return Launch(self.epilogue, [self.operands[value] if slot.memory else value for slot, value in slots])

    @property
    def result_slot(self) -> int:
        """The slot through which the epilogue reads the call's result."""
        return next(load.detail for load in self.epilogue.loads if self.arguments[load.detail] == len(self.inputs))

    @property
    def only_rectifies(self) -> bool:
        """Whether all that is left is the result's ReLU, in the same layout, as libraries can give it."""
        kernel = self.epilogue
        plain = [node.op for node in kernel.nodes] == ["load", "relu"] and len(set(kernel.slots)) == 1
        return plain and len(self.outputs) == 2 and not self.keeps_result

    @property
    def name(self) -> str:
        """What a profile calls this work."""
        return " + ".join((self.call.name, *self.epilogue.names))

    def lower(self) -> None:
        """One after the other."""
        launch(self.device, self.call)
        launch(self.device, self.work)
