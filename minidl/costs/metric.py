"""Costs that draw embeddings of one kind together, and push the others apart."""

from minidl.backend.core.compute import widened
from minidl.backend.core.operators import minimum, relu, where
from minidl.costs.cost import Cost
from minidl.tensors.distances import norm
from minidl.tensors.elementwise import apply
from minidl.tensors.tensor import Tensor


class _DistanceCost(Cost):
    def __init__(self, margin: float, p: float, reduction: str) -> None:
        super().__init__(reduction)
        self.margin, self.p = self._number("margin", margin, 0), float(p)

    def _distance(self, first: Tensor, second: Tensor, eps: float = 0.0) -> Tensor:
        second = self._paired(first, second)
        return norm(apply(widened, (first,)) - second + eps, self.p, -1)


class Triplet(_DistanceCost):
    """max(0, d(anchor, positive) − d(anchor, negative) + margin), where d(a, b) = ‖a − b + eps‖ₚ along the last axis.

    With `swap`, d(positive, negative) takes the place of d(anchor, negative) where it is smaller.
    """

    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False, *, reduction: str = "mean"
    ) -> None:
        super().__init__(margin, p, reduction)
        self.eps, self.swap = self._number("eps", eps, 0), bool(swap)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:  # type: ignore[override]
        """The reduced terms, one for each triplet."""
        near, far = self._distance(anchor, positive, self.eps), self._distance(anchor, negative, self.eps)
        far = minimum(far, self._distance(positive, negative, self.eps)) if self.swap else far
        return self._of_terms(relu(near - far + self.margin), anchor, positive)


class Contrastive(_DistanceCost):
    """The pairwise hinge: d for a pair that belongs together, else max(0, margin − d), where d = ‖a − b‖ₚ.

    `squared` squares each term, as Hadsell, Chopra and LeCun do, though they also halve it.
    """

    def __init__(self, margin: float = 1.0, p: float = 2.0, squared: bool = False, *, reduction: str = "mean") -> None:
        super().__init__(margin, p, reduction)
        self.squared = bool(squared)

    def forward(self, first: Tensor, second: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        """The reduced terms. `target` is 1 for a pair that belongs together, and 0 or −1 for one that does not."""
        distance = self._distance(first, second)
        target = self._paired(distance, target)
        terms = where(target > 0, distance, relu(self.margin - distance))
        return self._of_terms(terms * terms if self.squared else terms, first, target)
