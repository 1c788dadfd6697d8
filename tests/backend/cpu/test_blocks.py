"""The CPU's results do not depend on how its work is cut into blocks, or on how many threads share them."""

import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
import torch

import minidl as md
from minidl.backend.calls import Matmul
from minidl.backend.core.array import from_host
from minidl.backend.core.compute import Position, Table, compute, identity
from minidl.backend.core.reductions import argmax_of
from minidl.backend.core.scalar import Write
from minidl.backend.cpu import blocks, convolution, functions, products, threads
from minidl.backend.cpu.interpreter import run_kernel
from minidl.backend.devices import cpu
from minidl.functional.convolution import conv2d
from minidl.functional.dense import linear
from minidl.functional.pooling import max_pool2d
from tests.backend.codegen import cases, trials

LONG = 8 * blocks.BLOCK + 5


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_small_blocks_give_what_large_ones_do(case, monkeypatch):
    captured = trials.capture(case, 1)
    monkeypatch.setattr(blocks, "BLOCK", 200)
    monkeypatch.setattr(blocks, "_LEAST_RUN", 4)
    monkeypatch.setattr(functions, "_FEW", 0)
    for trial in captured:
        for buffer, data in trial.before.items():
            buffer.memory = data.copy()
        for work in trial.kernels:
            work.kernel.cache.clear()
            run_kernel(work)
            work.kernel.cache.clear()
        trial.check({buffer: buffer.memory for buffer in trial.before})


@pytest.mark.parametrize(("shape", "axis"), [((LONG,), 0), ((9000, 40), 0), ((3, 300_000), 1), ((90, 60, 70), (0, 2))])
def test_reductions_that_span_blocks_match_numpy(shape, axis):
    values = normal(*shape) + 1000
    assert values.size > blocks.BLOCK
    x, exact = md.tensor(values), values.astype(np.float64)
    np.testing.assert_allclose(x.sum(axis).numpy(), exact.sum(axis), 1e-7)
    np.testing.assert_allclose(x.var(axis).numpy(), exact.var(axis), 1e-6)
    np.testing.assert_allclose(x.logsumexp(axis).numpy(), np.log(np.exp(exact - 1000).sum(axis)) + 1000, 1e-7)
    np.testing.assert_array_equal(x.min(axis).numpy(), values.min(axis))
    np.testing.assert_array_equal(md.floor(x).argmax().numpy(), np.floor(values).argmax())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_choice_keeps_every_bit_of_special_values(dtype):
    a, b = np.random.default_rng(0).choice(cases.SPECIAL, (2, 5000)).astype(dtype)
    chosen = normal(5000) > 0
    for first, second in [(a, b), (a, 0.0), (0.0, b), (a, -0.0), (np.nan, b)]:
        operands = [md.tensor(one) if np.ndim(one) else one for one in (chosen, first, second)]
        assert md.where(*operands).numpy().tobytes() == np.where(chosen, first, second).tobytes()
    relu_slope = md.elementwise(lambda chosen, x: md.where(chosen, x, 0))
    assert relu_slope(md.tensor(chosen), md.tensor(a)).numpy().tobytes() == np.where(chosen, a, 0).tobytes()


def test_positions_may_count_downwards():
    downwards = Position((3,), (-(2**31),))
    assert compute(identity, downwards, device=cpu).get().tolist() == [0, -(2**31), -(2**32)]
    _, lowest = compute(argmax_of, from_host([1.0, 1.0, 0.0], cpu), Position((3,), (-1,)), axis=(0,))
    assert lowest.item() == -1


def results_of_large_kernels():
    image, kernel = (md.tensor(one, requires_grad=True) for one in (normal(80, 8, 30, 30), normal(16, 8, 3, 3)))
    pooled = max_pool2d(conv2d(image, kernel, padding=1), 3, 2)
    pooled.var().backward()
    target, places = from_host(np.zeros(7, np.float32), cpu), from_host(np.arange(LONG) % 7, cpu)
    compute(lambda x, place: Write(x, at=place), from_host(normal(LONG), cpu), places, out=[Table(target)])
    dense = linear(md.tensor(normal(9000, 8)), md.tensor(normal(64, 8)), md.tensor(normal(64)))
    deep = md.tensor(normal(20, 90_000)) @ md.tensor(normal(90_000, 30))
    results = (pooled, image.grad, kernel.grad, image.sum((0, 2)), target, dense, deep)
    return [np.asarray(one).tobytes() for one in results]


