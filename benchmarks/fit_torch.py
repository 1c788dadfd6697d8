"""The recipe of examples/resnet.py in PyTorch, with the data on the device and the step compiled and in one graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import networks, with_torch
from benchmarks.cases import Case, Job
from benchmarks.recipe import EpochClock, Recipe, recipe_for, splits_for
from benchmarks.timing import Card
from benchmarks.workloads import MOMENTUM


def rates(recipe: Recipe, steps: int) -> list[float]:
    """Each step's learning rate."""
    optimizer, found = torch.optim.SGD([nn.Parameter(torch.zeros(()))]), []
    shape = {"pct_start": recipe.rise, "anneal_strategy": "linear", "cycle_momentum": False}
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, recipe.lr_per_sample * recipe.batch, steps, **shape)
    for _ in range(steps):
        found += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    return found


def augmented(recipe: Recipe, images: Tensor, rows: Tensor, mean: float, std: float) -> Tensor:
    """These rows of grey (N, H, W) images, flipped, shifted, normalised and cut as `minidl.data.Augment` does it."""

    def draw(low: int, high: int) -> Tensor:
        return torch.randint(low, high, (len(rows), 1, 1), device=rows.device)

    _, height, width = images.shape
    y, x = torch.arange(height, device=rows.device)[:, None], torch.arange(width, device=rows.device)
    from_y = y + draw(-recipe.shift, recipe.shift + 1)
    from_x = torch.where(draw(0, 2) == 1, width - 1 - x, x) + draw(-recipe.shift, recipe.shift + 1)
    inside = (from_y >= 0) & (from_y < height) & (from_x >= 0) & (from_x < width)
    pixels = images[rows[:, None, None], from_y.clamp(0, height - 1), from_x.clamp(0, width - 1)]
    top, left = draw(0, height) - recipe.cutout // 2, draw(0, width) - recipe.cutout // 2
    hole = (y >= top) & (y < top + recipe.cutout) & (x >= left) & (x < left + recipe.cutout)
    return torch.where(hole, 0, (torch.where(inside, pixels.float(), 0) - mean) / std)[:, None]


def network(case: Case, recipe: Recipe) -> nn.Module:
    """The benchmark's ResNet-9, for the recipe's images."""
    return networks.build(with_torch.LIBRARY, replace(case.workload, sample=(1, 28, 28), width=recipe.width))


def run(case: Case, settings: dict[str, Any], card: Card, await_turn: Callable[[], None]) -> dict[str, Any]:
    """The time and the test accuracy after each epoch."""
    recipe, splits = recipe_for(case), splits_for(case, settings["data"])
    mean, std = float(splits.x_train[::10].mean()), float(splits.x_train[::10].std())
    images, labels, x_test, y_test = (torch.tensor(values, device=case.device) for values in splits)
    model = network(case, recipe).to(case.device, memory_format=torch.channels_last)
    # A graph reads the batch's rows and the rate from these tensors. While it warms up, a rate of 0 moves no weight.
    rows, lr = torch.arange(recipe.batch, device=case.device), torch.zeros((), device=case.device)
    optimizer = torch.optim.SGD(model.parameters(), lr, MOMENTUM, weight_decay=recipe.decay, nesterov=True, fused=True)
    precision = torch.autocast(case.device, torch.bfloat16, enabled=case.mixed, cache_enabled=False)

    def forward(rows: Tensor) -> Tensor:
        scores = model(augmented(recipe, images, rows, mean, std)) * recipe.damping
        return F.cross_entropy(scores, labels[rows], label_smoothing=recipe.smoothing)

    objective = torch.compile(forward, fullgraph=True, disable=case.contender != "torch-compile")

    def step() -> Tensor:
        optimizer.zero_grad()
        with precision:
            loss = objective(rows)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def test() -> float:
        model.eval()
        with torch.no_grad(), precision:
            scores = torch.cat([model((x[:, None].float() - mean) / std) for x in x_test.split(1000)])
        model.train()
        return (scores.argmax(1) == y_test).sum().item() / len(y_test)

    job = with_torch.warmed(case, Job(step, with_torch.waiter(case), Tensor.item), card)[0]
    for state in optimizer.state.values():
        state["momentum_buffer"].zero_()
    batches = len(images) // recipe.batch
    schedule = iter(rates(recipe, recipe.epochs * batches))

    def epoch() -> None:
        for batch in torch.randperm(len(images), device=case.device).split(recipe.batch)[:batches]:
            rows.copy_(batch)
            lr.fill_(next(schedule))
            job.run()

    with card:  # Others may still be tuning.
        epoch()
        test()
    clock = EpochClock(job.wait, test, await_turn)
    clock.tick()
    for _ in range(recipe.epochs - 1):
        epoch()
        clock.tick()
    return clock.figures()
