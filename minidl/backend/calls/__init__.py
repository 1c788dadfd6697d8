"""The kinds of call. Each is a class, with a lowering that serves every device that has nothing faster."""

from minidl.backend.calls.attention import Attention, AttentionGradient
from minidl.backend.calls.collective import Collective
from minidl.backend.calls.convolution import Convolution
from minidl.backend.calls.fused import Fused
from minidl.backend.calls.matmul import Matmul
from minidl.backend.calls.raw_kernel import RawKernel
from minidl.backend.calls.recurrence import Recurrence
from minidl.backend.calls.sorting import Argsort, Scan

__all__ = [
    "Argsort",
    "Attention",
    "AttentionGradient",
    "Collective",
    "Convolution",
    "Fused",
    "Matmul",
    "RawKernel",
    "Recurrence",
    "Scan",
]