def test_any_number_of_threads_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: 1)
    alone = results_of_large_kernels()
    monkeypatch.setattr(threads, "count", lambda: 4)
    assert results_of_large_kernels() == alone


def test_threads_neither_warn_of_overflow_nor_hide_an_error(monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: 4)
    with warnings.catch_warnings(action="error"):
        assert np.isinf(md.exp(md.full((LONG,), 1000.0)).numpy()).all()
    with pytest.raises(ZeroDivisionError):
        threads.for_each(lambda number: 1 / number, range(-50, 50))


def _sum_ones():
    assert md.ones((LONG,)).sum().item() == LONG
    assert (md.ones((400, 400)) @ md.ones((400, 400))).min().item() == 400


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_without_its_parents_threads(monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: 4)
    _sum_ones()
    child = multiprocessing.get_context("fork").Process(target=_sum_ones, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_blas_has_one_thread_only_during_products():
    blas, seen = threadpoolctl.ThreadpoolController().select(user_api="blas"), set()

    def limits():
        return {library["num_threads"] for library in blas.info() if "numpy" in library["filepath"]}

    def call(_):
        threads.for_each_product(lambda _: seen.update(limits()), range(8))

    before = limits()
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(call, range(30)))
    with pytest.raises(ZeroDivisionError):
        threads.for_each_product(lambda number: 1 / number, range(-5, 5))
    assert seen == {1 for _ in before}
    assert limits() == before


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "epilogue"),
    [(5, 9, 7, 6, None), *((1, *sizes, one) for sizes in [(37, 41, 9), (5, 3, 701)] for one in ("bias", "sums"))],
)
def test_a_product_in_tiles_is_exact_on_integers(batch, m, n, k, epilogue, dtype, monkeypatch):
    monkeypatch.setattr(products, "_TILE_COST", 100)
    a, b, bias = (np.round(normal(*shape)).astype(int) for shape in [(batch, m, k), (batch, k, n), (n,)])
    inputs, wanted = [a, b], [a @ b]
    if epilogue == "bias":
        inputs, wanted = [a, b, bias], [a @ b + bias]
    elif epilogue == "sums":
        wanted.append(a[0].sum(1))
    outputs = tuple(from_host(np.full(one.shape, np.nan, dtype), cpu) for one in wanted)
    cpu.run([Matmul(tuple(from_host(one.astype(dtype), cpu) for one in inputs), outputs)])
    for found, exact in zip(outputs, wanted):
        np.testing.assert_array_equal(found.get(), exact)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("patch_elements", [1, 15_000], ids=["shares", "tiles"])
def test_a_convolution_in_several_batches_matches_pytorch(groups, patch_elements, monkeypatch):
    monkeypatch.setattr(convolution, "_PATCH_ELEMENTS", patch_elements)
    monkeypatch.setattr(convolution, "_MOST_SHARES", 4)
    monkeypatch.setattr(products, "_TILE_COST", 1000)
    values, settings = (normal(7, 16, 9, 8), normal(6, 16 // groups, 3, 2)), ((2, 1), (1, 2), (1, 2), groups)
    ours = [md.tensor(one, requires_grad=True) for one in values]
    theirs = [torch.tensor(one, requires_grad=True) for one in values]
    found, wanted = conv2d(*ours, None, *settings), torch.conv2d(*theirs, None, *settings)
    (found * found).sum().backward()
    (wanted * wanted).sum().backward()
    for mine, other in [(found, wanted), *((a.grad, b.grad) for a, b in zip(ours, theirs))]:
        np.testing.assert_allclose(mine.numpy(), other.detach().numpy(), atol=1e-5 * other.abs().max().item())
