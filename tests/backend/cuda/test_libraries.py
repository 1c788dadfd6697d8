"""Matrix products and convolutions, run at once and in a plan, against float64 on the CPU."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from minidl.backend.calls import Convolution, Fused, Matmul
from minidl.backend.core import dtypes, layout
from minidl.backend.core.compute import describe
from minidl.backend.core.device import Plan, launch
from minidl.backend.core.operators import relu
from minidl.backend.cuda import to_gpu
from minidl.compiler.rewriting import specialised

FLOATS = ["float16", "bfloat16", "float32", "float64"]
# Relative to the largest result: one rounding for the 16-bit types, a few for the others.
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 3e-6, "float64": 1e-14}


@pytest.fixture(params=["eager", "planned"])
def run(request, gpu):
    def planned(call):
        prepared, sizes = gpu.prepare([[call]], [])
        gpu.load(Plan([[call]], [[]], [gpu.allocate(size) for size in sizes], [], []), prepared).run([], [])

    return planned if request.param == "planned" else lambda call: launch(gpu, call)


def operand(shape, dtype, strides=None, offset=0):
    """A random array on the GPU with any layout, and its values in float64."""
    strides = strides or layout.dense_strides(shape)
    size = offset + layout.extent(shape, strides)[1]
    flat = np.random.default_rng([size, *shape]).normal(size=size).astype(dtypes.ALL[dtype])
    values = np.lib.stride_tricks.as_strided(flat.astype(float)[offset:], shape, [8 * step for step in strides])
    return to_gpu(flat).restride(shape, strides, offset), values.copy()


def matrix(shape, dtype, transposed=False, gap=0, offset=0):
    batch, rows, columns = shape
    strides = (1, rows + gap) if transposed else (columns + gap, 1)
    return operand(shape, dtype, ((rows + gap) * (columns + gap), *strides), offset)


def check(array, expected, size=1):
    """`size` is that of a typical partial sum, for results too few to show it."""
    tolerance = TOLERANCE[array.dtype.name] * max(np.abs(expected).max(), size)
    np.testing.assert_allclose(array.get().astype(float), expected, rtol=0, atol=tolerance)


def candidates(gpu, call, tune):
    from minidl.backend.cuda import operations, tuning

    with gpu.context:
        return [found for offer in operations.offers(gpu.context, call, tune) for found in tuning.usable(offer)]


def library_takes(gpu, call):
    return bool(candidates(gpu, call, tune=False))


def rectified(product):
    """The product followed by a ReLU, whose result is the last output."""
    (c,), y = product.outputs, matrix(product.outputs[0].shape, product.outputs[0].dtype.name)[0]
    call = Fused.of(product, specialised(describe(relu, (c,), out=[y])[1]), row_axes=0, keeps_result=False)
    assert call.only_rectifies
    return replace(call, outputs=(c, y))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("sizes", "gap", "offset"),
    [((1, 32, 64, 16), 0, 0), ((3, 5, 7, 9), 0, 0), ((2, 16, 8, 24), 1, 1), ((1, 1, 9, 1), 0, 0), ((2, 4, 1, 3), 3, 0)],
)
def test_products_of_every_layout(run, dtype, sizes, gap, offset):
    batch, m, k, n = sizes
    for a_transposed, b_transposed in np.ndindex(2, 2):
        a, a_values = matrix((batch, m, k), dtype, a_transposed, gap, offset)
        b, b_values = matrix((batch, k, n), dtype, b_transposed, gap, offset)
        c, _ = matrix((batch, m, n), dtype, False, gap, offset)
        run(Matmul((a, b), (c,)))
        check(c, a_values @ b_values)


@pytest.mark.parametrize("batch", [3, 70_000])
def test_one_factor_serves_a_whole_batch(run, batch):
    (a, a_values), (b, b_values) = operand((batch, 2, 3), "float32"), operand((batch, 3, 4), "float32", (0, 4, 1))
    c, _ = operand((batch, 2, 4), "float32")
    run(Matmul((a, b), (c,)))
    check(c, a_values @ b_values)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("biased", "relu"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(("m", "n", "offset"), [(32, 16, 0), (7, 10, 0), (1, 1, 0), (1, 16, 0), (16, 1, 0), (8, 16, 1)])
def test_bias_and_relu(run, dtype, biased, relu, m, n, offset):
    (a, a_values), (b, b_values) = matrix((1, m, 24), dtype), matrix((1, 24, n), dtype, transposed=True)
    (bias, bias_values), (c, _) = operand((n,), dtype, offset=offset), matrix((1, m, n), dtype)
    product = Matmul((a, b, bias) if biased else (a, b), (c,))
    run(call := rectified(product) if relu else product)
    expected = a_values @ b_values + bias_values * biased
    check(call.outputs[-1], np.maximum(expected, 0) if relu else expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(16, 256, 32), (10, 37, 5), (8, 1, 8), (8, 16, 1), (1, 16, 8)])
def test_the_sums_of_a_factor(run, dtype, transposed, m, k, n):
    (a, a_values), (b, b_values) = matrix((1, m, k), dtype, transposed), matrix((1, k, n), dtype)
    (c, _), (sums, _) = matrix((1, m, n), dtype), operand((m,), dtype)
    run(Matmul((a, b), (c, sums)))
    check(c, a_values @ b_values)
    check(sums, a_values[0].sum(1))


@pytest.mark.parametrize(("m", "n"), [(8, 1), (1, 8)])
def test_the_library_is_not_trusted_with_the_sums_beside_a_vector(gpu, m, n):
    (a, _), (b, _) = matrix((1, m, 16), "float16", transposed=True), matrix((1, 16, n), "float16")
    (c, _), (sums, _) = matrix((1, m, n), "float16"), operand((m,), "float16")
    assert not library_takes(gpu, Matmul((a, b), (c, sums)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_long_16_bit_products_add_in_float32(run, dtype):
    # Partial sums reach 2**18 and cancel: float16 would overflow, and bfloat16 lose the one term that is left.
    terms = np.repeat([8.0, -8.0], 2**15)
    terms[0] = 9
    a, b = to_gpu(np.broadcast_to(terms, (1, 8, 2**16)), dtype), to_gpu(np.ones((1, 2**16, 8)), dtype)
    for result in (dtype, "float32"):
        c, _ = matrix((1, 8, 8), result)
        run(Matmul((a, b), (c,)))
        np.testing.assert_array_equal(c.get().astype(float), 1)


def test_tf32_is_used_only_when_asked_for(run, gpu):
    (a, a_values), (b, b_values), (c, _) = (matrix((1, 512, 512), "float32") for _ in range(3))
    run(Matmul((a, b), (c,)))
    check(c, a_values @ b_values)
    run(Matmul((a, b), (c,), tf32=True))
    error = np.abs(c.get() - a_values @ b_values).max()
    assert error < 0.1
    assert error > 1e-3 or gpu.context.arch == "sm_75"


# Input, weight, stride, padding, dilation and groups.
CONVOLUTIONS = {
    "plain": ((4, 16, 12, 12), (32, 16, 3, 3), (1, 1), (1, 1), (1, 1), 1),
    "wide": ((4, 64, 12, 12), (64, 64, 3, 3), (1, 1), (1, 1), (1, 1), 1),
    "five taps": ((4, 32, 12, 12), (32, 32, 5, 5), (1, 1), (2, 2), (1, 1), 1),
    "one tap": ((4, 64, 12, 12), (32, 64, 1, 1), (2, 2), (0, 0), (1, 1), 1),
    "one channel": ((3, 1, 9, 8), (5, 1, 3, 2), (2, 3), (0, 2), (1, 1), 1),
    "grouped 1d": ((2, 6, 17), (4, 3, 3), (2,), (1,), (2,), 2),
    "depthwise": ((2, 8, 7, 7), (8, 1, 3, 3), (1, 1), (1, 1), (1, 1), 8),
    "3d": ((2, 3, 5, 6, 4), (4, 3, 2, 3, 1), (1, 2, 1), (1, 0, 0), (2, 1, 1), 1),
}


def convolutions(case, dtype, offset=0):
    """The three calls of a convolution, each with its expected result."""
    x_shape, w_shape, *settings = CONVOLUTIONS[case]

    def image(shape):
        array, values = operand(tuple(shape), dtype, layout.channels_last(tuple(shape)), offset)
        return array, torch.tensor(values, requires_grad=True)

    (x, x_values), (w, w_values) = image(x_shape), image(w_shape)
    y = getattr(torch, f"conv{len(x_shape) - 2}d")(x_values, w_values, None, *settings)
    dy, dy_values = image(y.shape)
    dx, dw = torch.autograd.grad(y, (x_values, w_values), dy_values)
    for role, inputs, expected in [("forward", (x, w), y), ("input", (dy, w), dx), ("weight", (dy, x), dw)]:
        yield Convolution(inputs, (image(expected.shape)[0],), role, *settings), expected.detach().numpy()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions_and_their_gradients(run, case, dtype):
    for call, expected in convolutions(case, dtype):
        run(call)
        check(call.outputs[0], expected)
        first = call.outputs[0].get()
        run(call)
        np.testing.assert_array_equal(call.outputs[0].get(), first)


def test_unaligned_convolutions(run):
    for call, expected in convolutions("plain", "float32", offset=1):
        run(call)
        check(call.outputs[0], expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_usual_calls_are_not_lowered(gpu, dtype):
    a, b, c = (matrix((1, 64, 64), dtype, transposed)[0] for transposed in (True, False, False))
    vector, _ = operand((64,), dtype)
    calls = [rectified(Matmul((b, a, vector), (c,))), Matmul((a, b), (c, vector))]
    calls += [call for case in ("plain", "one channel") for call, _ in convolutions(case, dtype)]
    assert [library_takes(gpu, call) for call in calls] == [True] * len(calls)


def with_each_algorithm(gpu, call):
    """Run `call` with each algorithm that tuning could pick, on outputs that start as NaN. Which one wins varies."""
    from minidl.backend.cuda import tuning

    operands = [(view, place >= len(call.inputs)) for place, view in enumerate(call.operands)]
    problem = tuning.Problem(None, operands, terms=getattr(call, "terms", None))
    for candidate, operation in candidates(gpu, call, tune=True):
        with gpu.context:
            if not candidate.trusted:
                bench = tuning._Bench(gpu.context, gpu.pool, problem, gpu.selector._lowering(call, tune=False))
                if not bench.is_right(operation):
                    continue
            for output in call.outputs:
                output.fill(np.nan)
            scratch = gpu.allocate(operation.scratch)
            operation.run([view.address for view in call.operands], scratch.address, gpu.context.stream)
        yield


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("epilogue", ["none", "bias", "bias and relu", "sums"])
def test_every_product_that_tuning_could_pick_is_right(gpu, dtype, epilogue):
    tried = 0
    for m, k, n, flipped in itertools.product((1, 2, 10, 136), (1, 24, 1024), (1, 2, 8, 72), (False, True)):
        a, a_values = matrix((1, m, k), dtype, transposed=epilogue == "sums")
        (b, b_values), (c, _) = matrix((1, k, n), dtype, flipped), matrix((1, m, n), dtype)
        vector, values = operand((m if epilogue == "sums" else n,), dtype)
        product = a_values @ b_values
        if epilogue == "sums":
            call, expected = Matmul((a, b), (c, vector)), [product, a_values[0].sum(1)]
        elif epilogue == "none":
            call, expected = Matmul((a, b), (c,)), [product]
        else:
            call, expected = Matmul((a, b, vector), (c,)), [product + values]
        if "relu" in epilogue:
            call = rectified(call)
            expected = [np.maximum(product + values, 0)]
        for _ in with_each_algorithm(gpu, call):
            tried += 1
            for output, wanted in zip(call.outputs[-len(expected) :], expected, strict=True):
                check(output, wanted, size=k**0.5)
    assert tried


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_every_convolution_that_tuning_could_pick_is_right(gpu, case, dtype):
    tried = 0
    for call, expected in convolutions(case, dtype):
        for _ in with_each_algorithm(gpu, call):
            tried += 1
            check(call.outputs[0], expected)
    assert tried


def test_a_tuning_choice_is_kept_on_disk(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    call, _ = next(convolutions("plain", "bfloat16"))
    tunings = []
    for _ in range(2):
        gpu.selector.known.clear()
        before = gpu.selector.tuner.count
        gpu.prepare([[call]], [])
        tunings.append(gpu.selector.tuner.count - before)
    assert tunings == [1, 0]


def test_a_fast_candidate_with_a_wrong_result_is_passed_over(gpu, tmp_path, monkeypatch):
    from minidl.backend.cuda.operations import Candidate, Operation
    from minidl.backend.cuda.tuning import Problem

    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    call, _ = next(convolutions("plain", "float32"))
    problem = Problem("idle", [(view, view is call.outputs[0]) for view in call.operands])
    idle = Candidate("idle", lambda: Operation(0, lambda *_: None), trusted=False)
    with gpu.context:
        right = gpu.selector.for_call(call, tune=False)
        offers = [lambda: iter([idle, Candidate("right", lambda: right, trusted=False)])]
        for tune in (False, True):
            assert gpu.selector.tuner.choose(problem, offers, tune, lambda: right) is right


def test_a_convolution_that_no_engine_takes_warns(gpu):
    call, expected = next(convolutions("five taps", "float64", offset=1))
    with pytest.warns(UserWarning, match="much slower kernel"):
        launch(gpu, call)
    check(call.outputs[0], expected)
