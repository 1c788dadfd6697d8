"""Jobs as the tables that the native runtime follows. A word is an offset from a base that each run gives."""

from __future__ import annotations

import array
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.core.call import Work
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, View
from minidl.backend.cpu import threads
from minidl.backend.cpu.compiler import load
from minidl.backend.cpu.memory import LINE_BYTES, Host, address_of
from minidl.backend.llvm.jobs import Job, Machine, Nested, pieces, with_operands
from minidl.backend.llvm.lowering import jobs_for
from minidl.backend.llvm.runtime import JobField

_MOST_KEPT = 2**28  # Bytes, for programs that meet ever new shapes.
# Cycles. Any idle thread may take such a task, while a few smaller ones stay with the first threads.
_WORTH_MOVING = 2**15
_programs: dict[Any, Program] = {}
_kept = 0


class Program(NamedTuple):
    """Base 0 is zero. For one work, base 1 is `scratch` bytes for its temporaries, and its operands follow."""

    jobs: Host
    words: Host
    scratch: int
    room: int
    threads: int  # The most that can take part.
    addresses: tuple[int, int]  # Of the jobs and the words.
    tables: list[Any]  # What the words point to.

    @classmethod
    def of(cls, jobs: Any, words: Any, scratch: int, room: int, tables: list[Any]) -> Program:
        """From rows of numbers."""
        jobs, words = np.array(jobs, np.int64).reshape(-1, len(JobField)), np.array(words, np.int64).reshape(-1, 2)
        tasks = int(min(jobs[:, JobField.SHARERS].max(initial=1), jobs[:, JobField.TASKS].sum()))
        return cls(jobs, words, scratch, _lines(room), tasks, (address_of(jobs), address_of(words)), tables)

    def run(self, machine: Machine, bases: array.array[int]) -> None:
        """Do all the jobs."""
        jobs, words = self.addresses
        threads.pool(machine).run(jobs, len(self.jobs), words, bases.buffer_info()[0], self.threads, self.room)


def _lines(nbytes: int) -> int:
    return pieces(nbytes, LINE_BYTES) * LINE_BYTES


def word_of(number: float) -> int:
    """The 64 bits in which native code gets a Python number."""
    return struct.unpack("q", struct.pack("d", number))[0] if isinstance(number, float) else int(number)


def operands_of(work: Work) -> Sequence[Any]:
    """The views and numbers that are a program's bases from 2 on."""
    return work.arguments if isinstance(work, Launch) else work.operands


def program_for(work: Work, machine: Machine) -> Program:
    """The program that does this work, and any that differs only in its operands' places."""
    if isinstance(work, Launch):
        key: Any = work.kernel
    else:
        key = work.settings, *[(view.dtype, view.shape, view.element_strides) for view in work.operands]
    if (program := _programs.get((key, machine))) is None:
        global _kept
        if _kept > _MOST_KEPT:
            _programs.clear()
            _kept = 0
        # Each operand gets a buffer of its own, by which it is known among the jobs' words. So does a number.
        operands = operands_of(work)
        buffers = [Buffer(work.outputs[0].buffer.device, 0) for _ in operands]
        views = [
            one.moved(new, 0) if isinstance(one, View) else View(new, np.dtype("u1"), (), ())
            for one, new in zip(operands, buffers)
        ]
        blank = Launch(work.kernel, views) if isinstance(work, Launch) else with_operands(work, views)
        program = _programs[key, machine] = _assemble(jobs_for(blank, machine), buffers, machine)
        _kept += 2**16 + sum(table.nbytes for table in program.tables if isinstance(table, np.ndarray))
    return program


def _assemble(jobs: Iterable[Job], operands: Sequence[Buffer], machine: Machine) -> Program:
    places = {buffer: (number, 0) for number, buffer in enumerate(operands, 2)}
    rows: list[tuple[int, ...]] = []
    words: list[tuple[int, int]] = []
    tables: list[Any] = []
    scratch = room = 0
    for job in jobs:
        first = len(words)
        for word in (*(number for pair in zip(job.shape, job.block) for number in pair), *job.words):
            if isinstance(word, View):
                if word.buffer not in places:
                    places[word.buffer], scratch = (1, scratch), scratch + _lines(word.buffer.nbytes)
                base, start = places[word.buffer]
                words.append((base, start + word.offset * word.dtype.itemsize))
            elif isinstance(word, Nested):
                tables.append(inner := _assemble(word.jobs, word.operands, machine))
                words += [(0, one) for one in (inner.addresses[0], len(inner.jobs), inner.addresses[1], inner.scratch)]
                room = max(room, inner.scratch + inner.room)
            elif isinstance(word, np.ndarray):
                tables.append(word)
                words.append((0, address_of(word)))
            else:
                words.append((0, load(word, machine) if isinstance(word, str) else word_of(word)))
        needs, room = rows[-1][JobField.NEEDS] if job.beside else len(rows), max(room, job.room)
        sharers = job.tasks if job.cycles < _WORTH_MOVING else max(job.tasks, machine.threads)
        function, count = load(job.source, machine), len(words) - first
        rows.append((function, job.tasks, sharers, needs, int(job.cycles), first, count, len(job.shape)))
    return Program.of(rows, words, scratch, room, tables)


def joined(links: Sequence[tuple[Program, Sequence[tuple[int, int]], int]]) -> Program:
    """One program from several. Each comes with a (base, offset) for its bases from 1 on, and how many it waits for."""
    all_jobs, all_words, firsts, count = [], [], [0], 0
    for program, places, needs in links:
        jobs, words = program.jobs.copy(), np.array([(0, 0), *places], np.int64)[program.words[:, 0]]
        words[:, 1] += program.words[:, 1]
        own = jobs[:, JobField.NEEDS]
        jobs[:, JobField.NEEDS] = np.where(own > 0, own + firsts[-1], firsts[needs])
        jobs[:, JobField.FIRST_WORD] += count
        all_jobs.append(jobs)
        all_words.append(words)
        firsts.append(firsts[-1] + len(jobs))
        count += len(words)
    programs = [program for program, _, _ in links]
    return Program.of(
        np.concatenate(all_jobs), np.concatenate(all_words), 0, max(one.room for one in programs), programs
    )
