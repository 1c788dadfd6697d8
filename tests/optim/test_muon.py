"""Muon against PyTorch's, which works in bfloat16, and against its definition in float64."""

import numpy as np
import pytest
import torch
from compiler.twice import as_eager
from oracle import assert_close, normal, to_numpy

import minidl as md
from minidl import modules as nn, optim


def steps(library, shape, dtype, count=3, **settings):
    weight = library.tensor(normal(*shape), dtype=dtype, requires_grad=True)
    optimizer = library.optim.Muon([weight], lr=0.1, **settings)
    for seed in range(count):
        weight.grad = library.tensor(normal(*shape, seed=seed + 1), dtype=dtype)
        optimizer.step()
    return to_numpy(weight) - normal(*shape), optimizer.state_dict()["state"][0]["momentum_buffer"]


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
def test_steps_match_pytorch(device, shape, settings):
    found, expected = steps(md, shape, "float32", **settings), steps(torch, shape, torch.float32, **settings)
    assert_close(found[0], expected[0], "bfloat16")
    assert_close(found[1], expected[1])


def test_a_step_is_the_gradient_with_a_polynomial_of_its_singular_values(device):
    left, values, right = np.linalg.svd(normal(4, 3, 2, seed=1).reshape(4, 6), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    change, _ = steps(md, (4, 3, 2), "float64", count=1, weight_decay=0)
    assert_close(change.reshape(4, 6), -0.1 * (left * values) @ right, "float64")


def test_it_compiles_once_while_its_rate_and_momentum_change(device):
    def scenario(compile):
        layer = nn.Linear(4, 6, bias=False, dtype="float64")
        optimizer = optim.Muon(layer.parameters())

        @compile
        def step(x):
            optimizer.zero_grad()
            md.sin(layer(x)).sum().backward()
            optimizer.step()

        for number in range(1, 5):
            optimizer.param_groups[0].update(lr=0.1 / number, momentum=1 - 0.1 / number)
            step(md.randn((5, 4), "float64"))
            yield layer.weight

    assert as_eager(scenario, "float64") == 1


def test_a_bias_is_refused():
    with pytest.raises(ValueError, match=r"shape \(6,\). Give that one to AdamW"):
        optim.Muon(nn.Linear(4, 6).parameters())
