"""`torch.utils`: data loading and gradient checkpointing."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import minidl as md
from minidl.torch._runtime import download
from minidl.torch._spelling import publish, refused
from minidl.torch.utils import data

__all__ = ["data"]


def _checkpoint(function: Callable[..., Any], *args: Any, **named: Any) -> Any:
    for hint in ("use_reentrant", "preserve_rng_state", "determinism_check", "debug"):
        named.pop(hint, None)
    return md.checkpoint(function, *args, **named)


def _in_turn(functions: list[Callable[[Any], Any]], x: Any) -> Any:
    return functools.reduce(lambda value, function: function(value), functions, x)


def _checkpoint_sequential(functions: Iterable[Callable[[Any], Any]], segments: int, input: Any, **hints: Any) -> Any:
    layers = list(functions)
    size = len(layers) // segments
    for number in range(segments - 1):
        input = _checkpoint(functools.partial(_in_turn, layers[number * size :][:size]), input, **hints)
    return _in_turn(layers[(segments - 1) * size :], input)


publish(f"{__name__}.checkpoint", checkpoint=_checkpoint, checkpoint_sequential=_checkpoint_sequential)
publish(f"{__name__}.model_zoo", load_url=download)
publish(f"{__name__}.tensorboard", **refused(__name__, "SummaryWriter"))
publish(__name__)
