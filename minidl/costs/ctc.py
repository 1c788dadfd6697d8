"""Connectionist temporal classification: the cost of a sequence whose alignment to the input is unknown."""

import math
import operator
from typing import Any

from minidl.backend.calls.alignment import Alignments
from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.device import launch
from minidl.backend.core.operators import clip, exp, where
from minidl.backend.core.scalar import Scalar
from minidl.costs.cost import Cost
from minidl.functional.padding import pad
from minidl.tensors.creation import arange
from minidl.tensors.elementwise import apply
from minidl.tensors.indexing import take_along_axis
from minidl.tensors.operation import Gradients, Operation, Taped
from minidl.tensors.scattering import refuse_where
from minidl.tensors.sorting import cumsum
from minidl.tensors.tensor import Tensor

_FIRST = 2  # The state of the first blank. Two states at either end are never entered, so no step tests for an edge.


def _arrivals(scores: Array, labels: Array) -> Array:
    sums = scores.buffer.device.empty(scores.shape, scores.dtype)
    launch(scores.buffer.device, Alignments((scores, labels), (sums,)))
    return sums


@Operation
def ctc(scores: Tensor, labels: Tensor) -> tuple[Array, Array]:
    """The log of the summed exp(score) of all paths through `scores`, (T, N, S), and the same up to each state."""
    arrivals = _arrivals(scores.data, labels.data)
    return (arrivals[-1] + scores.data[-1]).max(axis=1), arrivals


def _share(grad: Scalar, total: Scalar, before: Scalar, score: Scalar, after: Scalar) -> Scalar:
    return where((total == -math.inf) | (score == -math.inf), 0, grad * exp(before + score + after - total))


@ctc.gradient("scores", "labels", 0, 1, twice=False)
def _(taped: Taped, grads: list[Any], scores: Tensor, labels: Tensor) -> Gradients:
    total, before = taped.results
    after = _arrivals(scores.data[::-1, :, ::-1], labels.data[:, ::-1])[::-1, :, ::-1]
    return [apply(_share, (grads[0].unsqueeze(1), total.unsqueeze(1), before, scores, after))]


def _score(read: Scalar, time: Scalar, state: Scalar, length: Scalar, last: Scalar) -> Scalar:
    """Before its input, a path waits in the first blank, and after it in the last."""
    waiting = where(state == where(time < 0, _FIRST, last), 0, -math.inf)
    inside = where((state >= _FIRST) & (state <= last), read.astype(dtypes.wide(read.dtype)), -math.inf)
    return where((time < 0) | (time >= length), waiting, inside)


class CTC(Cost):
    """−ln of the summed probability of all alignments of a target to log-probabilities (T, N, C).

    "mean" divides each term by its target's length first. A target that cannot be aligned costs inf, or with
    `zero_infinity` 0, and has a zero gradient.
    """

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction)
        self.blank, self.zero_infinity = operator.index(blank), bool(zero_infinity)

    def forward(self, log_probs: Tensor, targets: Any, input_lengths: Any, target_lengths: Any) -> Tensor:  # type: ignore[override]
        """The reduced terms. `targets` is padded to (N, S), or is all of them end to end. Lengths are (N,)."""
        targets = self._target(log_probs, targets).astype(dtypes.int64)
        batch = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
        # Lengths often stay on the host, as PyTorch needs them there.
        lengths = [one.to(batch.device) if isinstance(one, Tensor) else one for one in (input_lengths, target_lengths)]
        frames, counts = (self._beside("lengths", one, batch).reshape(-1, 1) for one in lengths)
        if batch.ndim != 3 or not len(frames) == len(counts) == batch.shape[1] > 0 <= self.blank < batch.shape[2]:
            raise ValueError(
                f"CTC needs log-probabilities (T, N, C), N of each length and a blank below C but got "
                f"{log_probs.shape}, {len(frames)} and {len(counts)} lengths and the blank {self.blank}."
            )
        steps = len(batch)
        refuse_where((frames < 0) | (frames > steps), frames, f"CTC has {steps} steps but got the length {{value}}.")
        labels = self._states(targets, counts, steps, batch.shape[2])
        read = pad(take_along_axis(batch, labels.unsqueeze(0)), (0, 0, 0, 0, 1, 1))
        time, state = arange(-1, steps + 1, device=batch.device), arange(labels.shape[1], device=batch.device)
        terms = -ctc(apply(_score, (read, time[:, None, None], state, frames, _FIRST + 2 * counts)), labels)[0]
        terms = where(terms == math.inf, 0, terms) if self.zero_infinity else terms
        terms = terms / clip(counts[:, 0], 1) if self.reduction == "mean" else terms
        return self._of_terms(terms.reshape(log_probs.shape[1:-1]), log_probs, targets)

    def _states(self, targets: Tensor, counts: Tensor, steps: int, classes: int) -> Tensor:
        """The label of each state: the targets, with blanks between and around them."""
        if targets.ndim == 1:
            width, ends = min(len(targets), steps), cumsum(counts, 0)
            starts, fits = ends - counts, ends <= len(targets)
        elif targets.ndim == 2 and len(targets) == len(counts):
            width = targets.shape[1]
            starts, fits = arange(len(targets), device=targets.device)[:, None] * width, counts <= width
        else:
            raise ValueError(f"CTC needs targets ({len(counts)}, S), or a vector of all, but got {targets.shape}.")
        refuse_where(~fits | (counts < 0), counts, f"CTC's targets {targets.shape} cannot hold the length {{value}}.")
        state = arange(-_FIRST, 2 * width + 1 + _FIRST, device=targets.device)
        real = (state % 2 == 1) & (state > 0) & (state < 2 * counts) & fits
        labels = pad(targets.flatten(), (0, 1), value=self.blank)[where(real, starts + state // 2, -1)]
        bad = real & ((labels < 0) | (labels >= classes))
        refuse_where(bad, labels, f"CTC needs labels in [0, {classes}) but got {{value}}.")
        return where(bad, self.blank, labels)
