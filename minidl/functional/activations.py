"""Elementwise activations. All but `prelu` also take symbols, so a formula can call them.

`inplace` is accepted so that PyTorch code runs, and has no effect: always use the result.
"""

import math
from typing import Any

from minidl.autograd.observing import composite
from minidl.backend.core import operators
from minidl.backend.core.operators import dispatch, erf, expm1, sigmoid, tanh, where
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors import Tensor
from minidl.tensors.elementwise import apply


def relu(x: Any, inplace: bool = False) -> Any:
    """max(x, 0), with slope 0 at 0. NaN stays NaN."""
    return operators.relu(x)


def _leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    return where(x > 0, x, slope * x)


def leaky_relu(x: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    """x where x > 0, else negative_slope * x."""
    return dispatch(_leaky_relu, (x, negative_slope))


def _prelu(x: Scalar, slope: Scalar) -> Scalar:
    return _leaky_relu(x, slope).astype(x.dtype)


@composite
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """x where x > 0, else weight * x, with one weight in all or one for each channel (axis 1)."""
    require_floating("PReLU", x)
    require_floating("PReLU", weight)
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.shape not in ((), (1,), (channels,)):
        raise ValueError(
            f"PReLU has slopes of shape {weight.shape} but the input {x.shape} has {channels} channels. "
            f"Use num_parameters=1 or {channels}."
        )
    shape = (weight.size, *[1] * (x.ndim - 2)) if x.ndim else ()
    return apply(_prelu, (x, weight if weight.shape == shape else weight.reshape(shape)))


def _elu(x: Scalar, alpha: Scalar) -> Scalar:
    return where(x > 0, x, alpha * expm1(x))


def elu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """x where x > 0, else alpha * (exp(x) - 1)."""
    return dispatch(_elu, (x, alpha))


def _gelu(x: Scalar) -> Scalar:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: Scalar) -> Scalar:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def check_approximation(approximate: str) -> None:
    """Raise unless GELU has this form."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'GELU needs approximate="none" or "tanh" but got {approximate!r}.')


def gelu(x: Any, approximate: str = "none") -> Any:
    """x * Φ(x), with Φ the normal distribution function; or with "tanh", x/2 * (1 + tanh(√(2/π) (x + 0.044715 x³)))."""
    check_approximation(approximate)
    return dispatch(_gelu if approximate == "none" else _gelu_tanh, (x,))


def _silu(x: Scalar) -> Scalar:
    return x * sigmoid(x)


def silu(x: Any, inplace: bool = False) -> Any:
    """x * sigmoid(x)."""
    return dispatch(_silu, (x,))


def _mish(x: Scalar) -> Scalar:
    return x * tanh(operators.softplus(x))


def mish(x: Any, inplace: bool = False) -> Any:
    """x * tanh(softplus(x))."""
    return dispatch(_mish, (x,))


def _softplus(x: Scalar, beta: Scalar, inverse: Scalar, threshold: Scalar) -> Scalar:
    return where(beta * x > threshold, x, operators.softplus(beta * x) * inverse)


def check_beta(beta: float) -> None:
    """Raise unless softplus can divide by `beta`."""
    if isinstance(beta, int | float) and not 0 < abs(beta) < math.inf:
        raise ValueError(f"Softplus needs a finite beta other than 0 but got {beta}.")


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """log(1 + exp(beta * x)) / beta; just x where beta * x > threshold."""
    check_beta(beta)
    return dispatch(_softplus, (x, beta, 1 / beta, threshold))
