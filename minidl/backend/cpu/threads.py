"""Spreads independent pieces of work over the cores. NumPy lets go of the interpreter's lock while it computes."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

Piece = TypeVar("Piece")

_MOST_THREADS = 4  # For pieces made of short NumPy calls, between which the threads take turns in the interpreter.


@functools.cache
def count() -> int:
    """How many threads there may be: no more than this process has cores, or than `OMP_NUM_THREADS` allows."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    allowed = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return max(min(cores, int(allowed) if allowed.isdecimal() else cores), 1)


def for_each(function: Callable[[Piece], None], pieces: Sequence[Piece], ordered: bool = False) -> None:
    """Call `function` on every piece, in any order unless `ordered`. Returns or raises once no call is running."""
    _share(function, pieces, 1 if ordered else min(_MOST_THREADS, len(pieces)))


def for_each_product(function: Callable[[Piece], None], pieces: Sequence[Piece]) -> None:
    """`for_each` for pieces that are mostly matrix products. They use every core, and the BLAS no threads of its own.

    Those would spin long after each product, on the cores that the next kernel needs.
    """
    blas, on_openmp, lock = _blas(os.getpid())

    def limited(piece: Piece) -> None:
        with on_openmp.limit(limits=1):
            function(piece)

    with lock, blas.limit(limits=1):
        _share(limited if len(on_openmp) else function, pieces, len(pieces))


@functools.cache
def _blas(process: int) -> tuple[Any, Any, threading.RLock]:
    """The control of the BLAS's threads, and a lock that keeps one caller from restoring another's limit.

    Between them is the control of a BLAS that is built on OpenMP, which has a limit for each thread.
    """
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    return blas, blas.select(threading_layer=["openmp", "intel", "gnu"]), threading.RLock()


@functools.cache
def _pool(process: int, size: int) -> Any:
    """One for each process, since a forked child has none of its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(size, "minidl")


def _share(function: Callable[[Piece], None], pieces: Sequence[Piece], most: int) -> None:
    remaining = iter(pieces)

    def work() -> None:
        with np.errstate(all="ignore"):
            for piece in remaining:
                function(piece)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
            for _ in range(min(count(), most) - 1):
                helpers.append(_pool(os.getpid(), count() - 1).submit(work))
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
