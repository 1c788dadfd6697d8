"""How kernels report faults without the host waiting for them."""

from __future__ import annotations

import numpy as np

from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import from_host
from minidl.backend.core.device import Device
from minidl.backend.core.operators import float_bits
from minidl.backend.core.scalar import Scalar, Write

_CODE_BITS = 0xFFFF
_messages: dict[tuple[type[Exception], str], int] = {(ValueError, "A label or index, {value}, is out of range."): 1}


def fault_code(error: type[Exception], message: str) -> int:
    """The operand with which a kernel raises `error(message)`; "{value}" in it becomes the offending value."""
    if len(_messages) == _CODE_BITS:
        return _messages.get((error, message), 1)
    return _messages.setdefault((error, message), len(_messages) + 1)


def report(bad: Scalar, value: Scalar, code: Scalar) -> Write:
    """A formula's result for the output `status.fault`: where `bad` holds, raise `code` about `value`."""
    # One 64-bit store, so that the code and the value come from the same element.
    return Write(float_bits(value.astype(dtypes.float64)) & ~_CODE_BITS | code, when=bad, flag=True)


def healthy(fault: Scalar, overflow: Scalar) -> Scalar:
    """Inside a formula that was given `*status.gate`: whether this step may change lasting state."""
    return (fault == 0) & ~overflow


class Status:
    """A device's 0-d status arrays.

    `fault` is set by a bad label or index until the host raises it. `overflow` is set for one optimizer step whose
    scaled gradients are not finite. Either stops the optimizer's stores. `nonfinite` is set, until someone clears it,
    by an update that applied a gradient which is not finite.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.fault = from_host(np.zeros((), np.int64), device)
        self.overflow, self.nonfinite = from_host(np.False_, device), from_host(np.False_, device)
        self.gate = (self.fault, self.overflow)
        self._checked = self.fault.buffer.version

    def may_have_fault(self) -> bool:
        """Whether work that is queued or recorded now could find `fault` set."""
        return self.fault.buffer.version != self._checked or recording.current.recorder is not None

    def raise_fault(self) -> None:
        """Raise the fault that a kernel reported, if any, and clear it. Waits only if a kernel could have."""
        buffer = self.fault.buffer
        if buffer.version == self._checked or recording.current.recorder is not None:
            return
        self._checked = buffer.version
        word = int(self._device.download(buffer, 0, 8).view(np.int64)[0])
        if word:
            self._device.upload(buffer, 0, np.zeros(8, np.uint8))
            error, message = list(_messages)[(word & _CODE_BITS) - 1]
            value = float(np.int64(word & ~_CODE_BITS).view(np.float64))
            raise error(message.replace("{value}", f"{value:.10g}"))
