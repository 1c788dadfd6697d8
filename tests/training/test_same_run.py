"""A resumed run is the same run, or says what differs; and `Trainer` counts, logs and warns as users expect."""

import collections
import copy
import csv
import enum
import random
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import minidl as md
from minidl import costs, modules as nn, optim, training
from minidl.optim import lr_scheduler as schedules

X = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")
Y = (X[:, 0] > 0).astype("int64")


def trainer_of(kind=optim.Adam, schedule=None, **options):
    md.seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 2))
    optimizer = kind(model.parameters(), lr=0.01)
    options |= {"scheduler": schedule(optimizer), "schedule_every": "epoch"} if schedule else {}
    return md.Trainer(model, costs.CrossEntropy(), optimizer, **options)


def after_epochs(function):
    return types.SimpleNamespace(on_epoch_end=function)


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: trainer.model[0].unfreeze(),
        lambda trainer: trainer.model[1].freeze(),
        lambda trainer: trainer.model[3].bias.requires_grad_(False),
        lambda trainer: setattr(trainer.model[2], "p", 0.5),
        lambda trainer: setattr(trainer.cost, "label_smoothing", 0.3),
        lambda trainer: setattr(trainer, "max_grad_norm", 1e-9),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_a_callback_changed_is_resumed(device, tmp_path, change):
    class Stages:
        def on_fit_start(self, trainer):
            trainer.model[0].freeze()

        def on_epoch_end(self, trainer, logs):
            if trainer.epoch == 1:
                change(trainer)

    def run(name, *ends):
        for end in ends:
            trainer = trainer_of()
            trainer.fit(X, Y, end, 12, checkpoint=tmp_path / name, resume=True, callbacks=[Stages()])
        return [one.tolist() for one in trainer.model.state_dict().values()]

    assert run("broken.h5", 2, 3, 4) == run("whole.h5", 4)


