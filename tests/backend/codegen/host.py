"""Builds generated CUDA as one host program, under AddressSanitizer, and runs trials in it."""

import os
import struct
import subprocess
from pathlib import Path

import numpy as np
from backend.codegen.trials import POISON

from minidl.backend import codegen
from minidl.backend.core.view import View

PROCESSORS = 2  # So few that small arrays get the schedules of large ones.
TEMPLATES = [(Path(codegen.__file__).parent / name).read_text() for name in ("prelude.cuh", "reduce.cuh")]
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
FLAGS = ["-std=c++17", "-w", "-fwrapv", "-fcf-protection=none", *SANITIZERS]


def programs_for(trial, planned, processors=PROCESSORS):
    movable, late = trial.indirect()
    words = {buffer: number for number, buffer in enumerate(movable + late)}
    return codegen.generate(trial.kernels, processors, words if planned else None, trial.schedules)


def one_source(programs):
    """The templates once, then each distinct program in a namespace; and the number of each source's entries."""
    texts, entries = list(TEMPLATES), {}
    for program in programs:
        if (program.source, program.launches[0].entry) in entries:
            continue
        text, space = program.source.replace('extern "C" ', ""), f"program{len(texts)}"
        for template in TEMPLATES:
            text = text.replace(template, "")
        texts.append(f"namespace {space} {{\n{text}}}")
        entries.update({(program.source, launch.entry): f"{space}::{launch.entry}" for launch in program.launches})
    return "\n".join(texts), entries


class Host:
    def __init__(self, programs, folder):
        source, entries = one_source(programs)
        self.numbers = {key: number for number, key in enumerate(entries)}
        table = ", ".join(f"shim::enter<{name}>" for name in entries.values())
        main = f"const shim::Entry entries[] = {{{table}}};\nint main() {{ return shim::serve(entries); }}\n"
        (folder / "kernels.cpp").write_text(f'#include "shim.h"\n{source}\n{main}')
        command = ["g++", *FLAGS, "-fmax-errors=5", "-I", Path(__file__).parent, "kernels.cpp", "-o", "kernels"]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        self.executable = folder / "kernels"

    def run(self, trials, planned):
        """Run and check each trial. The sanitizers' reports go to standard error."""
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:redzone=256:detect_stack_use_after_return=0"}
        pipe = subprocess.PIPE
        with subprocess.Popen([self.executable], stdin=pipe, stdout=pipe, env=environment) as self.process:
            for self.trial in trials:
                self.trial.check(self._results(self.trial, planned))

    def _results(self, trial, planned):
        addresses = {buffer: self._allocate(data.tobytes()) for buffer, data in trial.before.items()}
        movable, late = trial.indirect() if planned else ([], [])
        words = [struct.pack("Q", addresses[buffer]) for buffer in movable]
        mailbox = self._allocate(b"".join(words + [trial.before[buffer].tobytes() for buffer in late]))
        # What goes through the mailbox has no address of its own.
        mailed = {buffer: mailbox + 8 * number for number, buffer in enumerate(movable + late)}

        def word(one):
            if not isinstance(one, View):
                return one
            return mailed.get(one.buffer) or addresses[one.buffer] + one.offset * one.dtype.itemsize

        given = [
            [word(one) for one in work.arguments if isinstance(one, View) or not planned] for work in trial.kernels
        ]
        for program in programs_for(trial, planned):
            scratch = self._allocate(bytes([POISON]) * program.scratch)
            parameter = program.pack_words(given, scratch)
            assert len(parameter) <= 32764
            for entry, blocks, threads in program.launches:
                self._ask((2, len(parameter), self.numbers[program.source, entry], blocks, threads), parameter)
        return {
            buffer: np.frombuffer(self._ask((1, buffer.nbytes, address, 0, 0), answer=buffer.nbytes), np.uint8)
            for buffer, address in addresses.items()
        }

    def _allocate(self, data):
        return struct.unpack("Q", self._ask((0, len(data), 0, 0, 0), data, 8))[0]

    def _ask(self, command, data=b"", answer=0):
        self.process.stdin.write(struct.pack("5Q", *command) + data)
        self.process.stdin.flush()
        reply = self.process.stdout.read(answer)
        assert len(reply) == answer, f"The host program stopped in {self.trial.name}"
        return reply
