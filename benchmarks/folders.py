"""The memory and speed of an epoch of `data.ImageFolder`: python -m benchmarks.folders."""

import io
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import minidl as md
from minidl import costs, data, modules as nn, optim


def fill(folder, count):
    """Links to one JPEG of 128 x 128 pixels, a hundred to a class."""
    noise = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype="uint8")
    Image.fromarray(noise).resize((128, 128)).save(contents := io.BytesIO(), "JPEG")
    for number in range(count):
        path = folder / str(number // 100) / f"{number}.jpg"
        if number % 100:
            os.link(path.with_name(f"{number // 100 * 100}.jpg"), path)
        else:
            path.parent.mkdir(parents=True)
            path.write_bytes(contents.getvalue())
    return folder


def epoch(folder, workers, cache):
    images = data.ImageFolder(folder, 32, workers=workers, cache=cache)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))
    trainer = md.Trainer(model, costs.CrossEntropy(), optim.SGD(model.parameters(), lr=1e-6))
    start, used = time.perf_counter(), time.process_time()
    trainer.fit(images, progress=False)
    own = (time.process_time() - used) / len(images) * 1e6
    return len(images) / (time.perf_counter() - start), own, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    print("| Images | Workers | Cache | Images a second | Trainer's CPU µs an image | Trainer's peak MiB |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {count: fill(Path(scratch, str(count)), count) for count in (10_000, 100_000)}
        cores = len(os.sched_getaffinity(0))
        cases = [(10_000, workers, "none") for workers in (1, 2, 4, 8, 16) if workers <= cores]
        for count, workers, cache in [*cases, (100_000, cores, "empty"), (100_000, cores, "filled")]:
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                kept = None if cache == "none" else Path(scratch, "cache")
                rate, own, peak = fresh.apply(epoch, (folders[count], workers, kept))
            print(f"| {count:,} | {workers} | {cache} | {rate:,.0f} | {own:.0f} | {peak:.0f} |", flush=True)
