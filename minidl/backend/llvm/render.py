"""Spells a loop program for LLVM. Every value of several lanes fills one `width`, and masks hide the spare lanes."""

from collections.abc import Mapping, Sequence

from minidl.backend.codegen.loops import Access, For, If, Let, Put, Reduce, State, Statement, Value
from minidl.backend.core.dtypes import bool_, float64, int64, is_float, uint8
from minidl.backend.core.kernel import Kernel
from minidl.backend.llvm.ir import Pointer, Register, Variable, where
from minidl.backend.llvm.jobs import Range, Task
from minidl.backend.llvm.operations import OPERATIONS, cast, packed, stored_as, unpacked
from minidl.backend.llvm.reductions import REDUCTIONS, STATE_WORDS, Fields, Reduction

_SHORT_SUM = 32  # Longer sums of floats are made in float64.


def render(kernel: Kernel, body: Sequence[Statement], sizes: Sequence[Value], width: int) -> str:
    """A task whose words are the slots' arguments, the address of the saved states, and the `sizes`.

    The variables "start0", "stop0", "number0" and so on hold its ranges.
    """
    renderer = _Renderer(kernel, sizes, width)
    renderer.run(body)
    return renderer.task.source()


class _Renderer:
    def __init__(self, kernel: Kernel, sizes: Sequence[Value], width: int) -> None:
        self.kernel, self.width = kernel, width
        self.down_columns = kernel.inner and len(kernel.shape) - 1 not in kernel.inner
        task = self.task = Task()
        self.arguments = [task.words[number] for number in range(len(kernel.slots) + 1)]
        self.variables = {size.detail: task.words[number] for number, size in enumerate(sizes, len(self.arguments))}
        for axis in range(len(kernel.shape)):
            self.variables |= {f"{name}{axis}": one for name, one in zip(Range._fields, task.range(axis))}
        self.definitions: dict[str, Value] = {}
        self.states: dict[str, list[Variable]] = {}

    def run(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let(variable, value):
                    self.variables[variable.detail], self.definitions[variable.detail] = self.value(value), value
                case Put(access, value, lanes):
                    self.put(access, packed(self.value(value), self.kernel.slots[access.slot].dtype), lanes)
                case If(condition, inside):
                    with self.task.when(self.value(condition) if condition else self.task.constant(True, bool_)):
                        self.run(inside)
                case For(counter, start, stop, step, _, inside):
                    with self.task.loop(self.value(start), self.value(stop), step) as self.variables[counter.detail]:
                        self.run(inside)
                case Reduce(action, state, args, lanes):
                    self.reduce(action, state, [*map(self.value, args)], lanes)

    def value(self, value: Value) -> Register:
        match value.op:
            case "variable":
                return self.variables[value.detail]
            case "constant":
                return self.task.constant(value.detail, value.dtype)
            case "number":
                word = self.arguments[value.detail]
                return (word.bits_as(float64) if is_float(value.dtype) else word).to(value.dtype)
            case "lane":
                return self.task.lane_numbers(self.width, value.dtype)
            case "part":
                state, number = value.detail
                parts = self.reduction(state).parts([field.get() for field in self.states[state.name]])
                return parts[number].to(value.dtype)
            case "cast" if value.args[0].op in ("add", "multiply", "lane") and _narrows(value):
                # Positions are counted in 64 bits, of which only half as many fit in a register.
                inner = value.args[0]
                args = tuple(Value("cast", (arg,), value.dtype, value.dtype, arg.lanes) for arg in inner.args)
                return self.value(Value(inner.op, args, value.dtype, None, value.lanes))
            case "cast":
                return cast(self.value(value.args[0]), value.detail)
            case "load":
                return unpacked(self.load(value.detail, value.lanes), self.kernel.slots[value.detail.slot].dtype)
        return OPERATIONS[value.op](*map(self.value, value.args))

    def place(self, access: Access) -> Pointer:
        """One pointer if the lanes are neighbours or share their place, else one for each."""
        offset, slot = _first_of_run(access.offset, self.definitions) or access.offset, self.kernel.slots[access.slot]
        place = self.arguments[access.slot].pointer(stored_as(slot.dtype)) + self.value(offset)
        if self.down_columns and access.vector and any(slot.strides[:-1]):
            (place + self.width).prefetch()  # The processor does not foresee the next column.
        return place

    def mask(self, guard: Register | None, lanes: int) -> Register:
        own = self.task.first_lanes(lanes, self.width)
        return own if guard is None else own & guard

    def load(self, access: Access, lanes: int) -> Register:
        place, guard = self.place(access), self.value(access.guard) if access.guard else None
        alone = not access.vector and access.offset.lanes == 1
        if guard is not None and place.lanes == 1 and (alone or guard.lanes == 1):
            place = place.or_zeros(guard.fold("or"))
            if alone:
                return where(guard, place.load(), 0)
            guard = None
        if alone:
            return place.load()
        whole = guard is None and lanes == self.width and place.lanes == 1
        return place.load(self.width, None if whole else self.mask(guard, lanes))

    def put(self, access: Access, value: Register, lanes: int) -> None:
        task, guard = self.task, self.value(access.guard) if access.guard else None
        if lanes > 1 and not access.vector and access.offset.lanes == 1:  # A flag takes the first lane that raises it.
            mask = self.mask(guard, lanes)
            with task.when(mask.fold("or")):
                self.place(access).store(value.lane(where(mask, task.lane_numbers(self.width), 99).fold("umin")))
        elif guard is not None and guard.lanes == 1:
            with task.when(guard):
                self.put(access._replace(guard=None), value, lanes)
        else:
            place = self.place(access)
            whole = lanes == 1 or (guard is None and lanes == self.width and place.lanes == 1)
            place.store(value.spread(self.width if lanes > 1 else 1), None if whole else self.mask(guard, lanes))

    def reduction(self, state: State) -> Reduction:
        return REDUCTIONS[state.node.detail](state.node, self.kernel.inner_size > _SHORT_SUM)

    def reduce(self, action: str, state: State, args: Fields, lanes: int) -> None:
        """A state of one lane that starts with more keeps them apart until it settles."""
        reduction, variables = self.reduction(state), self.states.get(state.name, [])
        old = [variable.get() for variable in variables]
        width = self.width if lanes > 1 else 1
        if action == "start":  # With no lanes, it will only gather.
            fields = reduction.empty() if lanes else reduction.empty_settled()
            width = self.width if max(lanes, state.lanes) > 1 else 1
            self.states[state.name] = [Variable(self.task.constant(*field, width)) for field in fields]
        elif action == "add":
            for variable, before, after in zip(variables, old, reduction.add(old, args), strict=True):
                partial = state.lanes == 1 and lanes < variable.lanes
                variable.set(where(self.mask(None, lanes), after, before) if partial else after)
        elif action == "settle":
            settled = reduction.settle(old)
            self.states[state.name] = [*map(Variable, reduction.fold(settled) if state.lanes == 1 else settled)]
        else:
            # The states of a vector lie field by field in the room of its lanes.
            first = self.arguments[-1].pointer(uint8) + (args[0] + args[1] * (8 * STATE_WORDS))
            places = [(first + 8 * lanes * number).of(stored_as(one.dtype)) for number, one in enumerate(old)]
            mask = None if lanes == width else self.mask(None, lanes)
            if action == "save":
                for place, field in zip(places, old):
                    place.store(packed(field, field.dtype), mask)
                return
            saved = [unpacked(place.load(width, mask), field.dtype) for place, field in zip(places, old)]
            for variable, merged in zip(variables, reduction.merge(old, saved), strict=True):
                variable.set(merged)


def _narrows(value: Value) -> bool:
    return value.args[0].dtype == int64 and value.dtype.kind == "i"


def _first_of_run(value: Value, definitions: Mapping[str, Value]) -> Value | None:
    """The first lane of an index whose lanes are seen to count up by 1, as those of a padded or joined row do."""
    if value.lanes == 1 or value.dtype.kind != "i" or value.dtype.itemsize < 4:
        return None
    if value.op == "variable":
        return _first_of_run(definitions[value.detail], definitions)
    if value.op == "lane":
        return Value("constant", (), value.dtype, 0)
    varying = [number for number, arg in enumerate(value.args) if arg.lanes > 1]
    if (value.op, varying) not in (("add", [0]), ("add", [1]), ("subtract", [0]), ("cast", [0])):
        return None
    first = _first_of_run(value.args[varying[0]], definitions)
    args = tuple(first if first and arg.lanes > 1 else arg for arg in value.args)
    return first and Value(value.op, args, value.dtype, value.detail)
