"""NVRTC accepts every kind of generated kernel, and makes wide accesses of them."""

import re

import pytest
from backend.codegen import cases
from backend.codegen.host import one_source, programs_for
from backend.codegen.trials import capture

from minidl.backend.codegen import example_source, generate
from minidl.backend.codegen.example import _Nowhere
from minidl.backend.core import dtypes
from minidl.backend.core.compute import describe, identity, position
from minidl.backend.cuda.compiler import compile_source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))


def programs_of(formula, shapes, dtype=dtypes.float32, axis=(), indirect=None):
    device = _Nowhere()
    operands = [device.empty(shape, dtype) if type(shape) is tuple else shape for shape in shapes]
    return generate([describe(formula, operands, axis)[1]], 132, indirect)


@pytest.mark.parametrize(("arch", "planned"), [("sm_80", False), ("sm_90", True)])
@pytest.mark.parametrize("case", cases.CASES)
def test_every_case_compiles(case, arch, planned):
    trials = capture(case, 1)[planned::2]  # Half for each architecture, since optimising is slow.
    source, _ = one_source([program for trial in trials for program in programs_for(trial, planned)])
    assert compile_source(source, arch).startswith(ELF)


@pytest.mark.parametrize(("arch", "indirect"), [("sm_80", {}), ("sm_90", None)])
def test_arrays_beyond_two_billion_elements_get_64_bit_offsets(arch, indirect):
    shape = (2**17, 2**15 + 8)
    for formula, operands, axis in [
        (cases.affine, [shape, shape[1:], 1.0], ()),
        (cases.every_reduction, [shape, position(shape, 0, 1)], (0, 1)),
        (cases.three_passes, [shape], (0,)),
    ]:
        (program,) = programs_of(formula, operands, axis=axis, indirect=indirect)
        assert "const i64 i0" in program.source and "const int i0" not in program.source
        assert compile_source(program.source, arch).startswith(ELF)


@pytest.mark.parametrize("name", ["a\"b'\n#error */ é∑\\", "", "9", "名前"])
def test_any_name_of_a_formula_compiles(name):
    def formula(x):
        return x + 1

    formula.__name__ = name
    (program,) = programs_of(formula, [(8,)])
    assert program.source.isascii() and "#error" not in program.source
    assert program.launches[0].entry.encode() in compile_source(program.source)


def test_an_example_source_compiles():
    assert compile_source(example_source(cases.affine, "bfloat16")).startswith(ELF)


def ptx_of(source):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"source.cu", 0, [], [])
    options = [b"--gpu-architecture=compute_90", b"--std=c++17", b"--no-cache"]
    assert not nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.float64], ids=str)
@pytest.mark.parametrize(
    ("formula", "shapes", "axis"),
    [
        (identity, [(1024, 1024)], ()),
        (cases.affine, [(2**17, 64), (64,), (64,)], ()),
        (lambda x: x - cases.max_of(x), [(4096, 1024)], (1,)),
        (lambda x: x - cases.max_of(x), [(512, 4096)], (0,)),
    ],
    ids=["map", "channels", "rows", "columns"],
)
def test_aligned_kernels_move_16_bytes_at_a_time_and_use_no_local_memory(formula, shapes, axis, dtype):
    (program,) = programs_of(formula, shapes, dtype, axis, {})
    ptx = ptx_of(program.source)
    for action in ("ld", "st"):
        assert re.search(rf"\b{action}\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)", ptx)
    assert ".local" not in ptx and not re.search(r"\b(ld|st)\.(v\d\.)?[a-z]\d", ptx)


@pytest.mark.parametrize(("formula", "axis"), [(identity, ()), (cases.three_passes, (0,)), (cases.three_passes, (1,))])
def test_no_load_moves_above_the_wait_for_the_kernel_before(formula, axis):
    # NVIDIA warns that loads through `const __restrict__` pointers may.
    (program,) = programs_of(formula, [(4096, 1024)], axis=axis, indirect={})
    entries = ptx_of(program.source).split(".entry")[1:]
    assert entries and all(0 < entry.index("griddepcontrol.wait") < entry.index("ld.global") for entry in entries)