class Wrapping(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.inner = {"after": [schedules.StepLR(optimizer, 3, 0.5)]}
        super().__init__(optimizer)

    def get_lr(self):
        self.inner["after"][0].step()
        return self.get_last_lr()


class Remembering(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.seen, self.recent, self.weights = collections.Counter(), collections.deque(maxlen=2), np.ones(2)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch:
            self.late = [*getattr(self, "late", []), 1]
        self.seen[self.last_epoch % 2] += 1
        self.recent.append(self.last_epoch)
        self.weights *= 0.9
        return [self.weights[0] / (self.seen[0] + sum(self.recent) + len(getattr(self, "late", ())))]


class Halving:
    factor = 1.0

    def __call__(self, epoch):
        self.factor /= 2
        return self.factor


@pytest.mark.parametrize("make", [Wrapping, Remembering, lambda optimizer: schedules.LambdaLR(optimizer, Halving())])
@pytest.mark.parametrize("way", ["file", "state", "optimizer first", "copy"])
def test_a_schedule_resumes_with_all_that_it_holds(tmp_path, make, way):
    def rates(schedule):
        return [(schedule.step(), schedule.get_last_lr())[1] for _ in range(4)]

    first, second = (optim.SGD([nn.Parameter([1.0])], lr=1) for _ in range(2))
    schedule = make(first)
    rates(schedule)
    if way == "optimizer first":
        second.load_state_dict(first.state_dict())
    resumed = copy.deepcopy(schedule) if way == "copy" else make(second)
    if way == "file":
        md.save(tmp_path / "a.h5", {}, first, {"schedule": schedule})
        md.load(tmp_path / "a.h5", None, second, {"schedule": resumed})
    elif way != "copy":
        resumed.load_state_dict(schedule.state_dict())
    assert rates(resumed) == rates(schedule)


def stepwise(optimizer):
    return schedules.StepLR(optimizer, 30)


def exponential(optimizer):
    return schedules.ExponentialLR(optimizer, 0.99)


@pytest.mark.parametrize(
    ("kind", "schedule", "monitor", "message"),
    [
        (optim.Adam, exponential, "val_loss", "StepLR.*ExponentialLR"),
        (optim.Adam, None, "val_loss", "StepLR.*None"),
        (optim.AdamW, stepwise, "val_loss", r"Adam\b.*AdamW"),
        (optim.Adam, stepwise, "val_accuracy", "val_loss.*val_accuracy"),
    ],
)
def test_resuming_another_kind_of_run_names_both(device, tmp_path, kind, schedule, monitor, message):
    options = {"validation": (X, Y), "checkpoint": tmp_path / "run.h5", "resume": True}
    trainer_of(schedule=stepwise).fit(X, Y, callbacks=[training.EarlyStopping("val_loss")], **options)
    other = trainer_of(kind, schedule)
    before = other.model[0].weight.tolist()
    with pytest.raises(ValueError, match=message):
        other.fit(X, Y, 2, callbacks=[training.EarlyStopping(monitor)], **options)
    assert (other.model[0].weight.tolist(), other.optimizer.lr) == (before, 0.01)


def test_a_schedule_refuses_the_state_of_another_kind_even_if_that_is_not_named():
    optimizer = optim.SGD([nn.Parameter([1.0])])
    saved = stepwise(optimizer).state_dict()
    with pytest.raises(ValueError, match="StepLR.*ExponentialLR"):
        exponential(optimizer).load_state_dict(saved)
    del saved["kind"]
    with pytest.raises(ValueError, match="step_size.*ExponentialLR"):
        exponential(optimizer).load_state_dict(saved)


@pytest.mark.parametrize(
    ("made", "given", "message"),
    [
        ({}, {"batch_size": 12}, "batch_size was 128 and is now 12"),
        ({}, {"augment": md.data.Augment(scale=2)}, r"augment was None and is now Augment\(scale=2"),
        ({}, {"sampler": md.data.ClassBalanced()}, "sampler was None and is now ClassBalanced"),
        ({}, {"sample_weight": Y + 1.0}, "sample_weight was False and is now True"),
        ({"precision": "bfloat16"}, {}, "precision was float32 and is now bfloat16"),
        ({"accumulate": 2}, {}, "accumulate was 1 and is now 2"),
    ],
)
def test_resuming_with_other_settings_says_so(tmp_path, made, given, message):
    trainer_of().fit(X, Y, checkpoint=tmp_path / "run.h5")
    with pytest.warns(UserWarning, match=message) as caught:
        trainer_of(**made).fit(X, Y, 2, checkpoint=tmp_path / "run.h5", resume=True, **given)
    assert caught[0].filename == __file__


def test_an_optimizers_parameters_in_another_order_are_refused(tmp_path):
    first, second = (trainer_of(lambda given, lr, way=way: optim.Adam([*given][2:4][::way])) for way in (1, -1))
    first.fit(X, Y, checkpoint=tmp_path / "run.h5")
    with pytest.raises(ValueError, match="parameter 0 was 1.weight and is now 1.bias"):
        second.fit(X, Y, 2, checkpoint=tmp_path / "run.h5", resume=True)


def test_other_values_that_need_not_spoil_the_run_get_a_warning(tmp_path):
    def fit(epochs, number):
        config, cost = types.SimpleNamespace(weight=number, unread=number), costs.CrossEntropy()
        trainer = trainer_of(
            lambda given, lr: optim.Adam(given, weight_decay=number), lambda one: schedules.StepLR(one, number)
        )
        trainer.cost = lambda a, b: cost(a, b) * config.weight
        trainer.fit(X * number, Y, epochs, checkpoint=tmp_path / "run.h5", resume=True)

    fit(1, 1)
    with pytest.warns(UserWarning, match="start of x.*config/weight was 1 and is now 2.*decay.*step_size") as caught:
        fit(2, 2)
    assert "unread" not in str(caught[0].message)


class Distilling(md.Trainer):
    _calls = 0

    def loss(self, x, y):
        self._calls += 1
        weight = self.config["weights"][0] + getattr(self, "late", 0) + self.held + self._calls / 9 + self.phase.value
        return super().loss(x, y) + weight * ((self.head(self.model(x)) - self.teacher(x)) ** 2).mean()


@pytest.mark.filterwarnings("ignore:md.compile keeps recording")
@pytest.mark.filterwarnings("error:The run in")
def test_all_that_the_trainer_and_its_functions_hold_is_resumed(device, tmp_path):
    phases = enum.Enum("Phase", ["EARLY", "LATE"])

    def run(end, path):
        base, generator, config = trainer_of(), np.random.default_rng(0), types.SimpleNamespace(shift=0.0)
        table, recent = {}, collections.deque(maxlen=1)
        np.random.seed(0)
        random.seed(0)
        head, scale, average = nn.Linear(2, 2), nn.Parameter([1.0]), optim.EMA(base.model, 0.5)
        optimizer = optim.Adam([*base.model.parameters(), *head.parameters(), scale], lr=0.01)
        trainer = Distilling(base.model, lambda a, b: base.cost(a * scale, b), optimizer)
        trainer.head, trainer.teacher, trainer.phase = head, copy.deepcopy(base.model).freeze(), phases.EARLY
        trainer.config, trainer.held = {"weights": [0.0]}, md.zeros(())

        def change(trainer, logs):
            average.update()
            recent.append(table.setdefault(trainer.epoch, 0.25))
            if trainer.epoch == 1:
                trainer.teacher.load_state_dict(trainer.model.state_dict())
                trainer.config["weights"][0] = trainer.late = config.shift = 0.5
                trainer.held.copy_(0.25)
                trainer.phase = phases.LATE

        def augment(x):
            return x + (
                generator.uniform()
                + np.random.rand()
                + random.random()
                + config.shift
                + sum(table.values())
                + sum(recent)
            )

        trainer.fit(X, Y, end, 12, augment=augment, checkpoint=path, resume=True, callbacks=[after_epochs(change)])
        return [one.tolist() for one in (*average.averages.values(), *head.parameters(), scale)]

    run(2, tmp_path / "broken.h5")
    assert run(3, tmp_path / "broken.h5") == run(3, tmp_path / "whole.h5")


def test_a_change_that_cannot_be_repeated_is_named(tmp_path):
    class Swapping:
        seen = 0

        def on_epoch_end(self, trainer, logs):
            self.seen += 1
            trainer.model[2], trainer.recent = nn.Tanh(), collections.deque([1])

    options = {"checkpoint": tmp_path / "run.h5", "resume": True}
    trainer_of().fit(X, Y, callbacks=[Swapping()], **options)
    with pytest.warns(UserWarning, match="model/2 was Tanh and is now Dropout"):
        trainer_of().fit(X, Y, 1, callbacks=[Swapping()], **options)
    trainer = trainer_of()
    trainer.model[2] = nn.Tanh()
    with pytest.warns(UserWarning, match="trainer/recent was .* and is now absent; Swapping 1/seen was 1 and"):
        trainer.fit(X, Y, 2, callbacks=[Swapping()], **options)


def test_a_plateau_of_negative_losses_cuts_the_rate():
    schedule = schedules.ReduceLROnPlateau(optim.SGD([nn.Parameter([1.0])], lr=1), patience=1, factor=0.5)
    for _ in range(5):
        schedule.step(-2)
    assert schedule.get_last_lr() == [0.25]


def test_a_rising_plateau_needs_a_metric_to_watch(device):
    def rising(optimizer):
        return schedules.ReduceLROnPlateau(optimizer, "max", patience=0)

    with pytest.raises(ValueError, match="schedule_monitor"):
        trainer_of(schedule=rising)
    trainer = trainer_of(schedule=rising, schedule_monitor="auc")
    trainer.fit(X, Y, 4, callbacks=[after_epochs(lambda trainer, logs: logs.update(auc=min(trainer.epoch, 3)))])
    assert trainer.optimizer.lr == pytest.approx(0.001)
    with pytest.raises(ValueError, match="'auc'.*'loss'"):
        trainer.fit(X, Y)


@pytest.mark.parametrize("wrap", [lambda cost: lambda a, b: cost(a, b), lambda cost: Wrapper(cost)])
def test_ignored_labels_count_nowhere(device, wrap):
    class Rows:
        def reset(self):
            self.labels = []

        def update(self, prediction, target):
            self.labels += target.tolist()

        def compute(self):
            return len(self.labels)

    model, x, y = nn.Linear(1, 2, bias=False), np.ones((4, 1)), np.array([0, 9, 1, 1])
    nn.init.zeros_(model.weight)
    cost = costs.CrossEntropy(ignore_index=9)
    metrics = {"named": "accuracy", "made": training.Accuracy(), "own": lambda a, b: a.argmax(1) == b, "rows": Rows()}
    optimizer = optim.SGD(model.parameters(), lr=1)
    trainer = md.Trainer(model, wrap(cost), optimizer, metrics={**metrics, "cost": cost}, accumulate=2)
    trainer.fit([(x[:2], y[:2]), (x[2:], y[2:])])
    assert model.weight.reshape(2).tolist() == pytest.approx([-1 / 6, 1 / 6])
    loss = (np.logaddexp(0, 1 / 3) + 2 * np.logaddexp(0, -1 / 3)) / 3
    expected = {"loss": loss, "cost": loss, "named": 2 / 3, "made": 2 / 3, "own": 2 / 3, "rows": 3}
    for size in (1, 2, 4):
        assert trainer.evaluate(x, y, size) == pytest.approx(expected)
    assert training.confusion_matrix([0, -100, 1, 1], trainer.predict(x)).tolist() == [[0, 1], [0, 2]]


class Wrapper(nn.Module):
    def __init__(self, cost):
        super().__init__()
        self.cost = cost

    def forward(self, prediction, target):
        return self.cost(prediction, target)


def test_what_a_callback_logs_reaches_the_history_and_the_file(device, tmp_path):
    def log(trainer, logs):
        logs.update(auc=md.tensor(trainer.epoch / 2), note="text")

    history = trainer_of().fit(X, Y, 2, callbacks=[training.CSVLog(tmp_path / "log.csv"), after_epochs(log)])
    assert (list(history), history["auc"]) == (["loss", "auc"], [0.5, 1])
    assert [row["auc"] for row in csv.DictReader((tmp_path / "log.csv").read_text().splitlines())] == ["0.5", "1.0"]


def test_two_writers_cannot_share_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="The checkpoint and KeepBest"):
        trainer_of().fit(X, Y, checkpoint=tmp_path / "a.h5", callbacks=[training.KeepBest(path="a.h5")])
    with pytest.raises(ValueError, match="KeepBest and EarlyStopping"):
        trainer_of().fit(X, Y, callbacks=[training.KeepBest(path="a.h5"), training.EarlyStopping(path="a.h5")])


def test_a_trunk_in_eval_mode_gets_a_warning_that_points_to_freeze(device):
    trainer = trainer_of()
    with warnings.catch_warnings(action="error"):
        trainer.model.eval()
        trainer.fit(X, Y)
        trainer.model.train()[1].freeze()
        trainer.fit(X, Y)
    trainer.model[1].unfreeze().requires_grad_(False).eval()
    with pytest.warns(UserWarning, match=r"freeze\(\)") as caught:
        trainer.fit(X, Y)
    assert caught[0].filename == __file__


def test_cross_entropy_on_one_output_points_to_bce(device):
    with pytest.raises(ValueError, match="BCE"):
        costs.CrossEntropy()(md.zeros((4, 1)), md.ones((4, 1)))


def test_a_step_that_overflows_is_counted(device):
    trainer = trainer_of(precision="float16")
    trainer.scaler = optim.LossScaler(2.0**30)
    trainer.fit(X, Y, 1, 8)
    assert (trainer.step, trainer.scaler.skipped_steps) == (3, 3)


def test_tensorboard_has_each_epoch_on_the_disk_at_its_end(tmp_path):
    pytest.importorskip("tensorboardX")
    seen = []

    def look(trainer):
        seen.append(sum(path.read_bytes().count(b"loss") for path in tmp_path.iterdir()))

    callbacks = [training.TensorBoardLog(tmp_path), types.SimpleNamespace(on_step_end=look)]
    trainer_of().fit(X, Y, 4, callbacks=callbacks)
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["float32", "Float64", "Int64", "category", "object", pd.SparseDtype(float)])
@pytest.mark.parametrize("batched", [False, True])
def test_other_columns_than_in_training_are_refused(device, dtype, batched):
    frame = pd.DataFrame(np.rint(X * 9), columns=["age", "dose"]).astype(dtype)
    trainer = trainer_of()
    trainer.fit([(frame, Y)]) if batched else trainer.fit(frame, Y)
    other = frame.set_axis(["id", "age"], axis=1)
    with pytest.raises(ValueError, match=r"\['id', 'age'\].*\['age', 'dose'\]"):
        trainer.predict([(other,)] if batched else other)
    assert trainer.predict(frame.set_axis(["Age", " dose"], axis=1)).tolist() == trainer.predict(frame).tolist()
    assert trainer.predict(frame).tolist() == trainer.predict(pd.DataFrame(np.rint(X * 9))).tolist()


