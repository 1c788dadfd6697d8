"""Python that reads or changes state gives the same run under `Trainer`, compiled or not."""

import types

import numpy as np
import pytest

import minidl as md
from minidl import costs, modules as nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:md.compile keeps recording")
X, Y = np.linspace(-1, 1, 48, dtype="float32").reshape(24, 2), np.ones((24, 1), "float32")
SHIFT = 0.0


@pytest.mark.parametrize("batch_size", [24, 4])
@pytest.mark.parametrize(
    "count", [lambda self: self.epoch, lambda self: self.step // (24 // self.size), lambda s: s.scheduler.last_epoch]
)
def test_a_loss_may_read_the_epoch_the_step_or_the_schedule(device, count, batch_size):
    class Warming(md.Trainer):
        size = batch_size

        def loss(self, x, y):
            return super().loss(x, y) * (1 + count(self))

    model = nn.Linear(2, 1)
    optimizer = optim.SGD(model.parameters(), lr=0)
    trainer = Warming(model, costs.MSE(), optimizer, "float32", optim.lr_scheduler.StepLR(optimizer, 1), "epoch")
    history = trainer.fit(X, Y, epochs=4, batch_size=batch_size, validation=(X, Y))
    np.testing.assert_allclose(np.divide(history["loss"], history["loss"][0]), [1, 2, 3, 4], 1e-5)
    assert history["val_loss"][3] > 3 * history["val_loss"][0] / 2


@pytest.mark.parametrize("part", ["cost", "augment", "draw", "forward", "class", "metric"])
@pytest.mark.parametrize("hook", ["on_step_end", "on_epoch_end"])
def test_a_run_follows_what_a_callback_changes(device, part, hook, monkeypatch):
    def run(compile):
        md.seed(0)
        config, generator = {"loss": {"w": 1.0}}, np.random.default_rng(0)
        monkeypatch.setitem(globals(), "SHIFT", 0.0)

        class Config:
            k = 1

        class Model(nn.Linear):
            cfg = Config

            def forward(self, x):
                if part == "forward":
                    return super().forward(x) + SHIFT
                return super().forward(x) * (self.cfg.k if part == "class" else 1)

        def change(*_):
            global SHIFT
            config["loss"]["w"] += 0.1
            SHIFT, Config.k = SHIFT + 0.1, Config.k + 0.1

        model = Model(2, 1)
        cost = (lambda a, b: ((a - b) ** 2).mean() * config["loss"]["w"]) if part == "cost" else costs.MSE()
        augment = {"augment": lambda x: x * config["loss"]["w"], "draw": lambda x: x * float(generator.uniform())}
        metrics = {"scaled": lambda a, b: a * config["loss"]["w"]} if part == "metric" else ()
        trainer = md.Trainer(model, cost, optim.SGD(model.parameters(), lr=0.01), metrics=metrics, compile=compile)
        callbacks = [types.SimpleNamespace(**{hook: change})]
        return trainer.fit(X, Y, 3, 6, (X, Y), augment.get(part), callbacks=callbacks)

    eager, compiled = run(False), run(True)
    for name, values in eager.items():
        np.testing.assert_allclose(compiled[name], values, 1e-4)


@pytest.mark.filterwarnings("error")
def test_code_that_changes_nothing_is_only_audited(capsys):
    class Model(nn.Linear):
        def forward(self, x):
            print(end=".")
            return super().forward(x)

    model = Model(2, 1)
    md.Trainer(model, costs.MSE(), optim.Adam(model.parameters())).fit(X, Y, epochs=3, batch_size=2)
    assert capsys.readouterr().out.count(".") <= 6


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_a_metrics_own_mean_leaves_out_ignored_labels(device, shape, batch_size):
    y = np.array([0, -100, 1, 1]).reshape(shape)
    scores = np.stack([np.zeros(shape, np.float32), np.ones(shape, np.float32)], 1)
    metrics = {
        "percent": lambda p, y: 100 * (p.argmax(1) == y).astype("float32").mean(),
        "masked": lambda p, y: (p.argmax(1) == y).sum() / (y != -100).sum(),
    }
    found = md.Trainer(nn.Identity(), costs.CrossEntropy(), metrics=metrics).evaluate(scores, y, batch_size)
    assert (found["percent"], found["masked"]) == pytest.approx((200 / 3, 2 / 3))


@pytest.mark.parametrize("batch_first", [False, True])
def test_packing_by_a_tensor_of_lengths_is_recorded_once(device, batch_first):
    gru, x = nn.GRU(2, 3, batch_first=batch_first, bidirectional=True), md.randn((4, 4, 2))

    def run(lengths, total_length=4):
        output, last = gru(nn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False))
        output = nn.pad_packed_sequence(output, batch_first, total_length=total_length)[0]
        return output, last, md.grad(output.sum() + last.sum(), gru.weight_hh_l0)

    compiled = md.compile(run)
    for lengths in (md.tensor([1, 4, 2, 2]), md.tensor([3, 1, 1, 2]), [2, 1, 3, 1]):
        for found, expected in zip(compiled(lengths), run(lengths), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)
    assert compiled.recordings == 2
    with pytest.raises(ValueError, match="longest length, 3. Pass total_length=4"):
        compiled(md.tensor([3, 1, 1, 2]), None)[0].numpy()
