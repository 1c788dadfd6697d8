"""Which device is the default."""

import pytest

import minidl as md
from minidl.backend import cuda, devices
from minidl.backend.cuda import discovery


@pytest.fixture
def broken_gpu(monkeypatch):
    """A process that has not chosen a device yet, on a machine whose GPU cannot be opened."""

    def refuse(index):
        raise RuntimeError("Update the driver.")

    monkeypatch.setattr(cuda, "open_device", refuse)
    monkeypatch.setattr(cuda, "driver_present", lambda: True)
    monkeypatch.setattr(devices, "_named", devices._named.__wrapped__)
    monkeypatch.setattr(devices, "_default", None)
    monkeypatch.delenv("MINIDL_DEVICE", raising=False)


def test_an_unusable_gpu_gets_one_warning_with_the_fix(broken_gpu):
    with pytest.warns(UserWarning, match="Update the driver") as warnings:
        assert md.get_device() == md.zeros(1).device == "cpu"
    assert len(warnings) == 1


def test_asking_for_an_unusable_gpu_is_an_error(broken_gpu, monkeypatch):
    monkeypatch.setenv("MINIDL_DEVICE", "cuda")
    for ask in (md.get_device, lambda: md.set_device("cuda:0"), lambda: md.zeros(1, device="cuda")):
        with pytest.raises(RuntimeError, match="Update the driver"):
            ask()


def test_an_old_driver_is_named_before_pycuda_is_imported(monkeypatch):
    monkeypatch.setattr(discovery, "driver_present", lambda: True)
    monkeypatch.setattr(discovery, "driver_version", lambda: 12)
    with pytest.raises(RuntimeError, match="supports CUDA 12.*Update the driver"):
        cuda.open_device(7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reason", ["no driver", "variable"])
def test_the_cpu_is_chosen_quietly(broken_gpu, monkeypatch, reason):
    if reason == "variable":
        monkeypatch.setenv("MINIDL_DEVICE", "cpu")
    else:
        monkeypatch.setattr(cuda, "driver_present", lambda: False)
    assert md.get_device() == "cpu"


@pytest.mark.parametrize("name", ["gpu", "cuda:-1", "", 0])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match="cuda:1"):
        md.set_device(name)
    assert md.get_device() == "cpu"


def test_memory_stats_follow_tensors(device):
    x = md.zeros(1 << 20, "uint8")
    held = md.memory_stats()
    del x
    assert held["allocated"] - md.memory_stats()["allocated"] >= 1 << 20
    assert held["allocated"] <= min(held["peak"], held["reserved"])
