"""GPT-2 beside the same network written with PyTorch's functions."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as TF
from oracle import assert_close

import minidl as md
from minidl import models


def reference(state, tokens, heads):
    def norm(x, name):
        return TF.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"])

    def dense(x, name):
        return x @ state[f"{name}.weight"] + state[f"{name}.bias"]

    x, layer = state["wte.weight"][tokens] + state["wpe.weight"][: tokens.shape[1]], 0
    while f"h.{layer}.ln_1.weight" in state:
        at, layer = f"h.{layer}", layer + 1
        parts = dense(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn").unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = TF.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"{at}.attn.c_proj")
        hidden = TF.gelu(dense(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"{at}.mlp.c_proj")
    return norm(x, "ln_f") @ state["wte.weight"].T


def small(context=16):
    model = models.gpt2(2, 16, 2, 23, context)
    for parameter in model.parameters():
        md.modules.init.normal_(parameter, std=0.5)
    return model


def test_distilgpt2_loads_as_published_and_gives_its_logits(device):
    from safetensors.torch import load_file

    if not (path := os.environ.get("MINIDL_DISTILGPT2_WEIGHTS")):
        hub = pytest.importorskip("huggingface_hub")
        try:
            path = hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
        except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            pytest.skip(f"cannot fetch distilgpt2 ({type(error).__name__}); set MINIDL_DISTILGPT2_WEIGHTS to a copy")
    model = models.gpt2(layers=6).eval()
    md.load(path, model)
    tokens = [[16, 11, 362, 11, 513, 11, 604, 11]]  # "1, 2, 3, 4,"
    with md.no_grad():
        logits = model(md.tensor(tokens)).numpy()
    state = {key.removeprefix("transformer."): value for key, value in load_file(path).items()}
    np.testing.assert_allclose(logits, reference(state, torch.tensor(tokens), 12), rtol=0, atol=2e-3)
    assert logits[0, -1].argmax() == 642  # " 5"


def test_gradients(device):
    model, tokens = small().eval(), md.randint(0, 23, (3, 9))
    state = {key: torch.tensor(value.numpy()).double().requires_grad_() for key, value in model.state_dict().items()}
    md.tanh(model(tokens)).sum().backward()
    reference(state, torch.tensor(tokens.numpy()), 2).tanh().sum().backward()
    for key, parameter in model.named_parameters():
        assert_close(parameter.grad, state[key].grad)


def test_generating_on_a_cache_gives_the_likeliest_tokens_and_records_once(device, monkeypatch):
    compiled = []
    monkeypatch.setattr(models.gpt, "compile", lambda step: compiled.append(md.compile(step)) or compiled[-1])
    model, tokens = small(), md.randint(0, 23, (2, 3))
    found = model.generate(tokens, 13, temperature=0)
    assert model.training and compiled[0].recordings == 1
    for _ in range(13):
        tokens = md.concatenate([tokens, model.eval()(tokens)[:, -1].argmax(1, keepdims=True)], 1)
    assert found.tolist() == tokens.tolist()


def test_generating_goes_past_the_context_and_draws_among_the_top(device):
    model, start = small(8).eval(), md.zeros((200, 1), "int64")
    found = model.generate(start, 20, temperature=5, top_k=3)
    assert found.shape == (200, 21)
    assert set(found[:, 1].tolist()) == set(md.topk(model(start)[0, 0], 3)[1].tolist())


def test_generating_leaves_a_frozen_model_its_mode():
    model = small().freeze()
    model.generate(md.zeros((1, 1), "int64"), 1)
    assert all(module.training for module in model.unfreeze().modules())


def test_an_output_layer_of_its_own_is_refused():
    model = small()
    state = {f"transformer.{key}": value for key, value in model.state_dict().items()}
    model.load_state_dict(state | {"lm_head.weight": model.wte.weight})
    with pytest.raises(ValueError, match="another lm_head"):
        model.load_state_dict(state | {"lm_head.weight": model.wte.weight + 1})
