"""Costs and optimizers inside md.compile give the eager results."""

import numpy as np
import pytest
from oracle import assert_close, normal

import minidl as md
from minidl import costs, modules as nn, optim

X, LABELS = normal(6, 4).astype(np.float32), np.array([0, 1, 2, 2, 1, 0])


def run(compiled, kind, make_cost=costs.CrossEntropy, scaled=False):
    """The weights and their averages after six steps, and how often the step was recorded."""
    md.seed(0)
    model, cost = nn.Linear(4, 3), make_cost()
    optimizer, ema = kind(model.parameters(), lr=0.01), optim.EMA(model, 0.5)
    scaler, schedule = (
        optim.LossScaler(growth_interval=2, enabled=scaled),
        optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
    )

    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(cost(md.tanh(model(x)), y)).backward()
        scaler.unscale(optimizer)
        optim.clip_grad_norm(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        ema.update()

    step = md.compile(step) if compiled else step
    for number in range(6):
        step(md.tensor(X * (np.nan if scaled and number == 3 else 1)), md.tensor(LABELS))
        schedule.step()
        if number == 1:
            md.save("run.h5", model, optimizer, {"scaler": scaler, "ema": ema})
        if number == 2:
            md.load("run.h5", model, optimizer, {"scaler": scaler, "ema": ema})
    return [*model.parameters(), *ema.averages.values(), scaler.get_scale()], compiled and step.recordings


@pytest.mark.parametrize(
    "settings",
    [
        (optim.Adam, costs.CrossEntropy, True),
        (optim.SGD, costs.MarginCrossEntropy),
        (optim.Nesterov, costs.Hinge),
        (optim.SMORMS3, costs.Focal),
        (optim.AdamW,),
        (optim.Adagrad,),
        (optim.Adadelta,),
        (optim.RMSProp,),
        (optim.RMSPropGraves,),
    ],
)
def test_new_rates_and_loaded_state_need_no_new_recording(device, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (found, calls), (expected, _) = run(True, *settings), run(False, *settings)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)
    assert calls == 1


def test_a_setting_that_chooses_the_formula_is_followed(device):
    weight = nn.Parameter(md.ones(2))
    optimizer = optim.SGD([weight], lr=1)

    @md.compile
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    step(), step()
    optimizer.param_groups[0].update(weight_decay=3, momentum=0.5)
    step(), step()
    assert weight.tolist() == [-2, -2]


def test_changing_the_rate_inside_is_refused(device):
    optimizer = optim.SGD([md.ones(2)])
    schedule = optim.lr_scheduler.StepLR(optimizer, 5)
    for action in (lambda: schedule.step(), lambda: setattr(optimizer, "lr", 1)):
        with pytest.raises(RuntimeError, match="between calls"):
            md.compile(action)()
    assert (schedule.last_epoch, optimizer.lr) == (0, 1e-3)
