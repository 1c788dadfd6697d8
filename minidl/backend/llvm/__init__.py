"""Kernels and calls to LLVM's assembly language, for the CPU. Imports no compiler, and writes for any processor."""
