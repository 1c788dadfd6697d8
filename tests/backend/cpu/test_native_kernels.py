"""Kernels in machine code give what the interpreter gives."""

import functools
from unittest import mock

import numpy as np
import pytest
import scipy.special
from backend.codegen import cases, trials
from compiler import programs

import minidl as md
from minidl.backend.core import random
from minidl.backend.core.array import from_host
from minidl.backend.core.compute import Position, Table, compute, identity
from minidl.backend.core.primitives import PRIMITIVES
from minidl.backend.core.reductions import argmax_of
from minidl.backend.core.scalar import Write, apply_primitive
from minidl.backend.cpu import choice, compiler, native
from minidl.backend.devices import cpu
from minidl.backend.llvm.jobs import Machine
from minidl.backend.llvm.lowering import jobs_for

ARM = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@functools.cache
def trials_of(case):
    with mock.patch.object(choice, "mode", "numpy"):
        return trials.capture(case, 1)


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_machine_code_agrees_with_the_interpreter(case, each_processor, natively):
    for trial in trials_of(case):
        for buffer, data in trial.before.items():
            buffer.memory = natively(len(data))
            buffer.memory[:] = data
        for work in trial.kernels:
            native.run(work)
        trial.check({buffer: buffer.memory for buffer in trial.before})


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_every_kind_of_kernel_compiles_for_arm(case):
    works = [work for trial in trials_of(case) for work in trial.kernels]
    sources = list(dict.fromkeys(job.source for work in works for job in jobs_for(work, ARM)))
    for source in sources[:: 2 if case is cases.primitives else 4]:
        assert compiler.compile_source(source, ARM)[18] == 183  # ELF's number for 64-bit Arm.


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_compiled_to_machine_code_equal_interpreted_eager_ones(seed, natively, monkeypatch):
    monkeypatch.setattr(choice, "for_work", lambda work: None)
    programs.check(seed)


