"""The loss of a batch whose rows count unequally: by `sample_weight`, or as parts of mixed images."""

from __future__ import annotations

from typing import Any, NamedTuple

from minidl import costs
from minidl.backend.core import dtypes
from minidl.backend.core.operators import clip, where
from minidl.costs.reports import listening, report
from minidl.data.parts import each
from minidl.tensors.tensor import Tensor


class Weighting(NamedTuple):
    """Each row's weight, and its own share of a mixture with its partner in the reversed batch. Either may be None."""

    weights: Tensor | None
    shares: Tensor | None


def judged(cost: Any, prediction: Any, y: Any) -> Tensor:
    """The cost of a prediction. The members of a tuple `y` are its arguments."""
    return cost(prediction, *(y if isinstance(y, tuple) else () if y is None else (y,)))


def weighted_loss(cost: Any, prediction: Any, y: Any, weighting: Weighting) -> tuple[Tensor, Any]:
    """The loss and its divisor, or None for a sum. A row of weight 2 counts as that row twice."""
    if getattr(getattr(cost, "group", None), "size", 1) > 1:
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
