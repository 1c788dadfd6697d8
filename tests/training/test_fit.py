"""What `fit`, `evaluate` and `predict` compute, against PyTorch and NumPy."""

import gc
import io
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from jobs import At, assert_same_weights, blobs, mlp, trainer_of, weights

import minidl as md
from minidl import costs, data, functional as F, modules as nn, optim, training


def in_torch(model):
    other = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    other.load_state_dict({name: torch.tensor(values) for name, values in weights(model).items()})
    return other


def batches(x, y, size):
    return [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]


@pytest.mark.parametrize("compiled", [True, False])
def test_fit_equals_a_pytorch_loop_with_clipping_and_a_schedule(device, compiled):
    (x, y), model = blobs(), mlp()
    other, optimizer = in_torch(model), optim.Adam(model.parameters(), lr=0.05)
    schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    trainer = md.Trainer(
        model, costs.CrossEntropy(), optimizer, "float32", schedule, "step", ["accuracy"], 0.5, compile=compiled
    )
    history = trainer.fit(batches(x, y, 16), epochs=2)

    theirs = torch.optim.Adam(other.parameters(), lr=0.05)
    their_schedule = torch.optim.lr_scheduler.StepLR(theirs, 2, 0.5)
    for epoch in range(2):
        total = right = 0
        for batch in batches(torch.tensor(x), torch.tensor(y), 16):
            theirs.zero_grad()
            loss = torch.nn.functional.cross_entropy(scores := other(batch[0]), batch[1])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(other.parameters(), 0.5)
            theirs.step()
            their_schedule.step()
            total, right = total + loss.item() * len(scores), right + (scores.argmax(1) == batch[1]).sum().item()
        assert history["loss"][epoch] == pytest.approx(total / 50, rel=1e-5)
        assert history["accuracy"][epoch] == right / 50
    assert_same_weights(model, other, 1e-5)
    assert (trainer.epoch, trainer.step) == (2, 8)


