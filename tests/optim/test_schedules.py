"""The schedules against PyTorch's."""

import pytest
import torch
from oracle import normal

import minidl as md
from minidl import modules as nn, optim
from minidl.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

CASES = [
    ("StepLR", {"step_size": 7, "gamma": 0.5}),
    ("MultiStepLR", {"milestones": [0, 5, 5, 20]}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 1, "end_factor": 0, "total_iters": 30}),
    ("CosineAnnealingLR", {"T_max": 15, "eta_min": 0.001}),
    ("LambdaLR", {"lr_lambda": [lambda step: 1 / (1 + step), lambda step: step / 50]}),
    ("MultiplicativeLR", {"lr_lambda": lambda step: 1 - step / 100}),
    ("ConstantLR", {"factor": 0.2, "total_iters": 20}),
    ("PolynomialLR", {"total_iters": 30, "power": 0.9}),
    ("CosineAnnealingWarmRestarts", {"T_0": 6}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2, "eta_min": 0.01}),
    ("OneCycleLR", {"max_lr": [1, 2], "total_steps": 41}),
    ("OneCycleLR", {"max_lr": 1, "epochs": 6, "steps_per_epoch": 7, "three_phase": True, "anneal_strategy": "linear"}),
    ("ReduceLROnPlateau", {"patience": 2, "cooldown": 1, "min_lr": [1e-3, 0]}),
    ("ReduceLROnPlateau", {"mode": "max", "patience": 1, "threshold": 0.3, "threshold_mode": "abs", "factor": 0.5}),
]


def ours(kind="SGD"):
    return getattr(optim, kind)([{"params": md.zeros(1)}, {"params": md.zeros(1), "lr": 0.5}], lr=0.1)


def theirs(kind="SGD"):
    return getattr(torch.optim, kind)([{"params": torch.zeros(1)}, {"params": torch.zeros(1), "lr": 0.5}], lr=0.1)


def follow(steps, *schedules):
    values = []
    for step in steps:
        for group in schedules[0].optimizer.param_groups:
            values += [group["lr"], *group.get("betas", [group.get("momentum")])]
        for schedule in schedules:
            schedule.step(*[2 + normal(40)[step]] * ("Plateau" in type(schedule).__name__))
    return values


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_values_match_pytorch(name, settings, kind):
    expected = follow(range(40), getattr(torch.optim.lr_scheduler, name)(theirs(kind), **settings))
    assert follow(range(40), getattr(lr_scheduler, name)(ours(kind), **settings)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_saved_schedule_resumes(name, settings, tmp_path):
    first, second = (getattr(lr_scheduler, name)(ours(), **settings) for _ in range(2))
    follow(range(13), first)
    md.save(tmp_path / "run.h5", nn.Module(), state={"schedule": first})
    md.load(tmp_path / "run.h5", nn.Module(), state={"schedule": second})
    assert follow(range(13, 40), second) == follow(range(13, 40), first)


def test_schedules_combine_as_in_pytorch():
    def combined(module, optimizer):
        return follow(range(20), module.LinearLR(optimizer), module.CosineAnnealingLR(optimizer, 20))

    assert combined(lr_scheduler, ours()) == pytest.approx(combined(torch.optim.lr_scheduler, theirs()))


def sequential(module, optimizer):
    stages = [module.LinearLR(optimizer, 0.1), module.CosineAnnealingLR(optimizer, 12), module.StepLR(optimizer, 4)]
    return module.SequentialLR(optimizer, stages, [5, 17])


def chained(module, optimizer):
    return module.ChainedScheduler([module.ConstantLR(optimizer, 0.5, 20), module.ExponentialLR(optimizer, 0.9)])


@pytest.mark.parametrize("make", [sequential, chained])
def test_a_schedule_of_schedules_matches_pytorch_across_a_file(make, tmp_path):
    first, second = make(lr_scheduler, ours()), make(lr_scheduler, ours())
    rates = follow(range(13), first)
    md.save(tmp_path / "run.h5", nn.Module(), state={"schedule": first})
    md.load(tmp_path / "run.h5", nn.Module(), state={"schedule": second})
    expected = follow(range(40), make(torch.optim.lr_scheduler, theirs()))
    assert rates + follow(range(13, 40), second) == pytest.approx(expected, abs=1e-12)


def test_warm_restarts_take_fractions_of_an_epoch():
    mine = lr_scheduler.CosineAnnealingWarmRestarts(ours(), 2, 3)
    other = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(theirs(), 2, 3)
    for epoch in (0.5, 2.25, 7.9, 8.5):
        mine.step(epoch)
        other.step(epoch)
        assert mine.get_last_lr() == pytest.approx(other.get_last_lr())


def test_one_cycle_ends_at_its_last_rate_and_then_refuses():
    schedule = lr_scheduler.OneCycleLR(ours(), 1, 4, anneal_strategy="linear")
    follow(range(4), schedule)
    assert schedule.get_last_lr() == pytest.approx([4e-6] * 2)
    with pytest.raises(ValueError, match="total_steps"):
        schedule.step()
    assert schedule.last_epoch == 4


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: lr_scheduler.StepLR(ours(), 0), "step_size"),
        (lambda: lr_scheduler.StepLR(ours(), 1, last_epoch=3), "load_state_dict"),
        (lambda: lr_scheduler.LinearLR(ours(), 0), "start_factor"),
        (lambda: lr_scheduler.LambdaLR(ours(), lambda step: -1), "learning rate"),
        (lambda: lr_scheduler.OneCycleLR(ours(), 1), "total_steps"),
        (lambda: lr_scheduler.OneCycleLR(ours(), [1], 5), "2 groups"),
        (lambda: lr_scheduler.OneCycleLR(ours("Adagrad"), 1, 5), "cycle_momentum=False"),
        (lambda: lr_scheduler.ReduceLROnPlateau(ours(), "best"), "mode 'best'"),
        (lambda: lr_scheduler.StepLR(ours(), 1).load_state_dict({"last_epoch": 1}), "step_size"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_schedule_may_define_step_in_place_of_get_lr():
    class Halving(optim.lr_scheduler.LRScheduler):
        def step(self):
            self.last_epoch += 1
            self.optimizer.param_groups[0]["lr"] = self.base_lrs[0] / 2**self.last_epoch

    schedule = Halving(optim.SGD([md.ones(1)], lr=1))
    schedule.step()
    assert (schedule.get_last_lr(), schedule._last_lr, schedule._step_count) == ([0.5], [0.5], 2)
