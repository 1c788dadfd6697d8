"""Generated CUDA, built as host C++ with sanitizers, gives what NumPy gives."""

import functools
import math
import shutil

import numpy as np
import pytest
from backend.codegen.cases import CASES, affine, array, batches, convolve, reductions
from backend.codegen.host import PROCESSORS, Host, one_source, programs_for
from backend.codegen.trials import capture

from minidl.backend.codegen.program import alignment
from minidl.backend.codegen.schedule import _guesses, choose, saves_by_part
from minidl.backend.core.compute import compute
from minidl.backend.core.reductions import sum_of

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no g++")
TYPES = ["bfloat16", "float32"]


@functools.cache
def trials_of(case):
    return capture(case, 1)


@needs_compiler
@pytest.mark.parametrize("case", CASES)
def test_generated_source_agrees_with_numpy(case, tmp_path):
    trials = trials_of(case)
    assert trials
    host = Host(
        [one for trial in trials for planned in (False, True) for one in programs_for(trial, planned)], tmp_path
    )
    host.run(trials, planned=False)
    host.run(trials, planned=True)


@needs_compiler
def test_the_schedules_of_a_whole_gpu_and_the_tuners_alternatives_agree_with_numpy(tmp_path):
    def case():
        convolve(128, (13, 22), (3, 3), padding=1)
        compute(lambda x, y: (sum_of(x * y), x + y), array((700, 24)), array((700, 24), seed=1), axis=(0,))

    trials = []
    for trial in capture(case):
        (work,) = trial.kernels
        for schedule in dict.fromkeys(_guesses(work.kernel.collapsed, alignment(work), PROCESSORS)):
            splits = (2, 33) if schedule.inner_lanes > 1 else (1,)
            trials += [trial._replace(schedules=(schedule._replace(parts=parts),)) for parts in splits]
    assert any(
        saves_by_part(one.kernels[0].kernel.collapsed, *one.schedules) and one.schedules[0].parts > 1 for one in trials
    )
    Host([one for trial in trials for one in programs_for(trial, True)], tmp_path).run(trials, planned=True)


@needs_compiler
@pytest.mark.parametrize("seed", range(2))
def test_every_schedule_of_maps_over_random_layouts_agrees_with_numpy(seed, tmp_path):
    random = np.random.default_rng(seed)

    def laid_out(shape, dtype):
        order, margin = random.permutation(len(shape)), random.choice([0, 0, 2, 8])
        sizes = [shape[axis] for axis in order]
        whole = array((*sizes[:-1], sizes[-1] + margin), dtype, int(random.integers(9)))
        return whole[..., : sizes[-1]].permute(np.argsort(order).tolist())

    def case():
        for _ in range(16):
            sizes = random.choice([3, 10, 16, 33, 64], 2).tolist()
            shape = tuple(random.permutation([*sizes, 40_000 // math.prod(sizes) // 8 * 8 + 8]).tolist())
            shape, dtype = shape if random.integers(3) else (shape[0] * shape[1], shape[2]), TYPES[random.integers(2)]
            gain = array(shape[-1:], dtype) if random.integers(2) else 2.0
            compute(affine, laid_out(shape, dtype), gain, 1.0, out=[laid_out(shape, dtype)])

    trials = [
        trial._replace(schedules=(schedule,))
        for trial in capture(case)
        for schedule in dict.fromkeys(_guesses(trial.kernels[0].kernel.collapsed, alignment(trial.kernels[0]), 2))
    ]
    Host([one for trial in trials for one in programs_for(trial, True)], tmp_path).run(trials, planned=True)


@needs_compiler
@pytest.mark.parametrize(("right", "wrong"), [("first < ", "first <= "), ("__syncthreads();", "")])
def test_the_host_notices_a_stray_access_and_a_missing_barrier(right, wrong, tmp_path, monkeypatch):
    trials = [trials_of(reductions)[number] for number in (0, 4)]
    source, entries = one_source(programs := [one for trial in trials for one in programs_for(trial, False)])
    monkeypatch.setattr("backend.codegen.host.one_source", lambda _: (source.replace(right, wrong), entries))
    built = Host(programs, tmp_path)
    with pytest.raises((AssertionError, BrokenPipeError)):
        built.run(trials, planned=False)


def test_the_cases_reach_every_kind_of_schedule():
    reached, widths = set(), set()
    for work in (work for case in CASES for trial in trials_of(case) for work in trial.kernels):
        kernel = work.kernel.collapsed
        schedule, passes = choose(kernel, alignment(work), PROCESSORS), kernel.passes
        kind = "map" if not kernel.inner else "window" if schedule.inner_lanes == 1 else "column"
        kind = "row" if schedule.rows else kind
        features = {
            "scalar": schedule.width == 1,
            "vector": schedule.width > 1,
            "tail": kernel.shape and kernel.shape[-1] % schedule.width,
            "tile": schedule.tile,
            "scalar tile": schedule.tile and schedule.width == 1,
            "ragged tile": any(size % tile for size, tile in zip(kernel.shape, schedule.tile)),
            "split": schedule.parts > 1,
            "passes": passes.stages > 1,
            "split passes": schedule.parts > 1 and passes.stages > 1,
            "inner stores": passes.inner_stores,
            "two inner axes": len(kernel.inner) > 1,
            "one thread": schedule.inner_lanes == 1,
            "part of a warp": 1 < schedule.inner_lanes < 32,
            "1024 threads": schedule.threads == 1024,
        }
        reached |= {(kind, feature) for feature, present in features.items() if present}
        widths.add(schedule.width)
    reducing = ["scalar", "vector", "passes", "inner stores", "two inner axes"]
    wanted = {
        "map": ["scalar", "vector", "tail", "tile", "ragged tile", "scalar tile"],
        "window": [*reducing, "tile", "ragged tile"],
        "column": [*reducing, "split", "split passes", "tile", "ragged tile"],
        "row": ["tile", *reducing, "split", "split passes", "tail", "one thread", "part of a warp", "1024 threads"],
    }
    assert not {(kind, feature) for kind, features in wanted.items() for feature in features} - reached
    assert widths == {1, 2, 4, 8, 16}


def test_a_batch_shares_launches_until_its_arguments_no_longer_fit():
    assert [len(programs_for(trial, False)) for trial in trials_of(batches)] == [1, 2, 2]
