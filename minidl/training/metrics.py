"""Metrics that add up on the device, inside the step, and the tally of an epoch's loss and metrics."""

from __future__ import annotations

import copy
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from minidl.autograd.modes import no_grad
from minidl.autograd.observing import Application, observe
from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import Array, from_host
from minidl.backend.core.compute import Table, compute, position
from minidl.backend.core.device import Device
from minidl.backend.core.operators import where
from minidl.backend.core.reductions import sum_of
from minidl.backend.core.scalar import Scalar, TableSymbol
from minidl.costs import ProbabilityBCE
from minidl.costs.reports import listening
from minidl.data.parts import each, first
from minidl.tensors.tensor import Tensor, require_tensor
from minidl.training import judging
from minidl.training.objective import Outcome, sharing_ranks
from minidl.training.ranks import Ranks

_judge: ContextVar[Any] = ContextVar("judge", default=None)  # The cost of the batch that metrics are counting.


def _add(total: Scalar, count: Scalar, value: Scalar, weight: Scalar | None, is_mean: bool) -> tuple[Scalar, Any]:
    value = value.astype(dtypes.float64)
    if weight is None:
        return total + value, 0
    return total + (where(weight == 0, 0, value * weight) if is_mean else value), count + weight


def _add_loss(total: Scalar, count: Scalar, step_total: Any, step_count: Any, *batch: Any) -> tuple[Any, ...]:
    return *_add(total, count, *batch), *_add(step_total, step_count, *batch)


class _Totals:
    """A float64 sum and count, and the same of the latest step, on the device that adds to them."""

    def __init__(self) -> None:
        self._pair: Any = np.zeros(4)

    def add(self, value: Array, weight: Array | float | None, is_mean: bool, first: bool | None = None) -> None:
        """Count `weight` more terms, of which `value` is the mean or the sum. With None, keep only a sum.

        Given whether the batch is the `first` of its step, the step's own sums are kept too.
        """
        pair = self._on(value.buffer.device)
        cells, weight = [pair[0], pair[1]], weight.reshape(()) if isinstance(weight, Array) else weight
        if first is None:
            compute(_add, *cells, value.reshape(()), weight, is_mean, out=cells)
        else:
            own = [pair[2], pair[3]]
            compute(
                _add_loss, *cells, *([0.0, 0.0] if first else own), value.reshape(()), weight, is_mean, out=cells + own
            )

    def get(self, of_step: bool = False) -> np.ndarray:
        """The sum and the count. Waits for the device."""
        return np.array(self._pair).reshape(2, 2)[int(of_step)]

    def set(self, values: Any) -> None:
        """Replace the sum and the count."""
        self._pair[:2] = values

    def _on(self, device: Device) -> Array:
        if not isinstance(self._pair, Array) or self._pair.buffer.device is not device:
            with recording.paused():
                self._pair = from_host(np.array(self._pair), device)
        return self._pair


def _sums(term: Scalar, weight: Scalar | None) -> list[Scalar]:
    term = term.astype(dtypes.float64 if term.dtype == dtypes.float64 else dtypes.float32)
    if weight is None:
        return [sum_of(term)]
    return [sum_of(where(weight == 0, 0, term * weight)), sum_of(weight.astype(term.dtype))]


