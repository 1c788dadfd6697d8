"""Weights as other libraries save them; and messages for what is not a tensor."""

import json

import numpy as np
import pytest
import safetensors.numpy

import minidl as md
from minidl import costs, functional as F, modules as nn


def tied(library=nn):
    model = library.Sequential(library.Embedding(3, 2), library.BatchNorm1d(2), library.Linear(2, 3, bias=False))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_that_are_stored_once_load(device, tmp_path):
    torch = pytest.importorskip("torch")
    theirs, ours = tied(torch.nn), tied()
    pytest.importorskip("safetensors.torch").save_model(theirs, tmp_path / "a.safetensors")
    md.load(tmp_path / "a.safetensors", ours)
    assert ours[2].weight.tolist() == theirs[0].weight.tolist()
    ours[2].weight = nn.Parameter(md.zeros((3, 2)))
    with pytest.raises(ValueError, match="1 missing"):
        md.load(tmp_path / "a.safetensors", ours)


def test_the_count_of_batches_may_be_missing(device, tmp_path):
    weights = {name: one + 1 for name, one in tied().state_dict().items() if "tracked" not in name}
    md.save(tmp_path / "a.safetensors", weights)
    md.load(tmp_path / "a.safetensors", model := tied())
    assert model[1].running_mean.tolist() == [1, 1]
    assert tied().load_state_dict(weights) == ([], [])


@pytest.fixture
def shards(tmp_path):
    files = {"weight": "model-1-of-2.safetensors", "bias": "model-2-of-2.safetensors"}
    for name, value in {"weight": np.full((1, 1), 2.0), "bias": np.full(1, 3.0)}.items():
        safetensors.numpy.save_file({name: value}, tmp_path / files[name])
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return tmp_path


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model.safetensors", ""])
def test_shards_load_through_their_index(device, shards, name):
    md.load(shards / name, model := nn.Linear(1, 1))
    assert (model.weight.item(), model.bias.item()) == (2, 3)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"weight": "gone.safetensors"}}', "gone.safetensors"),
        ('{"weight_map": {"weight": "../a.safetensors"}}', "beside it"),
        ('{"weight_map": {"weight": "pytorch_model-1.bin"}}', "beside it"),
        ('{"weight_map": {"weight": "model-2-of-2.safetensors"}}', "lacks 'weight'"),
        ('{"weight_map', "not an index"),
    ],
)
def test_a_bad_index_is_named(shards, index, message):
    (shards / "index.json").write_text(index)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        md.load(shards / "index.json")


def test_saving_as_onnx_names_the_exporter(tmp_path):
    with pytest.raises(ValueError, match=r"md\.onnx\.export"):
        md.save(tmp_path / "m.ONNX", nn.Linear(1, 1))
    assert not list(tmp_path.iterdir())


def test_a_parameters_data_can_be_updated_with_its_gradient(device):
    weight = nn.Parameter([1.0])
    (weight * 2).sum().backward()
    weight.data -= 0.1 * weight.grad
    assert weight.item() == pytest.approx(0.8)


@pytest.mark.parametrize(
    "use",
    [
        F.relu,
        F.softmax,
        md.exp,
        lambda x: nn.Linear(1, 1)(x),
        lambda x: md.ones((1,)) + x,
        lambda x: costs.MSE()(x, x),
        lambda x: md.stack([x]),
    ],
)
def test_a_pytorch_tensor_is_called_that(device, use):
    with pytest.raises(TypeError, match=r"a torch\.Tensor"):
        use(pytest.importorskip("torch").ones(1, 1))
