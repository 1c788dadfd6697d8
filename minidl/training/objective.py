"""A batch's loss; what it weighs in a mean over batches or ranks; and the mistakes that the costs' reports show."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from minidl import costs
from minidl.autograd.modes import autocast, no_grad
from minidl.autograd.undoing import gathering
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.operators import clip, where
from minidl.costs.reports import Report, listening, report
from minidl.data.parts import each, first
from minidl.modules.modes import in_mode
from minidl.modules.module import Module
from minidl.tensors.tensor import Tensor

# The batch's weighting, the pairs that `Trainer.loss` gave its cost, and the divisors that the weighting led to.
_measuring: ContextVar[tuple[Weighting | None, list[tuple[Any, Any]], list[Any]]] = ContextVar("measuring")


class Learner(Protocol):
    """A `Trainer`'s public settings. They are read when needed, since a callback may replace any of them."""

    model: Module
    cost: Any
    optimizer: Any
    scaler: Any
    scheduler: Any
    schedule_every: str | None
    schedule_monitor: str | None
    precision: str
    max_grad_norm: float | None
    accumulate: int

    @property
    def group(self) -> Any: ...

    def loss(self, x: Any, y: Any) -> Tensor: ...


class Weighting(NamedTuple):
    """Each row's weight, and its own share of a mixture with its partner in the reversed batch. Either may be None."""

    weights: Tensor | None
    shares: Tensor | None


class Outcome(NamedTuple):
    """A batch's loss, and what it was divided by, or None for a sum.

    `cost` is the one that judged the target, even inside a wrapper. `pair` is the prediction and target, if known.
    """

    loss: Tensor
    weight: Array | float | None
    cost: Any
    report: Report | None
    pair: tuple[Any, Any] | None


def modules_of(learner: Learner) -> dict[str, Module]:
    """The model, and the cost if it is a module."""
    return {name: one for name, one in (("model", learner.model), ("cost", learner.cost)) if isinstance(one, Module)}


def sharing_ranks(cost: Any) -> int:
    """Over how many ranks a cost shares out its classes. Each of them gets the loss of the whole batch."""
    return getattr(getattr(cost, "group", None), "size", 1)


def call(model: Module, x: Any) -> Any:
    """The model's output. A tuple's members are its arguments, and so are a dict's if it takes them by those names."""
    if isinstance(x, Mapping):
        try:
            inspect.signature(model.forward).bind(**x)
        except TypeError:
            return model(first(x) if len(x) == 1 else x)
        return model(**x)
    return model(*x) if isinstance(x, tuple) else model(x)


def cost_of(cost: Any, prediction: Any, y: Any) -> Tensor:
    """A prediction's cost, with the weights of the batch that `measure` was given."""
    weighting, pairs, divisors = _measuring.get((None, [], []))
    pairs.append((prediction, y))
    if weighting is None:
        return judged(cost, prediction, y)
    loss, divisor = weighted_loss(cost, prediction, y, weighting)
    divisors.append(divisor)
    return loss


def measure(learner: Learner, x: Any, y: Any, weighting: Weighting | None, needs_prediction: bool) -> Outcome:
    """Run `learner.loss` in its precision."""
    pairs: list[tuple[Any, Any]] = []
    divisors: list[Any] = []
    token = _measuring.set((weighting, pairs, divisors))
    try:
        with autocast(learner.precision), listening() as reports, gathering() as loose:
            loss = learner.loss(x, y)
    finally:
        _measuring.reset(token)
    if weighting is not None and not divisors:
        raise ValueError("sample_weight, mixup and cutmix act in Trainer.loss, so call super().loss(x, y) in your own.")
    if not isinstance(loss, Tensor) or loss.size != 1:
        found = f"has the shape {loss.shape}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
        raise ValueError(f'Trainer needs a tensor of one number as the loss, but it {found}. Use reduction="mean".')
    for kept in loose:
        kept.hang(loss._edge, loss.data)
    if needs_prediction and not pairs:
        with no_grad(), autocast(learner.precision), in_mode(False, learner.model):
            pairs.append((call(learner.model, x), y))
    # Costs of different targets have no common divisor, so their sum counts as a mean over the rows.
    alike = all(_same_values(one.target, reports[0].target) for one in reports)
    report = next((one for one in reports if alike or _same_values(one.target, first(y))), None)
    cost, weight = learner.cost if report is None else report.cost, first(x).shape[0]
    if getattr(learner.cost, "reduction", None) == "sum" or (
        report and report.loss is loss and cost.reduction == "sum"
    ):
        weight = None
    elif report and weight and cost.reduction == "mean" and (alike or cost is learner.cost):
        weight = report.divisor
    return Outcome(loss, divisors[0] if divisors else weight, cost, report, pairs[0] if pairs else None)


