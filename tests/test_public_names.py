"""The public interface changes only on purpose, and all of it is documented."""

import re

import pytest

import minidl as md
from minidl import costs, modules as nn, optim
from minidl.tensors.function import Context
from tools import api


@pytest.mark.parametrize("path", api.FILES)
def test_the_stored_text_is_current(path):
    stored = (api.ROOT / path).read_text(encoding="utf-8")
    assert api.FILES[path]().splitlines() == stored.splitlines(), "If you meant this change, run python tools/api.py."


def test_every_public_name_has_a_docstring():
    missing = []
    for module, entries in api.entries().items():
        for entry in entries:
            own = [one for one in entry.members if not (one.overrides or one.name.startswith("__"))]
            missing += [f"{module}.{entry.name}: {one.name}" for one in (entry, *own) if not one.doc]
    assert not missing


def test_the_stored_names_include_inherited_methods_and_keywords():
    lines = api.public_names().splitlines()
    assert "minidl.Tensor.var(axis=None, keepdims=False, ddof=0)" in lines
    assert "minidl.modules.Module.named_parameters(*, recurse=True)" in lines
    assert "minidl.modules.ReLU(inplace=False) < Module" in lines
    assert not [line for line in lines if " at 0x" in line]


def test_the_listed_attributes_exist():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters())
    instances = {
        "compile": md.compile(model),
        "Function.ctx": Context(()),
        "Trainer": md.Trainer(model),
        "KeepBest": md.training.KeepBest(),
        "Module": model,
        "Optimizer": optimizer,
        "LRScheduler": optim.lr_scheduler.StepLR(optimizer, 1),
        "PartialFC": costs.PartialFC(2, 3, costs.MarginCrossEntropy()),
        "Group": md.distributed.Group(),
    }
    listed = {entry.name: entry.members for entries in api.entries().values() for entry in entries}
    assert {"rank", "size", "local_rank"} <= {member.name for member in listed["Group"]}
    assert not [(name, one.name) for name, it in instances.items() for one in listed[name] if not hasattr(it, one.name)]


def signatures(text):
    """For each name: its positional parameters, its keyword-only ones, and what follows them."""
    found = {}
    for name, listed, rest in re.findall(r"^([\w.]+)(?:\((.*)\))?(.*)$", text, re.MULTILINE):
        positional, _, keywords = f", {listed}".partition(", *, ")
        found[name] = positional, set(re.split(r", (?=\w+=)", keywords)) - {""}, rest
    return found


def test_every_released_signature_still_takes_its_arguments():
    today = signatures(api.public_names())
    released = signatures((api.ROOT / "tests" / "released_names.txt").read_text(encoding="utf-8"))
    assert len(released) > 700
    for name, (positional, keywords, rest) in released.items():
        assert f"{today[name][0]},".startswith(positional.rstrip(", ") + ","), name
        assert keywords <= today[name][1] and rest == today[name][2], name
