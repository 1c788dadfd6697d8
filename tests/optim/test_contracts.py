"""What every optimizer promises, whatever its rule."""

import copy
import functools
import pickle

import numpy as np
import pytest
from oracle import FLOATS, assert_close, normal, to_numpy

import minidl as md
from minidl import modules as nn, optim
from minidl.backend import devices
from minidl.backend.core import copies, dtypes
from minidl.io.trees import snapshot
from minidl.tensors.gradients import Rows, set_raw_grad

NAMES = ["SGD", "Nesterov", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSProp", "RMSPropGraves", "SMORMS3"]
SHAPE = (5, 3)


@pytest.fixture(params=NAMES)
def kind(request):
    return functools.partial(optim.SGD, momentum=0.9) if request.param == "SGD" else getattr(optim, request.param)


def parameter(dtype="float32"):
    return nn.Parameter(md.tensor(normal(*SHAPE), dtype))


def train(optimizer, *weights, seeds=(1, 2)):
    for seed in seeds:
        for weight in weights:
            weight.grad = md.tensor(normal(*weight.shape, seed=seed), weight.dtype)
        optimizer.step()


def trained(kind, seeds=(1, 2), **settings):
    weight = parameter()
    train(kind([weight], **settings), weight, seeds=seeds)
    return weight.tolist()


def test_it_descends(device, kind):
    weight = parameter()
    optimizer = kind([weight])
    for _ in range(5):
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()
    assert (weight * weight).sum().item() < (normal(*SHAPE) ** 2).sum() - 1e-3


def test_a_parameter_with_no_gradient_is_left_alone(device, kind):
    busy, idle, empty = parameter(), parameter(), nn.Parameter(md.zeros((0, 3)))
    optimizer = kind([busy, idle, empty])
    train(optimizer, busy, idle, empty, seeds=[1])
    optimizer.zero_grad()
    train(optimizer, busy, seeds=[7, 8])
    train(optimizer, idle, seeds=[2])
    assert idle.tolist() == trained(kind)


def test_groups_and_shared_parameters(device, kind):
    first, second = parameter(), parameter()
    optimizer = kind([{"params": [first, first]}, {"params": second, "lr": 0.3, "weight_decay": 0.2}], lr=0.01)
    train(optimizer, first, second)
    assert (first.tolist(), second.tolist()) == (trained(kind, lr=0.01), trained(kind, lr=0.3, weight_decay=0.2))


def test_weight_decay_joins_the_gradient(device, kind):
    decayed, by_hand = parameter(), parameter()
    train(kind([decayed], lr=0.1, weight_decay=0.5), decayed, seeds=[1])
    by_hand.grad = md.tensor(normal(*SHAPE, seed=1) + (kind is not optim.AdamW) * 0.5 * normal(*SHAPE))
    kind([by_hand], lr=0.1, weight_decay=0).step()
    assert_close(decayed, to_numpy(by_hand) - (kind is optim.AdamW) * 0.05 * normal(*SHAPE))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_zero_gradient_moves_nothing(device, kind, dtype):
    weight = parameter(dtype)
    optimizer, weight.grad = kind([weight], weight_decay=0), md.zeros(SHAPE)
    optimizer.step(), optimizer.step()
    assert weight.tolist() == parameter(dtype).tolist()
    state = optimizer.state_dict()["state"][0]
    assert all(
        one.dtype == np.float32 and np.isfinite(one.numpy()).all() for name, one in state.items() if name != "step"
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_resumes_exactly(device, kind, dtype, tmp_path):
    models = [nn.Module(), nn.Module()]
    for model in models:
        model.weight = parameter(dtype)
    first, second = kind(models[0].parameters(), lr=0.01), kind(models[1].parameters(), lr=5)
    train(first, models[0].weight)
    md.save(tmp_path / "run.h5", models[0], first)
    md.load(tmp_path / "run.h5", models[1], second)
    train(first, models[0].weight), train(second, models[1].weight)
    np.testing.assert_equal(snapshot(second.state_dict()), snapshot(first.state_dict()))
    assert models[0].weight.tolist() == models[1].weight.tolist()


def test_loading_is_in_place_and_all_or_nothing(device, kind):
    weight = parameter()
    optimizer = kind([weight])
    fresh = snapshot(optimizer.state_dict())
    train(optimizer, weight)
    live, before = optimizer.state_dict()["state"][0], snapshot(optimizer.state_dict())
    wrong = copy.deepcopy(before)
    wrong["param_groups"][0]["lr"], wrong["state"][0][next(iter(live))] = 9.0, np.zeros(2)
    with pytest.raises(ValueError, match=r"\(5, 3\).*\(2,\)"):
        optimizer.load_state_dict(wrong)
    np.testing.assert_equal(snapshot(optimizer.state_dict()), before)
    optimizer.load_state_dict(fresh)
    weight.detach().copy_(parameter().detach())
    train(optimizer, weight, seeds=[3])
    assert weight.tolist() == trained(kind, seeds=[3])
    np.testing.assert_equal(snapshot(live), snapshot(optimizer.state_dict()["state"][0]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_gradient_updates_only_its_rows(device, kind, dtype):
    weight = parameter(dtype)
    expected, rows = to_numpy(weight), nn.Parameter(md.tensor(to_numpy(weight)[[3, 0]], dtype))
    sparse, dense = kind([weight], lr=0.1, weight_decay=0.1), kind([rows], lr=0.1, weight_decay=0.1)
    for seed in (1, 2):
        values = np.insert(normal(2, 3, seed=seed), 1, np.nan, axis=0)
        set_raw_grad(weight, Rows(md.tensor([3, -1, 0]), md.tensor(values, dtype), SHAPE))
        sparse.step()
        train(dense, rows, seeds=[seed])
    expected[[3, 0]] = to_numpy(rows)
    assert_close(weight, expected, dtype)
    np.testing.assert_array_equal(to_numpy(weight)[[1, 2, 4]], expected[[1, 2, 4]])


def test_an_overflowed_step_changes_nothing(device, kind):
    weight = parameter()
    optimizer, scaler = kind([weight]), optim.LossScaler()
    train(optimizer, weight)
    before = snapshot([weight, optimizer.state_dict()])
    scaler.scale((weight * 1e36).sum()).backward()
    scaler.step(optimizer)
    np.testing.assert_equal(snapshot([weight, optimizer.state_dict()]), before)


def test_the_update_writes_the_sixteen_bit_copy_and_keeps_the_layout(device, kind):
    weight = nn.Parameter(md.tensor(normal(3, 5), "float32").T)
    lowered, optimizer = copies.lowered(weight.data, dtypes.bfloat16), kind([weight], lr=0.5)
    train(optimizer, weight)
    np.testing.assert_array_equal(lowered.get(), weight.numpy().astype(dtypes.bfloat16))
    assert weight.data.buffer.copies[dtypes.bfloat16].version == weight.data.buffer.version
    assert {one.element_strides for one in optimizer.state_dict()["state"][0].values() if one.ndim} == {
        weight.element_strides
    }


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda kind: kind([]), ValueError, "no parameters"),
        (lambda kind: kind(nn.Module()), TypeError, r"model.parameters\(\)"),
        (lambda kind: kind({parameter()}), TypeError, "fixed order"),
        (lambda kind: kind([parameter()], lr=-1), ValueError, "lr.*-1"),
        (lambda kind: kind([parameter()], lr=float("nan")), ValueError, "lr.*nan"),
        (lambda kind: kind([parameter()], weight_decay=-1), ValueError, "weight_decay"),
        (lambda kind: kind([parameter() * 2]), ValueError, "computed tensor"),
        (lambda kind: kind([md.tensor([1])]), TypeError, "int64"),
        (lambda kind: kind([{"params": [parameter()]}] * 2), ValueError, "two groups"),
        (lambda kind: kind([{"params": [parameter()], "weight_dacay": 1}]), ValueError, "mean 'weight_decay'"),
        (lambda kind: kind([parameter()]).param_groups[0].update(lr="0.1"), TypeError, "lr"),
        (lambda kind: kind([{"params": parameter(), "lr": 7}, {"params": parameter()}]).lr, ValueError, "param_groups"),
    ],
)
def test_bad_input_is_named(kind, make, error, words):
    with pytest.raises(error, match=words):
        make(kind)


def test_another_optimizers_state_is_refused():
    with pytest.raises(ValueError, match="betas"):
        optim.Adam([parameter()]).load_state_dict(optim.SGD([parameter()]).state_dict())


@pytest.mark.parametrize(("kind", "launches"), [(optim.Adam, [3, 3]), (optim.Nesterov, [3])])
def test_all_parameters_share_one_launch(device, kind, launches, monkeypatch):
    weights = [parameter(), parameter(), nn.Parameter(md.zeros(4))]
    optimizer, found, target = kind(weights), [], devices.resolve()
    train(optimizer, *weights)
    monkeypatch.setattr(target, "run", lambda works, run=target.run: (found.append(len(works)), run(works)))
    optimizer.step()
    assert found == launches


def test_parameters_that_share_elements_both_apply(device):
    first = parameter()
    second = nn.Parameter(first.detach().T)
    first.grad, second.grad = md.ones(SHAPE), md.ones(SHAPE[::-1])
    optim.SGD([first, second], lr=1).step()
    assert_close(first, normal(*SHAPE) - 2)


def test_momentum_can_be_turned_on_and_state_follows_a_new_dtype(device):
    model = nn.Module()
    model.weight = weight = nn.Parameter(md.zeros(2))
    optimizer, weight.grad = optim.SGD([weight], lr=1), md.ones(2)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer.step()
    model.astype("float64")
    optimizer.step()
    assert weight.tolist() == [-3.5, -3.5]


def test_a_gradient_that_is_not_finite_raises_the_flag(device):
    weight, flag = parameter(), devices.resolve().status.nonfinite.fill(False)
    optimizer = optim.SGD([weight])
    train(optimizer, weight)
    assert not flag.item()
    weight.grad[4, 2] = float("inf")
    optimizer.step()
    assert flag.item()
    flag.fill(False)


def test_zero_grad_can_keep_zeros(device):
    weight = parameter()
    weight.sum().backward()
    optim.SGD([weight]).zero_grad(set_to_none=False)
    assert weight.grad.tolist() == np.zeros(SHAPE).tolist()


def test_eager_steps_follow_whatever_changes_between_them(device):
    """Launches are kept from step to step. The twin's optimizer is copied before each, which drops them."""

    def usual(weight, optimizer):
        weight.grad = md.tensor(np.arange(9, dtype="float32").reshape(3, 3)) + weight.detach()

    def transposed(weight, optimizer):
        weight.grad = (weight.detach() * 2).T

    def its_own_transpose(weight, optimizer):
        weight.grad = weight.detach().T

    def its_own_state(weight, optimizer):
        weight.grad = optimizer.state_dict()["state"][0]["exp_avg"].T

    def another_rate(weight, optimizer):
        optimizer.lr *= 2

    def decaying(weight, optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.1

    def other_memory(weight, optimizer):
        weight.data = weight.data.copy()

    def in_half(weight, optimizer):
        optimizer.zero_grad()
        with md.autocast("bfloat16"):
            md.exp(md.functional.linear(md.ones((2, 3)), weight)).sum().backward()

    changes = [usual, transposed, its_own_transpose, transposed, its_own_state, usual, another_rate, decaying]
    ours = (weight := nn.Parameter(md.randn((3, 3)))), optim.Adam([weight], lr=0.1)
    twin = copy.deepcopy(ours)
    for change in [*changes, other_memory, in_half, usual]:
        for _ in range(2):
            twin = copy.deepcopy(twin)
            for weight, optimizer in (ours, twin):
                usual(weight, optimizer)
                change(weight, optimizer)
                optimizer.step()
            np.testing.assert_array_equal(ours[0].numpy(), twin[0].numpy(), change.__name__)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))], ids=["copy", "pickle"])
def test_a_copy_of_an_optimizer_with_its_weights_goes_on_alone(device, kind, copied):
    optimizer = kind([weight := parameter()], lr=0.1)
    train(optimizer, weight)
    other_weight, other = copied((weight, optimizer))
    train(optimizer, weight)
    assert not np.array_equal(other_weight.numpy(), weight.numpy())
    train(other, other_weight)
    np.testing.assert_array_equal(other_weight.numpy(), weight.numpy())
