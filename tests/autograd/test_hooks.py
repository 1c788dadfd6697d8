"""Hooks, retained gradients, checkpoints and the search for a NaN."""

import copy
import gc

import numpy as np
import pytest
import torch
from compiler.twice import as_eager, batch, network, state, training
from oracle import assert_close, normal

import minidl as md
from minidl import costs, modules as nn, optim
from minidl.backend.core.view import Buffer


def both(program):
    """`program(library, layers, x)` yields the same tensors in minidl and in PyTorch."""
    found = program(md, nn, md.tensor(normal(3, 4), requires_grad=True))
    expected = program(torch, torch.nn, torch.tensor(normal(3, 4), requires_grad=True))
    for mine, other in zip(found, expected, strict=True):
        assert_close(mine, other, "float64")


def test_tensor_hooks_see_the_whole_gradient_and_replace_it(device):
    def program(library, layers, x):
        seen, y = [], library.tanh(x)
        earlier = (y * y).sum()
        y.retain_grad()
        y.register_hook(lambda grad: grad * 3)
        y.register_hook(seen.append)
        handle = x.register_hook(lambda grad: grad + 1)
        loss = earlier + library.sin(y).sum()
        loss.backward(retain_graph=True)
        handle.remove()
        loss.backward()
        return [*seen, y.grad, x.grad]

    both(program)


def test_module_hooks_replace_arguments_outputs_and_gradients(device):
    def program(library, layers, x):
        seen, layer = [], layers.Tanh()
        layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
        layer.register_forward_pre_hook(lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
        layer.register_forward_hook(lambda module, args, output: seen.append(output), prepend=True)
        layer.register_full_backward_hook(lambda module, ins, outs: seen.extend([*ins, *outs]) or (ins[0] * 5,))
        with layer.register_forward_hook(lambda module, args, output: output * args[0]):
            library.sin(layer(x)).sum().backward()
        return [layer(x), *seen, x.grad]

    both(program)


def test_a_compiled_step_follows_hooks_that_come_and_go(device):
    def scenario(compile):
        model = network()
        step = compile(training(model)[0])
        yield step(*batch())
        for add in (
            lambda: model[0].register_forward_hook(lambda module, args, output: output * 2),
            lambda: model[0].weight.register_hook(lambda grad: -grad),
        ):
            with add():
                yield step(*batch()), *state(model)
            yield step(*batch()), *state(model)

    as_eager(scenario)


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())


@pytest.mark.parametrize("wrap", [lambda function: function, md.compile])
def test_a_checkpoint_changes_no_value(device, wrap):
    def run(model, call):
        md.seed(1)
        optimizer = optim.SGD(model.parameters(), lr=0.5)

        @wrap
        def step(x):
            optimizer.zero_grad()
            outer = model[0](x)
            inner = md.sin(outer)
            results = call(lambda a, scale: {"y": model[1](a) * outer * scale, "same": a}, inner, scale=2.0)
            (call(model[2], results["y"]) * results["same"] + md.rand((6, 4))).mean().backward()
            optimizer.step()

        for _ in range(3):
            step(md.randn((6, 4)))
        return [*state(model), md.rand(3)]

    model = nn.Sequential(block(), block(), block())
    expected = run(copy.deepcopy(model), lambda function, *args, **kwargs: function(*args, **kwargs))
    for found, wanted in zip(run(model, md.checkpoint), expected, strict=True):
        assert_close(found, wanted)


def test_a_checkpoint_has_second_derivatives(device):
    def curvature(call):
        x = md.tensor(normal(5), requires_grad=True)
        return md.grad((md.grad(call(lambda a: md.sin(a) * x, x * x).sum(), x, True) ** 2).sum(), x)

    assert_close(curvature(md.checkpoint), curvature(lambda function, a: function(a)), "float64")


def test_a_checkpoint_saves_memory_eagerly_and_compiled(device, monkeypatch):
    monkeypatch.setattr("minidl.compiler.passes.memory._SLACK_BYTES", 0)  # As in a step of a real size.
    blocks = [nn.Sequential(*(one for _ in range(6) for one in (nn.Linear(8, 8), nn.Tanh()))) for _ in range(6)]

    def loss(x, call):
        for one in blocks:
            x = call(one, x)
        return x.sum()

    def held(call):
        x, before = md.randn((512, 8)), buffers()
        result = loss(x, call)
        return buffers() - before, result

    def buffers():
        gc.collect()
        return sum(issubclass(type(one), Buffer) and one.nbytes >= 512 * 32 for one in gc.get_objects())

    def planned(call):
        step = md.compile(lambda x: loss(x, call).backward())
        step(md.randn((512, 8)))
        return float(step.explain().rpartition(" MiB planned")[0].rpartition(" ")[2])

    def plain(function, x):
        return function(x)

    assert held(md.checkpoint)[0] <= 6 < 36 <= held(plain)[0]
    assert planned(md.checkpoint) < planned(plain) / 2


def test_a_checkpoint_refuses_a_function_that_changed():
    x, weights = md.ones(2, requires_grad=True), [md.ones(2, requires_grad=True)]
    result = md.checkpoint(lambda a: a * weights[0], x).sum()
    weights[0] = md.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="used other tensors"):
        result.backward()


class Root(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return md.sqrt(x * 0 + self.shift) * 0


@pytest.mark.parametrize("call", [lambda model, x: model(x), md.checkpoint])
@pytest.mark.parametrize(("shift", "what"), [(-1.0, "^sqrt"), (0.0, "^The gradient of sqrt")])
def test_the_first_nan_is_named_with_its_layer(device, call, shift, what):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Root(shift)), nn.Linear(4, 1))
    with (
        md.detect_anomaly(),
        pytest.raises(FloatingPointError, match=rf"{what} in the layer 1\.1 \(Root\).*{__file__}"),
    ):
        call(model, md.randn((2, 4))).sum().backward()


def test_a_nan_in_the_data_is_told_from_one_that_was_made(device):
    x = md.tensor([[np.nan, 1.0]])
    with md.detect_anomaly():
        assert md.nan_to_num(x.T).sum().item() == 1
        with pytest.raises(FloatingPointError, match="linear in Linear .* was given a NaN"):
            nn.Linear(2, 2)(x)


def test_the_trainer_points_to_it_and_it_finds_the_layer(device):
    def fit():
        model = nn.Sequential(nn.Linear(4, 1), Root(-1.0))
        trainer = md.Trainer(model, costs.MSE(), optim.SGD(model.parameters()))
        trainer.fit(normal(8, 4).astype("float32"), normal(8, 1).astype("float32"), epochs=1)

    with pytest.raises(FloatingPointError, match="md.detect_anomaly"):
        fit()
    with md.detect_anomaly(), pytest.raises(FloatingPointError, match=r"sqrt in the layer 1 \(Root\)"):
        fit()
