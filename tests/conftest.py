"""The fixtures through which one test body serves both devices.

MINIDL_DEVICE=cpu or cuda runs only that device's tests; with cuda, a missing GPU is a failure and not a skip.
"""

import os

import pytest

import minidl as md
from minidl.backend import cuda, devices
from minidl.backend.cpu import choice

WANTED = os.environ.get("MINIDL_DEVICE", "")
choice.LEAST_PLANNED = choice.LEAST_EAGER  # Tests run a step too few times to repay its machine code.


def _use(name):
    if name != "cpu" and not WANTED.startswith("cuda") and not cuda.driver_present():
        pytest.skip("no GPU")
    md.set_device(name)
    md.seed(0)
    return md.get_device()


@pytest.fixture(autouse=True)
def _start_on_the_cpu():
    _use("cpu")


@pytest.fixture(params=[WANTED] if WANTED else ["cpu", "cuda"])
def device(request, _start_on_the_cpu):
    """The default device's name. A fault that a test leaves on the device fails that test, and not the next."""
    name = _use(request.param)
    yield name
    md.synchronize(name)


@pytest.fixture
def gpu(_start_on_the_cpu):
    """The GPU, made the default device."""
    return devices.resolve(_use(WANTED if WANTED.startswith("cuda") else "cuda"))


def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or str(parameters.get("device")).startswith("cuda"):
            item.add_marker("gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the GPU; added to every test that takes one through a fixture")
