"""The layers' operations as functions. By custom: `from minidl import functional as F`."""

from minidl.backend.core.operators import clip, sigmoid, tanh
from minidl.functional.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    silu,
    softplus,
    softsign,
)
from minidl.functional.adaptive import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from minidl.functional.attention import scaled_dot_product_attention
from minidl.functional.bags import embedding_bag
from minidl.functional.boltzmann import sample_sigmoid
from minidl.functional.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from minidl.functional.dense import cosine_linear, linear
from minidl.functional.lookup import embedding, one_hot
from minidl.functional.normalization import batch_norm, group_norm, instance_norm, layer_norm
from minidl.functional.padding import pad
from minidl.functional.patches import fold, max_unpool2d, pixel_shuffle, pixel_unshuffle, unfold
from minidl.functional.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from minidl.functional.regularizers import dropout, dropout1d, dropout2d, dropout3d, penalty
from minidl.functional.resampling import interpolate
from minidl.functional.rescaling import local_response_norm, rms_norm
from minidl.functional.softmaxes import gumbel_softmax, log_softmax, softmax
from minidl.functional.unit_norm import normalize
from minidl.functional.warping import affine_grid, grid_sample

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "celu",
    "clip",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_linear",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "embedding_bag",
    "fold",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "gumbel_softmax",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool2d",
    "mish",
    "normalize",
    "one_hot",
    "pad",
    "penalty",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "sample_sigmoid",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "tanh",
    "unfold",
]
