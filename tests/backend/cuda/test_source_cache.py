"""NVRTC and its cache, which need no GPU."""

import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import minidl
from minidl.backend import cache
from minidl.backend.cuda import SourceModule, compiler

pytest.importorskip("cuda.bindings.nvrtc")

ELF = b"\x7fELF"
PROGRAM = """
from minidl.backend.cuda import compiler
cubin = compiler.compile_source('extern "C" __global__ void one(int* x) { *x = 1; }')
print(compiler.counts["compiled"], cubin[:4].hex())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fresh_source():
    return f'extern "C" __global__ void k{uuid.uuid4().hex}(float* x) {{ x[0] = sqrtf(x[1]) / x[2]; }}'


def compilations(source, **options):
    """How many times a process with nothing in memory would run NVRTC."""
    compiler._cubins.clear()
    before = compiler.counts["compiled"]
    assert compiler.compile_source(source, **options).startswith(ELF)
    return compiler.counts["compiled"] - before


def start(*arguments):
    path = os.pathsep.join([str(Path(minidl.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path}
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=environment)


def output(process):
    text = process.communicate()[0]
    assert process.returncode == 0
    return text


def test_a_source_is_compiled_once_for_each_architecture_option_and_compiler(monkeypatch):
    source = fresh_source()
    assert [compilations(source), compilations(source)] == [1, 0]
    assert compilations(source, arch="sm_80") == 1
    assert compilations(source, options=["-DWIDE"]) == 1
    monkeypatch.setattr(compiler, "version", lambda: (99, 0, 0))
    assert compilations(source) == 1


def test_memory_answers_before_the_disk():
    source = fresh_source()
    first, before = compiler.compile_source(source), compiler.counts.copy()
    assert compiler.compile_source(source) is first
    assert compiler.counts == before


def test_eight_processes_fill_an_empty_cache_and_the_next_compiles_nothing(folder):
    for process in [start("-c", PROGRAM) for _ in range(8)]:
        assert output(process).split()[1] == ELF.hex()
    assert [path.suffix for path in folder.iterdir()] == [".cubin"]
    assert output(start("-c", PROGRAM)).split() == ["0", ELF.hex()]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    source = fresh_source()
    compilations(source)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(source), compilations(source)] == [1, 0]


def test_a_read_only_cache_is_read_and_left_alone(folder, monkeypatch):
    known = fresh_source()
    compilations(known)

    def refuse(*_):
        raise PermissionError  # File modes would not stop a test that runs as root.

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert [compilations(known), compilations(fresh_source())] == [0, 1]
    assert len(list(folder.iterdir())) == 1


def test_a_cache_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file")
    assert compilations(fresh_source()) == 1
    assert cache.read("anything") is None


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as threads:
        cubins = list(threads.map(compiler.compile_source, [fresh_source() for _ in range(4)]))
    assert len(set(cubins)) == 4


def test_a_compile_error_shows_the_numbered_source():
    with pytest.raises(compiler.CompileError, match=r'(?s)2 \|   \*x = missing;.*source.cu\(2\).*"missing"'):
        SourceModule("__global__ void broken(int* x) {\n  *x = missing;\n}")


@pytest.mark.parametrize("options", [{"arch": "sm_1"}, {"arch": "compute_90"}, {"options": ["--no-such-option"]}])
def test_bad_options_are_compile_errors(options):
    with pytest.raises(compiler.CompileError):
        compiler.compile_source(fresh_source(), **options)


def test_sources_may_use_cudas_headers_and_cpp17():
    source = """#include <cuda_bf16.h>
    __global__ void halve(__nv_bfloat16* x) { if constexpr (sizeof(*x) == 2) *x = __float2bfloat16(0.5f); }"""
    assert SourceModule(source).get_function("halve").name == "halve"


@pytest.mark.parametrize("header", ["mma.h", "cuda/std/type_traits"])
def test_headers_need_no_toolkit(header):
    assert SourceModule(f"#include <{header}>\n__global__ void idle() {{}}").get_function("idle").name == "idle"


def test_an_older_nvrtc_that_another_library_loaded_is_not_taken(tmp_path):
    (tmp_path / "old.c").write_text("int nvrtcVersion(int* major, int* minor) { *major = 12, *minor = 8; return 0; }")
    library = tmp_path / "libnvrtc.so.12"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, tmp_path / "old.c"], check=True
    )
    program = f"import ctypes; ctypes.CDLL({str(library)!r}, ctypes.RTLD_GLOBAL)\n{PROGRAM}print(compiler.version()[0])"
    assert output(start("-c", program)).split() == ["1", ELF.hex(), "13"]


def test_a_change_to_the_users_header_takes_effect(tmp_path):
    source, cubins = '#include "value.h"\n__global__ void put(int* x) { *x = VALUE; }', set()
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        cubins.add(compiler.compile_source(source, options=[f"-I{tmp_path}"]))
    assert len(cubins) == 2


def test_a_missing_or_overloaded_kernel_is_named():
    module = SourceModule("__global__ void put(int* x) {} __global__ void put(float* x) {} __global__ void puts() {}")
    assert module.get_function("puts").name == "puts"
    with pytest.raises(ValueError, match="no kernels named 'get'"):
        module.get_function("get")
    with pytest.raises(ValueError, match="2 kernels named 'put'"):
        module.get_function("put")


def test_importing_loads_no_gpu_library():
    libraries = "{'pycuda', 'cuda', 'cudnn', 'nvmath'}"
    assert output(start("-c", f"import sys, minidl.backend.cuda; print({libraries} & set(sys.modules))")) == "set()\n"


def test_the_report_names_the_device_and_the_cache(folder, monkeypatch):
    compilations(fresh_source())
    monkeypatch.setenv("MINIDL_DEVICE", "cpu")
    lines = dict(line.split(maxsplit=1) for line in output(start("-m", "minidl")).splitlines())
    assert lines["Device"] == "cpu"
    assert lines["Cache"].startswith(f"{folder}: 1 kernels")


def test_a_hidden_gpu_is_an_error_by_name_and_reported_with_its_fix(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MINIDL_DEVICE", "cuda")
    assert "Cannot use cuda:0: no NVIDIA GPU is visible. Check" in output(start("-m", "minidl"))
