"""Fixtures that send all work to machine code, in memory that ends at pages which nothing may touch."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest

from minidl.backend.cpu import choice, device, native, threads

POISON = 0x7B
_turns = itertools.count()


def guarded(nbytes):
    """Poisoned bytes. In turn, their first or their last lies beside a page at which the process would die."""
    inner = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    whole[:] = POISON
    for start in (0, mmap.PAGESIZE + inner) if sys.platform != "win32" else ():
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - nbytes if next(_turns) % 3 else 0)
    return whole[start : start + nbytes]


@pytest.fixture
def host():
    return native.machine() or pytest.skip("this processor has only the interpreter")


@pytest.fixture
def natively(host, monkeypatch):
    """Gives the function that allocates."""
    monkeypatch.setattr(choice, "mode", "native")
    for module in (device, native, threads):
        monkeypatch.setattr(module, "aligned", guarded)
    return guarded


@pytest.fixture
def use_machine(host, monkeypatch):
    """Gives a function that changes fields of the machine for which code is written."""
    return lambda **fields: monkeypatch.setattr(native, "machine", lambda: host._replace(**fields))


@pytest.fixture(params=["host", "avx2"])
def each_processor(request, host, use_machine, natively):
    """This processor; and if it has wider vectors, the code for one with AVX2 too."""
    if request.param == "host":
        return use_machine(threads=3)
    if host.vector_bytes < 64:
        pytest.skip("this processor cannot also run narrower code")
    use_machine(processor="haswell", features="+avx2,+fma,+f16c", threads=1)
