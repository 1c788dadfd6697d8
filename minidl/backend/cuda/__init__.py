"""The CUDA device. Importing this package loads neither PyCUDA nor any NVIDIA library."""

from minidl.backend.cuda.array import GPUArray
from minidl.backend.cuda.discovery import driver_present
from minidl.backend.cuda.opening import from_dlpack, open_device, to_gpu
from minidl.backend.cuda.source_module import SourceModule

__all__ = ["GPUArray", "SourceModule", "driver_present", "from_dlpack", "open_device", "to_gpu"]
