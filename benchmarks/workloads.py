"""The workloads: their sizes, and the batch and the first weights that both libraries get."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MARGIN, SCALE, MOMENTUM, SAMPLE_RATE = 0.5, 64.0, 0.9, 0.1


@dataclass(frozen=True)
class Workload:
    """A network, one batch and an optimizer. `sample` is one input's shape; images are (channels, height, width).

    With `ids`, inputs are whole numbers below that. One class means a yes or a no.
    """

    network: str
    batch: int
    sample: tuple[int, ...]
    optimizer: str
    lr: float
    classes: int = 10
    width: int = 0
    depth: int = 0
    smoothing: float = 0.0
    ids: int = 0


_IMAGE = (3, 224, 224)
WORKLOADS = {
    "mlp": Workload("mlp", 256, (784,), "Adam", 1e-3, width=1024, depth=2),
    "cnn": Workload("cnn", 256, (1, 28, 28), "Adam", 1e-3, width=32),
    "resnet9": Workload("resnet9", 512, (3, 32, 32), "Nesterov", 1e-3, width=64),
    "arcface": Workload("arcface", 512, (512,), "Nesterov", 1e-2, classes=500_000),
    "mixer": Workload("mixer", 256, (3, 32, 32), "AdamW", 1e-3, classes=100, width=256, depth=4, smoothing=0.1),
    "resnet50": Workload("resnet50", 128, _IMAGE, "Momentum", 1e-3, 1000, width=64, depth=6),
    "mobilenet": Workload("mobilenet", 128, _IMAGE, "Momentum", 1e-3, 1000, width=32, depth=4),
    "convnext": Workload("convnext", 64, _IMAGE, "AdamW", 1e-4, 1000, width=96, depth=9),
    "vit": Workload("vit", 64, _IMAGE, "AdamW", 1e-4, 1000, width=384, depth=12),
    "gpt2": Workload("gpt", 8, (1024,), "AdamW", 1e-4, 50_257, width=768, depth=12, ids=50_257),
    "lstm": Workload("lstm", 64, (70,), "AdamW", 1e-3, 10_000, width=512, depth=2, ids=10_000),
    "clicks": Workload("clicks", 4096, (26,), "AdamW", 1e-3, 1, width=32, ids=20_000),
}
# Nothing is profiled or tuned on these, so they show what another model may get.
HELD_OUT = {
    "mnasnet": Workload("mnasnet", 160, (3, 160, 160), "Momentum", 1e-3, 365, width=40, depth=4),
    "gpt-32k": Workload("gpt", 20, (384,), "AdamW", 1e-4, 32_003, width=640, depth=6, ids=32_003),
    "lstm-650": Workload("lstm", 40, (35,), "AdamW", 1e-3, 33_278, width=650, depth=2, ids=33_278),
}
OTHERS = {
    "sampled": replace(WORKLOADS["arcface"], network="sampled"),
    "sampled-10m": replace(WORKLOADS["arcface"], network="sampled", classes=10_000_000),
    "resnet18": replace(WORKLOADS["resnet50"], network="resnet18", depth=2),
}
ON_THE_CPU: dict[str, dict[str, Any]] = {
    "mlp": {},
    "cnn": {},
    "resnet9": {"batch": 32},
    "arcface": {"batch": 64, "classes": 50_000},
    "mixer": {"batch": 32},
    "resnet50": {"batch": 4},
    "mobilenet": {"batch": 8},
    "convnext": {"batch": 4},
    "vit": {"batch": 4},
    "gpt2": {"batch": 1, "sample": (256,)},
    "lstm": {"batch": 16},
    "clicks": {},
}


def shrunk(workload: Workload) -> Workload:
    """The same kind of work at a size that only tests the benchmark."""
    sizes = {"classes": 100, "ids": 100, "width": 8, "depth": 1 if len(workload.sample) == 3 else 2, "batch": 8}
    sample = tuple(min(size, 6 if workload.ids else 32) for size in workload.sample)
    lr = workload.lr * (
        8 / workload.batch if workload.optimizer in ("Nesterov", "Momentum") else 1
    )  # Or one step learns the batch.
    sizes = {name: min(getattr(workload, name), most) for name, most in sizes.items()}
    return replace(workload, lr=lr, sample=workload.sample if workload.network == "mlp" else sample, **sizes)


def batch_of(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Random inputs and targets. Images are (N, H, W, C) here, and a text has a target for each token."""
    random, shape = np.random.default_rng(0), (workload.batch, *workload.sample)
    if workload.classes == 1:
        ids = (random.zipf(1.1, shape) - 1) % workload.ids
        return ids, random.integers(2, size=(workload.batch, 1)).astype(np.float32)
    if workload.ids:
        return random.integers(workload.ids, size=shape), random.integers(workload.classes, size=math.prod(shape))
    shape = (workload.batch, *workload.sample[1:], workload.sample[0])
    return random.standard_normal(shape, np.float32), random.integers(workload.classes, size=workload.batch)


def first_weights(state: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Values for the entries of a `state_dict` that a library would draw at random."""

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        values -= 0.5
        values *= 2 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0
        return values

    return {name: draw(name, tuple(one.shape)) for name, one in state.items() if one.ndim > 1 or "bias" in name}
