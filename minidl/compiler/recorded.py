"""One run of a function's Python: what it depends on, its program, and what a replay leaves behind."""

from __future__ import annotations

import functools
import itertools
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.backend import devices
from minidl.backend.core import severed
from minidl.backend.core.random import random_state
from minidl.backend.core.view import Buffer, LateBuffer
from minidl.compiler import trees
from minidl.compiler.arguments import Arguments
from minidl.compiler.audits import Evidence
from minidl.compiler.guards import same
from minidl.compiler.programs import Interface, Programs, Signature, as_bytes
from minidl.compiler.reach import Path, Reach
from minidl.compiler.recorder import Recorder
from minidl.compiler.results import Results, filled_in
from minidl.compiler.state import Effects, Needs
from minidl.compiler.watcher import Line
from minidl.tensors import Parameter, Tensor

_ABOUT_FLOATS = (
    "A float argument of a compiled function arrives as a 0-d tensor. Where a Python number is needed, name it in the "
    "closure or bind it with functools.partial."
)
_warned: dict[Any, Any] = {}


def name_of(value: Any) -> str:
    """What messages call a function or an object."""
    named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType)
    return getattr(value if named else type(value), "__name__", "a method")


def _warn_of_type_tests(tested: dict[Any, Line], arguments: Arguments) -> None:
    """Floats and NumPy arrays arrive as tensors, so code that asks what they are takes another branch than eagerly."""
    kinds = ["float", "Real", "Number"] * bool(arguments.floats)
    kinds += ["ndarray" for one in arguments.given if isinstance(one, np.ndarray)]
    for kind in [kind for kind in kinds if kind in tested][:1]:
        text = f"A compiled function gets its {kind} arguments as tensors, so `isinstance` is False for them. "
        warnings.warn_explicit(f"{text}Test them before the call.", UserWarning, *tested[kind], registry=_warned)


