"""PyTorch's losses: subclasses of minidl's costs, so that `Trainer` knows them, and a function for each."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import minidl as md
from minidl import costs, functional
from minidl.tensors import Tensor
from minidl.torch._functions import broadcast_tensors

LOSSES: dict[str, Any] = {}
LOSS_FUNCTIONS: dict[str, Callable[..., Tensor]] = {}
_REDUCING: dict[str, Any] = {"size_average": None, "reduce": None, "reduction": "mean"}


def _loss(name: str, function: str, base: Any, inputs: str = "input target", /, **defaults: Any) -> None:
    """Add a loss whose constructor takes `defaults` in their order, and whose function takes them after `inputs`."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    tensors = [inspect.Parameter(one, kind) for one in inputs.split()]
    settings = [inspect.Parameter(key, kind, default=value) for key, value in defaults.items()]
    of_class = inspect.Signature([inspect.Parameter("self", kind), *settings])
    of_function = inspect.Signature(tensors + settings)

    def __init__(*args: Any, **named: Any) -> None:
        given = defaults | of_class.bind(*args, **named).arguments
        average, reduce = given.pop("size_average", None), given.pop("reduce", None)
        if average is not None or reduce is not None:
            given["reduction"] = "none" if reduce is False else "sum" if average is False else "mean"
        base.__init__(**given)

    def call(*args: Any, **named: Any) -> Tensor:
        given = of_function.bind(*args, **named).arguments
        operands = [given.pop(one.name) for one in tensors]
        return LOSSES[name](**given)(*operands)

    vars(__init__)["__signature__"], vars(call)["__signature__"] = of_class, of_function
    call.__name__ = call.__qualname__ = function
    LOSSES[name] = type(name, (base,), {"__init__": __init__, "__module__": "minidl.torch.nn", "__doc__": base.__doc__})
    LOSS_FUNCTIONS[function] = call


def _broadcasting(base: Any) -> Any:
    """A cost that broadcasts as PyTorch's does, and warns as it does, since (N, 1) against (N,) is seldom meant."""

    def forward(self: Any, input: Tensor, target: Any) -> Tensor:
        if isinstance(target, Tensor) and input.shape != target.shape:
            shapes = f"a target of shape {target.shape} against a prediction of shape {input.shape}"
            warnings.warn(f"{type(self).__name__} broadcasts {shapes}. Give them one shape.", stacklevel=3)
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


class _Margin(costs.Cost):
    def __init__(self, margin: float, reduction: str) -> None:
        super().__init__(reduction)
        self.margin = margin


class _MarginRanking(_Margin):
    """max(0, margin − y(x1 − x2))."""

    def forward(self, x1: Tensor, x2: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return self._of_terms(md.clip(self.margin - target * (x1 - x2), 0), x1, target)


class _HingeEmbedding(_Margin):
    """x where y is 1, and max(0, margin − x) where it is −1."""

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return self._of_terms(md.where(target > 0, x, functional.relu(self.margin - x)), x, target)


class _CosineEmbedding(_Margin):
    """1 − cos(x1, x2) where y is 1, and max(0, cos(x1, x2) − margin) where it is −1."""

    def forward(self, x1: Tensor, x2: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        cosine = md.cosine_similarity(x1, x2, -1)
        return self._of_terms(md.where(target > 0, 1 - cosine, functional.relu(cosine - self.margin)), x1, target)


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
_loss("MarginRankingLoss", "margin_ranking_loss", _MarginRanking, _PAIRS, margin=0.0, **_REDUCING)
_loss("HingeEmbeddingLoss", "hinge_embedding_loss", _HingeEmbedding, margin=1.0, **_REDUCING)
_loss("CosineEmbeddingLoss", "cosine_embedding_loss", _CosineEmbedding, _PAIRS, margin=0.0, **_REDUCING)
