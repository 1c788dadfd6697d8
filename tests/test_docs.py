"""The manual's code runs, and its links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import minidl as md

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def programs(page):
    """The page's python blocks, each behind enough empty lines that a traceback shows its place in the page."""
    text = text_of(page)
    blocks = [block for block in FENCED.finditer(text) if block[1] == "python"]
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def links(page):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", text_of(page)))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if not link.startswith(("https:", "http:"))]


def anchors(page):
    """The headings as GitHub names them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(device, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "onnx.md":
        pytest.importorskip("onnx")
    names = {"__name__": "__main__"}
    for program in programs(page):
        if device != "cpu" or not program.lstrip().startswith("# Needs a GPU."):
            exec(compile(program, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    # benchmarks.report draws the chart when it fills the headline.
    pending = ["docs/performance.png"] if "<!-- headline -->\n<!-- /headline -->" in text_of(page) else []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() or link in pending, link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize(
    "source", [one for one in sorted(ROOT.glob("minidl/**/*.py")) if ">>> " in text_of(one)], ids=lambda one: one.stem
)
def test_the_docstrings_examples_run(device, source, tmp_path, monkeypatch):
    if source.parent.name == "onnx":
        pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    names = {"md": md, "nn": md.modules} | {name: getattr(md, name) for name in ("costs", "data", "optim", "training")}
    module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module, globs=names, verbose=False)
    assert attempted and not failed


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}
