"""Initial values for weights. Each function overwrites a tensor, untaped, from `md.seed`'s stream, and returns it."""

import math
from typing import Any

import numpy as np

from minidl.backend.core import random
from minidl.backend.core.array import Array
from minidl.backend.core.compute import compute, position
from minidl.backend.core.dtypes import DType, is_float, wide
from minidl.backend.core.operators import Formula, equal
from minidl.backend.core.scalar import Scalar
from minidl.tensors import Tensor, creation

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _uniform(dtype: DType, low: Scalar, width: Scalar, *stream: Scalar) -> Scalar:
    return low + width * random.uniform(stream, dtype)


def _normal(dtype: DType, mean: Scalar, deviation: Scalar, *stream: Scalar) -> Scalar:
    return mean + deviation * random.normal(stream, dtype)


def _array_of(tensor: Any) -> Any:
    """The array behind a tensor, or `tensor.data` as it is."""
    if not isinstance(tensor, Tensor | Array):
        found = "None, as the bias of a layer that has none is" if tensor is None else type(tensor).__name__
        raise TypeError(f"nn.init needs a tensor, such as layer.weight, but got {found}.")
    return tensor.data if isinstance(tensor, Tensor) else tensor


def _draw_into(tensor: Tensor, formula: Formula, shift: float, scale: float) -> Tensor:
    array = _array_of(tensor)
    if not is_float(tensor.dtype):
        raise TypeError(f"Random initial values need a floating tensor but got {tensor.dtype}. Use md.randint.")
    stream = random.draw(array.buffer.device, array.shape)
    compute(formula, wide(array.dtype), float(shift), float(scale), *stream, out=[array])
    return tensor


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    _array_of(tensor).fill(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with 1."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Make a matrix 1 on its diagonal and 0 elsewhere."""
    if _array_of(tensor).ndim != 2:
        raise ValueError(f"eye_ needs a matrix but got the shape {tensor.shape}.")
    compute(equal, position(tensor.shape, 0), position(tensor.shape, 1), out=[_array_of(tensor)])
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Draw uniformly between `a` and `b`."""
    if not a <= b:
        raise ValueError(f"uniform_ needs a <= b but got {a} and {b}.")
    return _draw_into(tensor, _uniform, a, b - a)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draw from a normal distribution."""
    if not std >= 0:
        raise ValueError(f"normal_ needs std >= 0 but got {std}.")
    return _draw_into(tensor, _normal, mean, std)


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """Draw from the part of a normal distribution between the values `a` and `b`."""
    from scipy.special import ndtr, ndtri

    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_ needs std > 0 and a < b but got std={std}, a={a} and b={b}.")
    # The distribution function is precise only in its lower tail, so an upper one is drawn mirrored.
    scale = -std if a > mean else std
    low, high = ndtr((a - mean) / scale), ndtr((b - mean) / scale)
    array = _array_of(tensor)
    fractions = creation.rand(array.shape, "float64", array.buffer.device.name).numpy() + 2.0**-54
    array.set(np.clip(mean + scale * ndtri(low + (high - low) * fractions), a, b))
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draw `gain` times a matrix with orthonormal rows, or columns if they are fewer. Later axes count as one."""
    _fans(tensor)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    device = _array_of(tensor).buffer.device.name
    basis, triangle = np.linalg.qr(creation.randn((max(rows, columns), min(rows, columns)), "float64", device).numpy())
    basis = basis * np.copysign(gain, gain * np.diag(triangle))  # QR's own choice of signs is not uniform.
    _array_of(tensor).set((basis.T if rows < columns else basis).reshape(tensor.shape))
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through an activation. `param` is the slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"No gain is known for {nonlinearity!r}. Use one of leaky_relu, {', '.join(_GAINS)}.")
    return _GAINS[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    if _array_of(tensor).ndim < 2:
        raise ValueError(f"This initialisation needs a weight of 2 or more axes but got the shape {tensor.shape}.")
    window = math.prod(tensor.shape[2:])
    return {"fan_in": max(tensor.shape[1] * window, 1), "fan_out": max(tensor.shape[0] * window, 1)}


def _xavier(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _kaiming(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'Kaiming initialisation needs the mode "fan_in" or "fan_out" but got {mode!r}.')
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(tensor)[mode])


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draw uniformly, with the deviation gain * sqrt(2 / (fan_in + fan_out))."""
    bound = math.sqrt(3) * _xavier(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draw normally, with the deviation gain * sqrt(2 / (fan_in + fan_out))."""
    return normal_(tensor, 0.0, _xavier(tensor, gain))


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Draw uniformly, with the deviation gain / sqrt(fan). `a` is the slope of the leaky ReLU."""
    bound = math.sqrt(3) * _kaiming(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Draw normally, with the deviation gain / sqrt(fan). `a` is the slope of the leaky ReLU."""
    return normal_(tensor, 0.0, _kaiming(tensor, a, mode, nonlinearity))
