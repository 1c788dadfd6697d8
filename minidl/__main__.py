"""`python -m minidl`: versions, the device, the cache, and what is missing with its fix."""

import importlib
import os
import platform
import warnings
from importlib import metadata

import minidl
from minidl.backend import cache
from minidl.backend.cpu import choice
from minidl.backend.cuda import compiler, driver_present, open_device

_REQUIRED = ("numpy", "ml_dtypes", "scipy", "h5py", "safetensors", "tqdm", "platformdirs", "llvmlite")
_BUILD_PYCUDA = "python tools/build_pycuda.py wheels && pip install wheels/pycuda-*.whl"
_EXTRAS = {
    "cuda": ("pycuda", "cuda-bindings", "nvmath-python", "nvidia-cudnn-frontend"),
    "distributed": ("mpi4py",),
    "nccl": ("nccl4py",),
    "images": ("pillow",),
    "plot": ("matplotlib",),
    "tensorboard": ("tensorboardX",),
}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _fix(target: str) -> str:
    # Left to pip, PyCUDA's build would look for a CUDA toolkit.
    unbuilt = target in (".[cuda]", ".[nccl]") and _version("pycuda") is None
    return f'Fix, in minidl\'s source folder: {_BUILD_PYCUDA if unbuilt else "pip install"} "{target}"'


def _packages(names: tuple[str, ...], target: str) -> str:
    versions = {name: _version(name) for name in names}
    listed = ", ".join(f"{name} {version or 'is missing'}" for name, version in versions.items())
    return listed if all(versions.values()) else f"{listed}. {_fix(target)}"


def _device() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # The GPU's own line gives the reason.
            return str(minidl.get_device())
    except (RuntimeError, ValueError) as error:
        return str(error)


def _cpu() -> str:
    try:
        machine = choice.native_code().machine()
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded ({error}). {_fix('.')}"
    if machine is None:
        return "NumPy interprets all work, since machine code needs x86-64 with AVX2, or 64-bit Arm."
    return f"{machine.processor}, {8 * machine.vector_bytes}-bit vectors, {machine.threads} threads"


def _gpu() -> dict[str, str]:
    if not driver_present():
        return {"GPU": "none is visible. If there is an NVIDIA GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES."}
    try:
        context = open_device(0).context
    except RuntimeError as error:
        return {"GPU": str(error)}
    lines = {
        "GPU": f"{context.card.name()}, {context.arch}, {context.card.total_memory() / 2**30:.0f} GiB",
        "NVRTC": "{}.{}".format(*compiler.version()),
    }
    for library, module in (("cuBLASLt", "matmul"), ("cuDNN", "cudnn_library")):
        try:
            lines[library] = str(importlib.import_module(f"minidl.backend.cuda.{module}").version())
        except (ImportError, RuntimeError, OSError) as error:
            lines[library] = f"cannot be loaded ({error}). {_fix('.[cuda]')}"
    return lines


def _cache() -> str:
    folder = cache.directory()
    kernels, choices = [*folder.glob("*.cubin"), *folder.glob("*.o")], list(folder.glob("*.choice"))
    size = sum(path.stat().st_size for path in kernels + choices)
    line = f"{folder}: {len(kernels)} kernels, {len(choices)} tuning choices, {size / 2**20:.1f} MiB"
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return line
    return f"{line}. It cannot be written, so new kernels compile in every run. Fix: set MINIDL_CACHE_DIR."


def main() -> None:
    """Print the report."""
    lines = {
        "minidl": _version("minidl") or f"not installed; running from {os.path.dirname(__file__)}",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Packages": _packages(_REQUIRED, "."),
        "Device": _device(),
        "CPU": _cpu(),
        **_gpu(),
        "Cache": _cache(),
        **{f"[{extra}]": _packages(names, f".[{extra}]") for extra, names in _EXTRAS.items()},
    }
    if _version("nvidia-cudnn-cu12") and _version("nvidia-cudnn-cu13"):
        lines["Conflict"] = (
            "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 overwrite each other's files, so the later install serves both. "
            "Fix: use a PyTorch built for CUDA 13, then pip uninstall nvidia-cudnn-cu12 && "
            "pip install --force-reinstall --no-deps nvidia-cudnn-cu13"
        )
    for label, text in lines.items():
        print(f"{label:14} {text}")


if __name__ == "__main__":
    main()
