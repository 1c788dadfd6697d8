"""Recurrent, attention and Transformer layers, loaded with the weights of PyTorch's."""

import numpy as np
import pytest
import torch
from oracle import assert_close, normal

import minidl as md
from minidl import modules as nn
from minidl.backend import devices
from minidl.backend.calls import Recurrence
from minidl.backend.codegen import recurrence
from minidl.backend.cuda.compiler import compile_source


def flat(values):
    if isinstance(values, tuple | list):
        return [one for value in values for one in flat(value)]
    return [] if values is None else [values]


def compare(make, call, *arrays, dtype="float64", compiled=False):
    """`make(nn)` builds the layer, and `call(nn, layer, *tensors)` uses it. Checks all results and gradients."""
    torch.manual_seed(0)
    theirs, ours = make(torch.nn).double(), make(nn).astype("float64" if dtype == "float64" else "float32")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    floating = [one.dtype.kind == "f" for one in arrays]
    other = [torch.tensor(one, requires_grad=real) for one, real in zip(arrays, floating)]
    expected = flat(call(torch.nn.utils.rnn, theirs, *other))
    weights = [normal(*one.shape, seed=9) for one in expected]
    total = sum((one * torch.tensor(weight)).sum() for one, weight in zip(expected, weights))
    expected += torch.autograd.grad(total, [one for one in other if one.requires_grad] + list(theirs.parameters()))

    def run(*inputs):
        with md.autocast(dtype if dtype in ("bfloat16", "float16") else None):
            results = flat(call(nn, ours, *inputs))
        total = sum((one * md.tensor(weight, one.dtype)).sum() for one, weight in zip(results, weights))
        return results + list(md.grad(total, [one for one in inputs if one.requires_grad] + list(ours.parameters())))

    own = "float64" if dtype == "float64" else "float32"
    mine = [md.tensor(one, own if real else None, requires_grad=real) for one, real in zip(arrays, floating)]
    for found, wanted in zip((md.compile(run) if compiled else run)(*mine), expected, strict=True):
        assert_close(found, wanted, dtype)


def plainly(_, layer, *inputs):
    return layer(*inputs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_stacked_bidirectional_layers(device, kind, dtype, compiled):
    def call(_, layer, x, h, c):
        return layer(x, (h, c) if kind == "LSTM" else h + c)

    states = normal(4, 3, 13) / 2, normal(4, 3, 13, seed=1) / 2
    make = lambda nn: getattr(nn, kind)(5, 13, 2, bidirectional=True)  # noqa: E731
    compare(make, call, normal(7, 3, 5), *states, dtype=dtype, compiled=compiled)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("kind", "width", "batch"), [("LSTM", 128, 19), ("GRU", 200, 9), ("LSTM", 330, 1)])
def test_wider_layers(device, kind, width, batch, dtype):
    make = lambda nn: getattr(nn, kind)(16, width, batch_first=True)  # noqa: E731
    compare(make, plainly, normal(batch, 4, 16), dtype=dtype, compiled=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.RNN(5, 6, nonlinearity="relu", bias=False),
        lambda nn: nn.GRU(5, 6, bias=False, batch_first=True),
        lambda nn: nn.LSTM(5, 6, 2, proj_size=4, bidirectional=True),
    ],
)
@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 5), (1, 1, 5)])
def test_options_and_single_sequences(device, make, shape):
    compare(make, plainly, normal(*shape))


@pytest.mark.parametrize("kind", ["RNNCell", "LSTMCell", "GRUCell"])
def test_cells(device, kind):
    compare(lambda nn: getattr(nn, kind)(5, 6), lambda _, cell, x: cell(x[1], cell(x[0])), normal(2, 3, 5))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [{}, {"proj_size": 3}])