@pytest.mark.parametrize("reduction", ["mean", "sum", "batchmean"])
def test_averages_are_those_of_one_whole_batch_with_class_weights_and_ignored_labels(device, reduction):
    (x, y), weight = blobs(), [1.0, 5.0, 0.2]
    y[:20] = -100
    trainer = trainer_of(cost=costs.CrossEntropy(weight, reduction=reduction), lr=0, metrics=["accuracy", "top2"])
    scores = in_torch(trainer.model)(torch.tensor(x)).detach()
    total = torch.nn.functional.cross_entropy(scores, torch.tensor(y), torch.tensor(weight), reduction="sum").item()
    ranked = scores.argsort(1, descending=True).numpy()[20:] == y[20:, None]
    expected = {
        "loss": total / {"mean": np.take(weight, y[20:]).sum(), "sum": 1, "batchmean": 50}[reduction],
        "accuracy": ranked[:, 0].mean(),
        "top2": ranked[:, :2].sum(1).mean(),
    }
    history = trainer.fit(x, y, batch_size=16, validation=(x, y))
    assert {name: history[name][0] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert {name: history[f"val_{name}"][0] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate(x, y, batch_size=7) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(trainer.predict(x), scores, atol=1e-5)


@pytest.mark.parametrize("case", ["ignored", "sum", "penalty", "float16"])
def test_accumulated_batches_equal_one_large_batch(device, case):
    x, y = blobs()
    y[:22] = -100 if case == "ignored" else y[:22]
    found = []
    for batch_size, accumulate in ((30, 1), (10, 3)):
        model = mlp(*[nn.Penalty("l2", 0.5)] * (case == "penalty"))
        cost = costs.CrossEntropy(reduction="sum" if case == "sum" else "mean")
        trainer = trainer_of(
            model, cost, 0.02, accumulate=accumulate, precision=case if case == "float16" else "float32"
        )
        trainer.scaler = optim.LossScaler(256, enabled=case == "float16")
        trainer.fit(x[:46], y[:46], epochs=2, batch_size=batch_size)
        found.append(weights(model))
        assert trainer.step == 4
    assert_same_weights(*found, 1e-4 if case == "float16" else 1e-6)
    assert not np.allclose(found[0]["1.weight"], weights(mlp())["1.weight"], atol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_convolutional_network_learns_the_digits_from_uint8(device, precision):
    x, y, x_test, y_test = data.digits()
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    trainer = md.Trainer(model, costs.CrossEntropy(), optim.Adam(model.parameters(), lr=0.01), precision)
    trainer.fit(x[:, None], y, epochs=3, batch_size=64, augment=data.Augment(1 / 16))
    scores = trainer.predict(x_test[:, None])
    assert scores.dtype == np.float32
    assert trainer.evaluate(x_test[:, None], y_test)["accuracy"] == (scores.argmax(1) == y_test).mean() > 0.9


def test_a_float16_overflow_is_skipped_and_does_not_stop_the_run(device):
    trainer = trainer_of(precision="float16")
    trainer.scaler = optim.LossScaler(2.0**24)
    history = trainer.fit(*blobs(), epochs=4, batch_size=10)
    assert 0 < trainer.scaler.skipped_steps < 15
    assert history["loss"][-1] < history["loss"][0] / 2


@pytest.mark.parametrize("as_batches", [False, True])
def test_a_leftover_of_one_joins_the_batch_before_it(device, as_batches):
    x, y = blobs(33)
    trainer = trainer_of(mlp(nn.BatchNorm1d(8)))
    trainer.fit(*([batches(x, y, 16)] if as_batches else (x, y)), batch_size=16)
    assert trainer.step == 2 == data.count_batches(33, 16)


def test_what_users_have_gives_the_same_weights(device):
    x, y = blobs(20)
    x = np.abs(x * 10).astype("uint8")
    forms = [
        (x.astype("float32"), y),
        (x, y.astype("uint8")),
        (np.asfortranarray(x.astype(">f8")), y.astype("float64")[:, None]),
        (x.tolist(), y.tolist()),
        (pd.DataFrame(x).astype({0: "float64", 1: "Int64"}), pd.Series(y, index=range(20, 0, -1))),
        (pd.Series(list(x)), pd.Series(y, dtype="category")),
        (md.tensor(x), md.tensor(y)),
        (torch.tensor(x), torch.tensor(y)),
    ]
    found = []
    for form in forms:
        trainer = trainer_of(lr=0.01)
        trainer.fit(*form, batch_size=10)
        found.append(weights(trainer.model))
        assert_same_weights(found[0], found[-1], 1e-6)


def test_tuples_of_inputs_targets_and_outputs(device):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.dense = nn.Embedding(3, 2), nn.Linear(6, 2)

        def forward(self, tokens, features):
            return self.table(tokens), self.dense(features)

    def cost(outputs, first, second):
        return ((outputs[0] - first) ** 2).mean() + ((outputs[1] - second) ** 2).mean()

    (x, y), model = blobs(), Both()
    targets = (np.stack([y, -y], axis=1) * 1.0, x[:, :2])
    trainer = md.Trainer(model, cost, optim.Adam(model.parameters(), lr=0.1))
    trainer.fit((y, x), targets, epochs=40, batch_size=25)
    for output, target in zip(trainer.predict((y, x)), targets, strict=True):
        np.testing.assert_allclose(output, target, atol=0.3)


def test_an_overridden_loss_follows_its_attributes_and_still_has_metrics(device):
    class Scaled(md.Trainer):
        factor = 2.0

        def loss(self, x, y):
            return self.factor * self.cost(self.model(x), y)

    x, y = blobs()
    plain, scaled = trainer_of(lr=0).evaluate(x, y), trainer_of(lr=0, kind=Scaled, metrics=["accuracy"])
    for factor in (2.0, 3.0):
        scaled.factor = factor
        history = scaled.fit(x, y, batch_size=16)
        assert history["loss"] == [pytest.approx(factor * plain["loss"])]
        assert history["accuracy"] == [plain["accuracy"]]


def test_an_overridden_loss_needs_no_cost_and_no_targets(device):
    class Reconstructing(md.Trainer):
        def loss(self, x, y):
            return ((self.model(x) - x) ** 2).mean()

    model, (x, _) = nn.Linear(6, 6), blobs()
    Reconstructing(model, None, optim.Adam(model.parameters(), lr=0.1)).fit(x, epochs=60, batch_size=25)
    np.testing.assert_allclose(model.weight.numpy(), np.eye(6), atol=0.1)


def test_users_metrics_on_the_device_and_on_the_host(device):
    class Largest:
        def reset(self):
            self.value = -np.inf

        def update(self, prediction, target):
            self.value = max(self.value, np.abs(prediction.numpy() - target.numpy()).max())

        def compute(self):
            return self.value

    class RootMeanSquare(training.Mean):
        def terms(self, prediction, target):
            return ((prediction - target) ** 2).mean()

        def compute(self):
            return super().compute() ** 0.5

    def absolute(prediction, target):
        return abs(prediction - target)

    x, _ = blobs()
    trainer = trainer_of(cost=costs.MSE(), lr=0, metrics=[Largest(), RootMeanSquare(), absolute])
    errors = np.abs(trainer.predict(x) - x[:, :3])
    squares = (errors**2).mean()
    expected = {"loss": squares, "largest": errors.max(), "root_mean_square": squares**0.5, "absolute": errors.mean()}
    history = trainer.fit(x, x[:, :3], epochs=2, batch_size=16, validation=(x[:5], x[:5, 3:]))
    assert {name: history[name][1] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_accuracy_with_ties_nans_one_hot_rows_pixels_and_logits(device):
    def score(metric, prediction, target):
        metric.update(md.tensor(prediction), md.tensor(target))
        return metric.compute()

    assert score(training.Accuracy(), [[1.0, 1.0], [1.0, 1.0], [np.nan, 0.0], [0.0, 1.0]], [0, 1, 0, 1]) == 0.5
    assert score(training.Accuracy(), [[2.0, 1.0], [2.0, 1.0]], [[1.0, 0.0], [0.1, 0.9]]) == 0.5
    assert score(training.Accuracy(), [[2.0], [-1.0], [3.0], [1.0]], [1, 0, 0, 1]) == 0.75
    assert score(training.BinaryAccuracy(), [[2.0, 1.0], [-1.0, 1.0]], [[1, 1], [-1, -1]]) == 0.75
    generator = np.random.default_rng(0)
    scores, labels = generator.standard_normal((4, 3, 5, 5)), generator.integers(3, size=(4, 5, 5))
    assert score(training.Accuracy(), scores, labels) == (scores.argmax(1) == labels).mean()


@pytest.mark.parametrize("cost", [costs.MSE, costs.L1, costs.SmoothL1])
def test_under_a_regression_cost_accuracy_needs_a_score_for_each_class(device, cost):
    judge, scores = md.Trainer(nn.Identity(), cost(), metrics=["accuracy"]), np.array([[0.9, 0.1], [0.6, 0.4]])
    assert judge.evaluate(scores, np.eye(2))["accuracy"] == 0.5
    with pytest.raises(ValueError, match=r"no classes to choose from.*\(2, 1\)"):
        judge.evaluate(scores[:, :1], np.array([1.0, 0.0]))


def test_a_metric_may_not_broadcast_a_column_against_a_vector(device):
    def error(metric):
        judge = md.Trainer(nn.Identity(), costs.MSE(), metrics={"error": metric})
        return judge.evaluate(np.array([[1.0], [2.0], [3.0]]), np.array([1.0, 2.0, 6.0]))["error"]

    assert error(costs.L1()) == error(lambda p, t: abs(p[:, 0] - t)) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"broadcast the prediction \(3, 1\) against the target \(3,\)"):
        error(lambda p, t: abs(p - t))


def test_evaluating_changes_no_mode_no_statistic_and_no_running_average(device):
    x, y = blobs()
    found = []
    for callbacks in ([], [At(2, lambda trainer: trainer.evaluate(x[:9], y[:9]))]):
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5)).eval()
        history = trainer_of(model, metrics=["accuracy"]).fit(x, y, batch_size=10, callbacks=callbacks)
        assert not any(one.training for one in model.modules())
        found.append((history, weights(model)))
    assert found[0][0] == found[1][0]
    assert_same_weights(found[0][1], found[1][1])
    assert found[0][1]["2.num_batches_tracked"] == 5


def test_evaluating_inside_an_epoch_leaves_a_host_metric_alone(device):
    class Samples:
        def reset(self):
            self.sizes = []

        def update(self, prediction, target):
            self.sizes.append(len(target))

        def compute(self):
            return sum(self.sizes)

    (x, y), found = blobs(), []
    look = At(2, lambda trainer: found.append(trainer.evaluate(x[:9], y[:9])["samples"]))
    history = trainer_of(metrics=[Samples()]).fit(x, y, batch_size=10, validation=(x[:7], y[:7]), callbacks=look)
    assert (found, history["samples"], history["val_samples"]) == ([9], [50], [7])


def test_validation_may_be_lists_or_samples_of_another_shape():
    (x, y), trainer = blobs(), trainer_of(lr=0, metrics=None)
    for validation in ([x.tolist(), y.tolist()], [x, y], (x.reshape(50, 2, 3), y), batches(x, y, 25)):
        history = trainer.fit(x, y, validation=validation, callbacks=None)
        assert history["val_loss"] == pytest.approx(history["loss"])


def test_a_second_fit_sees_new_data_and_unfrozen_layers(device):
    (x, y), model = blobs(), mlp()
    model[1].freeze()
    trainer, before = trainer_of(model), weights(model)
    trainer.fit(x, y, epochs=5, batch_size=10)
    np.testing.assert_array_equal(model[1].weight.numpy(), before["1.weight"])
    model.unfreeze()
    y[:] = (y + 1) % 3
    assert len(trainer.fit(x, y, epochs=6, batch_size=10)["loss"]) == 6
    assert trainer.evaluate(x, y)["accuracy"] > 0.9
    assert not np.array_equal(model[1].weight.numpy(), before["1.weight"])


def test_a_function_augments_training_batches_only(device):
    x, y = blobs()
    trainer = trainer_of(lr=0)
    history = trainer.fit(x, y, augment=lambda batch: batch * 0, validation=(x, y))
    assert history["loss"] == [pytest.approx(trainer.evaluate(x * 0, y)["loss"])]
    assert history["val_loss"] == [pytest.approx(trainer_of().evaluate(x, y)["loss"])]


def test_the_host_neither_reads_nor_allocates_nor_records_at_each_step(device, monkeypatch):
    (x, y), trainer, seen = blobs(400), trainer_of(metrics=["accuracy"]), []
    kind = type(trainer.model[1].weight.data.buffer.device)
    monkeypatch.setattr("minidl.training.run._SECONDS_BETWEEN_LOOKS", 1e9)
    calls, download = [], kind.download
    monkeypatch.setattr(kind, "download", lambda *arguments: calls.append(1) or download(*arguments))

    def note(trainer):
        gc.collect()
        recordings = sum(step.recordings for step in trainer._training_steps._steps.values())
        seen.append((len(calls), md.memory_stats()["allocated"], recordings))

    trainer.fit(x, y, batch_size=2, callbacks=[At(20, note), At(140, note)])
    assert seen[0] == seen[1]
    assert seen[0][2] == 1


def test_data_sets_of_many_lengths_are_predicted_with_no_warning(device):
    (x, _), trainer = blobs(), trainer_of()
    with warnings.catch_warnings(action="error"):
        found = [trainer.predict(x[:rows])[-1] for rows in range(1, 7)]
    np.testing.assert_allclose(found, trainer.predict(x)[:6], atol=1e-5)


def test_sparse_gradients_accumulate_in_a_float64_model(device):
    tokens, found = np.arange(24) % 5, []
    for batch_size, accumulate in ((12, 1), (4, 3)):
        md.seed(0)
        model = nn.Embedding(7, 3, sparse=True).astype("float64")
        trainer_of(model, accumulate=accumulate).fit(tokens, tokens % 3, epochs=2, batch_size=batch_size)
        found.append(weights(model))
    assert_same_weights(*found, 1e-12)


def test_the_bar_shows_on_a_terminal_only(monkeypatch, capsys):
    trainer_of().fit(*blobs(), epochs=2)
    assert capsys.readouterr() == ("", "")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    trainer_of().fit(*blobs(), progress=False)
    assert not terminal.getvalue()
    trainer_of().fit(*blobs(), epochs=2, batch_size=10)
    assert all(part in terminal.getvalue() for part in ("epoch 2/2", "10/10", "loss="))


def test_probabilities_before_a_cost_of_logits_get_a_warning():
    class Functional(nn.Linear):
        def forward(self, x):
            return md.sigmoid(super().forward(x)).squeeze(1)

    x, y = blobs()
    with pytest.warns(UserWarning, match="ends in Softmax.*CrossEntropy"):
        trainer_of(nn.Sequential(mlp(), nn.Softmax())).fit(x, y)
    with pytest.warns(UserWarning, match="ends in Sigmoid.*BCE"):
        trainer_of(nn.Sequential(mlp(classes=1), nn.Sigmoid()), costs.BCE()).fit(x, y > 0)
    with pytest.warns(UserWarning, match="ends in Sigmoid.*BCE"):
        trainer_of(Functional(6, 1), costs.BCE()).fit(x, y > 0)
    with warnings.catch_warnings(action="error"):
        trainer_of(nn.Sequential(mlp(), nn.LogSoftmax())).fit(x, y)
        trainer_of(nn.Sequential(mlp(), nn.Softmax()), costs.MSE()).fit(x, F.one_hot(md.tensor(y), 3))
