"""The benchmark and its report, at tiny sizes. No time is compared with anything."""

import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

import minidl as md
from benchmarks import (
    __main__ as command,
    fit_minidl,
    fit_torch,
    report,
    results,
    runner,
    shapes,
    sweep,
    with_minidl,
    with_torch,
    worker,
)
from benchmarks.cases import KERNELS, Case, Job, every_case
from benchmarks.recipe import Recipe, splits_for
from benchmarks.timing import first_steps, measure
from benchmarks.workloads import MOMENTUM, WORKLOADS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark runs on Linux.")
ROOT = Path(__file__).parent.parent


@pytest.fixture
def run(tmp_path, device):
    """Runs a small case in this process."""
    settings = {"lock": str(tmp_path / "lock"), "seconds": 0.001, "profile": True, "data": None}

    def run(*fields):
        turns = []
        figures = worker.run(
            Case(*fields, device=device.partition(":")[0], small=True), settings, lambda: turns.append(1)
        )
        assert turns == [1]
        return json.loads(json.dumps(figures))

    return run


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs" / "performance.md", tmp_path / "docs")
    (tmp_path / "README.md").write_text("Before\n<!-- headline -->\nold\n<!-- /headline -->\nAfter\n")
    return tmp_path


def entry(*fields, card="Test card", **figures):
    if "us" in figures:
        figures |= {"us_min": figures["us"], "us_max": figures["us"]}
    return asdict(Case(*fields)) | {"commit": "abc123", "run": "today", "cores": 2, "card": card} | figures


def step_entries(name, ours, fastest, losses=(2, 1)):
    return [
        entry("steps", name, "minidl", us=ours, losses=list(losses)),
        entry("steps", name, "torch-compile", us=7000, losses=[2, 1]),
        entry("steps", name, "torch-autotune", us=fastest),
    ]


