"""The three of `torch.distributions` that policies and variational autoencoders use."""

import math
from typing import Any

import minidl as md
from minidl import functional
from minidl.tensors import Tensor
from minidl.torch._functions import broadcast_tensors
from minidl.torch._spelling import alias, publish
from minidl.torch._types import finfo


def _one_of(name: str, probs: Any, logits: Any) -> None:
    if (probs is None) == (logits is None):
        raise ValueError(f"{name} needs either probs or logits.")


def _clipped(probs: Tensor) -> Tensor:
    """Probabilities whose logarithms, and those of their complements, are finite."""
    eps = finfo(probs.dtype).eps
    return md.clip(probs, eps, 1 - eps)


class Normal:
    """Independent normal values."""

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        like = next((one for one in (loc, scale) if isinstance(one, Tensor)), None)
        place = ("float32", None) if like is None else (like.dtype, like.device)
        given = (one if isinstance(one, Tensor) else md.full((), one, *place) for one in (loc, scale))
        self.mean, self.stddev = self.loc, self.scale = broadcast_tensors(*given)

    @property
    def variance(self) -> Tensor:
        """The square of `scale`."""
        return self.scale**2

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Values through which gradients reach `loc` and `scale`."""
        return self.loc + self.scale * md.randn((*sample_shape, *self.loc.shape), self.loc.dtype, self.loc.device)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Values with no gradient."""
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density."""
        return -(((value - self.loc) / self.scale) ** 2 + math.log(2 * math.pi)) / 2 - md.log(self.scale)

    def entropy(self) -> Tensor:
        """In nats, for each element."""
        return md.log(self.scale) + math.log(2 * math.pi * math.e) / 2


class Categorical:
    """One of the classes along the last axis."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        _one_of("Categorical", probs, logits)
        self.probs = functional.softmax(logits, -1) if probs is None else probs / probs.sum(-1, True)
        self.logits = functional.log_softmax(logits, -1) if probs is None else md.log(_clipped(self.probs))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """int64 classes."""
        drawn = md.multinomial(self.probs.reshape(-1, self.probs.shape[-1]), math.prod(sample_shape), True)
        return drawn.T.reshape(*sample_shape, *self.probs.shape[:-1])

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of each class's probability."""
        classes, logits = broadcast_tensors(value.astype("int64").unsqueeze(-1), self.logits)
        return md.take_along_axis(logits, classes[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        """In nats, for each row."""
        return -(self.probs * md.where(self.probs > 0, self.logits, 0)).sum(-1)


class Bernoulli:
    """Independent values of 0 or 1."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        _one_of("Bernoulli", probs, logits)
        probs = md.tensor(probs) if isinstance(probs, float) else probs
        self.probs = md.sigmoid(logits) if probs is None else probs
        self.logits = logits if probs is None else md.log(_clipped(probs)) - md.log1p(-_clipped(probs))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Floating zeros and ones."""
        return md.bernoulli(md.broadcast_to(self.probs.detach(), (*sample_shape, *self.probs.shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of each value's probability."""
        return value * self.logits - md.softplus(self.logits)

    def entropy(self) -> Tensor:
        """In nats, for each element."""
        return -self.log_prob(self.probs)


def kl_divergence(p: Any, q: Any) -> Tensor:
    """KL(p ‖ q) in nats, for two distributions of one kind."""
    if isinstance(p, Normal) and isinstance(q, Normal):
        ratio = (p.scale / q.scale) ** 2
        return (ratio + ((p.loc - q.loc) / q.scale) ** 2 - 1 - md.log(ratio)) / 2
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        return (p.probs * md.where(p.probs > 0, p.logits - q.logits, 0)).sum(-1)
    if isinstance(p, Bernoulli) and isinstance(q, Bernoulli):
        return p.log_prob(p.probs) - q.log_prob(p.probs)
    raise NotImplementedError(f"kl_divergence needs two of one kind but got {type(p).__name__}, {type(q).__name__}.")


publish(__name__, Normal=Normal, Categorical=Categorical, Bernoulli=Bernoulli, kl_divergence=kl_divergence)
alias(__name__, "normal categorical bernoulli kl")
