"""Spells a loop program in CUDA C++. A value of several lanes is an array, and `k` counts its lanes."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from minidl.backend.codegen.loops import (
    THREAD,
    UINT32,
    UINT64,
    For,
    If,
    Let,
    Loops,
    Once,
    Put,
    Reduce,
    State,
    Statement,
    Value,
)
from minidl.backend.codegen.schedule import Schedule, state_bytes
from minidl.backend.core import dtypes
from minidl.backend.core.dtypes import DType
from minidl.backend.core.primitives import PRIMITIVES

_NAMES = ("bool", "u8", "signed char", "short", "int", "i64", "f16", "bf16", "float", "double", "u32", "u64")
TYPES = dict(zip([*dtypes.ALL.values(), UINT32, UINT64], _NAMES, strict=True))
_OPERATORS = {"quotient": "{0} / {1}", "modulo": "{0} % {1}"}


def render(body: Sequence[Statement], schedule: Schedule) -> str:
    """Statements that use `block`, `shared`, `scratch`, the sizes, and `p0` or `a0` for a slot's pointer or number."""
    return "\n".join(_block("", body, schedule)[1:-1])


def shared_bytes(loops: Loops) -> int:
    """How much shared memory the threads of a block talk through. Those of one warp need none."""
    schedule = loops.schedule
    if schedule.inner_lanes == 1 or schedule.inner_lanes * schedule.lane_stride <= 32:
        return 0
    states = [one.state for one in loops.body if isinstance(one, Reduce)]
    each_warp = max((state_bytes(state.node) * state.lanes * schedule.lane_stride for state in states), default=0)
    passed = [8 * len(one.variables) for one in loops.body if isinstance(one, Once)]
    return max([each_warp * schedule.threads // 32, *passed])


def literal(value: float, dtype: DType) -> str:
    """A constant of exactly the C type of `dtype`."""
    if dtype == dtypes.bool_:
        return "true" if value else "false"
    if not dtypes.is_float(dtype):
        suffix = {dtypes.int64: "LL", UINT32: "u", UINT64: "uLL"}.get(dtype, "")
        # C reads a sign apart from the digits, and the digits of the lowest integer do not fit in its type.
        lowest = dtype.itemsize >= 4 and value == -(2 ** (8 * dtype.itemsize - 1))
        text = f"{value + 1}{suffix} - 1" if lowest else f"{value}{suffix}"
        return f"({TYPES[dtype]}){text}" if dtype.itemsize < 4 else f"({text})" if value < 0 else text
    if not math.isfinite(value):
        bits = "0x7fffffffu" if math.isnan(value) else "0x7f800000u" if value > 0 else "0xff800000u"
        return f"({TYPES[dtype]})__uint_as_float({bits})"
    text = repr(float(value)) + ("f" if dtype == dtypes.float32 else "")
    return f"({text})" if text.startswith("-") else text


def identifier(name: str) -> str:
    """A C identifier that recalls `name`, whatever text that is."""
    return "minidl_" + re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:80]


def expression(value: Value, nested: bool = False) -> str:
    """Lane `k` of a value; if `nested`, safe to put beside any operator."""
    lane = "k" if value.lanes > 1 else "0"
    match value.op:
        case "variable":
            return "threadIdx.x" if value == THREAD else value.detail + "[k]" * (value.lanes > 1)
        case "constant":
            return literal(value.detail, value.dtype)
        case "number":
            return f"a{value.detail}"
        case "lane":
            return lane
        case "pick":
            return f"{value.args[0].detail}[{value.detail}]"
        case "part":
            return f"{value.detail[0].name}[{lane}].part{value.detail[1]}()"
        case "cast" if value.detail in dtypes.HALVES:
            return f"rounded({TYPES[value.detail]}(), {expression(value.args[0])})"
        case "cast":
            return f"({TYPES[value.dtype]}){expression(value.args[0], True)}"
        case "load":
            text, guard = f"load(p{value.detail.slot} + {expression(value.detail.offset, True)})", value.detail.guard
            text = f"{expression(guard)} ? {text} : {literal(0, value.dtype)}" if guard else text
        case _:
            form = _OPERATORS.get(value.op) or PRIMITIVES[value.op].c
            text = form.format(*(expression(arg, arg.op != value.op or n > 0) for n, arg in enumerate(value.args)))
    return f"({text})" if nested else text


def _block(opening: str, body: Sequence[Statement], schedule: Schedule) -> list[str]:
    lines = []
    for lanes, group in itertools.groupby(body, _lanes_one_by_one):
        run = list(group)
        if lanes > 1:
            lines += [
                f"{TYPES[one.variable.dtype]} {one.variable.detail}[{lanes}];" for one in run if isinstance(one, Let)
            ]
        lines += _each_lane(lanes, *(line for statement in run for line in _statement(statement, schedule)))
    return [f"{opening} {{", *(f"    {line}" for line in lines), "}"]


def _lanes_one_by_one(statement: Statement) -> int:
    """The lanes of a statement that can share a loop over them with its neighbours, or else 1."""
    match statement:
        case Let(_, value) if value.op != "vector" and not (value.op == "load" and value.detail.vector):
            return value.lanes
        case Reduce("add" | "settle" | "gather" | "save", state, args, lanes):
            whole = state.node.detail == "softmax" and state.lanes == 1 and args and args[0].lanes > 1
            return 1 if whole else lanes  # Given a whole vector, a softmax rescales its total only once.
    return 1


def _each_lane(lanes: int, *lines: str) -> list[str]:
    if lanes == 1:
        return list(lines)
    return ["#pragma unroll", f"for (int k = 0; k < {lanes}; ++k) {{", *(f"    {line}" for line in lines), "}"]


def _statement(statement: Statement, schedule: Schedule) -> Iterator[str]:
    match statement:
        case Let(variable, value) if value.lanes == 1:
            yield f"const {TYPES[variable.dtype]} {variable.detail} = {expression(value)};"
        case Let(variable, value) if _lanes_one_by_one(statement) > 1:
            yield f"{expression(variable)} = {expression(value)};"
        case Let(variable, Value(op="vector", args=args)):
            yield f"const {TYPES[variable.dtype]} {variable.detail}[] = {{{', '.join(map(expression, args))}}};"
        case Let(variable, Value(detail=access)):
            yield f"{TYPES[variable.dtype]} {variable.detail}[{variable.lanes}]{' = {}' if access.guard else ''};"
            place = f"p{access.slot} + {expression(access.offset, True)}"
            yield _guarded(access.guard, f"load_vector{'<true>' * access.last_use}({place}, {variable.detail});")
        case Put(access, value, lanes):
            place, text = f"p{access.slot} + {expression(access.offset, True)}", expression(value)
            if access.vector:
                array = value.detail if value.lanes > 1 else f"{{{', '.join([text] * lanes)}}}"
                yield _guarded(access.guard, f"store_vector({place}, {array});")
            else:
                yield from _each_lane(lanes, _guarded(access.guard, f"store({place}, {text});"))
        case If(Value() as condition, body, otherwise):
            yield from _block(f"{'else ' * otherwise}if ({expression(condition)})", body, schedule)
        case For(counter, start, stop, step, unroll, body):
            name, first = counter.detail, f"{TYPES[counter.dtype]} {counter.detail} = {expression(start)}"
            yield from [f"#pragma unroll {unroll}"] if unroll else []
            yield from _block(f"for ({first}; {name} < {expression(stop, True)}; {name} += {step})", body, schedule)
        case Once(variables, body):
            places = {one: f"*({TYPES[one.dtype]}*)((u64*)shared + {number})" for number, one in enumerate(variables)}
            yield from _block("if (threadIdx.x == 0)", body, schedule)[:-1]
            yield from [*(f"    {place} = {one.detail};" for one, place in places.items()), "}", "__syncthreads();"]
            yield from (f"const {TYPES[one.dtype]} {one.detail} = {place};" for one, place in places.items())
            yield "__syncthreads();"
        case Reduce(action, state, args, _):
            texts = [expression(arg, True) for arg in args]
            whole = _lanes_one_by_one(statement) == 1
            yield _reduce(action, state, [text.removesuffix("[k]") for text in texts] if whole else texts, schedule)


def _guarded(guard: Value | None, line: str) -> str:
    return f"if ({expression(guard)}) {line}" if guard else line


def _reduce(action: str, state: State, args: list[str], schedule: Schedule) -> str:
    """The states' types and methods are in reduce.cuh."""
    own = f"{state.name}[{'k' if state.lanes > 1 else 0}]"
    if action in ("add", "settle"):
        return f"{own}.{action}({', '.join(args)});"
    if action == "share":
        return f"merge_lanes<{schedule.inner_lanes}, {schedule.lane_stride}>({state.name}, shared);"
    kind = f"{state.node.detail.title()}<{', '.join(TYPES[arg.dtype] for arg in state.node.args)}>"
    if action == "start":
        return f"{kind} {state.name}[{state.lanes}];"
    saved = f"(({kind}*)(scratch + {args[0]}))[{args[1]}]"
    return f"{saved} = {own};" if action == "save" else f"{own}.merge({saved});"
