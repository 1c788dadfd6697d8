"""The operations of a restricted Boltzmann machine."""

from minidl.autograd.observing import composite
from minidl.backend.core import dtypes, random
from minidl.backend.core.compute import compute, widened
from minidl.backend.core.operators import sigmoid, softplus
from minidl.backend.core.scalar import Scalar
from minidl.functional.dense import linear
from minidl.functional.inputs import require_floating
from minidl.tensors import Tensor
from minidl.tensors.elementwise import apply


def _sample_sigmoid(logit: Scalar, *stream: Scalar) -> Scalar:
    return (random.uniform(stream) < sigmoid(logit)).astype(logit.dtype)


@composite
def sample_sigmoid(logits: Tensor) -> Tensor:
    """1 with probability sigmoid(logits), else 0, in one kernel. It has no gradient."""
    require_floating("sample_sigmoid", logits)
    return Tensor(compute(_sample_sigmoid, logits.data, *random.draw(logits.data.buffer.device, logits.shape)))


def _visible_energy(visible: Scalar, bias: Scalar) -> Scalar:
    return -visible.astype(dtypes.wide(bias.dtype)) * bias


def _hidden_energy(logit: Scalar) -> Scalar:
    return -softplus(widened(logit))


def free_energy(visible: Tensor, weight: Tensor, visible_bias: Tensor, hidden_bias: Tensor) -> Tensor:
    """-v·visible_bias - sum(softplus(weight @ v + hidden_bias)) for each vector v, in float32 or better."""
    logits, last = linear(visible, weight, hidden_bias), (visible.ndim - 1,)
    return (apply(_visible_energy, (visible, visible_bias), last) + apply(_hidden_energy, (logits,), last)).squeeze(-1)
