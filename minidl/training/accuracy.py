"""The share of right answers: among the best classes, or yes or no."""

from __future__ import annotations

import numbers
from typing import Any

from minidl.backend.core import dtypes
from minidl.backend.core.compute import Table, compute, position
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.data.parts import first
from minidl.tensors.tensor import Tensor, require_tensor
from minidl.training.metrics import Mean


def _among_best(
    score: Scalar, row: TableSymbol, place: Scalar, label: Scalar, k: Scalar, ignored: Scalar
) -> tuple[Scalar, Scalar]:
    label = label.astype(dtypes.int64)
    own = row[label]
    # Ties go to the lower class, as in argmax. Written this way round, a NaN is ahead of everything.
    ahead = ~(score <= own) | ((score == own) & (place < label))
    return sum_of(ahead.astype(dtypes.float32)) < k, label != ignored


class Accuracy(Mean):
    """The share of labels that are among the `k` highest of the scores (N, C, ...).

    The target holds class indices, of which `ignore_index` is not counted, or one-hot rows. One score a sample is a
    yes-or-no logit, as in `BinaryAccuracy`.
    """

    def __init__(self, k: int = 1, ignore_index: int = -100) -> None:
        if not isinstance(k, numbers.Integral) or k < 1:
            raise ValueError(f"Accuracy needs a whole k, 1 or more, but got {k!r}.")
        super().__init__(name="accuracy" if k == 1 else f"top{k}")
        self.k: int = int(k)
        self.ignore_index: int = int(ignore_index)

    def terms(self, prediction: Any, target: Any) -> Any:
        """Whether each label is among the best, and whether it counts."""
        scores, labels = _pair(self, prediction, target)
        if scores.ndim < 2 or scores.shape[1] == 1:
            return _agreement(self, scores, labels)
        shape, strides = scores.shape, scores.element_strides
        rows = (shape[0], 1, *shape[2:])
        if labels.shape == shape:
            labels = labels.argmax(axis=1)
        if labels.shape not in (rows, (shape[0], *shape[2:])):
            raise ValueError(f"{self.name} needs a label for each row of the scores {shape} but got {labels.shape}.")
        row = Table(scores.data.restride((*rows, shape[1]), (strides[0], 0, *strides[2:], strides[1])))
        operands = (scores.data, row, position(shape, 1), labels.data.reshape(rows), self.k, self.ignore_index)
        return tuple(map(Tensor, compute(_among_best, *operands, axis=(1,))))


class RegressionAccuracy(Accuracy):
    """What "accuracy" means under a regression cost, where one score a sample is not a logit."""

    def terms(self, prediction: Any, target: Any) -> Any:
        """As in `Accuracy`, for several scores a sample."""
        shape = _pair(self, prediction, target)[0].shape
        if len(shape) < 2 or shape[1] == 1:
            raise ValueError(
                f"{self.name} has no classes to choose from in a regression's prediction of shape {shape}. "
                "Use a metric such as costs.L1(), or a function of the prediction and the target with a threshold."
            )
        return super().terms(prediction, target)


class BinaryAccuracy(Mean):
    """The share of logits that are above 0 exactly where their targets, in [0, 1] or ±1, are above 0.5."""

    def __init__(self) -> None:
        super().__init__(name="accuracy")

    def terms(self, prediction: Any, target: Any) -> Tensor:
        """Whether each decision is right."""
        return _agreement(self, *_pair(self, prediction, target))


def _pair(metric: Mean, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    for value in (first(prediction), first(target)):
        require_tensor(f"The metric {metric.name}", value)
    return first(prediction).detach(), first(target)


def _agreement(metric: Mean, scores: Tensor, target: Tensor) -> Tensor:
    if scores.size != target.size:
        raise ValueError(f"{metric.name} needs a target for each of the scores {scores.shape} but got {target.shape}.")
    return (scores > 0) == (target.reshape(scores.shape) > 0.5)
