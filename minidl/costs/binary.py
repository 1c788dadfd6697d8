"""Costs that take each score as a yes-or-no decision of its own."""

from typing import Any

from minidl.backend.core.compute import position
from minidl.backend.core.operators import detached, exponent, fast_exp, isfinite, log, log1p, maximum, relu, where
from minidl.backend.core.scalar import Scalar
from minidl.costs.cost import Cost
from minidl.costs.rows import read_labels
from minidl.tensors.scattering import refuse_where
from minidl.tensors.tensor import Tensor


def _tail(x: Scalar) -> Scalar:
    # exp(−|x|). At 0, `abs` has slope 0; this takes the same side as the other choices on x > 0, so the kinks cancel.
    return fast_exp(where(x > 0, -x, x))


def _bce(x: Scalar, y: Scalar, pos_weight: Scalar | None) -> Scalar:
    positive = y if pos_weight is None else pos_weight * y
    steepness = where(x > 0, 1 - y, -positive)
    line, bend = steepness * where((steepness == 0) & ~isfinite(x), 0, x), log1p(_tail(x))
    return line + (bend if pos_weight is None else (1 - y + positive) * bend)


class BCE(Cost):
    """Binary cross entropy of logits x: max(x, 0) − xy + ln(1 + exp(−|x|)), for y in [0, 1]. 0·∞ counts as 0.

    Args:
        pos_weight: A factor on the part −y ln σ(x), which broadcasts: a number, or one for each class.
    """

    target_kind = "binary"
    pos_weight: Tensor | None

    def __init__(self, pos_weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self._register_weights("pos_weight", pos_weight)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms."""
        target = self._paired(prediction, target)
        return self._reduced(_bce, prediction, target, self._factor("pos_weight", self.pos_weight, prediction))


def _probability_bce(p: Scalar, y: Scalar, weight: Scalar | None) -> Scalar:
    fixed = detached(p)
    value = -y * maximum(log(fixed), -100) - (1 - y) * maximum(log1p(-fixed), -100)
    # The floors would leave a sure and wrong prediction no slope, so the slope is added apart, as a term that is 0.
    term = value + (p - fixed) * detached((p - y) / maximum(p * (1 - p), 1e-12))
    term = where((p > 1e-12) & (p < 1 - 1e-6), -y * log(p) - (1 - y) * log1p(-p), term)
    return term if weight is None else weight * term


class ProbabilityBCE(Cost):
    """−w(y ln p + (1 − y) ln(1 − p)) of probabilities p, with no logarithm below −100. `BCE` of logits is more exact.

    Args:
        weight: The factor w, which broadcasts.
    """

    weight: Tensor | None

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self._register_weights("weight", weight)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms."""
        target = self._paired(prediction, target)
        message = "ProbabilityBCE needs probabilities in [0, 1] but got {value}. For logits, use BCE."
        refuse_where((prediction < 0) | (prediction > 1), prediction, message)
        return self._reduced(_probability_bce, prediction, target, self._factor("weight", self.weight, prediction))


def focus(miss: Scalar, gamma: Any) -> Scalar:
    """miss ** gamma. The floor keeps the slope finite for gamma < 1, and acts only on terms that are 0 to rounding."""
    return where(miss < 1e-18, 1e-18, miss) ** gamma


def _sigmoid_focal(x: Scalar, y: Scalar, alpha: Scalar | None, gamma: Any) -> Scalar:
    agreement, tail = where(x > 0, y, 1 - y), _tail(x)
    miss = (where(x > 0, 1 - y, y) + agreement * tail) / (1 + tail)
    term = focus(miss, gamma) * _bce(x, y, None)
    return term if alpha is None else (alpha * y + (1 - alpha) * (1 - y)) * term


class SigmoidFocal(Cost):
    """RetinaNet's focal loss of logits: (αy + (1 − α)(1 − y)) · (1 − p)^γ · BCE, with p = yσ(x) + (1 − y)σ(−x).

    `alpha=None` leaves out the first factor.
    """

    target_kind = "binary"

    def __init__(self, alpha: float | None = 0.25, gamma: float = 2.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.alpha = None if alpha is None else self._number("alpha (or None)", alpha, 0, 1)
        self.gamma = self._number("gamma", gamma, 0)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms."""
        target = self._paired(prediction, target)
        return self._reduced(_sigmoid_focal, prediction, target, self.alpha, exponent(self.gamma))


def _hinge(x: Scalar, y: Scalar, margin: Scalar, squared: bool) -> Scalar:
    shortfall = relu(margin - where(y if y.dtype == bool else y > 0, x, -x))
    return shortfall * shortfall if squared else shortfall


def _one_against_rest(x: Scalar, place: Scalar, index: Scalar, margin: Scalar, squared: bool) -> Scalar:
    return _hinge(x, place == index, margin, squared)


class Hinge(Cost):
    """max(0, margin − xy), or its square, with slope 0 at the kink.

    Targets of the scores' shape are ±1, and 0 counts as −1. Class indices (N,) against scores (N, C), C > 1, mean one
    against the rest: y is 1 for the label and −1 elsewhere.
    """

    target_kind = "classes"

    def __init__(self, margin: float = 1.0, squared: bool = False, *, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.margin, self.squared = self._number("margin", margin), squared

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms, one for each score."""
        target, shape = self._target(prediction, target), prediction.shape
        settings = (self.margin, bool(self.squared))
        if len(shape) == 2 and shape[1] > 1 and target.shape in (shape[:1], (shape[0], 1)):
            labels = read_labels(type(self).__name__, shape, target)
            operands = (position(shape, 1), labels.indices, *settings)
            reduced = self._reduce(_one_against_rest, prediction, *operands, indices=2)
            return self._reported(*reduced, prediction, target, shape[1])
        return self._reduced(_hinge, prediction, self._paired(prediction, target), *settings)
