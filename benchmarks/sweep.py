"""Single operations of many shapes, with their gradients, beside PyTorch's kernels and the memory floor.

Both libraries replay a CUDA graph on the same bfloat16 operands. Processes compile side by side, and take turns on the
card. The last lines are the shapes on which minidl does worst.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import minidl as md
import minidl.torch
from benchmarks import results, tables, with_minidl
from benchmarks.cases import Case
from benchmarks.shapes import Problem, problems
from benchmarks.timing import Card
from minidl.backend.core.call import Call
from minidl.backend.core.device import launch
from minidl.tensors.gradients import set_raw_grad

DEFAULT_PATH = Path(__file__).with_name("sweep.json")


def _operands(library: Any, problem: Problem, device: str) -> list[Any]:
    def drawn(shape: tuple[int, ...]) -> Any:
        last = len(shape) > 3 and problem.channels_last
        x = library.randn((shape[0], *shape[2:], shape[1]) if last else shape, device=device).to(library.bfloat16)
        return (x.permute(0, x.ndim - 1, *range(1, x.ndim - 1)) if last else x).detach().requires_grad_(problem.trains)

    return [*map(drawn, problem.shapes)]


@dataclass(frozen=True, eq=False)
class _Network(Call):
    """Stands for the layers between a result and its gradient, which keep the two passes in separate kernels."""

    def lower(self) -> None:
        """It takes no time."""


def with_minidl_kernels(problem: Problem, device: str) -> tuple[Callable[[], Any], Any]:
    """A compiled step, and the tensor whose gradient holds its result. A returned one would cost a library a copy."""
    operands = _operands(minidl.torch, problem, device)
    weights = problem.function(minidl.torch, *operands).detach().clone()
    weights.copy_(md.randn_like(weights))
    holder = md.zeros_like(weights).requires_grad_()

    def step() -> None:
        for operand in operands:
            operand.grad = None
        result = problem.function(minidl.torch, *operands)
        set_raw_grad(holder, kept := result.detach())
        if problem.trains:
            launch(weights._data.buffer.device, _Network((kept._data, weights._data), (weights._data,)))
            result.backward(weights)

    return md.compile(step), holder


def with_torch_kernels(problem: Problem, device: str) -> Callable[[], Any]:
    """The same step in PyTorch."""
    operands = _operands(torch, problem, device)
    weights = torch.randn_like(problem.function(torch, *operands))

    def step() -> Any:
        result = problem.function(torch, *operands)
        return torch.autograd.grad(result, operands, weights) if problem.trains else result

    return step


def _microseconds(run: Callable[[], Any], wait: Callable[[], Any]) -> float:
    """The least of several runs, since other processes' first steps may fall into some."""
    times = []
    for _ in range(5):
        wait()
        started = time.perf_counter()
        for _ in range(10):
            run()
        wait()
        times.append((time.perf_counter() - started) * 1e5)
    return min(times)


def _graphed(step: Callable[[], Any]) -> float:
    step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    step()
    graph.capture_end()
    return _microseconds(graph.replay, torch.cuda.synchronize)


def _start() -> None:
    md.set_device("cuda")
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())


def _measure(lock: str, number: int) -> dict[str, Any]:
    problem, card = problems()[number], Card(lock)
    found: dict[str, Any] = {"family": problem.family, "name": problem.name}
    try:
        with with_minidl.tuning_alone(Case("sweep", "", "minidl"), card):
            step, holder = with_minidl_kernels(problem, "cuda")
            for _ in range(4):
                step()
        theirs = with_torch_kernels(problem, "cuda")
        with card:
            found |= {"us": _microseconds(step, md.synchronize), "torch_us": _graphed(theirs)}
        # Each operand is read and the result written; with gradients, as much again.
        found["bytes"] = 2 * (holder.size + sum(map(math.prod, problem.shapes))) * (1 + problem.trains)
        if found["us"] > found["torch_us"]:
            found["profile"] = step.profile()
    except Exception as error:
        found["error"] = f"{type(error).__name__}: {error}"[:300]
    torch.cuda.empty_cache()
    md.empty_cache()
    return found


def _copy_rate() -> tuple[str, float]:
    source, target = torch.randn(2, 2**27, device="cuda")
    return torch.cuda.get_device_name(), 2**30 / _graphed(partial(target.copy_, source))


def main() -> None:
    """Measure every shape, or those whose family or name holds a word."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=DEFAULT_PATH)
    parser.add_argument("--profile", type=Path, help="a file for the profiles of the shapes on which minidl is slower")
    parser.add_argument("--commit", help="the commit to record, for a copy with no .git")
    options = parser.parse_args()
    if options.words and options.out == DEFAULT_PATH:
        parser.error("A part of the sweep would replace the published figures. Name another --out.")
    titles = [f"{one.family} {one.name}" for one in problems()]
    chosen = [n for n, title in enumerate(titles) if any(word in title for word in options.words or [""])]
    random.Random(0).shuffle(chosen)  # So that a run which is stopped has some of each family.
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), _start)
    with tempfile.NamedTemporaryFile() as lock, pool:
        card, rate = pool.submit(_copy_rate).result()
        found, profiles, commit = {}, [], options.commit or results.commit()
        futures = {pool.submit(_measure, lock.name, number): number for number in chosen}
        for future in as_completed(futures):
            one = future.result()
            profiles += [f"{titles[futures[future]]}\n{one.pop('profile')}\n"] if "profile" in one else []
            found[futures[future]] = {key: round(x, 1) if type(x) is float else x for key, x in one.items()}
            shapes = [found[number] for number in sorted(found)]
            sweep = {"card": card, "commit": commit, "bytes_per_us": round(rate), "shapes": shapes}
            options.out.write_text(json.dumps(sweep).replace(' {"family"', '\n{"family"') + "\n", encoding="utf-8")
            if options.profile:
                options.profile.write_text("\n".join(profiles), encoding="utf-8")
    print(tables.sweep(sweep))
    for one in sorted(shapes, key=lambda one: one.get("us", math.inf) / one.get("torch_us", 1))[-25:]:
        print(one["family"], one["name"], one.get("error") or f"{one['us']} us, PyTorch {one['torch_us']}")


if __name__ == "__main__":
    main()
