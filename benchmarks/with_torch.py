"""The cases as PyTorch runs them: fused optimizers, channels-last, cudnn.benchmark, and whole steps in CUDA graphs."""

import contextlib
import functools
import inspect
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import networks
from benchmarks.cases import CLASS_COSTS, OPTIMIZERS, Case, Job
from benchmarks.timing import Card, first_steps
from benchmarks.workloads import MARGIN, MOMENTUM, SCALE, batch_of, first_weights

LIBRARY = networks.Library(torch, nn, F, nn.ReLU6, torch.unbind)
_MODES = {"torch-compile": "default", "torch-autotune": "max-autotune-no-cudagraphs"}  # The graph is ours to capture.
_NEARLY_ONE = 1 - 1e-6  # The slope of acos is infinite at 1.


def start(case: Case) -> None:
    """Seed, and let cuDNN time its algorithms."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if _graphed(case):
        # The default stream cannot be captured, and autograd remembers streams, so all work goes to one other stream.
        torch.cuda.set_stream(torch.cuda.Stream())


def _graphed(case: Case) -> bool:
    return case.device != "cpu" and case.suite in ("steps", "training") and case.contender != "torch-eager"


def describe(case: Case) -> dict[str, Any]:
    """The versions, and the card if there is one."""
    if case.device == "cpu":
        return {"versions": {"torch": torch.__version__}}
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
    return {"versions": versions, "card": torch.cuda.get_device_name()}


_captured_peak = 0  # A replay allocates nothing, so its temporaries are counted while the graph is captured.
_earlier_peak = 0


def peak_bytes(restart: bool) -> int:
    """The most bytes allocated since the count last restarted."""
    global _earlier_peak
    peak = max(torch.cuda.max_memory_allocated(), _captured_peak, _earlier_peak)
    if restart:
        torch.cuda.reset_peak_memory_stats()
        _earlier_peak = 0
    return peak


def release() -> None:
    """Leave unused memory to the other processes."""
    torch.cuda.empty_cache()


def prepare(case: Case, card: Card) -> tuple[Job, dict[str, Any]]:
    """A job that has taken its first steps, and their figures."""
    if case.suite == "kernels":
        torch.optim.SGD([torch.zeros(1)])  # The first one imports for seconds, so it is made before any turn.
    job = {"kernels": _kernel, "inference": _inference, "building": _building}.get(case.suite, training)(case)
    if case.suite == "startup":
        return job, first_steps(job, case)
    if case.device == "cpu":
        with card:  # Its threads spin while they wait for each other, so several processes at once hardly advance.
            return job, first_steps(job, case)
    return warmed(case, job, card)


def warmed(case: Case, job: Job, card: Card) -> tuple[Job, dict[str, Any]]:
    """The job after its first steps, as a CUDA graph if the case asks for one, and those steps' figures."""
    if case.suite != "kernels":  # Loading the libraries takes seconds and needs no turn.
        training(replace(case, name="cnn", contender="torch-eager", small=True)).run()
    job.wait()
    with tuning_alone(card) if case.contender in _MODES else card:
        figures = first_steps(job, case)
    if _graphed(case):
        with card:
            job = _captured(job)
    return job, figures


@contextlib.contextmanager
def tuning_alone(card: Card) -> Iterator[None]:
    """Compile beside other processes, but hold the card while compiled code runs: Triton and cuDNN tune then."""
    from torch._functorch import config
    from torch._inductor.output_code import CompiledFxGraph
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    def alone(owner: type, name: str) -> Any:
        function = getattr(owner, name)

        def holding(*arguments: Any, **settings: Any) -> Any:
            with card:
                return function(*arguments, **settings)

        return mock.patch.object(owner, name, staticmethod(holding) if inspect.ismethod(function) else holding)

    # The backward pass is compiled at once too, rather than after a wait for the card.
    eagerly = config.patch(force_non_lazy_backward_lowering=True)
    with alone(CompiledFxGraph, "__call__"), alone(AlgorithmSelectorCache, "benchmark_choices"), eagerly:
        yield


def _captured(job: Job) -> Job:
    global _captured_peak, _earlier_peak
    for _ in range(2):
        job.run()
    graph = torch.cuda.CUDAGraph()
    _earlier_peak = peak_bytes(restart=True)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = job.run()
    _captured_peak = torch.cuda.max_memory_allocated()
    # The graph holds only addresses. `job` keeps the weights and the batch alive.
    return Job(graph.replay, job.wait, lambda _: job.loss(loss))


