"""CUDA source to machine code through NVRTC, cached in memory and on disk. Needs no GPU."""

import functools
import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from minidl._optional import require
from minidl.backend import cache
from minidl.backend.cuda.discovery import load_library

# How many sources this process has "compiled", and how many it "loaded" from disk.
counts: Counter[str] = Counter()

_cubins: dict[tuple[str, str, tuple[str, ...]], bytes] = {}
_counting = threading.Lock()
_cores = threading.Semaphore(min(16, os.cpu_count() or 1))
_compiling: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_OWN_HEADER = re.compile(r'#\s*include\s*"')
_HEADER_OPTIONS = ("-I", "--include-path", "-include", "--pre-include")


class CompileError(RuntimeError):
    """NVRTC refused a source. The message holds the numbered source and the compiler's log."""


def compile_source(source: str, arch: str = "sm_90", options: Sequence[str] = ()) -> bytes:
    """The cubin for C++17 `source`, which may include CUDA's headers. Threads compile in parallel.

    It is machine code, never PTX, so any driver for CUDA 13 loads it however new NVRTC is.
    """
    if isinstance(options, str):
        raise TypeError(f"options is a list of strings but got the one string {options!r}. Write [{options!r}].")
    key = (source, arch, tuple(options))
    if _OWN_HEADER.search(source) or any(option.startswith(_HEADER_OPTIONS) for option in options):
        return _compile(*key)  # The user's headers can change while the key does not.
    if key not in _cubins:
        name = cache.entry_name("cubin", *key, version())
        with _compiling[name]:
            if (cubin := _cubins.get(key) or cache.read(name)) is None:
                cache.write(name, cubin := _compile(*key))
            elif key not in _cubins:
                _count("loaded")
            _cubins[key] = cubin
    return _cubins[key]


@functools.cache
def version() -> tuple[int, int, int]:
    """NVRTC's major and minor version, and the size of its library, which tells patch releases apart."""
    path = load_library("nvrtc")
    _, major, minor = require("cuda.bindings.nvrtc", "cuda").nvrtcVersion()
    return major, minor, os.path.getsize(path)


@functools.cache
def _include_options() -> list[str]:
    find = require("cuda.pathfinder", "cuda").find_nvidia_header_directory
    return [f"--include-path={folder}" for folder in dict.fromkeys(map(find, ("cudart", "nvcc", "cccl"))) if folder]


def _compile(source: str, arch: str, options: tuple[str, ...]) -> bytes:
    if "\0" in source:
        raise ValueError("CUDA source cannot hold a NUL character. Write it as \\0.")
    version()  # Which loads the right library.
    nvrtc = require("cuda.bindings.nvrtc", "cuda")
    # NVRTC's own cache lives in the driver, so using it would start CUDA.
    flags = [f"--gpu-architecture={arch}", "--std=c++17", "--no-cache", *options]
    if "include" in source:
        flags += _include_options()
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"source.cu", 0, [], []))
    try:
        with _cores:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            listing = "\n".join(f"{number:4} | {line}" for number, line in enumerate(source.split("\n"), 1))
            reason = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
            raise CompileError(f"This CUDA source does not compile for {arch}:\n{listing}\n\n{reason}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        if not cubin:
            raise CompileError(f"{' '.join(flags)} gives no machine code. Name a real architecture such as sm_90.")
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    _count("compiled")
    return bytes(cubin)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0].name}.")
    return result[-1]


def _count(event: str) -> None:
    with _counting:
        counts[event] += 1
