"""A run that is stopped and resumed equals one that was never stopped."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import jobs
import pytest
from jobs import At, assert_same_weights, blobs, contents, everything, mlp, trainer_of

import minidl as md
from minidl import modules as nn, optim, training

X, Y = blobs()


@pytest.fixture
def ctrl_c():
    """Presses Ctrl-C, even under a runner that ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def crash(trainer):
    raise ZeroDivisionError


def test_a_new_process_continues_bit_for_bit(device, tmp_path, ctrl_c, monkeypatch):
    monkeypatch.setattr("minidl.backend.cpu.choice.mode", "numpy")  # The suite's own threshold is not the child's.
    monkeypatch.setenv("MINIDL_CPU", "numpy")
    stops = [
        ("float32", 1, ctrl_c, KeyboardInterrupt),
        ("float32", 8, ctrl_c, KeyboardInterrupt),  # At an epoch's last step.
        ("float32", 7, crash, ZeroDivisionError),
        ("bfloat16", 6, ctrl_c, KeyboardInterrupt),
        ("float16", 7, ctrl_c, KeyboardInterrupt),
    ]
    for precision in ("float32", "bfloat16", "float16"):
        unbroken = everything(tmp_path / f"{precision}.h5", precision)
    assert 0 < unbroken.scaler.skipped_steps < 12
    arguments = []
    for number, (precision, step, action, error) in enumerate(stops):
        with pytest.raises(error):
            everything(tmp_path / f"{number}.h5", precision, callbacks=[At(step, action)])
        assert contents(tmp_path / f"{number}.h5") != contents(tmp_path / f"{precision}.h5")
        arguments += [tmp_path / f"{number}.h5", precision]
    subprocess.run([sys.executable, jobs.__file__, device, *arguments], check=True)
    for path, precision in zip(arguments[::2], arguments[1::2]):
        assert contents(path) == contents(tmp_path / f"{precision}.h5"), path


def test_a_stored_version_1_checkpoint_resumes(device, tmp_path):
    """The file is `everything` stopped after step 6. Users have files like it, so never write it anew."""
    path = shutil.copyfile(Path(__file__).with_name("version1.h5"), tmp_path / "stored.h5")
    unbroken, steps = everything(tmp_path / "unbroken.h5"), []
    note = type("Note", (), {"on_step_end": lambda self, trainer: steps.append(trainer.step)})()
    resumed = everything(path, seed=1, callbacks=[note])
    assert steps == list(range(7, 13))
    for name in ("loss", "accuracy"):
        assert resumed.history[name] == pytest.approx(unbroken.history[name], rel=1e-4)
    assert resumed.history["val_loss"][0] == pytest.approx(1.07345693)
    # A bias before batch norm has only rounding errors for a gradient, which Adam turns into whole steps. So it, the
    # running mean and the later validation losses differ from one machine to the next.
    found, expected = (jobs.weights(one.model) for one in (resumed, unbroken))
    for name in expected.keys() - {"1.bias", "2.running_mean"}:
        assert found[name] == pytest.approx(expected[name], abs=1e-4), name


