"""Sharing memory with PyTorch."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import minidl as md
from minidl.backend.core import dtypes
from minidl.backend.core.view import Buffer, View
from minidl.backend.cuda import dlpack, from_dlpack, to_gpu


@pytest.fixture
def torch_gpu(gpu):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


@pytest.mark.parametrize("name", dtypes.ALL)
def test_pytorchs_capsules_are_read(name):
    tensor = torch.zeros(4, 6, dtype=getattr(torch, name))[1:, ::2].T
    borrowed = dlpack.consume(tensor.__dlpack__())
    assert borrowed[:4] == (tensor.data_ptr(), dtypes.ALL[name], (3, 3), (2, 6))
    borrowed.release()


@pytest.mark.parametrize("writeable", [False, True])
def test_a_read_only_array_is_known_as_such(writeable):
    values = np.arange(4.0)
    values.flags.writeable = writeable
    borrowed = dlpack.borrow(values, None)
    assert (borrowed.address, borrowed.read_only) == (values.ctypes.data, not writeable)
    borrowed.release()


def test_a_producer_from_before_version_1_is_read():
    values = np.arange(4.0)
    borrowed = dlpack.borrow(SimpleNamespace(__dlpack__=lambda stream: values.__dlpack__()), None)
    assert borrowed.address == values.ctypes.data
    borrowed.release()


@pytest.mark.parametrize("copy", [None, True])
def test_a_copy_is_flagged_as_one(device, copy):
    capsule = md.ones(3).__dlpack__(max_version=(1, 0), copy=copy)
    assert dlpack._contents(capsule).flags == (2 if copy else 0)


def test_a_capsule_of_an_unknown_type_is_refused():
    with pytest.raises(TypeError, match="no dtype"):
        dlpack.consume(torch.zeros(2, dtype=torch.complex64).__dlpack__())


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize("name", dtypes.ALL)
def test_pytorch_reads_our_capsules_which_keep_the_buffer_alive(name, max_version, monkeypatch):
    monkeypatch.setattr(dlpack, "CUDA", dlpack.CPU)
    values = np.arange(12).astype(dtypes.ALL[name])
    buffer = Buffer(None, values.nbytes, values, values.ctypes.data)
    alive = weakref.ref(buffer)
    tensor = torch.from_dlpack(dlpack.export(View(buffer, values.dtype, (2, 3), (1, 4), 1), 0, max_version))
    del buffer
    assert tensor.dtype == getattr(torch, name)
    np.testing.assert_array_equal(tensor.double(), values.reshape(3, 4).T[1:3].astype(float))
    assert alive()
    del tensor
    assert not alive()


@pytest.mark.parametrize("name", dtypes.ALL)
def test_dlpack_shares_memory_both_ways(torch_gpu, name):
    values = np.arange(24).reshape(4, 6).astype(dtypes.ALL[name])
    array = to_gpu(values)[1:, 1::2]
    tensor = torch.from_dlpack(array)
    assert (tensor.dtype, tensor.data_ptr(), tensor.is_cuda) == (getattr(torch, name), array.address, True)
    np.testing.assert_array_equal(tensor.cpu().double(), values[1:, 1::2].astype(float))
    back = from_dlpack(tensor.T)
    assert back.buffer.exported and array.buffer.exported
    assert (back.address, back.dtype) == (array.address, array.dtype)
    np.testing.assert_array_equal(back.get(), values[1:, 1::2].T)


def test_an_unaligned_import_is_computed_on_and_outlives_its_tensor(torch_gpu):
    array = from_dlpack(torch.from_numpy(np.arange(4097, dtype=np.float32)).cuda()[1:])
    other = torch.zeros(4097).cuda()
    np.testing.assert_array_equal((array + 1).get(), np.arange(2, 4098))
    held = torch.cuda.memory_allocated()
    del array
    gc.collect()
    assert torch.cuda.memory_allocated() <= held - other.nbytes


@pytest.mark.parametrize("own_stream", [False, True])
def test_each_library_sees_the_others_queued_work(torch_gpu, own_stream):
    array = to_gpu(np.zeros(2**23, np.float32))
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.default_stream()):
        for _ in range(3):
            for _ in range(50):
                array += 1
            tensor = torch.from_dlpack(array)
            for _ in range(3):
                tensor *= 2
            array = from_dlpack(tensor)
    np.testing.assert_array_equal(array.get(), ((400 + 50) * 8 + 50) * 8)


@pytest.mark.parametrize("size", [2**14, 2**16])
def test_an_upload_has_read_pinned_memory_when_it_returns(torch_gpu, size):
    source, busy = torch.ones(size).pin_memory().numpy(), to_gpu(np.zeros(2**26, np.float32))
    for _ in range(50):
        busy += 1
    array = to_gpu(source)
    source[:] = 2
    np.testing.assert_array_equal(array.get(), 1)


def test_the_cuda_array_interface_shares_memory(torch_gpu):
    array = to_gpu(np.arange(6, dtype=np.float32).reshape(2, 3))
    torch.as_tensor(array.T, device="cuda")[0] += 10
    assert array.buffer.exported
    np.testing.assert_array_equal(array.get(), [[10, 1, 2], [13, 4, 5]])


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_arrays_are_shared(torch_gpu, shape):
    values = np.ones(shape, np.float32)
    np.testing.assert_array_equal(from_dlpack(torch.from_dlpack(to_gpu(values))).get(), values, strict=True)


def test_what_cannot_be_shared_is_refused_or_copied_on_request(gpu):
    array = to_gpu(np.arange(3.0))
    with pytest.raises(BufferError, match="reversed"):
        array[::-1].__dlpack__()
    with pytest.raises(ValueError, match="to_gpu"):
        from_dlpack(np.ones(3))
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), [0, 1, 2])
