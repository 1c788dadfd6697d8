"""State belongs to its step and its thread, and stays right at the ends of its dtype's range."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import costs, functional as F, models, modules as nn, optim


def step_of(model, mishap, compiles=False):
    """A step that fails if its argument is true, and returns once the failure is over."""
    optimizer, scaler = optim.SGD(model.parameters(), lr=0.1), optim.LossScaler(1.0, enabled=mishap == "overflow")

    def step(labels, factor):
        optimizer.zero_grad()
        scaler.scale(costs.CrossEntropy()(model(md.tensor([[1.0], [9.0]])), labels) * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    step = md.compile(step) if compiles else step

    def run(fails=True):
        if fails and mishap == "label":
            with pytest.raises(ValueError, match="label 7"):
                step(md.tensor([0, 7]), 1.0)
                md.synchronize()
        else:
            step(md.tensor([0, 1]), np.inf if fails else 1.0)

    return run


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("mishap", ["label", "overflow"])
@pytest.mark.parametrize("passes", ["no_grad", "taped", "backward", "compiled"])
@pytest.mark.parametrize("own", [False, True])
def test_a_failed_step_undoes_its_own_writes_and_no_others(device, compiles, mishap, passes, own):
    model, other = (nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2)) for _ in range(2))
    forward = {"no_grad": md.no_grad()(model), "compiled": md.compile(model)}.get(passes, model)
    for _ in range(50):
        held = forward(md.tensor([[4.0], [6.0]]))
        if passes == "backward":
            held.sum().backward()
    step = step_of(model if own else other, mishap, compiles)
    step()
    with pytest.raises(IndexError):
        nn.Embedding(1, 1)(md.tensor([1])).numpy()
    assert (model[0].running_mean.item(), model[0].num_batches_tracked.item()) == (pytest.approx(4.974, abs=1e-3), 50)
    assert (other[0].running_mean.item(), other[0].num_batches_tracked.item()) == (0, 0)
    for fails in (False, True, False, True):
        step(fails)
    assert (model if own else other)[0].num_batches_tracked.item() == 50 * own + 2


def test_an_overflow_leaves_the_statistics_of_a_detached_network(device):
    maker, judge = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    optimizer, scaler, x = optim.SGD(judge.parameters()), optim.LossScaler(), md.tensor([[4.0], [6.0]])
    for _ in range(2):
        scaler.scale((judge(x) * judge(maker(x).detach())).sum() * np.inf).backward()
    scaler.step(optimizer)
    assert (maker.num_batches_tracked.item(), judge.num_batches_tracked.item(), judge.running_mean.item()) == (2, 0, 0)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_trainers_overflow_also_undoes_layers_that_get_no_gradient(device, compiles):
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False), nn.Linear(1, 2))
    trainer = md.Trainer(model, costs.CrossEntropy(), optim.SGD(model.parameters()), "float16", compile=compiles)
    trainer.scaler = optim.LossScaler(2.0**40)
    trainer.fit([[4.0], [6.0]], [0, 1], epochs=3)
    assert (model[0].running_mean.item(), model[0].num_batches_tracked.item()) == (0, 0)


def test_threads_may_share_a_trainer_to_predict_and_evaluate(device):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3))
    trainers = [md.Trainer(model, costs.CrossEntropy(), compile=compiles) for compiles in (True, False)]
    numbers = np.random.default_rng(0)
    sets = [(numbers.normal(size=(20, 4)), numbers.integers(3, size=20)) for _ in range(24)]

    def serve(number):
        trainer, (x, y) = trainers[number % 3 == 0], sets[number]
        return trainer.predict(x, 4).tolist(), trainer.evaluate(x, y, 4)

    expected, interval = [*map(serve, range(24))], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert [*threads.map(serve, range(24))] == expected
    finally:
        sys.setswitchinterval(interval)
    assert model[0].num_batches_tracked.item() == 0 and all(one.training for one in model.modules())


def test_a_thread_may_predict_while_another_fits(device):
    x, y = np.random.default_rng(0).normal(size=(64, 4)), np.arange(64) % 3
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    trainer = md.Trainer(model, costs.CrossEntropy(), optim.SGD(model.parameters()))
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(trainer.fit, x, y, epochs=4, batch_size=4)
        for _ in range(20):
            trainer.predict(x, 8)
        run.result()
    assert model[0].num_batches_tracked.item() == 64 and model.training


def test_an_average_keeps_infinite_buffers(device):
    model = nn.Identity()
    model.register_buffer("mask", md.tensor([0, -np.inf, np.inf]))
    average = optim.EMA(model)
    average.update()
    assert average.averages["mask"].tolist() == [0, -np.inf, np.inf]


@pytest.mark.parametrize(("dtype", "values"), [("float16", [-400, 400]), ("bfloat16", [99, 101])])
@pytest.mark.parametrize("converted", [False, True])
def test_running_statistics_stay_in_32_bits(device, dtype, values, converted):
    layer = nn.BatchNorm1d(1).astype(dtype) if converted else nn.BatchNorm1d(1, dtype=dtype)
    x = md.tensor(values, dtype).reshape(2, 1)
    for _ in range(200):
        layer(x)
    y = layer.eval()(x)
    assert y.dtype == x.dtype
    assert y.reshape(2).tolist() == pytest.approx([-0.7071, 0.7071], abs=4e-3)


@pytest.mark.parametrize(
    ("value", "expression", "expected"),
    [
        (12.8, lambda h: (h**2).sum(), 512 * 12.8**2),
        (12.8, lambda h: (h * h).sum(1) ** 0.5, 512**0.5 * 12.8),
        (300, lambda h: md.sqrt((h**2).mean()), 300),
        (300, lambda h: md.sqrt((h * h).sum()), 512**0.5 * 300),
        (300, lambda h: md.cumsum(h, 1)[0, -1], 512 * 300),
        (300, lambda h: h[0, :2].prod(), 90_000),
        (300, lambda h: md.concatenate([h, -h]).var(), 90_000),
        (12.0, lambda h: md.log(md.exp(h).sum()), 12 + np.log(512)),
        (4000, lambda h: md.norm(h), 512**0.5 * 4000),
        (300, lambda h: F.normalize(h).sum(), 512**0.5),
    ],
)
@pytest.mark.parametrize("compiles", [False, True])
def test_sums_under_float16_autocast_do_not_overflow_on_the_way(device, value, expression, expected, compiles):
    function = md.autocast("float16")(lambda weight: expression(md.ones((1, 1)) @ weight))
    found = (md.compile(function) if compiles else function)(md.full((1, 512), float(value)))
    assert found.item() == pytest.approx(expected, rel=2e-3)


def test_a_resnets_children_give_its_features(device):
    model, x = models.resnet18().eval(), md.randn((1, 3, 32, 32))
    trunk = nn.Sequential(*list(model.children())[:-1])
    np.testing.assert_array_equal(trunk(x).reshape(1, -1).numpy(), model.features(x).numpy())


@pytest.mark.parametrize("compiles", [False, True])
def test_a_float16_overflow_in_ones_own_loop_also_undoes_layers_that_get_no_gradient(device, compiles):
    trunk, other, head = nn.BatchNorm1d(1, affine=False), nn.BatchNorm1d(1, affine=False), nn.Linear(1, 1)
    optimizer, scaler = optim.SGD(head.parameters()), optim.LossScaler(1.0)

    def step(x):
        optimizer.zero_grad()
        with md.autocast("float16"):
            other(md.tensor([[4.0], [6.0]]))
            loss = head(F.relu(trunk(x))).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step = md.compile(step) if compiles else step
    for last in (6.0, np.inf, 6.0, np.inf):
        step(md.tensor([[4.0], [last]]))
    assert (scaler.skipped_steps, trunk.num_batches_tracked.item(), other.num_batches_tracked.item()) == (2, 2, 4)
    assert trunk.running_mean.item() == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e25), ("float32", 5e37), ("bfloat16", 2.0**90), ("float64", 1e200)]
)
def test_norms_do_not_overflow_on_the_way(device, dtype, size):
    x = nn.Parameter(md.tensor([[3 * size, -4 * size], [3, 4], [0, 0]], dtype))
    close = {"rel": 1e-2 if dtype == "bfloat16" else 1e-5}
    assert md.norm(x, axis=1).tolist() == pytest.approx([5 * size, 5, 0], **close)
    assert md.norm(x, 3).item() == pytest.approx(91 ** (1 / 3) * size, **close)
    assert md.cdist(x, x)[2].tolist() == pytest.approx([5 * size, 5, 0], **close)
    assert md.cosine_similarity(x, x).tolist() == pytest.approx([1, 1, 0], **close)
    for unit in (F.normalize(x), md.grad(md.norm(x, axis=1).sum(), x)):
        assert unit.flatten().tolist() == pytest.approx([0.6, -0.8, 0.6, 0.8, 0, 0], **close)
    if dtype == "float32":
        x.grad = x.detach().clone()
        assert optim.clip_grad_norm([x], 5e9).item() == pytest.approx(5 * size)
        assert x.grad[0].tolist() == pytest.approx([3e9, -4e9], **close)
        assert md.norm(md.zeros(0), 3).item() == 0


def test_threads_may_run_models_that_share_a_trunk(device):
    trunk, x = nn.BatchNorm1d(1), np.array([[4.0], [6.0]], np.float32)
    trainers = [md.Trainer(nn.Sequential(trunk, nn.Linear(1, 2)), compile=False) for _ in range(2)]
    expected, interval = [one.predict(x) for one in trainers], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda one: one.predict(x), trainers * 100))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(found, expected * 100)
    assert trunk.training and trunk.num_batches_tracked.item() == 0
