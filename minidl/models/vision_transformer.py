"""The Vision Transformer of Dosovitskiy et al. (2020), with Hugging Face's parameter names."""

from minidl import functional as F, modules as nn
from minidl.functional.inputs import require_sizes
from minidl.modules.attention import head_width, split_heads
from minidl.tensors import Tensor, creation
from minidl.tensors.elementwise import broadcast_to
from minidl.tensors.joining import concatenate

_EPSILON = 1e-12


def _group(**members: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(members)


class Embeddings(nn.Module):
    """A class token and then a token for each patch, with learned positions."""

    def __init__(self, width: int, patch: int, size: int, channels: int) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(creation.randn((1, 1, width)) * 0.02)
        self.position_embeddings = nn.Parameter(creation.randn((1, (size // patch) ** 2 + 1, width)) * 0.02)
        self.patch_embeddings = _group(projection=nn.Conv2d(channels, width, patch, patch))

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](x).flatten(2).swapaxes(1, 2)
        first = broadcast_to(self.cls_token, (len(x), 1, patches.shape[2]))
        return concatenate([first, patches], 1) + self.position_embeddings


class Block(nn.Module):
    """Self-attention and two dense layers, each after a layer norm and added to its input."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        projections = _group(**{name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.attention = _group(attention=projections, output=_group(dense=nn.Linear(width, width)))
        self.intermediate = _group(dense=nn.Linear(width, 4 * width))
        self.output = _group(dense=nn.Linear(4 * width, width))
        self.layernorm_before, self.layernorm_after = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.layernorm_before(x)
        q, k, v = (split_heads(project(normal), self.heads) for project in self.attention["attention"].values())
        mixed = F.scaled_dot_product_attention(q, k, v).swapaxes(1, 2).reshape(x.shape)
        x = x + self.attention["output"]["dense"](mixed)
        return x + self.output["dense"](F.gelu(self.intermediate["dense"](self.layernorm_after(x))))


class ViT(nn.Module):
    """Cuts square images into patches, runs a Transformer over them, and classifies its first token."""

    def __init__(
        self, num_classes: int, layers: int, width: int, heads: int, patch: int, size: int, in_channels: int
    ) -> None:
        super().__init__()
        require_sizes("ViT", 1, layers=layers, width=width, heads=heads, patch=patch)
        require_sizes("ViT", patch, size=size)
        head_width(width, heads)
        self.size = size
        self.vit = _group(
            embeddings=Embeddings(width, patch, size, in_channels),
            encoder=_group(layer=nn.Sequential(*(Block(width, heads) for _ in range(layers)))),
            layernorm=nn.LayerNorm(width, _EPSILON),
        )
        self.classifier = nn.Linear(width, num_classes)

    def features(self, x: Tensor) -> Tensor:
        """What the classifier sees: (N, width)."""
        if x.shape[2:] != (self.size, self.size):
            raise ValueError(f"ViT needs (N, C, {self.size}, {self.size}) but got {x.shape}. Resize, or set size=.")
        tokens = self.vit["encoder"]["layer"](self.vit["embeddings"](x))
        return self.vit["layernorm"](tokens[:, 0])

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))


def vit(
    num_classes: int = 1000,
    layers: int = 12,
    width: int = 768,
    heads: int = 12,
    patch: int = 16,
    size: int = 224,
    in_channels: int = 3,
) -> ViT:
    """By default ViT-B/16, of 86.6 million parameters. `width=384, heads=6` is ViT-S/16."""
    return ViT(num_classes, layers, width, heads, patch, size, in_channels)
