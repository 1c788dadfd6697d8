"""Ready-made networks, with random weights. `md.load(path, model)` gives them trained ones."""

from minidl.models.gpt import GPT2, KeyValueCache, gpt2
from minidl.models.iresnet import IResNet, iresnet18, iresnet50, iresnet100
from minidl.models.resnet import ResNet, resnet18, resnet34, resnet50
from minidl.models.small_resnet import resnet9
from minidl.models.vision_transformer import ViT, vit

__all__ = [
    "GPT2",
    "IResNet",
    "KeyValueCache",
    "ResNet",
    "ViT",
    "gpt2",
    "iresnet18",
    "iresnet50",
    "iresnet100",
    "resnet9",
    "resnet18",
    "resnet34",
    "resnet50",
    "vit",
]
