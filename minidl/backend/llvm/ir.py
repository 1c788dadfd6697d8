"""Writes a function in LLVM's assembly language. Python's operators on registers and pointers append instructions."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from minidl.backend.core.dtypes import DType, bool_, int32, int64

ENTRY = "@entry"  # What every source calls its function. The compiler gives each its own name.
Operand: TypeAlias = "Register | float"


def type_of(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for a number or a vector."""
    if dtype.kind == "f":
        name = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        name = "i1" if dtype == bool_ else f"i{8 * dtype.itemsize}"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _binary(real: str, signed: str, unsigned: str = "", reflected: bool = False) -> Any:
    def method(self: Register, other: Operand) -> Register:
        first, second = alike(other, self) if reflected else alike(self, other)  # type: ignore[arg-type]
        name = {"f": real, "i": signed}.get(self.dtype.kind, unsigned or signed)
        return self.function.emit(f"{name} {first}, {second.name}", bool_ if "cmp" in name else self.dtype, first.lanes)

    return method


class Register:
    """A number, or a vector of them. `number` is its value if that is a constant, the same in every lane."""

    def __init__(self, function: Function, name: str, dtype: DType, lanes: int = 1, number: Any = None) -> None:
        self.function, self.name, self.dtype, self.lanes, self.number = function, name, dtype, lanes, number

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        """LLVM's name for its type."""
        return type_of(self.dtype, self.lanes)

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _binary("", "sdiv", "udiv"), _binary("", "srem", "urem")  # Towards zero, as in C.
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt"), _binary("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Register:
        return self.function.emit(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    def __abs__(self) -> Register:
        return intrinsic("fabs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def spread(self, lanes: int) -> Register:
        """A number repeated in every lane; a vector as it is."""
        if self.lanes > 1 or lanes == 1:
            return self
        if self.number is not None:
            return self.function.constant(self.number, self.dtype, lanes)
        first = self.function.constant(0, self.dtype, lanes).with_lane(0, self)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Register, places: Sequence[int]) -> Register:
        """Lanes chosen from this vector followed by `other`."""
        order = f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"
        return self.function.emit(f"shufflevector {self}, {other}, {order}", self.dtype, len(places))

    def lane(self, place: Register | int) -> Register:
        """One lane of a vector."""
        if self.lanes == 1:
            return self
        return self.function.emit(f"extractelement {self}, {self.function.operand(place)}", self.dtype)

    def with_lane(self, place: int, value: Register) -> Register:
        """This vector with one lane replaced."""
        return self.function.emit(f"insertelement {self}, {value}, i32 {place}", self.dtype, self.lanes)

    def convert(self, how: str, dtype: DType) -> Register:
        """The result of one of LLVM's conversions."""
        return self.function.emit(f"{how} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes)

    def bits_as(self, dtype: DType) -> Register:
        """The same bits as another type of the same size."""
        return self.convert("bitcast", dtype)

    def to(self, dtype: DType) -> Register:
        """The value in another type. A float that is out of an integer's range gives an unspecified one."""
        old = self.dtype
        if dtype == old:
            return self
        if dtype == bool_:
            return self.differs(0)
        if old.kind == "f" and dtype.kind == "f":
            return self.convert("fpext" if dtype.itemsize > old.itemsize else "fptrunc", dtype)
        if old.kind == "f":
            whole = self.convert("fptosi", np.dtype(f"i{max(dtype.itemsize, 4)}"))
            return self.function.emit(f"freeze {whole}", whole.dtype, self.lanes).to(dtype)
        if dtype.kind == "f":
            return self.convert("sitofp" if old.kind == "i" else "uitofp", dtype)
        if dtype.itemsize > old.itemsize or old == bool_:
            return self.convert("sext" if old.kind == "i" else "zext", dtype)
        return self.convert("trunc" if dtype.itemsize < old.itemsize else "bitcast", dtype)

    def fold(self, how: str) -> Register:
        """The lanes combined by "add", "or", "smax" or another of LLVM's reductions of integers."""
        if self.lanes == 1:
            return self
        return self.function.call(f"@llvm.vector.reduce.{how}.{_suffix(self)}", self, returns=self.dtype)

    def pointer(self, dtype: DType = int64) -> Pointer:
        """The memory at this address."""
        return Pointer(self.function, self.function.emit(f"inttoptr {self} to ptr", int64).name, dtype)


def alike(*operands: Operand) -> list[Register]:
    """Registers with equally many lanes. Python's numbers take the type of the last register."""
    registers = [one for one in operands if isinstance(one, Register)]
    last, lanes = registers[-1], max(one.lanes for one in registers)
    return [last.function.operand(one, last.dtype).spread(lanes) for one in operands]


def where(condition: Register, chosen: Operand, other: Operand) -> Register:
    """Lane by lane. At least one of the branches is a register."""
    chosen, other = (one.spread(condition.lanes) for one in alike(chosen, other))
    return condition.function.emit(f"select {condition}, {chosen}, {other}", chosen.dtype, chosen.lanes)


def least(first: Operand, second: Operand) -> Register:
    """The smaller, or `second` if either is NaN."""
    first, second = alike(first, second)
    return where(first < second, first, second)


def most(first: Operand, second: Operand) -> Register:
    """The larger, or `second` if either is NaN."""
    first, second = alike(first, second)
    return where(first > second, first, second)


def intrinsic(name: str, *operands: Operand) -> Register:
    """One of LLVM's own functions, whose arguments and result have one type."""
    first, *others = alike(*operands)
    return first.function.call(f"@llvm.{name}.{_suffix(first)}", first, *others, returns=first.dtype, lanes=first.lanes)


def multiply_add(first: Operand, second: Operand, third: Operand) -> Register:
    """first * second + third, in one instruction where the processor has it."""
    return intrinsic("fmuladd", first, second, third)


def _suffix(register: Register) -> str:
    element = f"f{8 * register.dtype.itemsize}" if register.dtype.kind == "f" else type_of(register.dtype)
    return element if register.lanes == 1 else f"v{register.lanes}{element}"


class Pointer:
    """Elements in memory. Adding a vector gives a pointer for each of its `lanes`."""

    def __init__(self, function: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.type = "ptr" if lanes == 1 else f"<{lanes} x ptr>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, offset: Register | int) -> Pointer:
        offset = self.function.operand(offset)
        moved = self.function.emit(f"getelementptr {type_of(self.dtype)}, {self}, {offset}", int64)
        return Pointer(self.function, moved.name, self.dtype, offset.lanes)

    def __getitem__(self, offset: Register | int) -> Register:
        return (self + offset).load()

    def __setitem__(self, offset: Register | int, value: Operand) -> None:
        (self + offset).store(self.function.operand(value, self.dtype))

    def of(self, dtype: DType) -> Pointer:
        """The same place, seen as elements of another type."""
        return Pointer(self.function, self.name, dtype)

    def or_zeros(self, exists: Register) -> Pointer:
        """This place, or else 512 bytes of zeros. That needs no branch, nor masks, which only some processors have."""
        self.function.globals["@zeros = private constant [64 x i64] zeroinitializer, align 64"] = None
        return Pointer(
            self.function, self.function.emit(f"select {exists}, {self}, ptr @zeros", int64).name, self.dtype
        )

    @property
    def address(self) -> Register:
        """The place as a number."""
        return self.function.emit(f"ptrtoint {self} to i64", int64)

    def load(self, lanes: int = 1, mask: Register | None = None) -> Register:
        """Neighbours, or each lane's own element. Where `mask` fails, nothing is read and the lane is 0."""
        zeros = self.function.constant(0, self.dtype, lanes)
        if mask is None:
            return self.function.emit(f"load {zeros.type}, {self}, align 1", self.dtype, lanes)
        name = self._masked("load" if self.lanes == 1 else "gather", zeros)
        return self.function.call(name, self, mask, zeros, returns=self.dtype, lanes=lanes)

    def store(self, value: Register, mask: Register | None = None) -> None:
        """The lanes for which `mask` holds. Of those with one place, the last wins."""
        if mask is None:
            self.function.lines.append(f"store {value}, {self}, align 1")
        else:
            name = self._masked("store" if self.lanes == 1 else "scatter", value)
            self.function.call(name, value, self, mask, returns=None)

    def _masked(self, name: str, value: Register) -> str:
        return f"@llvm.masked.{name}.{_suffix(value)}.{f'v{self.lanes}' * (self.lanes > 1)}p0"

    def prefetch(self, soon: bool = True) -> None:
        """Ask for this place's cache line, which need not exist: into the first cache if `soon`, else the second."""
        settings = [self.function.constant(number, int32) for number in (0, 2 + soon, 1)]  # Read, how near, data.
        self.function.call("@llvm.prefetch.p0", self, *settings, returns=None)


class Variable:
    """A register that can be set again."""

    def __init__(self, first: Register) -> None:
        self._place, self.lanes = first.function.stack(first.dtype, first.lanes), first.lanes
        self.set(first)

    def get(self) -> Register:
        """Its present value."""
        return self._place.load(self.lanes)

    def set(self, value: Operand) -> None:
        """Give it a new value."""
        self._place.store(self._place.function.operand(value, self._place.dtype).spread(self.lanes))


class Function:
    """A function of `count` 64-bit `arguments`, which are numbers or addresses. It returns such a number."""

    def __init__(self, count: int) -> None:
        self.arguments = [Register(self, f"%argument{number}", int64) for number in range(count)]
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}
        self._stack: list[str] = []
        self._block, self._blocks = "start", 0

    def source(self) -> str:
        """The text of a module that holds the finished function."""
        # With probes written out, Windows needs no __chkstk.
        head = f'define i64 {ENTRY}({", ".join(map(str, self.arguments))}) nounwind "probe-stack"="inline-asm" {{'
        return "\n".join([*self.globals, head, "start:", *self._stack, *self.lines, "ret i64 0", "}", ""])

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        """The result of an instruction."""
        name = f"%r{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return Register(self, name, dtype, lanes)

    def constant(self, number: Any, dtype: DType = int64, lanes: int = 1) -> Register:
        """The same number in every lane."""
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", np.array(number).astype(dtype)).hex()
        else:
            text = str(bool(number)).lower() if dtype == bool_ else str(int(number))
        return Register(self, text if lanes == 1 else f"splat ({type_of(dtype)} {text})", dtype, lanes, number)

    def operand(self, value: Operand, dtype: DType = int64) -> Register:
        """A register as it is, or a constant."""
        return value if isinstance(value, Register) else self.constant(value, dtype)

    def lane_numbers(self, lanes: int, dtype: DType = int64) -> Register:
        """0, 1, 2, ..."""
        return Register(self, f"<{', '.join(f'{type_of(dtype)} {lane}' for lane in range(lanes))}>", dtype, lanes)

    def first_lanes(self, count: Register | int, lanes: int) -> Register:
        """The mask of the first `count` lanes."""
        if isinstance(count, Register):
            return self.lane_numbers(lanes, int32) < least(count, lanes).to(int32)
        return Register(self, f"<{', '.join(f'i1 {int(lane < count)}' for lane in range(lanes))}>", bool_, lanes)

    def stack(self, dtype: DType, count: int) -> Pointer:
        """Room for some elements, until the function returns."""
        name = f"%stack{len(self._stack)}"
        self._stack.append(f"{name} = alloca {type_of(dtype, count)}, align 16")
        return Pointer(self, name, dtype)

    def call(self, callee: str | Register, *arguments: Any, returns: DType | None = int64, lanes: int = 1) -> Register:
        """Call a function by its name or its address."""
        arguments = tuple(one if isinstance(one, Pointer) else self.operand(one) for one in arguments)
        result = "void" if returns is None else type_of(returns, lanes)
        if isinstance(callee, str):
            self.globals[f"declare {result} {callee}({', '.join(one.type for one in arguments)})"] = None
        text = f"call {result} {callee if isinstance(callee, str) else callee.pointer().name}"
        text += f"({', '.join(map(str, arguments))})"
        if returns is None:
            self.lines.append(text)
        return self.constant(0) if returns is None else self.emit(text, returns, lanes)

    def leave(self, result: Register | int = 0) -> None:
        """Return from the function."""
        self.lines.append(f"ret {self.operand(result)}")
        self._begin(self._label())

    def _label(self) -> str:
        self._blocks += 1
        return f"block{self._blocks}"

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def _branch(self, condition: Register, chosen: str, other: str) -> None:
        self.lines.append(f"br {condition}, label %{chosen}, label %{other}")

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """What is written inside runs only if `condition` holds."""
        inside, after = self._label(), self._label()
        self._branch(condition, inside, after)
        self._begin(inside)
        yield
        self.lines.append(f"br label %{after}")
        self._begin(after)

    @contextmanager
    def loop(self, start: Register | int, stop: Register | int, step: Register | int = 1) -> Iterator[Register]:
        """What is written inside runs for each counter in range(start, stop, step)."""
        start, inside, after = self.operand(start), self._label(), self._label()
        self._branch(start < stop, inside, after)
        before = self._block
        self._begin(inside)
        place, counter = len(self.lines), self.emit("", int64)
        yield counter
        following = self.emit(f"add nsw {counter}, {self.operand(step).name}", int64)
        self._branch(following < stop, inside, after)
        self.lines[place] += f"phi i64 [{start.name}, %{before}], [{following.name}, %{self._block}]"
        self._begin(after)

    @contextmanager
    def repeat(self) -> Iterator[Any]:
        """What is written inside runs again and again. It gets a function that leaves the loop if a condition holds."""
        inside, after = self._label(), self._label()

        def until(condition: Register) -> None:
            self._branch(condition, after, following := self._label())
            self._begin(following)

        self.lines.append(f"br label %{inside}")
        self._begin(inside)
        yield until
        self.lines.append(f"br label %{inside}")
        self._begin(after)
