"""The cases as minidl runs them."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minidl as md
from benchmarks import networks
from benchmarks.cases import CLASS_COSTS, OPTIMIZERS, Case, Job
from benchmarks.timing import Card, first_steps
from benchmarks.workloads import MARGIN, MOMENTUM, SAMPLE_RATE, SCALE, Workload, batch_of, first_weights
from minidl import costs, functional, modules as nn, optim
from minidl.backend import devices

LIBRARY = networks.Library(md, nn, functional, partial(nn.Clip, 0, 6), tuple)


def start(case: Case) -> None:
    """Open the device and seed it."""
    md.set_device(case.device)
    md.seed(0)


def describe(case: Case) -> dict[str, Any]:
    """The versions, and the card if there is one."""
    found: dict[str, Any] = {"versions": {"minidl": md.__version__, "numpy": np.__version__}}
    return found if case.device == "cpu" else found | {"card": devices.resolve().context.card.name()}


def peak_bytes(restart: bool) -> int:
    """The most bytes allocated since the count last restarted."""
    pool = devices.resolve().pool
    peak = pool.peak
    if restart:
        pool.peak = pool.allocated
    return peak


def release() -> None:
    """Leave unused memory to the other processes."""
    md.empty_cache()


def prepare(case: Case, card: Card) -> tuple[Job, dict[str, Any]]:
    """A job that has taken its first steps, and their figures."""
    # Growth reports the first step's time, so there no other process compiles meanwhile.
    with card if case.suite in ("growth", "startup") else tuning_alone(case, card):
        job = {"kernels": _kernel, "inference": _inference, "building": _building}.get(case.suite, training)(case)
        return job, first_steps(job, case)


def tuning_alone(case: Case, card: Card) -> contextlib.AbstractContextManager[Any]:
    """Compile beside other processes, but hold the card while algorithms are timed."""
    if case.device == "cpu":
        return contextlib.nullcontext()
    from unittest import mock  # Here, since it is slow to import and would count as minidl's start.

    from minidl.backend.cuda import tuning

    time_jobs = tuning.time_jobs

    def alone(*arguments: Any) -> list[float]:
        with card:
            return time_jobs(*arguments)

    return mock.patch.object(tuning, "time_jobs", alone)


def training(case: Case, dropout: bool = True) -> Job:
    """A training step."""
    workload = case.workload
    x, y = _batch(workload)
    module, forward = _objective(workload, dropout)
    if case.compares_losses:
        module.load_state_dict(first_weights(module.state_dict()), strict=False)
    if workload.optimizer in ("Momentum", "Nesterov"):
        nesterov = workload.optimizer == "Nesterov"
        optimizer = optim.SGD(module.parameters(), lr=workload.lr, momentum=MOMENTUM, nesterov=nesterov)
    else:
        optimizer = getattr(optim, workload.optimizer)(module.parameters(), lr=workload.lr)
    precision = partial(md.autocast, "bfloat16") if case.mixed else contextlib.nullcontext

    def step(x: md.Tensor, y: md.Tensor) -> md.Tensor:
        optimizer.zero_grad()
        if x.requires_grad:
            x.grad = None
        with precision():
            loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return _job(case, step, x, y)._replace(loss=md.Tensor.item)


def _inference(case: Case) -> Job:
    model = networks.build(LIBRARY, case.workload).eval()

    def predict(x: md.Tensor) -> md.Tensor:
        with md.no_grad():
            return model(x)

    return _job(case, predict, _batch(case.workload)[0])


def _building(case: Case) -> Job:
    return Job(partial(networks.build, LIBRARY, case.workload), md.synchronize)


def _batch(workload: Workload) -> tuple[md.Tensor, md.Tensor]:
    inputs, targets = batch_of(workload)
    x = md.tensor(inputs, requires_grad=workload.network in ("arcface", "sampled"))
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x, md.tensor(targets)


def _objective(workload: Workload, dropout: bool) -> tuple[nn.Module, Callable[..., md.Tensor]]:
    margin = costs.MarginCrossEntropy(margin2=MARGIN, scale=SCALE)
    if workload.network == "sampled":
        head = costs.PartialFC(*workload.sample, workload.classes, margin, sample_rate=SAMPLE_RATE)
        return head, head
    if workload.network == "arcface":
        model, cost = nn.CosineLinear(*workload.sample, workload.classes), margin
    else:
        model = networks.build(LIBRARY, workload, dropout)
        cost = costs.BCE() if workload.classes == 1 else costs.CrossEntropy(label_smoothing=workload.smoothing)
    return model, lambda x, y: cost(model(x), y)


def _job(case: Case, function: Callable[..., Any], *arguments: md.Tensor) -> Job:
    if case.contender == "minidl-eager":
        return Job(partial(function, *arguments), md.synchronize)
    compiled = md.compile(function)
    return Job(partial(compiled, *arguments), md.synchronize, profile=partial(compiled.profile, *arguments))


def _kernel(case: Case) -> Job:
    name, shape = case.name, case.shape
    if name == "copy":
        return Job(_copy(md.zeros(shape), md.randn(shape)), md.synchronize)
    if name == "elementwise":
        return _job(case, lambda x, y: 2 * x + y, md.randn(shape), md.randn(shape))
    if name == "sum":
        return _job(case, lambda x: x.sum(), md.randn(shape))
    if name in OPTIMIZERS:
        weights = [nn.Parameter(md.randn(shape[1:])) for _ in range(shape[0])]
        for weight in weights:
            weight.grad = md.randn(shape[1:])
        optimizer = getattr(optim, name)(weights)
        return _job(case, lambda: optimizer.step())

    cost = getattr(costs, name)()
    if name in CLASS_COSTS:
        scores = md.rand(shape) - 0.5 if name == "MarginCrossEntropy" else md.randn(shape)
        scores, target = scores.astype("bfloat16"), md.randint(0, shape[1], shape[:1])
    else:
        scores, target = md.randn(shape), md.sign(md.randn(shape)) if name == "Hinge" else md.rand(shape)
    scores.requires_grad = True

    def cost_and_gradient(scores: md.Tensor, target: md.Tensor) -> tuple[md.Tensor, md.Tensor]:
        loss = cost(scores, target)
        return loss, md.grad(loss, scores)

    return _job(case, cost_and_gradient, scores, target)._replace(loss=lambda result: result[0].item())


def _copy(target: md.Tensor, source: md.Tensor) -> Callable[[], Any]:
    """The driver's copy, or NumPy's: a floor must not depend on the kernels that are measured against it."""
    if source.device == "cpu":
        return partial(np.copyto, target.numpy(), source.numpy())
    import pycuda.driver as cuda

    context = devices.resolve().context

    def copy() -> None:
        with context:
            cuda.memcpy_dtod_async(target.data.address, source.data.address, 4 * source.size, context.stream)

    return copy
