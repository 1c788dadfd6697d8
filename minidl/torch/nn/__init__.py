"""`torch.nn`: minidl's layers, with subclasses for the few whose arguments or behaviour differ."""

import contextlib
import enum
import inspect
from typing import Any

from minidl import modules
from minidl.autograd.observing import bind
from minidl.modules import convolution, normalization
from minidl.modules.stateless import layer_of
from minidl.tensors import Tensor
from minidl.tensors.elementwise import broadcast_to
from minidl.torch._functions import implicit_axis
from minidl.torch._spelling import adapted_class, exported, publish
from minidl.torch.nn import _module, functional, init, utils
from minidl.torch.nn._losses import LOSSES

__all__ = ["functional", "init", "utils"]

_module.install()


def _writing(kind: Any) -> Any:
    """An activation whose `inplace` also writes the result into the input."""
    forward = functional.in_place(kind.forward, kind.__name__, layer=True)

    def __init__(self: Any, *args: Any, **named: Any) -> None:
        kind.__init__(self, *args, **named)
        self.inplace = bool(bind(kind.__init__, (self, *args), named).arguments["inplace"])

    __init__.__wrapped__ = kind.__init__  # type: ignore[attr-defined]
    return type(kind.__name__, (kind,), {"__init__": __init__, "forward": forward, "__module__": __name__})


class Softmax(modules.Softmax):
    """With no `dim`, it takes the axis that PyTorch does."""

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(implicit_axis(x, self.dim))  # type: ignore[attr-defined]


class LogSoftmax(modules.LogSoftmax):
    """With no `dim`, it takes the axis that PyTorch does."""

    def forward(self, x: Tensor) -> Tensor:
        return x.log_softmax(implicit_axis(x, self.dim))  # type: ignore[attr-defined]


class Softmax2d(modules.Softmax):
    """The softmax over the channels of an image."""

    def __init__(self) -> None:
        super().__init__(-3)


class Bilinear(modules.Linear):
    """x1ᵀ · weight[i] · x2 + bias[i] for each output i."""

    def __init__(
        self, in1_features: int, in2_features: int, out_features: int, bias: bool = True, **place: Any
    ) -> None:
        super().__init__(in1_features, out_features, bias, **place)
        self.in1_features, self.in2_features = in1_features, in2_features
        self.weight = modules.Parameter(broadcast_to(self.weight.unsqueeze(2), (*self.weight.shape, in2_features)))
        self.reset_parameters()

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:  # type: ignore[override]
        return functional.bilinear(x1, x2, self.weight, self.bias)


class DataParallel(modules.Module):
    """Holds a `module` and calls it, on one device. For several GPUs, use `minidl.distributed`."""

    def __init__(self, module: modules.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **named: Any) -> Any:
        return self.module(*args, **named)


def _repeated(count: int) -> Any:
    return lambda value: tuple(value) if hasattr(value, "__iter__") else (value,) * count


_OWN = ("RBM", "Clip", "CosineLinear", "Penalty")
_LAYERS = {name: one for name, one in exported(modules).items() if isinstance(one, type) and name not in _OWN}
_LAYERS |= {name: _writing(one) for name, one in _LAYERS.items() if "inplace" in inspect.signature(one).parameters}
_LAYERS |= {name: adapted_class(_LAYERS[name], __name__) for name in ("Embedding", "EmbeddingBag")}
_LAYERS |= {one.__name__: one for one in (Softmax, LogSoftmax, Softmax2d, Bilinear, DataParallel)} | LOSSES
_LAYERS |= {
    name: layer_of(name, getattr(functional, function), inputs, __name__)
    for name, function, inputs in [
        ("UpsamplingNearest2d", "upsample_nearest", 1),
        ("UpsamplingBilinear2d", "upsample_bilinear", 1),
        ("Threshold", "threshold", 1),
        ("Dropout2d", "dropout2d", 1),
        ("CosineSimilarity", "cosine_similarity", 2),
        ("PairwiseDistance", "pairwise_distance", 2),
    ]
}

publish(__name__, **_LAYERS)
publish(f"{__name__}.parameter", Parameter=modules.Parameter)
publish(
    f"{__name__}.attention",  # minidl chooses the kernel itself.
    SDPBackend=enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION"),
    sdpa_kernel=lambda backends, set_priority=False: contextlib.nullcontext(),
)
publish(f"{__name__}.parallel", DataParallel=DataParallel)
publish(f"{__name__}.common_types", **{f"_size_{rank}_t": int | tuple[int, ...] for rank in (1, 2, 3, "any")})
publish(f"{__name__}.modules", **_LAYERS)
publish(f"{__name__}.modules.utils", _ntuple=_repeated, _single=_repeated(1), _pair=_repeated(2), _triple=_repeated(3))
# Programs import layers, and their base classes, from the files in which PyTorch happens to define them.
_BASES = {"_BatchNorm": normalization._BatchNorm, "_InstanceNorm": normalization._InstanceNorm}
_BASES |= {"_ConvNd": convolution._Filters}  # type: ignore[dict-item]
_FILES = "activation batchnorm container conv dropout instancenorm linear loss module normalization rnn transformer"
for _file in _FILES.split():
    publish(f"{__name__}.modules.{_file}", **_LAYERS, **_BASES)
