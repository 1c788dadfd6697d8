"""`torch.nn`: minidl's layers, with subclasses for the few whose arguments or behaviour differ."""

import contextlib
import enum
import inspect
from typing import Any

import minidl as md
from minidl import modules
from minidl.autograd.modes import modes
from minidl.autograd.observing import bind
from minidl.modules import convolution, normalization
from minidl.modules.stateless import layer_of
from minidl.tensors import Tensor
from minidl.tensors.tensor import is_tracked
from minidl.torch._spelling import adapted, adapted_class, alias, exported, publish, refused
from minidl.torch.nn import _module, functional, init, utils
from minidl.torch.nn._losses import LOSS_BASES, LOSSES

__all__ = ["functional", "init", "utils"]

_module.install()


def _writing(kind: Any) -> Any:
    """An activation whose `inplace` also writes the result into the input."""
    forward = functional.in_place(kind.forward, kind.__name__, layer=True)

    def __init__(self: Any, *args: Any, **named: Any) -> None:
        args = tuple(int(one) if type(one) is bool else one for one in args)  # Programs do write `ELU(True)`.
        kind.__init__(self, *args, **named)
        self.inplace = bool(bind(kind.__init__, (self, *args), named).arguments["inplace"])

    __init__.__wrapped__ = kind.__init__  # type: ignore[attr-defined]
    return type(kind.__name__, (kind,), {"__init__": __init__, "forward": forward, "__module__": __name__})


class Softmax(modules.Softmax):
    """With no `dim`, it takes the axis that PyTorch does."""

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)  # type: ignore[attr-defined]


class LogSoftmax(modules.LogSoftmax):
    """With no `dim`, it takes the axis that PyTorch does."""

    def forward(self, x: Tensor) -> Tensor:
        return x.log_softmax(self.dim)  # type: ignore[attr-defined]


class Softmax2d(modules.Softmax):
    """The softmax over the channels of an image."""

    def __init__(self) -> None:
        super().__init__(-3)


class Bilinear(modules.Module):
    """x1ᵀ · weight[i] · x2 + bias[i] for each output i."""

    def __init__(
        self, in1_features: int, in2_features: int, out_features: int, bias: bool = True, **place: Any
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = modules.Parameter(adapted(md.zeros)((out_features, in1_features, in2_features), **place))
        self.bias = modules.Parameter(md.zeros_like(self.weight[:, 0, 0])) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly within ±1/√in1_features."""
        for one in self.parameters():
            md.modules.init.uniform_(one, -(self.in1_features**-0.5), self.in1_features**-0.5)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return functional.bilinear(x1, x2, self.weight, self.bias)


class TransformerEncoder(modules.TransformerEncoder):
    """In inference, PyTorch skips padding where it can and leaves zeros there, so this does too."""

    def __init__(
        self,
        encoder_layer: Any,
        num_layers: int,
        norm: Any = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.use_nested_tensor = enable_nested_tensor and _skips_padding(encoder_layer)

    def _encoded(self, x: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
        inference = not (self.layers[0].training or is_tracked(x) or modes.autocast is not None)
        if padding is None or mask is not None or x.ndim != 3 or not (inference and self.use_nested_tensor):
            return x
        padded = padding != 0
        return md.masked_fill(x, (padded & (padded[:, :-1] <= padded[:, 1:]).all()).unsqueeze(-1), 0)


class Transformer(modules.Transformer):
    """Its encoder treats padding as PyTorch's does."""

    _encoder_kind = TransformerEncoder


def _skips_padding(layer: Any) -> bool:
    if not isinstance(layer, md.modules.TransformerEncoderLayer) or layer.norm_first or layer.linear1.bias is None:
        return False
    name = getattr(layer.activation, "__name__", type(layer.activation).__name__).lower()
    return layer.self_attn.batch_first and layer.self_attn.num_heads % 2 == 0 and name in ("relu", "gelu")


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
_LAYERS |= {one.__name__: one for one in (TransformerEncoder, Transformer)}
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
_LAYERS |= (_SYNC := refused(__name__, "SyncBatchNorm"))
_SYNC["SyncBatchNorm"].convert_sync_batchnorm = _SYNC["SyncBatchNorm"]  # Which raises alike.

publish(__name__, **_LAYERS)
publish(f"{__name__}.parameter", Parameter=modules.Parameter)
publish(
    f"{__name__}.attention",  # minidl chooses the kernel itself.
    SDPBackend=enum.Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION"),
    sdpa_kernel=lambda backends, set_priority=False: contextlib.nullcontext(),
)
publish(f"{__name__}.parallel", DataParallel=DataParallel, **refused(__name__, "DistributedDataParallel"))
alias(f"{__name__}.parallel", "data_parallel distributed")
publish(f"{__name__}.common_types", **{f"_size_{rank}_t": int | tuple[int, ...] for rank in (1, 2, 3, "any")})
publish(
    f"{__name__}.modules",
    **_LAYERS,
    **LOSS_BASES,
    _BatchNorm=normalization._BatchNorm,
    _InstanceNorm=normalization._InstanceNorm,
    _ConvNd=convolution._Filters,
)
publish(f"{__name__}.modules.utils", _ntuple=_repeated, _single=_repeated(1), _pair=_repeated(2), _triple=_repeated(3))
alias(f"{__name__}.modules", "activation batchnorm container conv distance dropout flatten instancenorm linear loss")
alias(f"{__name__}.modules", "module normalization padding pixelshuffle pooling rnn sparse transformer upsampling")
