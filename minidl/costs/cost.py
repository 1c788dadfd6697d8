"""The base of all costs: pairing predictions with targets, reducing terms, and users' own formulas."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

from minidl.autograd import undoing
from minidl.backend.core import dtypes, recording
from minidl.backend.core.array import from_host
from minidl.backend.core.compute import identity
from minidl.backend.core.layout import Shape
from minidl.backend.core.nodes import Node
from minidl.backend.core.operators import Formula
from minidl.backend.core.scalar import Scalar, Traced, argument, as_scalar
from minidl.costs.reports import report
from minidl.functional.inputs import require_number
from minidl.modules.module import Module
from minidl.tensors.creation import tensor
from minidl.tensors.elementwise import apply
from minidl.tensors.tensor import Tensor, edges_of

_REDUCTIONS = ("mean", "sum", "batchmean", "none")


class Cost(Module):
    """How far a prediction is from its target, in float32 (float64 for a float64 prediction).

    A subclass defines the formula `term(self, prediction, target)` for one pair of elements. It becomes one kernel,
    with its gradient.

    Args:
        reduction: "mean" divides the sum of the terms by how many are not ignored, and "batchmean" by the length of
            axis 0. "sum" does not divide, and "none" returns the terms.

    Attributes:
        target_kind: "classes" for raw scores against classes, "binary" for logits against yes or no, "identities" for
            embeddings against classes, "values" for a regression, or None. `Trainer` picks its checks by it.
    """

    reduction: str = "mean"
    target_kind: str | None = None

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reduction" and value not in _REDUCTIONS:
            listed = ", ".join(map(repr, _REDUCTIONS))
            raise ValueError(f"{type(self).__name__} has no reduction {value!r}. Use one of {listed}.")
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not undoing.waiting or recording.current.recorder is not None:
            return super().__call__(*args, **kwargs)
        # A bad label may be raised before any backward pass: on the CPU at once, and on a GPU when the loss is read.
        try:
            loss = super().__call__(*args, **kwargs)
        except ValueError:
            undoing.undo(undoing.behind(edges_of([*args, *kwargs.values()])))
            raise
        if isinstance(loss, Tensor) and loss.data.buffer.device.status.may_have_fault():
            undoing.undo_if_faulty(undoing.behind(edges_of([loss])))
        return loss

    def term(self, prediction: Scalar, target: Scalar) -> Scalar:
        """One element's cost. It may read attributes: a tensor broadcasts, other values are part of the kernel."""
        raise NotImplementedError(f"{type(self).__name__} has no formula. Define term(self, prediction, target).")

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The reduced terms. Shapes must be equal, except that (N, 1) pairs with (N,)."""
        target = self._paired(prediction, target)
        attributes = recording.read(self, "__dict__")
        tensors = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
        dtype = dtypes.wide(prediction.dtype)
        symbols = [argument(place, dtype) for place in range(2 + len(tensors))]
        stand_in = self
        if tensors:
            stand_in = object.__new__(type(self))
            vars(stand_in).update({**attributes, **dict(zip(tensors, symbols[2:], strict=True))})
        # Tracing at every call sees any change to what the term reads. An equal graph finds its kernels again.
        formula, used = _from_graph(type(self).__name__, as_scalar(stand_in.term(*symbols[:2]))._node)
        extras = [
            self._factor(*pair, prediction) if place in used else None for place, pair in enumerate(tensors.items(), 2)
        ]
        return self._reduced(formula, prediction, target, *extras)

    def _reduced(self, formula: Formula, prediction: Tensor, target: Tensor, *operands: Any) -> Tensor:
        """`formula(prediction, target, *operands)`, reduced, as one kernel."""
        return self._reported(*self._reduce(formula, prediction, target, *operands), prediction, target)

    def _reduce(self, formula: Formula, prediction: Tensor, *operands: Any, indices: int = 0) -> tuple[Tensor, Any]:
        """The loss and its divisor. The first `indices` operands stay integers."""
        scaled = _scaled(formula, indices)
        if self.reduction == "none":
            return apply(scaled, (None, prediction, *operands)), None
        divisor = self._divisor(prediction.shape)
        return apply(scaled, (1 / divisor, prediction, *operands), tuple(range(prediction.ndim))).reshape(()), divisor

    def _of_terms(self, terms: Tensor, prediction: Tensor, target: Tensor) -> Tensor:
        """Terms that are already computed, reduced."""
        return self._reported(*self._reduce(identity, terms), prediction, target)

    def _reported(self, loss: Tensor, divisor: Any, prediction: Tensor, target: Tensor, classes: int = 0) -> Tensor:
        """`loss`, once it is reported. Every `forward` ends in this."""
        report(self, loss, divisor, prediction, target, classes)
        return loss

    def _divisor(self, shape: Shape) -> float:
        """What the sum of terms of this shape is divided by, if none is ignored."""
        counted = {"mean": shape, "batchmean": shape[:1]}.get(self.reduction, ())
        return float(max(math.prod(counted), 1))

    def _target(self, prediction: Tensor, target: Any) -> Tensor:
        """The target as a tensor, once both arguments are checked."""
        name = type(self).__name__
        if not isinstance(prediction, Tensor):
            raise TypeError(
                f"{name} needs a tensor as the prediction but got {dtypes.kind_of(prediction)}. Use md.tensor."
            )
        if not dtypes.is_float(prediction.dtype):
            raise TypeError(
                f"{name} needs a floating prediction but got {prediction.dtype}. The order is cost(prediction, target)."
            )
        return self._beside("target", target, prediction)

    def _beside(self, what: str, values: Any, prediction: Tensor) -> Tensor:
        """`values` as a tensor on the prediction's device."""
        if not isinstance(values, Tensor):
            return Tensor(from_host(values, prediction.data.buffer.device))
        if values.device != prediction.device:
            raise ValueError(
                f"{type(self).__name__} got its prediction on {prediction.device} but its {what} on {values.device}. "
                "Move the tensor, or the cost that holds it, with .to(device)."
            )
        return values

    def _paired(self, prediction: Tensor, target: Any) -> Tensor:
        """The target in the prediction's shape."""
        target = self._target(prediction, target)
        if target.shape == prediction.shape:
            return target
        if target.ndim + prediction.ndim == 3 and (
            target.shape == (*prediction.shape, 1) or prediction.shape == (*target.shape, 1)
        ):
            return target.reshape(prediction.shape)
        raise ValueError(
            f"{type(self).__name__} needs a target of the prediction's shape {prediction.shape} "
            f"but got {target.shape}. Costs never broadcast, so reshape one of them."
        )

    def _factor(self, what: str, values: Any, prediction: Tensor) -> Tensor | float | None:
        """An operand that broadcasts to the prediction's shape without enlarging it."""
        if values is None or isinstance(values, numbers.Real):
            return values if values is None else float(values)
        values = self._beside(what, values, prediction)
        sizes = zip(reversed(values.shape), reversed(prediction.shape))
        if values.ndim > prediction.ndim or any(size not in (1, whole) for size, whole in sizes):
            raise ValueError(
                f"{type(self).__name__} needs {what} to broadcast to the prediction's shape {prediction.shape} "
                f"but got {values.shape}."
            )
        return values

    def _number(self, name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
        """A setting, checked to be a finite number in [low, high]."""
        return require_number(type(self).__name__, name, value, low, high)

    def _register_weights(self, name: str, values: Any) -> None:
        """Keep a copy of numbers, an array or a tensor as a floating buffer, or None."""
        weights = None if values is None else tensor(values)
        self.register_buffer(
            name, weights if weights is None or dtypes.is_float(weights.dtype) else weights.astype("float32")
        )


@functools.lru_cache(maxsize=1024)
def _scaled(formula: Formula, indices: int) -> Formula:
    """`formula` in float32 or better, times the reduction's factor, so that its gradient needs no pass of its own."""

    def scaled(scale: Scalar | None, prediction: Scalar, *operands: Any) -> Scalar:
        dtype = dtypes.wide(prediction.dtype)
        widened = [one.astype(dtype) if isinstance(one, Scalar) else one for one in operands[indices:]]
        term = as_scalar(formula(prediction.astype(dtype), *operands[:indices], *widened)).astype(dtype)
        return term if scale is None else term * scale

    scaled.__name__ = formula.__name__
    return scaled


@functools.lru_cache(maxsize=1024)
def _from_graph(name: str, graph: Node) -> tuple[Formula, set[int]]:
    """A formula that computes a traced term, and the places of the operands that it reads."""
    traced = Traced(name, [Scalar(graph)])

    def formula(*symbols: Scalar) -> Scalar:
        return traced(*(symbols[place] for place in traced.sources))[0]

    formula.__name__ = name
    return formula, set(traced.sources)
