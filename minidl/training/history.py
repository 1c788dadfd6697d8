"""The record of a run and of its mistakes, and pictures of both through matplotlib."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl._optional import require

_MOST_NAMED = 30  # With more classes, neither names nor counts can be read.


class History(dict[str, list[float]]):
    """Each measure's values by epoch: "loss", the metrics, and the same with "val_" before them for validation."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each measure: saved to `path`, or else ready for `plt.show()`."""
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        if not names:
            raise ValueError("The history is empty, so there is nothing to plot. Finish an epoch first.")
        figure = _figure(path, 4.5 * len(names), 3.5)
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
            for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
                if key in self:
                    axes.plot(range(1, len(self[key]) + 1), self[key], ".-", color=colour, label=label)
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("epoch")
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
            axes.legend()
        return _saved(figure, path)


def numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    """The entries that are one number each."""
    single = {name: one for name, one in logs.items() if isinstance(one, numbers.Real) or getattr(one, "size", 0) == 1}
    return {str(name): float(one.item() if hasattr(one, "item") else one) for name, one in single.items()}


def record(history: History, epoch: int, logs: Mapping[str, Any]) -> None:
    """Make `logs` the entry of this epoch, from 1. A measure is NaN in the epochs in which it was not taken."""
    logs = numbers_in(logs)
    for name in {**history, **logs}:
        history.setdefault(name, [math.nan] * epoch)[epoch - 1 :] = [logs.get(name, math.nan)]


def confusion_matrix(
    labels: ArrayLike, predictions: ArrayLike, classes: int | None = None, *, ignore_index: int = -100
) -> np.ndarray:
    """How often each true class (row) was taken for each class (column).

    Args:
        labels: Class indices; or, beside scores of the same shape, one-hot rows.
        predictions: Class indices, or a model's scores: (N, C, ...), or yes-or-no logits (N, 1, ...).
        classes: How many there are. By default as many as have scores, or else up to the largest index.
        ignore_index: A label that is not counted.
    """
    truth, guess = np.asarray(labels), np.asarray(predictions)
    if truth.dtype.kind not in "biuf" or guess.dtype.kind not in "biuf":
        raise ValueError("A confusion matrix needs class indices but got text. Pass the names as classes.")
    are_rows = guess.ndim == 2 and guess.shape[1] > 1
    are_scores = are_rows or (guess.ndim > 1 and (guess.size != truth.size or (guess % 1).any()))
    if are_scores and guess.shape[1] == 1:
        classes, guess = classes or 2, guess > 0
    elif are_scores:
        truth = truth.argmax(axis=1) if truth.shape == guess.shape else truth
        classes, guess = classes or guess.shape[1], guess.argmax(axis=1)
    if truth.size != guess.size:
        raise ValueError(f"A confusion matrix needs a prediction for each of {truth.size} labels but got {guess.size}.")
    both = np.stack([truth.reshape(-1), guess.reshape(-1)])
    both = both[:, both[0] != np.int64(ignore_index)]
    classes = classes or int(both.max(initial=0)) + 1
    if (wrong := both[(both < 0) | (both >= classes) | (both != both // 1)]).size:
        raise ValueError(f"A confusion matrix of {classes} classes needs whole numbers below that but got {wrong[0]}.")
    rows, columns = both.astype(np.int64)
    return np.bincount(rows * classes + columns, minlength=classes * classes).reshape(classes, classes)


def plot_confusion_matrix(
    labels: ArrayLike,
    predictions: ArrayLike,
    classes: Sequence[str] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    ignore_index: int = -100,
) -> Any:
    """A matplotlib figure of `confusion_matrix`, shaded by each row's shares. `classes` names the classes."""
    counts = confusion_matrix(labels, predictions, None if classes is None else len(classes), ignore_index=ignore_index)
    shares, size = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), len(counts)
    side = 3 + 0.35 * min(size, _MOST_NAMED)
    figure = _figure(path, side + 1, side)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.8)
    axes.set(xlabel="predicted class", ylabel="true class")
    if size <= _MOST_NAMED:
        names = [str(name) for name in (range(size) if classes is None else classes)]
        slant = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 2 else {}
        axes.set_xticks(range(size), names, parse_math=False, **slant)
        axes.set_yticks(range(size), names, parse_math=False)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    return _saved(figure, path)


def _figure(path: str | os.PathLike[str] | None, width: float, height: float) -> Any:
    # Only a figure that may be shown goes through pyplot, which keeps it until it is closed.
    make = require("matplotlib.pyplot", "plot").figure if path is None else require("matplotlib.figure", "plot").Figure
    return make(figsize=(width, height), layout="constrained")


def _saved(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    if path is not None:
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    return figure