def _same_values(target: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and (target.data.buffer, target.size) == (other.data.buffer, other.size)


def judged(cost: Any, prediction: Any, y: Any) -> Tensor:
    """The cost of a prediction. The members of a tuple `y` are its arguments."""
    return cost(prediction, *(y if isinstance(y, tuple) else () if y is None else (y,)))


def weighted_loss(cost: Any, prediction: Any, y: Any, weighting: Weighting) -> tuple[Tensor, Any]:
    """The loss and its divisor, or None for a sum. A row of weight 2 counts as that row twice."""
    if sharing_ranks(cost) > 1:
        raise NotImplementedError("sample_weight, mixup and cutmix do not work with a cost that several ranks share.")
    weights, shares = weighting
    parts = [(y, weights)]
    if shares is not None:
        own = 1.0 if weights is None else weights
        parts = [(y, shares * own), (each(_reversed, y), (1 - shares) * _reversed(own))]
    reduction = getattr(cost, "reduction", None)
    total: Any = 0
    divisor: Any = 0
    reported = []
    for target, factors in parts:
        assert factors is not None
        with listening() as reports:
            terms = _terms(cost, prediction, target, len(factors))
        factors = factors.reshape(-1, *[1] * (terms.ndim - 1))
        total = total + where(factors == 0, 0, terms * factors).sum()
        counts: Any = 1.0 if reduction == "batchmean" else terms.size / max(len(terms), 1)
        if reduction == "mean" and reports and reports[-1].classes:
            labels = reports[-1].target.astype(dtypes.int64).reshape(terms.shape)
            counts = labels != getattr(cost, "ignore_index", -100)
            if isinstance(cost, costs.CrossEntropy) and cost.weight is not None:
                counts = counts * cost.weight[clip(labels, 0, len(cost.weight) - 1)]
        divisor = divisor + (factors * counts).sum().detach()
        reported.append(reports)
    loss, divisor = (total, None) if reduction == "sum" else (total / where(divisor == 0, 1, divisor), divisor.data)
    for one in reported[0]:
        report(one.cost, loss, divisor, *one[3:])
    return loss, divisor


def _reversed(rows: Any) -> Any:
    return rows[::-1] if isinstance(rows, Tensor) else rows


def _terms(cost: Any, prediction: Any, y: Any, rows: int) -> Tensor:
    reduction = getattr(cost, "reduction", None)
    try:
        if reduction is not None:
            cost.reduction = "none"
        terms = judged(cost, prediction, y)
    finally:
        if reduction is not None:
            cost.reduction = reduction
    if terms.shape[:1] != (rows,):
        raise ValueError(
            f"sample_weight, mixup and cutmix need a loss for each of the {rows} rows, but the cost gives the shape "
            f"{terms.shape}. Use one of minidl.costs, or a function that does not reduce."
        )
    return terms


class LabelCheck:
    """Checks whole target arrays, by their names, as soon as a cost has reported what it takes."""

    def __init__(self) -> None:
        self._arrays: Mapping[str, np.ndarray] = {}
        self._rule: tuple[str, int, int | None] | None = None

    def accepts(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Take the targets of a new run, and say whether they suit the latest report."""
        self._arrays = arrays
        return self._rule is None or not any(self._mistakes(*self._rule))

    def check(self, report: Report, target: Any) -> None:
        """Raise if the cost was given `target` unchanged, and would refuse a label of the whole data set."""
        rule = type(report.cost).__name__, report.classes, getattr(report.cost, "ignore_index", None)
        has_labels = report.classes or report.cost.target_kind == "binary"
        if has_labels and rule != self._rule and _same_values(report.target, target):
            for mistake in self._mistakes(*rule):
                raise ValueError(mistake)
            self._rule = rule

    def _mistakes(self, cost: str, classes: int, ignored: int | None) -> Iterator[str]:
        for name, array in self._arrays.items():
            values = array if ignored is None else array[array != np.int64(ignored)]
            broken = values[values != np.floor(values)][:1] if dtypes.is_float(values.dtype) else []
            for value in map(float, (values.max(), values.min(), *broken) if values.size else ()):
                if (0 <= value < classes and value.is_integer()) if classes else 0 <= value <= 1:
                    continue
                found = f"{name} holds the label {value:.10g}"
                row = f"The first is in row {np.argwhere(array == value)[0, 0]}."
                if not classes:
                    yield f"{found}, but {cost} needs 0 to 1. {row}"
                else:
                    yield (
                        f"{found}, which is out of range: with {classes} classes a label is a whole number in "
                        f"[0, {classes}). {row} Give the model an output for each class, or renumber the labels with "
                        f"classes, y = np.unique(labels, return_inverse=True).{' Or use BCE.' * (classes == 1)}"
                    )


def warn_of_probabilities(cost: Any, prediction: Tensor) -> None:
    """Warn if a cost that takes raw scores is given the result of a softmax or sigmoid."""
    if cost.target_kind not in ("classes", "binary"):
        return
    source = prediction if prediction._base is None else prediction._base
    last = source._edge[0].name.capitalize() if source._edge is not None else None
    if last in ("Softmax", "Sigmoid"):
        warnings.warn(
            f"The model ends in {last}, but {type(cost).__name__} takes raw scores (logits), so it will learn badly. "
            f"Remove the final {last}.",
            stacklevel=2,
        )
