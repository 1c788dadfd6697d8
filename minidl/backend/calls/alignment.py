"""The sum over all ways to walk a chain of states in time, which connectionist temporal classification needs."""

import math
from dataclasses import dataclass
from typing import Any

from minidl.backend.core.call import Call
from minidl.backend.core.compute import compute
from minidl.backend.core.operators import exp, log, maximum, where
from minidl.backend.core.scalar import Scalar


def _arrive(label: Scalar, earlier_label: Scalar, *sums_and_scores: Scalar) -> Scalar:
    stay, step, skip = (total + score for total, score in zip(sums_and_scores[:3], sums_and_scores[3:]))
    skip = where(label != earlier_label, skip, -math.inf)
    top = maximum(maximum(stay, step), skip)
    return where(top == -math.inf, top, top + log(exp(stay - top) + exp(step - top) + exp(skip - top)))


@dataclass(frozen=True, eq=False)
class Alignments(Call):
    """(scores (T, N, S), labels (N, S)) -> the log of the summed exp(score) of all paths that arrive at each (t, n, s).

    A path collects the score of each state that it leaves. It stays, moves on by one, or moves on by two if that
    changes its label. Time 0 and the first two states get 0. The time loop is inside, so the compiler sees one call.
    """

    def lower(self) -> None:
        """One launch of the same kernel for each time step."""
        views: Any = self.operands
        scores, labels, sums = views
        sums.fill(0)
        origins = slice(2, None), slice(1, -1), slice(-2)
        for time in range(1, len(sums)):
            before = [array[time - 1, :, origin] for array in (sums, scores) for origin in origins]
            compute(_arrive, labels[:, 2:], labels[:, :-2], *before, out=[sums[time, :, 2:]])