class Recording:
    """Making one runs the function's Python, but none of its work, and leaves modules and tensors as they were.

    Attributes:
        key: The arguments and modes that it serves.
        replays: How many more calls it may serve before it is audited.
        stores: Whether the Python stored tensors, which have no values until it is run.
        error: What the Python raised after storing some. It then holds the work up to there.
    """

    def __init__(self, function: Callable[..., Any], key: Any, arguments: Arguments, programs: Programs) -> None:
        self.key, self.replays, self._name = key, 0, name_of(function)
        self.error: BaseException | None = None
        recorder = Recorder(function)
        (args, kwargs), blocks, stand_ins = arguments.stand_ins(recorder)
        given = tuple(trees.leaves((args, kwargs)))
        try:
            try:
                returned = recorder.run(args, kwargs)
            except BaseException as error:
                returned, self.error = None, error
            if self.error is None and not same(tuple(trees.leaves((args, kwargs))), given):
                raise RuntimeError(
                    "The compiled function changes a list, dict or dataclass among its arguments, and gets only a copy "
                    "of it. Write into an existing tensor with copy_(), or return the value and store it outside."
                )
            reach = Reach(recorder.watcher)
            for value in (*recorder.functions, *arguments.objects):
                reach.follow(value, Path(name_of(value)))
            _warn_of_type_tests(reach.names.tested, arguments)
            self.needs = Needs(recorder, stand_ins, reach)
            inputs = [*blocks, *self.needs.carried]
            results = Results(recorder, inputs)
            self._template = results.template(returned)
            trains = any("_grad" in touched.replaced for _, touched in recorder.owners())
            self._severed = [] if trains else list(results.differentiable)
            self._effects = Effects(recorder, stand_ins, results, reach, returned)
            self.stores = self._effects.stored is not None
            if self.error is not None and (recorder.vote or not self.stores):
                raise self.error
            self.needs.add(reach, recorder)
            self._written = [buffer for buffer in recorder.written if results.is_lasting(buffer)]
            copies = [(buffer, copy) for buffer in self._written for copy in (buffer.copies or {}).values()]
            self._rewritten = [(buffer, copy) for buffer, copy in copies if copy.version == buffer.version]
        except Exception as error:
            if arguments.floats:
                error.add_note(_ABOUT_FLOATS)
            raise
        finally:
            recorder.undo()
        if any(isinstance(buffer, LateBuffer) for buffer in recorder.written):
            raise RuntimeError("A float argument of a compiled function cannot be changed in place. Write x = x * 2.")
        self.vote, self._draws, self._results = recorder.vote, recorder.draws, list(results.buffers)
        self._copies = [(buffer, buffer.copies[dtype]) for buffer, dtype in recorder.copies if buffer.copies]
        self._written_inputs = [number for number, buffer in enumerate(inputs) if buffer in recorder.written]
        tensors = [owner for owner, _ in recorder.owners() if isinstance(owner, Tensor)]
        self._leaves = {one._data.buffer for one in tensors if one._data.buffer.memory is not None}
        signature = self._find_program(recorder, inputs, reach, programs)
        reached = [*signature.reached, *(buffer for buffer, _ in self._copies)]
        self.reached = {buffer: buffer in recorder.written for buffer in reached}  # Whether it is written.
        self.evidence = Evidence(recorder, reach, signature, [returned, *self._effects.values], self._effects.stored)

    def _find_program(self, recorder: Recorder, inputs: list[Buffer], reach: Reach, programs: Programs) -> Signature:
        late = recorder.late_values
        weights = {one._data.buffer for one, _ in reach.tensors.values() if isinstance(one, Parameter)}
        weights.update(copy.array.buffer for _, copy in self._copies)
        late_buffers = [array.buffer for array, _ in late.values()]
        interface = Interface([*inputs, *self._results], late_buffers, self._effects.kept, weights)
        signature = Signature(recorder, interface)
        self.program = programs.find(recorder, interface, signature, recorder.device or devices.resolve())
        self._effects.keep_in(self.program.kept)
        self._tables = [(signature.tables[key], 0) for key in self.program.varying_tables]
        self._floats: list[float] = []  # The float arguments of the call in progress.
        self._late = [getter or functools.partial(self._floats.__getitem__, key) for key, (_, getter) in late.items()]
        self._late += [itertools.repeat(signature.numbers[key]).__next__ for key in self.program.varying_numbers]
        return signature

    def shares_state(self, arguments: Arguments) -> bool:
        """Whether a gradient or reassigned attribute is now a tensor that the function also reaches by itself."""
        return any(map(self._clashes, filter(self.reached.__contains__, self.needs.bound(arguments.tensors))))

    def clashes(self, arguments: Arguments) -> list[Buffer]:
        """The arguments' buffers that the function also reaches by itself, where it matters that they are the same."""
        carried = self.needs.bound(arguments.tensors) if self._written_inputs and self.needs.carried else ()
        found = []
        for tensor in arguments.tensors:
            buffer = tensor._data.buffer
            if tensor._requires_grad and (buffer in self.reached or buffer in self._leaves):
                found.append(buffer)  # One leaf must have one gradient.
            elif (buffer in self.reached and self._clashes(buffer)) or buffer in carried:
                found.append(buffer)
        return found

    def _clashes(self, buffer: Buffer) -> bool:
        return self.reached[buffer] or bool(self._written_inputs)

    def run(self, arguments: Arguments) -> Any:
        """Do what the recorded call did, with these arguments."""
        fresh, inputs = {}, self._inputs(arguments) if self.needs.carried else arguments.blocks
        if self._written_inputs:
            written = [inputs[number][0] for number in self._written_inputs]
            write_backs = arguments.originals(written)
        bound, program = inputs.copy(), self.program
        for buffer in self._results:
            fresh[buffer] = new = buffer.device.allocate(buffer.nbytes)
            bound.append((new, 0))
        if program.size:
            bound += self._tables
            (program.replay or program.load()).run(bound, self._begin(arguments, self._draws))
        for buffer in self._written:
            buffer.version += 1
        for buffer, copy in self._rewritten:
            copy.version = buffer.version
        self._effects.apply(arguments.tensors, fresh)
        if self._written_inputs:
            for buffer in written:
                buffer.version += 1
            for array, original in write_backs:
                original[...] = array
        for buffer in self._severed:
            severed.mark(fresh[buffer], self._name)
        return filled_in(self._template, fresh)

    def _inputs(self, arguments: Arguments) -> list[tuple[Buffer, int]]:
        return arguments.blocks + [(buffer, 0) for buffer in self.needs.bound(arguments.tensors)]

    def _begin(self, arguments: Arguments, draws: int) -> list[float]:
        """Refresh the 16-bit copies, and return the late values."""
        for buffer, copy in self._copies:
            if copy.version != buffer.version or buffer.exported:
                copy.refresh(buffer)
        self._floats[:] = arguments.floats
        if not draws:
            return [*map(operator.call, self._late)]
        with random_state._lock:  # No other thread may take the same draws.
            late = [*map(operator.call, self._late)]
            random_state._draws += draws
        return late

    def time_dispatches(self, arguments: Arguments, repeats: int = 7) -> list[float]:
        """Each dispatch's median seconds. What the runs write is put back afterwards, so they leave no trace."""
        if not self.program.size:
            return []
        replay, inputs, late = self.program.load(), self._inputs(arguments), self._begin(arguments, 0)
        gradients = [buffer for program in self.program.arena.programs for buffer in program.kept]
        changing = [*self._written, *gradients, *(inputs[number][0] for number in self._written_inputs)]
        arrays = [*map(as_bytes, changing)]
        saved = [array.copy() for array in arrays]
        bound = inputs + [(buffer.device.allocate(buffer.nbytes), 0) for buffer in self._results] + self._tables
        try:
            replay.run(bound, late)
            times = [replay.time_dispatches() for _ in range(repeats)]
        finally:
            for array, copy in zip(arrays, saved, strict=True):
                array[...] = copy
        return np.median(times, axis=0).tolist()