class Mean:
    """A metric that is the mean of some terms. `Trainer` adds them up inside its compiled step, with no host read.

    Give the function `terms(prediction, target)`, or define that method in a subclass. It is made of tensor operations.
    """

    def __init__(self, terms: Callable[[Any, Any], Any] | None = None, name: str | None = None) -> None:
        self._function = terms
        self.name = name or _snake_case(getattr(terms, "__name__", type(self).__name__))

    def terms(self, prediction: Any, target: Any) -> Any:
        """A batch's terms; or a pair of the terms and their weights; or one number, which is the batch's mean."""
        if getattr(self, "_function", None) is None:
            raise NotImplementedError(f"{type(self).__name__} has no terms. Define terms(self, prediction, target).")
        return self._function(prediction, target)  # type: ignore[misc]

    def reset(self) -> None:
        """Forget all batches."""
        _totals_of(self).set(0)

    def update(self, prediction: Any, target: Any) -> None:
        """Add a batch."""
        counted = _counted(_judge.get(), first(prediction), first(target))
        with listening() as reports, nullcontext() if counted is None else observe(partial(_mean_of, counted)):
            found = self.terms(prediction, target)
        terms, weights = found if isinstance(found, tuple) else (found, None)
        if not isinstance(terms, Tensor):
            raise TypeError(
                f"The metric {_name_of(self)} must return a tensor but gave a {type(terms).__name__}. "
                "For a metric on the host, write a class with reset, update and compute."
            )
        _refuse_table(self, terms, first(prediction), first(target))
        if counted is not None and not terms.ndim and weights is None:
            weights = counted.sum()
        elif counted is not None and terms.ndim and terms.size == counted.size:
            weights = counted.reshape(terms.shape) if weights is None else weights * counted.reshape(terms.shape)
        totals = _totals_of(self)
        if reports and reports[-1].loss is terms and reports[-1].cost.reduction == "mean":
            totals.add(terms.data, reports[-1].divisor, is_mean=True)
        elif not terms.ndim:
            totals.add(terms.data, first(prediction).shape[0] if weights is None else weights.data, is_mean=True)
        elif terms.size:
            operands = (terms.data, None if weights is None else weights.data)
            total, *count = compute(_sums, *operands, axis=tuple(range(terms.ndim)))
            totals.add(total, count[0] if count else terms.size, is_mean=False)

    def compute(self) -> float:
        """The mean since `reset`, or NaN if there were no terms. Waits for the device."""
        total, count = _totals_of(self).get().tolist()
        return total / count if count else float("nan")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_totals"}  # A copy starts from nothing.


def _counted(cost: Any, prediction: Any, target: Any) -> Tensor | None:
    """Which labels the cost does not ignore; None if the target is not such labels."""
    ignored = getattr(cost, "ignore_index", None)
    labels = isinstance(target, Tensor) and target.ndim and target.shape != getattr(prediction, "shape", None)
    return target.astype(dtypes.int64) != ignored if labels and ignored is not None else None


def _mean_of(counted: Tensor, application: Application) -> None:
    """Have a metric's own mean of a value for each label leave out the ignored ones."""
    if application.operation == "reduced" and application.arguments["name"] == "mean":
        (values,), (mean,) = application.inputs, application.outputs
        if mean.size == 1 and values.shape in (counted.shape, (counted.size,)):
            kept = where(counted.reshape(values.shape), values.astype(dtypes.wide(mean.dtype)), 0)
            mean.copy_(kept.sum() / counted.sum())


def _totals_of(metric: Mean) -> _Totals:
    """Made on demand, so that a subclass need not call the constructor."""
    return vars(metric).get("_totals") or vars(metric).setdefault("_totals", _Totals())


def _refuse_table(metric: Mean, terms: Tensor, prediction: Any, target: Any) -> None:
    """Costs pair a column with a vector, but a metric's own arithmetic broadcasts them."""
    shapes = [getattr(one, "shape", None) for one in (prediction, target)]
    rows = len(terms) if terms.ndim == 2 else 0
    if rows > 1 and terms.shape == (rows, rows) and (rows,) in shapes and (rows, 1) in shapes:
        raise ValueError(
            f"The metric {_name_of(metric)} broadcast the prediction {shapes[0]} against the target {shapes[1]}, "
            f"into {terms.shape} terms. Use target.reshape(prediction.shape) in it."
        )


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
        if getattr(_judge.get(), "target_kind", None) == "identities":
            raise ValueError("Accuracy needs class scores, but under PartialFC the model gives embeddings. Drop it.")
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


class BinaryAccuracy(Mean):
    """The share of logits that are above 0 exactly where their targets, in [0, 1] or ±1, are above 0.5."""

    def __init__(self) -> None:
        super().__init__(name="accuracy")

    def terms(self, prediction: Any, target: Any) -> Tensor:
        """Whether each decision is right."""
        return _agreement(self, *_pair(self, prediction, target))


