"""The reductions. A state is a few registers: it takes elements, is settled, and then merges with others."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.core.dtypes import DType, bool_, float64, int32, int64
from minidl.backend.core.nodes import Node
from minidl.backend.llvm.elementary import fast_exp
from minidl.backend.llvm.ir import Register, most, multiply_add, where
from minidl.backend.llvm.operations import maximum

STATE_WORDS = 3  # The most registers in a settled state.
Fields = Sequence[Register]


def _lowest(dtype: DType) -> Any:
    return -math.inf if dtype.kind == "f" else False if dtype == bool_ else np.iinfo(dtype).min


class Reduction:
    """Unless it says otherwise, an element is a state, and a state is its results. Long float sums are `precise`."""

    def __init__(self, node: Node, precise: bool) -> None:
        self.dtype, self.last_dtype = node.args[0].dtype, node.args[-1].dtype
        self.sum_dtype = float64 if precise and self.dtype.kind == "f" else self.dtype

    def empty(self) -> list[tuple[Any, DType]]:
        """The number and the type of each register, before the first element."""
        raise NotImplementedError

    def empty_settled(self) -> list[tuple[Any, DType]]:
        """The same for a state that will only be merged with."""
        return self.empty()

    def add(self, state: Fields, element: Fields) -> Fields:
        """The state after one more element in each lane."""
        return self.merge(state, element)

    def settle(self, state: Fields) -> Fields:
        """The state once it has all its elements."""
        return state

    def merge(self, state: Fields, other: Fields) -> Fields:
        """The state of the elements of both."""
        raise NotImplementedError

    def fold(self, state: Fields) -> Fields:
        """One settled state from those of all lanes."""
        return _halve(self.merge, state)

    def parts(self, state: Fields) -> Fields:
        """The results."""
        return state


def _halve(merge: Any, state: Fields) -> Fields:
    while (half := state[0].lanes // 2) > 1:
        state = merge(*([one.shuffle(one, range(start, start + half)) for one in state] for start in (0, half)))
    return merge(*([one.lane(lane) for one in state] for lane in (0, 1))) if half else state


def lane_total(x: Register) -> Register:
    """The sum of the lanes, half upon half."""
    return _halve(lambda first, second: [first[0] + second[0]], [x])[0]


class _Sum(Reduction):
    def empty(self) -> list[tuple[Any, DType]]:
        return [(0, self.sum_dtype)]

    def merge(self, state: Fields, other: Fields) -> Fields:
        return [state[0] + other[0].to(self.sum_dtype)]


class _Max(Reduction):
    def empty(self) -> list[tuple[Any, DType]]:
        return [(_lowest(self.dtype), self.dtype)]

    def merge(self, state: Fields, other: Fields) -> Fields:
        return [maximum(state[0], other[0])]


class _Argmax(Reduction):
    def empty(self) -> list[tuple[Any, DType]]:
        return [(_lowest(self.dtype), self.dtype), (np.iinfo(self.last_dtype).max, self.last_dtype)]

    def merge(self, state: Fields, other: Fields) -> Fields:
        (top, place), (x, at) = state, other
        wins = where(at < place, (x >= top) | x.differs(x), ~(x <= top) & top.equals(top))
        return where(wins, x, top), where(wins, at, place)


class _Softmax(Reduction):
    def empty(self) -> list[tuple[Any, DType]]:
        # Finite, so that an element of -inf adds exp(-inf) and not exp(NaN).
        return [(np.finfo(self.dtype).min, self.dtype), (0, self.sum_dtype)]

    def merge(self, state: Fields, other: Fields) -> Fields:
        (top, total), x, weight = state, other[0], other[1] if len(other) > 1 else 1
        scale, rises = fast_exp(-abs(x - top)).to(self.sum_dtype), x > top
        return maximum(top, x), multiply_add(where(rises, total, weight), scale, where(rises, weight, total))

    def fold(self, state: Fields) -> Fields:
        (top,) = _halve(lambda first, second: [maximum(first[0], second[0])], state[:1])
        return top, lane_total(state[1] * fast_exp(state[0] - top).to(self.sum_dtype))

    def parts(self, state: Fields) -> Fields:
        top, total = state
        return top, total.to(self.dtype) + (top - top)  # An element of +inf gives exp(inf - inf), which is NaN.


class _Moments(Reduction):
    """Sums the deviations from a lane's first element. Settled, it is a count, a mean and the squares about that."""

    def empty(self) -> list[tuple[Any, DType]]:
        return [(0, int64 if self.dtype == float64 else int32), (0, self.dtype), *[(0, self.sum_dtype)] * 2]

    def empty_settled(self) -> list[tuple[Any, DType]]:
        return [(0, self.sum_dtype)] * 3

    def add(self, state: Fields, element: Fields) -> Fields:
        count, first, total, squares = state
        first = where(count.equals(0), element[0], first)
        gap = (element[0] - first).to(self.sum_dtype)
        return count + 1, first, total + gap, multiply_add(gap, gap, squares)

    def settle(self, state: Fields) -> Fields:
        count, first, total, squares = (one.to(self.sum_dtype) for one in state)
        shift = total / most(1, count)
        return count, first + shift, most(0, squares - shift * total)

    def merge(self, state: Fields, other: Fields) -> Fields:
        """Chan, Golub and LeVeque's update."""
        (count, mean, squares), gap = state, other[1] - state[1]
        share = other[0] / most(1, count + other[0])
        return count + other[0], mean + share * gap, squares + other[2] + count * share * gap * gap

    def fold(self, state: Fields) -> Fields:
        counts, means, squares = state
        count, first = lane_total(counts), means.lane(0)
        mean = first + lane_total(counts * (means - first)) / most(1, count)
        return count, mean, lane_total(squares + counts * (means - mean) * (means - mean))

    def parts(self, state: Fields) -> Fields:
        count, mean, squares = state
        return where(count.equals(0), math.nan, mean), squares / count


REDUCTIONS = {"sum": _Sum, "max": _Max, "argmax": _Argmax, "softmax": _Softmax, "moments": _Moments}
