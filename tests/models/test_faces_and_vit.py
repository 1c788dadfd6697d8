"""IResNet and ViT beside the same networks written with PyTorch's functions."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import minidl as md
from minidl import models


def iresnet(state, x):
    def norm(x, name):
        return TF.batch_norm(
            x, *(state[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    def conv(x, name, stride=1):
        return TF.conv2d(x, weight := state[f"{name}.weight"], None, stride, weight.shape[-1] // 2)

    x = TF.prelu(norm(conv(x, "conv1"), "bn1"), state["prelu.weight"])
    for at in (key.removesuffix(".conv2.weight") for key in state if key.endswith(".conv2.weight")):
        y = TF.prelu(norm(conv(norm(x, f"{at}.bn1"), f"{at}.conv1"), f"{at}.bn2"), state[f"{at}.prelu.weight"])
        first = at.endswith(".0")
        x = norm(conv(x, f"{at}.downsample.0", 2), f"{at}.downsample.1") if first else x
        x = x + norm(conv(y, f"{at}.conv2", 1 + first), f"{at}.bn3")
    return norm(TF.linear(norm(x, "bn2").flatten(1), state["fc.weight"], state["fc.bias"]), "features")


def vit(state, x, layers, heads):
    def of(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def norm(x, name):
        return TF.layer_norm(x, x.shape[-1:], *of(name), 1e-12)

    x = TF.conv2d(x, *of("vit.embeddings.patch_embeddings.projection"), 16).flatten(2).mT
    x = torch.cat([state["vit.embeddings.cls_token"].expand(len(x), 1, -1), x], 1)
    x = x + state["vit.embeddings.position_embeddings"]
    for at in (f"vit.encoder.layer.{number}" for number in range(layers)):
        normal = norm(x, f"{at}.layernorm_before")
        parts = (TF.linear(normal, *of(f"{at}.attention.attention.{name}")) for name in ("query", "key", "value"))
        mixed = TF.scaled_dot_product_attention(*(one.unflatten(2, (heads, -1)).transpose(1, 2) for one in parts))
        x = x + TF.linear(mixed.transpose(1, 2).flatten(2), *of(f"{at}.attention.output.dense"))
        hidden = TF.gelu(TF.linear(norm(x, f"{at}.layernorm_after"), *of(f"{at}.intermediate.dense")))
        x = x + TF.linear(hidden, *of(f"{at}.output.dense"))
    return TF.linear(norm(x, "vit.layernorm")[:, 0], *of("classifier"))


@pytest.mark.parametrize(("depth", "count"), [(18, 24_025_600), (50, 43_590_848), (100, 65_156_160)])
def test_iresnets_have_insightfaces_sizes(depth, count):
    model = getattr(models, f"iresnet{depth}")()
    assert sum(one.size for one in model.parameters()) == count
    assert [name for name, one in model.named_parameters() if not one.requires_grad] == ["features.weight"]


def test_an_iresnet_computes_what_its_keys_say(device):
    model, x = models.IResNet((1, 2, 1, 1), 6, size=20, width=4).eval(), md.randn((3, 3, 20, 20))
    for key, value in model.state_dict().items():
        if value.ndim == 1:
            value.copy_(md.rand(value.shape) + (0.5 if key.endswith(("var", "weight")) else -0.5))
    wanted = iresnet(
        {key: torch.tensor(one.numpy()) for key, one in model.state_dict().items()}, torch.tensor(x.numpy())
    )
    np.testing.assert_allclose(model(x).numpy(), wanted, atol=1e-4 * float(wanted.abs().max()))


def test_vit_loads_as_published_and_gives_its_logits(device):
    from safetensors.torch import load_file

    if not (path := os.environ.get("MINIDL_VIT_WEIGHTS")):
        hub = pytest.importorskip("huggingface_hub")
        try:
            path = hub.hf_hub_download("google/vit-base-patch16-224", "model.safetensors")
        except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            pytest.skip(f"cannot fetch ViT-B/16 ({type(error).__name__}); set MINIDL_VIT_WEIGHTS to a copy")
    model, x = models.vit().eval(), md.rand((1, 3, 224, 224)) * 2 - 1
    md.load(path, model)
    with md.no_grad():
        logits = model(x).numpy()
    np.testing.assert_allclose(logits, vit(load_file(path), torch.tensor(x.numpy()), 12, 12), rtol=0, atol=1e-3)


def test_a_head_that_is_kept_on_an_iresnet_does_not_join_its_forward():
    model = models.IResNet((1, 1, 1, 1), 8, size=16, width=4).eval()
    model.head = md.modules.Linear(8, 3)
    assert model(md.zeros((2, 3, 16, 16))).shape == (2, 8)
