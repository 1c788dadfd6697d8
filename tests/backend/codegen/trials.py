"""Captures what the CPU device is asked to run, with its memory before and after, to repeat it somewhere else."""

from typing import NamedTuple
from unittest import mock

import numpy as np

from minidl.backend.core import dtypes, nodes
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, LateBuffer, View
from minidl.backend.cpu.device import execute
from minidl.backend.devices import cpu

POISON = 0x7B  # Huge in every type but the bytes, and unlike NaN it never equals a right answer.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}


class Trial(NamedTuple):
    name: str
    kernels: list
    before: dict
    after: dict
    schedules: tuple = ()

    @property
    def outputs(self):
        return {view.buffer: view.dtype for kernel in self.kernels for view in kernel.outputs}

    def indirect(self):
        """The buffers that a plan would move, and those that it would set to a number."""
        late = [buffer for buffer in self.before if isinstance(buffer, LateBuffer)]
        return [buffer for buffer in self.before if buffer not in late][::2], late

    def moved(self, buffers):
        return [
            Launch(
                work.kernel,
                [one.moved(buffers[one.buffer]) if isinstance(one, View) else one for one in work.arguments],
            )
            for work in self.kernels
        ]

    def check(self, found):
        """Compare each buffer's bytes with the interpreter's. Those that no kernel writes must be as they were."""
        outputs = self.outputs
        for buffer, data in found.items():
            dtype = outputs.get(buffer, dtypes.uint8)
            if not dtypes.is_float(dtype):
                dtype = dtypes.uint8 if dtype == dtypes.bool_ else dtype
                np.testing.assert_array_equal(data.view(dtype), self.after[buffer].view(dtype), self.name)
                continue
            with np.errstate(invalid="ignore"):
                actual, wanted = (one.view(dtype).astype(np.float64) for one in (data, self.after[buffer]))
            # The rounding error of a sum of values near 1 grows with the root of their number.
            terms = max(work.kernel.inner_size for work in self.kernels)
            computed = self._tolerance(buffer, dtypes.wide(dtype))
            slack = computed * max(terms**0.5 / 10, 1)
            np.testing.assert_allclose(actual, wanted, max(TOLERANCES[dtype.name], computed), slack, err_msg=self.name)

    def _tolerance(self, buffer, dtype):
        """That of the narrowest type in which any arithmetic behind a buffer is done."""
        stores = [
            one for work in self.kernels for one in work.kernel.stores if work.arguments[one.slot].buffer is buffer
        ]
        behind = [node for node in nodes.walk(one.value for one in stores) if node.op not in ("load", "constant")]
        return max(TOLERANCES.get(one.name, 0) for one in (dtype, *(node.dtype for node in behind)))


def capture(case, *arguments):
    """A trial for each launch of generated kernels that `case(*arguments)` makes on the CPU."""
    trials = []

    def run(works):
        if not isinstance(works[0], Launch):
            return execute(works)
        buffers = dict.fromkeys(one.buffer for work in works for one in work.arguments if isinstance(one, View))
        before = {buffer: buffer.memory.copy() for buffer in buffers}
        execute(works)
        kernel = works[0].kernel
        types = " ".join(slot.dtype.name for slot in kernel.slots)
        name = f"{case.__name__} {len(trials)}: {kernel.name} of {types} {kernel.shape} over {kernel.inner}"
        written = {view.buffer: view.buffer.memory.copy() for work in works for view in work.outputs}
        trials.append(Trial(name, list(works), before, before | written))

    def allocate(nbytes):
        return Buffer(cpu, nbytes, np.full(nbytes, POISON, np.uint8))

    cpu.status  # noqa: B018 - It outlives the case, so it is made first.
    running = mock.patch("minidl.backend.cpu.device.execute", run)
    with (
        running,
        mock.patch("minidl.backend.cpu.choice.mode", "numpy"),
        mock.patch.object(cpu, "allocate", allocate),
        np.errstate(all="ignore"),
    ):
        case(*arguments)
    return trials
