"""Products, convolutions and the other calls in machine code, against exact results and the interpreter."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import minidl as md
from minidl import functional as F, modules as nn
from minidl.backend.calls import Attention, Matmul
from minidl.backend.core.array import from_host
from minidl.backend.cpu import choice, compiler, programs
from minidl.backend.devices import cpu
from minidl.backend.llvm import runtime
from minidl.backend.llvm.jobs import Machine
from minidl.backend.llvm.tiles import multiply_tile
from minidl.tensors.selection import running_sums, stable_order


def whole(*shape):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "extra", "dtype"),
    [
        (1, 1, 1, 1, "bias", "float32"),
        (5, 9, 7, 6, None, "float32"),
        (1, 37, 41, 9, "sums", "float32"),
        (1, 301, 289, 530, "bias", "float32"),
        (1, 5, 19, 2701, "bias", "float32"),
        (3, 13, 64, 1100, None, "float32"),
        (1, 13, 43, 70, "bias", "float64"),
        (1, 1, 1003, 131, "bias", "float32"),
        (3, 2, 67, 64, None, "float64"),
        (1, 4, 96, 3, "sums", "float32"),
        (1, 3, 2, 77, "bias", "float32"),
        (1, 37, 41, 9, "sums", "float16"),
        (3, 103, 70, 37, None, "float64"),
        (1, 7, 131, 2100, "sums", "float32"),
    ],
)
def test_a_product_is_exact_on_integers_in_every_layout(batch, m, n, k, extra, dtype, each_processor):
    a, b, bias = whole(batch, m, k), whole(batch, k, n), whole(n)
    wanted = [a @ b + (bias if extra == "bias" else 0), *[a[0].sum(1)] * (extra == "sums")]
    for turned in ((False, False), (False, True), (True, False), (True, True)):
        inputs = [
            from_host(one.mT if turn else one, cpu, dtype).swapaxes(1, 1 + turn) for one, turn in zip((a, b), turned)
        ]
        inputs += [from_host(bias, cpu, dtype)] * (extra == "bias")
        outputs = tuple(from_host(np.full(one.shape, np.nan, dtype), cpu) for one in wanted)
        cpu.run([Matmul(tuple(inputs), outputs)])
        for found, exact in zip(outputs, wanted):
            np.testing.assert_array_equal(found.get(), exact)


@pytest.mark.parametrize(
    ("processor", "lanes", "rows", "vectors"),
    [
        *((name, 16, 6, vectors) for name in ("znver5", "icelake-server", "sapphirerapids") for vectors in (4, 3)),
        ("haswell", 8, 6, 2),
    ],
)
def test_a_tiles_sums_stay_in_registers(processor, lanes, rows, vectors, monkeypatch):
    machine = Machine("x86_64-unknown-linux-gnu", processor, "")
    monkeypatch.setattr(target := compiler._target(machine), "emit_object", target.emit_assembly)
    text = compiler.compile_source(multiply_tile(np.dtype("float32"), lanes, rows, vectors, False), machine)
    (loop,) = (block for block in re.split(r"^\.LBB", text, flags=re.MULTILINE) if "vfmadd" in block)
    assert loop.count("vfmadd") == rows * vectors and not re.search(r"mm.*rsp|rsp.*mm", loop)


@pytest.mark.parametrize(
    ("batch", "width", "dtype"), [(5, 19, "float32"), (130, 70, "float64"), (9, 530, "float32"), (2, 70, "float32")]
)
def test_a_recurrent_layer_follows_its_weights_from_call_to_call(batch, width, dtype, each_processor):
    """They are packed once for all steps in time, in several blocks and with sums that tasks share."""
    ours, theirs = nn.LSTM(3, width).astype(dtype), torch.nn.LSTM(3, width).double()
    for scale in (1, -2):
        ours.load_state_dict({name: scale * one.numpy() for name, one in theirs.state_dict().items()})
        theirs.load_state_dict({name: scale * one for name, one in theirs.state_dict().items()})
        x, y = md.tensor(whole(4, batch, 3), dtype, requires_grad=True), torch.tensor(whole(4, batch, 3)).double()
        found, wanted = ours(x)[0], theirs(y.requires_grad_())[0]
        found.sum().backward(), wanted.sum().backward()
        for one, other in ((found, wanted), (x.grad, y.grad)):
            np.testing.assert_allclose(one.detach().numpy(), other.detach(), 0, 1e-5 * other.abs().max().item())


def convolutions():
    """The image's shape, the weight's, and the stride, padding, dilation and groups."""
    yield (3, 3, 33, 30), (16, 3, 7, 7), (2, 3, 1, 1)
    yield (9, 32, 20, 20), (48, 32, 3, 3), (1, 1, 1, 1)
    yield (2, 16, 9, 9), (32, 16, 1, 1), (2, 0, 1, 1)
    yield (2, 112, 45, 41), (112, 1, 3, 3), (2, 1, 1, 112)
    yield (2, 240, 31, 19), (240, 1, 3, 3), (2, 1, 1, 240)
    yield (3, 32, 20, 35), (32, 1, 2, 3), (1, 2, 2, 32)
    yield (2, 20, 7, 7), (20, 1, 7, 7), (1, 3, 1, 20)
    chance = np.random.default_rng(0)
    for number in range(18):
        rank = number % 3 + 1
        groups, inputs, outputs = [(1, 5, 16), (2, 16, 3), (19, 1, 1), (3, 1, 2)][number % 4]
        taps, stride, padding, dilation = (chance.integers(low, 4, rank) for low in (1, 1, 0, 1))
        sizes = (taps - 1) * dilation + chance.integers(1, 6, rank)
        settings = (*(tuple(one.tolist()) for one in (stride, padding, dilation)), groups)
        yield (2, groups * inputs, *sizes.tolist()), (groups * outputs, inputs, *taps.tolist()), settings


@pytest.mark.parametrize(("image", "weight", "settings"), list(convolutions()), ids=str)
def test_a_convolution_and_its_gradients_equal_pytorchs_on_integers(image, weight, settings, each_processor):
    results = []
    for top, functions in ((md, F), (torch, torch.nn.functional)):
        x, w = (top.tensor(whole(*shape), requires_grad=True) for shape in (image, weight))
        y = getattr(functions, f"conv{len(image) - 2}d")(x, w, None, *settings)
        y.backward(top.tensor(whole(*y.shape)))
        results.append([one.detach().numpy() for one in (y, x.grad, w.grad)])
    for found, exact in zip(*results):
        np.testing.assert_array_equal(found, exact)


@pytest.mark.parametrize("length", [1, 2, 37, 64, 5000])
def test_a_sort_is_stable(length, natively):
    chance = np.random.default_rng(0)
    rows = [chance.choice([-(2**63), -5, 0, 3, 4, 2**40, 2**63 - 1], length), np.zeros(length, np.int64)]
    rows += [chance.integers(-1, 2**bits, length) << shift for bits, shift in ((7, 0), (12, 29), (62, 1), (2, 60))]
    keys = np.stack([*rows, -np.arange(length)])
    for wanted in (None, 1, min(length, 20), min(length, 60)):
        found = stable_order(from_host(keys, cpu), wanted).get()
        np.testing.assert_array_equal(found, np.argsort(keys, kind="stable")[:, :wanted])


@pytest.mark.parametrize(("shape", "dtype"), [((3, 50, 1), "int64"), ((2, 300, 70), "float32"), ((9, 4, 5), "float64")])
def test_running_sums_start_again_with_each_segment(shape, dtype, natively):
    values, segments = whole(*shape).astype(dtype), (np.arange(shape[1]) + np.arange(shape[0])[:, None]) // 3
    np.testing.assert_array_equal(running_sums(from_host(values, cpu), 1).get(), values.cumsum(1))
    wanted = [np.concatenate([x[own == one].cumsum(0) for one in np.unique(own)]) for x, own in zip(values, segments)]
    np.testing.assert_array_equal(running_sums(from_host(values, cpu), 1, from_host(segments, cpu)).get(), wanted)


@pytest.mark.parametrize(
    ("sizes", "bias", "settings", "dtype"),
    [
        ((2, 3, 3, 150, 150, 24), None, {"is_causal": True}, "float32"),
        ((2, 4, 2, 140, 33, 8), (1, 4, 1, 33), {"dropout_p": 0.3, "enable_gqa": True}, "float32"),
        ((1, 2, 2, 131, 200, 16), (131, 200), {"dropout_p": 0.3}, "float32"),
        ((4, 2, 1, 1, 19, 5), (4, 1, 1, 19), {"enable_gqa": True}, "float64"),
        ((1, 4, 4, 40, 40, 16), None, {"is_causal": True}, "bfloat16"),
    ],
)
def test_attention_and_its_gradients_agree_with_the_interpreter(sizes, bias, settings, dtype, natively, monkeypatch):
    def results():
        md.seed(0)
        batch, heads, groups, length, keys, width = sizes
        shapes = [(batch, heads, length, width), *[(batch, groups, keys, width)] * 2, *[bias] * bool(bias)]
        inputs = [md.tensor(md.rand(shape).numpy() * 4 - 2, dtype, requires_grad=True) for shape in shapes]
        out = F.scaled_dot_product_attention(*inputs, **settings)
        return [one.astype("float64").numpy() for one in (out, *md.grad((out * out).sum(), inputs))]

    found = results()
    monkeypatch.setattr(choice, "mode", "numpy")
    for one, other in zip(found, results(), strict=True):
        share = {"float64": 1e-13, "float32": 1e-5, "bfloat16": 2**-6}[dtype]
        np.testing.assert_allclose(one, other, 0, share * abs(other).max())


def test_attention_needs_no_memory_for_its_scores(host):
    q = cpu.empty((1, 8, 2048, 16), np.dtype("float32"))
    call = Attention((q, q, q), (q, cpu.empty((1, 8, 2048, 1), q.dtype)), 1.0, False, False, 0.0)
    program = programs.program_for(call, host)
    assert program.scratch == 0 and program.room < 2048 * 2048 // 4


def scratch_of(function, monkeypatch):
    """The most bytes of temporaries that any one operation of an eager function takes."""
    monkeypatch.setattr(programs, "_programs", {})
    function()
    return max(program.scratch for program in programs._programs.values())


def test_a_16_bit_recurrent_weight_is_widened_once(natively, monkeypatch):
    layer, x = nn.GRU(3, 200).astype("bfloat16"), md.tensor(whole(30, 5, 3), "bfloat16")
    assert scratch_of(lambda: layer(x), monkeypatch) < 4 * 600 * 200 * 4  # It has 30 steps.
    found = layer(x)[0].astype("float32").numpy()
    np.testing.assert_allclose(found, layer.astype("float32")(x.astype("float32"))[0].numpy(), atol=2**-6)


def test_a_factor_that_repeats_its_elements_is_not_written_out(natively, monkeypatch):
    a, b = whole(200, 50), whole(8, 200, 80)
    assert scratch_of(lambda: md.tensor(a).T @ md.tensor(b), monkeypatch) < 2 * a.nbytes
    np.testing.assert_array_equal((md.tensor(a).T @ md.tensor(b)).numpy(), a.T @ b)
    layer, x = nn.Conv1d(3, 80, 21), md.tensor(whole(1, 3, 220))
    assert scratch_of(lambda: layer(x).sum().backward(), monkeypatch) < 200 * 3 * 21 * 4


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 40, 3, padding=1, bias=False), nn.BatchNorm2d(40), nn.SiLU()),
        *(nn.Conv2d(40, 40, 3, padding=1, groups=40, bias=False), nn.BatchNorm2d(40), nn.Tanh()),
        *(nn.Conv2d(40, 24, 3, 2), nn.Tanh(), nn.AvgPool2d(3), nn.Flatten()),
        *(nn.Linear(24 * 16, 70), nn.GELU(), nn.Dropout(0.2), nn.Linear(70, 5)),
    )


def compiled_results():
    """A compiled training step's gradients, then compiled inference; and the names of their steps."""
    md.seed(0)
    model, x = network(), md.tensor(whole(6, 3, 28, 28))
    train = md.compile(lambda x: md.grad((model(x) ** 2).sum(), list(model.parameters())))
    results, report = [one.numpy() for one in train(x)], train.explain()
    infer = md.compile(model.eval())
    with md.no_grad():
        return [*results, infer(x).numpy()], report + infer.explain()


