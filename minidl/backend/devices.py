"""Which device is the default, and devices by name. Nothing starts until one is asked for."""

import functools
import os
import re
import warnings
from typing import Any

from minidl.backend import cuda
from minidl.backend.core import dtypes
from minidl.backend.core.device import Device
from minidl.backend.cpu import CPUDevice

cpu = CPUDevice()
_default: Device | None = None


def resolve(name: str | None = None) -> Device:
    """The device called `name`; for None, the default."""
    global _default
    if name is not None:
        return _named(name)
    if _default is None:
        _default = _named(os.environ["MINIDL_DEVICE"]) if os.environ.get("MINIDL_DEVICE") else _best()
    return _default


@functools.cache
def _named(name: str) -> Device:
    if name == "cpu":
        return cpu
    match = re.fullmatch(r"cuda(?::(\d+))?", str(name))
    if match is None:
        if getattr(name, "__name__", str(name)) in dtypes.ALL:
            raise ValueError(f"There is no device {name!r}. To change the dtype, use astype.")
        raise ValueError(f'There is no device {name!r}. Use "cpu", "cuda", or "cuda:1" for the second GPU.')
    return cuda.open_device(int(match[1] or 0))


def _pickled(device: Device) -> tuple[Any, ...]:
    return resolve, (device.name,)


Device.__reduce__ = _pickled  # type: ignore[method-assign, assignment]  # There is one of each, so it is never copied.


def _best() -> Device:
    if cuda.driver_present():
        try:
            return _named("cuda")
        except RuntimeError as error:
            warnings.warn(f"minidl is using the CPU, because the GPU cannot be used. {error}", stacklevel=4)
    return cpu


def set_device(name: str) -> None:
    """Make "cpu", "cuda" or "cuda:1" the device on which new tensors are made."""
    global _default
    _default = _named(name)


def get_device() -> str:
    """The default device's name, such as "cuda:0": `MINIDL_DEVICE` if set, else the GPU if there is one, else "cpu"."""
    return resolve().name


def synchronize(device: str | None = None) -> None:
    """Wait for the device's queued work, and raise any fault that its kernels found."""
    found = resolve(device)
    found.wait()
    found.status.raise_fault()


def memory_stats(device: str | None = None) -> dict[str, int]:
    """Bytes `allocated` to tensors now, `reserved` from the system, and the `peak` of allocated."""
    return resolve(device).memory_stats()


def empty_cache(device: str | None = None) -> None:
    """Hand the memory pool's unused blocks back to the system."""
    resolve(device).empty_cache()
