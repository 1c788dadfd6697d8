"""Typical blocks compile to as few kernels as they should, and still give what eager mode gives."""

import copy
import re

import numpy as np
import pytest
from oracle import assert_close, normal

import minidl as md
from minidl import costs, functional as F, modules as nn, optim


def kernels(function, *arguments, dtype="float32"):
    """The lines of `explain`, once the compiled results are known to be the eager ones."""
    compiled = md.compile(function)
    md.seed(1)
    found = compiled(*arguments)
    md.seed(1)
    for actual, expected in zip(found, function(*arguments), strict=True):
        assert_close(actual, expected, dtype)
    return re.findall(r"^ *\d+  (.*)$", compiled.explain(), re.MULTILINE)


def having(word, lines):
    return [line for line in lines if word in line]


def with_gradients(layer, dtype=None):
    def function(x, weights):
        with md.autocast(dtype):
            y = layer(x)
        return [y, *md.grad(y, [x, *layer.parameters()], grad_output=weights.astype(y.dtype))]

    return function


def images(*shape):
    return md.randn(shape).permute(0, 3, 1, 2).detach()


def test_a_chain_of_maps_and_its_sum_are_one_kernel(device):
    x, y = md.randn((64, 100)), md.randn((100,))
    assert len(kernels(lambda x, y: [(md.tanh(x * y + 1) ** 2).sum(1) / 3], x, y)) == 1


def test_totals_in_one_buffer_are_updated_by_the_reduction_that_feeds_them(device):
    def add(totals, x):
        totals[0] += x.sum()
        totals[1] += x.max()

    totals, x, compiled = md.zeros((2,)), md.randn((5000,)), md.compile(add)
    for _ in range(3):
        compiled(totals, x)
    assert_close(totals, [3 * x.numpy().sum(dtype="float64"), 3 * x.numpy().max()])


def test_equal_work_is_done_once_and_unused_work_never(device):
    def function(a, b):
        a @ b.T @ b
        return [md.exp(a @ b) + a @ b]

    assert len(having("matmul", kernels(function, md.randn((8, 8)), md.randn((8, 8))))) == 1


@pytest.mark.parametrize("cost", [costs.BCE, costs.SmoothL1, costs.MSE])
def test_an_elementwise_cost_and_its_gradient_are_one_pass(device, cost):
    cost = cost()

    def function(x, y):
        loss = cost(x, y)
        return loss, md.grad(loss, x)

    assert len(kernels(function, md.randn((300, 70), requires_grad=True), md.rand((300, 70)))) == 1


@pytest.mark.parametrize("cost", [costs.CrossEntropy, costs.Focal, costs.MarginCrossEntropy])
def test_a_class_cost_and_its_gradient_visit_the_scores_in_one_kernel(device, cost):
    cost = cost()

    def function(x, y):
        loss = cost(x, y)
        return loss, md.grad(loss, x)

    lines = kernels(function, md.rand((96, 700), requires_grad=True), md.randint(0, 700, (96,)))
    assert len(having("700", lines)) == 1 and len(lines) == 3


def test_convolution_norm_relu_and_pooling_read_the_output_twice_each_way(device):
    block = nn.Sequential(nn.Conv2d(8, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
    x = images(8, 16, 16, 8)
    x.requires_grad = True
    lines = kernels(with_gradients(block), x, images(8, 8, 8, 32))
    passes = [line for line in lines if "batch_norm" in line]
    assert len(having("convolution", lines)) == 3 and len(passes) == 4
    assert len(having("max_pool", passes)) == 3 and not having("max_pool", set(lines) - set(passes))


def test_layers_need_no_transposes_between_them(device):
    layers = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3, bias=False), nn.ReLU())
    with md.no_grad():
        lines = kernels(lambda x: [layers(x).sum()], images(4, 12, 12, 8))
    kinds = [line.split()[0] for line in lines if not re.fullmatch(r"map \d+: relu", line)]  # It may be an epilogue.
    assert kinds == ["map", "convolution", "convolution", "reduce"]


def test_an_mlp_step_is_its_products_and_few_kernels_more(device):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    twin, cost = copy.deepcopy(model), costs.CrossEntropy()

    def step_for(model):
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            with md.autocast("bfloat16"):
                loss = cost(model(x), y)
            loss.backward()
            optimizer.step()

        return step

    compiled, eager = md.compile(step_for(model)), step_for(twin)
    for _ in range(3):
        batch = md.randn((32, 64)), md.randint(0, 10, (32,))
        compiled(*batch), eager(*batch)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours, theirs, "bfloat16")
    lines = re.findall(r"^ *\d+  (.*)$", compiled.explain(), re.MULTILINE)
    assert len(having("matmul", lines)) == 8 and len(having("bias + relu", lines)) == 2
    assert len(having("SGD", lines)) == 1 and len(lines) <= 14


def test_small_opening_kernels_share_a_launch(device):
    tensors = [md.randn((size,)) for size in range(3, 9)]
    assert len(kernels(lambda tensors: [md.exp(one) for one in tensors], tensors)) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_awkward_widths_are_padded_inside_the_kernels_beside_a_product(device, dtype):
    layers = nn.Sequential(nn.Linear(13, 21), nn.Tanh(), nn.Linear(21, 11), nn.Tanh())
    x = md.randn((37, 13), requires_grad=True)
    lines = kernels(with_gradients(layers, dtype), x, md.randn((37, 11)), dtype=dtype)
    assert having("pad", lines) and not [line for line in lines if re.search(r": pad( |$)(?!\+)", line)]


