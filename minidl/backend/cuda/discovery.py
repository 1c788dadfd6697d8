"""Finding NVIDIA's driver and libraries, without starting CUDA."""

import ctypes
import os
import sys
from pathlib import Path

from minidl._optional import require

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
INSTALL = "Install the cuda extra: `make example` in minidl's source folder builds PyCUDA and does so."
FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA started. "
    'Start workers with multiprocessing.get_context("spawn").'
)


def driver_present() -> bool:
    """Whether an NVIDIA driver is running and its GPUs are not hidden. Does not start CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if sys.platform == "linux" and os.path.exists("/dev/nvidiactl"):
        return True
    if sys.platform != "win32" and not os.path.exists("/dev/dxg"):  # WSL has this file for any make of GPU.
        return False
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def driver_version() -> int:
    """The major version of CUDA that the driver supports. Does not start CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        raise RuntimeError(f"The NVIDIA driver's library cannot be loaded ({error}). Check nvidia-smi.") from error
    return version.value // 1000


def count_gpus() -> int:
    """How many GPUs this process can use, found without opening any."""
    try:
        import pycuda.driver as cuda
    except ImportError:
        return 0
    try:
        cuda.init()
        return cuda.Device.count()
    except cuda.Error:
        return 0


def load_library(name: str) -> str:
    """Load one of NVIDIA's libraries, and return its path.

    CUDA 13's comes first, since the bindings would otherwise take one that a PyTorch for CUDA 12 has loaded.
    """
    folders = (Path(entry, "nvidia", "cu13", "lib") for entry in sys.path)
    if folder := next((one for one in folders if (one / f"lib{name}.so.13").exists()), None):
        # NVRTC looks for its built-ins by name alone.
        for path in (*folder.glob(f"lib{name}-builtins.so.13*"), folder / f"lib{name}.so.13"):
            ctypes.CDLL(str(path))
    return require("cuda.pathfinder", "cuda").load_nvidia_dynamic_lib(name).abs_path
