"""Whole programs with only their imports changed; files, loaders and errors; and both spellings side by side."""

import copy
import inspect
import io
import operator
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as pytorch
from compiler.twice import as_eager, batch, training
from oracle import assert_close, normal

import minidl as md
import minidl.torch as torch
from minidl.torch import nn
from minidl.torch.utils import data

SOURCE = Path(__file__).with_name("programs.py").read_text()
X, Y = normal(12, 64).astype(np.float32), np.random.default_rng(0).integers(0, 7, (12, 6))


def executed(source, library="minidl.torch"):
    source = re.sub(r"^import torch$", f"import {library} as torch", source, flags=re.MULTILINE)
    names = {"__name__": "program"}
    exec(re.sub(r"^(from|import) torch(?=[. ])", rf"\1 {library}", source, flags=re.MULTILINE), names)
    return names


@pytest.mark.parametrize(
    ("kind", "loop"), [("Classifier", "classify"), ("Decoder", "generate"), ("Critic", "criticise")]
)
def test_a_program_trains_as_in_pytorch(device, kind, loop):
    pytorch.manual_seed(0)
    ours, theirs = executed(SOURCE), executed(SOURCE, "torch")
    mine, other = ours[kind](), theirs[kind]()
    mine.load_state_dict(other.state_dict())
    found = [*ours[loop](mine, torch.tensor(X), torch.tensor(Y)), *mine.state_dict().values()]
    expected = [*theirs[loop](other, pytorch.tensor(X), pytorch.tensor(Y)), *other.state_dict().values()]
    assert list(mine.state_dict()) == list(other.state_dict())
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["overriding", "restarting", "initialising", "padding"])
def test_a_habit_has_the_effect_that_it_has_in_pytorch(device, name):
    found, expected = executed(SOURCE)[name](torch.tensor(X)), executed(SOURCE, "torch")[name](pytorch.tensor(X))
    for actual, wanted in zip(found, expected, strict=True):
        assert str(wanted.dtype) == f"torch.{actual.dtype}"
        assert_close(actual, wanted)


def test_names_for_many_processes_can_be_imported_and_left_unused():
    executed(
        "from torch.nn.parallel import DistributedDataParallel\n"
        "from torch.distributed import init_process_group, destroy_process_group\n"
        "from torch.utils.data.distributed import DistributedSampler\n"
        "import torch.multiprocessing as mp\n"
        "from torch.nn.modules.loss import _Loss\n"
        "from torch.nn.utils.weight_norm import weight_norm\n"
        "from torch.optim.optimizer import Optimizer, required\n"
    )
    assert callable(nn.utils.weight_norm) and not isinstance(nn.BatchNorm2d(1), nn.SyncBatchNorm)


def test_an_open_file_keeps_arrays_and_tensors_apart(device):
    torch.save({"mean": [X], "weight": torch.tensor(X)}, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert type(saved["mean"][0]) is np.ndarray and torch.is_tensor(saved["weight"])
    assert_close(saved["weight"], saved["mean"][0])


def test_the_trainer_and_files_take_its_models(device, tmp_path):
    model = executed(SOURCE)["Classifier"]()
    loader = data.DataLoader(data.TensorDataset(torch.tensor(X).view(-1, 1, 8, 8), torch.tensor(Y[:, 0] % 3)), 4, True)
    losses = md.Trainer(model, nn.NLLLoss(), torch.optim.Adam(model.parameters(), 0.03)).fit(loader, epochs=6)["loss"]
    assert losses[-1] < losses[0] / 2
    md.save(tmp_path / "model.h5", model)
    assert_close(torch.load(tmp_path / "model.h5")["head.weight"], model.head.weight)


def test_normalised_weights_and_in_place_layers_train_in_one_recording(device):
    def scenario(compile):
        norms = nn.utils.spectral_norm(nn.Linear(4, 8)), nn.utils.weight_norm(nn.Linear(8, 3))
        model = nn.Sequential(norms[0], nn.Hardswish(inplace=True), norms[1])
        step = compile(training(model)[0])
        for _ in range(5):
            yield step(*batch()), *model.state_dict().values()

    assert as_eager(scenario) == 1


def test_a_saved_run_comes_back_as_tensors(device, tmp_path):
    model, other = nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2).bfloat16()
    optimizer, fresh = (torch.optim.Adam(one.parameters()) for one in (model, other))
    optimizer.step(lambda: model(torch.ones(2)).sum().backward())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}, tmp_path / "run.pt")
    saved = torch.load(tmp_path / "run.pt", map_location="cpu", weights_only=True)
    other.load_state_dict(saved["model"])
    fresh.load_state_dict(saved["optimizer"])
    assert saved["epoch"] == 3 and saved["model"]["bias"].device == "cpu" and torch.equal(other.weight, model.weight)
    assert torch.equal(fresh.state[other.bias]["exp_avg"], optimizer.state[model.bias]["exp_avg"])
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    md.load(tmp_path / "weights.pth", other)


def test_its_own_classes_can_be_copied_and_pickled(device):
    model = nn.Sequential(nn.Embedding(3, 2), nn.utils.weight_norm(nn.Linear(2, 2)), nn.ReLU6(True), nn.Softmax(-1))
    whole = (model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.1))
    model(torch.arange(3)).sum().backward()
    for twin, cost, _ in (copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))):
        assert cost(twin(torch.arange(3)), model(torch.arange(3))).item() == 0


def test_mixed_precision_is_written_as_in_pytorch(device):
    kind, layer = torch.device(device).type, nn.Linear(2, 1)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 1.0), torch.amp.GradScaler(kind, init_scale=8.0)
    with torch.autocast(device_type=kind, dtype=torch.float16):
        result = layer(torch.ones(1, 2))
    scaler.scale(result.sum()).backward()
    scaler.unscale_(optimizer)
    assert result.dtype == torch.half and layer.bias.grad.item() == 1


