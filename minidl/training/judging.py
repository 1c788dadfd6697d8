"""Metrics that need all of an epoch's predictions at once, and so run on the host: of classifiers and of embeddings."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from minidl.data.parts import first

IGNORED = -100  # The label that the metrics of classes leave out.
_BLOCK = 2**22  # The cosines that are held at once.


class Collected:
    """Keeps predictions and targets until `compute`. Calling it judges two whole arrays."""

    name: str
    _rows: Any = ()

    def reset(self) -> None:
        """Forget all batches."""
        self._rows = []

    def update(self, prediction: Any, target: Any) -> None:
        """Add a batch."""
        self._rows = self._rows or []
        self._rows.append(self._kept(prediction, target))

    def compute(self) -> float:
        """The value since `reset`, or NaN where it has none."""
        return self._checked(*map(np.concatenate, zip(*self._rows))) if self._rows else math.nan

    def __call__(self, prediction: Any, target: Any) -> float:
        return self._checked(*self._kept(prediction, target))

    def state_dict(self) -> dict[str, Any]:
        """The batches so far."""
        return dict(zip(("predictions", "targets"), map(np.concatenate, zip(*self._rows))))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        self._rows = [(np.asarray(saved["predictions"]), np.asarray(saved["targets"]))] if saved else []

    def _kept(self, prediction: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
        scores, labels = (np.asarray(first(one) if isinstance(one, tuple) else one) for one in (prediction, target))
        if not scores.ndim or scores.shape[:1] != labels.shape[:1]:
            raise ValueError(f"{self.name} needs a target for each row of {scores.shape} but got {labels.shape}.")
        return scores, labels

    def _checked(self, scores: np.ndarray, labels: np.ndarray) -> float:
        return math.nan if not len(scores) or np.isnan(scores).any() else float(self._value(scores, labels))

    def _value(self, scores: np.ndarray, labels: np.ndarray) -> float:
        raise NotImplementedError


class OfClasses(Collected):
    """One logit a sample, or two scores, is yes or no, and class 1 is judged. Else the classes' values are averaged."""

    def _value(self, scores: np.ndarray, labels: np.ndarray) -> float:
        scores = scores.astype(np.float64).reshape(len(scores), 1) if scores.ndim == 1 else scores.astype(np.float64)
        classes, exclusive = scores.shape[1], scores.size != labels.size
        rows = np.moveaxis(scores, 1, -1).reshape(-1, classes)
        if not exclusive:
            truth, chosen = np.moveaxis(labels.reshape(scores.shape), 1, -1).reshape(rows.shape) > 0.5, rows > 0
        elif labels.size != len(rows) or ((labels >= classes) | ((labels < 0) & (labels != IGNORED))).any():
            raise ValueError(f"{self.name} needs a label from 0 to {classes - 1} for each row of {scores.shape}.")
        else:
            labels, rows = labels.reshape(-1, 1), rows - np.logaddexp.reduce(rows, 1, keepdims=True)
            labels, rows = (one[labels[:, 0] != IGNORED] for one in (labels, rows))
            truth, chosen = labels == np.arange(classes), rows.argmax(1, keepdims=True) == np.arange(classes)
        judged = [1] if exclusive and classes == 2 else range(classes)
        values = [self._of_class(rows[:, one], chosen[:, one], truth[:, one]) for one in judged]
        defined = [value for value in values if not math.isnan(value)]
        return float(np.mean(defined)) if defined else math.nan

    def _of_class(self, scores: np.ndarray, chosen: np.ndarray, truth: np.ndarray) -> float:
        raise NotImplementedError


def _accepted(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The true and the false accepts at each distinct threshold, from above the highest score down."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
    true = np.cumsum(truth[order])[ends]
    return np.append(0, true), np.append(0, ends + 1 - true)


class AUC(OfClasses):
    """The area under the ROC curve: how often a sample of a class scores above one that is not of it.

    >>> training.AUC()([-2.0, 0.5, 0.1, 3.0], [0, 0, 1, 1])
    0.75
    """

    name = "auc"

    def _of_class(self, scores: np.ndarray, chosen: np.ndarray, truth: np.ndarray) -> float:
        true, false = _accepted(scores, truth)
        return np.trapezoid(true / true[-1], false / false[-1]) if true[-1] and false[-1] else math.nan


class AveragePrecision(OfClasses):
    """The mean of the precisions at the thresholds where recall rises, weighted by those rises."""

    name = "average_precision"

    def _of_class(self, scores: np.ndarray, chosen: np.ndarray, truth: np.ndarray) -> float:
        true, false = _accepted(scores, truth)
        return np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1] if true[-1] else math.nan


