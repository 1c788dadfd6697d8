"""One recording of a function: made once, replayed for every call that it fits."""

from __future__ import annotations

import functools
import gc
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.call import Call, Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.random import random_state
from minidl.backend.core.view import Buffer, LateBuffer, View
from minidl.compiler import trees
from minidl.compiler.arguments import Arguments
from minidl.compiler.build import Built, build
from minidl.compiler.guards import Guard, fixed_value
from minidl.compiler.recorder import Recorder
from minidl.compiler.results import Results, filled_in
from minidl.compiler.state import Effects, Needs
from minidl.compiler.trace import Trace
from minidl.tensors import Tensor

_ABOUT_FLOATS = (
    "A float argument of a compiled function arrives as a 0-d tensor. Where a Python number is needed, name it in the "
    "closure or bind it with functools.partial."
)


class Recording:
    """Making one runs the function's Python and changes nothing. Its first `run` compiles it."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        recorder = Recorder()
        recorder.watch(function)
        recorder.guards += [fixed_value(f"the {type(one).__name__} argument", one) for one in arguments.objects]
        (args, kwargs), blocks, stand_ins = arguments.stand_ins(recorder)
        containers = Guard("a list, dict or dataclass among its arguments", lambda: (*trees.leaves((args, kwargs)),))
        try:
            with recorder.active(containers):
                returned = function(*args, **kwargs)
            self._needs = Needs(recorder, stand_ins)
            tensors = (owner for owner, _ in recorder.owners() if isinstance(owner, Tensor))
            self._leaves = {one._data.buffer for one in tensors if one._data.buffer.memory is not None}
            results = Results(recorder, [*blocks, *self._needs.carried])
            self._template = results.template(returned)
            self._effects = Effects(recorder, stand_ins, results)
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
        self.vote = recorder.vote
        self._device, self._draws, self._results = recorder.device, recorder.draws, list(results.buffers)
        self._copies = [(buffer, buffer.copies[dtype]) for buffer, dtype in recorder.copies if buffer.copies]
        self._floats: list[float] = []  # The float arguments of the call in progress.
        late = recorder.late_values
        self._late = [getter or functools.partial(self._floats.__getitem__, key) for key, (_, getter) in late.items()]
        self._late_buffers = [array.buffer for array, _ in late.values()]
        inputs = [*blocks, *self._needs.carried]
        self._written_inputs = [number for number, buffer in enumerate(inputs) if buffer in recorder.written]
        self._make_trace(recorder, [*inputs, *self._results])
        self.built: Built | None = None

    def _make_trace(self, recorder: Recorder, movable: list[Buffer]) -> None:
        touched = dict.fromkeys(view.buffer for works in recorder.launches for work in works for view in _views(work))
        outside = {*movable, *self._late_buffers, *self._effects.kept}
        for buffer in touched:
            if buffer.nbytes and buffer not in outside and buffer not in recorder.written:
                buffer.require_memory()
        # The plan gets buffers of its own, so that a tensor which escaped the recording stays without memory.
        private = [*movable, *(buffer for buffer in touched if buffer.memory is None and buffer not in outside)]
        moves = {buffer: Buffer(buffer.device, buffer.nbytes) for buffer in private}
        self._movable = [moves[buffer] for buffer in movable]
        items = [
            _item(work, moves, number if len(works) > 1 else None)
            for number, works in enumerate(recorder.launches)
            for work in works
        ]
        self._trace: Trace | None = Trace(items, {*self._movable, *self._late_buffers}, self._effects.kept)
        reached = [*(buffer for buffer in touched if buffer not in moves), *(buffer for buffer, _ in self._copies)]
        self._reached = {buffer: buffer in recorder.written for buffer in reached}  # Whether it is written.

    def misfit(self, arguments: Arguments) -> str | None:
        """What keeps this recording from serving a call with the same key, or None."""
        reason = self._needs.unmet(arguments.tensors)
        if reason is None and self._needs.carried:
            also_reached = filter(self._reached.__contains__, self._needs.bound(arguments.tensors))
            if any(map(self._clashes, also_reached)):
                return "which gradients or attributes share memory"
        return reason

    def clashes(self, arguments: Arguments) -> list[Buffer]:
        """The arguments' buffers that the function also reaches by itself, where it matters that they are the same."""
        carried = self._needs.bound(arguments.tensors) if self._written_inputs and self._needs.carried else ()
        found = []
        for tensor in arguments.tensors:
            buffer = tensor._data.buffer
            if tensor._requires_grad and (buffer in self._reached or buffer in self._leaves):
                found.append(buffer)  # One leaf must have one gradient.
            elif (buffer in self._reached and self._clashes(buffer)) or buffer in carried:
                found.append(buffer)
        return found

    def _clashes(self, buffer: Buffer) -> bool:
        return buffer in self._reached and (self._reached[buffer] or bool(self._written_inputs))

    def run(self, arguments: Arguments) -> Any:
        """Do what the recorded call did, with these arguments."""
        fresh, inputs = {}, self._inputs(arguments) if self._needs.carried else arguments.blocks
        if self._written_inputs:
            written = [inputs[number][0] for number in self._written_inputs]
            write_backs = arguments.originals(written)
        bound = inputs.copy()
        for buffer in self._results:
            fresh[buffer] = new = buffer.device.allocate(buffer.nbytes)
            bound.append((new, 0))
        if self._device is not None:
            (self.built or self._build()).replay.run(bound, self._begin(arguments, self._draws))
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
        return filled_in(self._template, fresh)

    def _inputs(self, arguments: Arguments) -> list[tuple[Buffer, int]]:
        return arguments.blocks + [(buffer, 0) for buffer in self._needs.bound(arguments.tensors)]

    def _build(self) -> Built:
        assert self._device is not None and self._trace is not None
        trace = replace(self._trace, items=list(self._trace.items))
        with collector_paused():
            self.built = build(self._device, trace, self._movable, self._late_buffers)
        self._trace = None
        return self.built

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

    def time_steps(self, arguments: Arguments, repeats: int = 7) -> list[float]:
        """Each step's median seconds. What the runs write is put back afterwards, so they leave no trace."""
        if self._device is None:
            return []
        built, inputs, late = self.built or self._build(), self._inputs(arguments), self._begin(arguments, 0)
        changing = [*self._written, *self._effects.kept, *(inputs[number][0] for number in self._written_inputs)]
        # Second names for the same memory, so that the versions stay as they are too.
        twins = [Buffer(buffer.device, buffer.nbytes, buffer.memory, buffer.address) for buffer in changing]
        arrays = [self._device.array_type(buffer, dtypes.uint8, (buffer.nbytes,), (1,)) for buffer in twins]
        saved = [array.copy() for array in arrays]
        bound = inputs + [(buffer.device.allocate(buffer.nbytes), 0) for buffer in self._results]
        try:
            built.replay.run(bound, late)
            times = [built.replay.time_steps() for _ in range(repeats)]
        finally:
            for array, copy in zip(arrays, saved, strict=True):
                array[...] = copy
        return np.median(times, axis=0).tolist()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Recording and compiling make many objects and little garbage, so collections would take time that grows."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _views(work: Work) -> list[View]:
    operands = (*work.inputs, *work.outputs) if isinstance(work, Call) else work.arguments
    return [operand for operand in operands if isinstance(operand, View)]


def _item(work: Work, moves: Mapping[Buffer, Buffer], batch: int | None) -> Work:
    """The trace's item for recorded work, with some of its buffers replaced."""

    def move(operand: Any) -> Any:
        moving = isinstance(operand, View) and operand.buffer in moves
        return operand.moved(moves[operand.buffer]) if moving else operand

    if isinstance(work, Call):
        return replace(work, inputs=tuple(map(move, work.inputs)), outputs=tuple(map(move, work.outputs)))
    return Launch(work.kernel, [*map(move, work.arguments)], batch)
