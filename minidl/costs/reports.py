"""What each cost did, for code that sees only the final loss, however the cost is wrapped."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from minidl.backend.core.array import Array
from minidl.tensors.tensor import Tensor


class Report(NamedTuple):
    """One call of a cost. The terms' sum is `loss` times `divisor`. `classes` is 0 unless the target holds indices."""

    cost: Any
    loss: Tensor
    divisor: Array | float | None
    prediction: Tensor
    target: Tensor
    classes: int


_reports: ContextVar[list[Report] | None] = ContextVar("reports", default=None)


def report(*fields: Any) -> None:
    """Add a `Report` to the innermost `listening` block, if there is one."""
    if (reports := _reports.get()) is not None:
        reports.append(Report(*fields))


@contextmanager
def listening() -> Iterator[list[Report]]:
    """Collects the reports of the costs that this thread calls."""
    reports: list[Report] = []
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)