class F1(OfClasses):
    """The harmonic mean of `Precision` and `Recall`. A class is chosen by the highest score, or by a logit above 0."""

    name = "f1"
    _share_of_recall = 0.5

    def _of_class(self, scores: np.ndarray, chosen: np.ndarray, truth: np.ndarray) -> float:
        count = self._share_of_recall * truth.sum() + (1 - self._share_of_recall) * chosen.sum()
        return (chosen & truth).sum() / count if count else 0.0 if (chosen | truth).any() else math.nan


class Precision(F1):
    """The share of a class's predictions that are right; 0 if it has samples but is never predicted."""

    name, _share_of_recall = "precision", 0.0


class Recall(F1):
    """The share of a class's samples that are found."""

    name, _share_of_recall = "recall", 1.0


class OfEmbeddings(Collected):
    """Compares all pairs of samples by cosine, which is too much work for a training set: only validation has it."""

    def _blocks(self, embeddings: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """For some rows at a time: the cosines with all, whether the labels agree, and the column minus the row."""
        if labels.size != len(labels):
            raise ValueError(f"{self.name} needs one label for each embedding but got the shape {labels.shape}.")
        units, labels = embeddings.reshape(len(labels), -1).astype(np.float32), labels.reshape(-1)
        units /= np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1e-12)
        every = np.arange(len(units), dtype=np.int32)
        for rows in np.array_split(every, min(-(-(len(units) ** 2) // _BLOCK), len(units))):
            yield units[rows] @ units.T, labels[rows, None] == labels, every - rows[:, None]


class RecallAtK(OfEmbeddings):
    """How often one of a sample's `k` nearest others has its label. A sample that is alone in its class is left out."""

    def __init__(self, k: int = 1) -> None:
        if not isinstance(k, numbers.Integral) or k < 1:
            raise ValueError(f"RecallAtK needs a whole k, 1 or more, but got {k!r}.")
        self.k: int = int(k)
        self.name = f"recall@{k}"

    def _value(self, scores: np.ndarray, labels: np.ndarray) -> float:
        hits = []
        for cosines, same, apart in self._blocks(scores, labels):
            nearest = np.where(same & (apart != 0), cosines, -np.inf).max(1, keepdims=True)
            # A tie counts against it, or a model that gives every sample one embedding would look perfect.
            hits += (((cosines >= nearest) & ~same).sum(1) < self.k)[nearest[:, 0] > -np.inf].tolist()
        return float(np.mean(hits)) if hits else math.nan


class TrueAcceptRate(OfEmbeddings):
    """The share of same-label pairs that pass the lowest threshold which at most `far` of the other pairs pass."""

    def __init__(self, far: float = 1e-3) -> None:
        if not 0 <= far < 1:
            raise ValueError(f"TrueAcceptRate needs a false-accept rate from 0 to below 1 but got {far!r}.")
        self.far, self.name, self._threshold = far, f"tar@{far:g}", math.nan

    @property
    def threshold(self) -> float:
        """That cosine, from the latest result. A pair passes if it is above it."""
        return self._threshold

    def _value(self, scores: np.ndarray, labels: np.ndarray) -> float:
        counts = np.unique(labels, return_counts=True)[1]
        others = (len(labels) ** 2 - int(counts @ counts)) // 2
        allowed, genuine, highest = math.floor(round(self.far * others, 6)), [], np.zeros(0, np.float32)
        for cosines, same, apart in self._blocks(scores, labels):
            genuine.append(cosines[same & (apart > 0)])
            highest = np.append(highest, cosines[~same & (apart > 0)])
            if len(highest) > allowed:
                highest = np.partition(highest, -allowed - 1)[-allowed - 1 :]
        self._threshold = float(highest.min()) if others else math.nan
        passes = np.concatenate(genuine) > self.threshold
        return float(passes.mean()) if others and passes.size else math.nan


def by_name(name: str) -> Collected | None:
    """The metric with a name such as "auc", "recall@5" or "tar@1e-4"."""
    if match := re.fullmatch(r"recall@(\d+)|tar@(\d*\.?\d+(?:e-\d+)?)", name):
        return RecallAtK(int(match[1])) if match[1] else TrueAcceptRate(float(match[2]))
    return next((kind() for kind in (AUC, AveragePrecision, F1, Precision, Recall) if kind.name == name), None)
