"""Finds the operation for some work: a provider's candidate, or else the operations of a call's lowering."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from minidl.backend.calls import Convolution, Fused, Matmul
from minidl.backend.core.call import Call
from minidl.backend.core.device import lowered
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, LateBuffer, View
from minidl.backend.cuda import kernels, operations
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.memory import Pool, aligned
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Operation
from minidl.backend.cuda.tuning import Problem, Tuner

_KEPT = 4096


class Selector:
    """Remembers operations by their signatures. Call it with the context current, and without its lock."""

    def __init__(self, context: Context, pool: Pool) -> None:
        self._context, self.tuner = context, Tuner(context, pool)
        self.known: dict[Any, Operation] = {}
        self._making: dict[Any, threading.Lock] = {}

    def for_call(self, call: Call, tune: bool) -> Operation:
        """The operation for a call; if `tune`, the fastest that can be found."""
        key = (tune, operations.signature(call))
        return self.known.get(key) or self._once(key, partial(self._choose, call, tune))

    def for_kernels(self, works: Sequence[Launch], indirect: Mapping[Buffer, int] | None) -> Operation:
        """The operation for independent kernels. An `indirect` buffer's address is that of its word in the mailbox."""
        key = kernels.signature(works, indirect)

        def choose() -> Any:
            offer, operands = partial(kernels.candidates, self._context, works, indirect), kernels.operands(works)
            first = next(offer()).build
            moves = (
                view.buffer in (indirect or ()) and not isinstance(view.buffer, LateBuffer) for view, _ in operands
            )
            if indirect is None or len(list(offer())) == 1 or any(moves):
                return first()
            return self.tuner.choose(Problem(key, operands, name=works[0].name), [offer], True, first)  # type: ignore[arg-type]

        return self.known.get(key) or self._once(key, choose)

    def _once(self, key: Any, make: Callable[[], Operation]) -> Operation:
        with self._making.setdefault(key, threading.Lock()):
            operation = self.known[key] = self.known.get(key) or make()
        self._making.pop(key, None)
        if len(self.known) > _KEPT:
            self.known.clear()
        return operation

    def _choose(self, call: Call, tune: bool) -> Operation:
        if not tune and (lowering := call.device.restatement(call)):  # A plan's calls were restated when recorded.
            return self._lowering(call, tune, lowering)
        offers = operations.offers(self._context, call, tune)
        if isinstance(call, Fused) and not call.only_rectifies:
            offers.insert(0, lambda: iter([Candidate("apart", partial(self._lowering, call, tune))]))
        if tune and isinstance(call, Matmul) and call.awkward_axis is not None:
            offers.insert(0, lambda: iter([Candidate("peeled", partial(self._lowering, call, tune, "peel"))]))
        operands = [(view, place >= len(call.inputs)) for place, view in enumerate(call.operands)]
        if isinstance(call, Fused) and not call.keeps_result:
            operands[len(call.inputs)] = call.outputs[0], False
        terms = call.terms if isinstance(call, Convolution) else None
        problem = Problem(operations.signature(call), operands, getattr(call, "tf32", False), call.name, terms)
        if operation := self.tuner.choose(problem, offers, tune, partial(self._lowering, call, False)):
            return operation
        if isinstance(call, Convolution):
            x, w, _ = call.as_xwy(*call.operands)
            warnings.warn(
                f"cuDNN has no deterministic and exact engine for the {call.name} of {x.dtype}{x.shape} with {w.shape} "
                f'on the {self._context.card.name()}, so a much slower kernel runs. Try precision="auto", or copy '
                "operands that are slices.",
                stacklevel=1,
            )
        return self._lowering(call, tune)

    def _lowering(self, call: Call, tune: bool, method: str = "lower") -> Operation:
        """The parts of a call, one after another, with its temporaries in the scratch memory."""
        # Each operand gets a buffer of its own, from which a part's address is traced back to it.
        views = [
            view.moved(Buffer(call.device, view.buffer.nbytes, call.device, view.buffer.address % VECTOR_BYTES))
            for view in call.operands
        ]
        count = len(call.inputs)
        works, temporaries = lowered(replace(call, inputs=tuple(views[:count]), outputs=tuple(views[count:])), method)
        origins = {view.buffer: (place, -view.offset * view.dtype.itemsize) for place, view in enumerate(views)}
        size = 0
        for buffer in temporaries:
            origins[buffer], size = (len(views), size), size + aligned(buffer.nbytes)

        def locate(view: View) -> tuple[int, int]:
            place, start = origins.setdefault(view.buffer, (len(views) + 1, view.buffer.address))
            return place, start + view.offset * view.dtype.itemsize

        # A kernel that recurs with other numbers keeps them as arguments, and so is compiled once.
        variants: dict[Any, set[Any]] = {}
        for work in works:
            if isinstance(work, Launch):
                variants.setdefault(work.kernel, set()).add(kernels.signature([work], None))
        parts = []
        for work in works:
            if isinstance(work, Call):
                parts.append((self.for_call(work, tune), [*map(locate, work.operands)]))
            else:
                operation = self.for_kernels([work], {} if tune and len(variants[work.kernel]) == 1 else None)
                parts.append((operation, [locate(view) for view, _ in kernels.operands([work])]))

        def run(addresses: Sequence[int], scratch: int, stream: Any, _held: Any = origins) -> None:
            bases = (*addresses, scratch, 0)
            for operation, places in parts:
                operation.run([bases[place] + shift for place, shift in places], scratch + size, stream)

        return Operation(size + max((operation.scratch for operation, _ in parts), default=0), run)
