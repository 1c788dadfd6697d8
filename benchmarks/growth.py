"""How the first call of a compiled function grows with the program: `python -m benchmarks.growth`.

Each case runs in a new process with an empty cache, at one size and at ten times that. The time is the process's own.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import minidl as md
from minidl import modules as nn, optim


def chain(length: int) -> Callable[[], Any]:
    """A map that reads its last result twice."""

    def step(x: md.Tensor = md.rand((128,))) -> md.Tensor:
        for _ in range(length):
            x = x * (1 - x)
        return x

    return step


def empty_axes(length: int) -> Callable[[], Any]:
    """Sums over no rows, between maps."""

    def step(x: md.Tensor = md.rand((128,)), nothing: md.Tensor = md.zeros((0, 128))) -> md.Tensor:
        for _ in range(length):
            x = md.tanh(x + (nothing * x).sum(0))
        return x

    return step


def parameters(count: int) -> Callable[[], Any]:
    """Clipping and Adam on many small tensors."""
    weights = [nn.Parameter(md.rand((8,))) for _ in range(count)]
    optimizer = optim.Adam(weights)

    def step() -> None:
        optimizer.zero_grad()
        md.stack([(one * one).sum() for one in weights]).sum().backward()
        optim.clip_grad_norm(weights, 1.0)
        optimizer.step()

    return step


def unrolled(steps: int) -> Callable[[], Any]:
    """Training a recurrent cell in a Python loop."""
    cell, inputs = nn.Linear(32, 32), md.randn((steps, 8, 32))
    optimizer = optim.SGD(cell.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        hidden = md.zeros((8, 32))
        for x in inputs:
            hidden = md.tanh(cell(hidden) + x)
        hidden.sum().backward()
        optimizer.step()

    return step


CASES = {
    case.__name__: (case, size) for case, size in [(chain, 100), (empty_axes, 50), (parameters, 500), (unrolled, 50)]
}


def _measure(name: str, size: int) -> tuple[float, float]:
    """The first call's seconds, and by how many MiB it raised the process's peak memory."""
    md.compile(CASES[name][0](2))()  # Loads the compilers.
    step = md.compile(CASES[name][0](size))
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step()
    md.synchronize()
    return time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def _apart(name: str, size: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.growth", name, "--size", str(size)]
        output = subprocess.check_output(command, env={**os.environ, "MINIDL_CACHE_DIR": cache}, text=True)
    return [*map(float, output.split())]


def main() -> None:
    """Print a table, or with --size one measurement."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    if options.size:
        print(*_measure(options.names[0], options.size))
        return
    print("| Case | Size | Seconds | Ratio | MiB |\n|---|---|---|---|---|")
    for name in options.names or CASES:
        size = CASES[name][1]
        (short, little), (long, much) = _apart(name, size), _apart(name, 10 * size)
        cells = f"{size}, {10 * size} | {short:.2f}, {long:.2f} | {long / short:.1f} | {little:.0f}, {much:.0f}"
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
