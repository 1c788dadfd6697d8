"""PyTorch's losses: subclasses of minidl's costs, so that `Trainer` knows them, and a function for each."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import minidl as md
from minidl import costs, functional
from minidl.autograd.observing import outside_level
from minidl.modules import Module
from minidl.tensors import Tensor
from minidl.torch._functions import broadcast_tensors

LOSSES: dict[str, Any] = {}
LOSS_FUNCTIONS: dict[str, Callable[..., Tensor]] = {}
_REDUCING: dict[str, Any] = {"size_average": None, "reduce": None, "reduction": "mean"}


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


class _Loss(Module):
    """The base that programs give a loss of their own."""

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = _reduction(size_average, reduce, reduction)


class _WeightedLoss(_Loss):
    """One with a `weight` for each class."""

    def __init__(self, weight: Tensor | None = None, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.register_buffer("weight", weight)


LOSS_BASES = {"_Loss": _Loss, "_WeightedLoss": _WeightedLoss}


def _loss(name: str, function: str, base: Any, inputs: str = "input target", /, **defaults: Any) -> None:
    """Add a loss whose constructor takes `defaults` in their order, and whose function takes them after `inputs`."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    tensors = [inspect.Parameter(one, kind) for one in inputs.split()]
    settings = [inspect.Parameter(key, kind, default=value) for key, value in defaults.items()]
    of_class = inspect.Signature([inspect.Parameter("self", kind), *settings])
    of_function = inspect.Signature(tensors + settings)

    def __init__(*args: Any, **named: Any) -> None:
        given = defaults | of_class.bind(*args, **named).arguments
        given["reduction"] = _reduction(given.pop("size_average", None), given.pop("reduce", None), given["reduction"])
        base.__init__(**given)

    def call(*args: Any, **named: Any) -> Tensor:
        given = of_function.bind(*args, **named).arguments
        operands = [given.pop(one.name) for one in tensors]
        return LOSSES[name](**given)(*operands)

    def __call__(self: Any, *args: Any, **named: Any) -> Tensor:
        if type(self).forward is base.forward:  # Its arguments have minidl's names.
            args += tuple(named.pop(one.name) for one in tensors[len(args) :] if one.name in named)
        return base.__call__(self, *args, **named)

    vars(__init__)["__signature__"], vars(call)["__signature__"] = of_class, of_function
    call.__name__ = call.__qualname__ = function
    members = {"__init__": __init__, "__call__": __call__, "__module__": "minidl.torch.nn", "__doc__": base.__doc__}
    LOSSES[name] = type(name, (base,), members)
    LOSS_FUNCTIONS[function] = call


def _broadcasting(base: Any) -> Any:
    """A cost that broadcasts as PyTorch's does, and warns as it does, since (N, 1) against (N,) is seldom meant."""

    def forward(self: Any, input: Tensor, target: Any) -> Tensor:
        if isinstance(target, Tensor) and input.shape != target.shape:
            shapes = f"a target of shape {target.shape} against a prediction of shape {input.shape}"
            warnings.warn(
                f"{type(self).__name__} broadcasts {shapes}. Give them one shape.", stacklevel=outside_level()
            )
            input, target = broadcast_tensors(input, target)
        return base.forward(self, input, target)

    return type(base.__name__, (base,), {"forward": forward, "__doc__": base.__doc__})


class _WeightedBCE(costs.BCE):
    """Binary cross entropy of logits, times `weight`."""

    weight: Tensor | None

    def __init__(self, weight: Any, pos_weight: Any, reduction: str) -> None:
        super().__init__(pos_weight, reduction=reduction)
        self._register_weights("weight", weight)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self.weight is None:
            return super().forward(prediction, target)
        terms = costs.BCE(self.pos_weight, reduction="none")(prediction, target)
        return self._of_terms(terms * self._factor("weight", self.weight, prediction), prediction, target)


