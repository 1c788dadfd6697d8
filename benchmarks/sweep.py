"""Single operations of many shapes, with their gradients, beside PyTorch's kernels and the memory floor.

Both libraries replay a CUDA graph on the same bfloat16 operands. PyTorch goes first. Then processes compile minidl's
steps side by side, and time them in turn. The last lines are the shapes on which minidl does worst.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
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
_AT_ONCE = 140  # The compiled steps that hold memory together.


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
        if not problem.trains:
            return result
        gradients = torch.autograd.grad(result, operands, weights)
        # A sum's gradient is a broadcast view here. Both libraries must write theirs out.
        return [one.contiguous() if 0 in one.stride() else one for one in gradients]

    return step


def _microseconds(run: Callable[[], Any], wait: Callable[[], Any]) -> float:
    times = []
    for _ in range(5):
        wait()
        started = time.perf_counter()
        for _ in range(10):
            run()
        wait()
        times.append((time.perf_counter() - started) * 1e5)
    return round(statistics.median(times), 1)


def _graphed(step: Callable[[], Any]) -> float:
    step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    step()
    graph.capture_end()
    return _microseconds(graph.replay, torch.cuda.synchronize)


@contextlib.contextmanager
def _noting_errors(found: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        found["error"] = f"{type(error).__name__}: {error}"[:300]


def _measure_torch(number: int) -> dict[str, Any]:
    problem = problems()[number]
    found: dict[str, Any] = {"number": number, "family": problem.family, "name": problem.name}
    with _noting_errors(found):
        found["torch_us"] = _graphed(with_torch_kernels(problem, "cuda"))
    torch.cuda.empty_cache()
    return found


# Each process of the pool has its own. `ready` holds the steps that it has compiled and not yet timed.
_worker = SimpleNamespace(ready=[])


def _start(lock: str, barrier: Any) -> None:
    _worker.card, _worker.barrier = Card(lock), barrier


def _compile(found: dict[str, Any]) -> None:
    problem, step = problems()[found["number"]], None
    md.set_device("cuda")
    with _noting_errors(found), with_minidl.tuning_alone(Case("sweep", "", "minidl"), _worker.card):
        step, holder = with_minidl_kernels(problem, "cuda")
        for _ in range(4):
            step()
        # Each operand is read and the result written; with gradients, as much again.
        found["bytes"] = 2 * (holder.size + sum(map(math.prod, problem.shapes))) * (1 + problem.trains)
        md.empty_cache()
    _worker.ready.append((found, step))


def _measure_ready(_: int) -> list[dict[str, Any]]:
    """The barriers give each process one of these calls, and leave the card idle for whichever has its turn."""
    ready, _worker.ready = _worker.ready, []
    _worker.barrier.wait()
    with _worker.card:
        for found, step in (one for one in ready if "error" not in one[0]):
            with _noting_errors(found):
                found["us"] = _microseconds(step, md.synchronize)
                if found["us"] > found["torch_us"]:
                    found["profile"] = step.profile()
    _worker.barrier.wait()
    return [found for found, _ in ready]


def _measure(numbers: list[int], jobs: int) -> Iterator[list[dict[str, Any]]]:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(jobs)
    with (
        tempfile.NamedTemporaryFile() as lock,
        ProcessPoolExecutor(jobs, context, _start, (lock.name, barrier)) as pool,
    ):
        for _ in range(jobs):  # The processes import while PyTorch has the card.
            pool.submit(int)
        shapes = [*map(_measure_torch, numbers)]
        for start in range(0, len(shapes), _AT_ONCE):
            list(pool.map(_compile, shapes[start : start + _AT_ONCE]))
            yield from pool.map(_measure_ready, range(jobs))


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
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    source, target = torch.randn(2, 2**27, device="cuda")
    rate = round(2**30 / _graphed(partial(torch.neg, source, out=target)))  # In a graph, a plain copy is slower.
    sweep = {"card": torch.cuda.get_device_name(), "commit": options.commit or results.commit(), "bytes_per_us": rate}
    found, profiles = {}, []
    for measured in _measure(chosen, options.jobs):
        profiles += [f"{titles[one['number']]}\n{one.pop('profile')}\n" for one in measured if "profile" in one]
        found |= {one.pop("number"): one for one in measured}
        sweep["shapes"] = shapes = [found[number] for number in sorted(found)]
        options.out.write_text(json.dumps(sweep).replace(' {"family"', '\n{"family"') + "\n", encoding="utf-8")
        if options.profile:
            options.profile.write_text("\n".join(profiles), encoding="utf-8")
    print(tables.sweep(sweep))
    for one in sorted(shapes, key=lambda one: one.get("us", math.inf) / one.get("torch_us", 1))[-25:]:
        print(one["family"], one["name"], one.get("error") or f"{one['us']} us, PyTorch {one['torch_us']}")


if __name__ == "__main__":
    main()
