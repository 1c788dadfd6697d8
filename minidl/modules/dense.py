"""Dense layers."""

import math

from minidl.backend.core.dtypes import DTypeLike
from minidl.functional.dense import cosine_dtype, cosine_linear, linear
from minidl.functional.inputs import require_sizes
from minidl.modules import init
from minidl.modules.module import Module
from minidl.tensors import Parameter, Tensor, creation


class Linear(Module):
    """x @ weight.T + bias, from (..., in_features) to (..., out_features).

    >>> nn.Linear(4, 2)(md.zeros((8, 4))).shape
    (8, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        require_sizes("Linear", in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.weight = Parameter(creation.zeros((out_features, in_features), dtype, device))
        self.bias = Parameter(creation.zeros((out_features,), dtype, device)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly within ±1/√in_features."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class CosineLinear(Module):
    """The cosine between each input and each class's centre, as `costs.MarginCrossEntropy` takes them.

    `weight` holds the centres, (classes, in_features). bfloat16 rounds a cosine of 0.9981 to 1, so under `autocast`
    ask for `out_dtype="float32"` when small angles matter and twice the memory for the cosines is affordable.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        out_dtype: DTypeLike | None = None,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        require_sizes("CosineLinear", in_features=in_features, classes=classes)
        self.in_features, self.classes = int(in_features), int(classes)
        self.out_dtype = None if out_dtype is None else cosine_dtype(out_dtype).name
        self.weight = Parameter(creation.zeros((classes, in_features), dtype, device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the centres normally, with deviation 0.01."""
        init.normal_(self.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        return cosine_linear(x, self.weight, self.out_dtype)