def training(case: Case, dropout: bool = True) -> Job:
    """A training step."""
    workload, (model, x, y) = case.workload, _model_and_batch(case, dropout)
    if case.compares_losses:
        weights = first_weights(model.state_dict())
        model.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()}, strict=False)
    optimizer = _optimizer(case, workload.optimizer, list(model.parameters()), lr=workload.lr)

    def forward(x: Tensor, y: Tensor) -> Tensor:
        if workload.network == "arcface":
            return _margin_cross_entropy(F.linear(F.normalize(x), F.normalize(model.weight)), y)
        if workload.classes == 1:
            return F.binary_cross_entropy_with_logits(model(x), y)
        return F.cross_entropy(model(x), y, label_smoothing=workload.smoothing)

    objective = forward
    if case.contender in _MODES:  # Shapes are fixed, though blocks share their code. An LSTM breaks the graph.
        whole = workload.network != "lstm"
        objective = torch.compile(forward, fullgraph=whole, dynamic=False, mode=_MODES[case.contender])

    def step() -> Tensor:
        optimizer.zero_grad()
        x.grad = None
        with torch.autocast(case.device, torch.bfloat16, enabled=case.mixed, cache_enabled=False):
            loss = objective(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Job(step, waiter(case), Tensor.item)


def _model_and_batch(case: Case, dropout: bool = True) -> tuple[nn.Module, Tensor, Tensor]:
    workload = case.workload
    with torch.device(case.device):
        x, y = map(torch.tensor, batch_of(workload))
        if workload.network == "arcface":
            return nn.Linear(*workload.sample, workload.classes, bias=False), x.requires_grad_(), y
        model = networks.build(LIBRARY, workload, dropout)
    if x.ndim == 4:
        return model.to(memory_format=torch.channels_last), x.permute(0, 3, 1, 2), y
    return model, x, y


def _inference(case: Case) -> Job:
    model, x, _ = _model_and_batch(case)
    if case.contender == "torch-eager":
        return Job(functools.partial(torch.inference_mode()(model.eval()), x), waiter(case))
    import onnxruntime

    torch.onnx.export(model.eval(), (x,), exported := io.BytesIO(), input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))  # Left alone, it counts the machine's cores.
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    return Job(functools.partial(session.run, None, {"x": x.contiguous().numpy()}), waiter(case))


def _building(case: Case) -> Job:
    return Job(functools.partial(networks.build, LIBRARY, case.workload), waiter(case))


def waiter(case: Case) -> Callable[[], None]:
    """The function that waits for the device."""
    return torch.get_device_module(case.device).synchronize


def _optimizer(case: Case, name: str, weights: list[Any], **settings: Any) -> torch.optim.Optimizer:
    if name in ("Momentum", "Nesterov"):
        name, settings = "SGD", settings | {"momentum": MOMENTUM, "nesterov": name == "Nesterov"}
    if name in ("Adam", "AdamW"):
        settings["capturable"] = _graphed(case) or (case.suite, case.device) == ("kernels", "cuda")
    if case.suite == "kernels" and case.contender == "torch-compile":
        settings["foreach"] = True  # The compiler fuses these, and cannot see into the fused ones.
    else:
        settings["fused" if name in ("SGD", "Adam", "AdamW") else "foreach"] = True
    return getattr(torch.optim, "RMSprop" if name == "RMSProp" else name)(weights, **settings)


def _with_margin(cosine: Tensor) -> Tensor:
    return torch.cos(torch.acos(cosine.clamp(-_NEARLY_ONE, _NEARLY_ONE)) + MARGIN)


def _margin_cross_entropy(cosines: Tensor, labels: Tensor) -> Tensor:
    places = labels[:, None]
    if torch.compiler.is_compiling():  # Masks fuse into their neighbours. A gather's gradient is a pass of its own.
        mask = torch.arange(cosines.shape[1], device=cosines.device) == places
        chosen = torch.where(mask, cosines.float(), 0).sum(1, keepdim=True)
        scores = torch.where(mask, _with_margin(chosen), cosines.float())
    else:
        scores = cosines.scatter(1, places, _with_margin(cosines.gather(1, places).float()).to(cosines.dtype))
    return F.cross_entropy(SCALE * scores, labels)


def _focal(scores: Tensor, labels: Tensor) -> Tensor:
    terms = F.cross_entropy(scores, labels, reduction="none")
    return (0.25 * (1 - torch.exp(-terms)) ** 2 * terms).mean()


_COSTS = {
    "BCE": F.binary_cross_entropy_with_logits,
    "SmoothL1": F.smooth_l1_loss,
    "Hinge": lambda scores, target: F.relu(1 - scores * target).mean(),
    "CrossEntropy": F.cross_entropy,
    "Focal": _focal,
    "MarginCrossEntropy": _margin_cross_entropy,
}


def _kernel(case: Case) -> Job:
    name, shape, wait = case.name, case.shape, waiter(case)
    wrap = torch.compile if case.contender in _MODES else lambda function: function
    randn = functools.partial(torch.randn, device=case.device)
    if name == "elementwise":
        return Job(functools.partial(wrap(lambda x, y: torch.add(y, x, alpha=2)), randn(shape), randn(shape)), wait)
    if name == "sum":
        return Job(functools.partial(wrap(lambda x: x.sum()), randn(shape)), wait)
    if name in OPTIMIZERS:
        weights = [nn.Parameter(randn(shape[1:])) for _ in range(shape[0])]
        for weight in weights:
            weight.grad = randn(shape[1:])
        optimizer = _optimizer(case, name, weights)
        return Job(wrap(lambda: optimizer.step()), wait)

    if name in CLASS_COSTS:
        scores = randn(shape, dtype=torch.bfloat16)
        scores = scores.uniform_(-0.5, 0.5) if name == "MarginCrossEntropy" else scores
        target = torch.randint(shape[1], shape[:1], device=case.device)
    else:
        scores, target = randn(shape), randn(shape).sign() if name == "Hinge" else randn(shape).uniform_()
    scores.requires_grad_()
    cost = wrap(_COSTS[name])
    return Job(lambda: torch.autograd.grad(cost(scores, target), scores), wait)
