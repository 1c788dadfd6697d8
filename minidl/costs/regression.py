"""Costs of the distance between numbers, or between distributions."""

from typing import Any

from minidl.backend.core.operators import abs, exp, log, where
from minidl.backend.core.scalar import Scalar
from minidl.costs.cost import Cost
from minidl.tensors.tensor import Tensor


def _squared_error(x: Scalar, y: Scalar) -> Scalar:
    return (x - y) ** 2


class MSE(Cost):
    """The squared error (x − y)²."""

    target_kind = "values"

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms."""
        return self._reduced(_squared_error, prediction, self._paired(prediction, target))


def _absolute_error(x: Scalar, y: Scalar) -> Scalar:
    return abs(x - y)


class L1(Cost):
    """The absolute error |x − y|, with slope 0 where they are equal."""

    target_kind = "values"

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms."""
        return self._reduced(_absolute_error, prediction, self._paired(prediction, target))


def _smooth_l1(
    x: Scalar, y: Scalar, inside: Scalar | None, outside: Scalar | None, beta: Scalar, curve: Scalar, scale: Scalar
) -> Scalar:
    d = x - y if inside is None else inside * (x - y)
    term = scale * where(abs(d) < beta, curve * (d * d), abs(d) - beta * 0.5)
    return term if outside is None else outside * term


class SmoothL1(Cost):
    """scale · outside · f(inside · (x − y)), where f(d) = d²/2β if |d| < β, else |d| − β/2.

    With `reduction="batchmean"` it is the box loss of Detectron.
    """

    target_kind = "values"

    def __init__(self, beta: float = 1.0, scale: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.beta, self.scale = self._number("beta", beta, 0), self._number("scale", scale)

    def forward(
        self, prediction: Tensor, target: Tensor, inside_weight: Any = None, outside_weight: Any = None
    ) -> Tensor:
        """The reduced terms. The weights broadcast to the prediction's shape."""
        target = self._paired(prediction, target)
        inside = self._factor("inside_weight", inside_weight, prediction)
        outside = self._factor("outside_weight", outside_weight, prediction)
        curve = 0.5 / self.beta if self.beta else 0.0
        return self._reduced(_smooth_l1, prediction, target, inside, outside, self.beta, curve, self.scale)


class Huber(SmoothL1):
    """d²/2 where |d| < δ, else δ(|d| − δ/2), for d = x − y."""

    def __init__(self, delta: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.delta = self.beta = self.scale = self._number("delta", delta, 1e-30)


def _kl_divergence(x: Scalar, y: Scalar, log_target: bool) -> Scalar:
    p, log_p = (exp(y), y) if log_target else (y, log(y))
    return where(p == 0, 0, p * (log_p - x))


class KLDivergence(Cost):
    """y(ln y − x), for log-probabilities x and probabilities y; 0 where y is 0. With `log_target`, the target is ln y.

    `reduction="batchmean"` gives the mean divergence of the rows.
    """

    def __init__(self, reduction: str = "mean", *, log_target: bool = False) -> None:
        super().__init__(reduction)
        self.log_target = log_target

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms."""
        return self._reduced(_kl_divergence, prediction, self._paired(prediction, target), bool(self.log_target))