def assert_rounded(found, name, arguments, most_error):
    """`found` is a primitive's exact value within so many units of the last place, with its NaNs and signed zeros."""
    with np.errstate(all="ignore"):
        wide = [one.astype(np.float64 if one.itemsize == 4 else np.longdouble) for one in arguments]
        exact = (scipy.special.expit if name == "sigmoid" else PRIMITIVES[name].numpy)(*wide)
        rounded = exact.astype(found.dtype)
    finite, zero = np.isfinite(rounded), (arguments[0] == 0) & ~np.isnan(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(rounded[zero]))
    assert (abs(found[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= most_error


@pytest.mark.parametrize(
    ("name", "most_error"),
    [
        *(("exp", 1.5), ("expm1", 2), ("log", 1.5), ("log1p", 2), ("sin", 0.6), ("cos", 0.6), ("acos", 1)),
        *(("erf", 1.5), ("tanh", 3), ("sigmoid", 3), ("softplus", 3), ("rsqrt", 1.5)),
    ],
)
def test_elementary_functions_are_within_a_few_units_of_the_last_place(name, most_error, natively):
    everywhere = np.arange(0, 2**32, 20011, np.int64).astype(np.uint32).view(np.float32)
    x = np.concatenate([everywhere, np.linspace(-110, 110, 10**5), 2 * normal(10**5), cases.SPECIAL], dtype=np.float32)
    x = x[~np.isfinite(x) | (x > -88)] if name == "sigmoid" else x  # Below that it is 0, as in NumPy.
    assert_rounded(compute(lambda x: apply_primitive(name, (x,)), from_host(x, cpu)).get(), name, [x], most_error)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="there is no wider float to compare with")
@pytest.mark.parametrize(
    ("name", "most_error"), [("exp", 1.5), ("expm1", 2), ("log", 1.5), ("log1p", 2), ("tanh", 3), ("softplus", 3)]
)
def test_elementary_functions_of_float64_are_as_close(name, most_error, each_processor):
    everywhere = np.random.default_rng(0).integers(-(2**63), 2**63, 10**5).view(np.float64)
    x = np.concatenate([everywhere, np.linspace(-750, 750, 10**5), 2 * normal(10**5) / np.float64(3), cases.SPECIAL])
    assert_rounded(compute(lambda x: apply_primitive(name, (x,)), from_host(x, cpu)).get(), name, [x], most_error)


def test_a_power_of_float32_is_all_but_correctly_rounded(each_processor):
    special = np.array([*cases.SPECIAL, 1, -1, 3, -3, 0.5, -2, 1e-45, 1 + 2**-23], np.float32)
    pairs = [np.meshgrid(special, special), (abs(normal(10**5)), 30 * normal(1, 10**5)), (normal(99), np.arange(99))]
    base, exponent = (np.concatenate([one.ravel() for one in side], dtype=np.float32) for side in zip(*pairs))
    assert_rounded((md.tensor(base) ** md.tensor(exponent)).numpy(), "power", [base, exponent], 0.51)


def test_a_remainder_of_float32_is_numpys(each_processor):
    pairs = [np.meshgrid(cases.SPECIAL, cases.SPECIAL), (normal(10**5) ** 9, normal(1, 10**5) ** 3)]
    pairs += [(np.arange(-999, 999, dtype=np.float32) * np.float32(0.3), np.full(1998, 0.3))]
    a, b = (np.concatenate([one.ravel() for one in side], dtype=np.float32) for side in zip(*pairs))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((md.tensor(a) % md.tensor(b)).numpy(), a % b)


def test_random_values_are_the_interpreters(natively, monkeypatch):
    def draws():
        md.seed(7)
        bits = compute(lambda *stream: random.random_bits(stream), *random.draw(cpu, (1001,)), device=cpu)
        return bits.get(), md.rand((37, 101)).numpy(), md.randint(0, 9, (333,)).numpy(), md.randn((9999,)).numpy()

    *exact, normals = draws()
    monkeypatch.setattr(choice, "mode", "numpy")
    *wanted, wanted_normals = draws()
    assert [one.tobytes() for one in exact] == [one.tobytes() for one in wanted]
    np.testing.assert_allclose(normals, wanted_normals, 5e-7)


@pytest.mark.parametrize(
    ("shape", "axis"), [((2**21 + 5,), 0), ((9000, 40), 0), ((3, 300_000), 1), ((90, 60, 70), (0, 2))]
)
def test_long_reductions_keep_their_accuracy(shape, axis, natively):
    values = normal(*shape) + 1000
    x, exact = md.tensor(values), values.astype(np.float64)
    np.testing.assert_allclose(x.sum(axis).numpy(), exact.sum(axis), 1e-7)
    np.testing.assert_allclose(x.var(axis).numpy(), exact.var(axis), 1e-6)
    np.testing.assert_allclose(x.logsumexp(axis).numpy(), np.log(np.exp(exact - 1000).sum(axis)) + 1000, 1e-7)
    np.testing.assert_array_equal(x.min(axis).numpy(), values.min(axis))
    np.testing.assert_array_equal(md.floor(x).argmax().numpy(), np.floor(values).argmax())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_choice_keeps_every_bit_of_special_values(dtype, natively):
    a, b = np.random.default_rng(0).choice(cases.SPECIAL, (2, 5000)).astype(dtype)
    chosen = normal(5000) > 0
    for first, second in [(a, b), (a, 0.0), (0.0, b), (a, -0.0), (np.nan, b)]:
        operands = [md.tensor(one) if np.ndim(one) else one for one in (chosen, first, second)]
        assert md.where(*operands).numpy().tobytes() == np.where(chosen, first, second).tobytes()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_integer_divisions_that_trap_in_hardware_give_numpys_results(dtype, natively):
    a, b = np.full(4, np.iinfo(dtype).min, dtype), np.array([-1, 0, 1, 2], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((md.tensor(a) // md.tensor(b)).numpy(), a // b)
        np.testing.assert_array_equal((md.tensor(a) % md.tensor(b)).numpy(), a % b)


@pytest.mark.parametrize("mode", ["numpy", "native"])
def test_positions_may_count_downwards(mode, monkeypatch):
    monkeypatch.setattr(choice, "mode", mode)
    assert compute(identity, Position((3,), (-(2**31),)), device=cpu).get().tolist() == [0, -(2**31), -(2**32)]
    _, lowest = compute(argmax_of, from_host([1.0, 1.0, 0.0], cpu), Position((3,), (-1,)), axis=(0,))
    assert lowest.item() == -1


def test_the_last_of_many_stores_to_one_place_wins(natively, use_machine):
    use_machine(threads=4)
    values, target = normal(7 * 50_000), from_host(np.zeros(7, np.float32), cpu)
    places = from_host(np.arange(len(values)) % 7, cpu)
    compute(lambda x, place: Write(x, at=place), from_host(values, cpu), places, out=[Table(target)])
    np.testing.assert_array_equal(target.get(), values[-7:])


def test_a_bad_index_in_machine_code_is_raised(natively):
    rows = np.arange(1000) % 50
    rows[777] = 53
    with pytest.raises(IndexError, match="53"):
        md.zeros((50, 3))[md.tensor(rows)]


def test_one_compilation_serves_many_sizes(natively):
    def run(rows, columns):
        assert (md.ones((rows, columns)) * md.ones((columns,)) + 1).sum(1).numpy().tolist() == [2 * columns] * rows

    run(20, 48)
    with mock.patch.object(compiler, "_lock", None):  # Nothing can be compiled without it.
        run(33, 64)
        run(70, 160)
