"""The layers' operations as functions. By custom: `from minidl import functional as F`."""

from minidl.backend.core.operators import clip, sigmoid, tanh
from minidl.functional.activations import elu, gelu, leaky_relu, mish, prelu, relu, silu, softplus
from minidl.functional.attention import scaled_dot_product_attention
from minidl.functional.boltzmann import sample_sigmoid
from minidl.functional.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from minidl.functional.dense import cosine_linear, linear
from minidl.functional.lookup import embedding, one_hot
from minidl.functional.normalization import batch_norm, group_norm, instance_norm, layer_norm
from minidl.functional.padding import pad
from minidl.functional.pooling import (
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from minidl.functional.regularizers import dropout, dropout2d, penalty
from minidl.functional.resampling import interpolate
from minidl.functional.softmaxes import log_softmax, softmax
from minidl.functional.unit_norm import normalize

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "clip",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_linear",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "normalize",
    "one_hot",
    "pad",
    "penalty",
    "prelu",
    "relu",
    "sample_sigmoid",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