def test_epilogues_run_inside_their_products_and_agree_with_the_interpreter(each_processor):
    found, report = compiled_results()
    for fused in ("convolution forward + batch_norm_statistics", "convolution forward + normalized", "bias + gelu"):
        assert fused in report
    with mock.patch.object(choice, "mode", "numpy"):
        wanted, _ = compiled_results()
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5 * abs(other).max())


@pytest.mark.parametrize("batch", [1, 7])
def test_epilogues_of_few_rows_and_of_uncopied_windows_are_exact(batch, each_processor):
    def step(x, window, mix, last):
        y = F.conv2d(x, window, None, 1, 1, 1, 96)
        spread = F.conv2d(F.relu(F.conv2d(y, window, None, 2, 1, 1, 96) - 1), mix)
        return y.sum((0, 2, 3)), F.relu(F.linear(F.relu(spread).max((2, 3)), last)), spread.sum((0, 2, 3))

    values = [whole(batch, 96, 15, 15), whole(96, 1, 3, 3), whole(80, 96, 1, 1), whole(33, 80)]
    found = md.compile(step)(*map(md.tensor, values))
    with mock.patch.object(choice, "mode", "numpy"):
        for one, exact in zip(found, step(*map(md.tensor, values)), strict=True):
            np.testing.assert_array_equal(one.numpy(), exact.numpy())