class _AccuracyByCost(Accuracy):
    """What the names "accuracy" and "top5" mean, which depends on the cost's kind of target."""

    def terms(self, prediction: Any, target: Any) -> Any:
        (scores, labels), kind = _pair(self, prediction, target), getattr(_judge.get(), "target_kind", None)
        if (kind == "binary" or _even_odds(_judge.get())) and self.k == 1:
            return _agreement(self, scores, labels)
        if kind == "values" and scores.shape[1:2] in ((), (1,)):
            raise ValueError(
                f"{self.name} has no classes to choose from in a regression's prediction of shape {scores.shape}. "
                "Use a metric such as costs.L1(), or a function of the prediction and the target with a threshold."
            )
        return Accuracy(self.k, getattr(_judge.get(), "ignore_index", -100)).terms(scores, labels)


def _pair(metric: Mean, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    for value in (first(prediction), first(target)):
        require_tensor(f"The metric {metric.name}", value)
    return first(prediction).detach(), first(target)


def _even_odds(cost: Any) -> float:
    """The score above which a yes-or-no prediction means yes."""
    return 0.5 if isinstance(cost, ProbabilityBCE) else 0


def _agreement(metric: Mean, scores: Tensor, target: Tensor) -> Tensor:
    if scores.size != target.size:
        raise ValueError(f"{metric.name} needs a target for each of the scores {scores.shape} but got {target.shape}.")
    return (scores > _even_odds(_judge.get())) == (target.reshape(scores.shape) > 0.5)


def named_metrics(given: Any) -> dict[str, Any]:
    """Metric objects by their keys in the history, from what `Trainer` takes as `metrics`."""
    if isinstance(given, Mapping):
        pairs = [(str(name), _metric(one)) for name, one in given.items()]
    else:
        listed = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
        made = [_metric(one) for one in listed]
        pairs = [(one if isinstance(one, str) else _name_of(metric), metric) for one, metric in zip(listed, made)]
    names = ["loss", *(name for name, _ in pairs)]
    if len(set(names)) < len(names):
        raise ValueError(f"The loss and the metrics need different names but have {names}. Pass a dict of metrics.")
    return dict(pairs)


def _metric(given: Any) -> Any:
    if isinstance(given, str):
        if match := re.fullmatch(r"accuracy|top[-_]?(\d+)(?:_accuracy)?", given):
            return _AccuracyByCost(int(match[1] or 1))
        if (metric := judging.by_name(given)) is not None:
            return metric
        raise ValueError(
            f'There is no metric {given!r}. Use "accuracy", "top5", "auc", "average_precision", "precision", "recall", '
            '"f1", "recall@1", "tar@1e-3" or other numbers in those, a function or an object.'
        )
    if isinstance(given, type):
        raise TypeError(f"A metric must be an object but is the class {given.__name__}. Call it: {given.__name__}().")
    if all(hasattr(given, method) for method in ("reset", "update", "compute")):
        return given
    if callable(given):
        return Mean(given, None if hasattr(given, "__name__") else _name_of(given))
    raise TypeError(f"A metric is a name, a function, or an object with reset, update and compute, but got {given!r}.")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).strip("_<>").lower()


def _name_of(metric: Any) -> str:
    return getattr(metric, "name", None) or _snake_case(type(metric).__name__)


