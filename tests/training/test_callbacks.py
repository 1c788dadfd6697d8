"""Callbacks, schedules by epoch, logs and plots."""

import csv
import struct

import numpy as np
import pytest
from jobs import assert_same_weights, blobs, mlp, trainer_of, weights

import minidl as md
from minidl import costs, optim, training

X, Y = blobs()
CONTRARY = (X, (Y + 1) % 3)  # Its loss rises as the model learns.


class Snapshots:
    def __init__(self):
        self.weights = []

    def on_epoch_end(self, trainer, logs):
        self.weights.append(weights(trainer.model))


def test_hooks_come_in_order_and_the_last_comes_even_after_an_error():
    class Noting(training.Callback):
        def on_fit_start(self, trainer):
            calls.append("start")

        def on_step_end(self, trainer):
            calls.append(trainer.step)
            assert trainer.step < 3

        def on_epoch_end(self, trainer, logs):
            calls.append((trainer.epoch, logs == {"loss": trainer.history["loss"][-1]}))

        def on_fit_end(self, trainer):
            calls.append("end")

    calls = []
    with pytest.raises(AssertionError):
        trainer_of().fit(X, Y, epochs=2, batch_size=25, callbacks=[Noting()])
    assert calls == ["start", 1, 2, (1, True), 3, "end"]


def test_callbacks_that_started_are_ended_if_a_later_one_cannot_start(device):
    class Noting(training.Callback):
        def __init__(self, starts):
            self.starts = starts

        def on_fit_start(self, trainer):
            assert self.starts

        def on_fit_end(self, trainer):
            ended.append(self)

    ended, callbacks = [], [Noting(True), Noting(False), Noting(True)]
    with pytest.raises(AssertionError):
        trainer_of().fit(X, Y, callbacks=callbacks)
    assert ended == callbacks[:1]


def test_early_stopping_restores_the_best_weights_and_stays_stopped_when_resumed(device, tmp_path):
    snapshots = Snapshots()
    for _ in range(2):
        trainer, stopper = trainer_of(), training.EarlyStopping(patience=2, path=tmp_path / "best.h5")
        options = {"checkpoint": tmp_path / "run.h5", "resume": True, "callbacks": [stopper, snapshots]}
        history = trainer.fit(X, Y, epochs=20, batch_size=10, validation=CONTRARY, **options)
        assert len(history["loss"]) == 3 == len(snapshots.weights)
        assert (stopper.best_epoch, stopper.best) == (1, min(history["val_loss"]))
        assert_same_weights(trainer.model, snapshots.weights[0])
    assert_same_weights(md.load(tmp_path / "best.h5"), snapshots.weights[0])
    assert_same_weights(md.load(tmp_path / "run.h5"), snapshots.weights[2])


def test_keep_best_knows_that_accuracy_rises_and_asks_about_other_metrics():
    keeper = training.KeepBest("val_accuracy", restore=False)
    history = trainer_of(lr=0.01).fit(X, Y, epochs=6, batch_size=10, validation=(X, Y), callbacks=[keeper])
    assert keeper.best_epoch == np.argmax(history["val_accuracy"]) + 1 > 1
    with pytest.raises(ValueError, match="mode="):
        training.KeepBest("val_margin")
    with pytest.raises(ValueError, match="watches 'val_loss'"):
        trainer_of().fit(X, Y, callbacks=[training.KeepBest("val_loss")])


def test_schedules_by_epoch_and_by_the_validation_loss():
    schedules = optim.lr_scheduler
    for make, expected in [
        (lambda optimizer: schedules.ExponentialLR(optimizer, 0.5), 0.1 / 8),
        (lambda optimizer: schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=0), 0.1 / 4),
    ]:
        model = mlp()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        trainer = md.Trainer(model, costs.CrossEntropy(), optimizer, scheduler=make(optimizer), schedule_every="epoch")
        trainer.fit(X, Y, epochs=3, batch_size=10, validation=CONTRARY)
        assert optimizer.lr == expected


def test_the_csv_log_of_a_resumed_run_has_each_epoch_once_and_names_as_text(tmp_path):
    for epochs, validation in ((2, None), (3, (X, Y))):
        options = {
            "checkpoint": tmp_path / "run.h5",
            "resume": True,
            "callbacks": [training.CSVLog(tmp_path / "a.csv")],
        }
        history = trainer_of(metrics={'=1,"é"': "accuracy"}).fit(X, Y, epochs, validation=validation, **options)
    with open(tmp_path / "a.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["epoch", "loss", '\'=1,"é"', "val_loss", 'val_=1,"é"']
    np.testing.assert_array_equal(np.array(rows, float).T, [[1, 2, 3], *history.values()])
    assert np.isnan(history["val_loss"][:2]).all()


def test_the_tensorboard_log_holds_the_history(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    history = trainer_of().fit(X, Y, epochs=3, callbacks=[training.TensorBoardLog(tmp_path)])
    found = []
    for path in tmp_path.iterdir():
        rest = path.read_bytes()
        while rest:  # A record is a length, a checksum, an event and a checksum.
            (length,) = struct.unpack("<Q", rest[:8])
            event, rest = events.Event.FromString(rest[12 : 12 + length]), rest[16 + length :]
            found += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert found == [("loss", epoch, pytest.approx(loss)) for epoch, loss in enumerate(history["loss"], 1)]


def test_plots_show_the_history_and_the_confusion_matrix(tmp_path):
    pytest.importorskip("matplotlib")
    history = trainer_of(metrics=["accuracy"]).fit(X, Y, epochs=3, validation=CONTRARY)
    loss, accuracy = history.plot(tmp_path / "new" / "history.png").axes
    assert [list(line.get_ydata()) for line in loss.lines] == [history["loss"], history["val_loss"]]
    assert accuracy.get_title() == "accuracy"

    labels, guesses, names = [0, 0, 1, 2], [0, 1, 1, 1], ["$\\cat$", "dog", "cow"]
    assert training.confusion_matrix(labels, np.eye(3)[guesses]).tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 0]]
    axes = training.plot_confusion_matrix(labels, guesses, names, tmp_path / "confusion.png").axes[0]
    assert [text.get_text() for text in axes.get_yticklabels()] == names
    assert [text.get_position() for text in axes.texts] == [(0, 0), (1, 0), (1, 1), (1, 2)]
    assert [path.read_bytes()[:4] for path in tmp_path.rglob("*.png")] == [b"\x89PNG"] * 2
    with pytest.raises(ValueError, match="got 2"):
        training.confusion_matrix(labels, guesses, classes=2)


def test_a_confusion_matrix_takes_the_labels_and_scores_that_accuracy_takes():
    labels, guesses = np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1])
    scores = np.eye(2)[guesses] - 0.5
    for pair in [
        (labels > 0, scores[:, 1:]),
        (np.eye(2, dtype=bool)[labels], scores),
        (labels[:, None], guesses[:, None] * 1.0),
        (labels.reshape(1, 2, 2), scores.T.reshape(1, 2, 2, 2)),
        (labels.reshape(1, 2, 2), guesses.reshape(1, 2, 2)),
    ]:
        assert training.confusion_matrix(*pair).tolist() == [[1, 1], [0, 2]]
