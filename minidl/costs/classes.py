"""Costs of a softmax over classes."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

from minidl.autograd.modes import modes, no_grad
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, identity, position
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.operators import (
    acos,
    clip,
    cos,
    detached,
    exponent,
    fast_exp,
    floor,
    isfinite,
    log,
    maximum,
    rsqrt,
    sigmoid,
    softplus,
    where,
)
from minidl.backend.core.reductions import softmax_of, sum_of
from minidl.backend.core.scalar import Scalar
from minidl.costs.binary import focus
from minidl.costs.cost import Cost
from minidl.costs.rows import Labels, log_odds_against, over_ranks, read_labels, reduce_rows, row_statistics
from minidl.distributed.group import Group, checked_group
from minidl.tensors.elementwise import apply, evaluate
from minidl.tensors.operation import with_gradient
from minidl.tensors.tensor import Tensor


class _ClassCost(Cost):
    """What the costs of scores (N, C, ...) share. One row of scores (C,) counts as a batch of one."""

    target_kind = "classes"

    def __init__(self, ignore_index: int, reduction: str) -> None:
        super().__init__(reduction)
        self.ignore_index = operator.index(ignore_index)

    def _batch(self, scores: Tensor, target: Any, least: int = 1) -> tuple[Tensor, Tensor]:
        target = self._target(scores, target)
        if (
            scores.ndim == 1
            and target.shape in ((), scores.shape)
            and (not target.shape or dtypes.is_float(target.dtype))
        ):
            scores, target = scores.unsqueeze(0), target.unsqueeze(0)
        if scores.ndim < 2 or scores.shape[1] < least:
            raise ValueError(
                f"{type(self).__name__} needs scores (N, C, ...) with at least one class but got {scores.shape}, "
                f"with a target of shape {target.shape}. For one score a row, use BCE."
            )
        return scores, target

    def _class_weights(self, what: str, weights: Tensor | None, scores: Tensor) -> Array | None:
        if weights is not None and weights.shape != scores.shape[1:2]:
            raise ValueError(
                f"{type(self).__name__} needs one {what} for each of the {scores.shape[1]} classes "
                f"but got the shape {weights.shape}."
            )
        return None if weights is None else self._beside(what, weights, scores).data

    def _labels(
        self,
        shape: Shape,
        dtype: DType,
        target: Tensor,
        weights: Array | None = None,
        mean_of: str = "weights",
        name: str = "",
    ) -> tuple[Labels, Any]:
        """The checked labels, and what the sum of the terms is divided by: None if they are not summed."""
        mean_of = "count" if weights is None else mean_of
        summed = mean_of if self.reduction == "mean" else None
        name = name or type(self).__name__
        labels = read_labels(name, shape, target, self.ignore_index, weights, summed, dtypes.wide(dtype))
        return labels, labels.divisor if summed else self._fixed_divisor(shape)

    def _fixed_divisor(self, shape: Shape) -> float | None:
        return None if self.reduction == "none" else self._divisor((shape[0], *shape[2:]))

    def _unbatched(self, loss: Tensor, prediction: Tensor) -> Tensor:
        return loss.reshape(()) if prediction.ndim == 1 else loss


def _likelihood(x: Scalar, place: Scalar, index: Scalar, weight: Scalar | None) -> Scalar:
    x = x.astype(dtypes.wide(x.dtype))
    return where(place == index, -x if weight is None else -x * weight, 0)


class NLL(_ClassCost):
    """−w·x at the label, for log-probabilities x of shape (N, C, ...). The arguments are `CrossEntropy`'s."""

    weight: Tensor | None

    def __init__(self, weight: Any = None, ignore_index: int = -100, *, reduction: str = "mean") -> None:
        super().__init__(ignore_index, reduction)
        self._register_weights("weight", weight)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms, one for each row."""
        scores, target = self._batch(prediction, target)
        weights = self._class_weights("weight", self.weight, scores)
        labels, divisor = self._labels(scores.shape, scores.dtype, target, weights)
        terms = apply(_likelihood, (scores, position(scores.shape, 1), labels.indices, labels.weights), (1,))
        loss = self._unbatched(reduce_rows(identity, (terms,), divisor), prediction)
        return self._reported(loss, divisor, scores, target, scores.shape[1])


def _cross_entropy(
    top: Scalar,
    rest: Scalar,
    chosen: Scalar,
    index: Scalar,
    weight: Scalar | None,
    total: Scalar | None,
    *smoothing: Scalar,
) -> Scalar:
    surprise = softplus(log_odds_against(top, rest, chosen))
    term = surprise if weight is None else weight * surprise
    if total is not None:
        kept, share, mass = smoothing
        term = kept * term + share * (mass * (surprise + chosen) - total)
    return where(index < 0, 0, term).astype(top.dtype)


def _total_weight(weight: Scalar, dtype: Any) -> Scalar:
    return sum_of(weight.astype(dtype))


def _soft_statistics(x: Scalar, target: Scalar, weight: Scalar | None, kept: Scalar, spread: Scalar) -> list[Scalar]:
    dtype = dtypes.wide(x.dtype)
    share = kept * target.astype(dtype) + spread
    share = share if weight is None else share * weight.astype(dtype)
    return [*softmax_of(x), sum_of(share), sum_of(share * where((share == 0) & ~isfinite(x), 0, x))]


def _soft_cross_entropy(top: Scalar, total: Scalar, mass: Scalar, matched: Scalar) -> Scalar:
    return mass * top - matched + mass * log(total)


class CrossEntropy(_ClassCost):
    """−Σ w·t·ln softmax(x) over axis 1 of raw scores (N, C, ...).

    The target holds class indices (N, ...), or floating probabilities t in the scores' shape.

    Args:
        weight: One w for each class. With indices, "mean" then divides by the labels' summed weights.
        ignore_index: A label whose rows cost nothing and are not counted.
        label_smoothing: ε in t ← (1 − ε)t + ε/C.

    >>> round(costs.CrossEntropy()(md.zeros((2, 10)), md.tensor([3, 7])).item(), 3)  # ln 10
    2.303
    """

    weight: Tensor | None

    def __init__(
        self, weight: Any = None, ignore_index: int = -100, label_smoothing: float = 0.0, *, reduction: str = "mean"
    ) -> None:
        super().__init__(ignore_index, reduction)
        self.label_smoothing = self._number("label_smoothing", label_smoothing, 0, 1)
        self._register_weights("weight", weight)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms, one for each row."""
        scores, target = self._batch(prediction, target)
        weights = self._class_weights("weight", self.weight, scores)
        spread = None if weights is None else weights.reshape(-1, *[1] * (scores.ndim - 2))
        smoothing: tuple[Any, ...] = (1.0 - self.label_smoothing, self.label_smoothing / scores.shape[1])
        if target.shape == scores.shape and dtypes.is_float(target.dtype):
            if scores.shape[1] == 1:
                raise ValueError(
                    f"CrossEntropy got one score a row, {scores.shape}, and the softmax of one score is always 1. "
                    "For yes-or-no targets use BCE; or give the model an output for each class."
                )
            statistics = evaluate(_soft_statistics, (scores, target, spread, *smoothing), (1,), fused=True)
            divisor = self._fixed_divisor(scores.shape)
            loss = self._unbatched(reduce_rows(_soft_cross_entropy, statistics, divisor), prediction)
            return self._reported(loss, divisor, scores, target)
        labels, divisor = self._labels(scores.shape, scores.dtype, target, weights)
        if not self.label_smoothing:
            smoothing, spread = (), None
        elif weights is None:
            smoothing += (float(scores.shape[1]),)
        else:
            smoothing += (compute(_total_weight, weights, dtypes.wide(scores.dtype), axis=(0,)),)
        top, rest, chosen, total = row_statistics(scores, labels.indices, None, bool(smoothing), spread)
        operands = (top, rest, chosen, labels.indices, labels.weights, total, *smoothing)
        loss = self._unbatched(reduce_rows(_cross_entropy, operands, divisor), prediction)
        return self._reported(loss, divisor, scores, target, scores.shape[1])


