"""`torch.nn.utils`: clipping, reparametrised weights and packed sequences."""

from collections.abc import Iterable
from typing import Any

import minidl as md
from minidl import modules
from minidl.tensors import Tensor
from minidl.torch._indexing import standing_in
from minidl.torch._spelling import adapted, alias, publish


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm that they had."""
    norm = md.optim.clip_grad_norm(parameters, max_norm, float(norm_type))
    if error_if_nonfinite and not md.isfinite(norm):
        raise RuntimeError(f"The gradients' norm is {norm.item()}. Find the cause with md.detect_anomaly().")
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of the gradients to ±`clip_value`."""
    for one in [parameters] if isinstance(parameters, Tensor) else parameters:
        if one.grad is not None:
            one.grad = md.clip(one.grad, -clip_value, clip_value)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the elements, end to end."""
    return md.concatenate(parameters, None)


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy what `parameters_to_vector` gave back into the parameters."""
    for one in parameters:
        one.detach().copy_(vec.detach()[: one.size].reshape(one.shape))
        vec = vec[one.size :]


def spectral_norm(module: Any, name: str = "weight", *args: Any, **named: Any) -> Any:
    """minidl's. Until the first call, a write to the weight reaches the parameter, so that it can be initialised."""
    original = getattr(module, name, None)
    modules.spectral_norm(module, name, *args, **named)
    standing_in(getattr(module, name), lambda weight: original.detach().copy_(weight))  # type: ignore[union-attr]
    return module


def _nested(module: Any, *places: str, **settings: Any) -> Any:
    """Move the tensors of the norm that was last added to the keys that PyTorch's `parametrizations` gives them."""
    *earlier, hook = module._call_hooks
    sources = tuple(f"parametrizations.{hook.function.name}.{place}" for place in places)
    for old, new in zip(hook.function.sources, sources):
        *path, name = new.split(".")
        owner, tensor = module, getattr(module, old)
        for step in path:
            owner.add_module(step, getattr(owner, step, None) or modules.Module())
            owner = getattr(owner, step)
        (owner.register_parameter if isinstance(tensor, modules.Parameter) else owner.register_buffer)(name, tensor)
        delattr(module, old)
    module._call_hooks = (*earlier, hook._replace(function=hook.function._replace(sources=sources, **settings)))
    return module


def _weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    return _nested(modules.weight_norm(module, name, dim), "original0", "original1")


def _spectral_norm(module: Any, *args: Any, **named: Any) -> Any:
    module = _nested(modules.spectral_norm(module, *args, **named), "original", "0._u", "0._v", left_first=True)
    with md.no_grad():  # This form starts from vectors that have settled.
        module._call_hooks[-1].function._replace(iterations=15)(module)
    return module


_NORMS = {name: getattr(modules, name) for name in ("weight_norm", "remove_weight_norm")}
_PACKING = ("pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence")
_FUNCTIONS = (clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters)

publish(
    __name__,
    **_NORMS,
    spectral_norm=spectral_norm,
    **{one.__name__: adapted(one) for one in _FUNCTIONS},
    clip_grad_norm=clip_grad_norm_,
)
alias(__name__, "clip_grad weight_norm spectral_norm")
publish(f"{__name__}.parametrizations", weight_norm=_weight_norm, spectral_norm=_spectral_norm)
publish(
    f"{__name__}.parametrize",
    remove_parametrizations=lambda module, tensor_name: modules.remove_weight_norm(module, tensor_name),
)
publish(f"{__name__}.rnn", **{name: getattr(modules, name) for name in (*_PACKING, "PackedSequence")})
