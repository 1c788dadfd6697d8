"""Generated kernels as operations, whose operands are the arguments that lie in memory."""

import json
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from minidl.backend import cache
from minidl.backend.codegen import Program, Schedule, alignment, generate, schedules
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, View
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.graphs import start_early
from minidl.backend.cuda.operations import VECTOR_BYTES, Candidate, Operation

_writer = threading.Lock()


def candidates(context: Context, works: Sequence[Launch], indirect: Mapping[Buffer, int] | None) -> Iterator[Candidate]:
    """The ways to run independent kernels together. With `indirect`, sizes and numbers are constants."""
    if len(works) > 1:
        yield Candidate("generated", partial(_operation, context, works, indirect, ()))
        return
    for rank, schedule in enumerate(schedules(works[0].kernel.collapsed, alignment(works[0]), context.processors)):
        yield Candidate(str(schedule), partial(_operation, context, works, indirect, [schedule]), trusted=not rank)


def operands(works: Sequence[Launch]) -> list[tuple[View, bool]]:
    """Each operand, and whether it is written."""
    slots = [(work, number) for work in works for number in work.kernel.in_memory]
    return [(work.view_of(number), number in work.kernel.written) for work, number in slots]


def signature(works: Sequence[Launch], indirect: Mapping[Buffer, int] | None) -> tuple[Any, ...]:
    """All that decides the operation."""

    def described(value: Any) -> Any:
        if not isinstance(value, View):
            return repr(value)
        mailed = indirect and value.buffer in indirect
        return (type(value.buffer), value.offset) if mailed else value.address % VECTOR_BYTES

    return indirect is None, *[(work.kernel, *map(described, work.arguments)) for work in works]


def ready(
    context: Context, works: Sequence[Launch], indirect: Mapping[Buffer, int] | None, chosen: Sequence[Schedule] = ()
) -> list[tuple[Program, list[tuple[Any, tuple[int], tuple[int]]]]]:
    """The programs, each with its launches: the PyCUDA method that queues one, its grid and its block."""
    return [
        (
            one,
            [(context.kernel(one.source, entry)._launch_kernel, (n,), (size,)) for entry, n, size in one.launches if n],
        )
        for one in _programs(context, works, indirect, chosen)
    ]


def _programs(
    context: Context, works: Sequence[Launch], indirect: Mapping[Buffer, int] | None, chosen: Sequence[Schedule]
) -> list[Program]:
    """Through the disk, since a tiled kernel or a long batch takes tenths of a second to write."""
    if indirect is None and not any(slot.table for work in works for slot in work.kernel.slots):
        return generate(works, context.processors, None, chosen)  # Quick, and there may be one for every shape.
    key = signature(works, indirect), [work.kernel.digest for work in works], chosen, context.processors
    name = cache.entry_name("program", cache.source_digest(), key)
    if stored := cache.read(name):
        return [Program(*fields) for fields in json.loads(stored)]
    with _writing():
        programs = generate(works, context.processors, indirect, chosen)
    cache.write(name, json.dumps(programs).encode())
    return programs


@contextmanager
def _writing() -> Iterator[None]:
    """One thread writes at a time, so that the first sources compile while the rest are written.

    The threads that tune need the interpreter's lock back after each call to the driver, so it changes hands often.
    """
    with _writer:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, 2e-4))
        try:
            yield
        finally:
            sys.setswitchinterval(usual)


def _operation(
    context: Context, works: Sequence[Launch], indirect: Mapping[Buffer, int] | None, chosen: Sequence[Schedule]
) -> Operation:
    programs = ready(context, works, indirect, chosen)
    blanks = [  # Each kernel's words, with None for an address.
        [None if isinstance(one, View) else one for one in work.arguments if isinstance(one, View) or indirect is None]
        for work in works
    ]

    def run(addresses: Sequence[int], scratch: int, stream: Any) -> None:
        given = iter(addresses)
        words = [[next(given) if word is None else word for word in blank] for blank in blanks]
        for program, launches in programs:
            parameters = program.pack_words(words, scratch)
            for launch, grid, block in launches:
                start_early(context, stream)
                launch(grid, block, parameters, 0, stream)

    return Operation(max((program.scratch for program, _ in programs), default=0), run)
