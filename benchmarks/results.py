"""The results file: a JSON list with one entry for each case."""

import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.cases import CPU_SUITES

DEFAULT_PATH = Path(__file__).with_name("results.json")
Entry = dict[str, Any]


def key(entry: Entry) -> tuple[str, str, str, str]:
    """The case that an entry belongs to."""
    return entry["suite"], entry["name"], entry["contender"], entry["variant"]


def commit() -> str:
    """The commit that is checked out."""
    root = Path(__file__).parent.parent
    if not (root / ".git").exists():
        return "unknown"
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=root, text=True).strip()


def read(path: Path) -> list[Entry]:
    """The file's entries; none if there is no file."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else []


def merge(path: Path, entry: Entry) -> None:
    """Put `entry` in place of its case's earlier one, and drop peers of it that another machine measured.

    An interruption leaves the file whole.
    """

    def outdated(found: Entry) -> bool:
        fields = ("suite", "name", "variant") if entry["suite"] in CPU_SUITES else ("suite", "name")
        same_row = all(found[field] == entry[field] for field in fields)
        return same_row and "card" in entry and found.get("card", entry["card"]) != entry["card"]

    entries = {key(found): found for found in (*read(path), entry) if not outdated(found)}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(path.name + ".new")
    temporary.write_text("[\n" + ",\n".join(map(json.dumps, entries.values())) + "\n]\n", encoding="utf-8")
    temporary.replace(path)
