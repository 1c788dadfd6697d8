"""Which work is worth machine code. That depends on the work alone, never on what ran before, so results repeat."""

import functools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from minidl.backend.calls import Attention, Collective, Convolution, Fused, Matmul, RawKernel, Recurrence
from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.primitives import cost_of

MODES = ("auto", "native", "blas", "numpy")
# Apple's BLAS has matrix units that generated code cannot reach.
mode = os.environ.get("MINIDL_CPU") or ("blas" if sys.platform == "darwin" else "auto")
# In operations on elements. NumPy does the first in about a tenth of a millisecond, and a hundred times that pays for
# a compilation. A plan is there to be run often, so only toys stay with the interpreter.
LEAST_EAGER, LEAST_PLANNED = 2**18, 2**12


@functools.cache
def native_code() -> Any:
    """The module that runs machine code. Importing it takes time that small programs and GPUs need not spend."""
    from minidl.backend.cpu import native

    return native


def has_native_code(work: Work) -> bool:
    """Whether work may be part of a native program."""
    return not isinstance(work, Collective | RawKernel) and not (mode == "blas" and isinstance(work, Matmul))


def for_work(work: Work) -> Any:
    """`native_code()` if eager work is to use it."""
    return _if_worth(operations(work) >= LEAST_EAGER) if has_native_code(work) else None


def for_plan(dispatches: Sequence[Sequence[Work]]) -> Any:
    """`native_code()` if a plan is to use it."""
    return _if_worth(sum(operations(work) for dispatch in dispatches for work in dispatch) >= LEAST_PLANNED)


def _if_worth(large: bool) -> Any:
    if mode not in MODES:
        raise ValueError(f"MINIDL_CPU is {mode!r}. Set it to one of {', '.join(MODES)}, or leave it unset.")
    wanted = mode == "native" or (large and mode != "numpy")
    return native_code() if wanted and native_code().machine() else None


def operations(work: Work) -> int:
    """About how much the interpreter would have to do."""
    if isinstance(work, Launch):
        cache = work.kernel.cache
        if operations not in cache:
            cache[operations] = work.kernel.size * cost_of(work.kernel.nodes)
        return cache[operations]
    if isinstance(work, Fused):
        return operations(work.call) + operations(work.work)
    terms = 1  # Of each element of `result`.
    result = work.outputs[0]
    if isinstance(work, Convolution):
        _, weight, result = work.as_xwy(*work.operands)
        terms = math.prod(weight.shape[1:])
    elif isinstance(work, Matmul | Attention):
        terms = work.inputs[1].shape[-2]
    elif isinstance(work, Recurrence):
        terms = work.inputs[0].shape[1]
    # The BLAS would be quick on larger products too, but would start threads that spin on the pool's cores.
    return math.prod(result.shape) * terms
