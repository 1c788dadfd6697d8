"""Kernels to CUDA source. Imports no CUDA library, so it runs anywhere."""

from minidl.backend.codegen.example import example_source
from minidl.backend.codegen.program import Program, alignment, generate
from minidl.backend.codegen.schedule import Schedule, schedules

__all__ = ["Program", "Schedule", "alignment", "example_source", "generate", "schedules"]