@pytest.mark.parametrize(("m", "n", "k"), [(5, 17, 3), (203, 270, 40), (203, 270, 900), (610, 70, 400)])
def test_an_epilogue_meets_each_strip_of_a_product_once(m, n, k, each_processor):
    a, b, other = whole(k, m), whole(k, n), whole(m, n)
    held = md.tensor(other)
    step = md.compile(lambda a, b: md.cumsum(F.relu(a.T @ b) * held + held[:, :1], 0))
    found = step(md.tensor(a), md.tensor(b)).numpy()
    np.testing.assert_array_equal(found, (np.maximum(a.T @ b, 0) * other + other[:, :1]).cumsum(0))
    assert "matmul + " in step.explain()


def test_an_epilogue_sees_a_16_bit_product_rounded(natively):
    x, w = whole(37, 600) + 2, whole(600, 24) + 1
    step = md.compile(lambda x, w: md.cumsum((x @ w).astype("float32") + 0.25, 0))
    found = step(md.tensor(x, "bfloat16"), md.tensor(w, "bfloat16")).numpy()
    np.testing.assert_array_equal(found, ((x @ w).astype("bfloat16").astype(np.float32) + 0.25).cumsum(0))
    assert "matmul + " in step.explain()


def test_the_blas_can_take_the_products_of_a_native_step(host, monkeypatch):
    monkeypatch.setattr(choice, "LEAST_PLANNED", 0)
    monkeypatch.setattr(choice, "mode", "auto")
    wanted, _ = compiled_results()
    monkeypatch.setattr(choice, "mode", "blas")
    monkeypatch.setattr("minidl.backend.llvm.lowering.matmul_jobs", None)
    monkeypatch.setattr(programs, "_programs", {})
    for one, other in zip(compiled_results()[0], wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5 * abs(other).max())


def test_any_number_of_threads_gives_the_same_bits(natively, use_machine):
    def bits(threads):
        use_machine(threads=threads)
        x = md.tensor(np.random.default_rng(0).standard_normal((300, 3000), np.float32))
        eager = [x @ x.T, x.T[:500] @ x, x[:2] @ x.T, x[:1, :300] @ x, x.sum(), x.var(0), F.softmax(x, 0)]
        return [one.tobytes() for one in (*compiled_results()[0], *(one.numpy() for one in eager))]

    assert bits(1) == bits(2) == bits(7)


def test_the_calls_and_the_runtime_compile_for_arm(natively, use_machine, monkeypatch):
    arm, sources = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", ""), set()
    use_machine(**arm._asdict())
    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(programs, "load", lambda source, _: sources.add(source) or 0)
    monkeypatch.setattr(programs.Program, "run", lambda *_: None)
    monkeypatch.setattr(type(cpu.status), "raise_fault", lambda _: None)
    compiled_results()
    assert len(sources) > 20
    for source in (*sources, runtime.perform(), runtime.share(arm), runtime.lead(arm), runtime.serve(arm)):
        assert compiler.compile_source(source, arm)[18] == 183  # ELF's number for 64-bit Arm.
