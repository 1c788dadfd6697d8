"""The face-recognition ResNets of Deng et al. (2019), with insightface's parameter names."""

from collections.abc import Sequence

from minidl import modules as nn
from minidl.models.resnet import convolution, shortcut, stages
from minidl.tensors import Tensor


class IBasicBlock(nn.Module):
    """Two 3×3 convolutions between three batch norms, of which the second has the stride; and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), convolution(inputs, outputs, 3)
        self.bn2, self.prelu = nn.BatchNorm2d(outputs), nn.PReLU(outputs)
        self.conv2, self.bn3 = convolution(outputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.bn3(self.conv2(y)) + self.downsample(x)


class IResNet(nn.Module):
    """From square RGB faces of `size` pixels to embeddings of `num_features`, in four stages of `depths` blocks."""

    def __init__(
        self, depths: Sequence[int], num_features: int = 512, dropout: float = 0.0, size: int = 112, width: int = 64
    ) -> None:
        super().__init__()
        self.size = size
        self.conv1, self.bn1, self.prelu = convolution(3, width, 3), nn.BatchNorm2d(width), nn.PReLU(width)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages("IResNet", IBasicBlock, depths, width, width, 2)
        inputs, size = 8 * width, (size + 15) // 16
        self.bn2, self.flatten, self.dropout = nn.BatchNorm2d(inputs), nn.Flatten(), nn.Dropout(dropout)
        self.fc, self.features = nn.Linear(inputs * size * size, num_features), nn.BatchNorm1d(num_features)
        for name, parameter in self.features.named_parameters():
            parameter.requires_grad = name != "weight"  # Embeddings are compared by angle, so their scale is fixed.

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (3, self.size, self.size):
            raise ValueError(f"IResNet needs (N, 3, {self.size}, {self.size}) but got {x.shape}. Resize, or set size=.")
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.prelu(self.bn1(self.conv1(x)))))))
        return self.features(self.fc(self.dropout(self.flatten(self.bn2(x)))))


def iresnet18(num_features: int = 512, dropout: float = 0.0, size: int = 112) -> IResNet:
    """IResNet-18: 24.0 million parameters."""
    return IResNet((2, 2, 2, 2), num_features, dropout, size)


def iresnet50(num_features: int = 512, dropout: float = 0.0, size: int = 112) -> IResNet:
    """IResNet-50: 43.6 million parameters."""
    return IResNet((3, 4, 14, 3), num_features, dropout, size)


def iresnet100(num_features: int = 512, dropout: float = 0.0, size: int = 112) -> IResNet:
    """IResNet-100: 65.2 million parameters."""
    return IResNet((3, 13, 30, 3), num_features, dropout, size)
