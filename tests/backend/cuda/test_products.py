"""Generated Hopper products: every tiling gives what the product and then its epilogue give."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from oracle import assert_close, normal

import minidl as md
from minidl import functional as F
from minidl.backend import devices
from minidl.backend.calls import Fused, Matmul
from minidl.backend.codegen import product
from minidl.backend.core.device import launch
from minidl.backend.cuda.compiler import compile_source


def activation(y, other, scale):
    return [y, F.gelu(y)]


def statistics(y, other, scale):
    return [F.batch_norm(y + 3, None, None, training=True)]


def gradient_sums(y, other, scale):
    slope = md.where(other * scale > 0, y, 0).astype("float32")
    return [slope, slope.sum(0), (slope * other).sum(0)]


def residual(y, other, scale):
    return [other.astype("float32") + F.dropout(y, 0.25) * scale]


def turned(y, other, scale):
    return [md.modules.Flatten(0)(md.sigmoid(y).reshape(len(y), -1, 8).swapaxes(0, 1))]


# The epilogue; m, k and n; the dtype; whether the weight is transposed; and whether there is a bias.
CASES = [
    (activation, 1000, 200, 264, "bfloat16", True, True),
    (activation, 40_003, 72, 136, "float16", False, True),
    (statistics, 30_011, 16, 24, "bfloat16", True, False),
    (statistics, 777, 650, 1160, "float16", True, True),
    (gradient_sums, 20_001, 40, 144, "bfloat16", False, False),
    (gradient_sums, 9001, 256, 512, "bfloat16", False, False),
    (residual, 4099, 1024, 520, "bfloat16", False, True),
    (turned, 67, 8, 48, "bfloat16", True, False),
]
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")


@pytest.fixture(autouse=True)
def _fuse_small_products(monkeypatch, tmp_path):
    monkeypatch.setattr(product, "_LEAST_ELEMENTS", 0)
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))


def step_of(epilogue, m, k, n, dtype, transposed, biased):
    pitch = math.ceil(k / 8) * 8
    x, w = md.tensor(normal(m, pitch), dtype)[:, :k], md.tensor(normal(n, pitch) / k**0.5, dtype)[:, :k]
    w = w if transposed else md.tensor(np.ascontiguousarray(w.numpy().T), dtype).T
    bias, other, scale = md.randn((n,), dtype) if biased else None, md.randn((m, n), dtype), md.randn((n,))

    def results():
        return epilogue(F.linear(x, w, bias), other, scale)

    # An epilogue needs fixed addresses, which the results of a compiled function do not have.
    targets = [md.zeros_like(one) for one in results()]

    def step():
        for target, result in zip(targets, results()):
            target.copy_(result)

    return step, targets


def seeded(step, targets):
    md.seed(1)
    for target in targets:
        target.data.fill(np.nan)
    step()
    return [target.numpy() for target in targets]


@cases
def test_every_tiling_agrees_with_separate_kernels(gpu, case, monkeypatch):
    if gpu.context.arch != "sm_90":
        assert not re.search(r"matmul \+ (?!bias:)", explained(step_of(*case)[0]))
        return
    from minidl.backend.cuda import products

    (step, targets), choose, offered = step_of(*case), gpu.selector._choose, []

    def forced(call, tune):
        if not isinstance(call, Fused):
            return choose(call, tune)
        offered[:] = products.candidates(gpu.context, call, tune)
        return offered[rank].build()

    monkeypatch.setattr(gpu.selector, "_choose", forced)
    expected, rank = seeded(step, targets), 0
    while rank < max(len(offered), 1):
        monkeypatch.setattr(gpu.selector, "known", {})
        compiled = md.compile(step)
        for first, second, wanted in zip(seeded(compiled, targets), seeded(compiled, targets), expected, strict=True):
            assert_close(first, wanted, case[4])
            np.testing.assert_array_equal(first, second)
        rank += 1
    assert offered


def explained(step):
    (compiled := md.compile(step))()
    return compiled.explain()


@cases
def test_the_source_compiles_and_the_lowering_agrees(case, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    (step, targets), fused = step_of(case[0], min(case[1], 1000), *case[2:]), []
    monkeypatch.setattr(devices.cpu, "fuses", lambda call: product.applies(call) and not fused.append(call))
    for found, wanted in zip(seeded(md.compile(step), targets), seeded(step, targets), strict=True):
        assert_close(found, wanted, case[4])
    source = product.Product(fused[0], next(product.tilings(fused[0], 132)), 132).source
    assert compile_source(source, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("sizes", "axis"), [((515, 1024, 512), 0), ((512, 1029, 512), 1), ((512, 512, 1031), 2)])
def test_peeling_an_awkward_size_changes_nothing(device, sizes, axis, biased):
    def padded(rows, columns):
        return md.randn((1, rows, math.ceil(columns / 8) * 8), "bfloat16").data[:, :, :columns]

    m, k, n = sizes
    factors = padded(k, m).swapaxes(1, 2) if axis == 0 else padded(m, k), padded(k, n)
    call = Matmul((*factors, *[md.randn((n,), "bfloat16").data] * biased), (padded(m, n),))
    assert call.awkward_axis == axis
    call.peel()
    launch(call.device, whole := replace(call, outputs=(padded(m, n),)))
    assert_close(call.outputs[0].get(), whole.outputs[0].get(), "bfloat16")
