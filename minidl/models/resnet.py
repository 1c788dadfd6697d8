"""The ImageNet ResNets of He et al. (2015), with torchvision's and timm's parameter names."""

from collections.abc import Callable, Sequence

from minidl import functional as F, modules as nn
from minidl.tensors import Tensor


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    """A convolution with no bias that keeps the size, but for its stride, with He's initial weights."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    """The identity, or a 1×1 convolution and a batch norm where the shape changes."""
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


def stages(
    name: str, block: Callable[..., nn.Module], depths: Sequence[int], inputs: int, width: int, stride: int
) -> list[nn.Sequential]:
    """Four runs of blocks. The first has this width and stride; each later one twice the channels and half the size."""
    if len(depths) != 4 or min(depths) < 1:
        raise ValueError(f"{name} needs four depths of at least 1, such as (2, 2, 2, 2), but got {depths}.")
    made = []
    for depth in depths:
        made.append(nn.Sequential(block(inputs, width, stride), *(block(width, width, 1) for _ in range(depth - 1))))
        inputs, width, stride = width, 2 * width, 2
    return made


class BasicBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    """A 3×3 convolution, which has the stride, on a quarter of the channels between two 1×1 ones; and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        self.conv1, self.bn1 = convolution(inputs, narrow, 1), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = convolution(narrow, narrow, 3, stride), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = convolution(narrow, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Module):
    """A stem, the stages `layer1` to `layer4` with `depths` blocks each, average pooling and the classifier `fc`."""

    def __init__(
        self, depths: Sequence[int], bottleneck: bool = False, num_classes: int = 1000, in_channels: int = 3
    ) -> None:
        super().__init__()
        block, width = (Bottleneck, 256) if bottleneck else (BasicBlock, 64)
        self.conv1, self.bn1 = convolution(in_channels, 64, 7, 2), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages("ResNet", block, depths, 64, width, 1)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8 * width, num_classes)

    def features(self, x: Tensor) -> Tensor:
        """What the classifier sees: (N, fc.in_features)."""
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.avgpool(x).reshape(x.shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x))


def resnet18(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """ResNet-18: 11.7 million parameters and 512 features."""
    return ResNet((2, 2, 2, 2), False, num_classes, in_channels)


def resnet34(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """ResNet-34: 21.8 million parameters and 512 features."""
    return ResNet((3, 4, 6, 3), False, num_classes, in_channels)


def resnet50(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """ResNet-50: 25.6 million parameters and 2,048 features."""
    return ResNet((3, 4, 6, 3), True, num_classes, in_channels)