def test_a_bad_label_is_named_by_its_row(device):
    with pytest.raises(ValueError, match=r"y holds the label 5.*row 7\b"):
        trainer_of().fit(X, np.where(np.arange(24) == 7, 5, Y))


@pytest.mark.parametrize(("best", "mixed"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "float32")])
def test_automatic_precision_suits_the_device(device, monkeypatch, best, mixed):
    if device == "cpu":
        assert trainer_of(precision="auto").precision == "float32"
    monkeypatch.setattr(type(md.ones(()).data.buffer.device), "fastest_dtype", best)
    trainer = trainer_of(precision="auto")
    assert (trainer.precision, trainer.scaler.enabled) == (best, best == "float16")
    with md.autocast("auto"):
        assert trainer.model(md.tensor(X)).dtype.name == mixed


def test_resuming_with_other_layers_or_settings_of_them_warns(tmp_path):
    def fit(epochs, activation, smoothing):
        model = nn.Sequential(nn.Linear(1, 2), activation)
        trainer = md.Trainer(model, costs.CrossEntropy(label_smoothing=smoothing), optim.SGD(model.parameters()))
        trainer.fit([[0.0], [1.0]], [0, 1], epochs, checkpoint=tmp_path / "run.h5", resume=True)

    fit(1, nn.ReLU(), 0.0)
    with pytest.warns(UserWarning, match="model/1 was ReLU and is now Tanh; .*smoothing was 0.0 and is now 0.1"):
        fit(2, nn.Tanh(), 0.1)


def test_another_threads_evaluation_leaves_the_epochs_metrics_alone(device):
    def history(evaluates):
        trainer = trainer_of(metrics=["auc"], accumulate=8)

        def batches():
            for start in range(0, 24, 4):
                if evaluates:
                    with ThreadPoolExecutor(1) as pool:
                        pool.submit(trainer.evaluate, X, 1 - Y).result()
                yield X[start : start + 4], Y[start : start + 4]

        return trainer.fit(batches)

    assert history(True) == history(False)