def test_a_loader_collates_as_pytorchs_does(device):
    samples = [{"a": X[n, :2], "b": (n, n / 2, str(n)), "c": [np.int32(n)]} for n in range(5)]
    ours, theirs = (
        data.DataLoader(samples, 2, drop_last=True),
        pytorch.utils.data.DataLoader(samples, 2, drop_last=True),
    )
    assert len(ours) == len(theirs) == 2
    for mine, other in zip(ours, theirs, strict=True):
        assert mine["b"][2] == other["b"][2]
        for actual, wanted in zip(*([one["a"], *one["b"][:2], *one["c"]] for one in (mine, other))):
            assert f"torch.{actual.dtype}" == str(wanted.dtype) and actual.tolist() == wanted.tolist()


def test_shuffling_covers_every_sample_and_follows_its_generator(device):
    def passes(seed):
        generator = torch.Generator().manual_seed(seed)
        parts = data.random_split(data.TensorDataset(torch.arange(21)), [0.7, 0.3], generator)
        loaders = [
            data.DataLoader(part, 4, shuffle=True, generator=generator) for part in (*parts, parts[0] + parts[1])
        ]
        return [torch.cat([rows for (rows,) in loader]).tolist() for loader in loaders]

    train, test, both = passes(1)
    assert len(train) == 15 and sorted(train + test) == sorted(both) == list(range(21))
    assert passes(1) == [train, test, both] != passes(2)
    assert set(data.WeightedRandomSampler([0, 1, 0, 5], 60)) == {1, 3}


def test_einops_takes_its_tensors(device):
    from minidl.torch.einops import Rearrange, reduce, repeat

    x = torch.tensor(X)
    assert_close(Rearrange("b (h w) -> w b h", h=2)(x), X.reshape(12, 2, 32).transpose(2, 0, 1))
    assert_close(reduce(repeat(x, "b n -> b k n", k=2), "b k n -> b", "max"), X.max(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.fft, "no fft. The nearest is real tensors"),
        (lambda x: nn.SyncBatchNorm(2), "nearest is BatchNorm2d"),
        (lambda x: nn.parallel.DistributedDataParallel(nn.ReLU()), "no DistributedDataParallel"),
        (lambda x: torch.distributed.init_process_group("nccl"), "minidl.distributed.init"),
        (lambda x: torch.optim.SGD([x]).state[x].update(slow=x), "SGD keeps no 'slow'"),
        (lambda x: type("Own", (nn.Module,), {"get_extra_state": id})().state_dict(), "Own.get_extra_state"),
        (lambda x: nn.functional.max_unpool3d, "nearest is max_unpool2d"),
        (lambda x: x.as_strided((1,), (1,)), "no as_strided. The nearest is unfold"),
        (lambda x: nn.Embedding(3, 2, max_norm=1.0), r"Embedding\(max_norm=\.\.\.\)"),
        (lambda x: torch.optim.Adam([x], differentiable=True), "differentiable"),
        (lambda x: x.scatter(0, x.long(), x, reduce="multiply"), "reduce"),
        (lambda x: x.sum(keepdimm=False), "keepdimm"),
        (lambda x: x.long().add_(0.5), "int64 cannot hold"),
        (lambda x: torch.save(nn.ReLU(), "model.pt"), "state_dict"),
        (lambda x: x.max(0), r"x.max\(dim=0\) gives values and indices.*x.max\(axis=0\)"),
        (lambda x: x.var(), r"x.var\(dim=None\) divides by n - 1"),
    ],
)
def test_what_is_unsupported_or_ambiguous_is_named(call, message):
    with pytest.raises((AttributeError, TypeError, NotImplementedError), match=message):
        call(torch.zeros(2))


def test_a_file_in_minidls_spelling_keeps_its_meanings():
    program = "import minidl as md\nx = md.tensor([[1.0, 3.0]])\nfound = x.var(), x.max(1), x.sum() / x.size, x.data"
    *numbers, array = executed(program)["found"]
    assert [one.item() for one in numbers] == [1, 3, 2] and not isinstance(array, md.Tensor)
    x = md.tensor([1.0, 3.0])
    assert (x.var(axis=0).item(), x.var(dim=0).item(), x.size + 1, x.size(0)) == (1, 2, 3, 2)


def test_positional_arguments_mean_what_they_do_in_pytorch():
    def positional(function):
        try:
            listed = inspect.signature(function).parameters.values()
        except ValueError:  # It is written in C++.
            return []
        return [(one.name, one.default) for one in listed if one.kind is one.POSITIONAL_OR_KEYWORD]

    different = []
    for path in ("nn", "nn.functional", "nn.init", "optim", "optim.lr_scheduler", "utils.data"):
        ours, theirs = map(operator.attrgetter(path), (torch, pytorch))
        for name in (name for name in ours.__all__ if callable(getattr(theirs, name, None))):
            pairs = zip(positional(getattr(ours, name)), positional(getattr(theirs, name)))
            optional = [(mine, other) for mine, other in pairs if other[1] is not inspect.Parameter.empty]
            different += [(name, mine[0]) for mine, other in optional if mine != other]
    # These have another way to write the same default, but for Parameter, which needs its data.
    layers = [(f"Transformer{kind}", "activation") for kind in ("", "DecoderLayer", "EncoderLayer")]
    assert different == [("Parameter", "data"), *layers, ("random_split", "generator")]


def test_it_never_imports_pytorch():
    program = "import sys, minidl.torch.nn.functional, minidl.torch.utils.data; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
