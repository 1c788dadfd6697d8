"""Elementwise activations. All but `prelu` and `glu` also take symbols, so a formula can call them.

`inplace` is accepted so that PyTorch code runs, and has no effect: always use the result.
"""

import math
from typing import Any

from minidl.autograd.observing import composite
from minidl.backend.core import layout, operators
from minidl.backend.core.operators import dispatch, expm1, normal_cdf, sigmoid, tanh, where
from minidl.backend.core.scalar import Scalar
from minidl.functional.inputs import require_floating
from minidl.tensors import Tensor
from minidl.tensors.elementwise import apply
from minidl.tensors.joining import split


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
    return x * normal_cdf(x)


def _gelu_tanh(x: Scalar) -> Scalar:
    rate = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which is quicker.
    return x * sigmoid(x * (rate + 0.044715 * rate * (x * x)))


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


def _hardtanh(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return where(x <= low, low, where(x >= high, high, x)).astype(x.dtype)


def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    """x limited to [min_val, max_val], with slope 0 on the bounds."""
    return dispatch(_hardtanh, (x, min_val, max_val))


def _relu6(x: Any) -> Any:
    return where(x <= 0, 0, where(x >= 6, 6, x))


def relu6(x: Any, inplace: bool = False) -> Any:
    """min(max(x, 0), 6)."""
    return dispatch(_relu6, (x,))


def _hardsigmoid(x: Scalar) -> Scalar:
    return _relu6(x + 3) / 6


def hardsigmoid(x: Any, inplace: bool = False) -> Any:
    """relu6(x + 3) / 6."""
    return dispatch(_hardsigmoid, (x,))


def _hardswish(x: Scalar) -> Scalar:
    return x * _hardsigmoid(x)


def hardswish(x: Any, inplace: bool = False) -> Any:
    """x * relu6(x + 3) / 6."""
    return dispatch(_hardswish, (x,))


def _selu(x: Scalar) -> Scalar:
    return 1.0507009873554805 * where(x > 0, x, 1.6732632423543772 * expm1(x))


def selu(x: Any, inplace: bool = False) -> Any:
    """1.0507 * elu(x, 1.6733), which keeps a mean of 0 and a variance of 1."""
    return dispatch(_selu, (x,))


def _celu(x: Scalar, alpha: Scalar) -> Scalar:
    return where(x > 0, x, alpha * expm1(x / alpha))


def celu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    """x where x > 0, else alpha * (exp(x / alpha) - 1)."""
    return dispatch(_celu, (x, alpha))


def _logsigmoid(x: Scalar) -> Scalar:
    return -operators.softplus(-x)


def logsigmoid(x: Any) -> Any:
    """log(sigmoid(x)), without overflow."""
    return dispatch(_logsigmoid, (x,))


def _softsign(x: Scalar) -> Scalar:
    return x / (1 + abs(x))


def softsign(x: Any) -> Any:
    """x / (1 + |x|)."""
    return dispatch(_softsign, (x,))


def _glu(value: Scalar, gate: Scalar) -> Scalar:
    return value * sigmoid(gate)


def glu(x: Tensor, dim: int = -1) -> Tensor:
    """The first half of `x` along the axis `dim`, times the sigmoid of the second."""
    require_floating("glu", x)
    if x.shape[layout.as_axis(dim, x.ndim)] % 2:
        raise ValueError(f"glu needs an even size along axis {dim} but got the shape {x.shape}.")
    return apply(_glu, split(x, 2, dim))
