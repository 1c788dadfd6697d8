"""Without mpiexec the same program runs, as a group of one."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

import minidl as md
from minidl import modules as nn
from minidl.backend import cuda, devices
from minidl.distributed import Group, average_gradients, group as groups, replicate


def test_init_without_mpiexec_needs_no_mpi():
    code = "import sys, minidl as md; print(md.distributed.init(), 'mpi4py' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "MINIDL_DEVICE": "cpu"})
    assert output.decode().strip() == "Group(rank=0, size=1) False"


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "all_gather", "reduce_scatter"])
def test_collectives_of_one_are_differentiable_copies(device, name):
    x = md.tensor([1.0, 2.0], requires_grad=True)
    result = getattr(md.distributed.init(), name)(x)
    result *= 3
    result.sum().backward()
    assert (x.tolist(), result.tolist(), x.grad.tolist()) == ([1, 2], [3, 6], [3, 3])


def test_a_group_of_one_changes_nothing(device):
    group, model = md.distributed.init(), nn.Linear(2, 2)
    model(md.ones((1, 2))).sum().backward()
    replicate(model, group)
    average_gradients(model.parameters(), group, weight=3)
    np.testing.assert_array_equal(model.weight.grad.numpy(), np.ones((2, 2)))
    assert (group.share(5), group.gather_objects("a"), group.broadcast_object("b")) == (slice(0, 5), ["a"], "b")
    assert copy.deepcopy(group) is group is md.distributed.init()


@pytest.mark.parametrize(
    ("variable", "default", "expected"),
    [
        ("", None, ["cuda:1"]),
        ("cuda", None, ["cuda:1"]),
        ("cpu", None, []),
        ("cuda:0", None, []),
        ("", devices.cpu, []),
    ],
)
def test_the_gpu_follows_the_local_rank_unless_one_was_chosen(monkeypatch, variable, default, expected):
    chosen = []
    monkeypatch.setenv("MINIDL_DEVICE", variable)
    monkeypatch.setattr(devices, "_default", default)
    monkeypatch.setattr(devices, "set_device", chosen.append)
    monkeypatch.setattr(cuda, "driver_present", lambda: True)
    monkeypatch.setattr(groups, "count_gpus", lambda: 4)
    groups._choose_gpu(5)
    assert chosen == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: Group().all_reduce(x, "mean"), ValueError, "no op 'mean'"),
        (lambda x: Group().all_reduce(1.0), TypeError, "needs a tensor"),
        (lambda x: Group().broadcast(x, 1), ValueError, "root=1"),
        (lambda x: Group().all_gather(x.sum()), ValueError, "0-d"),
        (lambda x: Group().share(-1), ValueError, "-1 rows"),
        (lambda x: average_gradients([x], 4), TypeError, "needs a Group"),
        (lambda x: average_gradients(iter([]), Group()), ValueError, "no parameters"),
        (lambda x: average_gradients([x], Group(), weight=-1), ValueError, "weight of 0 or more"),
        (lambda x: average_gradients([x], Group(), weight=x), ValueError, r"shape \(2,\)"),
        (lambda x: replicate([x], Group()), TypeError, "needs a module"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(md.ones((2,)))


@pytest.mark.parametrize(
    ("variables", "fails", "message"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}, True, "srun started 4 tasks"),
        ({"SLURM_JOB_ID": "1"}, False, "SLURM_NTASKS is 4, but this process runs alone"),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, False, ""),
    ],
)
def test_tasks_of_slurm_that_mpi_does_not_see_are_noticed(variables, fails, message):
    pytest.importorskip("mpi4py")
    code = "import minidl as md; md.distributed.init()"
    variables = {**os.environ, "MINIDL_DEVICE": "cpu", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", **variables}
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert (bool(result.returncode), bool(result.stderr)) == (fails, bool(message)) and message in result.stderr
