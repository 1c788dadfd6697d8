"""Each example runs as a program, learns, and writes what it says."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl import data, models

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(device, tmp_path, monkeypatch, capsys):
    """Runs an example in a temporary folder, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, "--device", device, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def percent(output, label="Test accuracy"):
    return float(re.search(rf"{label}: ([\d.]+)%", output)[1])


def test_the_cnn_reaches_97_percent_on_the_digits_and_loads_again(run):
    output = run("cnn.py")
    assert percent(output) >= 97
    assert "agrees on 100%" in output


def test_the_mlp_learns_from_an_npz_file(run, tmp_path):
    np.savez(tmp_path / "digits.npz", **data.digits()._asdict())
    output = run("mlp.py", "--data", "digits.npz", "--epochs", 4)
    assert percent(output) >= 90
    assert "agrees on 100%" in output


def test_the_resnet_learns_and_resumes(run):
    arguments = ("resnet.py", "--width", 4, "--epochs", 3, "--batch-size", 128, "--checkpoint", "run.h5")
    first, again = run(*arguments), run(*arguments)
    assert percent(first) == percent(again) > 40
    assert "Epoch  3" in first and "Epoch" not in again


def test_fine_tuning_trains_only_the_last_layer(run, tmp_path):
    image = pytest.importorskip("PIL.Image")
    pytest.importorskip("matplotlib")
    generator = np.random.default_rng(0)
    for name, channel in (("red", 0), ("blue", 2)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(10):
            pixels = generator.integers(60, size=(20 + number, 24, 3), dtype="uint8")
            pixels[..., channel] += 190
            image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.PNG")
    md.save(tmp_path / "trunk.safetensors", models.resnet18())
    options = ("--size", 16, "--epochs", 6, "--plot", "confusion.png")
    output = run("finetune.py", "--data", "photos", "--weights", "trunk.safetensors", *options)
    assert percent(output) == 100 and "in order: blue, red" in output
    before, after = md.load(tmp_path / "trunk.safetensors"), md.load(tmp_path / "finetuned.h5")
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"fc.weight", "fc.bias"}
    assert (tmp_path / "confusion.png").read_bytes().startswith(b"\x89PNG")


def test_faces_are_verified_resumed_and_exported(run):
    for name in ("PIL", "onnx", "onnxruntime"):
        pytest.importorskip(name)
    arguments = ("faces.py", "--people", 40, "--epochs", 4, "--size", 16, "--workers", 0)
    first, again = run(*arguments), run(*arguments)
    assert percent(first, "Recall@1") == percent(again, "Recall@1") > 50  # Chance is 12%.
    assert "Epoch  4" in first and "Epoch" not in again and "the same embeddings" in first


def test_a_table_gives_the_same_model_as_a_spreadsheet_saves_it(run, tmp_path):
    for name in ("pandas", "onnx", "onnxruntime"):
        pytest.importorskip(name)
    output = run("table.py", "--epochs", 5)
    assert float(re.search(r"auc ([\d.]+)", output)[1]) > 0.9 and "the same probabilities" in output
    text = (tmp_path / "payments.csv").read_text().replace(",", ";").replace(".", ",") + ";;;;\n"
    text = text.replace("amount", "amount, EUR").replace("distance", '"distance\nin km"')
    (tmp_path / "saved.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert run("table.py", "--epochs", 5, "--data", "saved.csv", "--decimal", ",") == output
    with pytest.raises(SystemExit, match="line 2.*--decimal"):
        run("table.py", "--data", "saved.csv")
    (tmp_path / "saved.csv").write_text("amount;status\n950;fine\n1.250;fraud\n")
    with pytest.raises(SystemExit, match="line 3.*thousands"):
        run("table.py", "--data", "saved.csv")


def test_the_rbm_reconstructs_and_draws(run, tmp_path):
    pytest.importorskip("matplotlib")
    assert percent(run("rbm.py", "--epochs", 20), "wrongly") < 15  # Each pixel's usual value gives 21%.
    assert (tmp_path / "rbm.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpt_learns_a_text_and_continues_it(run, tmp_path):
    (tmp_path / "text.txt").write_text("één, twee, drie, vier. " * 100, encoding="utf-8-sig")
    options = ("--steps", 150, "--layers", 1, "--width", 32, "--context", 16, "--batch-size", 16)
    output = run("gpt.py", "--text", "text.txt", *options)
    assert float(re.search(r"Held-out loss: ([\d.]+)", output)[1]) < 0.5
    assert output.count("twee") > 5