class Tally:
    """The loss and each `Mean` add up inside the step. Other metrics get the step's prediction and target after it."""

    def __init__(self, metrics: Mapping[str, Any], ranks: Ranks, has_loss: bool = True) -> None:
        self.metrics, self._ranks, self.has_loss = dict(metrics), ranks, has_loss
        self._totals = {name: _totals_of(one) for name, one in metrics.items() if isinstance(one, Mean)}
        self._totals["loss"] = _Totals()

    def reset(self) -> None:
        """Start from nothing."""
        self._totals["loss"].set(0)
        for metric in self.metrics.values():
            metric.reset()

    @contextmanager
    def on_copies(self) -> Iterator[None]:
        """Count in copies of the metrics that run on the host, for a while in which an epoch needs them as they are."""
        before, self.metrics = self.metrics, self.metrics | copy.deepcopy(self._outside())
        try:
            yield
        finally:
            self.metrics = before

    @no_grad()
    def add(self, outcome: Outcome, first_of_step: bool | None = None) -> Any:
        """Count a batch, inside a step. Returns None, or what `add_outside` needs after the step."""
        loss, summed = outcome.loss.data, outcome.weight is None
        repeats = min(sharing_ranks(outcome.cost), self._ranks.size) if summed else 1  # The ranks that have one sum.
        self._totals["loss"].add(loss if repeats == 1 else loss / repeats, outcome.weight, True, first_of_step)
        return self.show(*outcome.pair, outcome.cost) if self.metrics and outcome.pair is not None else None

    def show(self, prediction: Any, target: Any, cost: Any) -> Any:
        """The metrics' part of `add`."""
        pair, token = (each(widened, prediction), each(widened, target)), _judge.set(cost)
        try:
            for name in filter(self._totals.__contains__, self.metrics):
                self.metrics[name].update(*pair)
        finally:
            _judge.reset(token)
        return (*pair, _counted(cost, *map(first, pair)), _even_odds(cost)) if self._outside() else None

    def add_outside(self, batch: tuple[Any, Any, Tensor | None, float]) -> None:
        """Show the whole batch to the metrics that run on the host, without the rows whose one label is ignored."""
        *whole, counted = (each(self._ranks.joined, one) for one in batch[:3])
        if counted is not None and counted.size == len(counted):
            rows = np.flatnonzero(counted.numpy())
            if not len(rows):
                return
            if len(rows) < len(counted):
                whole = [each(lambda one: one[rows] if getattr(one, "ndim", 0) else one, part) for part in whole]
        for metric in self._outside().values():
            prediction, target = whole
            if batch[3] and isinstance(metric, judging.F1):
                prediction = first(prediction) - batch[3]
            if counted is not None and counted.size > len(counted) and isinstance(metric, judging.OfClasses):
                target = np.where(counted.numpy(), first(target).numpy().astype(np.int64), judging.IGNORED)
            metric.update(prediction, target)

    def loss(self) -> float:
        """The loss so far, over all ranks. Waits for the device."""
        total, count = self._ranks.stacked(self._totals["loss"].get()).sum(axis=0).tolist()
        return total / (count or 1)

    def step_loss(self) -> float:
        """The latest step's loss on this rank. Waits for the device."""
        total, count = self._totals["loss"].get(of_step=True).tolist()
        return total / (count or 1)

    def results(self) -> dict[str, float]:
        """The loss and the metrics over all ranks, after which the tally must be reset."""
        results = {"loss": self.loss()} if self.has_loss else {}
        for name, metric in self.metrics.items():
            if name in self._totals and self._ranks.size > 1:
                self._totals[name].set(self._ranks.stacked(self._totals[name].get()).sum(axis=0))
            results[name] = float(metric.compute())
        return results

    def state_dict(self) -> dict[str, Any]:
        """Every rank's sums, and the state of the other metrics that have any."""
        sums = {name: self._ranks.stacked(totals.get()) for name, totals in self._totals.items()}
        others = {name: one.state_dict() for name, one in self._outside().items() if hasattr(one, "state_dict")}
        return {"sums": sums, "others": others}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave, on any number of ranks."""
        self.reset()
        for name in self._totals.keys() & saved["sums"].keys():
            self._totals[name].set(np.asarray(saved["sums"][name])[self._ranks.rank :: self._ranks.size].sum(axis=0))
        for name in self._outside().keys() & saved["others"].keys():
            self.metrics[name].load_state_dict(saved["others"][name])

    def _outside(self) -> dict[str, Any]:
        return {name: one for name, one in self.metrics.items() if name not in self._totals}


def widened(value: Any) -> Any:
    """A tensor detached, and in 32 bits or more."""
    return value.detach().astype(dtypes.wide(value.dtype)) if isinstance(value, Tensor) else value