def test_a_full_disk_ends_the_run_and_it_resumes_from_the_epoch_before(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    options = {"epochs": 3, "batch_size": 10, "checkpoint": tmp_path / "run.h5", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Nothing was saved.*run.h5"):
        trainer_of().fit(X, Y, callbacks=[At(7, lambda _: patch.setattr(os, "fsync", full))], **options)
    assert os.listdir(tmp_path) == ["run.h5"]
    assert contents(tmp_path / "run.h5")["trainer"]["epoch"] == 1
    assert trainer_of().fit(X, Y, **options) == trainer_of().fit(X, Y, epochs=3, batch_size=10)


def test_a_signal_handler_may_stop_the_run_with_a_checkpoint(tmp_path):
    trainer = trainer_of()
    before = signal.signal(signal.SIGTERM, lambda *_: trainer.stop())
    try:
        terminate = At(2, lambda _: signal.raise_signal(signal.SIGTERM))
        trainer.fit(X, Y, batch_size=10, checkpoint=tmp_path / "run.h5", callbacks=[terminate])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert contents(tmp_path / "run.h5")["trainer"]["step"] == 2


def test_ctrl_c_inside_a_step_waits_for_its_end_and_a_second_one_does_not(tmp_path, ctrl_c):
    class Pressing(md.Trainer):
        presses = 1

        def loss(self, x, y):
            for _ in range(self.presses * (self.step == 2)):
                ctrl_c()
            return super().loss(x, y)

    trainer = trainer_of(kind=Pressing, compile=False)
    with pytest.raises(KeyboardInterrupt, match="after step 3.*resume=True"):
        trainer.fit(X, Y, batch_size=10, checkpoint=tmp_path / "once.h5")
    assert_same_weights(md.load(tmp_path / "once.h5"), trainer.model)
    trainer.presses = 2
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, batch_size=10, checkpoint=tmp_path / "twice.h5")
    assert trainer.step == 2
    assert not (tmp_path / "twice.h5").exists()


def test_more_epochs_continue_a_finished_run_and_fewer_do_nothing(device, tmp_path):
    unbroken = trainer_of(mlp(nn.Dropout(0.5)))
    unbroken.fit(X, Y, epochs=3, batch_size=16)
    for epochs in (1, 3, 2):
        trainer = trainer_of(mlp(nn.Dropout(0.5)))
        history = trainer.fit(X, Y, epochs, 16, checkpoint=tmp_path / "new" / "run.h5", resume=True)
    assert history == unbroken.history
    assert isinstance(history, training.History)
    assert_same_weights(trainer.model, unbroken.model)


@pytest.mark.parametrize("kind", ["OneCycleLR", "CosineAnnealingLR"])
def test_a_schedule_that_was_made_longer_for_a_resumed_run_gets_a_warning(tmp_path, kind):
    def run(length):
        trainer, settings = trainer_of(), (0.1, length) if kind == "OneCycleLR" else (length,)
        trainer.scheduler = getattr(optim.lr_scheduler, kind)(trainer.optimizer, *settings)
        trainer.schedule_every = "step"
        trainer.fit(X, Y, checkpoint=tmp_path / "run.h5", resume=True)

    with warnings.catch_warnings(action="error"):
        run(10)
        run(10)
    with pytest.warns(UserWarning, match="length 10, which replaces this program's 20") as caught:
        run(20)
    assert caught[0].filename == __file__


def test_an_iterable_resumes_from_the_last_finished_epoch(tmp_path, ctrl_c):
    batches, path = [(X[start::5], Y[start::5]) for start in range(5)], tmp_path / "run.h5"
    unbroken = trainer_of(mlp(nn.Dropout(0.5)))
    unbroken.fit(batches, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        trainer_of(mlp(nn.Dropout(0.5))).fit(batches, epochs=2, checkpoint=path, callbacks=[At(7, ctrl_c)])
    trainer = trainer_of(mlp(nn.Dropout(0.5)))
    assert trainer.fit(batches, epochs=2, checkpoint=path, resume=True) == unbroken.history
    assert_same_weights(trainer.model, unbroken.model)


def test_no_other_file_is_overwritten_and_no_other_run_continued(tmp_path):
    run, plain = tmp_path / "run.h5", tmp_path / "plain.h5"
    trainer_of().fit(X, Y, batch_size=10, checkpoint=run, callbacks=[At(2, md.Trainer.stop)])
    md.save(plain, mlp())
    before = run.read_bytes(), plain.read_bytes()
    for trainer, options, error, message in [
        (trainer_of(), {"checkpoint": run}, FileExistsError, "resume=True"),
        (trainer_of(), {"checkpoint": plain, "resume": True}, ValueError, "not a checkpoint"),
        (trainer_of(), {"checkpoint": run, "resume": True, "batch_size": 7}, ValueError, "inside epoch 1"),
        (trainer_of(mlp(classes=4)), {"checkpoint": run, "resume": True}, ValueError, "do not fit"),
        (trainer_of(), {"checkpoint": tmp_path}, IsADirectoryError, "folder"),
        (trainer_of(), {"checkpoint": run / "inside.h5"}, PermissionError, "not a folder"),
    ]:
        with pytest.raises(error, match=message):
            trainer.fit(X, Y, **{"batch_size": 10, **options})
        assert trainer.step == 0
    assert (run.read_bytes(), plain.read_bytes()) == before


def test_fit_works_in_another_thread():
    trainer = trainer_of()
    thread = threading.Thread(target=trainer.fit, args=(X, Y, 2))
    thread.start()
    thread.join()
    assert trainer.epoch == 2


@pytest.mark.parametrize("from_gpu", [True, False])
def test_a_checkpoint_moves_between_gpu_and_cpu(gpu, tmp_path, from_gpu):
    first, second = (gpu.name, "cpu") if from_gpu else ("cpu", gpu.name)
    md.set_device(first)
    unbroken = everything(tmp_path / "unbroken.h5")
    everything(tmp_path / "run.h5", callbacks=[At(6, md.Trainer.stop)])
    md.set_device(second)
    assert everything(tmp_path / "run.h5", seed=1).history["loss"] == pytest.approx(unbroken.history["loss"], rel=1e-3)
