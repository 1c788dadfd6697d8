"""The loop program: a scheduled kernel as plain statements, which a renderer spells for one target.

A program runs once for each `BLOCK` and `THREAD`. Blocks are independent, so a CPU makes tasks of them, with one
thread each. A value has one lane or several, and an operation on several lanes repeats any argument that has one.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from minidl.backend.codegen.schedule import Schedule
from minidl.backend.core.dtypes import DType, bool_
from minidl.backend.core.nodes import Node


def _operator(op: str, dtype: DType | None = None) -> Any:
    return lambda first, second: apply(op, first, second, dtype=dtype)


class _Fields(NamedTuple):  # A tile's thousands of values are made and hashed much faster as tuples.
    op: str
    args: tuple[Value, ...]
    dtype: DType
    detail: Any = None
    lanes: int = 1


_Tuple: Any = _Fields  # mypy would take a value's `<` for a tuple's.


class Value(_Tuple):
    """An expression. Besides "constant", "cast" and the primitives, as in a `Node`, `op` is one of:

    - "variable": what `detail` names: a `Let`, a loop's counter, one of the program's sizes, the block or the thread
    - "number": the argument of slot `detail`, which is not in memory
    - "lane": 0, 1, 2, ...
    - "pick": lane `detail` of the argument; and "vector": a lane from each argument
    - "quotient" and "modulo" of counts, which are unsigned
    - "load": from the `Access` in `detail`, and 0 where its guard fails
    - "part": for `detail` = (state, number), that result of a reduction; if it has one lane, of the state's first
    """

    __slots__ = ()
    __add__, __sub__, __mul__ = _operator("add"), _operator("subtract"), _operator("multiply")
    __floordiv__, __mod__ = _operator("quotient"), _operator("modulo")
    __lt__, __and__ = _operator("less", bool_), _operator("and")

    def to(self, dtype: DType) -> Value:
        """This index in another integer type."""
        if self.op == "constant" and self.detail >= 0:
            return constant(self.detail, dtype)
        return self if dtype == self.dtype else Value("cast", (self,), dtype, dtype, self.lanes)


def constant(number: float, dtype: DType) -> Value:
    """The same in every lane."""
    return Value("constant", (), dtype, number)


def apply(op: str, *args: Value | int, dtype: DType | None = None) -> Value:
    """Arithmetic on indices. Python's integers take the type of the last value."""
    kind = [arg.dtype for arg in args if isinstance(arg, Value)][-1]
    values = tuple([arg if isinstance(arg, Value) else constant(arg, kind) for arg in args])
    if values[-1].op == "constant" and (op, values[-1].detail) in (("add", 0), ("multiply", 1), ("quotient", 1)):
        return values[0]
    if values[0].op == "constant" and (op, values[0].detail) in (("add", 0), ("multiply", 0)):
        return values[op == "add"]
    return Value(op, values, dtype or kind, None, max([value.lanes for value in values]))


UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")
BLOCK, THREAD = (Value("variable", (), UINT32, name) for name in ("block", "thread"))


class Access(NamedTuple):
    """Elements of a slot, if `guard` holds. A 16-bit float is widened when it is loaded, and rounded when stored.

    A `vector` is neighbours from `offset` on; otherwise each lane has its own offset and guard.
    """

    slot: int
    offset: Value
    guard: Value | None
    vector: bool
    last_use: bool = False  # Nothing will read these elements again, so a cache may give them up.


class Let(NamedTuple):
    """Gives a variable its one value, until the end of the enclosing body."""

    variable: Value
    value: Value


class Put(NamedTuple):
    """Stores `lanes` elements."""

    access: Access
    value: Value
    lanes: int


class If(NamedTuple):
    """Runs `body` where a condition of one lane holds, or with None, always."""

    condition: Value | None
    body: list[Statement]
    otherwise: bool = False  # Whether it also needs the condition of the `If` just before it to have failed.


class For(NamedTuple):
    """Runs `body` for each `counter` in range(start, stop, step). `unroll` is advice on how many to run at a time."""

    counter: Value
    start: Value
    stop: Value
    step: int
    unroll: int | None
    body: list[Statement]


class Once(NamedTuple):
    """Runs `body`, which is the same for a block's threads, in one of them. All then have the `variables`."""

    variables: list[Value]
    body: list[Statement]


class State(NamedTuple):
    """What a thread has so far of the "reduce" `node`, for each of `lanes` outer elements."""

    name: str
    node: Node
    lanes: int


class Reduce(NamedTuple):
    """One step in the life of a state, which goes in this order:

    - "start": it is declared, and empty
    - "add": it takes `lanes` elements of `args`; a state of one lane takes them all
    - "settle": it has all its elements
    - "gather": it takes in what was saved at `args`, in place of "add" and "settle"
    - "share": the threads that work on one outer element merge their states, and all get the result
    - "save": it goes to the scratch, to `args` = (the first byte of an array of states, each lane's place in that)
    """

    action: Literal["start", "add", "settle", "gather", "share", "save"]
    state: State
    args: tuple[Value, ...]
    lanes: int


Statement: TypeAlias = Let | Put | If | For | Once | Reduce


class Loops(NamedTuple):
    """One launch. `sizes` are the variables that the caller sets, and `scratch` the bytes for saved states."""

    body: list[Statement]
    sizes: dict[Value, int]
    blocks: int
    schedule: Schedule
    scratch: int
