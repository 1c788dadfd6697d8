"""A GPU's primary context, its streams and its loaded kernels, usable from any thread.

PyCUDA keeps a stack of contexts for each thread, and aborts the process if one is left on it, or if an object is
destroyed in a thread or a forked child where its context cannot be made current. So that stack is used only while an
object is made, and those few objects are never destroyed. All other calls need only the driver's current context.
"""

import contextlib
import ctypes
import importlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import pycuda.driver as cuda
from cuda.bindings import driver

from minidl.backend.cuda import compiler
from minidl.backend.cuda.discovery import FORKED, INSTALL, load_library

_push, _pop = driver.cuCtxPushCurrent, driver.cuCtxPopCurrent
_NON_BLOCKING, _DISABLE_TIMING = 1, 2


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call to the driver's bindings, which return a status first."""
    if result[0]:
        error = MemoryError if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"The CUDA driver reported {result[0].name}.")
    return result[-1]


class Context:
    """`with context:` makes the GPU current in this thread, and afterwards whichever one was before.

    `lock` guards what threads share beyond the stream: library handles, staging memory and graph capture.
    `capturing` is taken after it, for a capture and for whatever waits for the whole GPU, which would spoil one.
    """

    def __init__(self, index: int) -> None:
        self.forked = False
        self.lock, self.capturing = threading.RLock(), threading.RLock()
        self._modules: dict[bytes, Any] = {}
        self._handles: dict[bytes, Any] = {}
        _warm_up(index)
        try:
            cuda.init()
            self.card = _find_card(index)
            self._primary = _immortal(self.card.retain_primary_context())
        except cuda.Error as error:
            raise RuntimeError(
                f"Cannot use cuda:{index}: {error}. Check in nvidia-smi that the GPU is listed and has free memory. "
                "If this process was forked after CUDA started, start it with spawn."
            ) from error
        self._handle = driver.CUcontext(self._primary.handle)
        self.arch = "sm_{}{}".format(*self.card.compute_capability())
        self.processors: int = self.card.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.takes_turns = self.card.compute_capability() >= (9, 0)  # See take_turn in prelude.cuh.
        with self:
            # A blocking stream is ordered with CUDA's default stream, on which PyTorch and CuPy work.
            self.stream = self.make(cuda.Stream)
            # Nothing runs here, so other threads can queue work while a graph is captured.
            self.capture_stream = self.new_stream()

    def __enter__(self) -> None:
        if self.forked:
            raise RuntimeError(FORKED)
        result = _push(self._handle)
        if result[0]:
            checked(result)

    def __exit__(self, *exception: object) -> None:
        _pop()

    def make(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        """A PyCUDA object that lasts as long as the process."""
        with self:  # PyCUDA's pop leaves its user's own context, if any, in place of this one.
            self._primary.push()
            try:
                return _immortal(constructor(*arguments))
            finally:
                cuda.Context.pop()

    def new_stream(self) -> Any:
        """A lasting stream that is ordered with no other."""
        return self.make(cuda.Stream, _NON_BLOCKING)

    def new_event(self) -> Any:
        """A lasting event for ordering streams."""
        return self.make(cuda.Event, _DISABLE_TIMING)

    def function(self, cubin: bytes, entry: str) -> Any:
        """A PyCUDA function from machine code, which is loaded once."""
        with self, self.capturing:
            if cubin not in self._modules:
                self._modules[cubin] = self.make(cuda.module_from_buffer, cubin)
            return self._modules[cubin].get_function(entry)

    def compile(self, source: str, arch: str | None = None) -> bytes:
        """Machine code for this GPU."""
        return compiler.compile_source(source, arch or self.arch)

    def kernel(self, source: str, entry: str, arch: str | None = None) -> Any:
        """A PyCUDA function from source."""
        return self.function(self.compile(source, arch), entry)

    def handle(self, source: str, entry: str, arch: str | None = None) -> Any:
        """The driver's function from source, for launches that PyCUDA lacks. It does not give out its own handles."""
        cubin = self.compile(source, arch)
        with self, self.capturing:
            if cubin not in self._handles:
                self._handles[cubin] = checked(driver.cuModuleLoadData(cubin))
            return checked(driver.cuModuleGetFunction(self._handles[cubin], entry.encode()))

    def on_release(self, owner: object, release: Callable[..., Any], *arguments: Any) -> None:
        """Call `release` once `owner` is gone, in whichever thread that happens; not at exit or in a forked child."""
        weakref.finalize(owner, self._release, release, arguments).atexit = False  # type: ignore[misc]

    def _release(self, release: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(RuntimeError, cuda.Error), self:
            release(*arguments)


def _warm_up(index: int) -> None:
    """Load NVRTC and cuBLASLt while another thread waits for the driver to start. Their users report any fault."""

    def start_driver() -> None:  # Unlike PyCUDA's calls, these let go of the interpreter's lock.
        with contextlib.suppress(RuntimeError):
            checked(driver.cuInit(0))
            driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index)))

    thread = threading.Thread(target=start_driver)
    thread.start()
    with contextlib.suppress(ImportError, RuntimeError):
        compiler.version()
        load_library("cublasLt")
        importlib.import_module("nvmath.bindings.cublasLt").get_version()
    thread.join()


def _find_card(index: int) -> Any:
    count = cuda.Device.count()
    if not 0 <= index < count:
        raise RuntimeError(
            f"Cannot use cuda:{index}: the {count} visible GPUs are numbered from 0. Choose one of them."
        )
    try:
        compiler.version()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"Cannot use cuda:{index} without NVRTC ({error}). {INSTALL}") from error
    card = cuda.Device(index)
    if card.compute_capability() < (7, 5):
        raise RuntimeError(f'Cannot use cuda:{index}: CUDA 13 does not support the {card.name()}. Use "cpu".')
    return card


def _immortal(value: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
