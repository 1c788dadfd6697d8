"""Arrays without tensors, and library calls restated as simpler work."""

import numpy as np
import pytest
import torch
from oracle import assert_close, check, normal

from minidl import functional as F
from minidl.backend import devices
from minidl.backend.calls import Convolution, Matmul
from minidl.backend.core import dtypes
from minidl.backend.core.array import from_host
from minidl.backend.core.device import launch, lowered
from minidl.backend.cpu import calls as cpu_calls


def array(values, dtype=None):
    return from_host(values, devices.resolve(), dtype)


def test_set_and_fill_write_through_views(device):
    x, expected = array(np.zeros((3, 4), np.int16)), np.zeros((3, 4), np.int16)
    x.T[::-2].set([1.9, 2, 3])
    x[0].fill(7)
    x[2].set(x[1] * 2)
    expected.T[::-2], expected[0] = [1.9, 2, 3], 7
    expected[2] = expected[1] * 2
    np.testing.assert_array_equal(x.get(), expected, strict=True)
    assert (x.T[::-2].strides, x.nbytes) == (expected.T[::-2].strides, expected.nbytes)
    with pytest.raises(ValueError, match="broadcast"):
        x.set(np.ones(5))


def test_arithmetic_reductions_and_casts_match_numpy(device):
    def program(x):
        y = x.copy()
        y[1:] *= 2 - x[:-1]
        return (y.mean(0) + abs(x).max(1, keepdims=True) + np.arange(4.0)).astype("int32")

    np.testing.assert_array_equal(np.asarray(program(array(normal(3, 4)))), program(normal(3, 4)), strict=True)


def test_empty_arrays_launch_nothing(device, monkeypatch):
    x = array(np.zeros((0, 3)))
    monkeypatch.setattr(x.buffer.device, "run", pytest.fail)
    assert [one.get().shape for one in (x + 1, x.sum(1), x.T.astype("int8"), x.fill(1))] == [
        (0, 3),
        (0,),
        (3, 0),
        (0, 3),
    ]


def test_item_needs_one_element(device):
    assert array([[2.5]], "bfloat16").item() == 2.5
    with pytest.raises(ValueError, match=r"\(2,\)"):
        array([1, 2]).item()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("extra", ["bias", "sums"])
def test_a_lowered_matmul_gives_the_same_result(device, dtype, extra):
    found, kind = devices.resolve(), dtypes.as_dtype(dtype)
    a, b, bias = array(normal(1, 5, 7), dtype), array(normal(1, 3, 7), dtype).swapaxes(1, 2), array(normal(3), dtype)
    c, sums = found.empty((1, 5, 3), kind), found.empty((5,), kind)
    call = Matmul((a, b, bias), (c,)) if extra == "bias" else Matmul((a, b), (c, sums))
    works, temporaries = lowered(call)
    for buffer in temporaries:
        found.carve(found.allocate(buffer.nbytes), 0, buffer)
    for work in works:
        launch(found, work)
    product = normal(1, 5, 7) @ normal(1, 3, 7).swapaxes(1, 2)
    assert_close(c, product + normal(3) if extra == "bias" else product, dtype)
    if extra == "sums":
        assert_close(sums, normal(1, 5, 7).sum((0, 2)), dtype)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_lowered_convolution_and_its_gradients_match_pytorch(monkeypatch, rank):
    roles, by_lowering = [], cpu_calls.run_call.dispatch(object)

    def run_lowered(call):
        assert isinstance(call, Convolution)
        roles.append(call.role)
        by_lowering(call)

    monkeypatch.setattr(cpu_calls, "run_call", run_lowered)
    settings = {"stride": (2, 1, 3)[:rank], "padding": (1, 2, 0)[:rank], "dilation": (1, 2, 1)[:rank], "groups": 2}
    ours, theirs = (getattr(module, f"conv{rank}d") for module in (F, torch.nn.functional))
    x, w = normal(2, 4, *(6, 5, 7)[:rank]), normal(6, 2, *(3, 2, 2)[:rank])
    check(lambda x, w: ours(x, w, **settings), lambda x, w: theirs(x, w, **settings), x, w)
    assert sorted(roles) == ["forward", "input", "weight"]