def test_a_large_awkward_factor_is_padded_once_for_all_its_products(device):
    weight = md.randn((515, 509)).astype("bfloat16")

    def function(x):
        return [F.linear(x, weight) @ weight]

    lines = kernels(function, md.randn((264, 509)).astype("bfloat16"), dtype="bfloat16")
    assert len(having("pad", lines)) <= 3 and len(having("matmul", lines)) == 2


def test_batched_and_transposed_factors_are_padded_too(device):
    def function(a, b):
        return [md.tanh(md.tanh(a).swapaxes(1, 2) @ md.tanh(b)[:, :, 1:])]

    a, b = (md.randn(shape).astype("float16") for shape in ((3, 9, 7), (3, 9, 6)))
    assert having("pad", kernels(function, a, b, dtype="float16"))


@pytest.mark.parametrize("value", [lambda old, x: 0.5 * old + x, lambda old, x: x], ids=["blended", "replaced"])
def test_rows_that_repeat_are_all_read_before_one_is_written(device, value, monkeypatch):
    def swap(bank, rows, x):
        old = bank[rows]
        bank[rows] = new = value(old, x)
        return old * x, new

    monkeypatch.setattr("minidl.backend.cpu.choice.mode", "native")  # The interpreter loads everything first anyway.
    start, x, rows = normal(50, 128), normal(4096, 128), np.arange(4096) % 50
    bank = md.tensor(start, "float32")
    product, new = md.compile(swap)(bank, md.tensor(rows), md.tensor(x, "float32"))
    assert_close(product, start[rows] * x)
    assert_close(new, value(start[rows], x))
    assert_close(bank[rows[-50:]], value(start[rows], x)[-50:])


def test_a_recomputed_value_still_equals_its_maximum(device):
    def gradient(x, shift, scale):
        top = (x + shift * scale).max(1)
        return md.grad(((top - top.mean()) ** 2).sum(), [x])[0]

    x, compiled = md.randn((512, 1000), requires_grad=True), md.compile(gradient)
    arguments = x, md.randn((512, 1)), md.tensor(0.7)
    found = compiled(*arguments)
    assert_close(found.sum(1), gradient(*arguments).sum(1))
    # CUDA would fuse a plain product into the sum in only one of the two kernels.
    kernels = [work.kernel for step in compiled._cache[0].program.built.plan.dispatches for work in step]
    assert sum(any(node.op == "rounded_multiply" for node in one.nodes) for one in kernels if len(one.shape) == 2) == 2


def test_a_lookup_beside_an_empty_sum_keeps_its_values(device):
    add = md.compile(lambda empty, table, rows: empty.sum(0) + table[rows])
    assert_close(add(md.zeros((0, 3)), md.tensor([10.0, 20.0, 30.0]), md.tensor([2, 0, 1])), [30, 10, 20])


def test_many_embedding_tables_share_their_launches(device):
    def count(fields):
        tables = [nn.Embedding(50 + field, 8) for field in range(fields)]

        def function(ids):
            joined = md.concatenate([table(ids[:, field]) for field, table in enumerate(tables)], 1)
            return md.grad(md.tanh(joined @ joined.T).sum(), [table.weight for table in tables])

        ids = md.randint(0, 50, (300, fields))
        lines = kernels(function, md.where(ids > 25, 7, ids))
        assert len(having("argsort", lines)) == len(having("scan", lines)) == 1
        return len(lines)

    assert count(12) == count(5)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_weight_that_a_loop_shares_gets_its_gradient_from_one_product(device, dtype):
    layer = nn.Linear(16, 16)

    def function(inputs):
        with md.autocast(dtype):
            h = inputs[:, 0]
            for time in range(1, 9):
                h = md.tanh(layer(h) + inputs[:, time])
        return md.grad(h.sum(), [inputs, *layer.parameters()])

    lines = kernels(function, md.randn((4, 9, 16), requires_grad=True), dtype=dtype or "float32")
    assert len(having("matmul", lines)) == 8 + 8 + 1
    assert len(having("accumulate", lines)) <= 2


@pytest.mark.parametrize(("rows", "classes"), [(256, 4001), (40, 2**17)])
def test_the_gradient_of_the_scores_takes_their_memory(rows, classes, device):
    layer, labels = nn.Linear(8, classes, bias=False), md.randint(0, classes, (rows,))

    def function(x):
        loss = costs.CrossEntropy()(layer(x), labels)
        return loss, md.grad(loss, layer.weight)

    kernels(function, x := md.randn((rows, 8)))
    (compiled := md.compile(function))(x)
    planned, unshared = map(float, re.findall(r"([\d.]+) MiB", compiled.explain()))
    assert (unshared - planned) * 2**20 > 0.99 * rows * classes * 4


@pytest.mark.parametrize("term", [lambda x: x.T @ x, lambda x: x.sum(0)], ids=["product", "sum"])
def test_terms_that_are_added_to_lasting_state_one_by_one_stay_apart(device, term):
    def step(xs):
        nonlocal state
        seen = []
        for x in xs:
            state += term(x)
            seen.append(state * 2)
            state *= 0.5
        return md.stack(seen)

    xs, results = [md.arange(n, n + 12.0).reshape(3, 4) for n in range(4)], []
    for run in (step, md.compile(step)):
        state = md.zeros(term(xs[0]).shape)
        results.append((run(xs).tolist(), state.tolist()))
    assert results[0] == results[1]
