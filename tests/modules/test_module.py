"""`Module` and the containers, with the same model in PyTorch as the reference."""

import copy
import pickle

import numpy as np
import pytest
import torch
from oracle import assert_close, normal

import minidl as md
from minidl import modules as nn


def build(library, zeros):
    class Model(library.Module):
        def __init__(self):
            super().__init__()
            self.body = library.Sequential(library.Linear(4, 4), library.PReLU(), library.Linear(4, 4, bias=False))
            self.register_buffer("shift", zeros(4))
            self.register_buffer("scratch", zeros(2), persistent=False)
            self.gain = library.Parameter(zeros(4) + 2)
            self.heads = library.ModuleDict({"b": library.Linear(4, 2), "a": library.Linear(4, 4)})
            self.again = library.ModuleList([self.body[0], library.Dropout()])
            self.extras = library.ParameterList([library.Parameter(zeros(1))])
            self.heads["a"].weight = self.body[2].weight

        def forward(self, x):
            return self.heads["b"](self.heads["a"](self.again[0](self.body(x) * self.gain + self.shift)))

    return Model()


def ours():
    return build(nn, md.zeros)


def theirs():
    return build(torch.nn, torch.zeros)


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", md.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x + md.rand(x.shape)


@pytest.mark.parametrize("walk", ["named_parameters", "named_buffers", "named_modules", "named_children"])
def test_names_and_their_order_are_pytorchs(walk):
    assert [name for name, _ in getattr(ours(), walk)()] == [name for name, _ in getattr(theirs(), walk)()]


def test_apply_visits_children_first():
    visited, expected = [], []
    ours().apply(lambda module: visited.append(type(module).__name__))
    theirs().apply(lambda module: expected.append(type(module).__name__))
    assert visited == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pytorch_state_dict_loads_as_it_is_and_shared_weights_sum_their_gradients(device, dtype):
    model, reference, x = ours(), theirs().to(dtype), normal(3, 4)
    live = model.state_dict()
    assert list(live) == list(reference.state_dict())
    assert model.load_state_dict(reference.state_dict()) == ([], [])
    assert_close(live["body.0.weight"], reference.body[0].weight)
    model(md.tensor(x)).sum().backward()
    reference.double()(torch.tensor(x)).sum().backward()
    for mine, other in zip(model.parameters(), reference.parameters(), strict=True):
        if other.grad is not None:
            assert_close(mine.grad, other.grad)
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_state_dict_that_does_not_fit_lists_every_problem_and_changes_nothing(device):
    model, state = ours(), ours().state_dict()
    before = values(model)
    del state["gain"]
    state |= {"spare": np.zeros(1), "heads.b.bias": np.zeros(3), "shift": "text"}
    with pytest.raises(ValueError, match=r"(?s)missing: gain.*extra: spare.*shift.*heads.b.bias is \(3,\).*\(2,\)"):
        model.load_state_dict(state)
    with pytest.raises(ValueError, match="heads.b.bias"):
        model.load_state_dict(state, strict=False)
    assert values(model) == before
    del state["heads.b.bias"], state["shift"]
    assert model.load_state_dict(state, strict=False) == (["gain", "shift", "heads.b.bias"], ["spare"])
    assert model.body[0].weight.tolist() == state["body.0.weight"].tolist()


def test_a_model_can_load_its_own_tensors_swapped(device):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    before, live = values(model), model.state_dict()
    model.load_state_dict({"0.weight": live["1.weight"], "1.weight": live["0.weight"]})
    assert list(values(model).values()) == list(before.values())[::-1]


def test_loaded_weights_reach_autocast_and_survive_a_faulty_step(device):
    model, x = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1, bias=False)), md.tensor([[1.0], [2.0]])
    with md.autocast("bfloat16"):
        scores = model(x)
        model.load_state_dict({"1.weight": [[3.0]], "0.running_mean": md.tensor([5], device="cpu")}, strict=False)
        assert model[1](x[:1]).item() == 3
    with pytest.raises(ValueError, match="label 7"):
        md.costs.CrossEntropy()(scores, md.tensor([0, 7])).item()
    assert (model[0].running_mean.item(), model[0].running_var.item()) == (5, 1)


def test_a_frozen_part_stays_in_eval_mode_without_gradients(device):
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), nn.Linear(3, 1))
    model(md.ones((2, 3))).sum().backward()
    model[0].freeze().freeze()
    model.train()(md.ones((2, 3))).sum().backward()
    assert [module.training for module in model.modules()] == [True, False, False, False, True]
    assert [parameter.grad is None for parameter in model.parameters()] == [True, True, False, False]
    model.unfreeze()
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module.training for module in model.freeze().eval().unfreeze().modules())


