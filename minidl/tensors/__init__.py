"""`Tensor`, `elementwise`, and the operations behind a tensor's methods."""

from minidl.tensors.tensor import Parameter, Tensor

__all__ = ["Parameter", "Tensor"]
