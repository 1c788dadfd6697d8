"""Tries a model at many sizes of its free axes, for one graph that holds at all of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from minidl.onnx.graph import Unexportable
from minidl.onnx.sizes import Merger
from minidl.onnx.tracing import Run

BATCH = "batch"
REFUSALS = (ValueError, IndexError, RuntimeError, AssertionError)
_BATCHES = (2, 3, 7, 4, 5)  # Never 1, which broadcasts.
_FAR = (2, 64, 1024, 16384)
_SCATTERED = 12
_BUDGET = 2**27  # Bytes of one mask or table in a far run.


class Probes:
    """Runs near the example's sizes, which must agree, and then runs along each axis for as far as they do.

    Attributes:
        merger: Holds the graph of `runs`.
        limits: In words, where the graph stops being the model.
        unsettled: The axes at whose size 1 the graph is another, if only because such an axis broadcasts.
    """

    def __init__(self, run: Callable[[Mapping[str, int], float], Run], given: Mapping[str, int]) -> None:
        self._run, self.runs, self.limits, self.unsettled = run, list[Run](), list[str](), list[str]()
        near = self._near(given)
        self._merge(self.runs)
        if {*given} - {BATCH}:
            self._scatter(given)
        base = {label: 2 if label == BATCH else size for label, size in near.items()}
        for label, size in given.items():
            far = sorted({*_FAR, size // 4, size, size * 8, size * 64} - {0, 1})
            self._explore(base, label, near[label], [one for one in far if one >= near[label]])
            self._explore(base, label, near[label], [one for one in reversed(far) if one < near[label]])
            try:
                self._holds_at(base | {label: 1})
            except (Unexportable, MemoryError):
                self.unsettled.append(label)

    def _merge(self, runs: list[Run]) -> None:
        self.merger, self.runs = Merger([run.graph for run in runs], [*runs[0].arrays], runs[0].results), runs

    def _holds_at(self, sizes: Mapping[str, int]) -> bool:
        """False if the model refuses these sizes. Raises `Unexportable` if it does something else at them."""
        try:
            run = self._run(sizes, _BUDGET)
        except REFUSALS:
            return False
        if run.results != self.runs[0].results:
            raise Unexportable("the model, which runs other operations at other sizes")
        self._merge([*self.runs, run])
        return True

    def _scatter(self, given: Mapping[str, int]) -> None:
        """The example's sizes, and some with all kinds of remainder, which a network that halves images tells apart."""
        generator = np.random.default_rng(0)
        ends = {name: (2, 8) if name == BATCH else (size // 2 + 2, size + 64) for name, size in given.items()}
        drawn = [{label: int(generator.integers(*both)) for label, both in ends.items()} for _ in range(_SCATTERED)]
        try:
            for sizes in ({label: max(size, 2) for label, size in given.items()}, *drawn):
                self._holds_at(sizes)
        except MemoryError:
            pass
        except Unexportable as error:
            listed = ", ".join(f"{label}={size}" for label, size in sizes.items())
            self.limits.append(f"at {listed}, because of {error}")

    def _explore(self, base: dict[str, int], label: str, good: int, outwards: list[int]) -> None:
        """Go outwards. If the model refuses the farthest sizes, as beyond its context, find the last that it takes."""
        refused, before = None, None  # The latter is what held until an expression first had to change.

        def holds(size: int) -> bool:
            nonlocal before
            runs, steps = self.runs, len(self.merger.steps)
            found = self._holds_at(base | {label: size})
            if len(self.merger.steps) != steps:  # One size is little evidence for the new expression.
                before = before or (runs, good, size)
                for between in np.linspace(good, size, 10, dtype=int)[1:-1].tolist():
                    self._holds_at(base | {label: between})
            return found

        try:
            for size in outwards:
                good, refused = (size, None) if holds(size) else (good, refused or size)
            while refused and abs(refused - good) > 1:
                size = (refused + good) // 2
                good, refused = (size, refused) if holds(size) else (good, size)
        except MemoryError:
            pass
        except Unexportable as error:
            if before:
                runs, good, size = before
                self._merge(runs)
            self.limits.append(f"at {label}={size}, though it agrees at {good}, because of {error}")

    def _near(self, given: Mapping[str, int]) -> dict[str, int]:
        """Runs in which all axes vary, so that no two can be confused. Returns the sizes of the last."""

        def candidates(size: int, turn: int) -> list[int]:
            near = [size // 2 + 1, size + 1, size - 1, size + size // 2 + 2, size - 2, size + 3, size // 2, size + 6]
            even = [size, size * 2, size + 32, size - 32, size + 64, size - 64, size + 96, size * 3, size - 3, size - 4]
            return [one for one in (*near[turn:], *near[:turn], *even[turn:], *even[:turn]) if one > 1]

        others = {name: itertools.cycle(candidates(size, turn % 8)) for turn, (name, size) in enumerate(given.items())}
        seen, failure, only_batch = list[dict[str, int]](), "", {*given} <= {BATCH}
        for _ in range(36):
            sizes = {label: _BATCHES[len(self.runs)] if label == BATCH else next(others[label]) for label in given}
            if not only_batch and sizes | {BATCH: 0} in seen:
                continue
            seen.append(sizes | {BATCH: 0})
            try:
                self.runs.append(self._run(sizes, math.inf))
            except REFUSALS as error:
                failure = f"at {sizes} it raises {error!r}"
                if only_batch:
                    break
            if len(self.runs) == (len(_BATCHES) if given else 2):
                return sizes
        raise ValueError(f"The model must run at other sizes of its free axes, but {failure}. Fix them with free_axes.")