def test_conversion_keeps_parameters_gradients_integers_and_stride_order(device):
    model = Counter()
    weight = model.weight = nn.Parameter(md.randn((2, 4, 4, 3)).permute(0, 3, 1, 2))
    (weight * 2).sum().backward()
    before, strides = weight.numpy(), weight.element_strides
    assert model.astype("float64").to("cpu").to(device).weight is weight
    assert (weight.dtype, weight.grad.dtype, model.calls.dtype) == (np.float64, np.float64, np.int64)
    assert (weight.element_strides, weight.device, weight.grad.device, model.calls.device) == (
        strides,
        device,
        device,
        device,
    )
    np.testing.assert_array_equal(weight.numpy(), before)
    np.testing.assert_array_equal(weight.grad.numpy(), 2)


def test_a_deep_copy_is_independent_and_keeps_sharing(device):
    model = ours()
    model.body[1].freeze()
    twin, before = copy.deepcopy(model), values(model)
    assert values(twin) == before
    assert twin.heads["a"].weight is twin.body[2].weight
    assert not twin.train().body[1].training
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert values(model) == before
    assert values(pickle.loads(pickle.dumps(model.body))) == values(model.body)


def test_summary_gives_shapes_and_counts_and_changes_nothing(device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(400, 3).freeze(), Counter(), nn.Dropout(), nn.Linear(3, 2))
    stream, attributes = md.random_state.state_dict(), [set(vars(module)) for module in model.modules()]
    rows = [" ".join(line.split()) for line in model.summary((5, 20, 20)).splitlines()]
    assert rows[2:5] == ["Sequential (5, 2) 1,211", "0: Flatten (5, 400) 0", "1: Linear (5, 3) 1,203"]
    assert rows[-1].startswith("1,211 parameters, 8 trainable")
    with pytest.raises(ValueError, match="Linear"):
        model.summary((5, 7))
    assert (md.random_state.state_dict(), model[2].calls.item(), model[3].training) == (stream, 0, True)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert "(2, 7, 3)" in nn.Embedding(5, 3).summary((2, 7), dtype="int64")


def test_repr_shows_the_tree_and_the_settings():
    model = nn.Sequential({"in": nn.Linear(4, 3, bias=False), "rest": nn.Sequential(nn.ELU(2), nn.Linear(3, 1))})
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (in): Linear(4, 3, bias=False)",
        "  (rest): Sequential(",
        "    (0): ELU(alpha=2.0)",
        "    (1): Linear(3, 1)",
        "  )",
        ")",
    ]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": (x,)}])
def test_plain_collections_that_would_not_train_are_refused(wrap):
    model = nn.Linear(2, 2)
    for hidden in nn.Linear(2, 2), nn.Parameter(md.zeros(1)):
        with pytest.raises(TypeError, match="Linear.parts.*ModuleList"):
            model.parts = wrap(hidden)
    model.aliases, model.parts = wrap(model.weight), []
    assert len(list(model.parameters())) == 2
    model.parts.append(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="Linear.parts.*ModuleList"):
        model.parameters()


@pytest.mark.parametrize("kind", [lambda layers: nn.Sequential(*layers), nn.ModuleList])
def test_list_containers_edit_like_lists(kind):
    layers = [nn.ReLU() for _ in range(12)]
    container = kind(layers)
    first, second, third = nn.Tanh(), nn.Tanh(), nn.Tanh()
    for one in container, layers:
        one.append(first)
        one.insert(1, second)
        one[-3] = third
        del one[4:6]
        one.pop(0)
        one += [first]
    assert list(container) == layers
    assert (len(container), container[-2], list(container[2:5])) == (12, first, layers[2:5])
    assert container.get_submodule("11") is first
    assert list(container[1:].append(second)) == [*layers[1:], second]


def test_module_dict_edits_like_a_dict():
    first, second = nn.ReLU(), nn.Tanh()
    heads = nn.ModuleDict({"x": first})
    heads.update({"y": second, "z": first})
    del heads["x"]
    assert (list(heads), heads.values(), len(heads), heads.y) == (["y", "z"], [second, first], 2, second)
    assert "training" not in heads


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU), TypeError, "the class ReLU"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, r"\*layers"),
        (lambda: nn.Sequential()[0], IndexError, "Sequential of 0"),
        (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), ValueError, "no dot"),
        (lambda: nn.ModuleDict({"train": nn.ReLU()}), ValueError, "another name"),
        (lambda: nn.ModuleList()(1), NotImplementedError, "ModuleList.*forward"),
        (lambda: setattr(nn.Linear(1, 1), "weight", md.zeros((1, 1))), TypeError, "nn.Parameter"),
        (lambda: setattr(Counter(), "calls", 1), TypeError, "md.tensor"),
        (lambda: nn.Linear(1, 1).astype("int32"), TypeError, "int32"),
        (lambda: nn.Linear(1, 1).load_state_dict("model.h5"), TypeError, "md.load"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
