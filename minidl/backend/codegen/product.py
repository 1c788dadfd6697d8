"""Matrix products with an epilogue, for Hopper: which ones product.cuh can do, its tilings, and its source."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from string import Template
from typing import Any, NamedTuple

from minidl.backend.calls import Fused, Matmul
from minidl.backend.codegen import cuda
from minidl.backend.codegen.body import partial_starts, write_loops
from minidl.backend.codegen.loops import Access, For, If, Reduce, State, Value, apply, constant
from minidl.backend.codegen.program import Grid, alignment, template
from minidl.backend.codegen.schedule import THREADS, Schedule, state_bytes
from minidl.backend.codegen.statements import Point, Writer
from minidl.backend.core import dtypes, nodes
from minidl.backend.core.kernel import Kernel, Store, footprint, roots_of
from minidl.backend.core.primitives import cost_of

_SHARED_BYTES = 227 * 1024 - 1024 - 256  # A block's limit, less the room for aligning and for the barriers.
_REGISTERS = {2: 232, 3: 160, 4: 112}  # What each thread of so many consumers gets, when the producer keeps 32.
_LEAST_ELEMENTS = 2**22  # A smaller result stays in the cache, so a kernel of its own reads it as quickly.
_ELEMENTARY = 8  # The instructions of a function that makes the epilogue take longer than the product.
_DEEPEST = 1024  # Beyond this the epilogue is a small part of the work, and the library multiplies faster.


class Tiling(NamedTuple):
    """The size of a tile, and how many groups of warps take tiles in turn."""

    rows: int
    columns: int
    consumers: int


def applies(fused: Fused) -> bool:
    """Whether this is one large product of 16-bit matrices with aligned rows."""
    call, kernel = fused.call, fused.epilogue
    if not isinstance(call, Matmul) or call.sums is not None or call.outputs[0].dtype not in dtypes.HALVES:
        return False
    (a, b), (c,) = call.inputs[:2], call.outputs
    pitches = (max(view.element_strides[1:]) for view in (a, b, c))
    aligned = not any(size % 8 for size in (*pitches, *kernel.shape[-1:], *(one.address // 2 for one in call.operands)))
    plain = c.shape[0] == 1 == a.element_strides[2] and (call.bias is None or call.bias.element_strides == (1,))
    large = kernel.size >= _LEAST_ELEMENTS and 64 <= c.shape[1] < 2**31 and 8 <= b.shape[1] <= _DEEPEST
    return aligned and plain and large and (kernel.reduces or not kernel.inner)


def tilings(fused: Fused, processors: int) -> Iterator[Tiling]:
    """The two that are most worth timing."""
    kernel, (_, depth, n) = fused.epilogue, fused.inputs[1].shape
    states = 2 * sum(state_bytes(node) for node in kernel.nodes if node.op == "reduce")
    if any(cost_of([node]) >= _ELEMENTARY for node in kernel.varying(range(fused.row_axes))):
        wanted = [(128, 128, 3), (128, 64, 4), (64, 128, 3)]
    elif len(_large_loads(kernel)) > 1 and n > 64:  # More warps keep more loads in flight.
        wanted = [(64, 192 if n % 128 and n <= 192 else 128, 3), (128, 128, 2) if depth > 256 else (128, 96, 3)]
    else:
        wanted = [(128, 128, 2), (64, 128, 3)]
    found = []
    for rows, most, consumers in [*wanted, (128, 64, 2)]:
        columns = n if n <= most else -(-n // (16 * -(-n // most))) * 16  # So that no two tiles share a sector.
        tiling = Tiling(rows, columns, consumers)
        if rows * columns // 128 + states + 16 <= _REGISTERS[consumers] and _blocks(fused, tiling, processors):
            found.append(tiling)
    return itertools.islice(dict.fromkeys(found), 2)


def _large_loads(kernel: Kernel) -> list[nodes.Node]:
    return [one for one in kernel.loads if footprint(kernel.shape, kernel.slots[one.detail].strides) == kernel.size]


def _blocks(fused: Fused, tiling: Tiling, processors: int) -> int:
    """The size of the grid, or 0 if there is none. A block that keeps to its columns need fetch them only once."""
    (_, m, depth), n = fused.inputs[0].shape, fused.outputs[0].shape[2]
    across = -(-n // tiling.columns)
    blocks = min(processors, -(-m // tiling.rows) * across)
    if depth <= 256 and blocks % across <= blocks // 24:
        blocks -= blocks % across
    if not fused.epilogue.reduces:
        return blocks
    blocks -= blocks % (across // math.gcd(across, tiling.consumers))  # A consumer that reduces must keep to them.
    return blocks if blocks * tiling.consumers > across else 0


class Product:
    """The `source` for one tiling. Its launches take `arguments`; the first also a tensor map of each factor."""

    def __init__(self, fused: Fused, tiling: Tiling, processors: int) -> None:
        self._fused, self._tiling, self._work = fused, tiling, fused.work
        call, kernel, (rows, columns, consumers) = fused.call, fused.epilogue, tiling
        (a, b), blocks = call.inputs[:2], _blocks(fused, tiling, processors)
        self.b_by_rows = b.element_strides[2] == 1
        self._reductions = [node for node in kernel.nodes if node.op == "reduce"]
        across, vectors = -(-b.shape[2] // columns), columns // 8
        parts = blocks * consumers // across
        *starts, self.scratch = partial_starts(kernel, parts)
        staged = max([16 * rows * (vectors | (vectors % 8 > 0)), *(1024 * state_bytes(r) for r in self._reductions)])
        a_bytes, b_bytes = 128 * rows, 128 * (-(-columns // 64) * 64 if self.b_by_rows else columns)
        room, whole_b = _SHARED_BYTES - consumers * staged, -(-a.shape[2] // 64) * b_bytes
        b_stays = blocks % across == 0 and room - whole_b >= 3 * max(a_bytes, 16384)
        stages = min((room - whole_b) // a_bytes if b_stays else room // (a_bytes + b_bytes), 12)
        self.shared_bytes = 1024 + stages * a_bytes + (whole_b if b_stays else stages * b_bytes) + consumers * staged
        self.launches = [Grid(cuda.identifier(fused.name), blocks, 128 * (consumers + 1))]
        self._numbers = {n: value for n, value in enumerate(self._work.arguments) if not kernel.slots[n].memory}
        self._states = {node: State(f"r{number}", node, 8) for number, node in enumerate(self._reductions)}
        element, count = cuda.TYPES[a.dtype], columns // 2
        registers = ", ".join(f"%{number}" for number in range(count))
        saves = [f"save(r{number}, staged, scratch + {start}, worker);" for number, start in enumerate(starts)]
        text = Template(template("product.cuh")).substitute(
            tiling._asdict(),
            element=element,
            m=a.shape[1],
            n=b.shape[2],
            k=a.shape[2],
            stages=stages,
            blocks=blocks,
            parts=parts,
            staged_bytes=staged,
            b_by_rows=int(self.b_by_rows),
            b_stays=int(b_stays),
            biased=int(call.bias is not None),
            words=len(kernel.slots) + 2,
            entry=self.launches[0].entry,
            registers=_REGISTERS[consumers],
            instruction=f"m64n{columns}k16.f32.{element}.{element} {{{registers}}}, %{count}, %{count + 1}",
            sums=", ".join(f'"+f"(sums[{number}])' for number in range(count)),
            pointers=_indented(self._pointers(), 8),
            starts=_rendered([Reduce("start", state, (), 8) for state in self._states.values()], 8),
            prefetches=_indented(self._prefetches(), 12),
            tile_slot=len(kernel.slots),
            epilogue=_rendered(self._epilogue(), 16),
            saves=_indented(saves, 8),
        )
        closing = [self._closing(parts)] if self._reductions else []
        self.source = "\n".join([template("prelude.cuh"), template("reduce.cuh"), text, *closing])

    def arguments(self, addresses: Sequence[int], scratch: int) -> list[int]:
        """The words for the addresses of the call's operands."""
        slots = zip(self._fused.epilogue.slots, self._fused.arguments, strict=True)
        return [scratch, addresses[2], *(addresses[place] if slot.memory else 0 for slot, place in slots)]

    def _pointers(self) -> list[str]:
        slots = enumerate(self._fused.epilogue.slots)
        lines = [f"auto* p{n} = pointer<{cuda.TYPES[s.dtype]}>(words.word[{n + 2}]);" for n, s in slots if s.memory]
        return [*lines, "char* scratch = pointer<char>(words.word[0]);"]

    def _prefetches(self) -> Iterator[str]:
        """The epilogue's operands that lie as the result does are sent to L2 while the tile is multiplied."""
        kernel = self._fused.epilogue
        result, pitch = self._fused.result_slot, self._fused.outputs[0].element_strides[1]
        for number in dict.fromkeys(load.detail for load in kernel.loads if not load.args):
            slot = kernel.slots[number]
            if number != result and slot.strides == kernel.slots[result].strides:
                yield f"for (int column = 0; column < COLUMNS; column += {128 // slot.dtype.itemsize})"
                yield "    if (thread < lines && left + column < N)"
                yield f"        prefetch(p{number} + (i64)(top + thread) * {pitch} + left + column);"

    def _epilogue(self) -> list[Any]:
        """One thread's rows of a tile, a few at a time so that their loads are in flight together."""
        fused, kernel, columns = self._fused, self._fused.epilogue, self._tiling.columns
        writer = Writer(kernel, alignment(self._work), self._numbers, static=True)
        result = nodes.load(fused.result_slot, kernel.slots[fused.result_slot].dtype)
        stores = list(kernel.passes.inner_stores if kernel.reduces else kernel.stores)
        stores += [Store(fused.result_slot, result)] * fused.keeps_result
        roots = [*roots_of(stores), *(arg for node in self._reductions for arg in node.args)]
        top, left, vector, first, lines = map(_given, ("top", "left", "vector", "first_line", "lines"))
        row_axes, column_axes = range(fused.row_axes), range(fused.row_axes, len(kernel.shape))
        corner = Point(8, _coordinates(writer, kernel, column_axes, left + vector * 8), {}, self._states)
        varying = kernel.varying(row_axes)
        writer.evaluate(corner, [node for node in nodes.walk(roots) if node not in varying])
        stride, line = 128 // (columns // 8), writer.variable("line", dtypes.int32)
        with writer.inside(For(line, first, lines, stride * (together := self._together(varying)), 1, [])):
            points = []
            for turn in range(together):
                own = writer.let("own", apply("minimum", line + turn * stride, lines - 1))
                point = corner.moved(_coordinates(writer, kernel, row_axes, top + own))
                place = Access(len(kernel.slots), _given(f"place({own.detail}, vector)"), None, True)
                point.values[result] = writer.let("t", Value("load", (), result.dtype, place, 8))
                writer.load_vectors(point, roots)
                points.append(point)
            for turn, point in enumerate(points):
                with writer.inside(If(line + turn * stride < lines if turn else None, [])):
                    writer.accumulate(point, self._reductions)
                    writer.store(point, stores)
        return writer.body

    def _together(self, varying: set[nodes.Node]) -> int:
        """As many rows as the registers allow, if there is anything to load."""
        large = _large_loads(self._fused.epilogue)
        if len(large) == 1:
            return 1 if cost_of(varying) > 16 else 2
        return 4 if 32 * len(large) + 64 <= _REGISTERS[self._tiling.consumers] else 2

    def _closing(self, parts: int) -> str:
        """The kernel that merges the consumers' states, and makes the stores of each column."""
        schedule, name = Schedule(1, THREADS, 1, parts=parts), self.launches[0].entry + "_closing"
        loops = write_loops(self._fused.epilogue, schedule, alignment(self._work), self._numbers, static=True)[-1]
        self.launches.append(Grid(name, loops.blocks, THREADS))
        lines = [f"__shared__ u64 shared[{cuda.shared_bytes(loops) // 8 + 1}];", "const u32 block = blockIdx.x;"]
        body = _indented([*lines, *self._pointers(), "take_turn();"], 4), cuda.render(loops.body, loops.schedule)
        return "\n".join(
            [f'extern "C" __global__ void {name}(const __grid_constant__ Arguments words) {{', *body, "}\n"]
        )


def _given(text: str) -> Value:
    """An int that the template has."""
    return Value("variable", (), dtypes.int32, text)


def _coordinates(writer: Writer, kernel: Kernel, axes: Sequence[int], flat: Value) -> dict[int, Value]:
    found, flat = {}, flat.to(writer.count)
    for axis in reversed(axes):
        size = constant(kernel.shape[axis], writer.count)
        found[axis] = writer.let(f"i{axis}", (flat if axis == axes[0] else flat % size).to(writer.index))
        flat //= size
    return found


def _rendered(body: list[Any], depth: int) -> str:
    return textwrap.indent(cuda.render(body, Schedule(1, 1, 1)), " " * (depth - 4))


def _indented(lines: Any, depth: int) -> str:
    return textwrap.indent("\n".join(lines), " " * depth)
