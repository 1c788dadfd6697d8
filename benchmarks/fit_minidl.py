"""Whole training runs in minidl. Each compiles and trains beside the other processes until it calls `await_turn`."""

import contextlib
import gc
import io
import math
import mmap
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import minidl as md
from benchmarks import networks, with_minidl
from benchmarks.cases import Case
from benchmarks.recipe import EpochClock, recipe_for, splits_for
from benchmarks.timing import Card, measure
from minidl import costs, data, optim

_EXAMPLES = Path(__file__).parent.parent / "examples"


def run(case: Case, settings: dict[str, Any], card: Card, await_turn: Callable[[], None]) -> dict[str, Any]:
    """A training case's figures."""
    splits = splits_for(case, settings["data"])
    with with_minidl.tuning_alone(case, card):
        if case.variant == "fit":
            return _fit_rate(case, splits, settings["seconds"], await_turn)
        if case.variant == "race":
            return _race(case, splits, await_turn)
        result = {"example": _example, "long": _long_run, "stream": _streaming}[case.variant](case, splits)
    await_turn()
    return result


def _fitter(case: Case) -> Callable[..., Any]:
    """A function that trains a new model of the workload, and calls the hooks that are its keyword arguments."""
    workload = case.workload
    model, scale = networks.build(with_minidl.LIBRARY, workload), data.Augment(scale=1 / 255)
    optimizer = optim.Adam(model.parameters(), lr=workload.lr)
    trainer = md.Trainer(model, costs.CrossEntropy(), optimizer, "bfloat16" if case.mixed else "float32")

    def fit(x: np.ndarray, y: np.ndarray, epochs: int, **hooks: Callable[..., Any]) -> None:
        x, callbacks = x.reshape(len(x), *workload.sample), [SimpleNamespace(**hooks)] if hooks else []
        trainer.fit(x, y, epochs, workload.batch, augment=scale, callbacks=callbacks, progress=False)

    return fit


def _fit_rate(case: Case, splits: data.Splits, seconds: float, await_turn: Callable[[], None]) -> dict[str, Any]:
    bare, fit, epochs, times = with_minidl.training(case), _fitter(case), 2 if case.small else 20, []

    def note_time(*_: Any) -> None:
        md.synchronize()
        times.append(time.perf_counter())

    bare.run()
    fit(*splits[:2], 2)  # Some kernels are first compiled between two epochs.
    await_turn()
    bare_us = measure(bare, seconds)["us"]
    note_time()
    fit(*splits[:2], epochs, on_fit_start=note_time, on_fit_end=note_time)
    called, started, ended = np.array(times) * 1e6 / (epochs * len(splits.x_train) / case.workload.batch)
    return {"us": ended - started, "call_us": ended - called, "bare_us": bare_us}


def run_example(name: str, splits: data.Splits, *options: str) -> str:
    """What a script in examples/ prints when it trains on `splits`."""
    script, printed = str(_EXAMPLES / f"{name}.py"), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/data.npz", **splits._asdict())
        arguments = [script, "--data", f"{folder}/data.npz", "--output", f"{folder}/weights.h5", *options]
        with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(printed):
            runpy.run_path(script, run_name="__main__")
    return printed.getvalue()


def _example(case: Case, splits: data.Splits) -> dict[str, Any]:
    printed = run_example(case.name, splits, *["--epochs", "2"] * case.small)
    return {"accuracy": float(re.findall(r"Test accuracy: ([\d.]+)%", printed)[-1]) / 100}


def _race(case: Case, splits: data.Splits, await_turn: Callable[[], None]) -> dict[str, Any]:
    """examples/resnet.py itself, with the clock in place of its own validation and report."""
    recipe, fit, figures = recipe_for(case), md.Trainer.fit, {}

    def timed_fit(trainer: md.Trainer, *arguments: Any, validation: Any, **settings: Any) -> Any:
        clock = EpochClock(md.synchronize, lambda: trainer.evaluate(*validation)["accuracy"], await_turn)
        history = fit(trainer, *arguments, **settings | {"callbacks": [SimpleNamespace(on_epoch_end=clock.tick)]})
        figures.update(clock.figures())
        return history | {"val_accuracy": figures["accuracies"]}

    sizes = (f"--epochs={recipe.epochs}", f"--batch-size={recipe.batch}", f"--width={recipe.width}")
    with mock.patch.object(md.Trainer, "fit", timed_fit):
        run_example("resnet", splits, *sizes * case.small)
    return figures


def _memory() -> tuple[int, int]:
    """The process's resident bytes, and those that the device's pool has reserved."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE, md.memory_stats()["reserved"]


def _long_run(case: Case, splits: data.Splits) -> dict[str, Any]:
    per_epoch = data.count_batches(len(splits.x_train), case.workload.batch)
    settled, epochs = (math.ceil(steps / per_epoch) for steps in ((10, 100) if case.small else (1000, 100_000)))
    seen: list[tuple[int, int]] = []
    _fitter(case)(*splits[:2], epochs, on_epoch_end=lambda *_: seen.append(_memory()))
    # The end is the most of the last tenth, so that no lucky moment is compared.
    host, device = zip(seen[settled - 1], map(max, zip(*seen[-epochs // 10 :])))
    return {"host_bytes": host, "device_bytes": device, "steps": epochs * per_epoch}


def _streaming(case: Case, splits: data.Splits) -> dict[str, Any]:
    def most_memory(copies: int) -> tuple[int, ...]:
        seen: list[tuple[int, int]] = []
        with tempfile.TemporaryDirectory() as folder:
            stored = []
            for name, values in (("x", splits.x_train), ("y", splits.y_train)):
                with open(f"{folder}/{name}", "wb") as file:
                    file.writelines([values.tobytes()] * copies)
                shape = (copies * len(values), *values.shape[1:])
                stored.append(np.memmap(f"{folder}/{name}", values.dtype, "r", shape=shape))
            gc.collect()
            md.empty_cache()
            _fitter(case)(*stored, 2, on_step_end=lambda _: seen.append(_memory()))
        return tuple(map(max, zip(*seen)))

    most_memory(1)  # This one compiles, and loads the libraries.
    host, device = zip(most_memory(1), most_memory(10))
    return {"host_bytes": host, "device_bytes": device}
