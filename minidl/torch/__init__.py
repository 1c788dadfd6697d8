"""PyTorch's spelling of minidl: `import minidl.torch as torch`. It never imports PyTorch.

Its tensors and modules are minidl's own. This folder holds names, argument orders, defaults and result tuples.
"""

import math
from typing import Any

import numpy as np

import minidl as md
from minidl.backend.core import dtypes, layout
from minidl.torch import (
    _autograd,
    _combining,
    _creation,
    _files,
    _functions,
    _methods,
    _runtime,
    _statistics,  # noqa: F401 (It adds to the functions.)
    _types,
    distributions,
    nn,
    optim,
    utils,
)
from minidl.torch._spelling import adapted, publish

__version__ = "2.13.0"  # The release whose behaviour it follows. Programs compare it to choose their calls.
__all__ = ["distributions", "nn", "optim", "utils"]

_methods.install()

_FUNCTIONS: dict[str, Any] = _functions.FUNCTIONS | _combining.NOT_METHODS | _creation.CREATORS
_FUNCTIONS |= {name: _methods.RELEASED[name] for name in _methods.SHARED}
_FUNCTIONS |= {f"{name}_": getattr(md.Tensor, f"{name}_") for name in ("clamp", "exp", "sigmoid", "sqrt", "tanh")}
_OF_LAYERS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d layer_norm max_pool2d selu relu_"

publish(
    __name__,
    **{name: adapted(function) for name, function in _FUNCTIONS.items()},
    **{name: getattr(nn.functional, name) for name in _OF_LAYERS.split()},
    **dtypes.ALL
    | {name: dtypes.ALL[_types.CONVERSIONS[name]] for name in ["half", "float", "double", "short", "int", "long"]},
    **_creation.tensor_types(None),
    **_autograd.MODES,
    **_runtime.SETTINGS,
    **{name: getattr(math, name) for name in ("e", "inf", "nan", "pi")},
    **{name: getattr(_types, name) for name in ("Generator", "Size", "device", "finfo")},
    **{name: name for name in ("channels_last", "channels_last_3d", "contiguous_format", "preserve_format", "strided")},
    Tensor=md.Tensor,
    dtype=np.dtype,
    iinfo=np.iinfo,
    newaxis=None,
    promote_types=dtypes.promote,
    broadcast_shapes=layout.broadcast_shapes,
    save=_files.save,
    load=_files.load,
)
publish(f"{__name__}.linalg", **{name: adapted(one) for name, one in _combining.LINALG.items()})
publish(
    f"{__name__}.special",
    expit=adapted(md.sigmoid),
    **{
        name: adapted(_FUNCTIONS[name])
        for name in ["erf", "erfinv", "expm1", "log1p", "logit", "logsumexp", "softmax", "xlogy"]
    },
)