def _focal(top: Scalar, rest: Scalar, chosen: Scalar, index: Scalar, alpha: Scalar, gamma: Any) -> Scalar:
    odds = log_odds_against(top, rest, chosen)
    return where(index < 0, 0, alpha * focus(sigmoid(odds), gamma) * softplus(odds))


class Focal(_ClassCost):
    """−α(1 − q)^γ ln q, where q is the label's softmax probability over axis 1 of raw scores (N, C, ...).

    Args:
        alpha: A number, one for each class, or None for 1. It does not enter the mean's divisor.
        gamma: How strongly rows that are already right are discounted.
        ignore_index: A label whose rows cost nothing and are not counted.
    """

    alpha: Tensor | float

    def __init__(
        self, alpha: Any = 0.25, gamma: float = 2.0, ignore_index: int = -100, *, reduction: str = "mean"
    ) -> None:
        super().__init__(ignore_index, reduction)
        self.gamma = self._number("gamma", gamma, 0)
        if alpha is None or isinstance(alpha, numbers.Real):
            self.alpha = 1.0 if alpha is None else self._number("alpha", alpha, 0)
        else:
            self._register_weights("alpha", alpha)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms, one for each row."""
        scores, target = self._batch(prediction, target)
        alpha = self.alpha
        weights = self._class_weights("alpha", alpha, scores) if isinstance(alpha, Tensor) else None
        labels, divisor = self._labels(scores.shape, scores.dtype, target, weights, mean_of="count")
        top, rest, chosen, _ = row_statistics(scores, labels.indices)
        operands = (
            top,
            rest,
            chosen,
            labels.indices,
            alpha if weights is None else labels.weights,
            exponent(self.gamma),
        )
        loss = self._unbatched(reduce_rows(_focal, operands, divisor), prediction)
        return self._reported(loss, divisor, scores, target, scores.shape[1])


def _margin_odds(
    top: Scalar,
    rest: Scalar,
    cosine: Scalar,
    margin1: Scalar,
    margin2: Scalar,
    margin3: Scalar,
    scale: Scalar,
    form: str,
) -> Scalar:
    # `change` is 0 with slope 1: it carries the gradient past the clamp, and gives the angle a bounded slope.
    clamped, change = detached(clip(cosine, -1, 1)), cosine - detached(cosine)
    value = clamped + change
    if form != "cosine":
        angle = margin1 * (acos(clamped) - change * rsqrt(maximum((1 - clamped) * (1 + clamped), 1e-6))) + margin2
        value = cos(angle)
        if form == "monotonic":
            turns = floor(angle / math.pi)
            value = where(turns % 2 == 0, value, -value) - 2 * turns
    return log_odds_against(top, rest, scale * (value - margin3))


def _margin_cross_entropy(index: Scalar, *row: Any) -> Scalar:
    return where(index < 0, 0, softplus(_margin_odds(*row)))


def _margin_softmax(
    x: Scalar, place: Scalar, column: Scalar, index: Scalar, top: Scalar, rest: Scalar, *row: Any
) -> Scalar:
    odds, scale = where(index < 0, math.inf, _margin_odds(top, rest, *row)), row[-2]
    others = where(rest == 0, 0, sigmoid(odds) / rest) * fast_exp(x.astype(top.dtype) * scale - top)
    return where(place == column, sigmoid(-odds), others)


def _first_order(grad: Tensor) -> Tensor:
    if modes.taping:
        raise NotImplementedError("MarginCrossEntropy has no second derivative, so create_graph=True cannot pass it.")
    return grad


class MarginCrossEntropy(_ClassCost):
    """Cross entropy of scale·c, for cosines c, with scale·(cos φ − margin3) in the label's place.

    φ = margin1·acos(c) + margin2. The three margins are those of SphereFace, ArcFace and CosFace. The label's cosine
    is clamped to [−1, 1], and its gradient stays finite there. There is no second derivative.

    Args:
        monotonic: Past φ = π the plain formula rewards a worse angle. This uses (−1)ᵏcos φ − 2k, k = ⌊φ/π⌋, instead.
        group: Ranks that each pass all rows and all labels, but only their own slice of the classes. The slices follow
            each other in rank order and may differ in size. Each rank gets the whole loss and its slice's gradient.
        ignore_index: A label whose rows cost nothing and are not counted.
    """

    def __init__(
        self,
        margin1: float = 1.0,
        margin2: float = 0.5,
        margin3: float = 0.0,
        scale: float = 64.0,
        monotonic: bool = False,
        group: Group | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(ignore_index, reduction)
        self.margin1, self.margin2 = self._number("margin1", margin1, 0), self._number("margin2", margin2)
        self.margin3, self.scale = self._number("margin3", margin3), self._number("scale", scale, 0)
        checked_group(type(self).__name__, group)
        self.monotonic, self.group = monotonic, group

    def forward(self, prediction: Tensor, target: Tensor, return_softmax: bool = False) -> Any:
        """The reduced terms; with `return_softmax`, also the softmax with the margin, which has no gradient."""
        name, scale = type(self).__name__, float(self.scale)
        group = checked_group(name, self.group)
        cosines, target = self._batch(prediction, target, least=group.size == 1)
        rows = (cosines.shape[0], *cosines.shape[2:])
        widths = group._agree(f"{name} of {rows} rows", cosines.shape[1])
        labels, divisor = self._labels((rows[0], sum(widths), *rows[1:]), cosines.dtype, target)
        columns = labels.indices - sum(widths[: group.rank]) if group.rank else labels.indices
        top, rest, chosen, _ = row_statistics(cosines, columns, scale)
        loss, operands = self._from_statistics(labels.indices, top, rest, chosen, divisor, group)
        loss = self._reported(self._unbatched(loss, prediction), divisor, cosines, target, sum(widths))
        if not return_softmax:
            return loss
        with no_grad():
            softmax = apply(_margin_softmax, (cosines, position(cosines.shape, 1), columns, *operands))
        return loss, softmax.reshape(prediction.shape)

    def _from_statistics(
        self, indices: Array, top: Tensor, rest: Tensor, chosen: Tensor, divisor: Any, group: Group
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """The loss, from the statistics of this rank's classes, and the operands of its formula."""
        if group.size > 1:
            top, rest, chosen, _ = over_ranks(group, top, rest, chosen)
        form = "cosine" if (self.margin1, self.margin2) == (1, 0) else "monotonic" if self.monotonic else "angle"
        settings = (float(self.margin1), float(self.margin2), float(self.margin3), float(self.scale), form)
        operands = (indices, top, rest, chosen, *settings)
        loss = reduce_rows(_margin_cross_entropy, operands, divisor)
        return with_gradient(type(self).__name__, loss, _first_order), operands
