"""Weights that a layer computes from other parameters before each call."""

from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from minidl.autograd.modes import autocast, modes, no_grad
from minidl.functional.unit_norm import normalize
from minidl.modules.module import Module
from minidl.tensors import Parameter, Tensor, creation
from minidl.tensors.distances import norm

Layer = TypeVar("Layer", bound=Module)


def _taken(owner: str, module: Module, name: str) -> Parameter:
    """Remove a parameter from its layer."""
    weight = getattr(module, name, None)
    if not isinstance(weight, Parameter):
        raise ValueError(f"{owner} needs a parameter, but {type(module).__name__}.{name} is not one, or not any more.")
    delattr(module, name)
    return weight


def _lengths(weight: Tensor, dim: int | None) -> Tensor:
    if dim in (None, -1):
        return norm(weight)
    return norm(weight, 2, tuple(axis for axis in range(weight.ndim) if dim not in (axis, axis - weight.ndim)), True)


class WeightNorm(NamedTuple):
    """The hook that sets the weight `name`, from the attributes with the dotted names `sources`."""

    name: str
    sources: tuple[str, ...]
    dim: int | None

    def __call__(self, module: Module, inputs: Any = ()) -> None:
        length, direction = attrgetter(*self.sources)(module)
        setattr(module, self.name, direction * (length / _lengths(direction, self.dim)))


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Have a layer train `weight_g` and `weight_v`, and use g v/‖v‖, with a norm for each index along `dim`."""
    weight = _taken("weight_norm", module, name).detach()
    setattr(module, f"{name}_g", Parameter(_lengths(weight, dim)))
    setattr(module, f"{name}_v", Parameter(weight))
    setattr(module, name, weight.clone())
    module.register_forward_pre_hook(WeightNorm(name, (f"{name}_g", f"{name}_v"), dim))
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`: the weight becomes a parameter again, with the value that it now has."""
    hooks = [one for one in module._call_hooks if isinstance(one.function, WeightNorm) and one.function.name == name]
    if not hooks:
        raise ValueError(f"{type(module).__name__}.{name} has no weight norm to remove.")
    hooks[0].function(module)
    module._call_hooks = tuple(one for one in module._call_hooks if one is not hooks[0])
    setattr(module, name, Parameter(getattr(module, name)))
    for source in {source.partition(".")[0] for source in hooks[0].function.sources}:  # type: ignore[attr-defined]
        delattr(module, source)
    return module


class SpectralNorm(NamedTuple):
    """The hook that sets the weight `name`, from the attributes with the dotted names `sources`."""

    name: str
    sources: tuple[str, ...]
    iterations: int
    eps: float
    dim: int
    left_first: bool = False

    @autocast(None)
    def __call__(self, module: Module, inputs: Any = ()) -> None:
        weight, left, right = attrgetter(*self.sources)(module)
        matrix = weight.permute(self.dim, *(axis for axis in range(weight.ndim) if axis != self.dim))
        matrix = matrix.reshape(len(left), -1)
        with no_grad():
            for _ in range(self.iterations if module.training and not modes.recomputing else 0):
                for vector in (left, right) if self.left_first else (right, left):
                    vector.copy_(normalize(matrix @ right if vector is left else left @ matrix, dim=0, eps=self.eps))
        # Copies, since a second call may move the vectors before the first one's gradient is taken.
        setattr(module, self.name, weight / (left.clone() @ matrix @ right.clone()))


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Have a layer train `weight_orig`, and use it divided by its largest singular value.

    Each call in training improves the singular vectors `weight_u` and `weight_v`. `dim` is the axis of the outputs.
    """
    weight = _taken("spectral_norm", module, name)
    dim = int(hasattr(module, "output_padding")) if dim is None else dim % weight.ndim
    setattr(module, f"{name}_orig", weight)
    setattr(module, name, weight.detach().clone())
    for part, size in (("u", weight.shape[dim]), ("v", weight.size // weight.shape[dim])):
        module.register_buffer(f"{name}_{part}", normalize(creation.randn(size, weight.dtype, weight.device), dim=0))
    sources = tuple(f"{name}_{part}" for part in ("orig", "u", "v"))
    module.register_forward_pre_hook(SpectralNorm(name, sources, n_power_iterations, eps, dim))
    return module