def _of_formula(terms: Callable[..., Tensor]) -> Any:
    """A cost that reduces `terms(*inputs, **settings)`. Its last input is the target."""

    def __init__(self: Any, reduction: str, **settings: Any) -> None:
        costs.Cost.__init__(self, reduction)
        self._settings = tuple(settings)
        for name, value in settings.items():
            self._register_weights(name, value) if name == "weight" else setattr(self, name, value)

    def forward(self: Any, *inputs: Tensor) -> Tensor:
        found = terms(*inputs, **{name: getattr(self, name) for name in self._settings})
        return self._of_terms(found, inputs[0], inputs[-1])

    return type(terms.__name__, (costs.Cost,), {"__init__": __init__, "forward": forward, "__doc__": terms.__doc__})


@_of_formula
def _margin_ranking(x1: Tensor, x2: Tensor, target: Tensor, margin: float) -> Tensor:
    """max(0, margin − y(x1 − x2))."""
    return md.clip(margin - target * (x1 - x2), 0)


@_of_formula
def _hinge_embedding(x: Tensor, target: Tensor, margin: float) -> Tensor:
    """x where y is 1, and max(0, margin − x) where it is −1."""
    return md.where(target > 0, x, functional.relu(margin - x))


@_of_formula
def _cosine_embedding(x1: Tensor, x2: Tensor, target: Tensor, margin: float) -> Tensor:
    """1 − cos(x1, x2) where y is 1, and max(0, cos(x1, x2) − margin) where it is −1."""
    cosine = md.cosine_similarity(x1, x2, -1)
    return md.where(target > 0, 1 - cosine, functional.relu(cosine - margin))


@_of_formula
def _soft_margin(x: Tensor, target: Tensor) -> Tensor:
    """log(1 + exp(−yx))."""
    return md.softplus(-target * x)


@_of_formula
def _multilabel_soft_margin(x: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """The mean over the classes of the binary cross entropy of logits, times `weight`."""
    return ((md.softplus(x) - target * x) * (1 if weight is None else weight)).mean(-1)


_OF_CLASSES = {"weight": None, "size_average": None, "ignore_index": -100} | _REDUCING
_SEQUENCES, _PAIRS = "log_probs targets input_lengths target_lengths", "input1 input2 target"
_TRIPLET = {"margin": 1.0, "p": 2.0, "eps": 1e-6, "swap": False} | _REDUCING

_loss("CrossEntropyLoss", "cross_entropy", costs.CrossEntropy, **_OF_CLASSES, label_smoothing=0.0)
_loss("NLLLoss", "nll_loss", costs.NLL, **_OF_CLASSES)
_loss("MSELoss", "mse_loss", _broadcasting(costs.MSE), **_REDUCING)
_loss("L1Loss", "l1_loss", _broadcasting(costs.L1), **_REDUCING)
_loss("SmoothL1Loss", "smooth_l1_loss", _broadcasting(costs.SmoothL1), **_REDUCING, beta=1.0)
_loss("HuberLoss", "huber_loss", _broadcasting(costs.Huber), reduction="mean", delta=1.0)
_loss("KLDivLoss", "kl_div", costs.KLDivergence, **_REDUCING, log_target=False)
_loss("BCELoss", "binary_cross_entropy", costs.ProbabilityBCE, weight=None, **_REDUCING)
_loss("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", _WeightedBCE, weight=None, **_REDUCING, pos_weight=None)
_loss("CTCLoss", "ctc_loss", costs.CTC, _SEQUENCES, blank=0, reduction="mean", zero_infinity=False)
_loss("TripletMarginLoss", "triplet_margin_loss", costs.Triplet, "anchor positive negative", **_TRIPLET)
_loss("MarginRankingLoss", "margin_ranking_loss", _margin_ranking, _PAIRS, margin=0.0, **_REDUCING)
_loss("HingeEmbeddingLoss", "hinge_embedding_loss", _hinge_embedding, margin=1.0, **_REDUCING)
_loss("CosineEmbeddingLoss", "cosine_embedding_loss", _cosine_embedding, _PAIRS, margin=0.0, **_REDUCING)
_loss("SoftMarginLoss", "soft_margin_loss", _soft_margin, **_REDUCING)
_loss("MultiLabelSoftMarginLoss", "multilabel_soft_margin_loss", _multilabel_soft_margin, weight=None, **_REDUCING)