def written(entries, pages):
    report.write(entries, pages)
    return [(pages / name).read_text(encoding="utf-8") for name in ("docs/performance.md", "README.md")]


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_is_the_same_in_minidl_and_pytorch(name):
    md.set_device("cpu")
    cases = [Case("steps", name, one, device="cpu", small=True) for one in ("minidl", "torch-eager")]
    ours, theirs = (
        first_steps(library.training(case, dropout=False), case)["losses"]
        for library, case in zip((with_minidl, with_torch), cases)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < ours[0]


@pytest.mark.parametrize("suite", ["inference", "building"])
@pytest.mark.parametrize("contender", ["minidl", "torch-eager"])
def test_inference_and_building_are_timed(suite, contender, tmp_path):
    case, settings = Case(suite, "resnet18", contender, "", "cpu", True), {"seconds": 0.001, "profile": False}
    assert worker.run(case, settings | {"lock": str(tmp_path / "lock")}, lambda: None)["us"] > 0


def test_compiled_and_eager_pytorch_get_the_same_margin_cost(monkeypatch):
    cosines, labels = torch.linspace(-0.9, 0.9, 24).reshape(4, 6).requires_grad_(), torch.tensor([0, 5, 2, 2])
    eager = with_torch._margin_cross_entropy(cosines, labels)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    masked = with_torch._margin_cross_entropy(cosines, labels)
    torch.testing.assert_close(masked, eager)
    torch.testing.assert_close(torch.autograd.grad(masked, cosines), torch.autograd.grad(eager, cosines))


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_runs_and_states_its_traffic(run, name):
    figures = run("kernels", name, "minidl", "")
    assert 0 < figures["us_min"] <= figures["us"] <= figures["us_max"]
    known = {"copy": 2 * 4 * 2**12, "BCE": 3 * 4 * 2**12, "Focal": 2 * 2 * 16 * 64, "Adam": 7 * 4 * 3 * 2**8}
    assert figures["least_bytes"] == known.get(name, figures["least_bytes"])
    assert name == "copy" or "kernel" in figures["profile"]


@pytest.mark.parametrize("case", [("sampled", "sampled", "minidl", ""), ("growth", "classes", "minidl", "10x")])
def test_steps_beyond_the_main_workloads_train(run, case):
    assert 0 <= run(*case)["last_loss"] < 100


def test_training_cases_give_what_the_report_reads(run):
    rate = run("training", "mlp", "minidl", "fit")
    assert 0 < rate["us"] < rate["call_us"] and rate["bare_us"] > 0
    assert run("training", "mlp", "minidl", "example")["accuracy"] > 0.5
    long, stream = (run("training", "mlp", "minidl", kind) for kind in ("long", "stream"))
    assert long["steps"] >= 100
    assert min(*long["host_bytes"], *stream["host_bytes"]) > 2**24


@pytest.mark.parametrize("contender", ["minidl", "torch-eager"])
def test_the_race_gives_a_time_and_an_accuracy_for_each_epoch(run, contender, device):
    if device != "cpu" and contender != "minidl" and not torch.cuda.is_available():
        pytest.skip("This PyTorch has no CUDA.")
    figures = run("training", "resnet9", contender, "race")
    first, second, third = figures["epoch_ends"]
    assert 0 == first < second < third
    assert len(figures["accuracies"]) == 3 and figures["accuracy"] == figures["accuracies"][-1]


def test_pytorch_gets_the_recipe_of_the_resnet_example(monkeypatch):
    seen, recipe, case = {}, Recipe(), Case("training", "resnet9", "minidl", "race", "cpu", small=True)

    def fit(trainer, x, y, epochs, batch_size, **settings):
        seen.update(settings, trainer=trainer, sizes=(epochs, batch_size))
        return {"val_accuracy": [0]}

    monkeypatch.setattr(md.Trainer, "fit", fit)
    monkeypatch.setattr(md, "save", lambda *_: None)
    splits = splits_for(case, "")
    splits = splits._replace(x_train=splits.x_train.repeat(9, 0), y_train=splits.y_train.repeat(9))
    fit_minidl.run_example("resnet", splits)
    trainer, (group,) = seen["trainer"], seen["trainer"].optimizer.param_groups
    assert seen["sizes"] == (recipe.epochs, recipe.batch) and seen["drop_last"]
    assert f"flip=True, shift={recipe.shift}, cutout={recipe.cutout})" in repr(seen["augment"])
    assert (type(trainer.optimizer).__name__, group["momentum"], group["nesterov"]) == ("SGD", MOMENTUM, True)
    assert (group["weight_decay"], trainer.cost.label_smoothing) == (recipe.decay, recipe.smoothing)
    for rate in fit_torch.rates(recipe, 2 * recipe.epochs):
        assert trainer.optimizer.lr == pytest.approx(rate)
        trainer.scheduler.step()

    model, x = fit_torch.network(case, recipe), torch.randn((2, 1, 28, 28), generator=torch.Generator().manual_seed(0))
    weights = (torch.from_numpy(value.numpy()) for value in trainer.model.state_dict().values())
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    expected = recipe.damping * model(x).detach().numpy()
    np.testing.assert_allclose(trainer.model(md.tensor(x.numpy())).numpy(), expected, atol=1e-4)


def test_pytorch_augments_into_the_same_images_as_minidl():
    image, count = np.arange(1, 10, dtype=np.uint8).reshape(1, 3, 3), 4000
    torch.manual_seed(0)
    theirs = fit_torch.augmented(Recipe(shift=1, cutout=2), torch.tensor(image), torch.zeros(count, dtype=int), 4.5, 2)
    ours = md.data.Augment(mean=4.5, std=2, flip=True, shift=1, cutout=2)(md.tensor(image.repeat(count, 0)))
    np.testing.assert_array_equal(np.unique(theirs.numpy()[:, 0], axis=0), np.unique(ours.numpy(), axis=0))


def test_a_loss_that_is_not_finite_voids_the_time():
    with pytest.raises(ArithmeticError, match="nan"):
        measure(Job(lambda: None, lambda: None, lambda _: float("nan")), 0.001)


def test_every_case_is_in_one_wave_and_start_up_runs_apart():
    cases = list(every_case())
    waves = [[case for process in wave for case in process] for wave in runner.waves(cases, 32)]
    assert sorted(map(str, sum(waves, []))) == sorted(map(str, cases))
    starts = [wave for wave in waves if any(case.suite == "startup" for case in wave)]
    assert starts and all(len({(case.suite, case.contender, case.variant) for case in wave}) == 1 for wave in starts)
    assert not any(len({case.untimed for case in wave}) > 1 for wave in waves)


def test_a_case_that_finds_the_card_full_runs_again_alone(monkeypatch):
    def run_wave(wave, *_):
        for (case,) in wave:
            yield case, {"error": "CUDA out of memory"} if case.name == "cnn" and len(wave) > 1 else {"with": len(wave)}

    monkeypatch.setattr(runner, "_run_wave", run_wave)
    found = runner.run_all([Case("steps", name, "minidl") for name in ("cnn", "mlp")], 2, {})
    assert [(case.name, figures) for case, figures in found] == [("mlp", {"with": 2}), ("cnn", {"with": 1})]


def test_the_command_saves_each_case_and_goes_on_past_a_failure(tmp_path, monkeypatch, pages):
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch today')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))
    path = tmp_path / "results.json"
    results.merge(path, entry("steps", "cnn", "torch-compile", us=5))
    options = "--small --device cpu --seconds 0.001 --suites steps --workloads mlp --contenders minidl torch-compile"
    options += f" --commit abc123 --profile {tmp_path} --out {path}"
    assert command.main(options.split()) == 1
    assert "kernels" in (tmp_path / "steps-mlp-minidl.txt").read_text()
    earlier, timed, failed = results.read(path)
    assert earlier["us"] == 5 and failed["error"] == "ImportError: no PyTorch today"
    assert timed["us"] > 0 and timed["commit"] == "abc123" and timed["versions"]["minidl"] == md.__version__
    page, readme = written(results.read(path), pages)
    assert "no PyTorch today" in page and "TINY SIZES" in page and "TINY SIZES" in readme


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--small", "--out"),
        ("--suites training --data nowhere", "Fashion-MNIST"),
        ("--suites growth --workloads mixer", "No case"),
        ("--quick --workloads mnasnet", "No case"),
    ],
)
def test_the_command_refuses_what_cannot_work(options, message, capsys):
    with pytest.raises(SystemExit):
        command.main(options.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_report_shows_what_is_won_lost_and_not_measured(pages):
    entries = [*step_entries("mlp", 50, 200), *step_entries("mixer", 400, 200, (2, 1.1))]
    entries += [*step_entries("mnasnet", 100, 150), entry("steps", "arcface", "minidl", error="a | b\n<!-- /setup -->")]
    entries += [
        entry("sampled", "sampled", "minidl", card="Older card", us=380),
        entry("kernels", "Adam", "minidl", us=120, floor_us=100),
        entry("kernels", "sum", "minidl", us=125, floor_us=120),
        entry("startup", "mlp", "minidl", "warm", seconds=2),
        entry("startup", "mlp", "torch-compile", "warm", seconds=20),
        entry(
            "training", "resnet9", "minidl", "race", accuracy=0.93, accuracies=[0.9, 0.94, 0.93], epoch_ends=[0, 1, 2]
        ),
        entry("training", "resnet9", "torch-compile", "race", accuracy=0.9, accuracies=[0.8, 0.9], epoch_ends=[0, 3]),
    ]
    page, readme = written(entries, pages)
    for row in (
        "| mlp | 50 | 7,000 | 200 |  | 4.00× |",
        "| mnasnet (held out) | 100 | 7,000 | 150 |  | 1.50× |",
        "| cnn | not measured | not measured |  |  | not measured |",
        "| mlp | 2.0000 → 1.0000 | 2.0000 → 1.0000 | 0.0e+00 |",
        "| **5.0e-02: they disagree** |",
        "| Adam | 120 | not measured | not measured | 100 | 1.20× |",
        "| mlp | not measured | 2.00 | not measured | 20.00 |",
        "| minidl | 1.00 | 2 of 3 | 2.00 | 93.00% |",
        "| torch.compile, graph | not reached |",
        "| 10,000,000 | not measured | not measured |\n\nMeasured on Older card at commit abc123.",
        r"| a \| b \<!-- /setup --\> |",
    ):
        assert row in page
    assert readme.startswith("Before\n") and readme.endswith("After\n") and "old" not in readme
    assert "on Test card at commit abc123." in readme and "Older card" not in readme
    assert "1.41× over 2 tuned-on workloads and 1.50× over 1 held-out workloads." in readme
    assert "minidl is slower on mixer (0.50×)." in readme
    assert (pages / "docs" / "performance.png").read_bytes().startswith(b"\x89PNG")
    assert written(entries, pages) == [page, readme]


def test_the_headline_says_what_its_mean_lacks(pages):
    ours, *peers = step_entries("mlp", 50, 200)
    assert "separate runs" not in written([ours, *peers], pages)[1]
    later = ours | {"run": "tomorrow", "commit": "def456"}
    readme = written([later, *peers, step_entries("cnn", 50, 200)[0]], pages)[1]
    assert "on Test card at commits abc123 and def456." in readme
    assert "timed in separate runs. PyTorch has not been timed on 1 of the workloads." in readme


def test_a_result_removes_its_rows_figures_from_another_card(tmp_path):
    path, newer = tmp_path / "results.json", entry("steps", "mlp", "minidl", card="Another", us=1)
    for one in (*step_entries("mlp", 50, 100), *step_entries("cnn", 50, 100), newer):
        results.merge(path, one)
    assert results.read(path) == [*step_entries("cnn", 50, 100), newer]


def test_the_report_writes_nothing_if_a_mark_is_missing(pages):
    entries, before = step_entries("mlp", 50, 100), (pages / "docs" / "performance.md").read_bytes()
    (pages / "README.md").write_text("No marks")
    with pytest.raises(ValueError, match="<!-- headline -->"):
        report.write(entries, pages)
    assert [path.read_bytes() for path in (pages / "docs").iterdir()] == [before]


@pytest.mark.parametrize(
    "problem", [*{one.family: one for one in shapes.problems(2**8)[::-1]}.values()], ids=lambda one: one.family
)
def test_each_family_of_the_sweep_runs_in_both_libraries(device, problem):
    step, holder = sweep.with_minidl_kernels(problem, device)
    step()
    operands = sweep._operands(torch, problem, "cpu")
    assert holder.grad.shape == problem.function(torch, *operands).shape
    sweep.with_torch_kernels(problem, "cpu")()
