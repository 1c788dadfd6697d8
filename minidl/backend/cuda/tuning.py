"""Choosing among candidates by timing and checking them on random operands, once for each card and problem."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pycuda.driver as cuda

from minidl.backend import cache
from minidl.backend.core import dtypes
from minidl.backend.core.view import View
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.graphs import time_jobs
from minidl.backend.cuda.memory import Pool
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Offer, Operation

_log = logging.getLogger("minidl.tuning")
CANDIDATES = 8  # Of each provider.
_ROUNDS, _REPEATS = 2, 3
_NEAR = 1.03  # Within this factor of the fastest, the smaller workspace wins, and then the providers' own order.
_PERIOD = 8 * 8191  # The bytes after which random operands repeat. A prime, so that no tile or row lines up with it.
_COMPARED = 2**16  # Elements at each end of a result.


class Problem(NamedTuple):
    """Work to choose for: its signature, its operands with whether each is written, and whether it allows TF32."""

    key: Any
    operands: Sequence[tuple[View, bool]]
    tf32: bool = False
    name: str = ""
    terms: int | None = None  # In each sum, if known. Rounding errors grow with the root of this.


def usable(offer: Offer) -> Iterator[tuple[Candidate, Operation]]:
    """A provider's first candidates that can be built."""
    return islice(((one, operation) for one in offer() if (operation := one.build())), CANDIDATES)


class Tuner:
    """`count` is how many problems this process has run candidates for."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self._context, self._pool, self.count = context, pool, 0

    def choose(
        self, problem: Problem, offers: Sequence[Offer], tune: bool, reference: Callable[[], Operation]
    ) -> Operation | None:
        """The first candidate that is right, or if `tune` the fastest. `reference` stands in where none is trusted."""
        name = cache.entry_name("choice", self._context.card.name(), self._context.processors, tune, problem.key)
        if stored := cache.read(name):
            named = (one for offer in offers for one in offer() if one.name.encode() == stored)
            if operation := next((one.build() for one in named), None):
                return operation
        rest = chain.from_iterable(map(usable, offers))
        built = list(rest if tune else islice(rest, 1))
        if not built or (len(built) == 1 and built[0][0].trusted):
            return built[0][1] if built else None
        right = next((operation for one, operation in built if one.trusted), None) or reference()
        try:
            with self._context.lock:
                self.count += 1
                bench = _Bench(self._context, self._pool, problem, right)
                for candidate, operation in chain(bench.ranked(built) if len(built) > 1 else built, rest):
                    if candidate.trusted or bench.is_right(operation):
                        cache.write(name, candidate.name.encode())
                        return operation
                    _log.info("%s is not used for %s, since its result is wrong.", candidate.name, problem.name)
        except MemoryError:
            return min((one for one in built if one[0].trusted), key=lambda one: one[1].scratch, default=built[0])[1]
        return None


class _Bench:
    """Memory laid out like a problem's operands. Random values draw real power; zeros would run faster."""

    def __init__(self, context: Context, pool: Pool, problem: Problem, right: Operation) -> None:
        self._context, self._pool, self._problem, self._right = context, pool, problem, right
        self._blocks, self._addresses, self._extents = [], [], []
        for view, _ in problem.operands:
            low, high = view.span()
            shift = (view.buffer.address + low) % VECTOR_BYTES
            self._blocks.append(block := pool.take(high - low + shift))
            self._extents.append((block.address + shift, high - low))
            self._addresses.append(block.address + shift - low + view.offset * view.dtype.itemsize)
            self._fill(len(self._blocks) - 1)

    def _fill(self, number: int) -> None:
        (start, nbytes), dtype = self._extents[number], self._problem.operands[number][0].dtype
        filled, stream = min(nbytes, _PERIOD), self._context.stream
        values = np.random.default_rng(number).uniform(-1, 1, filled // dtype.itemsize).astype(dtype)
        cuda.memcpy_htod_async(start, values.view(np.uint8), stream)
        while filled < nbytes:
            cuda.memcpy_dtod_async(start + filled, start, min(filled, nbytes - filled), stream)
            filled *= 2

    def ranked(self, built: Sequence[tuple[Candidate, Operation]]) -> list[tuple[Candidate, Operation]]:
        """Those that run, the best first."""
        scratch = self._pool.take(max(operation.scratch for _, operation in built))

        def repeat(operation: Operation, stream: Any) -> None:
            for _ in range(_REPEATS):
                operation.run(self._addresses, scratch.address, stream)

        working = []
        for one in built:
            try:
                one[1].run(self._addresses, scratch.address, self._context.stream)  # The first run loads the kernels.
                working.append(one)
            except Exception:  # A library may refuse at launch what its heuristic offered.
                if not working and one is built[-1]:
                    raise
        times = time_jobs(self._context, [partial(repeat, operation) for _, operation in working] * _ROUNDS)
        seconds = {one: min(times[place :: len(working)]) for place, one in enumerate(working)}
        listed = ", ".join(f"{one[0].name}: {time / _REPEATS * 1e6:.1f} us" for one, time in seconds.items())
        shapes = [view.shape for view, _ in self._problem.operands]
        _log.debug("%s of %s. %s", self._problem.name, shapes, listed)
        near = _NEAR * min(seconds.values())
        return sorted(working, key=lambda one: (max(seconds[one], near), one[1].scratch))

    def is_right(self, operation: Operation) -> bool:
        """Whether each result is within a few roundings of the trusted one, on average."""
        types = [view.dtype for view, _ in self._problem.operands if dtypes.is_float(view.dtype)]
        types += [dtypes.float16] * self._problem.tf32  # Which has as many digits.
        roundings = 256 if self._problem.terms is None else 2 + 0.4 * self._problem.terms**0.5
        steps = (float(ml_dtypes.finfo(one).eps) * (2 if one in dtypes.HALVES else roundings) for one in types)
        tolerance = max(steps, default=0.0)
        for found, wanted in zip(self._results(operation), self._expected, strict=True):
            finite = np.isfinite(wanted)
            error = np.sum(np.square(found[finite] - wanted[finite]))
            if np.isfinite(found[~finite]).any() or not error <= tolerance**2 * np.sum(np.square(wanted[finite])):
                _log.debug(
                    "The error is %g where %g is allowed.", np.sqrt(error / np.sum(np.square(wanted))), tolerance
                )
                return False
        return True

    @cached_property
    def _expected(self) -> list[np.ndarray[Any, Any]]:
        return self._results(self._right)

    def _results(self, operation: Operation) -> list[np.ndarray[Any, Any]]:
        written = {number: view.dtype for number, (view, stored) in enumerate(self._problem.operands) if stored}
        for number in written:
            self._fill(number)
        scratch, stream, ends = self._pool.take(operation.scratch), self._context.stream, []
        operation.run(self._addresses, scratch.address, stream)
        for number, dtype in written.items():
            start, nbytes = self._extents[number]
            size = min(nbytes, _COMPARED * dtype.itemsize)
            for address in (start, start + nbytes - size):
                cuda.memcpy_dtoh_async(data := np.empty(size, np.uint8), address, stream)
                ends.append(data.view(dtype))
        stream.synchronize()
        return [end.astype(np.float64) for end in ends]
