"""What is measured: the cases that make up each suite."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.workloads import HELD_OUT, ON_THE_CPU, OTHERS, WORKLOADS, Workload, shrunk

GPU_SUITES = ("steps", "eager", "startup", "kernels", "sampled", "growth", "training")
CPU_SUITES = ("cpu", "inference", "building")
CONTENDERS = {
    "minidl": "minidl",
    "minidl-eager": "minidl eager",
    "torch-eager": "PyTorch eager",
    "torch-graph": "PyTorch, graph",
    "torch-compile": "torch.compile, graph",
    "torch-autotune": "max-autotune, graph",
    "torch-onnx": "ONNX Runtime",
}
SMALL = ("mlp", "cnn")
EAGER = (*SMALL, "resnet9", "arcface", "mixer")
# The workload that grows, the field, and its smaller value.
GROWTH = {"batch": ("cnn", "batch", 256), "classes": ("arcface", "classes", 50_000), "layers": ("mlp", "depth", 10)}

POINTWISE_COSTS = ("BCE", "SmoothL1", "Hinge")
CLASS_COSTS = ("CrossEntropy", "Focal", "MarginCrossEntropy")
# How many values each optimizer keeps for a weight, with its default settings.
OPTIMIZERS = {
    "SGD": 0,
    "Nesterov": 1,
    "Adagrad": 1,
    "RMSProp": 1,
    "Adam": 2,
    "AdamW": 2,
    "Adadelta": 2,
    "RMSPropGraves": 3,
    "SMORMS3": 3,
}
KERNELS = ("copy", "elementwise", "sum", *POINTWISE_COSTS, *CLASS_COSTS, *OPTIMIZERS)
CPU_CORES = {"2 cores": 2, "all cores": None}
_NOT_IN_TORCH = ("copy", "RMSPropGraves", "SMORMS3")


@dataclass(frozen=True)
class Case:
    """One measurement. `variant` names start-up's caches, growth's size, the CPU's cores, or a kind of training."""

    suite: str
    name: str
    contender: str
    variant: str = ""
    device: str = "cuda"
    small: bool = False

    def __str__(self) -> str:
        return " ".join(filter(None, (self.suite, self.name, self.variant, self.contender)))

    @property
    def mixed(self) -> bool:
        """Whether the step computes in bfloat16. On the CPU it is float32."""
        return self.device != "cpu"

    @property
    def compares_losses(self) -> bool:
        """Whether all contenders start from the same weights and report their first losses."""
        return self.suite in ("steps", "cpu")

    @property
    def untimed(self) -> bool:
        """Whether it is a training run that may share the card, since only its accuracy or memory counts."""
        return self.variant in ("example", "long", "stream")

    @property
    def workload(self) -> Workload:
        """The training step that this case runs."""
        if self.suite != "growth":
            found = (WORKLOADS | HELD_OUT | OTHERS)[self.name]
            found = replace(found, **{"cpu": ON_THE_CPU.get(self.name), "inference": {"batch": 1}}.get(self.suite, {}))
            return shrunk(found) if self.small else found
        name, field, value = GROWTH[self.name]
        found = replace(WORKLOADS[name], **{field: value})
        found = shrunk(found) if self.small else found
        return replace(found, **{field: getattr(found, field) * (10 if self.variant == "10x" else 1)})

    @property
    def shape(self) -> tuple[int, ...]:
        """A kernel's operand; for an optimizer, (tensors, elements of each)."""
        if self.name in OPTIMIZERS:
            return (3, 2**8) if self.small else (200, 2**19)
        if self.name in CLASS_COSTS:
            return (16, 64) if self.small else (8192, 65536)
        return (2**12,) if self.small else (2**27,) if self.name in POINTWISE_COSTS else (2**28,)

    @property
    def least_bytes(self) -> int:
        """A kernel's traffic if it reads each input once and writes each output once."""
        if self.name in OPTIMIZERS:
            return self.shape[0] * self.shape[1] * 4 * (3 + 2 * OPTIMIZERS[self.name])
        if self.name in CLASS_COSTS:
            return self.shape[0] * self.shape[1] * 2 * 2
        return self.shape[0] * 4 * {"sum": 1, "copy": 2}.get(self.name, 3)


class Job(NamedTuple):
    """A case made ready. `run` queues one step; `loss` reads the number in what `run` returned, if there is one."""

    run: Callable[[], Any]
    wait: Callable[[], Any]
    loss: Callable[[Any], float] | None = None
    profile: Callable[[], str] | None = None


def every_case() -> Iterator[Case]:
    """All cases, in the order in which they run."""
    steps = WORKLOADS | HELD_OUT
    yield from (Case("steps", name, contender) for contender in ("minidl", "torch-compile") for name in steps)
    yield from (Case("steps", name, "torch-autotune") for name in SMALL)
    # The compiler cannot see into an LSTM, so the eager kernels may be as fast.
    yield from (Case("steps", name, "torch-graph") for name in steps if steps[name].network in ("lstm", "clicks"))
    yield from (Case("eager", name, contender) for name in EAGER for contender in ("minidl-eager", "torch-eager"))
    for contender, names in (("minidl", WORKLOADS), ("torch-compile", SMALL)):
        yield from (Case("startup", name, contender, caches) for caches in ("empty", "warm") for name in names)
    yield from (Case("kernels", name, "minidl") for name in KERNELS)
    for contender in ("torch-eager", "torch-compile"):
        yield from (Case("kernels", name, contender) for name in KERNELS if name not in _NOT_IN_TORCH)
    yield from (Case("sampled", name, "minidl") for name in ("sampled", "sampled-10m"))
    yield from (Case("training", name, "minidl", "fit") for name in SMALL)
    yield from (Case("training", "resnet9", one, "race") for one in ("minidl", "torch-compile"))
    yield from (Case("training", name, "minidl", "example") for name in SMALL)
    yield from (Case("training", "mlp", "minidl", kind) for kind in ("long", "stream"))
    yield from (Case("growth", name, "minidl", size) for name in GROWTH for size in ("1x", "10x"))
    for cores in CPU_CORES:
        yield from (Case("cpu", name, one, cores) for name in ON_THE_CPU for one in ("minidl", "torch-eager"))
        for name in ("resnet18", "mobilenet"):
            yield from (Case("inference", name, one, cores) for one in ("minidl", "torch-eager", "torch-onnx"))
        yield from (Case("building", "gpt2", one, cores) for one in ("minidl", "torch-eager"))
