"""Writes the statements that evaluate a kernel's nodes and make its stores, a vector of lanes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from minidl.backend.codegen.schedule import is_vectorised
from minidl.backend.codegen.spelling import TYPES, literal, operation
from minidl.backend.core import dtypes, layout, nodes
from minidl.backend.core.kernel import Kernel, Slot, Store, roots_of
from minidl.backend.core.nodes import Node


class Writer:
    """Lines of C++ in nested scopes. Axis a's coordinate is `i{a}`, and lane `k` lies k further along the last axis.

    `numbers` gives the expression for each slot that is not in memory. Unless `static`, sizes become parameters.
    """

    def __init__(self, kernel: Kernel, aligned: Sequence[bool], numbers: dict[int, str], static: bool) -> None:
        self.kernel, self.aligned, self.numbers, self.static = kernel, aligned, numbers, static
        self.lines: list[str] = []
        self.sizes: dict[str, int] = {}
        self.values: dict[Node, str] = {}  # What is in scope.
        self.width = 1
        self.last_use: set[int] = set()  # The slots whose elements are now being read for the last time.
        self._depth, self._names = 1, itertools.count()
        self._moving = kernel.varying([len(kernel.shape) - 1]) if kernel.shape else set()
        self.index, self.count = ("i64", "u64") if _reach(kernel) >= 2**30 else ("int", "u32")

    def line(self, text: str) -> None:
        """Add one line."""
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def scope(self, opening: str, width: int | None = None) -> Iterator[None]:
        """A braced block, perhaps with another number of lanes."""
        self.line(f"{opening} {{".lstrip())
        outside = self.values, self.width
        self.values, self.width, self._depth = dict(self.values), width or self.width, self._depth + 1
        yield
        (self.values, self.width), self._depth = outside, self._depth - 1
        self.line("}")

    def each_lane(self, statements: Sequence[str], width: int | None = None) -> None:
        """Statements that are repeated for every lane `k`."""
        width = width or self.width
        if statements and width == 1:
            for statement in statements:
                self.line(statement.replace("[k]", "[0]"))
        elif statements:
            self.line("#pragma unroll")
            with self.scope(f"for (int k = 0; k < {width}; ++k)"):
                for statement in statements:
                    self.line(statement)

    def size(self, name: str, value: int) -> str:
        """A size or stride: its digits, or a parameter called `name`."""
        if self.static:
            return literal(value, dtypes.int64 if self.index == "i64" else dtypes.int32)
        self.sizes[name] = value
        return name

    def define(self, node: Node, expression: str) -> None:
        """Bring into scope a node that all lanes share."""
        self.values[node] = f"t{next(self._names)}"
        self.line(f"const {TYPES[node.dtype]} {self.values[node]} = {expression};")

    def evaluate(self, roots: Iterable[Node]) -> None:
        """Bring `roots` into scope: first what all lanes share, with the vector loads, then the rest lane by lane."""
        lanes: list[str] = []
        needed = nodes.walk(roots, enter=lambda found: found not in self.values)
        # Loads first: the compiler moves none ahead of a branch, and logarithms and divisions hold branches.
        for node in sorted(needed, key=lambda found: bool(found.args)):
            if node in self.values:
                continue
            if node.op == "constant":
                self.values[node] = literal(node.detail, node.dtype)
                continue
            if not self._varies(node):
                self.define(node, self._expression(node).replace("[k]", "[0]"))
                continue
            name, kind = f"t{next(self._names)}", TYPES[node.dtype]
            self.values[node] = f"{name}[k]"
            if node.op == "load" and self._together(node.detail, node.args):
                inside, access = (
                    self._inside(node.detail, node.args),
                    self._vector("load", node.detail, node.args, name),
                )
                self.line(f"{kind} {name}[{self.width}]{' = {}' if inside else ''};")
                self.line(_guarded(inside, access))
            else:
                self.line(f"{kind} {name}[{self.width}];")
                lanes.append(f"{name}[k] = {self._expression(node)};")
        self.each_lane(lanes)

    def in_turns(self, turns: int, roots: Sequence[Node], locate: Callable[[], None], work: Callable[[], None]) -> None:
        """Do `work` at the coordinates that `locate` gives each `turn`, with all turns' vector loads made first.

        The compiler would leave each load behind the last turn's stores, and so only one in flight.
        """
        needed = nodes.walk(roots, enter=lambda found: found not in self.values)
        loads = [node for node in needed if node.op == "load" and not node.args and node not in self.values]
        names = {node: f"t{next(self._names)}" for node in loads if self._together(node.detail, ())}
        for node, name in names.items():
            self.line(f"{TYPES[node.dtype]} {name}[{turns}][{self.width}];")
        for loading in (True, False) if names else (False,):
            self.line("#pragma unroll")
            with self.scope(f"for (int turn = 0; turn < {turns}; ++turn)"):
                locate()
                if loading:
                    for node, name in names.items():
                        self.line(self._vector("load", node.detail, (), f"{name}[turn]"))
                else:
                    self.values.update({node: f"{name}[turn][k]" for node, name in names.items()})
                    work()

    def store(self, stores: Sequence[Store], allowed: Sequence[str] = ()) -> None:
        """Evaluate and make `stores`, in the threads for which the conditions `allowed` hold."""
        stores = [self._unrounded(store) for store in stores]
        self.evaluate(roots_of(stores))
        for store in stores:
            slot, value = self.kernel.slots[store.slot], self.values[store.value]
            conditions = [*allowed, *self._inside(store.slot, store.indices)]
            conditions += [self.values[store.condition]] if store.condition else []
            if self._together(store.slot, store.roots[1:]):
                if not self._varies(store.value):
                    name = f"t{next(self._names)}"
                    self.line(f"const {TYPES[store.value.dtype]} {name}[] = {{{', '.join([value] * self.width)}}};")
                    value = name
                self.line(
                    _guarded(conditions, self._vector("store", store.slot, store.indices, value.removesuffix("[k]")))
                )
            else:
                access = f"store(p{store.slot} + ({self._place(store.slot, store.indices, True)}), {value});"
                repeated = any(slot.strides[-1:]) or any(map(self._varies, store.roots))
                self.each_lane([_guarded(conditions, access)], self.width if repeated else 1)

    def _unrounded(self, store: Store) -> Store:
        """Storing rounds anyway."""
        value, dtype = store.value, self.kernel.slots[store.slot].dtype
        if value.op == "cast" and value.detail == dtype and value.args[0].dtype == value.dtype:
            return store._replace(value=value.args[0])
        return store

    def _varies(self, node: Node) -> bool:
        return self.width > 1 and node in self._moving

    def _together(self, slot: int, controls: Iterable[Node]) -> bool:
        shared = not any(map(self._varies, controls))
        return shared and is_vectorised(self.kernel.slots[slot], self.aligned[slot], self.width)

    def _vector(self, action: str, slot: int, indices: Sequence[Node], name: str) -> str:
        kind = "halves" if self.kernel.slots[slot].dtype in dtypes.HALVES else "vector"
        kind += "<true>" * (action == "load" and slot in self.last_use)
        return f"{action}_{kind}(p{slot} + ({self._place(slot, indices, False)}), {name});"

    def _expression(self, node: Node) -> str:
        if node.op == "part":
            return f"{self.values[node.args[0]]}.part{node.detail}()"
        if node.op != "load":
            return operation(node, [self.values[arg] for arg in node.args])
        place = self._place(node.detail, node.args, True)
        if node.detail in self.numbers:
            return self.numbers[node.detail] + ("" if place == "0" else f" + {place}")
        value, inside = f"load(p{node.detail} + ({place}))", self._inside(node.detail, node.args)
        return f"{' && '.join(inside)} ? {value} : {literal(0, node.dtype)}" if inside else value

    def _place(self, number: int, indices: Sequence[Node], per_lane: bool) -> str:
        slot, last = self.kernel.slots[number], len(self.kernel.shape) - 1
        coordinates = [f"(i{a} + k)" if a == last and per_lane and self.width > 1 else f"i{a}" for a in range(last + 1)]
        coordinates += [f"({self.index}){self.values[index]}" for index in indices]
        strides = (*slot.strides, *(stride for _, stride in slot.table))
        terms = [
            coordinate if stride == 1 else f"{coordinate} * {self.size(f'stride{number}_{axis}', stride)}"
            for axis, (coordinate, stride) in enumerate(zip(coordinates, strides, strict=True))
            if stride
        ]
        return " + ".join(terms) or "0"

    def _inside(self, number: int, indices: Sequence[Node]) -> list[str]:
        """The conditions that a table's indices are in range. As unsigned, a negative index is a huge one."""
        conditions = []
        for axis, (index, (size, _)) in enumerate(zip(indices, self.kernel.slots[number].table, strict=True)):
            kind = "u32" if index.dtype.itemsize == 4 and self.index == "int" else "u64"
            conditions.append(f"({kind}){self.values[index]} < ({kind}){self.size(f'bound{number}_{axis}', size)}")
        return conditions


def _guarded(conditions: Sequence[str], statement: str) -> str:
    return f"if ({' && '.join(conditions)}) {statement}" if conditions else statement


def _reach(kernel: Kernel) -> int:
    """The largest count or offset that the kernel meets."""

    def span(slot: Slot) -> int:
        sizes, strides = zip(*zip(kernel.shape, slot.strides), *slot.table, (1, 0))
        low, high = layout.extent(sizes, strides)
        return max(high - low, *sizes)

    return max(kernel.outer_size, kernel.inner_size, *map(span, kernel.slots))