def test_lengths(device, packed, options, dtype):
    def call(rnn, layer, x):
        if rnn is nn and not packed:
            return layer(x, lengths=[2, 5, 3])
        output, last = layer(rnn.pack_padded_sequence(x, [2, 5, 3], True, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, True, total_length=6)[0], last

    make = lambda nn: nn.LSTM(4, 7, 2, batch_first=True, bidirectional=True, **options)  # noqa: E731
    compare(make, call, normal(3, 6, 4), dtype=dtype, compiled=not packed)


def test_padding_reaches_nothing(device):
    layer, x = nn.GRU(2, 3), normal(4, 2, 2).astype("float32")
    x[2:, 0] = np.nan
    output, last = layer(md.tensor(x), lengths=md.tensor([2, 4]))
    (output.sum() + last.sum()).backward()
    assert all(np.isfinite(parameter.grad.numpy()).all() for parameter in layer.parameters())
    with pytest.raises(ValueError, match="length 5"):
        layer(md.tensor(x), lengths=md.tensor([2, 5]))[0].numpy()


def test_the_plan_does_not_grow_with_time(device):
    layer = nn.LSTM(4, 8)
    step = md.compile(lambda x: md.grad(layer(x)[0].sum(), list(layer.parameters())))
    short, long = (step(md.randn((length, 2, 4))) and step.explain().count("\n") for length in (5, 200))
    assert long <= short + 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"kdim": 6, "vdim": 5}, {"add_bias_kv": True, "add_zero_attn": True}, {"bias": False}]
)
def test_multihead_attention(device, options, compiled):
    def call(_, layer, q, k, v, padding, mask):
        return layer(q, k, v, padding, attn_mask=mask, average_attn_weights=False)

    keys, values = normal(5, 3, options.get("kdim", 8)), normal(5, 3, options.get("vdim", 8), seed=1)
    padding, mask = np.arange(5) > np.array([[4], [2], [3]]), np.triu(np.ones((4, 5), bool), 2)
    make = lambda nn: nn.MultiheadAttention(8, 2, **options)  # noqa: E731
    compare(make, call, normal(4, 3, 8), keys, values, padding, mask, compiled=compiled)


@pytest.mark.parametrize("shape", [(3, 10, 32), (10, 32)])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_causal_self_attention(device, shape, dtype):
    def call(_, layer, x, mask):
        return layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)

    make = lambda nn: nn.MultiheadAttention(32, 4, batch_first=True)  # noqa: E731
    compare(make, call, normal(*shape), np.triu(np.ones((10, 10), bool), 1), dtype=dtype)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("norm_first", "activation", "compiled"), [(False, "relu", False), (True, "gelu", True)])
def test_transformer(device, norm_first, activation, compiled):
    def call(_, model, source, target, mask, padding):
        return model(source, target, tgt_mask=mask, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    masks = np.triu(np.ones((4, 4), bool), 1), np.arange(5) > np.array([[4], [2]])
    make = lambda nn: nn.Transformer(8, 2, 2, 1, 12, 0.0, activation, norm_first=norm_first)  # noqa: E731
    compare(make, call, normal(5, 2, 8), normal(4, 2, 8), *masks, compiled=compiled)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"\(time, batch, 4\) but got \(2, 3, 5\)"):
        nn.LSTM(4, 6)(md.ones((2, 3, 5)))
    with pytest.raises(ValueError, match=r"a pair \(h, c\)"):
        nn.LSTM(4, 6)(md.ones((2, 3, 4)), md.ones((1, 3, 6)))
    with pytest.raises(ValueError, match="among 3 heads"):
        nn.MultiheadAttention(8, 3)
    with pytest.raises(ValueError, match="Check batch_first"):
        nn.MultiheadAttention(8, 2)(md.ones((2, 3, 8)), md.ones((2, 4, 8)), md.ones((2, 4, 8)))
    with pytest.raises(ValueError, match="enforce_sorted=False"):
        nn.pack_padded_sequence(md.ones((3, 2, 1)), [1, 3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gpus_loop_over_time_compiles(dtype, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    calls, run = [], devices.cpu.run
    monkeypatch.setattr(devices.cpu, "run", lambda works: calls.extend(works) or run(works))
    nn.LSTM(4, 100).astype(dtype)(md.ones((2, 3, 4), dtype), lengths=[1, 2, 2])[0].sum().backward()
    loops = [call for call in calls if isinstance(call, Recurrence)]
    assert len(loops) == 2
    for call in loops:
        source = recurrence.source(call, recurrence.tile(call, 132).units)
        assert compile_source(source, "sm_80").startswith(b"\x7fELF")
