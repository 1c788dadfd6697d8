"""Layers that only hold the settings of a function, and are made from its signature and docstring."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from minidl import functional
from minidl.functional.spatial import Sizes
from minidl.modules.module import Module
from minidl.tensors import Tensor


def layer_of(name: str, function: Callable[..., Any], inputs: int = 1, module: str = __name__, doc: str = "") -> Any:
    """A class whose constructor takes what `function` does after its `inputs`. A `training` argument is the mode."""
    first, *others = inspect.signature(function).parameters.values()
    follows_mode = any(one.name == "training" for one in others)
    settings = [one for one in others[inputs - 1 :] if one.name != "training"]
    signature = inspect.Signature([first.replace(name="self"), *settings])

    def __init__(self: Module, *args: Any, **named: Any) -> None:
        Module.__init__(self)
        bound = signature.bind(self, *args, **named)
        bound.apply_defaults()
        for one in settings:
            setattr(self, one.name, bound.arguments[one.name])

    def forward(self: Module, *tensors: Tensor, **named: Any) -> Any:
        held = {one.name: getattr(self, one.name) for one in settings}
        return function(*tensors, **held | ({"training": self.training} if follows_mode else {}) | named)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {"__init__": __init__, "forward": forward, "__doc__": doc or function.__doc__, "__module__": module}
    return type(name, (Module,), members)


ReLU6 = layer_of("ReLU6", functional.relu6)
Hardtanh = layer_of("Hardtanh", functional.hardtanh)
Hardswish = layer_of("Hardswish", functional.hardswish)
Hardsigmoid = layer_of("Hardsigmoid", functional.hardsigmoid)
SELU = layer_of("SELU", functional.selu)
CELU = layer_of("CELU", functional.celu)
LogSigmoid = layer_of("LogSigmoid", functional.logsigmoid)
Softsign = layer_of("Softsign", functional.softsign)
GLU = layer_of("GLU", functional.glu)
Dropout1d = layer_of("Dropout1d", functional.dropout1d)
Dropout3d = layer_of("Dropout3d", functional.dropout3d)
LocalResponseNorm = layer_of("LocalResponseNorm", functional.local_response_norm)
PixelShuffle = layer_of("PixelShuffle", functional.pixel_shuffle)
PixelUnshuffle = layer_of("PixelUnshuffle", functional.pixel_unshuffle)
Unfold = layer_of("Unfold", functional.unfold)
Fold = layer_of("Fold", functional.fold)
MaxUnpool2d = layer_of("MaxUnpool2d", functional.max_unpool2d, inputs=2)
AdaptiveAvgPool1d = layer_of("AdaptiveAvgPool1d", functional.adaptive_avg_pool1d)
AdaptiveAvgPool3d = layer_of("AdaptiveAvgPool3d", functional.adaptive_avg_pool3d)
AdaptiveMaxPool1d = layer_of("AdaptiveMaxPool1d", functional.adaptive_max_pool1d)
AdaptiveMaxPool2d = layer_of("AdaptiveMaxPool2d", functional.adaptive_max_pool2d)
AdaptiveMaxPool3d = layer_of("AdaptiveMaxPool3d", functional.adaptive_max_pool3d)


def _padding(kind: str, mode: str, rank: int) -> Any:
    name = f"{kind}Pad{rank}d"

    def filled(x: Tensor, padding: Sizes, value: float) -> Tensor:
        return functional.pad(x, padding if isinstance(padding, Sequence) else [padding] * 2 * rank, mode, value)

    def padded(x: Tensor, padding: Sizes) -> Tensor:
        return filled(x, padding, 0)

    doc = f'`F.pad` in "{mode}" mode. `padding` is one number for both ends of {rank} axes, or a pair for each.'
    return layer_of(name, filled if kind == "Constant" else padded, doc=doc)


ZeroPad1d, ZeroPad2d, ZeroPad3d = (_padding("Zero", "constant", rank) for rank in (1, 2, 3))
ConstantPad1d, ConstantPad2d, ConstantPad3d = (_padding("Constant", "constant", rank) for rank in (1, 2, 3))
ReflectionPad1d, ReflectionPad2d, ReflectionPad3d = (_padding("Reflection", "reflect", rank) for rank in (1, 2, 3))
ReplicationPad1d, ReplicationPad2d, ReplicationPad3d = (
    _padding("Replication", "replicate", rank) for rank in (1, 2, 3)
)
CircularPad1d, CircularPad2d, CircularPad3d = (_padding("Circular", "circular", rank) for rank in (1, 2, 3))
