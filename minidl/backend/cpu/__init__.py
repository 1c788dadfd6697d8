"""The CPU device: machine code through LLVM, and a NumPy interpreter for small work."""

from minidl.backend.cpu.device import CPUArray, CPUDevice

__all__ = ["CPUArray", "CPUDevice"]
