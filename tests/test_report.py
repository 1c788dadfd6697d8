"""`python -m minidl` covers every dependency, and its fixes work on a machine with no CUDA toolkit."""

import re
import tomllib
from pathlib import Path

import pytest

from minidl import __main__ as report

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def lines_without(missing, monkeypatch, capsys):
    monkeypatch.setattr(report, "_version", lambda package: None if package in missing else "1.0")
    monkeypatch.setattr(report, "driver_present", lambda: False)
    report.main()
    return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("package", [re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"]])
def test_a_missing_dependency_is_named(package, monkeypatch, capsys):
    line = lines_without({package}, monkeypatch, capsys)["Packages"]
    assert f"{package} is missing" in line
    assert line.endswith('pip install "."')


@pytest.mark.parametrize("extra", ["cuda", "nccl"])
def test_the_fix_builds_pycuda_only_if_it_is_missing(extra, monkeypatch, capsys):
    others = {"cuda-bindings", "nccl4py"}
    assert lines_without(others, monkeypatch, capsys)[f"[{extra}]"].endswith(f'folder: pip install ".[{extra}]"')
    line = lines_without({"pycuda", *others}, monkeypatch, capsys)[f"[{extra}]"]
    assert line.endswith(f'python tools/build_pycuda.py wheels && pip install wheels/pycuda-*.whl ".[{extra}]"')


def test_two_builds_of_cudnn_are_reported_as_a_conflict(monkeypatch, capsys):
    assert "overwrite each other" in lines_without(set(), monkeypatch, capsys)["Conflict"]
    assert "Conflict" not in lines_without({"nvidia-cudnn-cu12"}, monkeypatch, capsys)
